"""COCO JSON: boxes, masks, panoptic segments and LETR's lines, in the standard and Roboflow layouts."""

import functools
import gc
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fastdetr.data.images import image_size
from fastdetr.data.layout import Splits, Wanted, split_word, visible
from fastdetr.data.split import Classes, ImageRecord, Objects, Split
from fastdetr.runtime.files import read_json

_OTHER_TASKS = ("captions", "person_keypoints", "image_info", "stuff")
_USUAL_WORDS = {"instances", "annotation", "annotations", "labels", "result", "coco", "lines", "panoptic"}


def find(root: Path, wanted: Wanted, images_root: Path | None = None) -> Splits:
    if root.is_file():
        name = split_word(root.stem) or "all"
        return {name: functools.partial(_read_one_of, [root], name, images_root or root.parent, wanted)}
    candidates: dict[str, list[Path]] = {}
    for path in visible([*root.glob("*.json"), *root.glob("*/*.json"), *root.glob("*/annotations/*.json")]):
        words = set(re.findall("[a-z]+", path.stem.lower()))
        is_usual = path.parent.name == "annotations" or bool(words & _USUAL_WORDS)
        word = split_word(path.stem) or (is_usual and split_word(str(path.parent.relative_to(root))))
        if (word or is_usual) and not path.name.startswith(_OTHER_TASKS) and "categories" not in words:
            candidates.setdefault(word or "all", []).append(path)
    if len(candidates) > 1:
        candidates.pop("all", None)
    base = images_root or root
    return {name: functools.partial(_read_one_of, paths, name, base, wanted) for name, paths in candidates.items()}


def _read_one_of(paths: list[Path], name: str, root: Path, wanted: Wanted) -> Split:
    task = "lines" if wanted.lines else "panoptic" if wanted.panoptic else "instances"
    paths = [path for path in paths if path.name.startswith(task)] or paths
    if len(paths) > 1:
        raise ValueError(f"{paths[0]} and {paths[1]} could both be the {name} split; give the file itself as the data")
    # Millions of small objects are made and none is garbage; collecting would double the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _read(paths[0], name, root, wanted)
    finally:
        if was_collecting:
            gc.enable()


def _key(identifier: Any) -> str:
    """7, 7.0 and "7" are the same id."""
    return str(int(identifier) if isinstance(identifier, float) and identifier.is_integer() else identifier)


def _index_of(entries: list[Mapping[str, Any]], what: str) -> dict[str, int]:
    index: dict[str, int] = {}
    for position, entry in enumerate(entries):
        if index.setdefault(_key(entry["id"]), position) != position:
            raise ValueError(f"two {what} have the id {entry['id']!r}")
    return index


def _read(path: Path, name: str, root: Path, wanted: Wanted) -> Split:
    contents = read_json(path)
    if not isinstance(contents, dict) or not all(
        isinstance(contents.get(part), list) for part in ("images", "annotations", "categories")
    ):
        raise ValueError(f"{path} is not a COCO annotation file: it needs the lists images, annotations and categories")
    try:
        annotations, pngs = contents["annotations"], {}
        if annotations and "segments_info" in annotations[0]:
            pngs = {_key(entry["image_id"]): str(_png_folder(path) / entry["file_name"]) for entry in annotations}
            annotations = [
                {**s, "image_id": entry["image_id"], "segmentation": s["id"]}
                for entry in annotations
                for s in entry["segments_info"]
            ]
        classes = _classes(contents["categories"], annotations, panoptic=bool(pngs) and wanted.masks)
        images = _images(contents["images"], _image_folder(contents["images"], path, name, root), pngs)
        objects = _objects(annotations, _index_of(contents["images"], "images"), classes, wanted)
        return Split(name, classes, images, objects, "lines" if wanted.lines else "boxes")
    except KeyError as error:
        raise ValueError(f"{path}: an image, annotation or category has no {error}") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from None


def _png_folder(path: Path) -> Path:
    beside, above = path.with_suffix(""), path.parent.parent / path.stem
    return beside if beside.is_dir() else above


def _classes(categories: list[Any], annotations: list[Any], panoptic: bool) -> Classes:
    _index_of(categories, "categories")
    used = {_key(category) for category in {annotation["category_id"] for annotation in annotations}}

    def is_unused_parent(category: Any) -> bool:
        is_parent = any(
            other is not category and other.get("supercategory") == category["name"] for other in categories
        )
        return is_parent and _key(category["id"]) not in used

    kept = [category for category in categories if not is_unused_parent(category)]
    if all(_key(category["id"]).isdecimal() for category in kept):
        kept.sort(key=lambda category: int(category["id"]))
    stuff = [index for index, category in enumerate(kept) if not int(category["isthing"])] if panoptic else None
    return Classes(
        [category["id"] for category in kept],
        [str(category["name"] or category["id"]).strip() for category in kept],
        stuff,
    )


def _image_folder(entries: list[Any], path: Path, name: str, root: Path) -> Path:
    near = dict.fromkeys((path.parent, root, path.parent.parent))
    folders = [
        base / inner for inner in (name, f"images/{name}", f"{name}/images", "", "images", "data") for base in near
    ]
    probes = [_relative(entry) for entry in entries[:20]]
    return max(folders, key=lambda folder: sum((folder / probe).is_file() for probe in probes))


def _relative(entry: Mapping[str, Any]) -> str:
    return str(entry["file_name"]).replace("\\", "/")


def _images(entries: list[Any], folder: Path, pngs: Mapping[str, str]) -> list[ImageRecord]:
    records = []
    for entry in entries:
        path = os.path.join(folder, _relative(entry))
        size = int(float(entry.get("height") or 0)), int(float(entry.get("width") or 0))
        records.append(
            ImageRecord(
                path, entry["id"], size if min(size) > 0 else image_size(Path(path)), pngs.get(_key(entry["id"]))
            )
        )
    return records


def _objects(annotations: list[Any], image_index: Mapping[str, int], classes: Classes, wanted: Wanted) -> Objects:
    objects, field = Objects(), "line" if wanted.lines else "bbox"
    class_index = {_key(class_id): index for index, class_id in enumerate(classes.ids)}
    for position, annotation in enumerate(annotations):
        image, label = image_index.get(_key(annotation["image_id"])), class_index.get(_key(annotation["category_id"]))
        try:
            if image is None or label is None:
                unknown = "image_id" if image is None else "category_id"
                raise ValueError(f"its {unknown} {annotation[unknown]!r} is not listed")
            if len(annotation.get(field) or ()) != 4:
                hint = "; line data needs a LETR model" if "line" in annotation else ""
                raise ValueError(f"it needs a {field} of four numbers, got {annotation.get(field)!r}{hint}")
            x, y, width, height = map(float, annotation[field])
            crowd, area = bool(int(annotation.get("iscrowd") or 0)), float(annotation.get("area") or math.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f"annotation {annotation.get('id', position)!r}: {error}") from None
        objects.add(
            image,
            label,
            (x, y, x + width, y + height),
            crowd,
            area,
            annotation.get("segmentation") if wanted.masks else None,
        )
    return objects
