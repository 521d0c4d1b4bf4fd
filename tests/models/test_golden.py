"""Against outputs of the original DETR and LETR implementations."""

import json
import runpy

import pytest
import torch
from helpers import DEVICE, as_outputs, detr_criterion
from safetensors.torch import load_file

import fastdetr
from fastdetr.config import LossConfig, ModelConfig

LETR = dict(num_classes=1, num_queries=1000)
CASES = {
    "detr_resnet50": {},
    "detr_resnet50_dc5": dict(dilation=True),
    "detr_resnet50_prenorm_learned": dict(pre_norm=True, position_embedding="learned"),
    "detr_resnet50_seeded": {},
    "detr_resnet50_masks": dict(masks=True),
    "letr_coarse": dict(architecture="letr_coarse", **LETR),
    "letr_fine": dict(architecture="letr_fine", **LETR),
    "detr_resnet101": dict(backbone="resnet101"),
}


def shapes_of(test_data, case):
    return json.loads(
        (test_data / "golden/keys" / f"{case.removesuffix('_dc5').removesuffix('_seeded')}.json").read_text()
    )


@pytest.mark.parametrize("case", [case for case in CASES if not case.endswith(("_dc5", "_seeded"))])
def test_keys_shapes_and_their_order_are_the_originals(test_data, case):
    with torch.device("meta"):
        model = fastdetr.models.build(ModelConfig(**CASES[case]))
    assert [(key, list(value.shape)) for key, value in model.state_dict().items()] == list(
        shapes_of(test_data, case).items()
    )


@pytest.mark.parametrize("case", list(CASES)[:-1])
def test_outputs_losses_and_gradient_norms(test_data, request, tmp_path, case):
    known = (
        {}
        if case.endswith("seeded")
        else fastdetr.from_pretrained(request.getfixturevalue("coco_weights")).state_dict()
    )
    recipe = runpy.run_path(str(test_data / "golden/recipe.py"))["weights"]
    torch.save({"model": recipe(shapes_of(test_data, case), known)}, tmp_path / f"{case}.pth")
    model = fastdetr.from_pretrained(tmp_path / f"{case}.pth", aux_loss=True).to(DEVICE)
    (tmp_path / f"{case}.pth").unlink()
    assert all(getattr(model.config, name) == value for name, value in CASES[case].items())

    golden, inputs = (load_file(test_data / "golden" / f"{name}.safetensors", str(DEVICE)) for name in (case, "inputs"))
    key = model.key
    image = inputs["image" if key == "boxes" else "line_image"] / 255
    mean, std = (image.new_tensor(values)[:, None, None] for values in (ModelConfig.mean, ModelConfig.std))
    outputs = model([(image - mean) / std])
    layers = [*outputs["aux_outputs"], outputs]
    torch.testing.assert_close(
        torch.cat([layer["pred_logits"] for layer in layers]), golden["logits"], atol=2e-3, rtol=0
    )
    torch.testing.assert_close(torch.cat([layer[f"pred_{key}"] for layer in layers]), golden[key], atol=2e-4, rtol=0)
    if "masks" in golden:
        torch.testing.assert_close(outputs["pred_masks"][0], golden["masks"], atol=5e-3, rtol=0)

    criterion = model.build_criterion(
        LossConfig(class_loss="softmax_focal" if case == "letr_fine" else "cross_entropy")
    )
    target = inputs if key == "boxes" else {"lines": inputs["lines"], "labels": inputs["labels"].new_zeros(50)}
    losses = criterion.to(DEVICE)(outputs, [target])
    assert_losses_match(losses, golden, complete=key == "boxes")
    criterion.total(losses).backward()
    norms = {f"grad_norm.{name}": p.grad.norm() for name, p in model.named_parameters() if p.requires_grad}
    torch.testing.assert_close(
        norms, {k: v for k, v in golden.items() if k.startswith("grad_norm.")}, rtol=1e-2, atol=1e-5
    )


def assert_losses_match(losses, golden, complete=True):
    expected = {key.removeprefix("loss."): value for key, value in golden.items() if key.startswith("loss.")}
    torch.testing.assert_close(
        losses if complete else {name: losses[name] for name in expected}, expected, rtol=1e-3, atol=0
    )


@pytest.mark.parametrize("backend", ["auto", "reference", pytest.param("fused", marks=pytest.mark.gpu)])
def test_criterion_on_real_predictions(test_data, backend):
    golden = load_file(test_data / "golden/coco_predictions.safetensors", str(DEVICE))
    counts = golden["target_counts"].tolist()
    parts = zip(golden["target_labels"].split(counts), golden["target_boxes"].split(counts), strict=True)
    targets = [{"labels": labels, "boxes": boxes} for labels, boxes in parts]
    logits, boxes = golden["logits"].requires_grad_(), golden["boxes"].requires_grad_()
    criterion, padded = detr_criterion(91, 6), fastdetr.Targets.from_list(targets)
    with fastdetr.backend(backend):
        cost = criterion.matcher.cost(logits.detach(), boxes.detach(), padded)
        matched = criterion.matcher.solve(cost, padded).query_of_target[:, :, 0]
        losses = criterion(as_outputs(logits, boxes), targets)
        criterion.total(losses).backward()
    assert torch.equal(matched[:, ~padded.padding()], golden["query_of_target"])
    assert_losses_match(losses, golden)
    torch.testing.assert_close(boxes.grad, golden["grad_boxes"], rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(logits.grad[:, 0], golden["grad_logits_image0"], rtol=1e-3, atol=1e-8)
