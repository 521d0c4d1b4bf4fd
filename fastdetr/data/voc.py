"""Pascal VOC XML. Splits are the lists in ImageSets, or else the folders that the files are in."""

import functools
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from xml.etree import ElementTree

from fastdetr.config import ClassId, Size
from fastdetr.data.finder import ImageFinder, Reference, image_ids
from fastdetr.data.images import image_size
from fastdetr.data.layout import UNNAMED_SPLIT, Layout, Reader, Wanted, distinctive_parts, folded, role_of, split_word
from fastdetr.data.listing import IMAGE_SUFFIXES, lines_of, stem_of, suffix_of, with_suffix
from fastdetr.data.split import Classes, ImageRecord, Objects, Split, around_rotated
from fastdetr.data.summary import counted, some_names


class _Object(NamedTuple):
    name: str
    corners: tuple[float, ...]
    difficult: bool


class _Annotation(NamedTuple):
    file_name: str
    folder: str
    size: Size | None
    objects: list[_Object]


class _Members(NamedTuple):
    """The XML files of a split. Its `faults` are raised only when it is read, and so do not block the others."""

    files: list[str]
    faults: list[Exception]


def find(finder: ImageFinder) -> Layout:
    """Finds and parses the VOC files in a folder. All splits must number the classes alike, so all are parsed."""
    parsed = {path: _parse(path) for path in with_suffix(finder.files, [".xml"])}
    annotations = {path: result for path, result in parsed.items() if result is not None}
    if not annotations:
        return Layout("voc", {})
    members, sources = _splits(list(annotations), finder)

    in_use = {path for files, _ in members.values() for path in files}
    readable = [result for path in in_use if isinstance(result := annotations[path], _Annotation)]
    names = sorted({own.name for annotation in readable for own in annotation.objects})
    ids: list[ClassId] = list(range(len(names)))
    read = functools.partial(_read, annotations, Classes(ids, names), finder)
    # An empty list is no split. If all are empty, reading one says so.
    members = {name: own for name, own in members.items() if own.files or own.faults} or members
    readers: dict[str, Reader] = {name: functools.partial(read, name, own) for name, own in members.items()}
    remarks = counted("left {} XML files unread that are not Pascal VOC", (p for p in parsed if p not in annotations))
    remarks += counted("left {} XML files unread that no list names", (p for p in annotations if p not in in_use))
    lists = (path for path in with_suffix(finder.files, [".txt"]) if role_of(stem_of(path)) and not sources)
    remarks += counted("left {} lists of splits unread that are not in ImageSets/Main", lists)
    return Layout("voc", readers, remarks, sources)


def _splits(files: list[str], finder: ImageFinder) -> tuple[dict[str, _Members], dict[str, str]]:
    members: dict[str, _Members] = {}
    sources: dict[str, str] = {}
    unlisted = files
    for base, lists in _lists(finder).items():
        own_files = [path for path in files if path.startswith(base)]
        unlisted = [path for path in unlisted if not path.startswith(base)]
        look_up = _by_list_entry(own_files, base)
        for listing in lists:
            sources.setdefault(stem_of(listing), listing)
            _add_listed(members.setdefault(stem_of(listing), _Members([], [])), listing, look_up)

    by_folder: dict[str, list[str]] = {}
    for path in unlisted:
        by_folder.setdefault(os.path.dirname(path), []).append(path)
    for folder, paths in by_folder.items():
        name = split_word(os.path.relpath(folder, finder.root)) or UNNAMED_SPLIT
        members.setdefault(name, _Members([], [])).files.extend(paths)
    return members, sources


def _lists(finder: ImageFinder) -> dict[str, list[str]]:
    """The lists of splits, by the folder that holds their ImageSets."""
    by_base: dict[str, list[str]] = {}
    for path in with_suffix(finder.files, [".txt"]):
        folder = os.path.dirname(path)
        if os.path.basename(folder).lower() == "main":
            folder = os.path.dirname(folder)
        if os.path.basename(folder).lower() == "imagesets":
            by_base.setdefault(folder[: -len("imagesets")], []).append(path)
    for base, paths in by_base.items():
        # Beside `train.txt`, a `cat_train.txt` only says which of those images have a cat.
        endings = tuple(f"_{stem_of(path)}" for path in paths)
        by_base[base] = [path for path in paths if not stem_of(path).endswith(endings)]
    return by_base


def _by_list_entry(files: list[str], base: str) -> Callable[[str], list[str]]:
    """Returns a function from a list's entry, such as `night/0001`, to the XML files that it may mean."""
    by_stem: dict[str, list[str]] = {}
    for path in files:
        by_stem.setdefault(folded(stem_of(path)), []).append(path)

    def look_up(entry: str) -> list[str]:
        folder, _, name = entry.replace("\\", "/").rpartition("/")
        if folded(name) not in by_stem and suffix_of(name) in {".xml", *IMAGE_SUFFIXES}:
            name = stem_of(name)
        found = by_stem.get(folded(name), [])
        found = [path for path in found if stem_of(path) == name] or found
        if len(found) == 1 and not folder:
            return found
        written = distinctive_parts(folder)
        parts = {path: distinctive_parts(os.path.dirname(path[len(base) :])) for path in found}
        exact = [path for path in found if parts[path] == written]
        return exact or [path for path in found if _ends_alike(parts[path], written)]

    return look_up


