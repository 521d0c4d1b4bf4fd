"""Seeded models, pixels and batches for the workloads of whole models."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr import models
from fastdetr.config import ModelConfig, Size
from fastdetr.data.batching import collate
from fastdetr.models.detector import Detector
from fastdetr.structures.batch import Batch
from fastdetr.structures.nested import NestedTensor, outside

INFERENCE_KERNELS = "attention", "add_layer_norm", "bias_relu"


def seeded_model(config: ModelConfig, device: torch.device) -> Detector:
    """Returns a model with the same random weights on every call."""
    torch.manual_seed(0)
    model = models.build(config)
    for name, buffer in model.named_buffers():  # light residual branches keep activations in half precision's range
        if name.endswith("bn3.weight"):
            buffer.fill_(0.2)
    return model.to(device)


def random_pixels(size: Size) -> Tensor:
    """Returns uint8 [3, H, W] with coloured patches, so that selective search finds a usual number of regions."""
    patches = F.interpolate(torch.rand(1, 3, 15, 20), size, mode="bicubic")[0]
    noisy = patches + 0.03 * torch.randn(3, *size)
    return (255 * noisy.clamp(0, 1)).to(torch.uint8)


def random_batch(
    sizes: Sequence[Size], targets: Sequence[dict[str, Tensor]], grid: int | None, device: torch.device
) -> Batch:
    """Returns images of these sizes, padded to a multiple of `grid` if that is given."""
    images = [random_pixels(size) for size in sizes]
    return collate(images, targets, list(sizes), list(range(len(sizes))), grid).to(device)


def for_peers(batch: Batch) -> NestedTensor:
    """Returns the images normalised, and padded only as far as the largest."""
    height = max(height for height, _ in batch.sizes or ())
    width = max(width for _, width in batch.sizes or ())
    images = batch.normalised(ModelConfig.mean, ModelConfig.std).tensors[..., :height, :width].contiguous()
    return NestedTensor(images, outside(batch.extents, height, width))
