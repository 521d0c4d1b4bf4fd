"""DETR's matcher and criterion as they are usually written: the baseline. Layer by layer, with SciPy,
and with every query costed against every image's targets. The method names are the original's."""

from typing import Any

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torchvision.ops import box_convert, generalized_box_iou

from fastdetr.losses.matcher import Outputs
from fastdetr.structures.results import Indices


def _pairwise_giou(first: Tensor, second: Tensor) -> Tensor:
    return generalized_box_iou(box_convert(first, "cxcywh", "xyxy"), box_convert(second, "cxcywh", "xyxy"))


class HungarianMatcher(nn.Module):
    key = "boxes"

    def __init__(self, cost_class: float = 1, cost_bbox: float = 5, cost_giou: float = 2) -> None:
        super().__init__()
        self.cost_class, self.cost_bbox, self.cost_giou = cost_class, cost_bbox, cost_giou

    def class_cost(self, logits: Tensor) -> Tensor:
        return -logits.softmax(-1)

    @torch.no_grad()
    def forward(self, outputs: Outputs, targets: Any) -> Indices:
        key = self.key
        logits, coords = outputs["pred_logits"].float(), outputs[f"pred_{key}"].flatten(0, 1).float()
        labels, truth = (torch.cat([target[name] for target in targets]) for name in ("labels", key))
        cost = self.cost_class * self.class_cost(logits.flatten(0, 1))[:, labels] + self.cost_bbox * torch.cdist(
            coords, truth, p=1
        )
        if key == "boxes":
            cost -= self.cost_giou * _pairwise_giou(coords, truth)
        blocks = cost.unflatten(0, logits.shape[:2]).cpu().split([len(target[key]) for target in targets], 2)
        pairs = (linear_sum_assignment(block[image]) for image, block in enumerate(blocks))
        return [(torch.from_numpy(queries), torch.from_numpy(matched)) for queries, matched in pairs]


class SetCriterion(nn.Module):
    empty_weight: Tensor

    def __init__(
        self, num_classes: int, matcher: nn.Module, weight_dict: dict[str, float], eos_coef: float, losses: list[str]
    ) -> None:
        super().__init__()
        self.num_classes, self.matcher, self.weight_dict, self.eos_coef, self.losses = (
            num_classes,
            matcher,
            weight_dict,
            eos_coef,
            losses,
        )
        self.register_buffer("empty_weight", torch.tensor([1.0] * num_classes + [eos_coef]))

    def _pairs(self, targets: Any, indices: Indices, name: str) -> tuple[tuple[Tensor, Tensor], Tensor]:
        images = torch.cat([torch.full_like(queries, image) for image, (queries, _) in enumerate(indices)])
        truth = torch.cat([target[name][matched] for target, (_, matched) in zip(targets, indices, strict=True)])
        return (images, torch.cat([queries for queries, _ in indices])), truth

    def loss_labels(
        self, outputs: Outputs, targets: Any, indices: Indices, num_boxes: float, log: bool = True
    ) -> dict[str, Tensor]:
        logits, (where, labels) = outputs["pred_logits"].float(), self._pairs(targets, indices, "labels")
        classes = labels.new_full(logits.shape[:2], self.num_classes)
        classes[where] = labels
        right = (logits[where].argmax(-1) == labels).sum() / max(len(labels), 1) if log else None
        return {"loss_ce": F.cross_entropy(logits.mT, classes, self.empty_weight)} | (
            {} if right is None else {"class_error": 100 - 100 * right}
        )

    def loss_boxes(self, outputs: Outputs, targets: Any, indices: Indices, num_boxes: float) -> dict[str, Tensor]:
        where, truth = self._pairs(targets, indices, "boxes")
        boxes = outputs["pred_boxes"][where].float()
        return {
            "loss_bbox": (boxes - truth).abs().sum() / num_boxes,
            "loss_giou": (1 - _pairwise_giou(boxes, truth).diag()).sum() / num_boxes,
        }

    def loss_lines(self, outputs: Outputs, targets: Any, indices: Indices, num_boxes: float) -> dict[str, Tensor]:
        where, truth = self._pairs(targets, indices, "lines")
        return {"loss_line": (outputs["pred_lines"][where] - truth).abs().sum() / num_boxes}

    def loss_cardinality(self, outputs: Outputs, targets: Any, indices: Indices, num_boxes: float) -> dict[str, Tensor]:
        found = (outputs["pred_logits"].argmax(-1) != self.num_classes).sum(1)
        return {
            "cardinality_error": (found - found.new_tensor([len(target["labels"]) for target in targets]))
            .abs()
            .float()
            .mean()
        }

    def forward(self, outputs: Outputs, targets: Any) -> dict[str, Tensor]:
        num_boxes = max(1, sum(len(target["labels"]) for target in targets))
        results: dict[str, Tensor] = {}
        for suffix, layer in [
            ("", outputs),
            *((f"_{index}", layer) for index, layer in enumerate(outputs.get("aux_outputs", ()))),
        ]:
            indices = self.matcher(layer, targets)
            for loss in self.losses:
                options = {"log": not suffix} if loss == "labels" else {}
                values = getattr(self, f"loss_{loss}")(layer, targets, indices, num_boxes, **options)
                results |= {name + suffix: value for name, value in values.items()}
        return results


def plain_criterion(ours: Any) -> SetCriterion:
    matcher = HungarianMatcher(ours.matcher.cost_class, ours.matcher.cost_bbox, ours.matcher.cost_giou)
    matcher.key = "lines" if "lines" in ours.losses else "boxes"
    return SetCriterion(ours.num_classes, matcher, ours.weight_dict, ours.eos_coef, ours.losses).to(
        ours.empty_weight.device
    )


def weighted_sum(losses: dict[str, Tensor], weights: dict[str, float]) -> Any:
    return sum(losses[name] * weight for name, weight in weights.items() if name in losses)
