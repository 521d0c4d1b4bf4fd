"""YOLO's label files: one text file for each image, with a row for each object."""

import functools
import os
import re
from collections.abc import Callable, Iterable

from fastdetr.config import Size
from fastdetr.data.finder import image_ids
from fastdetr.data.images import image_size
from fastdetr.data.layout import IMAGE_FOLDERS, folded, role_of
from fastdetr.data.listing import IMAGE_SUFFIXES, files_under, lines_of, stem_of, with_suffix
from fastdetr.data.masks import Shape
from fastdetr.data.split import Classes, ImageRecord, Objects, Split
from fastdetr.data.summary import counted

Row = tuple[float, ...]
_IMAGES_WORD = re.compile(rf"(?<![a-z])({'|'.join(sorted(IMAGE_FOLDERS))})(?![a-z])", re.IGNORECASE)


def is_names_file(path: str) -> bool:
    """Whether a file lists class names, going by what Label Studio, labelImg, darknet and Roboflow call it."""
    return path.lower().endswith((f"{os.sep}classes.txt", ".names", "_darknet.labels"))


class LabelFiles:
    """Finds an image's label file: under `labels` in place of `images`, or else beside the image."""

    def __init__(self) -> None:
        self._for_folder: Callable[[str], dict[str, str]] = functools.cache(self._label_files)

    def of(self, image: str) -> str | None:
        """Returns the path of an image's label file, if it has one."""
        return self._for_folder(os.path.dirname(image)).get(stem_of(image))

    def without_image(self, folders: Iterable[str]) -> list[str]:
        """Returns the label files for these image folders that belong to no image."""
        labels: set[str] = set()
        claimed = set()
        for folder in filter(os.path.isdir, folders):
            files = files_under(folder)
            claimed |= {self.of(image) for image in with_suffix(files, IMAGE_SUFFIXES)}
            mirror = labels_folder(folder)
            labels.update(with_suffix(files if mirror is None else files + files_under(mirror), [".txt"]))
        return sorted(path for path in labels - claimed if not _has_another_use(path))

    @staticmethod
    def _label_files(image_folder: str) -> dict[str, str]:
        files: dict[str, str] = {}
        beside = os.listdir(image_folder) if os.path.isdir(image_folder) else []
        image_stems = {stem_of(name) for name in beside if not name.lower().endswith(".txt")}
        for folder in filter(None, (image_folder, labels_folder(image_folder))):
            names = with_suffix(os.listdir(folder), [".txt"]) if os.path.isdir(folder) else []
            exact = {name[: -len(".txt")]: os.path.join(folder, name) for name in names}
            files |= {stem: path for stem, path in exact.items() if not is_names_file(path)}
        # A file in another case will do, unless it has an image of its own.
        spare = {folded(stem): path for stem, path in files.items() if stem not in image_stems}
        return {stem: path for stem in image_stems if (path := files.get(stem) or spare.get(folded(stem)))}


def labels_folder(image_folder: str) -> str | None:
    """Returns the folder that has `labels`, or else `annotations`, in place of one `images` in this folder's path."""
    words = list(_IMAGES_WORD.finditer(image_folder))
    for name in ("labels", "Labels", "annotations", "Annotations"):
        for word in reversed(words):
            mirror = image_folder[: word.start()] + name + image_folder[word.end() :]
            if os.path.isdir(mirror):
                return mirror
    return None


def _has_another_use(path: str) -> bool:
    stem = stem_of(path).lower()
    return is_names_file(path) or role_of(stem) is not None or stem.startswith(("readme", "license"))


def read_split(
    name: str,
    listed: list[str],
    classes: Classes,
    *,
    root: str,
    folders: Iterable[str],
    keypoint_numbers: int,
    masks: bool,
) -> Split:
    """Reads the labels of a split's images. An image with no label file is background.

    Args:
        listed: the images' paths.
        root: the data folder.
        folders: the images' folders, in which labels that have no image are counted.
        keypoint_numbers: how many numbers follow the box in a row of pose data, and otherwise 0.
        masks: whether to keep polygons.
    """
    paths = list(dict.fromkeys(listed))
    ids = image_ids([stem_of(path) for path in paths], paths, root)
    images = [ImageRecord(path, image_id, image_size(path)) for path, image_id in zip(paths, ids, strict=True)]
    label_files = LabelFiles()
    sources = [label_files.of(path) for path in paths]
    if paths and not any(sources):
        raise FileNotFoundError(
            f"no image of the {name} split has labels; {paths[0]} would have {stem_of(paths[0])}.txt "
            "beside it, or under labels in place of images"
        )

    label_of: dict[object, int] = {class_id: label for label, class_id in enumerate(classes.ids)}
    objects = Objects()
    repeats = []
    for index, source in enumerate(sources):
        if source is None:
            continue
        rows = _rows(source, label_of, keypoint_numbers)
        distinct = dict.fromkeys(rows)
        repeats += [source] * (len(rows) - len(distinct))
        for row in distinct:
            corners, polygon = _in_pixels(row[1:5] if keypoint_numbers else row[1:], images[index].size)
            objects.add(index, label_of[row[0]], corners, shape=polygon if masks else None)

    remarks = counted("dropped {} label rows that repeat another", repeats)
    remarks += counted("dropped {} label files that have no image", label_files.without_image(folders))
    unlabelled = (path for path, source in zip(paths, sources, strict=True) if source is None)
    remarks += counted("took {} images with no label file as background", unlabelled)
    if len(paths) < len(listed):
        remarks.append(f"dropped {len(listed) - len(paths)} list entries that repeat another")
    return Split(name, classes, images, objects, remarks=remarks)


def _rows(path: str, label_of: dict[object, int], keypoint_numbers: int) -> list[Row]:
    rows = []
    for number, line in lines_of(path):
        try:
            row = tuple(map(float, line.partition("#")[0].split()))
            if row:
                _check(row, label_of, keypoint_numbers)
                rows.append(row)
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
    return rows


def _check(row: Row, label_of: dict[object, int], keypoint_numbers: int) -> None:
    if row[0] not in label_of:
        raise ValueError(f"class {row[0]:g} is not among the names")
    count = len(row) - 1
    if keypoint_numbers and count not in (4, 4 + keypoint_numbers):
        raise ValueError(f"kpt_shape asks for a class, a box and {keypoint_numbers} more, got {len(row)} numbers")
    if not keypoint_numbers and (count < 4 or count % 2):
        raise ValueError(
            f"expected a class and then cx cy w h or a polygon's x y pairs, got {len(row)} numbers; "
            "keypoints need kpt_shape in data.yaml"
        )
    fractions = row[1:5] if keypoint_numbers else row[1:]
    if min(fractions) < -1 or max(fractions) >= 2:  # 2 is how a visible keypoint is marked
        hint = "; keypoints need kpt_shape in data.yaml" if len(fractions) > 4 else ""
        raise ValueError(f"coordinates must be fractions of the image's size{hint}")


def _in_pixels(fractions: Row, size: Size) -> tuple[Row, Shape]:
    """The corners of a box or polygon, and the polygon if it is one."""
    height, width = size
    if len(fractions) == 4:
        x, y = fractions[0] * width, fractions[1] * height
        half_width, half_height = fractions[2] * width / 2, fractions[3] * height / 2
        return (x - half_width, y - half_height, x + half_width, y + half_height), None
    xs = [x * width for x in fractions[::2]]
    ys = [y * height for y in fractions[1::2]]
    polygon = [value for point in zip(xs, ys, strict=True) for value in point]
    return (min(xs), min(ys), max(xs), max(ys)), [polygon]
