"""Pascal VOC XML: with Annotations, JPEGImages and ImageSets, or beside the images in a folder per split."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from fastdetr.config import ClassId, Size
from fastdetr.data.images import image_size
from fastdetr.data.layout import Splits, Wanted, images_under, lines_of, role_of, split_word, visible
from fastdetr.data.split import Classes, ImageRecord, Objects, Split


class _Annotation(NamedTuple):
    file_name: str
    size: Size
    objects: list[tuple[str, list[float], bool]]  # name, corners, difficult


def find(root: Path, wanted: Wanted) -> Splits:
    files = visible([path for depth in range(4) for path in root.glob("*/" * depth + "*.xml")])
    members: dict[str, list[Path]] = {}
    for folder in dict.fromkeys(path.parent for path in files):
        lists = [path for path in visible(list(folder.parent.glob("ImageSets/Main/*.txt"))) if role_of(path.stem)]
        for listing in lists:
            members.setdefault(listing.stem, []).extend(folder / f"{line}.xml" for _, line in lines_of(listing))
        if not lists:
            name = split_word(str(folder.relative_to(root))) or "all"
            members.setdefault(name, []).extend(path for path in files if path.parent == folder)

    # Every split must number the classes alike, so all files are read at the first use of any.
    @functools.cache
    def parsed() -> dict[Path, _Annotation]:
        return {path: _parse(path) for path in {path for paths in members.values() for path in paths}}

    return {
        name: functools.partial(_read, root, name, paths, parsed, wanted) for name, paths in members.items() if paths
    }


def _parse(path: Path) -> _Annotation:
    def number(element: ElementTree.Element, tag: str, default: str | None = None) -> float:
        text = (element.findtext(tag) or "").strip() or default
        if text is None:
            raise ValueError(f"an object has no <{tag}>")
        return float(text)

    try:
        root = ElementTree.parse(path).getroot()
        if root.tag != "annotation":
            raise ValueError(f"it is not a Pascal VOC file: its root is <{root.tag}>, not <annotation>")
        objects = []
        for element in root.findall("object"):
            if not (name := (element.findtext("name") or "").strip()):
                raise ValueError("an object has no <name>")
            corners = [number(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
            objects.append((name, corners, (element.findtext("difficult") or "").strip().lower() in ("1", "true")))
        size = int(number(root, "size/height", "0")), int(number(root, "size/width", "0"))
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ValueError(f"{path}: {error}") from None
    return _Annotation((root.findtext("filename") or "").strip(), size, objects)


def _read(
    root: Path, name: str, paths: list[Path], parsed: Callable[[], dict[Path, _Annotation]], wanted: Wanted
) -> Split:
    if wanted.lines or wanted.masks:
        raise ValueError(f"{root} is Pascal VOC data, which has boxes only")
    names = sorted({name for annotation in parsed().values() for name, _, _ in annotation.objects})
    label_of = {name: label for label, name in enumerate(names)}
    by_stem = functools.cache(lambda folder: {path.stem: path for path in images_under(folder)})
    images, objects = [], Objects()
    for index, path in enumerate(paths):
        annotation = parsed()[path]
        above = path.parent.parent
        folders = [path.parent, above / "JPEGImages", above / "images", above.parent / "images" / path.parent.name]
        # <filename> is often stale after a rename, so the XML's own name comes first.
        stems = path.stem, Path(annotation.file_name.replace("\\", "/")).stem
        image = next((by_stem(folder)[stem] for stem in stems for folder in folders if stem in by_stem(folder)), None)
        if image is None:
            raise FileNotFoundError(f"image {annotation.file_name or path.stem} of {path} is missing")
        images.append(
            ImageRecord(str(image), path.stem, annotation.size if min(annotation.size) > 0 else image_size(image))
        )
        for class_name, corners, difficult in annotation.objects:
            objects.add(index, label_of[class_name], corners, crowd=difficult and wanted.remove_difficult)
    ids: list[ClassId] = list(range(len(names)))
    return Split(name, Classes(ids, names), images, objects)
