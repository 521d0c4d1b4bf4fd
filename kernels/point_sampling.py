"""Reading masks at points; fastdetr/reference/point_sampling.py defines it."""

import triton
import triton.language as tl


@triton.jit
def load_points(Points: tl.tensor, index: tl.tensor, inside: tl.tensor) -> tl.tuple:
    return tl.load(Points + 2 * index, inside, 0.0), tl.load(Points + 2 * index + 1, inside, 0.0)


@triton.jit
def store_points(Points: tl.tensor, index: tl.tensor, x: tl.tensor, y: tl.tensor, inside: tl.tensor) -> None:
    tl.store(Points + 2 * index, x, inside)
    tl.store(Points + 2 * index + 1, y, inside)


@triton.jit
def pixel_before(coordinate: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The last pixel whose centre is not past the coordinate, and the share of the pixel after it."""
    position = coordinate * size - 0.5
    low = tl.floor(position)
    is_near = (low >= -1) & (low < size)  # others, such as NaN, may not fit an integer
    return tl.where(is_near, low, -2.0).to(tl.int32), position - low


@triton.jit
def is_on_mask(line: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (line >= 0) & (line < height) & (column >= 0) & (column < width)


@triton.jit
def corner_weight(down: tl.tensor, right: tl.tensor, CORNER: tl.constexpr) -> tl.tensor:
    """Corner c of a point's four lies c // 2 lines below and c % 2 columns to the right of the first."""
    return (down if CORNER // 2 else 1 - down) * (right if CORNER % 2 else 1 - right)


@triton.jit
def _nearest(pixel: tl.tensor, share: tl.tensor) -> tl.tensor:
    """Halves go to the even pixel."""
    return pixel + ((share > 0.5) | ((share == 0.5) & (pixel & 1 == 1))).to(tl.int32)


@triton.jit
def _read(
    Mask: tl.tensor, line: tl.tensor, column: tl.tensor, wanted: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    return tl.load(Mask + (line * width + column), wanted & is_on_mask(line, column, height, width), 0).to(tl.float32)


@triton.jit
def sample(
    Mask: tl.tensor, x: tl.tensor, y: tl.tensor, wanted: tl.tensor, height: tl.tensor, width: tl.tensor,
    NEAREST: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The fp32 values of masks at points, and zero where they are not wanted. The arguments broadcast."""
    column, right = pixel_before(x, width)
    line, down = pixel_before(y, height)
    if NEAREST:
        values = _read(Mask, _nearest(line, down), _nearest(column, right), wanted, height, width)
    else:
        values = _read(Mask, line, column, wanted, height, width) * corner_weight(down, right, 0)
        for corner in tl.static_range(1, 4):
            pixel = _read(Mask, line + corner // 2, column + corner % 2, wanted, height, width)
            values += pixel * corner_weight(down, right, corner)
    return values


@triton.jit
def paired_row(Pairs: tl.tensor, pair: tl.tensor, pairs: tl.tensor, images: tl.tensor, queries: tl.tensor) -> tl.tensor:
    """Which of all B x Q predictions a pair names. It is in range, whatever the pair holds."""
    image = tl.load(Pairs + pair, pair < pairs, 0)
    query = tl.load(Pairs + pairs + pair, pair < pairs, 0)
    return tl.minimum(tl.maximum(image, 0), images - 1) * queries + tl.minimum(tl.maximum(query, 0), queries - 1)


@triton.jit
def softplus(logits: tl.tensor) -> tl.tensor:
    return tl.maximum(logits, 0.0) + tl.log(1 + tl.exp(-tl.abs(logits)))
