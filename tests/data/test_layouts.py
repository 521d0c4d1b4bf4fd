"""One dataset, written as each tool writes it and under awkward paths, must read the same."""

import json
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from toy_data import put

from fastdetr.data import selection
from fastdetr.data.folder import DataFolder
from fastdetr.data.layout import Wanted

WIDTH, HEIGHT = 32, 16


class Photo(NamedTuple):
    path: str  # within its split's folder
    shade: int  # of every pixel, which tells the photos apart
    objects: list  # (label, x1, y1, x2, y2)

    @property
    def stem(self):
        return self.path.rpartition(".")[0]

    def save(self, folder):
        put(folder / self.path, Image.new("L", (WIDTH, HEIGHT), self.shade))


def coco(annotations, images, file_name=lambda split, photo: photo.path):
    def write(root, split, photos, names):
        contents = {"images": [], "annotations": [], "categories": [{"id": n, "name": x} for n, x in enumerate(names)]}
        for number, photo in enumerate(photos):
            photo.save(root / images.format(split))
            contents["images"].append(
                {"id": number, "file_name": file_name(split, photo), "width": WIDTH, "height": HEIGHT}
            )
            for label, x1, y1, x2, y2 in photo.objects:
                bbox = [x1, y1, x2 - x1, y2 - y1]
                contents["annotations"].append({"image_id": number, "category_id": label, "bbox": bbox})
        put(root / annotations.format(split), contents)

    return write


def voc(annotations, images, lists=None):
    def write(root, split, photos, names):
        for photo in photos:
            photo.save(root / images.format(split))
            text = f"<filename>{escape(Path(photo.path).name)}</filename>"
            for label, *corners in photo.objects:
                box = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>".format(*corners)
                text += f"<object><name>{escape(names[label])}</name><bndbox>{box}</bndbox></object>"
            put(root / annotations.format(split) / f"{photo.stem}.xml", f"<annotation>{text}</annotation>")
        if lists:
            entries = (lists.format(split) + photo.stem for photo in photos)
            put(root / f"ImageSets/Main/{split}.txt", "".join(f"{entry}\n" for entry in entries))

    return write


def box_row(x1, y1, x2, y2):
    return [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]


def yolo(labels, images, declare, row=box_row):
    def write(root, split, photos, names):
        for photo in photos:
            photo.save(root / images.format(split))
            rows = [
                [label, *row(x1 / WIDTH, y1 / HEIGHT, x2 / WIDTH, y2 / HEIGHT)]
                for label, x1, y1, x2, y2 in photo.objects
            ]
            text = "".join(" ".join(map(str, numbers)) + "\n" for numbers in rows)
            put(root / labels.format(split) / f"{photo.stem}.txt", text)
        declare(root, split, [f"{images.format(split)}/{photo.path}" for photo in photos], names)

    return write


def add_line(path, header, line):
    put(path, (path.read_text("utf-8") if path.exists() else header) + line + "\n")


def data_yaml(place, more="", listed=None):
    def declare(root, split, paths, names):
        header = f"names: {json.dumps(names, ensure_ascii=False)}\n{more}"
        add_line(root / "data.yaml", header, f"{split}: {place.format(split)}")
        if listed:
            put(root / place.format(split), "".join(f"{listed}{path}\n" for path in paths))

    return declare


def obj_data(root, split, paths, names):
    add_line(root / "obj.data", f"classes = {len(names)}\nnames = data/obj.names\n", f"{split} = data/{split}.txt")
    put(root / "obj.names", "\n".join(names))
    put(root / f"{split}.txt", "".join(f"data/{path}\n" for path in paths))


def names_file(place):
    return lambda root, split, paths, names: put(root / place.format(split), "\r\n".join(names))


