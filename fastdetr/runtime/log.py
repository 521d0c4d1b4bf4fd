"""Messages and progress bars."""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from tqdm import tqdm

_IS_FIRST_RANK = os.environ.get("RANK", "0") == "0"


class _AboveTheBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.root.handlers:  # a program that sets up logging gets the records instead
            tqdm.write(self.format(record), sys.stderr)


logger = logging.getLogger("fastdetr")
logger.addHandler(_AboveTheBars())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO if _IS_FIRST_RANK else logging.WARNING)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)


@contextlib.contextmanager
def only_warnings() -> Iterator[None]:
    """Drops lesser messages in the block."""

    def is_warning(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    logger.addFilter(is_warning)
    try:
        yield
    finally:
        logger.removeFilter(is_warning)


def progress(items: Iterable[Any] | None, title: str, total: int, **options: Any) -> Any:
    """A bar on the first rank. Into a log file it writes seldom."""
    interval = 0.2 if os.isatty(2) else 30
    return tqdm(
        items,
        title,
        total,
        disable=not _IS_FIRST_RANK,
        mininterval=interval,
        maxinterval=60,
        dynamic_ncols=True,
        **options,
    )
