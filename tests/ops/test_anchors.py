import pytest
import torch
from helpers import DEVICE, KERNEL_DTYPES, assert_all_close, with_gradients
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou, sigmoid_focal_loss

import fastdetr
from fastdetr import Targets, ops

pytestmark = [
    pytest.mark.usefixtures("unwritten_is_nan"),
    pytest.mark.sanitize,
    pytest.mark.parametrize("backend", ["fused", "reference", "auto"]),
]


def grid_boxes(count, scale):
    """On a coarse grid, so that ties and exact thresholds are common."""
    corner = torch.randint(6, (count, 2))
    return (torch.cat([corner, corner + torch.randint(1, 5, (count, 2))], 1) * scale).to(DEVICE)


@settings(max_examples=15)
@given(
    st.integers(1, 1200),
    st.lists(st.integers(0, 9), min_size=1, max_size=3),
    st.booleans(),
    st.sampled_from([1.0, 13.37]),
)
def test_match_anchors_is_torchvisions_matcher(backend, count, counts, low_quality, scale):
    anchors = grid_boxes(count, scale)
    targets = [
        {"boxes": grid_boxes(n, scale), "labels": torch.zeros(n, dtype=torch.long, device=DEVICE)} for n in counts
    ]
    with fastdetr.backend(backend):
        matches = ops.match_anchors(anchors, Targets.from_list(targets), 0.4, 0.5, low_quality=low_quality)
    for own, target in zip(matches, targets, strict=True):
        expected = (
            Matcher(0.5, 0.4, low_quality)(box_iou(target["boxes"], anchors).cpu()).tolist()
            if len(target["boxes"])
            else [-1] * count
        )
        assert own.tolist() == expected


@pytest.mark.parametrize("dtype", KERNEL_DTYPES)
@pytest.mark.parametrize("shape", [(2, 50, 91), (1, 1), (2, 0, 3), (1, 2, 1500, 3)])
def test_focal_loss_is_torchvisions(backend, shape, dtype):
    logits, labels = (4 * torch.randn(shape)).to(DEVICE, dtype), torch.randint(-2, shape[-1], shape[:-1], device=DEVICE)
    one_hot = (labels[..., None] == torch.arange(shape[-1], device=DEVICE)).float()
    expected = with_gradients(
        lambda x: (sigmoid_focal_loss(x.float(), one_hot, 0.3, 1.5) * (labels != -2)[..., None]).sum((-2, -1)), [logits]
    )
    with fastdetr.backend(backend):
        actual = with_gradients(lambda x: ops.focal_loss(x, labels, alpha=0.3, gamma=1.5), [logits])
    assert_all_close(actual, expected, **({} if dtype == torch.float32 else {"atol": 1e-2, "rtol": 2e-2}))
