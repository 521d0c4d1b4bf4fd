"""The matcher and criterion of the original DETR repository, and of the forks that kept them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.replacement import Replacement, Replacer
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in
from fastdetr.losses.core import Layer, LossCore, Losses, LossNames, mean_num_boxes
from fastdetr.losses.matcher import HungarianMatcher, Outputs
from fastdetr.nn.stock import has_hooks
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.structures.results import Indices
from fastdetr.structures.targets import TargetDicts, counts_of, packed


class DetrMatcher(Replacement):
    """DETR's matcher."""

    known = KnownCode("original/DETR matcher")

    def ours(self: Any) -> HungarianMatcher:
        """Our matcher with the host's present weights."""
        return HungarianMatcher(self.cost_class, self.cost_bbox, self.cost_giou)

    def cannot_fuse(self, outputs: Outputs, targets: TargetDicts) -> str | None:
        return None if getattr(self, "key", "boxes") == "boxes" else "it does not match boxes"

    def fused_forward(self, outputs: Outputs, targets: TargetDicts) -> Indices:
        return self.ours()({name: outputs[name] for name in ("pred_logits", "pred_boxes")}, targets)


class DetrCriterion(Replacement):
    """DETR's criterion. Its mask losses stay its own, on our pairs."""

    known = KnownCode("original/DETR criterion")

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        matcher = self.matcher
        if not isinstance(matcher, DetrMatcher) or "forward" in matcher.__dict__ or has_hooks(matcher):  # type: ignore[arg-type]
            return "its matcher is edited or hooked"
        if not set(self.losses) <= {"labels", "boxes", "cardinality", "masks"}:
            return f"its losses are {list(self.losses)}"
        return matcher.known.later_edit(matcher)  # type: ignore[arg-type]

    def fused_forward(self: Any, outputs: Mapping[str, Any], targets: TargetDicts) -> Losses:
        sources = {"": outputs} | {f"_{index}": aux for index, aux in enumerate(outputs.get("aux_outputs", ()))}
        layers = [Layer(suffix, source["pred_logits"], source["pred_boxes"]) for suffix, source in sources.items()]
        padded = packed(targets, layers[0].logits.device, self.num_classes, "boxes")
        num_boxes = mean_num_boxes(padded.counts)
        core = LossCore(self.matcher.ours(), ClassLoss.named("cross_entropy"), self.empty_weight)
        stacks = core.score(layers, padded, num_boxes)
        losses: dict[str, Tensor] = {}
        for stack in stacks:
            losses |= stack.named(LossNames.of(self.losses))
        if "masks" in self.losses:
            losses |= self.loss_masks(outputs, targets, stacks[0].index_pairs(0, counts_of(targets)), num_boxes)
        return losses


def replace_matcher(module: nn.Module) -> str | None:
    """For a matcher with DETR's three weights."""
    if not all(hasattr(module, f"cost_{term}") for term in ("class", "bbox", "giou")):
        return None
    DetrMatcher.known.require(module)
    mix_in(module, DetrMatcher)
    return "batched exact matcher"


def replace_criterion(module: nn.Module) -> str | None:
    """For a criterion with DETR's attributes. Its matcher has been offered to the replacers before it."""
    if not all(hasattr(module, name) for name in ("matcher", "losses", "num_classes")):
        return None
    DetrCriterion.known.require(module)
    obstacle = DetrCriterion.cannot_fuse(module)
    if obstacle:
        raise CannotPatch(obstacle)
    mix_in(module, DetrCriterion)
    return "fused loss over all layers"


REPLACERS: list[Replacer] = [Replacer("loss", replace_matcher), Replacer("loss", replace_criterion)]
