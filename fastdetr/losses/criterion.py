import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastdetr.losses.detr_masks import mask_losses
from fastdetr.losses.matched_loss import matched_loss
from fastdetr.losses.matcher import (
    AnyTargets,
    HungarianMatcher,
    Indices,
    Outputs,
    coords_key,
    counts_of,
    index_pairs,
    packed,
)
from fastdetr.losses.stacking import scalars, stacked, weighted_total
from fastdetr.nn.stock import has_hooks
from fastdetr.ops.set_loss import loss_constants
from fastdetr.reference import set_loss as reference
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.runtime.backends import on_host
from fastdetr.structures.results import Assignment
from fastdetr.structures.targets import Targets

Losses = dict[str, Tensor]
TargetDicts = Sequence[Mapping[str, Any]]
_METHODS: tuple[str, ...] = ("get_loss", "loss_labels", "loss_boxes", "loss_lines", "loss_cardinality", "loss_masks")
_METHODS += ("_get_src_permutation_idx", "_get_tgt_permutation_idx")
# For each entry of `losses`, its keys and their rows among the op's three terms and two metrics.
_ROWS = {
    "labels": {"loss_ce": 0, "class_error": 3},
    "boxes": {"loss_bbox": 1, "loss_giou": 2},
    "lines": {"loss_line": 1},
    "cardinality": {"cardinality_error": 4},
    "masks": {},
}


def _places(losses: tuple[str, ...], layers: int) -> tuple[tuple[str, int], ...]:
    """Each key, in the original's order, with its place among the op's flattened terms and metrics."""
    rows = {name: row for loss in losses for name, row in _ROWS[loss].items()}
    places = [(name, row * layers + layers - 1) for name, row in rows.items()]
    rows.pop("class_error", None)
    earlier = [(f"{name}_{layer}", row * layers + layer) for layer in range(layers - 1) for name, row in rows.items()]
    return (*places, *earlier)


_kept_places = functools.cache(_places)


def mean_num_boxes(counts: Tensor, groups: int = 1) -> Tensor:
    """The number of targets averaged over ranks, at least 1, without leaving the device."""
    total = counts.sum(dtype=torch.float32) * groups
    if _world_size() > 1:
        dist.all_reduce(total)
    return (total / _world_size()).clamp(min=1)


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


