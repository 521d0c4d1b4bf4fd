"""The matcher and the criterion with point-sampled masks, against transformers from the same seed."""

import pytest
import torch
from helpers import DEVICE, random_boxes
from mask_cases import (
    CLASSES,
    POINTS,
    call_transformers,
    mask_targets,
    predictions,
    seeded_results,
    transformers_criterion,
)

import fastdetr
from fastdetr import HungarianMatcher, PointLoss, SetCriterion, Targets

rf_detr = pytest.importorskip("transformers.loss.loss_rf_detr")
TOLERANCE = {"atol": 1e-5, "rtol": 1e-4}


def mask2former_criterion(weights=None, losses=("labels", "masks")):
    matcher = HungarianMatcher(2, cost_mask=5, cost_dice=5, num_points=POINTS)
    return SetCriterion(CLASSES, matcher, weights or {}, 0.1, losses, point_loss=PointLoss(POINTS)).to(DEVICE)


def as_outputs(logits, masks):
    last, *earlier = [{"pred_logits": a, "pred_masks": b} for a, b in zip(logits, masks, strict=True)]
    return last | {"aux_outputs": earlier}


@pytest.mark.parametrize("counts", [(2, 0, 7), (0, 0, 0)])
@pytest.mark.parametrize("route", ["auto", "fused", "reference", "layer by layer", "packed"])
def test_it_is_mask2formers_loss(counts, route):
    leaves, targets = predictions(2, 3, 5), mask_targets(counts)
    criterion = mask2former_criterion()
    given = [{"labels": target["labels"], "masks": target["masks"]} for target in targets]
    if route == "packed":
        given = Targets.from_list(given, capacity=9, masks=True)
    if route == "layer by layer":
        criterion.matcher.register_forward_hook(lambda *_: None)

    def ours():
        losses = criterion(as_outputs(*leaves), given)
        return {name.replace("_ce", "_cross_entropy"): losses[name] for name in losses if name != "class_error"}

    with fastdetr.backend(route if route in ("fused", "reference") else "auto"):
        actual = seeded_results(ours, leaves)
    theirs = transformers_criterion()
    expected = seeded_results(lambda: call_transformers(theirs, *leaves, targets), leaves)
    torch.testing.assert_close(actual, expected, **TOLERANCE)


@pytest.mark.parametrize("backend", ["auto", "fused"])
def test_it_is_rf_detrs_loss_with_groups_nearest_targets_and_one_set_of_points(backend):
    groups, queries, ratio = 3, 12, 1
    (logits, masks), boxes = predictions(1, 3, queries, classes=CLASSES), random_boxes(1, 3, queries).requires_grad_()
    leaves, targets = (logits, masks, boxes), mask_targets([2, 0, 6])
    names = ["labels", "boxes", "masks"]
    theirs = rf_detr.RfDetrImageLoss(
        rf_detr.RfDetrHungarianMatcher(2, 5, 2, ratio, 5, 4), CLASSES, 0.25, names, groups, ratio
    )
    # Their matcher takes its number of points from the shape of the boxes, and their loss from the masks.
    mask_costs = dict(cost_mask=5, cost_dice=4, num_points=boxes.numel(), mask_sampling="nearest", share_points=True)
    matcher = HungarianMatcher(2, 5, 2, class_cost="focal", groups=groups, **mask_costs)
    point_loss = PointLoss(9 * 7, sampling="nearest")
    criterion = SetCriterion(CLASSES, matcher, {}, 0.1, names, class_loss="iou_bce", point_loss=point_loss)
    keys = {"loss_mask": "loss_mask_ce", "loss_dice": "loss_mask_dice"}

    def ours():
        losses = criterion({"pred_logits": logits[0], "pred_boxes": boxes[0], "pred_masks": masks[0]}, targets)
        return {keys.get(name, name): losses[name] for name in losses if name != "class_error"}

    renamed = [target | {"class_labels": target["labels"]} for target in targets]
    outputs = {"logits": logits[0], "pred_boxes": boxes[0], "pred_masks": masks[0]}
    expected = seeded_results(lambda: theirs(outputs, renamed), leaves)
    with fastdetr.backend(backend):
        torch.testing.assert_close(seeded_results(ours, leaves), expected, **TOLERANCE)


def test_denoising_queries_are_scored_on_their_given_pairs():
    leaves, targets = predictions(2, 2, 6), mask_targets([1, 3])
    outputs = as_outputs(*leaves)
    outputs["dn_aux_outputs"], outputs["dn_meta"] = outputs.pop("aux_outputs"), {"dn_num_group": 2}
    theirs = transformers_criterion()
    torch.manual_seed(1)
    losses = mask2former_criterion()(outputs, targets)
    torch.manual_seed(1)
    call_transformers(theirs, leaves[0][:1], leaves[1][:1], targets)
    pairs = [torch.tensor([[0, 3], [0, 0]]), torch.tensor([[0, 1, 2, 3, 4, 5], [0, 1, 2, 0, 1, 2]])]
    expected = theirs.loss_masks(leaves[1][1], [target["masks"].float() for target in targets], pairs, 2 * 4)
    torch.testing.assert_close({name: losses[f"{name}_dn_0"] for name in expected}, expected, **TOLERANCE)


def test_a_nan_mask_makes_only_its_layer_nan():
    logits, masks = (leaf.detach() for leaf in predictions(2, 2, 5))
    masks[1, 0, 3] = torch.nan
    losses = mask2former_criterion()(as_outputs(logits, masks), mask_targets([2, 1]))
    assert [name for name in losses if losses[name].isnan()] == ["loss_ce_0", "loss_mask_0", "loss_dice_0"]


def test_nothing_is_left_out_silently():
    outputs, targets = as_outputs(*predictions(2, 1, 5)), mask_targets([2])
    with pytest.raises(ValueError, match="need pred_boxes"):
        mask2former_criterion(losses=["boxes", "masks"])(outputs, targets)
    with pytest.raises(ValueError, match="'masks' among the losses"):
        mask2former_criterion(losses=["labels"])
    with pytest.raises(ValueError, match="loss_mask_1"):
        mask2former_criterion({"loss_mask_1": 5})(outputs, targets)
    del outputs["aux_outputs"][0]["pred_masks"]
    with pytest.raises(ValueError, match=r"pred_masks .* in every layer"):
        mask2former_criterion()(outputs, targets)


@pytest.mark.parametrize("backend", ["auto", "fused"])
def test_it_compiles_as_one_graph(backend):
    leaves, targets = predictions(1, 2, 3), mask_targets([2, 1])
    criterion = mask2former_criterion(losses=["masks"])
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    with fastdetr.backend(backend):
        results = [
            seeded_results(lambda f=f: f(as_outputs(*leaves), targets), leaves[1:]) for f in (compiled, criterion)
        ]
    torch.testing.assert_close(*results, **TOLERANCE)


@pytest.mark.gpu
def test_it_replays_in_a_cuda_graph_with_new_points():
    leaves, targets = predictions(2, 2, 5), mask_targets([2, 1])
    criterion = mask2former_criterion({"loss_ce": 2, "loss_mask": 5, "loss_dice_0": 5})

    def step():
        own = [leaf.detach().requires_grad_() for leaf in leaves]
        total = criterion.total(criterion(as_outputs(*own), targets))
        return total.detach(), *torch.autograd.grad(total, own)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    torch.manual_seed(2)
    graph.replay()
    torch.manual_seed(2)
    torch.testing.assert_close(replayed, step(), atol=0, rtol=0)
