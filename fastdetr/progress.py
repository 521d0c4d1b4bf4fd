import os
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress(items: Iterable[Any] | None, title: str, total: int, **options: Any) -> Any:
    """A bar on the first rank. Into a log file it writes seldom."""
    interval = 0.2 if os.isatty(2) else 30
    hidden = os.environ.get("RANK", "0") != "0"
    return tqdm(
        items, title, total, disable=hidden, mininterval=interval, maxinterval=60, dynamic_ncols=True, **options
    )
