"""Reading JSON, and writing files so that a crash leaves the old one whole."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

JsonObject = dict[str, Any]
_ENTRIES_PER_WRITE = 1000


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names `path` in any OSError from the block. A full disk's error names no file by itself."""
    try:
        yield
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror or error}") from None


def partial_path(path: Path) -> Path:
    """Where a file or folder is written before it takes its name."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, whose file takes the place of `path` once it is complete and on disk."""
    temporary = partial_path(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary.touch()
            permissions = temporary.stat().st_mode
            yield temporary
            temporary.chmod(permissions)  # some writers swap in a file that only its owner can read
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_json(path: Path, value: object) -> None:
    """Replaces `path` by a JSON file."""
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1) + "\n")


def write_json_list(path: Path, entries: Iterator[object]) -> None:
    """Like `write_json`, for millions of entries, which as Python objects would not fit in memory together."""
    with replacing(path) as temporary, temporary.open("w") as file:
        file.write("[")
        separator = ""
        while some := list(itertools.islice(entries, _ENTRIES_PER_WRITE)):
            file.write(separator + json.dumps(some)[1:-1])
            separator = ", "
        file.write("]\n")


def cache_folder(name: str) -> Path:
    """Returns where one kind of file is kept between runs: under ~/.cache/fastdetr, unless XDG_CACHE_HOME is set."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastdetr", name)


def read_json(path: Path) -> Any:
    """Returns the contents of a JSON file in UTF-8 or UTF-16, or raises a ValueError that names it."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
