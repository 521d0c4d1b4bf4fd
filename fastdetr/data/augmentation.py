"""DETR's augmentation as a plan that is drawn first and applied later.

A plan tells an image's final size before it is read, so batches can be grouped by size. It also
folds the original's resize, crop and second resize into one crop and one resize.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from fastdetr.config import LETR_SETTINGS, ModelConfig
from fastdetr.data.images import Size

_SHORT_SIDES = tuple(range(480, 801, 32))
_LETR_SHORT_SIDES = (*_SHORT_SIDES, 680, 690, 788)
_SIDES_BEFORE_CROP, _CROP_SIDES = (400, 500, 600), (384, 600)
_JITTER = v2.ColorJitter(0.4, 0.4, 0.4, 0.4)


def resized(size: Size, short_side: int, max_size: int | None = None) -> Size:
    """The original's rounding, which differs from torchvision's."""
    short, long = sorted(size)
    if max_size is not None and long / short * short_side > max_size:
        short_side = max(1, round(max_size * short / long))
    long_side = int(short_side * long / short)
    long_side = min(long_side, 2 * max_size) if max_size else long_side  # a strip one pixel wide
    return (short_side, long_side) if size[0] <= size[1] else (long_side, short_side)


class Plan(NamedTuple):
    top: int
    left: int
    crop: Size
    size: Size
    mirror: bool = False
    upside_down: bool = False
    jitter: bool = False


@dataclass(frozen=True)
class Augmentation:
    short_sides: tuple[int, ...]
    max_size: int
    crops: bool = False
    mirror: float = 0
    upside_down: float = 0
    jitter: bool = False

    @classmethod
    def named(cls, name: str, config: ModelConfig, lines: bool = False) -> "Augmentation":
        """`none` is evaluation's resize, `flips` adds flips, and `full` is the paper's, scaled to the image size."""
        mirror, upside_down = (0, 0) if name == "none" else (0.25, 0.25) if lines else (0.5, 0)
        if name != "full":
            return cls((config.image_size,), config.max_size, False, mirror, upside_down)
        scale = config.image_size / (LETR_SETTINGS["image_size"] if lines else ModelConfig.image_size)
        sides = tuple(max(1, round(side * scale)) for side in (_LETR_SHORT_SIDES if lines else _SHORT_SIDES))
        return cls(sides, config.max_size, True, mirror, upside_down, jitter=lines)

    def plan(self, size: Size, rng: random.Random) -> Plan:
        top, left, crop, shape = 0, 0, size, size
        if self.crops and rng.random() < 0.5:
            between = resized(size, rng.choice(_SIDES_BEFORE_CROP))
            height, width = (rng.randint(_CROP_SIDES[0], min(side, _CROP_SIDES[1])) for side in between)
            shape = height, width
            crop = max(1, round(height * size[0] / between[0])), max(1, round(width * size[1] / between[1]))
            top, left = rng.randint(0, size[0] - crop[0]), rng.randint(0, size[1] - crop[1])
        flip = rng.random()
        flips = flip < self.mirror, self.mirror <= flip < self.mirror + self.upside_down
        return Plan(top, left, crop, resized(shape, rng.choice(self.short_sides), self.max_size), *flips, self.jitter)


def apply_to_pixels(pixels: Tensor, plan: Plan) -> Tensor:
    """A uint8 image, or boolean masks [N, H, W]."""
    pixels = functional.crop(pixels, plan.top, plan.left, *plan.crop)
    flipped = [dim for dim, flip in ((2, plan.mirror), (1, plan.upside_down)) if flip]
    if pixels.dtype == torch.bool:
        rows, columns = (
            ((torch.arange(new) + 0.5) * old / new).long() for old, new in zip(plan.crop, plan.size, strict=True)
        )
        return pixels.flip(flipped)[:, rows][:, :, columns]
    pixels = pixels.flip(flipped) if flipped else pixels
    return functional.resize(_JITTER(pixels) if plan.jitter else pixels, list(plan.size))


def _unit_corners(coords: Tensor, plan: Plan) -> Tensor:
    """Pixels to fractions of the crop, flipped: [N, 2 points, (x, y)]."""
    points = (coords.view(-1, 2, 2) - torch.tensor([plan.left, plan.top])) / torch.tensor(plan.crop[::-1])
    return torch.where(torch.tensor([plan.mirror, plan.upside_down]), 1 - points, points)


def apply_to_boxes(boxes: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """Relative (cx, cy, w, h) of the boxes still in view, and which those are."""
    low, high = _unit_corners(boxes, plan).clamp(0, 1).aminmax(dim=1)
    kept = ((high - low) * torch.tensor(plan.size[::-1]) > 0.01).all(1)
    return torch.cat([(low + high) / 2, high - low], 1)[kept], kept


def apply_to_proposals(boxes: Tensor, plan: Plan) -> Tensor:
    """Pixel corners. The whole view is added, so there is always one."""
    low, high = _unit_corners(boxes, plan).clamp(0, 1).aminmax(dim=1)
    size = torch.tensor(plan.size[::-1])
    corners = torch.cat([low * size, high * size], 1)[((high - low) * size >= 1).all(1)]
    return torch.cat([corners, torch.cat([0 * size, size])[None]])


def apply_to_lines(lines: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """Relative segments clipped to the view, with the left end first (the upper on a tie), and which remain."""
    start, end = _unit_corners(lines, plan).double().unbind(1)
    step = end - start
    enter, leave = torch.stack([-start / step, (1 - start) / step]).aminmax(dim=0)
    parallel_inside = (start >= 0) & (start <= 1)
    enter = enter.where(step != 0, torch.where(parallel_inside, 0, torch.inf)).amax(1, keepdim=True).clamp(min=0)
    leave = leave.where(step != 0, 1).amin(1, keepdim=True).clamp(max=1)
    kept = (enter < leave)[:, 0] & (step != 0).any(1)
    clipped = torch.cat([start + enter * step, start + leave * step], 1)[kept].clamp(0, 1).float()
    swap = (clipped[:, 0] > clipped[:, 2]) | ((clipped[:, 0] == clipped[:, 2]) & (clipped[:, 1] > clipped[:, 3]))
    return torch.where(swap[:, None], clipped.roll(2, 1), clipped), kept
