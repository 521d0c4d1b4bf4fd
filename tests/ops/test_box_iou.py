import pytest
import torch
from helpers import DEVICE, assert_all_close, random_boxes, with_gradients
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_convert, box_iou, generalized_box_iou

from fastdetr import ops


@given(st.integers(0, 9), st.integers(0, 9), st.sampled_from(["cxcywh", "xyxy"]), st.booleans())
def test_pairwise_is_torchvisions(rows, columns, box_format, generalized):
    boxes = [box_convert(random_boxes(2, count), "cxcywh", box_format) for count in (rows, columns)]

    def expected(*pair):
        first, second = (box_convert(side, box_format, "xyxy") for side in pair)
        function = generalized_box_iou if generalized else box_iou
        return torch.stack([function(a, b) for a, b in zip(first, second, strict=True)])

    actual = with_gradients(lambda *pair: ops.box_iou(*pair, box_format=box_format, generalized=generalized), boxes)
    assert_all_close(actual, with_gradients(expected, boxes), atol=1e-4, rtol=1e-4)


def test_paired_is_the_diagonal_in_fp32_and_broadcasts():
    first, second = random_boxes(3, 2, 5).bfloat16(), random_boxes(2, 5)
    paired = ops.box_iou(first, second, box_format="cxcywh", paired=True)
    torch.testing.assert_close(paired, ops.box_iou(first.float(), second, box_format="cxcywh").diagonal(0, 2, 3))


def test_empty_boxes_give_finite_values_and_gradients():
    empty = torch.tensor([[0.5, 0.5, 0, 0]], device=DEVICE)
    results = with_gradients(lambda *pair: ops.box_iou(*pair, box_format="cxcywh", generalized=True), [empty, empty])
    assert all(result.isfinite().all() for result in results)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="cxcywh, xyxy"):
        ops.box_iou(torch.rand(2, 4), torch.rand(2, 4), box_format="xywh")
    with pytest.raises(ValueError, match=r"\[..., N, 4\]"):
        ops.box_iou(torch.rand(2, 5), torch.rand(2, 4), box_format="xyxy")


@given(st.lists(st.integers(0, 9), min_size=1, max_size=3), st.integers(1, 7))
def test_index_pairs_are_scipys(counts, queries):
    cost = torch.rand(len(counts), queries, 9, device=DEVICE)
    pairs = ops.index_pairs(ops.linear_assignment(cost, torch.tensor(counts)), cost, counts)
    for own, matrix, count in zip(pairs, cost.cpu(), counts, strict=True):
        assert [side.tolist() for side in own] == [side.tolist() for side in linear_sum_assignment(matrix[:, :count])]


def test_a_failed_problem_is_paired_with_the_query_that_spoilt_it():
    cost = torch.rand(1, 9, 3, device=DEVICE)
    cost[0, 8] = torch.nan
    ((queries, targets),) = ops.index_pairs(ops.linear_assignment(cost), cost, [3])
    assert cost[0, queries, targets].sum().isnan() and sorted(targets.tolist()) == [0, 1, 2]
