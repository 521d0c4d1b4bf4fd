"""Registration with torch.library, and the checks that several ops share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdetr.structures.targets import Targets

_library = torch.library.Library("fastdetr", "DEF")
KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def define(name: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An op that is opaque to torch.compile. This costs less per call than `custom_op` does."""
    _library.define(name + torch.library.infer_schema(run, mutates_args=()), tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fastdetr::{name}", fake, lib=_library)
    return getattr(torch.ops.fastdetr, name).default


def differentiate(op: Any, backward: Callable[..., Any], remember: Callable[..., None]) -> None:
    torch.library.register_autograd(op, backward, setup_context=remember, lib=_library)


def unsupported_dtype(*tensors: Tensor) -> str | None:
    for tensor in tensors:
        if tensor.dtype not in KERNEL_DTYPES:
            return f"it takes fp16, bf16 and fp32, not {tensor.dtype}"
        if tensor.dtype == torch.bfloat16 and tensor.is_cpu:
            return "Triton's interpreter computes bf16 wrongly"
    return None


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What autocast would run a matrix product of this tensor in, if it is on."""
    kind = tensor.device.type
    if kind == "meta" or tensor.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def check_dropout(dropout_p: float) -> None:
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be within [0, 1], got {dropout_p}")


def check_predictions(logits: Tensor, coords: Tensor, targets: Targets) -> None:
    if not isinstance(targets, Targets):
        raise TypeError(f"targets must be a Targets (see Targets.from_list), got {type(targets).__name__}")
    if logits.dim() < 3 or coords.shape != (*logits.shape[:-1], 4) or 0 in logits.shape[-2:]:
        shapes = f"{tuple(logits.shape)} and {tuple(coords.shape)}"
        raise ValueError(f"logits and coords must be [..., B, Q, C] and [..., B, Q, 4], got {shapes}")
    if not (logits.is_floating_point() and coords.is_floating_point()):
        raise ValueError(f"logits and coords must be floating-point, got {logits.dtype} and {coords.dtype}")
    if logits.shape[-3] != targets.counts.shape[0]:
        raise ValueError(f"{logits.shape[-3]} images have predictions but {targets.counts.shape[0]} have targets")
    for tensor in (coords, *targets.tensors()):
        if tensor.device != logits.device:
            raise ValueError(f"logits are on {logits.device}, but coords or targets are on {tensor.device}")


def as_layers(tensor: Tensor, inner_dims: int) -> Tensor:
    """Exactly one dimension in front of the last `inner_dims`."""
    if tensor.dim() == inner_dims + 1:
        return tensor
    return tensor[None] if tensor.dim() == inner_dims else tensor.flatten(0, -inner_dims - 1)
