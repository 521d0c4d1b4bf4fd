"""Encoder proposals and denoising queries, against transformers' losses for the models that have them."""

import pytest
import torch
import transformers
from helpers import DEVICE, random_boxes, random_targets
from transformers.loss import loss_deformable_detr, loss_rt_detr

from fastdetr import HungarianMatcher, SetCriterion

CLASSES = 5
WEIGHTS = {"loss_bbox": 5, "loss_giou": 2}
both_routes = pytest.mark.parametrize("route", ["all layers", "layer by layer"])
any_counts = pytest.mark.parametrize("counts", [[3, 0, 2], [14]], ids=["ragged", "more targets than queries"])


def layer(batch, queries=12, classes=CLASSES):
    logits = torch.randn(batch, queries, classes, device=DEVICE, requires_grad=True)
    return {"pred_logits": logits, "pred_boxes": random_boxes(batch, queries).requires_grad_()}


def theirs(source):
    return {"logits": source["pred_logits"], "pred_boxes": source["pred_boxes"]}


def their_targets(targets):
    return [{"class_labels": target["labels"], "boxes": target["boxes"]} for target in targets]


def criterion(losses, weights, route="all layers", **options):
    matcher = HungarianMatcher(2, 5, 2, class_cost="focal")
    if route == "layer by layer":
        matcher.register_forward_hook(lambda *_: None)
    return SetCriterion(CLASSES, matcher, weights, 0.1, losses, **options).to(DEVICE)


def assert_same_gradients(ours, expected, layers):
    leaves = [tensor for source in layers for tensor in (source["pred_logits"], source["pred_boxes"])]
    torch.testing.assert_close(
        *(torch.autograd.grad(total, leaves) for total in (ours, expected)), atol=2e-5, rtol=1e-4
    )


@both_routes
@any_counts
def test_deformable_detrs_proposals_are_class_agnostic(route, counts):
    layers = last, earlier, encoder = layer(len(counts)), layer(len(counts)), layer(len(counts), 40)
    targets = random_targets(counts, CLASSES)
    ours = criterion(["labels", "boxes"], WEIGHTS | {"loss_ce": 2}, route, class_loss="focal")
    actual = ours(last | {"aux_outputs": [earlier], "enc_outputs": encoder}, targets)

    matcher = loss_deformable_detr.DeformableDetrHungarianMatcher(2, 5, 2)
    oracle = loss_deformable_detr.DeformableDetrImageLoss(matcher, CLASSES, 0.25, ["labels", "boxes"])
    expected = oracle(theirs(last) | {"auxiliary_outputs": [theirs(earlier)]}, their_targets(targets))
    agnostic = [target | {"labels": 0 * target["labels"]} for target in targets]
    expected |= {f"{name}_enc": value for name, value in oracle(theirs(encoder), their_targets(agnostic)).items()}
    assert actual.keys() - expected.keys() == {"class_error"}
    torch.testing.assert_close({name: actual[name] for name in expected}, expected)
    # The proposals inherit the weights. The earlier layer does not, as in the original DETR.
    total = sum(
        expected[name + suffix] * weight for name, weight in ours.weight_dict.items() for suffix in ("", "_enc")
    )
    assert_same_gradients(ours.total(actual), total, [layers[0], layers[2]])


def rt_detr_case(counts, groups=2):
    size = 2 * max(counts)
    layers = [layer(len(counts)) for _ in range(3)] + [layer(len(counts), groups * size) for _ in range(2)]
    positives = [(torch.arange(groups)[:, None] * size + torch.arange(n)).flatten().to(DEVICE) for n in counts]
    meta = {"dn_positive_idx": positives, "dn_num_group": groups}
    targets = random_targets(counts, CLASSES)
    oracle = loss_rt_detr.RTDetrLoss(transformers.RTDetrConfig(num_labels=CLASSES)).to(DEVICE)
    further = {
        "auxiliary_outputs": [theirs(x) for x in layers[1:3]],
        "dn_auxiliary_outputs": [*map(theirs, layers[3:])],
    }
    return (
        layers,
        meta,
        targets,
        oracle(theirs(layers[0]) | further | {"denoising_meta_values": meta}, their_targets(targets)),
    )


@both_routes
@any_counts
def test_rt_detrs_keys(route, counts):
    layers, meta, targets, weighted = rt_detr_case(counts)
    ours = criterion(["vfl", "boxes"], WEIGHTS | {"loss_vfl": 1}, route)
    further = {"aux_outputs": layers[1:2], "enc_aux_outputs": layers[2:3], "dn_aux_outputs": layers[3:]}
    actual = ours(layers[0] | further | {"dn_meta": meta, "enc_meta": {"class_agnostic": False}}, targets)
    expected = {
        key.replace("_aux_1", "_enc_0"): value / ours.weight_dict["_".join(key.split("_")[:2])]
        for key, value in weighted.items()
    }
    torch.testing.assert_close(actual, expected)
    assert_same_gradients(ours.total(actual), sum(weighted.values()), layers)


@both_routes
def test_dinos_keys(route):
    layers, _, targets, weighted = rt_detr_case([3, 0, 2])
    meta = {"num_dn_group": 2, "output_known_lbs_bboxes": layers[4] | {"aux_outputs": layers[3:4]}}
    outputs = layers[0] | {"aux_outputs": layers[1:2], "interm_outputs": layers[2], "dn_meta": meta}
    actual = criterion(["boxes"], WEIGHTS, route, class_loss="focal")(outputs, targets)
    suffixes = {"": "", "_0": "_aux_0", "_interm": "_aux_1", "_dn_0": "_dn_0", "_dn": "_dn_1"}
    expected = {name + a: weighted[name + b] / weight for a, b in suffixes.items() for name, weight in WEIGHTS.items()}
    torch.testing.assert_close(actual, expected)


def test_an_unknown_output_is_refused():
    with pytest.raises(ValueError, match="does not know the output 'pred_depth'"):
        criterion(["boxes"], WEIGHTS, class_loss="focal")(
            layer(1) | {"pred_depth": torch.ones(1)}, random_targets([1], 5)
        )


def test_a_weight_without_a_loss_is_refused():
    targets = random_targets([1], 5)
    misspelt = criterion(["boxes"], WEIGHTS | {"loss_gioU": 1}, class_loss="focal")
    with pytest.raises(ValueError, match="'loss_gioU', but there is no such loss"):
        misspelt.total(misspelt(layer(1), targets))
    two_stage = criterion(["boxes"], WEIGHTS | {"loss_bbox_enc": 5}, class_loss="focal")
    with pytest.raises(ValueError, match="'loss_bbox_enc', but the outputs have no such layer"):
        two_stage(layer(1), targets)
    assert two_stage.eval()(layer(1), targets)["loss_bbox_enc"] == 0


def test_a_batch_without_targets_has_nothing_to_denoise():
    ours = criterion(["boxes"], WEIGHTS | {"loss_bbox_dn": 5}, class_loss="focal")
    assert ours(layer(1), random_targets([0], 5))["loss_bbox_dn"] == 0
