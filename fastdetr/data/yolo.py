"""YOLO text labels, with the data.yaml that names their classes and splits."""

import functools
from pathlib import Path
from typing import Any

import yaml

from fastdetr.config import ClassId, Size
from fastdetr.data.images import image_size
from fastdetr.data.layout import Splits, Wanted, images_under, lines_of, role_of, visible
from fastdetr.data.split import Classes, ImageRecord, Objects, Split


def find(root: Path, wanted: Wanted) -> Splits:
    paths = [root] if root.is_file() else visible([*root.glob("*.yaml"), *root.glob("*.yml")])
    for path in sorted(paths, key=lambda path: path.stem != "data"):
        try:
            # Every scalar stays text, or a class called "no" would become False.
            contents = yaml.load(path.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
        if isinstance(contents, dict) and "names" in contents:
            given = [name for name, places in contents.items() if role_of(name) and places not in ("", "null", "~", [])]
            return {name: functools.partial(_read, path, contents, name, wanted) for name in given}
    return {}


def _classes(path: Path, contents: dict[str, Any]) -> Classes:
    names = contents["names"]
    names = {str(index): name for index, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(names, dict) or not all(key.isdecimal() and isinstance(name, str) for key, name in names.items()):
        raise ValueError(f"{path}: names must be a list of class names, or map class numbers to names")
    keys = sorted(names, key=int)
    ids: list[ClassId] = [int(key) for key in keys]
    return Classes(ids, [names[key].strip() for key in keys])


def _located(place: str, path: Path, base: str) -> Path:
    """Exports often keep paths of the machine that made them, so shorter and shorter tails are tried."""
    given = Path(place.replace("\\", "/"))
    tails = [
        path.parent.joinpath(*given.parts[first:])
        for first in range(len(given.parts))
        if given.parts[first] not in ("..", "/")
    ]
    found = next(
        (
            option
            for option in (*tails[: given.parts[:1] == ("..",)], path.parent / base / given, *tails)
            if option.exists()
        ),
        None,
    )
    if found is None:
        raise FileNotFoundError(f"{path} names {place}, which does not exist")
    return found


def _label_file(image: Path) -> Path:
    parts = list(image.with_suffix(".txt").parts)
    if "images" in parts and not image.with_suffix(".txt").exists():
        parts[len(parts) - 1 - parts[::-1].index("images")] = "labels"
    return Path(*parts)


def _read(path: Path, contents: dict[str, Any], name: str, wanted: Wanted) -> Split:
    if wanted.lines:
        raise ValueError(f"{path} is YOLO data, which has no line segments")
    classes, files = _classes(path, contents), []
    for place in contents[name] if isinstance(contents[name], list) else [contents[name]]:
        found = _located(place, path, contents.get("path", ""))
        files += images_under(found) if found.is_dir() else [_located(line, found, "") for _, line in lines_of(found)]
    images, objects = [ImageRecord(str(file), file.stem, image_size(file)) for file in files], Objects()
    labelled = [(index, labels) for index, file in enumerate(files) if (labels := _label_file(file)).exists()]
    if files and not labelled:
        raise FileNotFoundError(f"no image of the {name} split has labels; the first would be {_label_file(files[0])}")
    for index, labels in labelled:
        for number, line in lines_of(labels):
            try:
                label, corners, polygon = _object(line, classes, images[index].size)
            except ValueError as error:
                raise ValueError(f"{labels}, line {number}: {error}") from None
            objects.add(index, label, corners, shape=polygon if wanted.masks else None)
    return Split(name, classes, images, objects)


def _object(line: str, classes: Classes, size: Size) -> tuple[int, list[float], list[list[float]] | None]:
    class_id, *fractions = map(float, line.split())
    if class_id not in classes.ids:
        raise ValueError(f"class {class_id:g} is not among the names")
    if len(fractions) < 4 or len(fractions) % 2:
        raise ValueError(
            f"expected a class and then cx cy w h or a polygon's x y pairs, got {len(fractions) + 1} numbers"
        )
    if not all(-1 <= value <= 2 for value in fractions):
        raise ValueError("coordinates must be fractions of the image's size")
    xs, ys = [value * size[1] for value in fractions[::2]], [value * size[0] for value in fractions[1::2]]
    label = classes.ids.index(int(class_id))
    if len(fractions) == 4:
        return label, [xs[0] - xs[1] / 2, ys[0] - ys[1] / 2, xs[0] + xs[1] / 2, ys[0] + ys[1] / 2], None
    return (
        label,
        [min(xs), min(ys), max(xs), max(ys)],
        [[value for point in zip(xs, ys, strict=True) for value in point]],
    )
