"""What the adapters of matchers and criteria have in common."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from fastdetr.integrations.machinery.known_code import KnownCode, require_one
from fastdetr.integrations.machinery.replacement import Replacement
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in
from fastdetr.losses.matcher import HungarianMatcher, Outputs
from fastdetr.losses.scored import NAMED_CLASS_LOSSES
from fastdetr.nn.stock import has_hooks
from fastdetr.structures.targets import TargetDicts


class MatcherAdapter(Replacement):
    """Stands in for a matcher that takes DETR's outputs and targets."""

    def ours(self) -> HungarianMatcher:
        """Returns our matcher with the host's present settings."""
        raise NotImplementedError

    def fused_forward(self, outputs: Outputs, targets: TargetDicts) -> Any:
        """Returns each image's pairs."""
        return self.ours()({name: outputs[name] for name in ("pred_logits", "pred_boxes")}, targets)


class CriterionAdapter(Replacement):
    """Stands in for a criterion with a `matcher` and a list of `losses`.

    Whether it can must not depend on a batch's contents, since ranks that took different paths would not meet in the
    same collective calls.
    """

    known_losses: Sequence[str]

    def cannot_fuse(self: Any, *arguments: Any, **options: Any) -> str | None:
        """Says why the host's code must run, or returns None. At patching time there are no arguments."""
        class_losses = [name for name in self.losses if name in ("labels", *NAMED_CLASS_LOSSES)]
        if len(class_losses) != 1 or not set(self.losses) <= set(self.known_losses):
            return f"its losses are {list(self.losses)}"
        return self.matcher_obstacle()

    def matcher_obstacle(self: Any) -> str | None:
        """Says why our matcher cannot stand in for the host's, or returns None."""
        if not isinstance(self.matcher, MatcherAdapter):
            return "its matcher is not a known one"
        return child_edit("matcher", self.matcher, self.matcher.known) or self.matcher.cannot_fuse()


def child_edit(name: str, child: Any, known: KnownCode) -> str | None:
    """Says why a child module cannot be bypassed, or returns None."""
    if has_hooks(child) or "forward" in child.__dict__:
        return f"its {name} is hooked, or has another forward"
    if hasattr(child, "unpatched_class") and "unpatched_class" not in vars(type(child)):
        return f"its {name} has been given another class"
    edit = known.later_edit(child)
    return edit and f"in its {name}, {edit}"


def adapt(module: nn.Module, adapters: Sequence[type[Replacement]]) -> None:
    """Mixes in the adapter whose host the module is. Raises CannotPatch if there is none, or if it could not run."""
    by_code = {adapter.known: adapter for adapter in adapters}
    adapter = by_code[require_one(module, list(by_code))]
    host = type(module)
    mix_in(module, adapter)
    obstacle = module.cannot_fuse()  # type: ignore[operator]
    if obstacle:
        module.__class__ = host
        raise CannotPatch(obstacle)
