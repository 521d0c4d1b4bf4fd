"""What an image is recognised by, from one run to the next."""

import functools
import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from fastdetr.data.listing import for_each_file

_SAMPLED_BYTES = 16384


class Identity(NamedTuple):
    """An image is its `path` within the data folder. Its `fingerprint` finds it again if that has changed."""

    path: str
    fingerprint: str  # empty for a file that is missing


def fingerprint_of(contents: bytes) -> str:
    """Returns a short digest."""
    return hashlib.sha256(contents).hexdigest()[:16]


def file_identities(paths: Sequence[str], root: str) -> list[Identity]:
    """Returns the identities of image files. It reads a few kilobytes of each."""

    @functools.cache
    def prefix(folder: str) -> str:
        within = os.path.relpath(folder or os.curdir, root).replace(os.sep, "/")
        return "" if within == os.curdir else f"{within}/"

    def identity(index: int) -> Identity:
        folder, name = os.path.split(paths[index])
        return Identity(prefix(folder) + name, _file_fingerprint(paths[index]))

    return for_each_file(identity, len(paths), "identify images")


def whole_fingerprint(path: str) -> str:
    """Returns a digest of all of a file. Uncompressed pictures often agree in the part that an Identity samples."""
    with open(path, "rb") as file:
        return fingerprint_of(file.read())


def _file_fingerprint(path: str) -> str:
    try:
        with open(path, "rb", buffering=0) as file:
            length = file.seek(0, os.SEEK_END)
            file.seek(max(0, length - _SAMPLED_BYTES) // 2)
            return fingerprint_of(b"%d " % length + file.read(_SAMPLED_BYTES))
    except OSError:
        return ""
