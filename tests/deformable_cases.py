"""Random problems for deformable attention, and an oracle in fp64 that shares no code with fastdetr."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from fastdetr import ops


@dataclass
class Problem:
    shapes: list
    counts: list
    batch: int = 2
    queries: int = 19
    heads: int = 2
    head_dim: int = 16
    reference_size: int = 0  # 0 for locations and weights
    shared_reference: bool = False
    scaled_points: bool = False
    sampling: str = "bilinear"
    layout: str = "contiguous"
    seed: int = 0

    def tensors(self, dtype=torch.float32, device="cpu"):
        """The value, locations or offsets, weights or logits, and references if there are any."""
        generator = torch.Generator().manual_seed(self.seed)
        pixels = sum(height * width for height, width in self.shapes)
        points = self.batch, self.queries, self.heads, sum(self.counts)
        value = torch.randn(self.batch, pixels, self.heads, self.head_dim, generator=generator).to(device, dtype)
        value = LAYOUTS[self.layout](value)
        pairs = torch.rand(*points, 2, generator=generator).to(device)
        weights = torch.randn(points, generator=generator).to(device)
        if not self.reference_size:
            locations = ((1.6 * pairs - 0.3) * 4096).round() / 4096  # finer than 16 bits, but exact in pixels
            return [value, self._off_the_kinks(locations, None), weights]
        levels = 1 if self.shared_reference else len(self.shapes)
        shape = self.batch, self.queries, levels, self.reference_size
        references = (torch.randint(200, 4096, shape, generator=generator) / 4096).to(device)
        offsets = self._off_the_kinks((8 * pairs - 4).to(dtype), references)
        return [value, offsets, (3 * weights).to(dtype), references]

    def _off_the_kinks(self, pairs, references):
        """At a pixel's centre the gradient jumps, and so does a discrete sample. Rounding decides which way."""
        moved = pairs.cpu().clone()
        references = None if references is None else references.cpu().double()
        for point, level in enumerate(self._levels()):
            size = torch.tensor(self.shapes[level][::-1])
            for head, _ in itertools.product(range(self.heads), range(2)):
                pair = moved[:, :, head, point]
                pixels = self._location(pair.double(), references, point, level, size) * size - 0.5
                pair += ((pixels - pixels.round()).abs() < 1e-4) * 17 / 256
        return moved.to(pairs.device)

    def _levels(self):
        return [level for level, count in enumerate(self.counts) for _ in range(count)]

    def point_scales(self, device):
        return torch.linspace(0.1, 0.6, sum(self.counts)).to(device) if self.scaled_points else None

    def ours(self, value, pairs, weights, references=None):
        options = {"points_per_level": self.counts, "sampling": self.sampling}
        if references is None:
            return ops.deformable_attention(value, self.shapes, pairs, weights, **options)
        options |= {"offset_scale": 0.7, "point_scales": self.point_scales(value.device)}
        return ops.deformable_attention_from_offsets(value, self.shapes, references, pairs, weights, **options)

    def oracle(self, value, pairs, weights, references=None):
        """One point of one head at a time."""
        if references is not None:
            weights = weights.softmax(-1)
        starts = [0, *itertools.accumulate(height * width for height, width in self.shapes)]
        heads = [0] * self.heads
        for head, (point, level) in itertools.product(range(self.heads), enumerate(self._levels())):
            size = torch.tensor(self.shapes[level][::-1])
            location = self._location(pairs[:, :, head, point], references, point, level, size)
            image = value[:, starts[level] : starts[level + 1], head].unflatten(1, self.shapes[level])
            heads[head] = heads[head] + weights[:, :, head, point, None] * self._sample(image, location, size)
        return torch.cat(heads, dim=-1)

    def _location(self, offset, references, point, level, size):
        if references is None:
            return offset
        reference = references[:, :, level % references.shape[2]]
        if self.reference_size == 2:
            return reference + offset / size
        scale = self.point_scales("cpu")[point].double() if self.scaled_points else 1 / self.counts[level]
        return reference[..., :2] + offset * scale * reference[..., 2:] * 0.7

    def _sample(self, image, location, size):
        if self.sampling == "discrete":
            column, row = (location * size + 0.5).long().clamp(min=0).minimum(size - 1).unbind(-1)
            return image[torch.arange(len(image))[:, None], row, column]
        grid = 2 * location[:, None] - 1
        return F.grid_sample(image.permute(0, 3, 1, 2), grid, align_corners=False)[:, :, 0].mT


LAYOUTS = {
    "contiguous": lambda value: value,
    "head-major": lambda value: value.transpose(1, 2).contiguous().transpose(1, 2),
    "pixels last": lambda value: value.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    "sliced": lambda value: F.pad(value, (1, 2))[..., 1:-2],
    "one image for all": lambda value: value[:1].expand_as(value),
}


@st.composite
def problems(draw, most_levels=5, most_points=6, most_heads=3):
    levels = draw(st.integers(1, most_levels))
    side = st.integers(1, 12)
    return Problem(
        shapes=[(draw(side), draw(side)) for _ in range(levels)],
        counts=[draw(st.integers(1, most_points)) for _ in range(levels)],
        batch=draw(st.integers(1, 2)),
        queries=draw(st.integers(1, 40)),
        heads=draw(st.integers(1, most_heads)),
        head_dim=draw(st.sampled_from([32, 16, 1, 8, 12, 14, 24, 28, 64, 71])),
        reference_size=draw(st.sampled_from([0, 2, 4])),
        shared_reference=draw(st.booleans()),
        scaled_points=draw(st.booleans()),
        sampling=draw(st.sampled_from(["bilinear", "bilinear", "discrete"])),
        layout=draw(st.sampled_from(list(LAYOUTS))),
        seed=draw(st.integers(0, 1000)),
    )


def output_gradient(shape):
    """Numbers that every dtype holds exactly."""
    return torch.randint(-16, 17, shape, generator=torch.Generator().manual_seed(1)) / 8


def run(function, tensors):
    """The output, then its gradient by each tensor."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    gradients = torch.autograd.grad(output, leaves, output_gradient(output.shape).to(output), materialize_grads=True)
    return [output.detach(), *gradients]


def assert_matches_oracle(problem, tensors, results):
    """Each result is the exact one, but for fp32 arithmetic and one rounding to its dtype."""
    expected = run(problem.oracle, [tensor.cpu().double() for tensor in tensors])
    for ours, right in zip(results, expected, strict=True):
        arithmetic = 1e-12 if ours.dtype == torch.float64 else 2e-5
        tolerances = {"rtol": torch.finfo(ours.dtype).eps, "atol": arithmetic * max(1, right.abs().max())}
        torch.testing.assert_close(ours.cpu().double(), right, **tolerances)
