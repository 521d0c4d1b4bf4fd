"""`fastdetr.patch`: offers each module of a model to the replacers, and reports what became of it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from fastdetr.integrations import (
    attention,
    deformable_layers,
    deformable_modules,
    deformable_sampling,
    linear,
    solver,
    torchvision_detectors,
)
from fastdetr.integrations.convolutions import networks
from fastdetr.integrations.criteria import mask2former
from fastdetr.integrations.criteria import replacers as criteria
from fastdetr.integrations.machinery.replacement import Replacer
from fastdetr.integrations.machinery.swapping import CannotPatch, is_ours
from fastdetr.runtime.log import logger

Module = TypeVar("Module", bound=nn.Module)
# The first that succeeds wins, so those that change only a leaf beneath the host's own code come last.
REPLACERS: list[Replacer] = [
    *attention.REPLACERS,
    *deformable_layers.REPLACERS,
    *deformable_modules.REPLACERS,
    *mask2former.REPLACERS,
    *criteria.REPLACERS,
    *torchvision_detectors.REPLACERS,
    *deformable_sampling.REPLACERS,
    *solver.REPLACERS,
    *networks.REPLACERS,
    *linear.REPLACERS,
]


class _Outcome(NamedTuple):
    verb: str  # replaced, left, kept or skipped
    name: str
    part: str
    detail: str


def patch(model: Module, *, only: str | Iterable[str] | None = None, skip: str | Iterable[str] | None = None) -> Module:
    """Speeds up a model, criterion or matcher in place. Its parameters, state dict and results stay.

    A part whose code has been edited keeps running that code. What runs for each part, and why, is logged and kept
    as the list `model.patch_report`.

    Args:
        model: Any module.
        only: The parts to replace, such as "attention", "backbone" and "loss"; by default all.
        skip: The parts to leave.

    Returns:
        The same module.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not a {type(model).__name__}")
    parts = set(_all_parts()) if only is None else _named_parts(only)
    parts -= _named_parts(skip or ())
    replacers = [replacer for replacer in REPLACERS if replacer.part in parts]
    modules = dict.fromkeys(_children_first(model))
    outcomes = Counter(filter(None, [_replace(module, replacers) for module in modules]))
    if not outcomes:
        among = "" if replacers == REPLACERS else f" among the parts {sorted(parts)}"
        raise ValueError(f"this {type(model).__name__} has nothing that fastdetr can replace{among}")
    networks.share_layout(model)
    report = [_line(outcome, count) for outcome, count in sorted(outcomes.items(), reverse=True)]
    report += [f"skipped {part}, as asked" for part in _all_parts() if part not in parts]
    model.patch_report = report  # type: ignore[assignment]
    logger.info("\n".join(report))
    return model


def _all_parts() -> list[str]:
    return sorted({replacer.part for replacer in REPLACERS})


def _named_parts(names: str | Iterable[str]) -> set[str]:
    parts = {names} if isinstance(names, str) else set(names)
    unknown = sorted(parts - set(_all_parts()))
    if unknown:
        raise ValueError(f"there is no part {unknown[0]!r}; the parts are {', '.join(_all_parts())}")
    return parts


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    """Leaves out scripted modules, which run no Python code."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    is_our_own = is_ours(module) and not hasattr(module, "unpatched_class")
    if not is_our_own:
        for child in module.children():
            yield from _children_first(child)
    yield module


def _replace(module: nn.Module, replacers: Sequence[Replacer]) -> _Outcome | None:
    name = type(module).__name__
    if is_ours(module):
        return _Outcome("kept", name, "", "it is already fastdetr's")
    left = None
    for replacer in replacers:
        try:
            detail = replacer.replace(module)
        except CannotPatch as reason:
            left = left or _Outcome("left", name, replacer.part, str(reason))
            continue
        if detail and left:
            return _Outcome("replaced", name, replacer.part, f"{detail}, because {left.detail}")
        if detail:
            return _Outcome("replaced", name, replacer.part, detail)
    return left


def _line(outcome: _Outcome, count: int) -> str:
    part = f" ({outcome.part})" if outcome.part else ""
    return f"{outcome.verb} {count} {outcome.name}{part}: {outcome.detail}"
