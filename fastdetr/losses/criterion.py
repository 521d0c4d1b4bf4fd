"""The set losses of DETR and its successors, under the original's interface."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from fastdetr.losses.core import LossCore, mean_num_boxes
from fastdetr.losses.layers import Layer, given_index_pairs
from fastdetr.losses.loss_methods import LossMethods
from fastdetr.losses.matcher import HungarianMatcher, Outputs, coords_key
from fastdetr.losses.outputs import check_all_known, find_layers, localisation_of
from fastdetr.losses.point_masks import PointLoss
from fastdetr.losses.scalars import weight_vector
from fastdetr.losses.scored import NAMED_CLASS_LOSSES, Losses, LossNames, named_losses
from fastdetr.nn.stock import has_hooks
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.runtime.backends import on_host
from fastdetr.structures.results import Indices
from fastdetr.structures.targets import AnyTargets, TargetDicts, Targets, counts_of, packed

_BUILT_IN_LOSSES = ("labels", "boxes", "lines", "cardinality", "masks", "local", *NAMED_CLASS_LOSSES)
_METHODS = {name: method for name, method in vars(LossMethods).items() if callable(method)}
_MATCHER_FORWARD = HungarianMatcher.forward
_KEY = re.compile(r"(?P<name>.*?)(?P<source>_aux|_enc|_interm|_pre|_dn)?(?P<layer>_\d+|_pre)?")
_Keys = tuple[str, ...]
_Weights = tuple[tuple[str, bool], ...]  # each key, and whether its weight is other than zero


class SetCriterion(LossMethods):
    """Matches each layer's predictions to the targets, and returns its losses, unweighted.

    All layers are matched and scored at once. With a matcher that overrides `forward`, or with any loss method
    overridden, it goes layer by layer through those instead, as the original does.

    Args:
        num_classes: Without the no-object class.
        matcher: A HungarianMatcher, or any function from one layer's outputs and the targets to pairs.
        weight_dict: Each loss's weight in `total`.
        eos_coef: The weight of the no-object class in the softmax losses.
        losses: Any of "labels", "boxes", "lines", "cardinality" and "masks". In place of "labels", RT-DETR's "vfl",
            "mal" or "focal" chooses that class loss, and RT-DETR's keys. "local" adds D-FINE's two localisation losses.
        class_loss: As in `ops.set_loss`; by default "cross_entropy".
        alpha: The class loss's weight; by default its paper's.
        gamma: The class loss's exponent; by default its paper's.
        point_loss: Makes "masks" Mask2Former's point-sampled losses, on every layer. Without it they are the
            original DETR's, on the last layer.
        union_matching: As in D-FINE, the box and localisation losses take the union of all layers' pairs.
    """

    def __init__(
        self,
        num_classes: int,
        matcher: Callable[[Outputs, TargetDicts], Indices],
        weight_dict: dict[str, float],
        eos_coef: float,
        losses: Sequence[str],
        *,
        class_loss: str | None = None,
        alpha: float | None = None,
        gamma: float | None = None,
        point_loss: PointLoss | None = None,
        union_matching: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.matcher = matcher
        self.weight_dict = weight_dict
        self.eos_coef = eos_coef
        self.losses = losses
        self.point_loss = point_loss
        if point_loss is not None and "masks" not in losses:
            raise ValueError(f"point_loss needs 'masks' among the losses, got {list(losses)}")
        self.union_matching = union_matching
        named = _named_class_losses(losses)
        if len(named | {class_loss} - {None}) > 1:
            raise ValueError(f"losses {list(losses)} and class_loss {class_loss!r} name more than one class loss")
        self.kind = ClassLoss.named(class_loss or next(iter(named), "cross_entropy"), alpha, gamma)
        self.register_buffer("empty_weight", torch.tensor([1.0] * num_classes + [eos_coef]))
        self._last_targets: tuple[Targets, str] | None = None

    def forward(self, outputs: Outputs, targets: AnyTargets, num_boxes: Tensor | float | None = None) -> Losses:
        """Returns a scalar for each loss and layer, with suffixes such as _0, _enc and _dn_0 for the further layers.

        Args:
            outputs: `pred_logits` [B, Q, C] and `pred_boxes` or `pred_lines` [B, Q, 4], and any further layers.
                A model with `pred_masks` [B, Q, h, w] may have neither boxes nor lines.
            targets: A Targets, or one dict per image with `labels`, `boxes` or `lines`, and perhaps `masks`.
            num_boxes: What the sums are divided by; by default the number of targets, averaged over ranks. Give it
                to keep that average out of a CUDA graph.
        """
        logits = outputs["pred_logits"]
        if self.kind.object_classes(logits) != self.num_classes:
            expected = self.num_classes + int(self.kind.is_softmax)
            raise ValueError(
                f"{self.num_classes} classes need {expected} logits for {self.kind.name}, got {logits.shape[-1]}"
            )
        named = _named_class_losses(self.losses)
        if named - {self.kind.name}:
            raise ValueError(
                f"the losses are now {list(self.losses)}, but the criterion was built for {self.kind.name}"
            )
        key = coords_key(outputs)
        if key == "masks" and ("boxes" in self.losses or "lines" in self.losses):
            raise ValueError(f"the losses {list(self.losses)} need pred_boxes or pred_lines, got {list(outputs)}")
        samples_masks = self.point_loss is not None or getattr(self.matcher, "matches_masks", False)
        padded = packed(targets, logits.device, self.num_classes, key, masks=samples_masks)
        self._last_targets = dataclasses.replace(padded, masks=None), key
        if num_boxes is None:
            num_boxes = mean_num_boxes(padded.counts, getattr(self.matcher, "groups", 1))
        layers = find_layers(outputs, padded, aux_prefix="aux_" if named else "")

        if self._is_unmodified() and not padded.coords.requires_grad:  # the ops give the targets no gradient
            check_all_known([source for _, source in layers], scores_edges="local" in self.losses)
            losses = self._all_layers(layers, targets, padded, num_boxes)
        elif self.union_matching or ("local" in self.losses and not hasattr(self, "loss_local")):
            raise ValueError(
                'union matching and the "local" losses need detached targets, an unhooked HungarianMatcher and the '
                "built-in loss methods; override the matcher's `cost` instead, and add your own terms to the result"
            )
        else:
            if on_host(logits):
                self.check()
            dicts = padded.to_list(key) if isinstance(targets, Targets) else targets
            losses = self._layer_by_layer(layers, dicts, num_boxes)
        # Models make no denoising queries for a batch without targets. Every rank still needs the same keys.
        nothing_to_denoise = "dn_meta" in outputs or padded.labels.shape[1] == 0
        return losses | self._absent_layers(losses, nothing_to_denoise)

    def total(self, losses: Mapping[str, Tensor]) -> Tensor:
        """Returns the sum of the losses that have a weight, each times its weight.

        A loss of the encoder, of denoising queries or of RT-DETR's `_aux` layers that `weight_dict` does not name takes
        the weight of its name without the suffix. A weight that names no loss is an error.
        """
        keys, weight_keys = _weighted_keys(tuple(losses), self._weights())
        values = torch.stack([losses[key].squeeze() if losses[key].dim() else losses[key] for key in keys])
        return values.float().dot(weight_vector([self.weight_dict[key] for key in weight_keys], values.device))

    def check(self) -> None:
        """Raises ValueError if the last call's targets were invalid. On a GPU that call could only give NaN."""
        if self._last_targets is not None:
            targets, key = self._last_targets
            targets.check(self.num_classes, boxes=key == "boxes")

    def _weights(self) -> _Weights:
        """A weight that is a tensor is not read, since that would wait for the device."""
        return tuple([(key, torch.is_tensor(weight) or bool(weight)) for key, weight in self.weight_dict.items()])

    def _is_unmodified(self) -> bool:
        matcher = self.matcher
        if not isinstance(matcher, HungarianMatcher) or has_hooks(matcher):
            return False
        if type(matcher).forward is not _MATCHER_FORWARD or "forward" in matcher.__dict__:
            return False
        if type(matcher).__call__ is not nn.Module.__call__:
            return False
        for name in self.losses:
            has_added_method = f"loss_{name}" not in _METHODS and hasattr(self, f"loss_{name}")
            if name not in _BUILT_IN_LOSSES or has_added_method:
                return False
        return all([getattr(type(self), name) is _METHODS[name] and name not in self.__dict__ for name in _METHODS])

    def _all_layers(
        self, layers: list[tuple[Layer, Outputs]], targets: AnyTargets, padded: Targets, num_boxes: Tensor | float
    ) -> Losses:
        assert isinstance(self.matcher, HungarianMatcher)
        _, last = layers[0]
        point_loss = self.point_loss if "masks" in self.losses else None
        core = LossCore(
            matcher=self.matcher,
            class_loss=self.kind,
            class_weight=self.class_weight(padded.counts.device),
            key=coords_key(last),
            point_loss=point_loss,
            iou_eps=self.matcher.iou_eps,
            localisation=localisation_of(last),
            union_matching=self.union_matching,
        )
        stacks = core.score([layer for layer, _ in layers], padded, num_boxes)
        losses = named_losses(stacks, LossNames.of(self.losses))
        if "masks" in self.losses and point_loss is None:
            indices = stacks[0].index_pairs(0, counts_of(targets))
            losses.update(self.loss_masks(last, targets, indices, num_boxes))  # type: ignore[arg-type]
        return losses

    def _layer_by_layer(
        self, layers: list[tuple[Layer, Outputs]], targets: TargetDicts, num_boxes: Tensor | float
    ) -> Losses:
        losses: Losses = {}
        for layer, source in layers:
            own_targets = targets
            own_num_boxes = torch.as_tensor(num_boxes)
            if layer.class_agnostic:
                own_targets = [{**target, "labels": torch.zeros_like(target["labels"])} for target in targets]
            if layer.given_pairs is None:
                indices = self.matcher({name: source[name] for name in source if name != "aux_outputs"}, own_targets)
            else:
                indices = given_index_pairs(layer, counts_of(targets))
                own_num_boxes = own_num_boxes * layer.given_pairs.shape[1] / getattr(self.matcher, "groups", 1)
            for loss in self.losses:
                if loss == "masks" and layer.suffix and self.point_loss is None:
                    continue
                options = {"log": False} if loss == "labels" and layer.suffix else {}
                values = self.get_loss(loss, source, own_targets, indices, own_num_boxes, **options)
                losses.update({name + layer.suffix: value for name, value in values.items()})
        return losses

    def _absent_layers(self, losses: Losses, nothing_to_denoise: bool) -> Losses:
        """Zeros for the weighted layers that a model may rightly leave out. Raises for any other."""
        zeros = {}
        for key, name, source in _absent_layer_keys(tuple(losses), self._weights(), self.point_loss is not None):
            if self.training and not (source == "_dn" and nothing_to_denoise):
                raise ValueError(
                    f"weight_dict has {key!r}, but the outputs have no such layer; make the model return it, remove "
                    "the weight, or call criterion.eval() if this is validation"
                )
            zeros[key] = torch.zeros_like(losses[name])
        return zeros


