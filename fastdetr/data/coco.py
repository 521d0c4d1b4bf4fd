"""COCO JSON: boxes, masks, panoptic segments and LETR's lines."""

import functools
import gc
import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastdetr.config import ClassId, Size
from fastdetr.data.finder import ImageFinder, Reference
from fastdetr.data.images import image_size
from fastdetr.data.layout import UNNAMED_SPLIT, Layout, Reader, Wanted, distinctive_parts, role_of, split_word
from fastdetr.data.listing import stem_of, with_suffix
from fastdetr.data.split import Classes, ImageRecord, Objects, Split, around_rotated
from fastdetr.data.summary import counted
from fastdetr.runtime.files import JsonObject, read_json

_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "stuff")
_USUAL_WORDS = {"instances", "annotation", "annotations", "labels", "result", "coco", "lines", "panoptic"}
# The start of each list that a COCO file has. In UTF-16, a zero byte follows each letter.
_LIST_STARTS = [
    re.compile(b'"' + b"\0?".join([b"", *(bytes([letter]) for letter in key), b'"']) + rb"[\s\0]*:[\s\0]*\[")
    for key in (b"images", b"annotations")
]


def find(folder: ImageFinder, images: ImageFinder) -> Layout:
    """Finds the COCO files in a folder, by their contents. `images` is where their images are."""
    paths = [path for path in with_suffix(folder.files, [".json"]) if not stem_of(path).startswith(_OTHER_TASKS)]
    depths = {path: len(distinctive_parts(os.path.relpath(os.path.dirname(path), folder.root))) for path in paths}
    # Deeper ones are most likely old copies, or another program's outputs.
    found = [path for path in paths if depths[path] <= 1 and _is_coco(path)] or list(filter(_is_coco, paths))
    by_split: dict[str, list[str]] = {}
    for path in sorted(found, key=depths.__getitem__):
        by_split.setdefault(split_name(os.path.relpath(path, folder.root)), []).append(path)

    folders = {os.path.dirname(path) for path in found}
    strays = [path for path in paths if os.path.dirname(path) in folders and path not in found]
    readers: dict[str, Reader] = {
        name: functools.partial(_read_one_of, files, name, images) for name, files in by_split.items()
    }
    remarks = counted("left {} JSON files unread that hold no COCO annotations", strays)
    return Layout("coco", readers, remarks, sources={name: files[0] for name, files in by_split.items()})


def one_file(path: str, images: ImageFinder) -> Layout:
    """The layout of a dataset that is given as one COCO file."""
    name = split_name(os.path.basename(path))
    return Layout("coco", {name: functools.partial(_read_one_of, [path], name, images)})


def split_name(path: str) -> str:
    """Returns the split that a COCO file holds, from its path within the data folder."""
    folder, stem = os.path.dirname(path), stem_of(path)
    subset = stem.removeprefix("instances_")  # as CVAT writes any subset, such as `default`
    return split_word(stem) or split_word(folder) or (subset if subset != stem else UNNAMED_SPLIT)


def _has_usual_name(path: str) -> bool:
    words = re.findall(r"[^\W_]+", stem_of(path).lower())
    return all(word in _USUAL_WORDS or role_of(word) for word in words)


def _is_coco(path: str) -> bool:
    """Large files are searched, not parsed. A damaged one with a usual name counts, so that its error is shown."""
    if os.path.isfile(path) and os.path.getsize(path) > 0:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            if all(start.search(contents) for start in _LIST_STARTS):
                return True
    if not _has_usual_name(path):
        return False
    try:
        read_json(Path(path))
    except (OSError, ValueError):
        return True
    return False


def _read_one_of(paths: list[str], name: str, images: ImageFinder, wanted: Wanted) -> Split:
    task = "instances"
    if wanted.lines:
        task = "lines"
    elif wanted.panoptic:
        task = "panoptic"
    best = [path for path in paths if stem_of(path).startswith(task)] or paths
    best = [path for path in best if _has_usual_name(path)] or best
    if len(best) > 1:
        raise ValueError(f"{best[0]} and {best[1]} could both be the {name} split; give the file itself as the data")
    with _without_garbage_collection():
        split = _read(best[0], name, images, wanted)
    others = (path for path in paths if path != best[0])
    split.remarks += counted(f"read {os.path.basename(best[0])}, and left {{}} other files for it unread", others)
    return split


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Millions of small objects are made and none is garbage; collecting would double the time."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


def _read(path: str, name: str, finder: ImageFinder, wanted: Wanted) -> Split:
    contents = read_json(Path(path))
    parts = ("images", "annotations", "categories")
    if not isinstance(contents, dict) or not all(isinstance(contents.get(part), list) for part in parts):
        raise ValueError(f"{path} is not a COCO annotation file: it needs the lists images, annotations and categories")
    try:
        annotations, pngs = _flattened_segments(contents["annotations"], path)
        classes = _classes(contents["categories"], annotations, panoptic=bool(pngs) and wanted.masks)
        image_positions = _Positions([entry["id"] for entry in contents["images"]], "images", "image_id")
        objects = _objects(annotations, image_positions, _Positions(classes.ids, "categories", "category_id"), wanted)
        images = _images(contents["images"], path, name, finder, pngs)
        return Split(name, classes, images, objects, "lines" if wanted.lines else "boxes")
    except KeyError as error:
        raise ValueError(f"{path}: an image, annotation or category has no {error}") from None
    except (TypeError, ValueError, OverflowError, AttributeError) as error:
        raise ValueError(str(error) if path in str(error) else f"{path}: {error}") from None


