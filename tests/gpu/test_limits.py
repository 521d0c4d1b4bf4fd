"""Inputs that would make a kernel read the wrong memory, or fail to launch."""

import pytest
import torch
from helpers import assert_all_close, random_boxes, random_targets, with_gradients

import fastdetr
from fastdetr import Targets, ops

pytestmark = pytest.mark.gpu
MORE_THAN_A_GRIDS_SECOND_SIDE = 65_536


def calls():
    """By op: its tensor arguments on the host, and its other ones."""
    rows, heads = torch.randn(2, 8), torch.randn(1, 1, 4, 16)
    targets = Targets.from_list(random_targets([2], 3, "cpu"))
    predictions = {"logits": torch.randn(1, 5, 4), "coords": random_boxes(1, 5, device="cpu"), "targets": targets}
    masks = {name: torch.zeros(1, 4, dtype=torch.bool) for name in ("key_padding_mask", "query_padding_mask")}
    pairs = {"query_of_target": torch.tensor([[[0, 1]]]), "status": torch.zeros(1, 1, dtype=torch.int32)}
    return {
        "add_layer_norm": ({"branch": rows, "residual": rows, "weight": rows[0], "bias": rows[1]}, {}),
        "attention": ({"q": heads, "k": heads, "v": heads, "attn_mask": torch.eye(4).bool(), **masks}, {}),
        "bias_relu": ({"values": rows, "bias": rows[0], "residual": rows, "kept_rows": rows[:, 0] > 0}, {}),
        "focal_loss": ({"logits": rows, "labels": torch.tensor([0, 1])}, {}),
        "match_anchors": ({"anchors": predictions["coords"][0], "targets": targets}, {"low": 0.4, "high": 0.5}),
        "match_cost": (predictions, {}),
        "set_loss": ({**predictions, **pairs, "class_weight": torch.ones(4), "num_boxes": torch.tensor(2.0)}, {}),
    }


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
@pytest.mark.parametrize("name", calls())
def test_an_argument_on_another_device_is_refused_or_gives_the_right_value(name, other, request):
    if other != "cpu":
        request.getfixturevalue("second_gpu")
    tensors, settings = calls()[name]
    expected = getattr(ops, name)(**tensors, **settings)
    for stray in tensors:
        placed = {key: value.to(other if key == stray else "cuda:0") for key, value in tensors.items()}
        try:
            result = getattr(ops, name)(**placed, **settings)
        except ValueError as error:
            assert other in str(error) and "cuda:0" in str(error), stray
        else:
            parts = [vars(each) if name == "set_loss" else each for each in (result, expected)]
            torch.testing.assert_close(*parts, check_device=False)


def test_focal_loss_takes_65536_images():
    logits = torch.randn(MORE_THAN_A_GRIDS_SECOND_SIDE, 2, 3)
    labels = torch.randint(-2, 3, logits.shape[:2])
    with fastdetr.backend("fused"):
        actual = with_gradients(lambda x: ops.focal_loss(x, labels.cuda()), [logits.cuda()])
    assert_all_close(actual, with_gradients(lambda x: ops.focal_loss(x, labels), [logits]), atol=1e-4, rtol=1e-4)


def test_match_anchors_takes_65536_images():
    images, anchors = MORE_THAN_A_GRIDS_SECOND_SIDE, torch.tensor([[0.0, 0, 4, 4], [2, 2, 9, 9]])
    boxes = anchors[torch.randint(2, (images, 1))]
    targets = Targets(torch.zeros(images, 1, dtype=torch.int64), boxes, torch.ones(images, dtype=torch.int64))
    with fastdetr.backend("fused"):
        matches = ops.match_anchors(anchors.cuda(), targets.to("cuda"), 0.4, 0.5)
    assert torch.equal(matches.cpu(), torch.where((boxes == anchors).all(2), 0, -1))


def test_attention_reads_a_mask_beyond_its_2_to_the_31st_entry():
    """Each mask is a few rows of a huge one, so the offsets are huge and the work is small."""
    storage = torch.ones(2**31 + 2**28, dtype=torch.bool, device="cuda")
    inputs = [torch.randn(3, 3, 9, 16, device="cuda", dtype=torch.float16) for _ in range(3)]
    for strides in [(2**30, 100, 10, 1), (100, 2**30, 10, 1), (100, 10, 2**28 + 2**24, 1)]:
        small = torch.rand(3, 3, 9, 9, device="cuda") < 0.4
        spread = storage.as_strided(small.shape, strides).copy_(small)
        with fastdetr.backend("fused"):
            results = [
                with_gradients(lambda *qkv, mask=mask: ops.attention(*qkv, attn_mask=mask), inputs)
                for mask in (spread, small)
            ]
        assert_all_close(*results, atol=0, rtol=0)
