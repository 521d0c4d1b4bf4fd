"""Ctrl-C and SIGTERM, which wait for a checkpoint where there is something to save."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from fastdetr.runtime.log import logger


class Signals:
    """The signals that have arrived within `deferred()`."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self._act_at_once = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Collects the signals, so that the trainer can save first. A second Ctrl-C acts at once."""
        is_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
        previous = {number: signal.signal(number, self._receive) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    @contextmanager
    def immediate(self) -> Iterator[None]:
        """For work that follows a checkpoint. Any signal, even an earlier one, stops it."""
        self._act_at_once = True
        try:
            if self.received:
                self.stop()
            yield
        finally:
            self._act_at_once = False

    def stop(self) -> NoReturn:
        """Ends the run as the signal would have. Another rank may have been the one to get it."""
        if signal.SIGINT in self.received:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = number == signal.SIGINT and number in self.received
        self.received.append(number)
        if self._act_at_once or is_second_ctrl_c:
            self.stop()
        logger.warning("stopping after a checkpoint")