class SetCriterion(nn.Module):
    """DETR's losses, unweighted, with suffixes _0, _1, ... for the auxiliary outputs.

    All layers are matched and scored at once. With another matcher, or with any loss method
    overridden, it goes layer by layer through those instead, as the original does.
    """

    empty_weight: Tensor

    def __init__(
        self,
        num_classes: int,
        matcher: Any,
        weight_dict: dict[str, float],
        eos_coef: float,
        losses: Sequence[str],
        *,
        class_loss: str = "cross_entropy",
        alpha: float | None = None,
        gamma: float = 2.0,
    ) -> None:
        super().__init__()
        self.num_classes, self.matcher, self.weight_dict = num_classes, matcher, weight_dict
        self.eos_coef, self.losses = eos_coef, losses
        self.kind = ClassLoss.named(class_loss, alpha, gamma)
        self.register_buffer("empty_weight", torch.tensor([1.0] * num_classes + [eos_coef]))
        self._last_targets: tuple[Targets, bool] | None = None

    def forward(self, outputs: Outputs, targets: AnyTargets, num_boxes: Tensor | float | None = None) -> Losses:
        """Give `num_boxes` to keep its average over ranks out of a CUDA graph."""
        logits, key = outputs["pred_logits"], coords_key(outputs)
        if self.kind.object_classes(logits) != self.num_classes:
            expected = self.num_classes + self.kind.is_softmax
            raise ValueError(
                f"{self.num_classes} classes need {expected} logits for {self.kind.name}, got {logits.shape[-1]}"
            )
        padded = packed(targets, logits.device, self.num_classes, key)
        self._last_targets = padded, key == "boxes"
        layers = [*outputs.get("aux_outputs", ()), outputs]
        all_at_once = self._is_stock() and all([layer["pred_logits"].shape == logits.shape for layer in layers])
        if num_boxes is None and (_world_size() > 1 or not all_at_once or "masks" in self.losses):
            num_boxes = mean_num_boxes(padded.counts, getattr(self.matcher, "groups", 1))
        if all_at_once:
            return self._all_layers(layers, targets, padded, num_boxes)
        if on_host(logits):
            self.check()
        return self._layer_by_layer(
            layers, targets.to_list(key) if isinstance(targets, Targets) else targets, num_boxes
        )

    def total(self, losses: Mapping[str, Tensor]) -> Tensor:
        """The sum of the losses that `weight_dict` names, each times its weight."""
        names = [name for name in losses if name in self.weight_dict]
        if not names:
            raise ValueError(f"weight_dict {list(self.weight_dict)} names none of the losses {list(losses)}")
        return weighted_total([losses[name] for name in names], [float(self.weight_dict[name]) for name in names])

    def check(self) -> None:
        """Raises ValueError if the last call's targets were invalid. On a GPU that call could only give NaN."""
        if self._last_targets is not None:
            targets, boxes = self._last_targets
            targets.check(self.num_classes, boxes=boxes)

    def _is_stock(self) -> bool:
        matcher = self.matcher
        return (
            isinstance(matcher, HungarianMatcher)
            and type(matcher).forward is HungarianMatcher.forward
            and "forward" not in matcher.__dict__
            and not has_hooks(matcher)
            and all([getattr(type(self), name) is _STOCK[name] and name not in self.__dict__ for name in _METHODS])
            and all([name in _ROWS for name in self.losses])
        )

    def _all_layers(self, layers: list[Outputs], targets: AnyTargets, padded: Targets, num_boxes: Any) -> Losses:
        key = coords_key(layers[-1])
        logits, coords = [stacked([layer[name] for layer in layers]) for name in ("pred_logits", f"pred_{key}")]
        result, (query_of_target, status) = matched_loss(
            self.matcher, logits, coords, padded, key, self.kind, self.empty_weight, num_boxes
        )
        values = [*scalars(result.terms), *result.metrics.view(-1).unbind()]
        places = (_places if torch.compiler.is_compiling() else _kept_places)(tuple(self.losses), len(layers))
        losses = {name: values[place] for name, place in places}
        if "masks" in self.losses:
            indices = index_pairs(Assignment(query_of_target[-1], status[-1]), counts_of(targets), logits.shape[2])
            losses.update(self.loss_masks(layers[-1], targets, indices, num_boxes))
        return losses

    def _layer_by_layer(self, layers: list[Outputs], targets: TargetDicts, num_boxes: Any) -> Losses:
        *earlier, last = layers
        losses: Losses = {}
        indices = self.matcher({name: value for name, value in last.items() if name != "aux_outputs"}, targets)
        for loss in self.losses:
            losses.update(self.get_loss(loss, last, targets, indices, num_boxes))
        for index, layer in enumerate(earlier):
            indices = self.matcher(layer, targets)
            for loss in self.losses:
                if loss != "masks":
                    values = self.get_loss(
                        loss, layer, targets, indices, num_boxes, **({"log": False} if loss == "labels" else {})
                    )
                    losses.update({f"{name}_{index}": value for name, value in values.items()})
        return losses

    # The original's methods, for subclasses to override or call.

    def get_loss(
        self, loss: str, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Any, **options: Any
    ) -> Losses:
        if not hasattr(self, f"loss_{loss}"):
            raise ValueError(f"unknown loss {loss!r}: use one of {', '.join(_ROWS)}, or define loss_{loss}")
        return getattr(self, f"loss_{loss}")(outputs, targets, indices, num_boxes, **options)

    def loss_labels(
        self, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Any, log: bool = True
    ) -> Losses:
        terms, class_error = self._one_layer(outputs, targets, indices, num_boxes)
        return {"loss_ce": terms[0]} | ({"class_error": class_error} if log else {})

    def loss_boxes(self, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Any) -> Losses:
        _, l1, giou = self._one_layer(outputs, targets, indices, num_boxes)[0]
        return {"loss_bbox": l1, "loss_giou": giou}

    def loss_lines(self, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Any) -> Losses:
        return {"loss_line": self._one_layer(outputs, targets, indices, num_boxes)[0][1]}

    def loss_cardinality(self, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Any) -> Losses:
        logits = outputs["pred_logits"].detach()[None]
        counts = packed(targets, logits.device, self.num_classes, coords_key(outputs)).counts
        best = logits[..., : self.num_classes].amax(3, keepdim=True)
        is_object = best >= logits[..., -1:] if self.kind.is_softmax else best > 0
        return {"cardinality_error": reference.cardinality_error(is_object, counts)[0]}

    def loss_masks(self, outputs: Outputs, targets: Any, indices: Indices, num_boxes: Any) -> Losses:
        if isinstance(targets, Targets) or not all(["masks" in target for target in targets]):
            raise ValueError("the mask losses need targets as a list of dicts, each with 'masks'")
        focal, dice = mask_losses(outputs, [target["masks"] for target in targets], indices)
        return {"loss_mask": focal / num_boxes, "loss_dice": dice / num_boxes}

    def _get_src_permutation_idx(self, indices: Indices) -> tuple[Tensor, Tensor]:
        return _with_images([queries for queries, _ in indices])

    def _get_tgt_permutation_idx(self, indices: Indices) -> tuple[Tensor, Tensor]:
        return _with_images([matched for _, matched in indices])

    def _one_layer(
        self, outputs: Outputs, targets: TargetDicts, indices: Indices, num_boxes: Any
    ) -> tuple[Sequence[Tensor], Tensor]:
        """The three terms and the class error. Not by the kernel, since any matcher may name a query twice."""
        key = coords_key(outputs)
        logits, coords, boxes = outputs["pred_logits"][None], outputs[f"pred_{key}"][None], key == "boxes"
        matched, queries = paired_targets(targets, indices, logits.device, key)
        constants = loss_constants(logits, self.kind, boxes, self.empty_weight, num_boxes)
        result = reference.set_loss(logits, coords, matched, queries[None, :, None], None, *constants, self.kind, boxes)
        return scalars(result.terms), result.class_error[0]


_STOCK = {name: getattr(SetCriterion, name) for name in _METHODS}


def paired_targets(
    targets: TargetDicts, indices: Indices, device: torch.device, key: str = "boxes"
) -> tuple[Targets, Tensor]:
    """One target for each pair, so that a target may be in several, and its query [B, P]."""
    chosen = [
        {name: target[name][matched] for name in ("labels", key)}
        for target, (_, matched) in zip(targets, indices, strict=True)
    ]
    padded = Targets.from_list(chosen, key=key).to(device)
    queries = [torch.as_tensor(queries, device=device) for queries, _ in indices]
    return padded, nn.utils.rnn.pad_sequence(queries, batch_first=True).long()


def _with_images(per_image: list[Tensor]) -> tuple[Tensor, Tensor]:
    images = [torch.full_like(chosen, image) for image, chosen in enumerate(per_image)]
    return torch.cat(images), torch.cat(per_image)
