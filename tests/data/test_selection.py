"""Which images are trained on, and which are scored."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image
from toy_data import YOLO_ROW, coco_of, put, put_coco, voc_of

from fastdetr.data import selection
from fastdetr.data.folder import DataFolder, Dataset
from fastdetr.data.layout import Wanted
from fastdetr.data.own_dataset import OwnDataset

pytestmark = pytest.mark.usefixtures("in_empty_folder")
PHOTOS = [f"{number}.png" for number in range(30)]


def choose(root="data", seed=0, **options):
    return selection.for_training(DataFolder(root, Wanted()), seed=seed, **options)


def names(split):
    return {Path(path).name for path in split.paths()}


def test_the_hold_out_follows_from_names_and_the_seed_and_not_from_order():
    put_coco("data", "train", PHOTOS)
    put_coco("shuffled", "train", PHOTOS[::-1])
    chosen = choose()
    assert len(chosen.val) == 3 and names(chosen.train) == set(PHOTOS) - names(chosen.val)
    assert names(choose("shuffled").val) == names(chosen.val) != names(choose(seed=1).val)


def test_a_split_path_that_does_not_exist_is_named():
    put("data/data.yaml", "train: images/train\nval: ../valid/images\nnames: [bolt]\n")
    put("data/images/train/a.png")
    put("data/labels/train/a.txt", YOLO_ROW)
    with pytest.raises(FileNotFoundError, match=r"names \.\./valid/images, which does not exist"):
        choose()


def test_validation_and_test_images_are_left_out_of_trainval(caplog):
    for name in "abcde":
        put(f"data/JPEGImages/{name}.png")
        put(f"data/Annotations/{name}.xml", voc_of(f"{name}.png"))
    for split, listed in {"trainval": "abcde", "val": "ab", "test": "c"}.items():
        put(f"data/ImageSets/Main/{split}.txt", "\n".join(listed))
    chosen = choose()
    assert (names(chosen.train), names(chosen.val)) == ({"d.png", "e.png"}, {"a.png", "b.png"})
    assert "left 2 trainval images out of training that are also in val (a.png, b.png)" in caplog.text


def test_a_copy_in_the_validation_folder_is_not_trained_on():
    for split, files in {"train": ["a.png", "b.png", "c.png"], "val": ["a.png", "b.png"]}.items():
        put(f"data/{split}/_annotations.coco.json", coco_of(files))
        for name in files:
            put(f"data/{split}/{name}")
    shutil.copy("data/train/a.png", "data/val/a.png")  # the two b.png only share their name
    assert names(choose().train) == {"b.png", "c.png"}


def test_a_link_to_a_training_image_is_that_image():
    put_coco("data", "train", ["a.png", "b.png"])
    put("data/annotations/instances_val.json", coco_of(["link.png"]))
    Path("data/images/link.png").symlink_to("a.png")
    assert names(choose().train) == {"b.png"}


def test_training_images_do_not_stand_in_for_a_validation_folder_that_is_gone():
    put("data/annotations/instances_val.json", coco_of(["1.png"], bbox=[1, 2, 30, 40]))
    put("data/annotations/instances_train.json", coco_of(["1.png", "2.png"]))
    put("data/train/1.png")
    put("data/train/2.png")
    with pytest.raises(FileNotFoundError, match="val image of that name seems to be missing"):
        choose()


def test_a_validation_split_that_is_the_training_split_gives_way_to_a_hold_out():
    put("data/data.yaml", "train: images\nval: images\nnames: [bolt]\n")
    for name in PHOTOS[:10]:
        put(f"data/images/{name}")
        put(f"data/labels/{name[:-4]}.txt", YOLO_ROW)
    chosen = choose()
    assert (len(chosen.train), len(chosen.val)) == (9, 1) and not names(chosen.train) & names(chosen.val)


@pytest.mark.parametrize("seed", range(3))
def test_roboflows_copies_of_a_photo_stay_together(seed):
    put_coco("data", "train", [f"{photo}_jpg.rf.{copy}f3a{photo}.jpg" for photo in range(10) for copy in range(3)])
    chosen = choose(seed=seed)
    train, val = ({name.partition(".rf.")[0] for name in names(split)} for split in (chosen.train, chosen.val))
    assert (len(train), len(val)) == (9, 1)


def test_roboflows_copies_of_a_validation_photo_are_not_trained_on(caplog):
    put_coco("data", "train", ["a_jpg.rf.1f.jpg", "a_jpg.rf.2e.jpg", "b_jpg.rf.3d.jpg"])
    put_coco("data", "valid", ["a_jpg.rf.4c.jpg"])
    assert names(choose().train) == {"b_jpg.rf.3d.jpg"}
    assert "left 2 train images out of training that are Roboflow's copies of photos in valid" in caplog.text


def test_the_default_subset_trains_and_the_unused_test_file_is_named(caplog):
    put_coco("data", "default", 10)
    put_coco("data", "Test", 3)
    chosen = choose()
    assert names(chosen.train) | names(chosen.val) == {f"default{number}.png" for number in range(10)}
    assert "the Test split is not used (data/annotations/instances_Test.json)" in caplog.text


def test_resuming_keeps_each_image_on_its_side_after_more_are_added_or_all_are_moved():
    put_coco("data", "train", PHOTOS)
    first = choose()
    put_coco("data", "train", [f"new{number}.png" for number in range(30)] + PHOTOS)
    second = choose(seed=5, resumed=first.record)
    assert names(second.val) == names(first.val) and len(second.train) == 57
    Path("data").rename("moved")
    Path("moved/images").rename("moved/train")
    assert names(choose("moved", resumed=second.record).val) == names(first.val)


def test_a_hold_out_that_is_gone_is_refused():
    put_coco("data", "train", PHOTOS)
    first = choose()
    put_coco("data", "train", sorted(names(first.train)))
    with pytest.raises(ValueError, match="hold-out cannot be followed"):
        choose(resumed=first.record)


def test_a_run_from_another_runs_weights_does_not_validate_on_what_those_learnt():
    put_coco("data", "train", PHOTOS)
    first = choose()
    assert names(choose(seed=1, inherited=first.record).val) == names(first.val)


def test_a_new_validation_split_is_scored_without_what_was_trained_on():
    put_coco("data", "train", PHOTOS)
    first = choose()
    put_coco("data", "val", [min(names(first.train)), "fresh.png"])
    assert names(selection.for_evaluation(DataFolder("data", Wanted()), "val", first.record)) == {"fresh.png"}


def test_training_on_crowds_alone_is_refused():
    put_coco("data", "train", 4, iscrowd=1)
    with pytest.raises(ValueError, match="are marked as crowds"):
        choose()


def test_a_python_datasets_hold_out_is_followed_even_if_its_images_are_alike():
    dataset = Dataset()
    dataset.add(OwnDataset([(Image.new("L", (9, 9)), {"labels": [0], "boxes": [[1, 1, 5, 5]]})] * 4, "train", "boxes"))
    first = selection.for_training(dataset, seed=0)
    assert (len(first.train), len(first.val)) == (3, 1)
    assert selection.for_training(dataset, seed=1, resumed=first.record).val.paths() == first.val.paths()


def test_a_python_datasets_empty_and_inverted_boxes_are_not_trained_on():
    target = {"labels": [0, 1, 2], "boxes": [[5, 5, 5, 9], [1, 2, 8, 9], [9, 9, 2, 2]], "masks": torch.ones(3, 10, 10)}
    split = OwnDataset([(Image.new("RGB", (10, 10)), target)], "train", "boxes")
    _, kept = split.sample(0, masks=True)
    assert (kept["labels"].tolist(), kept["boxes"].tolist(), len(kept["masks"])) == ([1], [[1, 2, 8, 9]], 1)
    assert "dropped 2 empty boxes" in split.remarks[0]


def test_an_exact_copy_under_another_name_is_not_trained_on():
    put_coco("data", "train", ["a.png", "b.png", "c.png"])
    put_coco("data", "val", ["x.png"])
    shutil.copy("data/images/a.png", "data/images/x.png")
    assert names(choose().train) == {"b.png", "c.png"}


def test_uncompressed_pictures_that_differ_only_at_their_edge_are_two_images():
    files = {"train": ["a.bmp", "b.bmp"], "val": ["x.bmp"]}
    for split, own in files.items():
        put(f"data/{split}/_annotations.coco.json", coco_of(own))
        for name in own:
            picture = Image.new("RGBA", (80, 60))
            picture.putpixel((0, 0), (1 if name == "b.bmp" else 2, 0, 0, 0))
            put(f"data/{split}/{name}", picture)
    assert names(choose().train) == {"b.bmp"}


def test_a_placeholder_picture_does_not_make_all_its_files_one_image():
    put_coco("data", "train", 5)
    put_coco("data", "val", 2)
    for path in Path("data/images").iterdir():
        put(path, Image.new("L", (80, 60)))
    chosen = choose()
    assert (len(chosen.train), chosen.val.name) == (5, "val")


def put_photos_twice():
    put_coco("data", "train", PHOTOS + [f"copy of {name}" for name in PHOTOS])
    for name in PHOTOS:
        shutil.copy(f"data/images/{name}", f"data/images/copy of {name}")


def test_exact_copies_stay_on_one_side_of_the_hold_out():
    put_photos_twice()
    chosen = choose()
    train, val = ({name.removeprefix("copy of ") for name in names(split)} for split in (chosen.train, chosen.val))
    assert (len(train), len(val)) == (27, 3)


def test_images_that_have_copies_are_recognised_in_a_renamed_folder():
    put_photos_twice()
    first = choose()
    Path("data/images").rename("data/train")
    assert names(selection.for_evaluation(DataFolder("data", Wanted()), record=first.record)) == names(first.val)


def test_roboflows_copies_stay_together_across_folders_and_exports():
    forms = ["a/{}_jpg.rf.1f.jpg", "b/{}_jpg.rf.2e_jpg.rf.3d.jpg", "a/{}_jpg.rf.4c (1).jpg"]
    put_coco("data", "train", [form.format(photo) for photo in range(10) for form in forms])
    held = [name.partition(".rf.")[0] for name in names(choose().val)]
    assert held == held[:1] * 3


def test_other_data_is_scored_whole_though_it_has_a_held_out_image():
    put_coco("data", "train", PHOTOS)
    first = choose()
    put_coco("other", "train", ["held.png", "trained.png", "new.png"])
    shutil.copy(first.val.paths()[0], "other/images/held.png")
    shutil.copy(first.train.paths()[0], "other/images/trained.png")
    scored = selection.for_evaluation(DataFolder("other", Wanted()), record=first.record)
    assert names(scored) == {"held.png", "new.png"}


def test_scoring_namesakes_of_training_images_is_said(caplog):
    put_coco("data", "train", PHOTOS)
    put_coco("resaved", "train", PHOTOS)
    selection.for_evaluation(DataFolder("resaved", Wanted()), record=choose().record)
    assert "scoring 27 images that have the paths of training images" in caplog.text


def test_the_hold_out_keeps_its_size_if_the_starting_weights_saw_every_image(caplog):
    put_coco("data", "train", PHOTOS)
    put_coco("data", "test", 2)
    assert len(choose(inherited=choose(val_split="test").record).val) == 3
    assert "the starting weights were trained on them" in caplog.text


def test_a_resumed_run_may_be_asked_to_validate_on_its_training_split():
    put_coco("data", "train", 3)
    put_coco("data", "val", 2)
    assert len(choose(val_split="train", resumed=choose().record).val) == 3


def test_a_class_folder_called_test_something_stays_in_its_split():
    for stem in ("train/test tubes/a", "train/flasks/b", "val/test tubes/c"):
        put(f"data/{stem}.png")
        put(f"data/{stem}.xml", voc_of(f"{stem[-1]}.png"))
    chosen = choose()
    assert (names(chosen.train), names(chosen.val)) == ({"a.png", "b.png"}, {"c.png"})


def test_a_coco_file_for_scoring_does_not_hide_the_yolo_training_split():
    put("data/data.yaml", "train: images/train\nval: images/val\nnames: [bolt]\n")
    for stem in ("train/a", "val/b", "val/c"):
        put(f"data/images/{stem}.png")
        put(f"data/labels/{stem}.txt", YOLO_ROW)
    put("data/annotations/instances_val.json", coco_of(["b.png", "c.png"]))
    assert names(choose().train) == {"a.png"}


def test_what_the_starting_weights_learnt_is_not_scored_in_a_new_validation_split():
    put_coco("data", "train", PHOTOS)
    first = choose()
    put_coco("data", "val", [min(names(first.train)), "fresh.png"])
    second = choose(inherited=first.record)
    scored = selection.for_evaluation(DataFolder("data", Wanted()), record=second.record)
    assert names(second.val) == names(choose(resumed=second.record).val) == names(scored) == {"fresh.png"}
