"""Files as labelling tools write them, and as people then move them about."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from toy_data import CORNERS, YOLO_ROW, coco_of, put, put_coco, voc_of

from fastdetr.config import ModelConfig
from fastdetr.data import selection
from fastdetr.data.folder import DataFolder
from fastdetr.data.layout import Wanted
from fastdetr.data.split import Classes
from fastdetr.inference.evaluate import labels_of_classes

pytestmark = pytest.mark.usefixtures("in_empty_folder")
YAML = {"data.yaml": "val: images/val\nnames: [bolt]\n"}


def read(files, split=None):
    """Writes these files, where None stands for an image, and returns the paths of the images that are read."""
    for path, content in files.items():
        put(f"data/{path}", content)
    chosen = selection.for_evaluation(DataFolder("data", Wanted()), split)
    assert chosen.classes.names == ["bolt"]
    np.testing.assert_allclose(chosen.coords, [CORNERS] * len(chosen))
    return [os.path.relpath(path, "data") for path in chosen.paths()]


@pytest.mark.parametrize(("shape", "keypoints"), [("[2, 2]", "0.9 0.9 0.1 0.1"), ("[1, 3]", "0.9 0.9 2")])
def test_a_pose_row_gives_the_box_before_its_keypoints(shape, keypoints):
    files = {"images/val/a.png": None, "labels/val/a.txt": f"{YOLO_ROW.strip()} {keypoints}"}
    assert read(files | {"data.yaml": YAML["data.yaml"] + f"kpt_shape: {shape}"}) == ["images/val/a.png"]


def test_pose_rows_without_their_shape_are_refused():
    with pytest.raises(ValueError, match=r"a\.txt, line 1.*kpt_shape"):
        read(YAML | {"images/val/a.png": None, "labels/val/a.txt": f"{YOLO_ROW.strip()} 0.9 0.9 2 0.1 0.1 2"})


@pytest.mark.parametrize(
    ("image", "others"),
    [
        ("images/a.png", {"labels/a.txt": YOLO_ROW, "classes.txt": "bolt\n", "notes.json": {"categories": []}}),
        ("a.png", {"a.txt": YOLO_ROW, "classes.txt": "\ufeffbolt\r\n"}),
        ("obj/a.png", {"obj/a.txt": YOLO_ROW, "obj.names": "bolt"}),
        (
            "obj_train_data/a.png",
            {
                "obj_train_data/a.txt": YOLO_ROW,
                "obj.names": "bolt\n",
                "obj.data": "classes = 1\ntrain = data/train.txt\nnames = data/obj.names\nbackup = backup/\n",
                "train.txt": "data/obj_train_data/a.png\n",
            },
        ),
    ],
    ids=["Label Studio", "labelImg", "darknet", "CVAT"],
)
def test_yolo_classes_come_from_a_file_of_names(image, others):
    assert read({image: None, **others}) == [image]


def test_repeated_rows_and_labels_without_an_image_are_dropped_and_counted(caplog):
    read(YAML | {"images/val/a.png": None, "labels/val/a.txt": YOLO_ROW * 3, "labels/val/gone.txt": YOLO_ROW})
    (summary,) = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "dropped 2 label rows that repeat another (a.txt)" in summary
    assert "dropped 1 label files that have no image (gone.txt)" in summary


@pytest.mark.parametrize(
    ("written", "images"),
    [
        ("a.png", ["images/default/a.png"]),
        ("C:\\Users\\me\\job\\a.png", ["images/a.png"]),
        ("/home/me/job/night/a.png", ["images/night/a.png", "images/day/a.png"]),
        ("project 7/images/a.png", ["images/a.png"]),
        ("A.PNG", ["images/a.png"]),
        ("a.png", ["images/default/a.png", "images/other/a.png"]),
    ],
)
def test_an_image_is_found_where_one_file_fits_best(written, images):
    assert read({"annotations/instances_default.json": coco_of([written])} | dict.fromkeys(images)) == images[:1]


def test_an_image_that_could_be_several_files_is_an_error_that_names_them():
    with pytest.raises(ValueError, match=r"could be any of .*day/a\.png, .*night/a\.png"):
        read({"result.json": coco_of(["/upload/a.png"]), "images/day/a.png": None, "images/night/a.png": None})


def test_a_namesake_does_not_stand_in_for_a_missing_image():
    files = dict.fromkeys(["images/train/1.png", "images/train/2.png", "images/val/1.png"])
    with pytest.raises(FileNotFoundError, match=r"2\.png .* is missing"):
        read(files | {"annotations/instances_val.json": coco_of(["1.png", "2.png"])})


def test_voc_takes_the_image_that_its_xml_names():
    files = dict.fromkeys(["JPEGImages/a.png", "JPEGImages/a.jpg", "JPEGImages/thumbs/a.jpg"])
    assert read(files | {"Annotations/a.xml": voc_of("a.jpg")}) == ["JPEGImages/a.jpg"]


def test_voc_subfolders_may_number_their_frames_alike():
    files = {f"JPEGImages/{camera}/1.png": None for camera in ("east", "west")}
    labels = {f"Annotations/{camera}/1.xml": voc_of("1.png") for camera in ("east", "west")}
    assert read(files | labels | {"ImageSets/Main/val.txt": "west/1\neast/1\n"}) == list(files)[::-1]
    split = DataFolder("data", Wanted()).read("val")
    assert split.record(0).id != split.record(1).id


def test_linked_folders_and_rare_suffixes_are_read_or_counted(caplog):
    put("store/b.png")
    put("data/images/val/a.jfif")
    Path("data/images/val/linked").symlink_to(Path("store").resolve())
    files = {"labels/val/a.txt": YOLO_ROW, "labels/val/linked/b.txt": YOLO_ROW, "images/val/c.HEIC": "?"}
    assert read(YAML | files) == ["images/val/a.jfif", "images/val/linked/b.png"]
    assert "left 1 images unread whose format is not supported (c.HEIC)" in caplog.text


def test_voc_suffixes_may_be_upper_case():
    assert read({"val/a.XML": voc_of("a.JPG"), "val/a.JPG": None}) == ["val/a.JPG"]


def test_a_fault_in_one_split_does_not_block_another(caplog):
    files = {
        "ImageSets/Main/val.txt": "# checked twice\na  # blurred\n",
        "ImageSets/Main/test.txt": "b\n",
        "Annotations/a.xml": voc_of("a.png"),
        "JPEGImages/a.png": None,
        "JPEGImages/b.png": None,
        "meta.json": {"images": 2},
    }
    assert read(files) == ["JPEGImages/a.png"]
    with pytest.raises(FileNotFoundError, match=r"test\.txt, line 1: b has no XML file"):
        read({}, split="test")


def test_a_stray_json_file_is_counted(caplog):
    put_coco("data", "val", ["a.png"])
    assert read({"annotations/val_stats.json": {"count": 1}}) == ["images/a.png"]
    assert "left 1 JSON files unread that hold no COCO annotations (val_stats.json)" in caplog.text


def test_coco_boxes_given_as_fractions_are_refused():
    put_coco("data", "val", 2, bbox=[0.125, 0.1, 0.5, 0.5])
    with pytest.raises(ValueError, match="seem to be fractions"):
        read({})


def test_an_exact_class_name_wins_over_one_in_another_case():
    config = ModelConfig(num_classes=3, class_names=["blue", "Blue", "Traffic_Light"])
    assert labels_of_classes(Classes([7, 8, 9], ["Blue", "blue", "traffic light"]), config) == [1, 0, 2]
    assert labels_of_classes(Classes([7, 8], ["blue", "Blue"]), config.changed(class_names=["Blue"])) == [-1, 0]


def test_a_class_name_matches_however_its_accents_are_encoded():
    config = ModelConfig(num_classes=2, class_names=["cafe", "caf\u00e9"])
    assert labels_of_classes(Classes([0], ["cafe\u0301"]), config) == [1]


def test_an_empty_list_is_a_split_with_no_images():
    with pytest.raises(ValueError, match="the val split of data has no images"):
        read({"ImageSets/Main/val.txt": "", "Annotations/a.xml": voc_of("a.png"), "JPEGImages/a.png": None})


def test_an_images_size_tells_namesakes_apart():
    files = {"small/a.png": Image.new("L", (8, 6)), "full/a.png": None}
    assert read(files | {"result.json": coco_of(["/upload/a.png"])}) == ["full/a.png"]


@pytest.mark.parametrize(
    "places",
    [
        "path: /content/drive/caf\u00e9\nval: images/val",
        "path: C:\\Users\\me\\caf\u00e9\nval: images\\val",
        "val: Cafe\u0301/Images/Val",
    ],
)
def test_a_yaml_from_another_machine_finds_its_folders(places):
    files = {"caf\u00e9/images/val/a.png": None, "caf\u00e9/labels/val/a.txt": YOLO_ROW}
    assert read(files | {"data.yaml": f"{places}\nnames: [bolt]"}) == ["caf\u00e9/images/val/a.png"]


def test_a_label_file_in_another_case_is_taken_unless_it_has_its_own_image():
    read(YAML | {"images/val/a.png": None, "images/val/B.png": None} | {f"labels/val/{n}.txt": YOLO_ROW for n in "ab"})
    put("data/images/val/A.png")
    split = DataFolder("data", Wanted()).read("val")
    assert dict(zip(map(os.path.basename, split.paths()), split.object_counts(), strict=True)) == {
        "A.png": 0,
        "B.png": 1,
        "a.png": 1,
    }


@pytest.mark.parametrize(("degrees", "expected"), [(0.0, CORNERS), (90.0, [15, 1, 45, 41]), (180.0, CORNERS)])
def test_a_box_rotated_in_cvat_becomes_the_upright_box_around_it(degrees, expected):
    put_coco("coco", "default", 1, segmentation=[], attributes={"occluded": False, "rotation": degrees})
    attributes = f"<attributes><attribute><name>rotation</name><value>{degrees}</value></attribute></attributes>"
    put("voc/a.xml", voc_of("a.png").replace("</object>", f"{attributes}</object>"))
    put("voc/a.png")
    for folder in ("coco", "voc"):
        np.testing.assert_allclose(DataFolder(folder, Wanted()).read(None).coords, [expected])


def test_voc_lists_outside_image_sets_are_counted(caplog):
    read({"Annotations/a.xml": voc_of("a.png"), "JPEGImages/a.png": None, "val.txt": "a"})
    assert "left 1 lists of splits unread that are not in ImageSets/Main (val.txt)" in caplog.text
