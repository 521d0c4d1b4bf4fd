"""What a YOLO dataset declares: its classes and splits, in data.yaml, in obj.data, or in a file of names."""

import functools
import itertools
import os
import re
from dataclasses import dataclass, field

import yaml

from fastdetr.config import ClassId
from fastdetr.data.finder import ImageFinder, Reference, as_on_disk
from fastdetr.data.layout import (
    IMAGE_FOLDERS,
    UNNAMED_SPLIT,
    Layout,
    Reader,
    Wanted,
    distinctive_parts,
    role_of,
    split_word,
)
from fastdetr.data.listing import IMAGE_SUFFIXES, files_under, lines_of, stem_of, suffix_of, with_suffix
from fastdetr.data.split import Classes, Split
from fastdetr.data.summary import counted
from fastdetr.data.yolo_labels import LabelFiles, is_names_file, read_split
from fastdetr.runtime.files import JsonObject

_NOTHING: tuple[object, ...] = ("", "null", "~", [], None)  # as YAML that is read as text has it


@dataclass
class _Declaration:
    path: str
    classes: Classes
    places: dict[str, list[str]] = field(default_factory=dict)  # each split's folders or lists, as written
    base: str = ""  # what the places are relative to, from the declaration's folder
    keypoint_numbers: int = 0  # in each row, after the box


def find_yaml(finder: ImageFinder) -> Layout:
    """Finds the data.yaml of Ultralytics' layout, under any name, in the folder or one below it."""
    paths = [path for path in with_suffix(finder.files, [".yaml", ".yml"]) if _depth(path, finder) <= 1]
    paths = [path for path in paths if _mentions_classes(path)]
    paths.sort(key=lambda path: (_depth(path, finder), stem_of(path) != "data"))
    for index, path in enumerate(paths):
        if declaration := _read_yaml(path):
            return _layout(declaration, finder, counted("left {} other YAML files unread", paths[index + 1 :]))
    return Layout("yolo", {})


def find_darknet(finder: ImageFinder) -> Layout:
    """Finds darknet's obj.data, or else a file of class names such as classes.txt or obj.names."""
    paths = [path for path in with_suffix(finder.files, [".data"]) if _mentions_classes(path)]
    if paths:
        paths.sort(key=lambda path: (_depth(path, finder), stem_of(path) != "obj"))
        return _layout(_read_obj_data(paths[0]), finder, counted("left {} other .data files unread", paths[1:]))
    # labelImg saves one beside the labels of each folder, and adds new classes at its end.
    named = {path: _read_names(path) for path in finder.files if is_names_file(path)}
    if not named:
        return Layout("yolo", {})
    fullest = max(named, key=lambda path: len(named[path].names))
    for path, classes in named.items():
        if not set(zip(*classes[:2], strict=True)) <= set(zip(*named[fullest][:2], strict=True)):
            raise ValueError(f"{path} and {fullest} number the classes differently")
    return _layout(_Declaration(fullest, named[fullest]), finder, [])


def one_file(path: str, finder: ImageFinder) -> Layout:
    """The layout of a dataset that is given as its data.yaml or obj.data."""
    declaration = _read_obj_data(path) if suffix_of(path) == ".data" else _read_yaml(path)
    return _layout(declaration, finder, []) if declaration else Layout("yolo", {})


def _depth(path: str, finder: ImageFinder) -> int:
    return os.path.relpath(path, finder.root).count(os.sep)


def _mentions_classes(path: str) -> bool:
    """Tells a dataset's declaration from other programs' settings, which need not even be valid."""
    with open(path, "rb") as file:
        start = file.read(1 << 20).replace(b"\0", b"")  # UTF-16 has a zero beside each letter
    return re.search(rb"\b(names|nc)[\"']?\s*[:=]", start) is not None


