"""Host-side helpers of the launchers.

Each op's module has a `forward` and perhaps a `backward`. They take the op's arguments and then its outputs, which
they fill, and are called with the right device current. See fastdetr/ops/machinery/library.py.
"""

from torch import Tensor


def ceil_div(size: int, block: int) -> int:
    """The number of blocks that cover `size`. Triton's own `cdiv` takes microseconds on the host."""
    return -(-size // block)


def next_power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


def contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    """Each tensor in row-major memory, with None left as it is."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
