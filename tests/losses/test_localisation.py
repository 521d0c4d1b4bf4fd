"""SetCriterion under D-FINE's keys. The oracle is transformers' DEIMv2 loss, where the two definitions agree."""

import pytest
import torch
from helpers import DEVICE, random_boxes, random_targets
from loss_cases import CLASSES, config_of
from transformers.loss.loss_deimv2 import Deimv2Loss

import fastdetr
from fastdetr.losses.pairs import union_of_layers

WEIGHTS = {"loss_mal": 1, "loss_bbox": 5, "loss_giou": 2, "loss_fgl": 0.15, "loss_ddf": 1.5}


def criterion(**options):
    matcher = fastdetr.HungarianMatcher(2, 5, 2, class_cost="focal")
    losses = options.pop("losses", ["mal", "boxes", "local"])
    return fastdetr.SetCriterion(CLASSES, matcher, WEIGHTS, 0.1, losses, gamma=2, **options).to(DEVICE)


def d_fine_outputs(images, queries=10):
    reference = random_boxes(images, queries)

    def layer(**further):
        logits = torch.randn(images, queries, CLASSES, device=DEVICE, requires_grad=True)
        return {"pred_logits": logits, "pred_boxes": random_boxes(images, queries).requires_grad_(), **further}

    def edges():
        corners = torch.randn(images, queries, 132, device=DEVICE, requires_grad=True)
        return {"pred_corners": corners, "ref_points": reference}

    last = layer(**edges(), up=torch.tensor([0.5], device=DEVICE), reg_scale=torch.tensor([4.0], device=DEVICE))
    teacher = {"teacher_corners": last["pred_corners"], "teacher_logits": last["pred_logits"]}
    return last | {"aux_outputs": [layer(**edges(), **teacher) for _ in range(2)], "pre_outputs": layer()}


def test_the_losses_are_those_of_the_oracle():
    outputs, targets = d_fine_outputs(2), random_targets([1, 1], CLASSES)  # one target each, so that no votes tie
    ours = criterion(union_matching=True)
    losses = ours(outputs, targets)

    def renamed(layer):
        teacher = {"teacher_corners": outputs["pred_corners"], "teacher_logits": outputs["pred_logits"]}
        return {**layer, **teacher, "logits": layer["pred_logits"]}

    earlier = [renamed(layer) for layer in (*outputs["aux_outputs"], outputs["pre_outputs"])]
    labels = [{"class_labels": target["labels"], "boxes": target["boxes"]} for target in targets]
    expected = Deimv2Loss(config_of("Deimv2")).to(DEVICE)(renamed(outputs) | {"auxiliary_outputs": earlier}, labels)
    assert expected.pop("loss_ddf") == 0
    assert set(losses) == {name.replace("_aux_2", "_pre") for name in expected}
    torch.testing.assert_close(ours.total(losses), sum(expected.values()))
    leaves = [outputs["aux_outputs"][0]["pred_corners"], outputs["pre_outputs"]["pred_boxes"]]
    gradients = [torch.autograd.grad(total, leaves) for total in (ours.total(losses), sum(expected.values()))]
    torch.testing.assert_close(*gradients)


def test_each_query_keeps_its_most_frequent_target_and_on_a_tie_the_first():
    targets = fastdetr.Targets.from_list(random_targets([3], 3))
    query_of_target = torch.tensor([[[4, 0, 2]], [[4, 2, 0]], [[0, 2, -1]]], device=DEVICE)
    repeated, union = union_of_layers(query_of_target, targets, queries=5)
    pairs = [(query, place // 3) for place, query in enumerate(union[0].tolist()) if query >= 0]
    assert sorted(pairs) == [(0, 0), (2, 1), (4, 0)]
    assert torch.equal(repeated.coords[0, 3:6], targets.coords[0, 1].expand(3, 4))


def test_edges_that_nothing_scores_are_refused():
    with pytest.raises(ValueError, match="pred_corners"):
        criterion(losses=["mal", "boxes"])(d_fine_outputs(1), random_targets([2], CLASSES))


def test_a_hooked_matcher_is_refused_rather_than_bypassed():
    ours = criterion()
    ours.matcher.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="unhooked"):
        ours(d_fine_outputs(1), random_targets([2], CLASSES))
