"""Telling whether launches run now, or are being recorded into a CUDA graph."""

import torch


def is_capturing(device: torch.device) -> bool:
    """Whether this thread's current stream on the device is being captured."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()
