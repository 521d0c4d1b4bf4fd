"""The device and precision that commands and classes default to."""

import torch

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def pick_device(name: str | torch.device | None = None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise ValueError(f"device must be like cpu, cuda or cuda:1, got {name!r}") from None
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {device} was asked for, but PyTorch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def pick_dtype(precision: str, device: torch.device, training: bool) -> torch.dtype:
    """`auto` is fp32 on a CPU. On a GPU it is fp16, which is the more exact, except for training where bf16 exists."""
    if precision == "auto":
        if device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if training and torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if precision not in _DTYPES:
        raise ValueError(f"precision must be auto or one of {', '.join(_DTYPES)}, got {precision!r}")
    return _DTYPES[precision]


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # Its cache of cast weights would outlive a graph's capture.
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype if enabled else None, enabled, cache_enabled=False)
