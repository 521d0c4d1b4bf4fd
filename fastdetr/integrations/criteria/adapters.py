"""What the adapters of matchers and criteria have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastdetr.integrations.machinery.replacement import Replacement, child_edit, mixin_for
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in
from fastdetr.losses.matcher import HungarianMatcher, Outputs
from fastdetr.losses.scored import NAMED_CLASS_LOSSES
from fastdetr.structures.targets import TargetDicts

_LOSS_SETTINGS = ("alpha", "gamma", "focal_alpha", "mal_alpha")


class MatcherAdapter(Replacement):
    """Stands in for a matcher that takes DETR's outputs and targets."""

    def ours(self) -> HungarianMatcher:
        """Returns our matcher with the host's present settings."""
        raise NotImplementedError

    def cannot_fuse(self, *arguments: Any, **options: Any) -> str | None:
        """Says why the host's code must run, or returns None."""
        return tensor_setting(self, ("cost_class", "cost_bbox", "cost_giou", *_LOSS_SETTINGS))

    def fused_forward(self, outputs: Outputs, targets: TargetDicts) -> Any:
        """Returns each image's pairs."""
        return self.ours()({name: outputs[name] for name in ("pred_logits", "pred_boxes")}, targets)


class CriterionAdapter(Replacement):
    """Stands in for a criterion with a `matcher` and a list of `losses`.

    Whether it can must not depend on a batch's values, since ranks that took different paths would not meet in the
    same collective calls.
    """

    known_losses: Sequence[str]

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        """Says why the host's code must run, or returns None. At patching time there are no arguments."""
        class_losses = [name for name in self.losses if name in ("labels", *NAMED_CLASS_LOSSES)]
        if len(class_losses) != 1 or not set(self.losses) <= set(self.known_losses):
            return f"its losses are {list(self.losses)}"
        targets = arguments[1] if len(arguments) > 1 else options.get("targets", ())
        return tensor_setting(self) or learned_targets(targets) or self.matcher_obstacle()

    def matcher_obstacle(self: Any) -> str | None:
        """Says why our matcher cannot stand in for the host's, or returns None."""
        if not isinstance(self.matcher, MatcherAdapter):
            return "its matcher is not a known one"
        return child_edit("matcher", self.matcher, self.matcher.known) or self.matcher.cannot_fuse()


def tensor_setting(owner: object, names: Sequence[str] = _LOSS_SETTINGS) -> str | None:
    """Says which of these settings is a tensor. It may be learned, or differ by class, and the ops take numbers."""
    for name in names:
        if isinstance(getattr(owner, name, None), Tensor):
            return f"its {name} is a tensor"
    return None


def learned_targets(targets: TargetDicts) -> str | None:
    """The hosts pass a gradient on to the targets, such as a teacher's boxes, and the ops do not."""
    values = [target[name] for target in targets for name in ("boxes", "masks") if name in target]
    needs_grad = any([isinstance(value, Tensor) and value.requires_grad for value in values])
    return "its targets need a gradient" if needs_grad and torch.is_grad_enabled() else None


def adapt(module: nn.Module, adapters: Sequence[type[Replacement]]) -> None:
    """Mixes in the adapter whose host the module is. Raises CannotPatch if there is none, or if it could not run."""
    host = type(module)
    mix_in(module, mixin_for(module, adapters))
    obstacle = module.cannot_fuse()  # type: ignore[operator]
    if obstacle:
        module.__class__ = host
        raise CannotPatch(obstacle)