def _read_yaml(path: str) -> _Declaration | None:
    try:
        with open(path, "rb") as file:
            # Every scalar stays text, or a class called "no" would become False.
            contents = yaml.load(file, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(contents, dict):
        return None
    places = _places(contents)
    if "names" not in contents and not ("nc" in contents and places):
        return None
    shape = contents.get("kpt_shape") or ["0", "0"]
    if not (isinstance(shape, list) and len(shape) == 2 and all(str(number).isdecimal() for number in shape)):
        raise ValueError(f"{path}: kpt_shape must be [keypoints, numbers for each], got {shape}")
    return _Declaration(
        path,
        classes=_declared_classes(path, contents.get("names"), contents.get("nc")),
        places=places,
        base="" if contents.get("path") in _NOTHING else os.path.expanduser(str(contents["path"]).replace("\\", "/")),
        keypoint_numbers=int(shape[0]) * int(shape[1]),
    )


def _read_obj_data(path: str) -> _Declaration:
    settings = {}
    for number, line in lines_of(path):
        if line.startswith(("#", ";")):
            continue
        name, equals, value = line.partition("=")
        if not equals:
            raise ValueError(f"{path}, line {number}: expected name = value, got {line!r}")
        settings[name.strip().lower()] = value.partition(" #")[0].strip()
    return _Declaration(
        path, _declared_classes(path, settings.get("names"), settings.get("classes")), _places(settings)
    )


def _places(settings: JsonObject) -> dict[str, list[str]]:
    """A split is named for its role, or, as CVAT writes its other subsets, names a list of the same name."""
    places = {}
    for name, value in settings.items():
        is_own_list = isinstance(value, str) and os.path.basename(value) == f"{name}.txt" and name != "names"
        if value not in _NOTHING and (role_of(name) or is_own_list):
            places[name] = [str(place) for place in value] if isinstance(value, list) else [str(value)]
    return places


def _declared_classes(path: str, names: object, count: object) -> Classes:
    if count not in _NOTHING and not str(count).isdecimal():
        raise ValueError(f"{path}: the number of classes must be a whole number, got {count!r}")
    if names in _NOTHING and count not in _NOTHING:
        names = [str(number) for number in range(int(str(count)))]
    if isinstance(names, list):
        names = {str(number): name for number, name in enumerate(names)}

    if isinstance(names, str) and suffix_of(names):
        classes = _read_names(_located(names, _Declaration(path, Classes([], []))))
    elif isinstance(names, dict) and all(key.isdecimal() and isinstance(name, str) for key, name in names.items()):
        keys = sorted(names, key=int)
        classes = Classes([int(key) for key in keys], [names[key].strip() or key for key in keys])
    else:
        raise ValueError(f"{path}: names must be a list of class names, map class numbers to names, or name a file")
    if count not in _NOTHING and int(str(count)) != len(classes.names):
        raise ValueError(f"{path} says that there are {count} classes, but {len(classes.names)} are named")
    return classes


def _read_names(path: str) -> Classes:
    """A class's number is that of its line, so a blank line leaves a number unused, and shifts no other."""
    lines = lines_of(path)
    if not lines:
        raise ValueError(f"{path} names no classes")
    ids: list[ClassId] = [number - 1 for number, _ in lines]
    return Classes(ids, [name for _, name in lines])


def _layout(declaration: _Declaration, finder: ImageFinder, remarks: list[str]) -> Layout:
    base = os.path.join(os.path.dirname(declaration.path), declaration.base)
    if declaration.base and os.path.isdir(base) and os.path.relpath(base, finder.root).startswith(os.pardir):
        finder = ImageFinder(base)
    if not declaration.places:
        lists = [path for path in with_suffix(finder.files, [".txt"]) if role_of(stem_of(path)) and _lists_images(path)]
        for path in lists:
            declaration.places.setdefault(stem_of(path), []).append(os.path.abspath(path))

    readers: dict[str, Reader] = {}
    for name in declaration.places:
        readers[name] = functools.partial(_read_declared, declaration, finder, name)
    if not readers:
        by_split, others = _images_by_folder(finder)
        remarks = remarks + counted("left {} images unread in folders without labels", others)
        for name, images in by_split.items():
            readers[name] = functools.partial(_read, declaration, finder, name, images)
    return Layout("yolo", readers, remarks, {name: places[0] for name, places in declaration.places.items()})


def _lists_images(path: str) -> bool:
    """`test.txt` may also be the labels of `test.jpg`."""
    return any(suffix_of(line) in IMAGE_SUFFIXES for _, line in lines_of(path))


def _images_by_folder(finder: ImageFinder) -> tuple[dict[str, list[str]], list[str]]:
    """With no splits declared, folders name them. This also returns the images that are in none."""
    by_folder: dict[str, list[str]] = {}
    for path in with_suffix(finder.files, IMAGE_SUFFIXES):
        by_folder.setdefault(os.path.dirname(path), []).append(path)
    labels = LabelFiles()
    by_split: dict[str, list[str]] = {}
    others = []
    for folder, images in by_folder.items():
        within = os.path.relpath(folder, finder.root)
        if IMAGE_FOLDERS & set(within.lower().split(os.sep)) or any(map(labels.of, images)):
            by_split.setdefault(split_word(within) or UNNAMED_SPLIT, []).extend(images)
        else:
            others += images
    return by_split, others


def _located(place: str, declaration: _Declaration) -> str:
    """Exports keep the paths of the machine that made them, so leading folders may be dropped from `place`.

    The folder that tells this split from the others must stay, or their common parent could be taken for it.
    """
    folder = os.path.dirname(declaration.path)
    parts = place.replace("\\", "/").rstrip("/").split("/")
    others = [distinctive_parts(other) for places in declaration.places.values() for other in places]

    def tells_apart(part: str) -> bool:
        return any(role_of(name) or not all(name in other for other in others) for name in distinctive_parts(part))

    last_start = max((index for index, part in enumerate(parts) if tells_apart(part)), default=len(parts) - 1)
    as_written = [os.path.join(folder, base, place.replace("\\", "/")) for base in (declaration.base, "")]
    starts = [start for start in range(1, last_start + 1) if parts[start] != os.pardir]
    shortened = [os.path.join(folder, *parts[start:]) for start in starts]
    # Roboflow writes ../train/images for the train/images beside its data.yaml.
    options = shortened[:1] + as_written + shortened if parts[0] == os.pardir else as_written + shortened
    base_parts = [part for part in declaration.base.split("/") if part not in ("", os.pardir)]
    options += [os.path.join(folder, *base_parts[start:], *parts) for start in range(len(base_parts))]
    for option in itertools.chain(options, map(as_on_disk, options)):
        if os.path.exists(option):
            return option if os.pardir in option else os.path.normpath(option)
    raise FileNotFoundError(f"{declaration.path} names {place}, which does not exist")


def _read_declared(declaration: _Declaration, finder: ImageFinder, name: str, wanted: Wanted) -> Split:
    images = []
    folders = []
    for place in declaration.places[name]:
        found = _located(place, declaration)
        if os.path.isdir(found):
            images += with_suffix(files_under(found), IMAGE_SUFFIXES)
            folders.append(found)
        else:
            images += _listed_images(found, name, finder)
    return _read(declaration, finder, name, images, wanted, folders)


def _listed_images(listing: str, name: str, finder: ImageFinder) -> list[str]:
    bases = (os.path.dirname(listing), finder.root)
    references = []
    for _, line in lines_of(listing):
        if "#" in line and not finder.as_written(line, bases):  # a comment, unless it is part of a file's name
            line = re.sub(r"^#.*|\s#\s.*", "", line).strip()
        if line:
            references.append(Reference(line, listing, bases))
    return finder.find_all(references, name)


def _read(
    declaration: _Declaration,
    finder: ImageFinder,
    name: str,
    images: list[str],
    wanted: Wanted,
    folders: list[str] | None = None,
) -> Split:
    if wanted.lines:
        raise ValueError(f"{declaration.path} is YOLO data, which has no line segments")
    return read_split(
        name,
        images,
        declaration.classes,
        root=finder.root,
        folders=folders or {os.path.dirname(path) for path in images},
        keypoint_numbers=declaration.keypoint_numbers,
        masks=wanted.masks,
    )
