"""The matchers and criteria of facebookresearch/Mask2Former, and of transformers' Mask2Former and EoMT."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.integrations.criteria.adapters import learned_targets
from fastdetr.integrations.criteria.transformers_criteria import accelerate_num_boxes
from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.replacement import Replacement, Replacer, child_edit, mixin_for
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in, trial_copy
from fastdetr.losses.core import LossCore, mean_num_boxes
from fastdetr.losses.matcher import HungarianMatcher, Outputs
from fastdetr.losses.outputs import find_layers
from fastdetr.losses.point_masks import PointLoss
from fastdetr.losses.scored import Losses, LossNames, named_losses
from fastdetr.reference.class_loss import ClassLoss
from fastdetr.runtime.backends import backend
from fastdetr.structures.results import Assignment, Indices
from fastdetr.structures.targets import TargetDicts, Targets, packed

# Gives a host's arguments the form that the original's have.
Translation = Callable[..., tuple[Outputs, TargetDicts]]


class _AvoidsNonFinite(HungarianMatcher):
    """transformers matches a query whose cost is not finite only when no other is left."""

    def solve(self, cost: Tensor, targets: Targets) -> Assignment:
        highest = torch.finfo(cost.dtype).max
        return super().solve(cost.nan_to_num(highest, highest, highest), targets)


class _Matcher(Replacement):
    """What the two hosts' matchers share."""

    solver: type[HungarianMatcher] = HungarianMatcher
    translated: Translation

    def ours(self: Any) -> HungarianMatcher:
        """Our matcher with the host's present settings."""
        mask_costs = {"cost_mask": self.cost_mask, "cost_dice": self.cost_dice, "num_points": self.num_points}
        return self.solver(self.cost_class, 0, 0, **mask_costs)

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        _, targets = self.translated(*arguments, **options)
        return _size_obstacle(targets)

    def fused_forward(self, *arguments: Any, **options: Any) -> Indices:
        outputs, targets = self.translated(*arguments, **options)
        return self.ours()({name: outputs[name] for name in ("pred_logits", "pred_masks")}, targets)


class _Criterion(Replacement):
    """What the two hosts' criteria share."""

    matcher_kind: type[_Matcher]
    names: LossNames
    translated: Translation

    def num_masks(self, counts: Tensor, layers: int) -> Tensor:
        """What the mask losses are divided by."""
        return mean_num_boxes(counts)

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        _, targets = self.translated(*arguments, **options)
        return _criterion_obstacle(self, self.matcher_kind) or _size_obstacle(targets) or learned_targets(targets)

    def fused_forward(self: Any, *arguments: Any, **options: Any) -> Losses:
        outputs, targets = self.translated(*arguments, **options)
        logits = outputs["pred_logits"]
        padded = packed(targets, logits.device, logits.shape[-1] - 1, "masks", masks=True)
        scored = {name: outputs.get(name) for name in ("pred_logits", "pred_masks", "aux_outputs")}
        layers = [layer for layer, _ in find_layers(scored, padded)]
        point_loss = PointLoss(self.num_points, self.oversample_ratio, self.importance_sample_ratio)
        class_loss = ClassLoss.named("cross_entropy")
        core = LossCore(self.matcher.ours(), class_loss, self.empty_weight, "masks", point_loss=point_loss)
        return named_losses(core.score(layers, padded, self.num_masks(padded.counts, len(layers))), self.names)


class OriginalMatcher(_Matcher):
    """facebookresearch/Mask2Former's matcher."""

    known = KnownCode("masks/Mask2Former matcher")

    @staticmethod
    def translated(outputs: Outputs, targets: TargetDicts) -> tuple[Outputs, TargetDicts]:
        return outputs, targets


class OriginalCriterion(_Criterion):
    """facebookresearch/Mask2Former's criterion."""

    known = KnownCode("masks/Mask2Former criterion")
    matcher_kind = OriginalMatcher
    names = LossNames(l1=None, giou=None)
    translated = staticmethod(OriginalMatcher.translated)


