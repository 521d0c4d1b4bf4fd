"""Offers the adapters of this package to `patch`."""

from torch import nn

from fastdetr.integrations.criteria import detr, rfdetr, rt_detr, transformers_losses, ultralytics
from fastdetr.integrations.criteria.adapters import adapt
from fastdetr.integrations.machinery.replacement import Replacer
from fastdetr.integrations.machinery.swapping import CannotPatch


def replace_matcher(module: nn.Module) -> str | None:
    """For a matcher with DETR's three weights."""
    if not all(hasattr(module, f"cost_{term}") for term in ("class", "bbox", "giou")):
        return None
    if hasattr(module, "_match_many"):
        rfdetr.KNOWN_MATCHER.require(module)
        raise CannotPatch("it runs only where rfdetr's own criterion does")
    adapt(module, [*detr.MATCHERS, *rt_detr.MATCHERS])
    return "batched exact matcher"


def replace_criterion(module: nn.Module) -> str | None:
    """For a criterion with DETR's attributes. Its matcher has been offered to the replacers before it."""
    if not all(hasattr(module, name) for name in ("matcher", "losses", "num_classes")):
        return None
    adapt(module, [*detr.CRITERIA, *rt_detr.CRITERIA, *rfdetr.CRITERIA])
    return "fused loss over all layers"


REPLACERS: list[Replacer] = [
    Replacer("loss", replace_matcher),
    Replacer("loss", replace_criterion),
    Replacer("loss", ultralytics.replace_criterion),
    Replacer("loss", transformers_losses.replace_loss),
]
