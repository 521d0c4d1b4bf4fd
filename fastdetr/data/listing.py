"""Going through the files under a folder, and the lines of a text file.

Paths are plain strings in this package, since pathlib takes seconds at COCO's size.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastdetr.data.images import AnyPath
from fastdetr.runtime.log import progress, warn_once

Result = TypeVar("Result")
_FILES_PER_TASK = 256
_JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2"}
_OTHER_SUFFIXES = {".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".gif", ".tga"}
IMAGE_SUFFIXES = _JPEG_SUFFIXES | _OTHER_SUFFIXES
# Pictures that Pillow cannot read. They are counted, so that nobody takes them for done.
UNREADABLE_SUFFIXES = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raw", ".dcm", ".exr", ".svg"}


def suffix_of(path: str) -> str:
    """Returns a file's suffix in lower case, with its dot."""
    dot = path.rfind(".")
    return path[dot:].lower() if dot > path.rfind(os.sep) else ""


def stem_of(path: str) -> str:
    """Returns a file's name without its folder and suffix."""
    return os.path.splitext(os.path.basename(path))[0]


def with_suffix(paths: Iterable[str], suffixes: Iterable[str]) -> list[str]:
    """Returns the paths that end in one of these lower-case suffixes, in any case."""
    endings = tuple(suffixes)
    return [path for path in paths if path.lower().endswith(endings)]


def lines_of(path: str) -> list[tuple[int, str]]:
    """Returns the lines of a UTF-8 text file that are not blank, stripped, each with its number from 1."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            lines = [line.strip() for line in file]
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def files_under(folder: AnyPath) -> list[str]:
    """Returns the paths of all files under a folder, sorted. Links are followed, and hidden entries are left out."""
    return sorted(_walk(os.fspath(folder), above=frozenset()), key=lambda path: path.replace(os.sep, "\0"))


def for_each_file(visit: Callable[[int], Result], count: int, title: str) -> list[Result]:
    """Returns `visit(0)`, `visit(1)` and so on, each of which reads a little of one file."""

    def task(first: int) -> list[Result]:
        return [visit(index) for index in range(first, min(first + _FILES_PER_TASK, count))]

    firsts = range(0, count, _FILES_PER_TASK)
    done = progress(_in_threads_if_slow(task, iter(firsts)), title, len(firsts), delay=2)
    return [result for results in done for result in results]


def _in_threads_if_slow(task: Callable[[int], Result], arguments: Iterator[int]) -> Iterator[Result]:
    """Threads hide the delays of a cold or remote disk. On cached files, they double the time by taking turns."""
    started = time.perf_counter()
    busy_before = time.thread_time()
    for argument in arguments:
        yield task(argument)
        if time.thread_time() - busy_before < (time.perf_counter() - started) / 2:
            break
    with ThreadPoolExecutor() as pool:
        yield from pool.map(task, arguments)


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    real_path = os.path.realpath(folder)
    if real_path in above:  # a link back to a folder that is being walked
        return
    try:
        with os.scandir(folder) as entries:
            # A leading dot marks macOS's resource forks, among other things.
            visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    except PermissionError:  # such as a disk's lost+found
        warn_once(f"left the folder {folder} unread, since there is no permission to open it")
        return
    for entry in visible:
        if entry.is_dir():
            yield from _walk(entry.path, above | {real_path})
        else:
            yield entry.path
