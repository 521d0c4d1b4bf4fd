from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from fastdetr.integrations import original, resnets, torchvision_detectors, transformers_losses, transformers_modules
from fastdetr.integrations.swapping import Left, is_patched
from fastdetr.runtime.log import logger

Module = TypeVar("Module", bound=nn.Module)
# Each returns what it did, returns None for a module that is not its concern, or raises Left.
_REPLACERS = (
    resnets.replace_norm,
    resnets.replace_block,
    original.replace_attention,
    original.replace_matcher,
    original.replace_criterion,
    transformers_losses.replace_loss,
    transformers_modules.replace_attention,
    transformers_modules.replace_mask_matcher,
    torchvision_detectors.replace_anchor_loss,
)


def patch(model: Module) -> Module:
    """Speeds up a model, criterion or matcher in place, and returns it. Its parameters and state dict stay.

    What was replaced and what was left, and why, is logged and kept as the list `model.patch_report`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch takes a torch.nn.Module, not a {type(model).__name__}")
    outcomes = Counter(outcome for module in dict.fromkeys(_children_first(model)) if (outcome := _replace(module)))
    report = [
        f"{verb} {count} {name}: {detail}" for (verb, name, detail), count in sorted(outcomes.items(), reverse=True)
    ]
    if all(verb == "left" for verb, _, _ in outcomes):
        raise ValueError("; ".join([f"this {type(model).__name__} has nothing that fastdetr can replace", *report]))
    if not hasattr(model, "patch_report"):
        origins = {base.__module__.partition(".")[0] for base in type(model).__mro__[: 1 + is_patched(model) * 2]}
        resnets.finish_layout(model, host_takes_channels_last=bool(origins & {"transformers", "torchvision"}))
    model.patch_report = report  # type: ignore[assignment]
    logger.info("\n".join(report))
    return model


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    is_our_own = is_patched(module) and not hasattr(module, "unpatched_class")
    for child in () if is_our_own else module.children():
        yield from _children_first(child)
    yield module


def _replace(module: nn.Module) -> tuple[str, str, str] | None:
    name = type(module).__name__
    if is_patched(module):
        return "kept", name, "it is already fastdetr's"
    try:
        return next((("replaced", name, detail) for replacer in _REPLACERS if (detail := replacer(module))), None)
    except Left as reason:
        return "left", name, str(reason)
