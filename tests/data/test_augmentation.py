import pickle
import random
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.ops import box_convert, masks_to_boxes
from toy_data import write_coco

from fastdetr import ModelConfig
from fastdetr.data.augmentation import Augmentation, Plan, apply_to_boxes, apply_to_lines, apply_to_pixels
from fastdetr.data.batching import bucket_grid
from fastdetr.data.folder import DataFolder
from fastdetr.data.layout import Wanted
from fastdetr.data.loader import Samples, load
from fastdetr.data.sizing import resized
from fastdetr.runtime.graphs import MOST_GRAPHS

FULL = Augmentation.named("full", ModelConfig())


@pytest.mark.parametrize(
    ("size", "expected"),
    [((480, 640), (800, 1066)), ((640, 427), (1199, 800)), ((300, 640), (625, 1333)), ((333, 1000), (444, 1333))],
)
def test_evaluation_sizes(size, expected):
    assert resized(size, 800, 1333) == expected


def test_the_resize_is_pillows():
    pixels = torch.randint(256, (48, 64, 3), dtype=torch.uint8)
    for size in [(80, 106), (20, 26)]:
        expected = Image.fromarray(pixels.numpy()).resize(size[::-1], Image.Resampling.BILINEAR)
        actual = apply_to_pixels(pixels.permute(2, 0, 1), Plan(0, 0, (48, 64), size))
        np.testing.assert_allclose(actual.permute(1, 2, 0).int(), np.asarray(expected), atol=1)


@given(st.integers(0, 10**6))
def test_boxes_and_masks_stay_on_their_object(seed):
    mask, box = torch.zeros(1, 120, 160, dtype=torch.bool), torch.tensor([[30.0, 20, 110, 90]])
    mask[0, 20:90, 30:110] = True
    plan = Augmentation(ModelConfig(image_size=200, max_size=400), (1, 1.2), True, 0.3, 0.3).plan(
        (120, 160), random.Random(seed)
    )
    moved = box_convert(apply_to_boxes(box, plan)[0], "cxcywh", "xyxy") * torch.tensor(plan.size[::-1]).repeat(2)
    for painted in (apply_to_pixels(mask, plan), apply_to_pixels(255 * mask.byte().expand(3, -1, -1), plan)[:1] > 127):
        torch.testing.assert_close(masks_to_boxes(painted) + torch.tensor([0, 0, 1, 1]), moved, atol=1, rtol=0)


def test_lines_are_clipped_and_keep_their_left_end_first():
    lines = torch.tensor([[0.0, 0, 100, 100], [40, 90, 40, 30], [0, 5, 100, 5], [0, 30, 25, 0]])
    clipped, kept = apply_to_lines(lines, Plan(20, 20, (40, 40), (40, 40), mirror=True))
    assert kept.tolist() == [True, True, False, False]
    torch.testing.assert_close(clipped, torch.tensor([[0, 1, 1, 0], [0.5, 0.25, 0.5, 1]]))


def test_sizes_and_views_are_distributed_as_the_originals_steps_give_them():
    def step_by_step(rng, size=(427, 640)):
        share = 1
        if rng.random() < 0.5:
            between = resized(size, rng.choice([400, 500, 600]))
            size = [rng.randint(384, min(side, 600)) for side in between]
            share = size[0] * size[1] / between[0] / between[1]
        return *resized(size, rng.choice(range(480, 801, 32)), 1333), share

    plans = [FULL.plan((427, 640), random.Random(seed)) for seed in range(3000)]
    ours = np.array([(*plan.size, plan.crop[0] * plan.crop[1] / 427 / 640) for plan in plans])
    theirs = np.array([step_by_step(random.Random(-seed - 10**4)) for seed in range(3000)])
    assert ks_2samp(ours, theirs).pvalue.min() > 0.01 and np.mean([plan.mirror for plan in plans]) == pytest.approx(
        0.5, abs=0.03
    )


def test_batches_of_16_are_mostly_real_pixels_on_cocos_sizes(test_data):
    split = DataFolder(test_data / "data/coco_val5k_boxes", Wanted()).read("val")
    samples, grid = Samples(split, torch.arange(80), FULL), bucket_grid(800)
    steps = samples.steps(0, 16, grid)
    sizes = np.array([[samples.plan(0, index, split.size(index)).size for index in step] for step in steps])
    buckets = -(-sizes.max(1) // grid) * grid
    assert len({index for step in steps for index in step}) == 4992
    assert sizes.prod(2).sum() / (16 * buckets.prod(1).sum()) >= 0.85
    assert len(np.unique(buckets, axis=0)) <= MOST_GRAPHS


def test_workers_give_the_same_batches_and_pass_errors_on_plainly(tmp_path):
    split = DataFolder(write_coco(tmp_path), Wanted()).read("train")
    samples = Samples(split, torch.arange(3), Augmentation.named("full", ModelConfig().changed(image_size=64)))
    steps = samples.steps(1, 2, 32)
    torch.testing.assert_close(
        *([batch.tensors() for batch in load(samples, 1, steps, workers, False)] for workers in (0, 1))
    )
    (tmp_path / "train2017/0_03.png").write_bytes(b"no image")
    with pytest.raises(ValueError, match=r"^image \S+0_03\.png cannot be read"):
        list(load(samples, 1, steps, 1, False))


def test_a_split_holds_no_python_object_per_image(tmp_path):
    """Reference counts would copy such objects into every worker over an epoch."""
    blocks = []
    for count in (2, 100):
        stored = pickle.dumps(
            DataFolder(write_coco(tmp_path / str(count), train=count, val=0), Wanted(masks=True)).read("train")
        )
        before = sys.getallocatedblocks()
        split = pickle.loads(stored)
        blocks.append(sys.getallocatedblocks() - before)
        del split
    assert blocks[1] < blocks[0] + 50
