"""Starting a model from the weights of one with other classes, more queries or another head."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdetr.config import ModelConfig
from fastdetr.models.detector import Detector
from fastdetr.runtime.log import logger
from fastdetr.weights.tensors import State

_NEW_HEADS = ("bbox_attention.", "mask_head.", "lines_embed.")


def match_names(names: Sequence[str], known: Sequence[str], settled: dict[int, int] | None = None) -> dict[int, int]:
    """Maps indices of `names` to those of the same class in `known`, one to one. `settled` pairs are kept.

    Exact names come first. Among the rest, case and separators do not count, if that leaves one candidate.
    """
    pairs = dict(settled or {})
    spellings: list[Callable[[str], str]] = [str, _loose]
    for spelling in spellings:
        taken = set(pairs.values())
        free: dict[str, list[int]] = {}
        for index, name in enumerate(known):
            if index not in taken and name != "N/A":
                free.setdefault(spelling(name), []).append(index)
        for index, name in enumerate(names):
            candidates = free.get(spelling(name), [])
            if index not in pairs and candidates and (spelling is str or len(candidates) == 1):
                pairs[index] = candidates.pop(0)
    return pairs


def _loose(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").replace("-", " ").split())


def same_classes(old: ModelConfig, new: ModelConfig) -> dict[int, int]:
    """For each class of `new` that `old` has, its index there: by name, or by position where one has no names."""
    if old.class_names is not None and new.class_names is not None and old.class_names != new.class_names:
        return match_names(new.class_names, old.class_names)
    return {index: index for index in range(new.num_classes)} if old.num_classes == new.num_classes else {}


@torch.no_grad()
def transfer(source: Detector, model: Detector) -> None:
    """Copies what fits into `model`, and says what did not."""
    old, new = source.live_config(), model.config
    if new.architecture == "letr_fine" and old.architecture == "letr_coarse":
        return _start_fine_stage(source.state_dict(), model)
    to_lines = (old.architecture, new.architecture) == ("detr", "letr_coarse")
    if old.architecture != new.architecture and not to_lines:
        raise ValueError(f"{new.architecture} cannot start from {old.architecture} weights")
    state = {key.removeprefix("detr."): tensor for key, tensor in source.state_dict().items()}
    kept = same_classes(old, new)
    for key, tensor in model.state_dict().items():
        known = state.get(key.removeprefix("detr."))
        is_class_head = key.rpartition(".")[0].removeprefix("letr.") in model.class_heads
        if known is None:
            if not key.startswith(_NEW_HEADS):
                raise ValueError(f"the weights have no {key}; they are of another architecture")
        elif to_lines and (is_class_head or "query_embed" in key):
            continue
        elif is_class_head:
            rows = model.by_class(known, old.num_classes + 1), model.by_class(tensor, new.num_classes + 1)
            _copy_class_rows(*rows, kept, model.background_first)
        elif "query_embed" in key and known.shape[1] == tensor.shape[1]:
            tensor[: len(known)] = known[: len(tensor)]
        elif known.shape == tensor.shape:
            tensor.copy_(known)
        else:
            raise ValueError(f"{key} is {tuple(known.shape)} in the weights, but {tuple(tensor.shape)} in the model")
    _report(old, new, kept)


def _copy_class_rows(old_rows: Tensor, new_rows: Tensor, kept: dict[int, int], background_first: bool) -> None:
    background = 0 if background_first else -1
    new_rows[background] = old_rows[background]
    for index, old_index in kept.items():
        new_rows[index + background_first] = old_rows[old_index + background_first]


def _start_fine_stage(coarse: State, model: Detector) -> None:
    for key, tensor in model.state_dict().items():
        if not key.startswith("input_proj."):
            tensor.copy_(coarse[key.removeprefix("letr.")])


def _report(old: ModelConfig, new: ModelConfig, kept: dict[int, int]) -> None:
    if len(kept) != old.num_classes or len(kept) != new.num_classes:
        logger.warning(
            f"the class head goes from {old.num_classes} to {new.num_classes} classes; "
            f"{len(kept)} keep their weights, and the rest need training"
        )
    if old.num_queries != new.num_queries and old.architecture == new.architecture:
        logger.warning(
            f"the queries go from {old.num_queries} to {new.num_queries}; "
            f"the first {min(old.num_queries, new.num_queries)} keep their weights"
        )
    if new.masks and not old.masks:
        logger.warning("the mask head is new and needs training")
