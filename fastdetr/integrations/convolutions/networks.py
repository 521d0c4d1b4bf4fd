"""Turns the fused, channels-last path on for convolutional blocks, and for the networks that are made of them."""

import inspect
import threading
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.integrations.convolutions import layout
from fastdetr.integrations.convolutions.deferred import run_fused, wiring_of
from fastdetr.integrations.convolutions.norms import Affines, FrozenNorm, replace_frozen_norm
from fastdetr.integrations.machinery.replacement import Replacer
from fastdetr.integrations.machinery.swapping import CannotPatch, host_class, mix_in
from fastdetr.integrations.machinery.wiring import is_wiring
from fastdetr.runtime.backends import current_backend

_BATCH_NORMS = (nn.BatchNorm2d, nn.SyncBatchNorm, FrozenNorm)


class _OutermostCall(threading.local):
    affines: Affines | None = None  # set while this thread is inside a FusedNetwork


_outermost = _OutermostCall()


class FusedNetwork:
    """A block or a network that keeps its maps in channels-last memory, and fuses whatever in it is wiring.

    It wraps the call and leaves `forward` alone, so the host's code runs as it is at that moment.

    Attributes:
        restores_layout: Whether the code that calls it may need the usual layout.
    """

    restores_layout = True

    def __init_subclass__(cls) -> None:
        # transformers files what a model can record under the printed name of its class.
        if "unpatched_class" in vars(cls):
            cls.__module__ = vars(cls)["unpatched_class"].__module__

    def __call__(self: Any, *arguments: Any, **options: Any) -> Any:
        """Takes the host's arguments, and returns its result."""
        # Compilers and exporters fuse and choose layouts themselves.
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or current_backend() == "reference":
            return super().__call__(*arguments, **options)  # type: ignore[misc]
        if _outermost.affines is not None:
            return self._call_fused(_outermost.affines, arguments, options)
        caller_uses_channels_last = any([type(x) is Tensor and layout.is_channels_last(x) for x in arguments])
        for argument in arguments:
            layout.keep_gradient_layout(argument)
        arguments = tuple(map(layout.images_in_channels_last, arguments))
        try:
            _outermost.affines = Affines(self)
            outputs = self._call_fused(_outermost.affines, arguments, options)
        finally:
            _outermost.affines = None
        if self.restores_layout and not caller_uses_channels_last:
            return layout.in_usual_layout(outputs)
        return outputs

    def _call_fused(self: Any, affines: Affines, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        takes_one_tensor = len(arguments) == 1 and type(arguments[0]) is Tensor and not options
        if takes_one_tensor and wiring_of(self):
            return run_fused(self, arguments[0], affines)
        return super().__call__(*arguments, **options)  # type: ignore[misc]


class MaskHeadConvolution:
    """Keeps DETR's mask head in one layout. It copies each map once per query, and would transpose every copy."""

    def forward(self, x: Tensor) -> Tensor:
        """Takes the host's argument, and returns its result."""
        if x.dim() == 4 and current_backend() != "reference":
            # On a GPU, GroupNorm has only the usual layout.
            x = x.contiguous(memory_format=torch.channels_last if x.is_cpu else torch.contiguous_format)
        return super().forward(x)  # type: ignore[misc]


def replace_network(module: nn.Module) -> str | None:
    """For a block of convolutions with BatchNorm or activations, or anything that holds one. Children come first."""
    host = type(module)
    if host.forward is nn.Module.forward or host.__call__ is not nn.Module.__call__ or _is_detector(module):
        return None
    if _is_block(module):
        if not layout.takes_channels_last(module):
            raise CannotPatch("some of its code may not work in channels-last memory")
        mix_in(module, FusedNetwork)
        return "folded and channels-last"
    if any(isinstance(part, FusedNetwork) for part in module.modules()) and layout.takes_channels_last(module):
        mix_in(module, FusedNetwork)
        return "its own code runs, channels-last"
    if _has_child(module, nn.Conv2d) and _has_child(module, _BATCH_NORMS) and not is_wiring(host.forward):
        raise CannotPatch("its forward does more than call its layers and add their results")
    return None


def _is_block(module: nn.Module) -> bool:
    """On a GPU, GroupNorm would copy each map back into the usual layout."""
    has_epilogue = _has_child(module, (*_BATCH_NORMS, nn.ReLU, nn.SiLU)) and not _has_child(module, nn.GroupNorm)
    is_unit = _has_child(module, nn.Conv2d) and has_epilogue
    has_units = _has_child(module, FusedNetwork) and not isinstance(module, nn.Sequential)
    return (is_unit or has_units) and is_wiring(type(module).forward)


def _has_child(module: nn.Module, kind: type | tuple[type, ...]) -> bool:
    return any(isinstance(child, kind) for child in module.children())


def _is_detector(module: nn.Module) -> bool:
    """A model that computes its own loss keeps its class free for the adapter of that loss."""
    arguments = inspect.signature(host_class(module).forward).parameters  # type: ignore[attr-defined]
    return hasattr(module, "init_criterion") or any(name.endswith(("labels", "targets")) for name in arguments)


def share_layout(model: nn.Module) -> None:
    """Lets the parts of a detector pass channels-last maps to each other, if all its code works in that layout."""
    for detector in model.modules():
        parts = [part for part in detector.modules() if isinstance(part, FusedNetwork)]
        if parts and _is_detector(detector) and layout.takes_channels_last(detector):
            for part in parts:
                part.restores_layout = False
            for layer in getattr(detector, "mask_head", nn.Identity()).modules():
                if type(layer) is nn.Conv2d:
                    mix_in(layer, MaskHeadConvolution)


REPLACERS: list[Replacer] = [Replacer("backbone", replace_frozen_norm), Replacer("backbone", replace_network)]
