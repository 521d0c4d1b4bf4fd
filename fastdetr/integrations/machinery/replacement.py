"""The base of every mixin that replaces a module's `forward` whole, and the record that offers one to `patch`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import nn

from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.swapping import CannotPatch
from fastdetr.nn.stock import has_hooks
from fastdetr.runtime.backends import current_backend
from fastdetr.runtime.log import warn_once


class Replacer(NamedTuple):
    """One way to speed up one kind of module.

    Attributes:
        part: The name by which `only=` and `skip=` choose it.
        replace: Changes the module and says what now runs. It returns None for a module that is not its concern,
            and raises CannotPatch for one that is but must stay. Later replacers still get their turn then.
    """

    part: str
    replace: Callable[[Any], str | None]


class Replacement:
    """Runs `fused_forward` while that is known to give the host's result, and otherwise the host's own code.

    A subclass names the host's code in `known`, reads every setting from the module on each call, and lists in
    `cannot_fuse` whatever else it relies on, such as unhooked children.
    """

    known: ClassVar[KnownCode]

    def fused_forward(self, *arguments: Any, **options: Any) -> Any:
        """Takes the host's arguments, and returns its result."""
        raise NotImplementedError

    def cannot_fuse(self, *arguments: Any, **options: Any) -> str | None:
        """Says why this call must run the host's code, or returns None."""
        return None

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        """Chooses between `fused_forward` and the host's `forward`."""
        if runs_fused(self, lambda: self.known.later_edit(self) or self.cannot_fuse(*arguments, **options)):
            return self.fused_forward(*arguments, **options)
        return super().forward(*arguments, **options)  # type: ignore[misc]


Mixin = TypeVar("Mixin", bound=type[Replacement])


def mixin_for(
    module: nn.Module, mixins: Sequence[Mixin], trial: Callable[[nn.Module, Mixin], None] | None = None
) -> Mixin:
    """Returns the mixin whose host the module is a version of, or raises CannotPatch with the edits to the nearest.

    `trial` takes the module and a mixin, and raises CannotPatch unless they agree. It admits unrecorded releases.
    """
    reasons = []
    for mixin in sorted(mixins, key=lambda mixin: mixin.known.distance(module)):
        try:
            mixin.known.require(module, functools.partial(trial, module, mixin) if trial else None)
        except CannotPatch as reason:
            reasons.append(reason)
        else:
            return mixin
    raise reasons[0]


def child_edit(name: str, child: Any, known: KnownCode) -> str | None:
    """Says why a child module of known code cannot be bypassed, or returns None."""
    if has_hooks(child) or type(child).__call__ is not nn.Module.__call__:
        return f"its {name} has a hook, or another __call__"
    for entry in known.entries:
        if entry in child.__dict__:
            return f"its {name} has another {entry}"
    if hasattr(child, "unpatched_class") and "unpatched_class" not in vars(type(child)):
        return f"its {name} has been given another class"
    edit = known.later_edit(child)
    return edit and f"in its {name}, {edit}"


def runs_fused(module: nn.Module, find_obstacle: Callable[[], str | None]) -> bool:
    """Whether a patched module may take its fast path now. If an obstacle stops it, that is logged once."""
    if current_backend() == "reference":
        return False
    obstacle = find_obstacle()
    if obstacle:
        say_fallback(type(module).__name__, obstacle)
    return not obstacle


@torch.compiler.assume_constant_result
def say_fallback(name: str, obstacle: str) -> None:
    """Logs once that a patched part runs its host's code."""
    warn_once(f"a patched {name} runs its own code, because {obstacle}")
