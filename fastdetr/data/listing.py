"""The files under a folder. Paths are plain strings here, since pathlib takes seconds at COCO's size."""

import os
from collections.abc import Iterator

from fastdetr.data.images import AnyPath

_JPEG_SUFFIXES = {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".jp2"}
_OTHER_SUFFIXES = {".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".gif", ".tga"}
IMAGE_SUFFIXES = _JPEG_SUFFIXES | _OTHER_SUFFIXES
# Pictures that Pillow cannot read. They are counted, so that nobody takes them for done.
UNREADABLE_SUFFIXES = {".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raw", ".dcm", ".exr", ".svg"}


def suffix_of(path: str) -> str:
    """Returns a file's suffix in lower case, with its dot."""
    return os.path.splitext(path)[1].lower()


def files_under(folder: AnyPath) -> list[str]:
    """Returns the paths of all files under a folder, sorted. Links are followed, and hidden entries are left out."""
    return sorted(_walk(os.fspath(folder), above=frozenset()), key=lambda path: path.replace(os.sep, "\0"))


def _walk(folder: str, above: frozenset[str]) -> Iterator[str]:
    real_path = os.path.realpath(folder)
    if real_path in above:  # a link back to a folder that is being walked
        return
    with os.scandir(folder) as entries:
        # A leading dot marks macOS's resource forks, among other things.
        visible = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX"))]
    for entry in visible:
        if entry.is_dir():
            yield from _walk(entry.path, above | {real_path})
        else:
            yield entry.path
