"""Ctrl-C stops a long solve, whichever thread has it."""

import signal
import threading
import time

import pytest
import torch

from fastdetr import ops


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def slow_problem(side):
    """Machol and Wien's products, on which the time grows with the cube of the side."""
    numbers = torch.arange(side, dtype=torch.float32)
    return torch.outer(numbers, numbers)


def press_ctrl_c(after):
    threading.Timer(after, signal.raise_signal, [signal.SIGINT]).start()


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize(
    ("algorithm", "num_targets"), [("hungarian", [8000]), ("auction", [8000]), ("hungarian", [300, 8000])]
)
def test_ctrl_c_stops_a_long_solve(algorithm, num_targets):
    cost = slow_problem(8000).expand(len(num_targets), -1, -1)
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        press_ctrl_c(after=0.5)
        ops.linear_assignment(cost, torch.tensor(num_targets), algorithm=algorithm)
    assert time.monotonic() - start < 10  # room for a busy machine


def test_a_handler_that_does_not_raise_lets_the_solve_finish():
    heard = threading.Event()
    previous = signal.signal(signal.SIGINT, lambda *_: heard.set())
    try:
        press_ctrl_c(after=0.02)
        result = ops.linear_assignment(slow_problem(1200))
        assert heard.wait(timeout=10)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert result.query_of_target.tolist() == list(reversed(range(1200)))