def _ends_alike(one: tuple[str, ...], other: tuple[str, ...]) -> bool:
    return all(a == b for a, b in zip(reversed(one), reversed(other), strict=False))


def _add_listed(members: _Members, listing: str, look_up: Callable[[str], list[str]]) -> None:
    try:
        lines = lines_of(listing)
    except (OSError, ValueError) as error:
        members.faults.append(error)
        return
    for number, line in lines:
        if line.startswith("#") and ("/" in line or not look_up(line)):  # a file's name may start with # too
            continue
        found = look_up(line) or look_up(line.partition(" #")[0].strip())
        if len(found) == 1:
            members.files.append(found[0])
        elif found:
            members.faults.append(ValueError(f"{listing}, line {number}: {line} could be any of {some_names(found)}"))
        else:
            members.faults.append(FileNotFoundError(f"{listing}, line {number}: {line} has no XML file"))


def _parse(path: str) -> _Annotation | Exception | None:
    """None for another kind of XML. An error is returned, and raised only if the file's split is read."""
    try:
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            return None
        size = int(_number(root, "size/height", default="0")), int(_number(root, "size/width", default="0"))
        return _Annotation(
            file_name=_text(root, "filename"),
            folder=_text(root, "path").replace("\\", "/").rpartition("/")[0] or _text(root, "folder"),
            size=size if min(size) > 0 else None,
            objects=[_object(element) for element in root.findall("object")],
        )
    except (ElementTree.ParseError, ValueError, LookupError, OverflowError, OSError) as error:
        return ValueError(f"{path}: {error}")


def _object(element: ElementTree.Element) -> _Object:
    if not _text(element, "name"):
        raise ValueError("an object has no <name>")
    corners = tuple(_number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax"))
    if element.find("attributes") is not None:
        with suppress(ValueError):  # a user's own attribute of this name may be text
            degrees = float(_text(element, "attributes/attribute[name='rotation']/value") or 0)
            corners = around_rotated(corners, degrees) if degrees else corners
    return _Object(
        name=_text(element, "name"),
        corners=corners,
        difficult=_text(element, "difficult").lower() in ("1", "true"),
    )


def _text(element: ElementTree.Element, tag: str) -> str:
    return (element.findtext(tag) or "").strip()


def _number(element: ElementTree.Element, tag: str, default: str = "") -> float:
    text = _text(element, tag) or default
    if not text:
        raise ValueError(f"an object has no <{tag}>")
    return float(text)


def _read(
    parsed: dict[str, _Annotation | Exception],
    classes: Classes,
    finder: ImageFinder,
    name: str,
    members: _Members,
    wanted: Wanted,
) -> Split:
    if wanted.lines or wanted.masks:
        raise ValueError(f"{finder.root} is Pascal VOC data, which has boxes only")
    annotations = {path: result for path in members.files if isinstance(result := parsed[path], _Annotation)}
    faults = members.faults + [result for path in members.files if isinstance(result := parsed[path], Exception)]
    if faults:
        raise type(faults[0])(some_names(map(str, faults), most=3))

    references = [_reference(path, annotation, finder) for path, annotation in annotations.items()]
    paths = finder.find_all(references, name)
    ids = image_ids([stem_of(path) for path in annotations], paths, finder.root)
    label_of = {class_name: label for label, class_name in enumerate(classes.names)}
    images = []
    objects = Objects()
    repeats = []
    for index, (source, annotation) in enumerate(annotations.items()):
        images.append(ImageRecord(paths[index], ids[index], annotation.size or image_size(paths[index])))
        distinct = dict.fromkeys(annotation.objects)
        repeats += [source] * (len(annotation.objects) - len(distinct))
        for own in distinct:
            objects.add(index, label_of[own.name], own.corners, crowd=own.difficult and wanted.remove_difficult)

    remarks = counted("dropped {} objects that repeat another", repeats)
    if len(annotations) < len(members.files):
        remarks.append(f"dropped {len(members.files) - len(annotations)} list entries that repeat another")
    overruled = (
        reference.source
        for reference, annotation in zip(references, annotations.values(), strict=True)
        if (stem := _image_stem(annotation.file_name)) != reference.stem and finder.with_stem(stem)
    )
    remarks += counted("took the image of their own name for {} XML files whose <filename> is another", overruled)
    return Split(name, classes, images, objects, remarks=remarks)


def _image_stem(file_name: str) -> str:
    name = file_name.replace("\\", "/").rpartition("/")[2]
    return stem_of(name) if suffix_of(name) in IMAGE_SUFFIXES else name


def _reference(path: str, annotation: _Annotation, finder: ImageFinder) -> Reference:
    """<filename> is often stale after a rename, so an image with the XML's own name comes first."""
    written = annotation.file_name
    stem = _image_stem(written)
    own_stem = stem_of(path)
    if stem != own_stem:
        has_own_image = any(finder.lies_with(image, path) for image in finder.with_stem(own_stem))
        if has_own_image or not finder.with_stem(stem):
            written, stem = own_stem + suffix_of(written), own_stem
    folder = os.path.dirname(path)
    return Reference(written, path, _bases(folder), annotation.size, stem=stem, remembered_folder=annotation.folder)


@functools.lru_cache(maxsize=64)
def _bases(folder: str) -> tuple[str, ...]:
    above, name = os.path.split(folder)
    if distinctive_parts(name):
        return (folder,)
    return folder, os.path.join(above, "JPEGImages"), os.path.join(above, "images")
