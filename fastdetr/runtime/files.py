"""Reading JSON, and writing files so that a crash leaves the old one whole."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, whose file takes the place of `path` once it is complete and on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.partial")
    temporary.touch()
    permissions = temporary.stat().st_mode
    try:
        yield temporary
        temporary.chmod(permissions)  # some writers swap in a file that only its owner can read
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n")


def write_json_list(path: Path, entries: Iterator[Any]) -> None:
    """For millions of entries, which as Python objects would not fit in memory together."""
    with replacing(path) as temporary, temporary.open("w") as file:
        file.write("[")
        for index, some in enumerate(iter(lambda: list(itertools.islice(entries, 1000)), [])):
            file.write(", " * (index > 0) + json.dumps(some)[1:-1])
        file.write("]\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
