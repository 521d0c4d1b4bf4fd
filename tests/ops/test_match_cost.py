import pytest
import torch
from helpers import DEVICE, KERNEL_DTYPES, random_boxes, random_targets
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import box_convert, generalized_box_iou

import fastdetr
from fastdetr import Targets, ops

pytestmark = [
    pytest.mark.usefixtures("unwritten_is_nan"),
    pytest.mark.parametrize("backend", ["fused", "reference", "auto"]),
]


def oracle(logits, boxes, target, class_cost, cost_giou):
    """One layer and image, in fp64 on torchvision's geometry."""
    logits, boxes, truth = logits.double(), boxes.double(), target["boxes"].double()
    if class_cost == "softmax":
        by_class = -logits.softmax(-1)
    else:
        p = logits.sigmoid()
        by_class = 0.25 * (1 - p) ** 2 * -(p + 1e-8).log() - 0.75 * p**2 * -(1 - p + 1e-8).log()
    giou = generalized_box_iou(box_convert(boxes, "cxcywh", "xyxy"), box_convert(truth, "cxcywh", "xyxy"))
    return 2 * by_class[:, target["labels"]] + 5 * torch.cdist(boxes, truth, p=1) - cost_giou * giou


@pytest.mark.sanitize
@settings(max_examples=12)
@given(
    counts=st.lists(st.integers(0, 40), min_size=1, max_size=3),
    queries=st.integers(1, 70),
    classes=st.integers(2, 95),
    class_cost=st.sampled_from(["softmax", "focal"]),
    cost_giou=st.sampled_from([2, 0]),
    dtype=st.sampled_from(KERNEL_DTYPES),
)
def test_matches_the_formula(backend, counts, queries, classes, class_cost, cost_giou, dtype):
    logits = (4 * torch.randn(len(counts), 2, queries, classes)).to(DEVICE, dtype).transpose(0, 1)
    boxes, dicts = random_boxes(2, len(counts), queries).to(dtype), random_targets(counts, classes - 1)
    targets = Targets.from_list(dicts, capacity=max(counts) + 19)
    targets.coords[targets.padding()], targets.labels[targets.padding()] = torch.nan, -7
    with fastdetr.backend(backend):
        cost = ops.match_cost(logits, boxes, targets, class_cost=class_cost, cost_class=2, cost_giou=cost_giou)
    assert cost.dtype == torch.float32 and cost.mT.is_contiguous()
    for layer in range(2):
        for image, count in enumerate(counts):
            expected = oracle(logits[layer, image], boxes[layer, image], dicts[image], class_cost, cost_giou)
            torch.testing.assert_close(cost[layer, image, :, :count], expected.float(), atol=2e-5, rtol=1e-5)
            assert not cost[layer, image, :, count:].any()


def test_half_precision_logits_still_rank_the_queries(backend):
    logits, boxes = torch.tensor([[[9.0], [-3.0]]], device=DEVICE).half(), random_boxes(1, 1).expand(1, 2, 4).half()
    with fastdetr.backend(backend), torch.autocast(DEVICE.type, torch.float16):
        cost = ops.match_cost(logits, boxes, Targets.from_list(random_targets([1], 1)), class_cost="focal")
        assert cost.isfinite().all() and ops.linear_assignment(cost).query_of_target.item() == 0


@pytest.mark.parametrize("counts", [[], [0, 0]])
def test_nothing_to_match(backend, counts):
    targets = Targets.from_list(random_targets(counts, 3)).to(DEVICE)
    with fastdetr.backend(backend):
        cost = ops.match_cost(torch.zeros(len(counts), 5, 4, device=DEVICE), random_boxes(len(counts), 5), targets)
    assert cost.shape == (len(counts), 5, 0)


def test_bad_shapes_are_named(backend):
    targets = Targets.from_list(random_targets([1], 3))
    logits, boxes = torch.zeros(2, 5, 4, device=DEVICE), random_boxes(2, 5)
    with fastdetr.backend(backend):
        with pytest.raises(ValueError, match="2 images have predictions but 1 have targets"):
            ops.match_cost(logits, boxes, targets)
        with pytest.raises(ValueError, match=r"\[..., B, Q, 4\]"):
            ops.match_cost(logits, boxes[:, 1:], targets)
        with pytest.raises(TypeError, match=r"Targets\.from_list"):
            ops.match_cost(logits, boxes, random_targets([1, 1], 3))