def _key(identifier: object) -> str:
    """7, 7.0 and "7" are the same id."""
    if isinstance(identifier, float) and identifier.is_integer():
        return str(int(identifier))
    return str(identifier)


class _Positions(dict[object, int]):
    """From the ids of images or categories to their positions. An id may be spelt in any way that `_key` takes."""

    def __init__(self, ids: list[ClassId], what: str, field: str) -> None:
        self.field = field
        for position, identifier in enumerate(ids):
            if self.setdefault(_key(identifier), position) != position:
                raise ValueError(f"two {what} have the id {identifier!r}")
            self[identifier] = position

    def __missing__(self, identifier: object) -> int:
        if _key(identifier) not in self:
            raise ValueError(f"its {self.field} {identifier!r} is not listed")
        return self[_key(identifier)]


def _flattened_segments(annotations: list[JsonObject], path: str) -> tuple[list[JsonObject], dict[str, str]]:
    """Panoptic data has one annotation for each image. This gives one for each segment, and each image's PNG."""
    if not annotations or "segments_info" not in annotations[0]:
        return annotations, {}
    folder = os.path.splitext(path)[0]
    if not os.path.isdir(folder):
        folder = os.path.join(os.path.dirname(path), os.pardir, stem_of(path))
    pngs = {_key(entry["image_id"]): os.path.join(folder, entry["file_name"]) for entry in annotations}
    segments = [
        {**segment, "image_id": entry["image_id"], "segmentation": segment["id"]}
        for entry in annotations
        for segment in entry["segments_info"]
    ]
    return segments, pngs


def _classes(categories: list[JsonObject], annotations: list[JsonObject], panoptic: bool) -> Classes:
    _Positions([category["id"] for category in categories], "categories", "category_id")  # refuses repeated ids
    used = {_key(category) for category in {annotation["category_id"] for annotation in annotations}}

    def is_unused_parent(category: JsonObject) -> bool:
        if _key(category["id"]) in used:
            return False
        return any(other is not category and other.get("supercategory") == category["name"] for other in categories)

    kept = [category for category in categories if not is_unused_parent(category)]
    if all(_key(category["id"]).isdecimal() for category in kept):
        kept.sort(key=lambda category: int(category["id"]))
    return Classes(
        ids=[category["id"] for category in kept],
        names=[str(category["name"] or category["id"]).strip() for category in kept],
        stuff=[index for index, category in enumerate(kept) if not int(category["isthing"])] if panoptic else None,
    )


def _images(
    entries: list[JsonObject], path: str, name: str, finder: ImageFinder, pngs: dict[str, str]
) -> list[ImageRecord]:
    folder = os.path.dirname(path)
    bases = (os.path.join(finder.root, name), folder, finder.root, os.path.dirname(os.path.abspath(folder)))
    references = [Reference(str(entry["file_name"]), path, bases, _annotated_size(entry)) for entry in entries]
    return [
        ImageRecord(image, entry["id"], reference.size or image_size(image), pngs.get(_key(entry["id"])))
        for entry, reference, image in zip(entries, references, finder.find_all(references, name), strict=True)
    ]


def _annotated_size(entry: JsonObject) -> Size | None:
    height = int(float(entry.get("height") or 0))
    width = int(float(entry.get("width") or 0))
    return (height, width) if height > 0 and width > 0 else None


def _rotation(annotation: JsonObject) -> float:
    """CVAT's, in degrees. The box of a mask or a polygon is already the one around it."""
    attributes = annotation["attributes"]
    degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
    return degrees if isinstance(degrees, int | float) and not annotation.get("segmentation") else 0


def _objects(annotations: list[JsonObject], images: _Positions, labels: _Positions, wanted: Wanted) -> Objects:
    objects = Objects()
    field = "line" if wanted.lines else "bbox"
    for position, annotation in enumerate(annotations):
        try:
            image = images[annotation["image_id"]]
            label = labels[annotation["category_id"]]
            numbers = annotation.get(field)
            if not isinstance(numbers, list) or len(numbers) != 4:
                hint = "; line data needs a LETR model" if "line" in annotation else ""
                raise ValueError(f"it needs a {field} of four numbers, got {numbers!r}{hint}")
            x, y, width, height = map(float, numbers)
            corners: tuple[float, ...] = (x, y, x + width, y + height)
            if "attributes" in annotation and (degrees := _rotation(annotation)):
                corners = around_rotated(corners, degrees)
            objects.add(
                image,
                label,
                corners,
                crowd=bool(int(annotation.get("iscrowd") or 0)),
                area=float(annotation.get("area") or math.nan),
                shape=annotation.get("segmentation") if wanted.masks else None,
            )
        except (TypeError, ValueError) as error:
            raise ValueError(f"annotation {annotation.get('id', position)!r}: {error}") from None
    return objects
