"""Detections and attention drawn over their image."""

import colorsys
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

Colour = tuple[int, int, int]
_TILE_WIDTH, _MOST_TILES, _MOST_CAPTIONS = 400, 24, 40


def _colour(number: int) -> Colour:
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(number * 0.618 % 1, 0.7, 1))
    return red, green, blue


def _picture(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).numpy().copy())


def _caption(draw: ImageDraw.ImageDraw, corner: Sequence[float], text: str, colour: Colour, size: int) -> None:
    font, text = ImageFont.load_default(size), " ".join(text.split())
    position = max(0, corner[0]) + 2, max(0, corner[1] - size - 3)
    left, top, right, bottom = draw.textbbox(position, text, font)
    draw.rectangle((left - 2, top - 2, right + 2, bottom + 2), colour)
    draw.text(position, text, "black", font)


def overlay(pixels: Tensor, result: Mapping[str, Any]) -> Image.Image:
    """Boxes have a colour per class, and masks one each. In a crowded image only the best are captioned."""
    picture = _picture(pixels)
    colours = [_colour(zlib.crc32(name.encode(errors="replace"))) for name in result["names"]]
    if "masks" in result:
        colours = [_colour(index) for index in range(len(colours))]
        for mask, colour in zip(result["masks"].numpy(), colours, strict=True):
            picture.paste(colour, mask=Image.fromarray(mask * np.uint8(130)))
    draw, thickness = ImageDraw.Draw(picture), max(1, round(max(picture.size) / 350))
    if "lines" in result:
        for line in result["lines"].tolist():
            draw.line(line, "orange", thickness)
            for end in (line[:2], line[2:]):
                draw.circle(end, thickness, "cyan")
        return picture
    boxes = result["boxes"].tolist()
    for box, colour in zip(boxes, colours, strict=True):
        draw.rectangle(box, outline=colour, width=thickness)
    for index in reversed(range(min(len(boxes), _MOST_CAPTIONS))):
        _caption(
            draw,
            boxes[index],
            f"{result['names'][index]} {result['scores'][index]:.2f}",
            colours[index],
            7 + 3 * thickness,
        )
    return picture


def sheet(pictures: Sequence[Image.Image], columns: int = 4) -> Image.Image:
    columns = min(columns, len(pictures))
    width, height = (max(picture.size[axis] for picture in pictures) + 4 for axis in (0, 1))
    page = Image.new("RGB", (columns * width, math.ceil(len(pictures) / columns) * height), "white")
    for index, picture in enumerate(pictures):
        page.paste(picture, (index % columns * width + 2, index // columns * height + 2))
    return page


def attention_sheet(pixels: Tensor, result: Mapping[str, Any], points: Sequence[Sequence[float]]) -> Image.Image:
    """One tile for each point, then one for each of the best detections, lit where the model looks."""
    scale = _TILE_WIDTH / max(pixels.shape[1:])
    small = _picture(pixels).resize((max(1, round(pixels.shape[2] * scale)), max(1, round(pixels.shape[1] * scale))))
    shapes = result["lines" if "lines" in result else "boxes"].tolist()
    subjects = [(f"encoder at ({x:g}, {y:g})", [x, y]) for x, y in points]
    subjects += [
        (f"{name} {score:.2f}", shape)
        for name, score, shape in zip(result["names"], result["scores"], shapes, strict=True)
    ]
    maps = [*result["encoder_attention"], *result["decoder_attention"][:_MOST_TILES]]
    tiles = []
    for weights, (title, shape) in zip(maps, subjects, strict=False):
        tile = small.point(lambda value: value // 2)
        heat = Image.fromarray((255 * weights / weights.max()).byte().numpy()).resize(
            tile.size, Image.Resampling.BILINEAR
        )
        tile.paste((255, 230, 0), mask=heat)
        draw, shape = ImageDraw.Draw(tile), [value * scale for value in shape]
        if len(shape) == 2:
            draw.circle(shape, 4, "red")
        elif "lines" in result:
            draw.line(shape, "cyan", 2)
        else:
            draw.rectangle(shape, outline="cyan")
        _caption(draw, (0, 0), title, (255, 255, 255), 13)
        tiles.append(tile)
    return sheet(tiles or [small])
