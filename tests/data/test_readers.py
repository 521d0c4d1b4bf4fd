import functools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_data import NAMES, scenes, write_coco, write_voc, write_yolo

from fastdetr.data.checks import check, summarise
from fastdetr.data.folder import DataFolder
from fastdetr.data.layout import Wanted
from fastdetr.evaluation.report import Found, score


def read(root, split="train", **wanted):
    return DataFolder(root, Wanted(**wanted)).read(split)


def assert_is_the_toy_data(split, seed=0):
    assert split.classes.names == NAMES
    for index, (_, image, objects) in enumerate(scenes(len(split), seed)):
        pixels, target = split.sample(index, masks=False)
        assert np.array_equal(pixels.permute(1, 2, 0), image)
        np.testing.assert_allclose(
            torch.cat([target["labels"][:, None], target["boxes"]], 1), np.reshape(objects, (-1, 5)), atol=1e-4
        )


WRITERS = [write_coco, write_voc, write_yolo]
WRITERS += [
    functools.partial(writer, **{option: True})
    for writer, option in zip(WRITERS, ("roboflow", "beside", "roboflow"), strict=True)
]


def test_every_format_and_layout_gives_the_same_samples_and_metrics(tmp_path):
    metrics = []
    for number, writer in enumerate(WRITERS):
        root = writer(tmp_path / str(number))
        train, val = read(root), read(root, "val")
        assert (len(train), len(val)) == (8, 5)
        assert_is_the_toy_data(train)
        assert_is_the_toy_data(val, 1)
        truths = [np.reshape(objects, (-1, 5)) for _, _, objects in scenes(5, 1)]
        metrics.append(
            score(val, [Found(np.ones(len(own)), own[:, 0].astype(int), own[:, 1:] + 1.7) for own in truths]).metrics
        )
    assert 0.3 < metrics[0]["AP"] < 0.9 and all(other == pytest.approx(metrics[0]) for other in metrics)


