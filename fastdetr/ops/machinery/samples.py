"""What an op's table of sample inputs is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The largest error allowed, as a share of the largest value of a result.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2.5e-2}


class Draw:
    """Random tensors that are the same on every device, from a generator that leaves the user's alone.

    Args:
        device: Where the tensors go. On "meta" nothing is drawn.
        length: Replaces every size that a sample passes through `length`, to show that new sizes compile nothing.
    """

    def __init__(self, device: torch.device, length: int | None = None) -> None:
        self.device = device
        self._length = length
        self._source: dict[str, Any] = {"device": "meta"}
        if device.type != "meta":
            self._source = {"device": "cpu", "generator": torch.Generator().manual_seed(0)}

    def length(self, usual: int) -> int:
        """A size that changes from call to call in real use, such as a number of tokens or targets."""
        return usual if self._length is None else self._length

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Standard normal values."""
        return torch.randn(shape, dtype=torch.float32, **self._source).to(dtype).to(self.device)

    def uniform(self, *shape: int, low: float = 0, high: float = 1, dtype: torch.dtype = torch.float32) -> Tensor:
        """Values from `low` to `high`."""
        unit = torch.rand(shape, dtype=torch.float32, **self._source)
        return (low + (high - low) * unit).to(dtype).to(self.device)

    def integers(self, *shape: int, low: int = 0, high: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """Integers from `low` up to but without `high`."""
        return torch.randint(low, high, shape, dtype=dtype, **self._source).to(self.device)

    def mask(self, *shape: int, share: float) -> Tensor:
        """Booleans, of which about `share` are True."""
        return (torch.rand(shape, dtype=torch.float32, **self._source) < share).to(self.device)

    def boxes(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Boxes [*shape, 4] as (cx, cy, w, h), many of which overlap."""
        return self.uniform(*shape, 4, low=0.1, high=0.6, dtype=dtype)

    def dropout_keys(self, *shape: int) -> Tensor:
        """Keys for fastdetr.reference.dropout."""
        return self.integers(*shape, low=-(2**31), high=2**31 - 1, dtype=torch.int32)

    def steps(self, count: int) -> Tensor:
        """0, 1, ... up to but without `count`."""
        return torch.arange(count, device=self.device)

    def counts(self, images: int, capacity: int) -> Tensor:
        """Target counts [images] that fall from the full capacity to zero."""
        counts = [capacity * (images - 1 - image) // max(images - 1, 1) for image in range(images)]
        return torch.tensor(counts, dtype=torch.int64, device="cpu").to(self.device)


@dataclass(frozen=True)
class Sample:
    """One row of an op's table.

    Attributes:
        name: What is special about it, for reports.
        make: Returns the op's `Inputs`.
        precision: The dtype whose rounding limits the agreement with the reference.
        large: A real model's shapes and strides, for the compile checks and tuning. Others are small, and are
            compared with the reference.
        rare: A form of the kernel that few models need. `doctor` leaves it to its own first use, unless asked for all.
        trains: Whether the backward pass runs too.
    """

    name: str
    make: Callable[[Draw], Any]
    precision: torch.dtype = torch.float32
    large: bool = False
    rare: bool = False
    trains: bool = True
