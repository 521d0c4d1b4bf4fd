"""DETR's augmentation as a plan that is drawn first and applied later.

A plan tells an image's final size before it is read, so batches can be grouped by size. It also
folds the original's resize, crop and second resize into one crop and one resize.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional

from fastdetr.config import LETR_SETTINGS, ModelConfig, Size
from fastdetr.data.sizing import fits_canvas, prepared_size, resized

_SHORT_SIDES = tuple(range(480, 801, 32))
_BOX_SCALES = tuple(side / ModelConfig.image_size for side in _SHORT_SIDES)
_LINE_SCALES = tuple(side / LETR_SETTINGS["image_size"] for side in (*_SHORT_SIDES, 680, 690, 788))
_SIDES_BEFORE_CROP = (400, 500, 600)
_SMALLEST_CROP = 384
_LARGEST_CROP = 600
_JITTER = v2.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4, hue=0.4)
_ZOOM = v2.Compose(
    [
        v2.RandomPhotometricDistort(),
        v2.RandomZoomOut(),
        v2.RandomApply([v2.RandomIoUCrop()], p=0.8),
        v2.SanitizeBoundingBoxes(),
    ]
)
_ZOOM_DETAIL = 2
_INTERPOLATIONS = {
    "bilinear": InterpolationMode.BILINEAR,
    "bicubic": InterpolationMode.BICUBIC,
    "nearest": InterpolationMode.NEAREST_EXACT,
}


class Plan(NamedTuple):
    """What happens to one image: it is cropped at (`top`, `left`), flipped, and resized to `size`."""

    top: int
    left: int
    crop: Size
    size: Size
    mirror: bool = False
    upside_down: bool = False
    jitter: bool = False
    canvas: Size | None = None  # what coordinates become fractions of; by default `size`
    interpolation: InterpolationMode = InterpolationMode.BILINEAR
    antialias: bool = True


class _Window(NamedTuple):
    top: int
    left: int
    crop: Size  # in the image's own pixels
    shape: Size  # in those of the original's first resize, from which the final size follows


def plan_for(size: Size, config: ModelConfig, scale: float = 1) -> Plan:
    """The plan that prepares a whole image of `size` as the model's config says."""
    return Plan(
        top=0,
        left=0,
        crop=size,
        size=prepared_size(size, config, scale),
        canvas=config.canvas,
        interpolation=_INTERPOLATIONS[config.interpolation],
        antialias=config.antialias,
    )


