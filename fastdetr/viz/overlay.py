"""Detections and attention drawn over their image."""

import colorsys
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from fastdetr.viz.fonts import font_for

Colour = tuple[int, int, int]
Result = Mapping[str, Any]  # as a Predictor gives it
_TILE_SIZE = 400
_MOST_TILES = 24
_MOST_CAPTIONS = 40
_MASK_OPACITY = np.uint8(130)


def overlay(pixels: Tensor, result: Result) -> Image.Image:
    """Draws a Predictor's result over its uint8 image [3, H, W].

    Boxes have a colour per class, and masks one each. In a crowded image only the best detections are captioned.
    """
    picture = _picture(pixels)
    thickness = max(1, round(max(picture.size) / 350))
    if "lines" in result:
        _draw_lines(picture, result["lines"].tolist(), thickness)
        return picture

    colours = [_colour(zlib.crc32(name.encode(errors="replace"))) for name in result["names"]]
    if "masks" in result:
        colours = [_colour(index) for index in range(len(colours))]
        for mask, colour in zip(result["masks"].numpy(), colours, strict=True):
            picture.paste(colour, mask=Image.fromarray(mask * _MASK_OPACITY))
    draw = ImageDraw.Draw(picture)
    boxes = result["boxes"].tolist()
    for box, colour in zip(boxes, colours, strict=True):
        draw.rectangle(box, outline=colour, width=thickness)
    for index in reversed(range(min(len(boxes), _MOST_CAPTIONS))):
        text = f"{result['names'][index]} {result['scores'][index]:.2f}"
        _caption(draw, text, corner=boxes[index], colour=colours[index], size=7 + 3 * thickness)
    return picture


def sheet(pictures: Sequence[Image.Image], columns: int = 4) -> Image.Image:
    """Lays pictures out in rows on one white page."""
    columns = min(columns, len(pictures))
    rows = math.ceil(len(pictures) / columns)
    width = max(picture.width for picture in pictures) + 4
    height = max(picture.height for picture in pictures) + 4
    page = Image.new("RGB", (columns * width, rows * height), "white")
    for index, picture in enumerate(pictures):
        row, column = divmod(index, columns)
        page.paste(picture, (column * width + 2, row * height + 2))
    return page


def attention_sheet(pixels: Tensor, result: Result, points: Sequence[Sequence[float]]) -> Image.Image:
    """Draws `Predictor.attention`'s result: a tile for each point and each of the best detections, lit by its map."""
    _, height, width = pixels.shape
    scale = _TILE_SIZE / max(height, width)
    small = _picture(pixels).resize((max(1, round(width * scale)), max(1, round(height * scale))))
    tiles = []
    for (x, y), weights in zip(points, result["encoder_attention"], strict=True):
        tiles.append(_lit(small, weights, f"encoder at ({x:g}, {y:g})"))
        ImageDraw.Draw(tiles[-1]).circle((x * scale, y * scale), 4, "red")
    for index, weights in enumerate(result["decoder_attention"][:_MOST_TILES]):
        tiles.append(_lit(small, weights, f"{result['names'][index]} {result['scores'][index]:.2f}"))
        draw = ImageDraw.Draw(tiles[-1])
        if "lines" in result:
            draw.line((scale * result["lines"][index]).tolist(), "cyan", 2)
        else:
            draw.rectangle((scale * result["boxes"][index]).tolist(), outline="cyan")
    return sheet(tiles or [small])


def _lit(picture: Image.Image, weights: Tensor, title: str) -> Image.Image:
    tile = picture.point(lambda value: value // 2)
    heat = Image.fromarray((255 * weights / weights.max()).byte().numpy())
    tile.paste((255, 230, 0), mask=heat.resize(tile.size, Image.Resampling.BILINEAR))
    _caption(ImageDraw.Draw(tile), title, corner=(0, 0), colour=(255, 255, 255), size=13)
    return tile


def _draw_lines(picture: Image.Image, lines: list[list[float]], thickness: int) -> None:
    draw = ImageDraw.Draw(picture)
    for line in lines:
        draw.line(line, "orange", thickness)
        for end in (line[:2], line[2:]):
            draw.circle(end, thickness, "cyan")


def _colour(number: int) -> Colour:
    hue = number * 0.618 % 1  # the golden ratio keeps neighbours apart
    red, green, blue = (round(255 * value) for value in colorsys.hsv_to_rgb(hue, 0.7, 1))
    return red, green, blue


def _picture(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).numpy().copy())


def _caption(draw: ImageDraw.ImageDraw, text: str, *, corner: Sequence[float], colour: Colour, size: int) -> None:
    text = " ".join(text.split())
    font = font_for(text, size)
    position = max(0, corner[0]) + 2, max(0, corner[1] - size - 3)
    left, top, right, bottom = draw.textbbox(position, text, font)
    draw.rectangle((left - 2, top - 2, right + 2, bottom + 2), colour)
    draw.text(position, text, "black", font)
