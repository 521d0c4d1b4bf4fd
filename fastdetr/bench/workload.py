"""What a benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

OURS = "fastdetr"
Call = Callable[[], Any]
# Builds whatever one contender needs, and returns the call to time.
Provider = Callable[[], Call]


@dataclass
class Case:
    """One workload's inputs on a device, and the contenders for it.

    Attributes:
        providers: Ours, then the baseline, then any others.
        check: Raises AssertionError unless the call that is timed for us gives the baseline's result.
        inputs: For the peers in benchmarks/.
        steps_per_call: Times are divided by this.
        is_one_op: Whether it makes sense to also time the calls as CUDA graphs. Whole models see to that themselves.
    """

    providers: dict[str, Provider]
    check: Callable[[], object]
    inputs: dict[str, Any] = field(default_factory=dict)
    steps_per_call: int = 1
    is_one_op: bool = True


@dataclass
class Workload:
    """One row of a benchmark.

    Attributes:
        op: The group of rows that it is in.
        name: Its name within that group.
        make: Builds its case on a device.
        kernels: The ops of ours that it runs.
        quick: Whether `--quick` includes it.
        gpu_only: Whether it is too large for a CPU.
    """

    op: str
    name: str
    make: Callable[[torch.device], Case]
    kernels: tuple[str, ...]
    quick: bool = False
    gpu_only: bool = False

    def case(self, device: torch.device) -> Case:
        """Builds the case, with the same inputs each time."""
        torch.manual_seed(0)
        return self.make(device)


def assert_near(ours: Tensor, expected: Tensor, share: float) -> None:
    """Raises unless the distance between the two is at most `share` of the expected values' own spread."""
    expected = expected.double()
    error = float((ours.double() - expected).norm() / (expected - expected.mean()).norm())
    if not error <= share:
        raise AssertionError(f"the result is off by {error:.2%} of its spread, and may be by {share:.2%}")