LAYOUTS = {
    "COCO": coco("annotations/instances_{}2017.json", "{}2017"),
    "Roboflow COCO": coco("{}/_annotations.coco.json", "{}"),
    "CVAT COCO": coco("annotations/instances_{}.json", "images/{}"),
    "COCO from Windows": coco("{}.json", "images/{}", lambda s, p: f"D:/job/{s}/{p.path}".replace("/", "\\")),
    "COCO with URLs": coco("{}/result.json", "{}/images", lambda s, p: f"/data/upload/{quote(p.path)}"),
    "VOC": voc("Annotations/{}", "JPEGImages/{}", lists="{}/"),
    "labelImg VOC": voc("{}", "{}"),
    "VOC by split": voc("{}/annotations", "{}/images"),
    "Ultralytics": yolo("labels/{}", "images/{}", data_yaml("images/{}", "path: ../datasets/elsewhere\n")),
    "Roboflow YOLO": yolo("{}/labels", "{}/images", data_yaml("../{}/images")),
    "YOLO lists": yolo("labels/{}", "images/{}", data_yaml("{}.txt", listed="/content/drive/")),
    "YOLO pose": yolo(
        "labels/{}",
        "images/{}",
        data_yaml("images/{}", "kpt_shape: [2, 3]\n"),
        row=lambda *corners: [*box_row(*corners), 0.01, 0.02, 2, 0.99, 0.98, 1],
    ),
    "YOLO polygons": yolo(
        "labels/{}", "images/{}", data_yaml("images/{}"), row=lambda x1, y1, x2, y2: [x1, y1, x2, y1, x1, y2]
    ),
    "darknet": yolo("obj_{}_data", "obj_{}_data", obj_data),
    "labelImg YOLO": yolo("{}", "{}", names_file("{}/classes.txt")),
    "labelImg YOLO, saved apart": yolo("annotations/{}", "images/{}", names_file("annotations/{}/classes.txt")),
    "YOLO by suffix": yolo("{}_labels", "{}_images", names_file("classes.txt")),
    "COCO from local storage": coco("{}.json", "{}", lambda s, p: f"/data/local-files/?d={quote(f'{s}/{p.path}', '')}"),
    "COCO from a bucket": coco("{}.json", "{}", lambda s, p: f"s3://job/{s}/{quote(p.path)}?Key=a%2Fb&X-Expires=9"),
    "Label Studio YOLO": yolo("labels/{}", "images/{}", names_file("classes.txt")),
}


def contents_of(split):
    """Each image's objects by its shade, with classes by name."""
    contents = {}
    for index in range(len(split)):
        pixels, target = split.sample(index, masks=False)
        names = [split.classes.names[label] for label in target["labels"]]
        contents[int(pixels[0, 0, 0])] = list(zip(names, target["boxes"].round(decimals=3).tolist(), strict=True))
    assert len(contents) == len(split)
    return contents


@settings(max_examples=12)
@given(
    folder=st.sampled_from(["data", "my set [v2]", "images/val/test", "données.json", "labels/train", ".cache/$HOME"]),
    subfolders=st.sampled_from([[""], ["cam 1/"], ["day/", "night/"], ["2024/05/", "2024/06/"]]),
    stem=st.sampled_from(["{}", "IMG {} (1)", "a.b.{}", "фото_{}", "#{}&50%", "test_{}", "[{}]*"]),
    suffix=st.sampled_from([".png", ".PNG", ".bmp"]),
    names=st.lists(
        st.sampled_from(["no", "Blue", "blue", "a & b", "кот", "1.10"]), min_size=2, max_size=3, unique=True
    ),
    has_val=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_every_layout_gives_the_same_objects_and_disjoint_splits(
    tmp_path_factory, folder, subfolders, stem, suffix, names, has_val, seed
):
    rng = np.random.default_rng(seed)

    def photos(count, first_shade):
        for index in range(count):
            # With a validation split, all folders number their frames alike.
            number = index // len(subfolders) if has_val else index
            path = subfolders[index % len(subfolders)] + stem.format(number) + suffix
            objects = [
                (int(rng.integers(len(names))), 8 * slot, int(rng.integers(4)), 8 * slot + 5, int(rng.integers(8, 17)))
                for slot in range(index % 3)
            ]
            yield Photo(path, first_shade + index, objects)

    splits = {"train": list(photos(6, 0)), "val": list(photos(3, 100))} if has_val else {"train": list(photos(15, 0))}
    expected = {
        photo.shade: [(names[label], corners) for label, *corners in photo.objects]
        for own in splits.values()
        for photo in own
    }
    validating = {}
    for layout, write in LAYOUTS.items():
        root = Path(tmp_path_factory.mktemp("layout"), folder)
        for split, own in splits.items():
            write(root, split, [own[index] for index in rng.permutation(len(own))], names)
        chosen = selection.for_training(DataFolder(root, Wanted()), seed=seed)
        train, val = contents_of(chosen.train), contents_of(chosen.val)
        assert train | val == expected and not train.keys() & val.keys(), layout
        assert contents_of(selection.for_evaluation(DataFolder(root, Wanted()), record=chosen.record)) == val, layout
        validating[layout] = sorted(val)
    right = [100, 101, 102] if has_val else validating["COCO"]
    assert validating == dict.fromkeys(LAYOUTS, right) and len(right) == (3 if has_val else 2)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_is_read_from_within_its_folder(layout, in_empty_folder):
    photos = [Photo(f"{number}.png", number, [(0, 1, 2, 9, 8)]) for number in range(4)]
    LAYOUTS[layout](Path(), "train", photos[:2], ["bolt"])
    LAYOUTS[layout](Path(), "val", photos[2:], ["bolt"])
    declarations = [name for name in ("data.yaml", "obj.data") if Path(name).exists()]
    for data in (".", Path("..", Path.cwd().name), *declarations):
        chosen = selection.for_training(DataFolder(data, Wanted()), seed=0)
        assert (sorted(contents_of(chosen.train)), sorted(contents_of(chosen.val))) == ([0, 1], [2, 3])
