import json

import numpy as np
import pytest
import torch

from fastdetr.data.folder import DataFolder
from fastdetr.data.layout import Wanted
from fastdetr.data.masks import encode_masks
from fastdetr.data.split import Classes, ImageRecord, Objects, Split
from fastdetr.evaluation.coco import NAMES
from fastdetr.evaluation.report import Found, score


def one_image(size, classes, rows, key="boxes"):
    objects = Objects()
    for label, coords, *shape in rows:
        objects.add(0, label, coords, shape=shape[0] if shape else None)
    return Split("test", classes, [ImageRecord("image", 1, size)], objects, key)


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_average_precision_is_pycocotools(test_data, kind):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    folder = test_data / "data/cocoapi_eval"
    results = json.loads((folder / f"instances_val2014_fake{kind}100_results.json").read_text())
    split = DataFolder(folder / "instances_val2014_100.json", Wanted(masks=True)).read(None)
    found = []
    for index in range(len(split)):
        own = [result for result in results if result["image_id"] == split.record(index).id]
        boxes = np.reshape([result.get("bbox", [0, 0, 1, 1]) for result in own], (-1, 4))
        classes = np.array([split.classes.ids.index(result["category_id"]) for result in own], int)
        masks = [result["segmentation"] for result in own] if kind == "segm" else None
        found.append(
            Found(
                np.array([result["score"] for result in own]),
                classes,
                np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]),
                masks,
            )
        )
    truth = COCO(folder / "instances_val2014_100.json")
    theirs = COCOeval(truth, truth.loadRes(results), kind)
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    metrics = score(split, found).metrics
    assert [metrics["mask_" * (kind == "segm") + name] for name in NAMES] == pytest.approx(theirs.stats, abs=2e-4)


def test_the_detection_limit_follows_a_crowded_image():
    boxes = np.array([[10 * n, 0, 10 * n + 8, 8] for n in range(150)], float)
    split = one_image((10, 1500), Classes(["x"], ["dot"]), [(0, box) for box in boxes])
    report = score(split, [Found(np.linspace(1, 0.5, 150), np.zeros(150, int), boxes)], queries=200)
    assert report.metrics["AP"] == pytest.approx(1) and report.metrics["max_detections"] == 200
    assert (report.metrics["AR100"], report.metrics["AR200"]) == pytest.approx((100 / 150, 1))
    assert "up to 200 detections" in report.summary()
    assert list(report.results())[1] == {
        "image_id": 1,
        "category_id": "x",
        "bbox": [10, 0, 8, 8],
        "score": pytest.approx(0.9966, abs=1e-4),
    }


def test_panoptic_quality_of_a_worked_case():
    def columns(*ranges):
        return encode_masks(
            torch.stack([(torch.arange(30) >= a) & (torch.arange(30) < b) for a, b in ranges])[:, None].expand(
                -1, 10, -1
            )
        )

    labels, truth, box = [0, 0, 1], columns((0, 10), (10, 20), (20, 30)), [0, 0, 10, 10]
    split = one_image(
        (10, 30),
        Classes([1, 2], ["thing", "stuff"], [1]),
        [(label, box, shape) for label, shape in zip(labels, truth, strict=True)],
    )

    def metrics(masks):
        return score(split, [Found(np.ones(3), np.array(labels), np.array([box] * 3), masks)], panoptic=True).metrics

    assert metrics(truth)["PQ"] == pytest.approx(1)
    # One thing at IoU 0.8, one at 0.4 that is both missed and false, and the stuff at 0.9.
    worked = metrics(columns((0, 8), (10, 14), (21, 30)))
    assert [worked[name] for name in ("PQ", "PQ_things", "PQ_stuff")] == pytest.approx([0.65, 0.4, 0.9])


def test_structural_ap_of_a_worked_case():
    truth = np.array([[0, 0, 100, 0], [0, 200, 100, 200]], float)
    split = one_image((256, 256), Classes([0], ["line"]), [(0, line) for line in truth], "lines")

    def metrics(lines):
        return score(
            split, [Found(np.linspace(1, 0.5, len(lines)), np.zeros(len(lines), int), np.array(lines, float))]
        ).metrics

    assert set(metrics(truth).values()) == {1}
    # The first reversed, the first again, and the second at a squared distance of 9 on the grid.
    worked = metrics([[100, 0, 0, 0], [0, 0, 100, 0], [0, 206, 100, 200]])
    assert [worked[name] for name in ("sAP5", "sAP10", "sF5", "sF10")] == pytest.approx([0.5, 0.5 + 1 / 3, 2 / 3, 0.8])
