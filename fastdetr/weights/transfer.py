"""Starting a model from the weights of one with other classes, more queries or another head."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastdetr.config import ModelConfig
from fastdetr.models.detector import Detector
from fastdetr.models.families.record import Scores
from fastdetr.runtime.log import logger


def match_names(names: Sequence[str], known: Sequence[str], settled: dict[int, int] | None = None) -> dict[int, int]:
    """Maps indices of `names` to those of the same class in `known`, one to one. `settled` pairs are kept.

    Exact names come first. Among the rest, case, separators and the encoding of accents do not count, if that
    leaves one candidate.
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
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").replace("-", " ").split())


def same_classes(old: ModelConfig, new: ModelConfig) -> dict[int, int]:
    """Maps the classes of `new` to those of `old`: by name, or by position where one has no names."""
    if old.class_names is not None and new.class_names is not None and old.class_names != new.class_names:
        return match_names(new.class_names, old.class_names)
    return {index: index for index in range(new.num_classes)} if old.num_classes == new.num_classes else {}


@torch.no_grad()
def transfer(source: Detector, model: Detector) -> None:
    """Copies the weights of `source` that fit into `model`, and says what did not."""
    family = model.family
    old = source.live_config()
    new = model.config
    state = source.state_dict()
    kept = same_classes(old, new)
    for key, tensor in model.state_dict().items():
        source_key = model.key_in(source, key)
        if source_key is None:
            continue
        if source_key not in state:
            raise ValueError(f"the weights have no {key}; they are of another architecture")
        known = state[source_key]
        is_class_head = model.is_class_head(key)
        has_queries = family.query_embeddings and re.search(family.query_embeddings, key.rpartition(".")[0])
        if is_class_head and known.shape[1:] == tensor.shape[1:]:
            old_rows = source.by_class(source_key, known, old.num_classes)
            _copy_class_rows(old_rows, model.by_class(key, tensor, new.num_classes), kept, family.scores)
        elif known.shape == tensor.shape:
            tensor.copy_(known)
        elif has_queries and known.shape[-1] == tensor.shape[-1]:
            _copy_first_rows(source.by_query(known), model.by_query(tensor))
        else:
            raise _misfit(key, known, tensor)
    model.finish_transfer(source)
    _report(old, new, kept)


def _copy_first_rows(old_rows: Tensor, new_rows: Tensor) -> None:
    count = min(old_rows.shape[-2], new_rows.shape[-2])
    new_rows[..., :count, :] = old_rows[..., :count, :]


def _misfit(key: str, known: Tensor, tensor: Tensor) -> ValueError:
    return ValueError(f"{key} is {tuple(known.shape)} in the weights, but {tuple(tensor.shape)} in the model")


def _copy_class_rows(old_rows: Tensor, new_rows: Tensor, kept: dict[int, int], scores: Scores) -> None:
    if scores.background is not None:
        background = 0 if scores.background == "first" else -1
        new_rows[background] = old_rows[background]
    for index, old_index in kept.items():
        new_rows[scores.objects][index] = old_rows[scores.objects][old_index]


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
