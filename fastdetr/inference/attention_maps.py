"""Rows of the last layers' attention matrices, computed from their recorded inputs."""

import functools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdetr.config import Size
from fastdetr.models.detector import Detector


class Call(NamedTuple):
    """A module, and the arguments that it was called with."""

    module: Any
    arguments: tuple[Tensor, ...]


@contextmanager
def recording_attention(model: Detector) -> Iterator[dict[str, Call]]:
    """Yields a dict, which this thread's forward pass in the block fills with what `attention_maps` needs."""
    transformer = getattr(getattr(model, "detr", model), "transformer", None)
    if transformer is None or len(transformer.encoder.layers) == 0:
        raise ValueError(
            f"attention maps need DETR's own encoder and decoder, which this {model.config.architecture} lacks"
        )
    watched = {
        "transformer": transformer,
        "encoder": transformer.encoder.layers[-1].self_attn,
        "decoder": transformer.decoder.layers[-1].multihead_attn,
    }
    recorded: dict[str, Call] = {}
    thread = threading.get_ident()

    def record(name: str, module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if threading.get_ident() == thread:  # other threads may be running the same model
            recorded[name] = Call(module, arguments)

    with ExitStack() as hooks:
        for name, module in watched.items():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(record, name)))
        yield recorded


def attention_maps(
    recorded: dict[str, Call],
    queries: Tensor,
    points: Sequence[Sequence[float]],
    *,
    size: Size,
    frame: tuple[float, float],
) -> dict[str, Tensor]:
    """Returns `decoder_attention` [N, h, w] and `encoder_attention` [P, h, w] for one image, averaged over heads.

    Args:
        recorded: from `recording_attention`.
        queries: int64 [N], the decoder's rows.
        points: P pixels of the image as (x, y), the encoder's rows.
        size: the image's (height, width).
        frame: what the feature map covers, in the same pixels. A canvas makes it larger than `size`.
    """
    height, width = recorded["transformer"].arguments[0].shape[2:]
    tokens = []
    for x, y in points:
        if not (0 <= x < size[1] and 0 <= y < size[0]):
            raise ValueError(f"the point ({x:g}, {y:g}) is outside the {size[1]}x{size[0]} image")
        tokens.append(int(y * height / frame[0]) * width + int(x * width / frame[1]))
    rows_of = {"decoder": queries, "encoder": torch.tensor(tokens, dtype=torch.int64, device=queries.device)}

    image_height = math.ceil(height * size[0] / frame[0])
    image_width = math.ceil(width * size[1] / frame[1])
    maps = {}
    for name, rows in rows_of.items():
        weights = _weights(recorded[name], rows).view(-1, height, width)
        maps[f"{name}_attention"] = weights[:, :image_height, :image_width]
    return maps


def _weights(call: Call, rows: Tensor) -> Tensor:
    """[rows, keys], the mean over the heads."""
    query, key, value = call.arguments
    q, k, _ = call.module.project(query[rows], key, value[:0])
    return call.module.weights(q, k)[0].float().mean(0)
