"""Seeded models, pixels and batches for the workloads of whole models."""

import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw, ImageFont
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


def drawn_page(seed: int) -> tuple[Image.Image, list[tuple[int, int, int, int]]]:
    """Returns a page of 850 x 1100 pixels with text and two ruled tables, and the tables' corners."""
    rng = random.Random(seed)
    page = Image.new("RGB", (850, 1100), "white")
    pen = ImageDraw.Draw(page)
    font = ImageFont.load_default(14)
    words = ["the", "results", "of", "each", "sample", "were", "measured", "in", "three", "groups"]
    tables = []
    for top in (80, 580):
        for line in range(7):
            pen.text((80, top + 20 * line), " ".join(rng.choices(words, k=17)), "black", font)
        first = top + 190
        rows = rng.randint(5, 8)
        for row in range(rows):
            for column in range(5):
                cell = f"{rng.uniform(0, 99):.1f}" if row and column else rng.choice(words).title()
                pen.text((110 + 140 * column, first + 28 * row + 6), cell, "black", font)
        for y in (first, first + 28, first + 28 * rows):
            pen.line((100, y, 750, y), "black")
        tables.append((100, first, 750, first + 28 * rows))
    return page, tables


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
