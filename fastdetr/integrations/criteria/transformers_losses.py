"""transformers' detection losses. Its own function still unpacks the model's outputs and weights the terms; the
criterion that it builds is swapped for one that scores all layers at once."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from fastdetr.integrations.criteria import transformers_criteria as criteria
from fastdetr.integrations.criteria.adapters import learned_targets
from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.rebinding import Rebound
from fastdetr.integrations.machinery.replacement import say_fallback
from fastdetr.integrations.machinery.swapping import CannotPatch, trial_copy
from fastdetr.integrations.solver import replace_solver
from fastdetr.runtime.backends import current_backend


class _Known(NamedTuple):
    code: KnownCode
    criterion: str  # the class that the function builds
    mixin: type


_KNOWN = {
    name: _Known(KnownCode(f"transformers_losses/{name}"), criterion, mixin)
    for name, criterion, mixin in [
        ("ForObjectDetectionLoss", "ImageLoss", criteria.DetrLoss),
        ("ForSegmentationLoss", "ImageLoss", criteria.DetrLoss),
        ("DeformableDetrForObjectDetectionLoss", "DeformableDetrImageLoss", criteria.DeformableLoss),
        ("LwDetrForObjectDetectionLoss", "LwDetrImageLoss", criteria.LwDetrLoss),
        ("RTDetrForObjectDetectionLoss", "RTDetrLoss", criteria.RtDetrLoss),
        ("DFineForObjectDetectionLoss", "DFineLoss", criteria.DFineLoss),
        ("Deimv2ForObjectDetectionLoss", "Deimv2Loss", criteria.Deimv2Loss),
    ]
}


@functools.cache
def _fused(function: FunctionType) -> Callable[..., Any]:
    return loss_function_with(function)


def loss_function_with(function: FunctionType, *mixins: type) -> Callable[..., Any]:
    """Returns a copy of a known loss function that builds our criterion, with these further mixins before it."""
    known = _KNOWN[function.__name__]
    fused = type(known.criterion, (*mixins, known.mixin, function.__globals__[known.criterion]), {})
    return Rebound(lambda name, value: fused if name == known.criterion else value)(function)


@functools.cache
def _with_solver_beneath(host: type[nn.Module]) -> type[nn.Module]:
    def initialise(self: nn.Module, *arguments: Any, **options: Any) -> None:
        host.__init__(self, *arguments, **options)
        for module in self.modules():
            replace_solver(module)

    return type(host.__name__, (host,), {"__init__": initialise})


def _substitute_class(name: str, value: Any) -> Any:
    """Only transformers' own classes: a user's may keep state on the class, which a subclass would hide."""
    is_module = isinstance(value, type) and issubclass(value, nn.Module)
    return _with_solver_beneath(value) if is_module and value.__module__.startswith("transformers.loss.") else value


_over_our_solver = Rebound(_substitute_class)


class PatchedLossFunction:
    """Takes the place of a model's `loss_function`, and chooses on each call whose code runs.

    Args:
        model: Its `loss_type` is read on each call. The reference is weak, so that deleting it frees its memory.
        given: The function that the user gave the model, if any. It goes before `loss_type`.
        fusible: The function that was found to be a known one, if any.
    """

    def __init__(self, model: Any, given: Callable[..., Any] | None, fusible: FunctionType | None) -> None:
        self._model = weakref.ref(model)
        self._loss_type = model.loss_type
        self.given = given
        self.fusible = fusible

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": self._model()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy of the model gets a function that follows the copy."""
        model = state["_model"]
        vars(self).update(state, _model=(lambda: None) if model is None else weakref.ref(model))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        function = self.given or self._function_of_loss_type()
        if current_backend() == "reference":
            return function(*arguments, **options)
        if self.fusible is not None:
            obstacle = self._obstacle(function, arguments, options)
            if not obstacle:
                return _fused(function)(*arguments, **options)
            say_fallback("loss function", obstacle)
        return _over_our_solver(function)(*arguments, **options)

    def _function_of_loss_type(self) -> Callable[..., Any]:
        from transformers.loss.loss_utils import LOSS_MAPPING

        return LOSS_MAPPING[getattr(self._model(), "loss_type", self._loss_type)]

    def _obstacle(self, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> str | None:
        if self.fusible is None or function is not self.fusible:
            return "it has been replaced"
        named = dict(zip(function.__code__.co_varnames, arguments, strict=False)) | options
        edit = _KNOWN[function.__name__].code.later_edit(function)
        return edit or _config_obstacle(named["config"]) or learned_targets(named["labels"])


def _config_obstacle(config: Any) -> str | None:
    if not getattr(config, "use_focal_loss", True):
        return "without use_focal_loss its matcher takes a softmax with no no-object class"
    return None


def replace_loss(module: Any) -> str | None:
    """For transformers' models with a detection loss."""
    tasks = ("ForObjectDetection", "ForSegmentation", "ForInstanceSegmentation")
    is_detector = any(base.__name__.endswith(tasks) for base in type(module).__mro__)
    if not is_detector or not hasattr(type(module), "loss_function") or hasattr(module, "criterion"):
        return None
    from transformers import PreTrainedModel

    if type(module).loss_function is not PreTrainedModel.loss_function:
        raise CannotPatch("its class has a loss_function of its own")
    function = module.loss_function
    if isinstance(function, PatchedLossFunction):
        return "its loss function was patched before"
    given = function if hasattr(module, "_loss_function") else None
    try:
        _require_known(function, module.config)
    except CannotPatch as reason:
        if _over_our_solver(function) is function:
            raise
        module.loss_function = PatchedLossFunction(module, given, fusible=None)
        return f"its own code runs, over our solver, because {reason}"
    module.loss_function = PatchedLossFunction(module, given, fusible=function)
    return "batched exact matcher and fused loss"


def _require_known(function: Any, config: Any) -> None:
    name = getattr(function, "__name__", type(function).__name__)
    if not isinstance(function, FunctionType) or name not in _KNOWN:
        raise CannotPatch(f"its loss function, {name}, is not one that fastdetr knows")
    _KNOWN[name].code.require(function, trial=lambda: _try(function, config))
    obstacle = _config_obstacle(config)
    if obstacle:
        raise CannotPatch(obstacle)


def _try(function: FunctionType, config: Any) -> None:
    """Compares the function with its replacement on random outputs, for a release that has no digests."""
    with trial_copy(nn.Identity()):
        arguments = _random_arguments(function, config)
        _, expected, _ = function(**arguments)
        _, actual, _ = _fused(function)(**arguments)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def _random_arguments(function: FunctionType, config: Any) -> dict[str, Any]:
    """For two images with two targets each, and three layers."""
    parameters = inspect.signature(function).parameters
    has_denoising = "denoising_meta_values" in parameters
    queries = 6 * getattr(config, "group_detr", 1)
    classes = config.num_labels + (_KNOWN[function.__name__].mixin is criteria.DetrLoss)
    layers = (2, 3, 4 + queries) if has_denoising else (3, 2, queries)

    def boxes(*shape: int) -> torch.Tensor:
        return 0.1 + 0.6 * torch.rand(*shape, 4)

    all_logits = torch.randn(*layers, classes)
    all_boxes = boxes(*layers)
    labels = [
        {
            "class_labels": torch.randint(config.num_labels, (2,)),
            "boxes": boxes(2),
            "masks": torch.rand(2, 8, 8).round(),
        }
        for _ in range(2)
    ]
    arguments = {
        "logits": all_logits.select(int(has_denoising), -1),
        "pred_boxes": all_boxes.select(int(has_denoising), -1),
        "pred_masks": torch.randn(2, queries, 4, 4),
        "labels": labels,
        "device": torch.device("cpu"),
        "config": config,
        "outputs_class": all_logits,
        "outputs_coord": all_boxes,
        "predicted_corners": torch.randn(*layers, 4 * (getattr(config, "max_num_bins", 0) + 1)),
        "initial_reference_points": boxes(*layers),
        "denoising_meta_values": {
            "dn_positive_idx": [torch.arange(2)] * 2,
            "dn_num_group": 1,
            "dn_num_split": [4, queries],
        },
    }
    for logits_name, boxes_name in (("enc_topk_logits", "enc_topk_bboxes"), ("enc_outputs_class", "enc_outputs_coord")):
        arguments |= {logits_name: torch.randn(2, queries, classes), boxes_name: boxes(2, queries)}
    return {name: value for name, value in arguments.items() if name in parameters}
