"""Telling a real GPU from the simulated one, whose timings mean nothing."""

import torch


def has_real_gpu():
    return torch.cuda.is_available() and not torch.cuda.get_device_name().startswith("Simulated GPU")
