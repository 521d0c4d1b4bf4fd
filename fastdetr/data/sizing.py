"""The size that a model's config gives an image."""

from fastdetr.config import ModelConfig, Size


def resized(size: Size, short_side: int, max_size: int | None = None) -> Size:
    """Scales `size` to a short side, or less if the long one would pass `max_size`. It rounds as DETR's original."""
    short, long = sorted(size)
    if max_size is not None and long / short * short_side > max_size:
        short_side = max(1, round(max_size * short / long))
    long_side = int(short_side * long / short)
    if max_size is not None:
        long_side = min(long_side, 2 * max_size)  # a strip one pixel wide
    return _oriented_like(size, short_side, long_side)


def prepared_size(size: Size, config: ModelConfig, scale: float = 1) -> Size:
    """The (height, width) to which a model resizes an image of `size`, before any padding.

    Training varies `scale`, which shrinks the short side or the bounds. A stretched image keeps its one size.
    """
    height, width = _rounded_size(size, config, scale)
    if config.canvas is not None and not fits_canvas(size, config, scale):
        raise ValueError(
            f"a {size[1]}x{size[0]} image is prepared as {width}x{height}, "
            f"which does not fit the model's canvas of {config.canvas[1]}x{config.canvas[0]}"
        )
    return height, width


def fits_canvas(size: Size, config: ModelConfig, scale: float = 1) -> bool:
    """Whether an image of `size`, once resized, fits on the model's canvas. Without a canvas, all do."""
    if config.canvas is None:
        return True
    height, width = _rounded_size(size, config, scale)
    return height <= config.canvas[0] and width <= config.canvas[1]


def describe(config: ModelConfig) -> str:
    """Says in words how a model's images are prepared and how its boxes are read."""
    height, width = config.target_size or (0, 0)
    steps = {
        "keep_shape": f"scaled to a short side of {config.image_size} and a long one of at most {config.max_size}",
        "fit": f"scaled to fit within {width}x{height}",
        "stretch": f"stretched to {width}x{height}",
        "none": "left at their size",
    }[config.resize]
    if config.size_divisor > 1:
        steps += f", with sides rounded down to multiples of {config.size_divisor}"
    steps += f", and normalised by mean {config.mean} and std {config.std}"
    if config.canvas is None:
        return f"images are {steps}; boxes are fractions of the image"
    return f"images are {steps}, then padded to {config.canvas[1]}x{config.canvas[0]}; boxes are fractions of that"


def _rounded_size(size: Size, config: ModelConfig, scale: float) -> Size:
    height, width = _resized_by_rule(size, config, scale)
    divisor = config.size_divisor
    return max(divisor, height - height % divisor), max(divisor, width - width % divisor)


def _resized_by_rule(size: Size, config: ModelConfig, scale: float) -> Size:
    if config.resize == "none":
        return size
    if config.target_size is None:
        short_side = max(1, round(config.image_size * scale))
        if config.size_rounding == "transformers":
            return _resized_as_transformers(size, short_side, config.max_size)
        return resized(size, short_side, config.max_size)
    if config.resize == "stretch":
        return config.target_size
    factor = scale * min(config.target_size[0] / size[0], config.target_size[1] / size[1])
    return int(size[0] * factor), int(size[1] * factor)


def _resized_as_transformers(size: Size, short_side: float, max_size: int) -> Size:
    """Like `resized`, but the long side comes from the short one before that is rounded."""
    short, long = sorted(size)
    if long / short * short_side > max_size:
        short_side = max_size * short / long
    if round(short_side) == short:
        return size
    return _oriented_like(size, round(short_side), int(short_side * long / short))


def _oriented_like(size: Size, short_side: int, long_side: int) -> Size:
    is_landscape = size[0] <= size[1]
    return (short_side, long_side) if is_landscape else (long_side, short_side)