def _named_class_losses(losses: Sequence[str]) -> set[str]:
    return {NAMED_CLASS_LOSSES[name] for name in losses if name in NAMED_CLASS_LOSSES}


def _split(key: str) -> tuple[str, str]:
    """Returns a loss's name without its suffix, and "_aux", "_enc", "_interm", "_pre", "_dn" or ""."""
    parts = _KEY.fullmatch(key)
    assert parts is not None
    return parts["name"], parts["source"] or ""


def _is_unscored_mask_layer(key: str, keys: _Keys) -> bool:
    """The original's weight_dict lists the mask losses for every layer, though only the last has masks."""
    name, _ = _split(key)
    return name in ("loss_mask", "loss_dice") and name in keys


@torch.compiler.assume_constant_result
def _absent_layer_keys(keys: _Keys, weights: _Weights, all_have_masks: bool) -> tuple[tuple[str, str, str], ...]:
    """The weights of a loss that exists, for a layer that does not: each key, with the parts from `_split`."""
    absent = [key for key, weight in weights if weight and key not in keys]
    absent = [key for key in absent if all_have_masks or not _is_unscored_mask_layer(key, keys)]
    return tuple((key, *_split(key)) for key in absent if _split(key)[0] in keys)


@torch.compiler.assume_constant_result
def _weighted_keys(keys: _Keys, weights: _Weights) -> tuple[_Keys, _Keys]:
    """The keys that count in the total, and the keys of their weights."""
    given = dict(weights)
    names = {*keys, *[name for name, source in map(_split, keys) if source]}
    for key, weight in weights:
        if weight and key not in names and not _is_unscored_mask_layer(key, keys):
            raise ValueError(f"weight_dict has {key!r}, but there is no such loss; the losses are {', '.join(keys)}")
    result = {}
    for key in keys:
        name, source = (key, "") if key in given else _split(key)
        if key in given or (source and name in given):
            result[key] = name
    if not result:
        raise ValueError(f"weight_dict {list(given)} names none of the losses {list(keys)}")
    return tuple(result), tuple(result.values())
