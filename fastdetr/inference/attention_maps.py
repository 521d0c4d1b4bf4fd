"""Rows of the last layers' attention matrices, computed from their recorded inputs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from fastdetr.models.detector import Detector


@contextmanager
def recording_attention(model: Detector) -> Iterator[dict[str, Any]]:
    transformer: Any = getattr(getattr(model, "detr", model), "transformer", None)
    if transformer is None or len(transformer.encoder.layers) == 0:
        raise ValueError(f"attention maps need an encoder and a decoder, which this {model.config.architecture} lacks")
    watched = {
        "features": transformer,
        "encoder": transformer.encoder.layers[-1].self_attn,
        "decoder": transformer.decoder.layers[-1].multihead_attn,
    }
    recorded: dict[str, Any] = {}
    with ExitStack() as hooks:
        for name, module in watched.items():
            hooks.enter_context(
                module.register_forward_pre_hook(lambda *call, name=name: recorded.update({name: call}))
            )
        yield recorded


def attention_maps(
    recorded: dict[str, Any], queries: Tensor, points: Sequence[Sequence[float]], size: tuple[int, int]
) -> dict[str, Tensor]:
    height, width = recorded["features"][1][0].shape[2:]
    tokens = []
    for x, y in points:
        if not (0 <= x < size[1] and 0 <= y < size[0]):
            raise ValueError(f"the point ({x:g}, {y:g}) is outside the {size[1]}x{size[0]} image")
        tokens.append(int(y * height / size[0]) * width + int(x * width / size[1]))
    maps = {}
    for name, rows in (
        ("decoder", queries),
        ("encoder", torch.tensor(tokens, dtype=torch.int64, device=queries.device)),
    ):
        module, (query, key, value) = recorded[name]
        q, k, _ = module.project(query[rows], key, value[:0])
        maps[f"{name}_attention"] = module.weights(q, k)[0].float().mean(0).view(-1, height, width)
    return maps