class TransformersMatcher(_Matcher):
    """The matcher of transformers' Mask2Former and EoMT."""

    known = KnownCode("masks/transformers matcher")
    solver = _AvoidsNonFinite

    @staticmethod
    def translated(
        masks_queries_logits: Tensor,
        class_queries_logits: Tensor,
        mask_labels: Sequence[Tensor],
        class_labels: Sequence[Tensor],
        auxiliary_predictions: Sequence[Mapping[str, Tensor]] | None = None,
    ) -> tuple[Outputs, TargetDicts]:
        earlier = [
            {"pred_logits": layer["class_queries_logits"], "pred_masks": layer["masks_queries_logits"]}
            for layer in auxiliary_predictions or ()
        ]
        outputs = {"pred_logits": class_queries_logits, "pred_masks": masks_queries_logits, "aux_outputs": earlier}
        targets = [{"labels": labels, "masks": masks} for labels, masks in zip(class_labels, mask_labels, strict=True)]
        return outputs, targets


class TransformersCriterion(_Criterion):
    """The criterion of transformers' Mask2Former and EoMT."""

    known = KnownCode("masks/transformers criterion")
    matcher_kind = TransformersMatcher
    names = LossNames(class_loss="loss_cross_entropy", l1=None, giou=None)
    translated = staticmethod(TransformersMatcher.translated)

    def num_masks(self, counts: Tensor, layers: int) -> Tensor:
        """They average once for each layer, and another rank's batch may be running their code."""
        return accelerate_num_boxes(counts, collective_calls=layers)

    def cannot_fuse(self, *arguments: Any, **options: Any) -> str | None:
        outputs, _ = self.translated(*arguments, **options)
        is_overridden = type(self).forward is not Replacement.forward or "forward" in self.__dict__
        if outputs["aux_outputs"] and is_overridden:
            return "its forward, which it calls again for each layer, has been replaced"
        return super().cannot_fuse(*arguments, **options)


def _size_obstacle(targets: TargetDicts) -> str | None:
    """The hosts then match each image's masks as they are, but pad them for the loss."""
    sizes = {tuple(target["masks"].shape[1:]) for target in targets}
    return "its target masks differ in size" if len(sizes) > 1 else None


def _criterion_obstacle(criterion: Any, matcher_kind: type[_Matcher]) -> str | None:
    if not isinstance(criterion.matcher, matcher_kind):
        return "its matcher is not a known one"
    if sorted(getattr(criterion, "losses", ("labels", "masks"))) != ["labels", "masks"]:
        return f"its losses are {list(criterion.losses)}"
    return child_edit("matcher", criterion.matcher, matcher_kind.known)


def _try_on_small_inputs(module: nn.Module, mixin: type[Replacement]) -> None:
    """For a release of transformers that is newer than our digests."""
    with trial_copy(module) as theirs:
        classes = len(getattr(theirs, "empty_weight", range(3)))
        targets = [torch.rand(count, 16, 12).round() for count in (3, 0)]
        labels = [torch.randint(classes - 1, (len(masks),)) for masks in targets]
        arguments = 3 * torch.randn(2, 5, 8, 6), torch.randn(2, 5, classes), targets, labels
        if issubclass(mixin, _Criterion):
            # Its own may wait for other ranks, and they need not be patching now.
            theirs.get_num_masks = theirs.num_masks = lambda *arguments, **options: 3
        random_state = torch.get_rng_state()
        with backend("reference"):
            expected = theirs(*arguments)
        torch.set_rng_state(random_state)
        mix_in(theirs, mixin)
        torch.testing.assert_close(theirs.fused_forward(*arguments), expected, rtol=1e-3, atol=1e-5)


def replace_matcher(module: nn.Module) -> str | None:
    """For a matcher with Mask2Former's settings."""
    if not all(hasattr(module, name) for name in ("cost_class", "cost_mask", "cost_dice", "num_points")):
        return None
    mix_in(module, mixin_for(module, [TransformersMatcher, OriginalMatcher], _try_on_small_inputs))
    return "batched exact matcher with a fused mask cost"


def replace_criterion(module: nn.Module) -> str | None:
    """For a criterion with Mask2Former's settings. Its matcher has been offered to the replacers before it."""
    if not all(hasattr(module, name) for name in ("matcher", "num_points", "importance_sample_ratio")):
        return None
    mixin = mixin_for(module, [TransformersCriterion, OriginalCriterion], _try_on_small_inputs)
    obstacle = _criterion_obstacle(module, mixin.matcher_kind)
    if obstacle:
        raise CannotPatch(obstacle)
    mix_in(module, mixin)
    return "fused class and mask losses over all layers"


REPLACERS: list[Replacer] = [Replacer("loss", replace_matcher), Replacer("loss", replace_criterion)]
