"""The checks of arguments that several ops share. They look at shapes, dtypes and devices, never at values."""

import torch
from torch import Tensor

from fastdetr.structures.targets import Targets

KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def unsupported_dtype(*tensors: Tensor | None) -> str | None:
    """Says why a Triton kernel cannot take one of these tensors, or returns None."""
    for tensor in tensors:
        if tensor is None:
            continue
        if tensor.dtype not in KERNEL_DTYPES:
            return f"it takes fp16, bf16 and fp32, not {tensor.dtype}"
        if tensor.dtype == torch.bfloat16 and tensor.is_cpu:
            return "Triton's interpreter computes bf16 wrongly"
    return None


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would run a matrix product of this tensor, or None if it would leave it."""
    device_type = tensor.device.type
    if tensor.dtype == torch.float64 or not torch.amp.is_autocast_available(device_type):
        return None
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def check_same_device(**tensors: Tensor | None) -> None:
    """Raises unless all the tensors are on the first one's device. A kernel would read any address it is given."""
    first_name, first = next(iter(tensors.items()))
    assert first is not None
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")


def check_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    """Raises unless the tensor is None or has exactly this shape."""
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    """Raises unless the value is one of the choices."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_dropout(dropout_p: float) -> None:
    """Raises unless this is a probability."""
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be within [0, 1], got {dropout_p}")


def check_predictions(logits: Tensor, coords: Tensor, targets: Targets) -> None:
    """Raises unless logits [..., B, Q, C], coords [..., B, Q, 4] and the targets belong together."""
    if not isinstance(targets, Targets):
        raise TypeError(f"targets must be a Targets (see Targets.from_list), got {type(targets).__name__}")
    if logits.dim() < 3 or coords.shape != (*logits.shape[:-1], 4) or 0 in logits.shape[-2:]:
        shapes = f"{tuple(logits.shape)} and {tuple(coords.shape)}"
        raise ValueError(f"logits and coords must be [..., B, Q, C] and [..., B, Q, 4], got {shapes}")
    if not (logits.is_floating_point() and coords.is_floating_point()):
        raise ValueError(f"logits and coords must be floating-point, got {logits.dtype} and {coords.dtype}")
    if logits.shape[-3] != targets.counts.shape[0]:
        raise ValueError(f"{logits.shape[-3]} images have predictions but {targets.counts.shape[0]} have targets")
    check_same_device(logits=logits, coords=coords, targets=targets.counts)


def with_one_leading_dim(tensor: Tensor, inner_dims: int) -> Tensor:
    """Flattens whatever precedes the last `inner_dims` dimensions into exactly one."""
    if tensor.dim() == inner_dims:
        return tensor.unsqueeze(0)
    return tensor.flatten(0, -inner_dims - 1)
