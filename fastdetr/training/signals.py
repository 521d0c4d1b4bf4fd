import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from fastdetr.runtime.log import logger


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects Ctrl-C and SIGTERM in the list, so that the trainer can save first. A second Ctrl-C acts at once."""
    received: list[int] = []

    def remember(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        logger.warning("stopping after a checkpoint")

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def stop(received: list[int]) -> None:
    """As the signal would have. Another rank may have been the one to get it."""
    raise KeyboardInterrupt if signal.SIGINT in received else SystemExit(128 + signal.SIGTERM)