@given(
    class_ids=st.lists(st.integers(0, 500), min_size=3, max_size=3, unique=True).map(sorted),
    spell=st.sampled_from([int, str]),
    first_image=st.sampled_from([0, 1, "img-"]),
    omitted=st.sets(st.sampled_from(["area", "iscrowd", "id", "width"])),
    parent=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_coco_as_people_write_it(tmp_path_factory, class_ids, spell, first_image, omitted, parent, encoding):
    def image_id(number):
        return f"img-{number}" if first_image == "img-" else number - 1 + first_image

    def change(contents):
        for category, class_id in zip(contents["categories"], class_ids, strict=True):
            category.update(id=spell(class_id), supercategory="things")
        contents["categories"] = [*reversed(contents["categories"]), *[{"id": 999, "name": "things"}] * parent]
        for image in contents["images"]:
            image["id"] = image_id(image["id"])
            image.pop("width") if "width" in omitted else None
        for annotation in contents["annotations"]:
            annotation.update(
                image_id=str(image_id(annotation["image_id"])), category_id=class_ids[annotation["category_id"] - 1]
            )
            for name in omitted:
                annotation.pop(name, None)

    root = write_coco(tmp_path_factory.mktemp("coco"), train=3, val=0, change=change)
    path = root / "annotations/instances_train2017.json"
    path.write_text(path.read_text(), encoding)
    split = read(root)
    assert_is_the_toy_data(split)
    assert split.classes.ids == [spell(class_id) for class_id in class_ids] and split.record(2).id == image_id(3)


def test_empty_and_overhanging_boxes_are_counted_in_one_message(tmp_path, caplog):
    def change(contents):
        contents["annotations"][0]["bbox"], contents["annotations"][1]["bbox"] = [5, 5, 0, 9], [-10, 70, 30, 30]

    dataset = DataFolder(write_coco(tmp_path, change=change), Wanted())
    split = dataset.read("train")
    summarise(dataset, [split])
    assert len(split.objects(0)) == 0 and split.sample(2, False)[1]["boxes"].tolist() == [[0, 70, 20, 80]]
    assert "dropped 1 empty boxes (0_00.png); clipped 1 boxes to their image (0_02.png)" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["annotations"][0].update(category_id=77), "annotation 1: its category_id 77 is not listed"),
        (lambda c: c["annotations"][0].update(image_id=77), "its image_id 77 is not listed"),
        (lambda c: c["annotations"][0].update(bbox=[1, 2, 3]), "bbox of four numbers"),
        (
            lambda c: c["annotations"][0].update(bbox=[1, 2, 3, float("nan")]),
            r"0_00\.png has a coordinate that is not a number",
        ),
        (lambda c: c["images"][1].update(id=1), "two images have the id 1"),
        (lambda c: c["images"][0].pop("file_name"), "has no 'file_name'"),
        (lambda c: c.pop("categories"), "not a COCO annotation file"),
        (lambda c: c["images"][3].update(file_name="gone.png"), r"gone\.png is missing"),
        (lambda c: c["images"][0].update(width=200), r"0_00\.png is 96x64, but is annotated as 200x64"),
    ],
)
def test_a_faulty_coco_file_is_explained_before_training(tmp_path, change, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        check(read(write_coco(tmp_path, change=change)))


@pytest.mark.parametrize(
    ("writer", "file", "content", "message"),
    [
        (write_yolo, "labels/train/0_00.txt", "7 0.5 0.5 0.1 0.1", r"0_00\.txt, line 1: class 7 is not among"),
        (write_yolo, "labels/train/0_00.txt", "\n0 48 32 10 10", "line 2: coordinates must be fractions"),
        (write_yolo, "labels/train/0_00.txt", "0 0.5 0.5 0.1 0.1 0.9", "got 6 numbers"),
        (write_yolo, "data.yaml", "names: [a]\ntrain: nowhere", "names nowhere, which does not exist"),
        (write_voc, "Annotations/0_00.xml", "<annotation><object>", r"0_00\.xml: no element found"),
        (
            write_voc,
            "Annotations/0_00.xml",
            "<annotation><object><name>a</name></object></annotation>",
            "has no <bndbox/xmin>",
        ),
        (write_coco, "annotations/instances_train2017.json", '{"images": [', "is not valid JSON"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, writer, file, content, message):
    (writer(tmp_path) / file).write_text(content)
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read(tmp_path)


def test_yolo_names_stay_text(tmp_path):
    (write_yolo(tmp_path) / "data.yaml").write_text(
        "\ufefftrain: images\\train\r\nnames:\r\n  2: 1.10\r\n  0: no\r\n  1: 007\r\n"
    )
    assert read(tmp_path).classes.names == ["no", "007", "1.10"]


def test_polygons_and_both_kinds_of_rle_give_the_same_mask(tmp_path):
    from pycocotools import mask as their_masks

    _, _, [(_, x1, y1, x2, y2)] = next(scenes(1, 0))
    expected = np.zeros((64, 96), np.uint8, order="F")
    expected[y1:y2, x1:x2] = 1
    runs = np.diff(np.flatnonzero(np.diff(expected.ravel("F"), prepend=2, append=2))).tolist()

    def change(contents):
        first = contents["annotations"][0]
        contents["annotations"] += [
            first | {"segmentation": {"size": [64, 96], "counts": c}}
            for c in (runs, their_masks.encode(expected)["counts"].decode())
        ]

    masks = read(write_coco(tmp_path, val=0, change=change), masks=True).sample(0, masks=True)[1]["masks"]
    assert len(masks) == 3 and (masks.numpy() == expected).all()


@pytest.mark.parametrize(
    ("folder", "split", "wanted", "images", "classes"),
    [
        ("coco", "val", {}, 103, 80),
        ("bccd_voc", "test", {}, 72, 3),
        ("nanoshapes_roboflow", "train", {}, 93, 3),
        ("york_urban", "val", {"lines": True}, 12, 1),
        ("coco_panoptic", "val", {"masks": True}, 2, 133),
    ],
)
def test_real_datasets(test_data, folder, split, wanted, images, classes):
    found = read(test_data / "data" / folder, split, **wanted)
    check(found)
    assert (len(found), len(found.classes.names)) == (images, classes)
    if "masks" in wanted:
        segments = json.loads((test_data / "data/coco_panoptic/annotations/panoptic_val2017.json").read_text())[
            "annotations"
        ][0]
        assert found.sample(0, True)[1]["masks"].sum((1, 2)).tolist() == [
            segment["area"] for segment in segments["segments_info"]
        ]