@dataclass(frozen=True)
class Augmentation:
    """Random changes on top of a model's own preprocessing. `mirror` and `upside_down` are probabilities."""

    config: ModelConfig
    scales: tuple[float, ...] = (1,)
    crops: bool = False
    mirror: float = 0
    upside_down: float = 0
    jitter: bool = False
    zooms: bool = False  # whether `zoom` comes before the plan

    @classmethod
    def named(cls, name: str, config: ModelConfig, lines: bool = False) -> "Augmentation":
        """`none` prepares images as evaluation does, and `flips` adds flips.

        `full` is DETR's or LETR's recipe, and `zoom` is RT-DETR's.
        """
        if name == "none":
            return cls(config)
        mirror = 0.25 if lines else 0.5
        upside_down = 0.25 if lines else 0
        if name == "flips":
            return cls(config, mirror=mirror, upside_down=upside_down)
        if name == "zoom":
            if lines:
                raise ValueError("the augmentation zoom crops around boxes, so it cannot train a model of lines")
            return cls(config, mirror=mirror, zooms=True)
        scales = _LINE_SCALES if lines else _BOX_SCALES
        return cls(config, scales, crops=True, mirror=mirror, upside_down=upside_down, jitter=lines)

    def zoom(self, image: Tensor, target: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Changes an image's colours, zooms out and crops, as SSD does. It takes and returns `tv_tensors`."""
        # Zooming out makes up to 16 times the pixels, so a large photo first loses those that no crop would show.
        short_side = _ZOOM_DETAIL * self.config.short_side
        if min(image.shape[1:]) > short_side and self.config.resize != "none":
            image, target = v2.Resize(short_side)(image, target)
        return _ZOOM(image, target)

    def plan(self, size: Size, rng: random.Random) -> Plan:
        """Draws the plan for an image of `size`."""
        window = _Window(top=0, left=0, crop=size, shape=size)
        if self.crops and rng.random() < 0.5:
            window = self._random_window(size, rng)
        flip = rng.random()
        scale = rng.choice(self.scales)
        if not fits_canvas(window.shape, self.config, scale):  # an upright crop, say, and a wide canvas
            window = _Window(top=0, left=0, crop=size, shape=size)
        return plan_for(window.shape, self.config, scale)._replace(
            top=window.top,
            left=window.left,
            crop=window.crop,
            mirror=flip < self.mirror,
            upside_down=self.mirror <= flip < self.mirror + self.upside_down,
            jitter=self.jitter,
        )

    def _random_window(self, size: Size, rng: random.Random) -> _Window:
        between = resized(size, rng.choice(_SIDES_BEFORE_CROP))
        height, width = (rng.randint(_SMALLEST_CROP, min(side, _LARGEST_CROP)) for side in between)
        crop = max(1, round(height * size[0] / between[0])), max(1, round(width * size[1] / between[1]))
        return _Window(
            top=rng.randint(0, size[0] - crop[0]),
            left=rng.randint(0, size[1] - crop[1]),
            crop=crop,
            shape=crop if self.config.resize == "none" else (height, width),
        )


def apply_to_pixels(pixels: Tensor, plan: Plan) -> Tensor:
    """Crops, flips and resizes a uint8 image [3, H, W], or boolean masks [N, H, W], to `plan.size`."""
    pixels = functional.crop(pixels, plan.top, plan.left, *plan.crop)
    if plan.mirror:
        pixels = pixels.flip(2)
    if plan.upside_down:
        pixels = pixels.flip(1)
    if pixels.dtype == torch.bool:
        rows = _nearest_pixels(plan.crop[0], plan.size[0])
        columns = _nearest_pixels(plan.crop[1], plan.size[1])
        return pixels[:, rows][:, :, columns]
    if plan.jitter:
        pixels = _JITTER(pixels)
    return functional.resize(pixels, list(plan.size), plan.interpolation, antialias=plan.antialias)


def apply_to_boxes(boxes: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """From pixel corners [N, 4], the relative (cx, cy, w, h) of the boxes still in view, and which those are [N]."""
    low, high = _unit_points(boxes, plan).clamp(0, 1).aminmax(dim=1)
    kept = ((high - low) * _xy(plan.size) > 0.01).all(1)
    centred = torch.cat([(low + high) / 2, high - low], 1)
    return _on_canvas(centred[kept], plan), kept


def apply_to_proposals(boxes: Tensor, plan: Plan) -> Tensor:
    """From pixel corners [N, 4], those in the prepared image. The whole view is added, so there is always one."""
    low, high = _unit_points(boxes, plan).clamp(0, 1).aminmax(dim=1)
    size = _xy(plan.size)
    kept = ((high - low) * size >= 1).all(1)
    corners = torch.cat([low * size, high * size], 1)
    whole_view = torch.cat([torch.zeros_like(size), size])
    return torch.cat([corners[kept], whole_view[None]])


def apply_to_lines(lines: Tensor, plan: Plan) -> tuple[Tensor, Tensor]:
    """From pixel segments [N, 4], the relative ones clipped to the view, and which remain [N].

    The left end comes first, or the upper one on a tie.
    """
    start, end = _unit_points(lines, plan).double().unbind(1)
    step = end - start
    moves = step != 0
    # The share of the way at which a segment enters and leaves the view, on each axis.
    enter, leave = torch.stack([-start / step, (1 - start) / step]).aminmax(dim=0)
    starts_inside = (start >= 0) & (start <= 1)
    enter = enter.where(moves, torch.where(starts_inside, 0, torch.inf))
    leave = leave.where(moves, 1)
    enter = enter.amax(1, keepdim=True).clamp(min=0)
    leave = leave.amin(1, keepdim=True).clamp(max=1)

    kept = (enter < leave)[:, 0] & moves.any(1)
    clipped = torch.cat([start + enter * step, start + leave * step], 1)[kept].clamp(0, 1).float()
    x1, y1, x2, y2 = clipped.unbind(1)
    backwards = (x1 > x2) | ((x1 == x2) & (y1 > y2))
    ordered = torch.where(backwards[:, None], clipped.roll(2, 1), clipped)
    return _on_canvas(ordered, plan), kept


def _nearest_pixels(old_length: int, new_length: int) -> Tensor:
    return ((torch.arange(new_length) + 0.5) * old_length / new_length).long()


def _xy(size: Size) -> Tensor:
    return torch.tensor([size[1], size[0]])


def _unit_points(coords: Tensor, plan: Plan) -> Tensor:
    """Pixels to fractions of the crop, flipped: [N, 2 points, (x, y)]."""
    points = (coords.view(-1, 2, 2) - torch.tensor([plan.left, plan.top])) / _xy(plan.crop)
    return torch.where(torch.tensor([plan.mirror, plan.upside_down]), 1 - points, points)


def _on_canvas(coords: Tensor, plan: Plan) -> Tensor:
    if plan.canvas is None:
        return coords
    return coords * (_xy(plan.size) / _xy(plan.canvas)).repeat(2)
