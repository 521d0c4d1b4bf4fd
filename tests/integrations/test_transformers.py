import copy
import pickle
from unittest import mock

import pytest
import torch
import transformers
from helpers import DEVICE, random_targets

import fastdetr
from fastdetr.losses.core import LossCore

SIZES = dict(
    d_model=32,
    encoder_layers=1,
    decoder_layers=2,
    encoder_ffn_dim=32,
    decoder_ffn_dim=32,
    num_queries=20,
    num_labels=4,
    dropout=0.0,
)


def resnet(*stages):
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 16, 32, 32], depths=[1, 1, 2, 1], out_features=[f"stage{n}" for n in stages]
    )


def real_time(name, denoising):
    small = dict(
        encoder_hidden_dim=32,
        decoder_in_channels=[32] * 3,
        encoder_in_channels=[16, 32, 32],
        num_denoising=10 * denoising,
    )
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[16, 16, 32, 32], depths=[1, 1, 1, 1], out_indices=[2, 3, 4]
    )
    return name, SIZES | small | dict(backbone_config=backbone)


def light_weight():
    backbone = transformers.LwDetrViTConfig(
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=128,
        window_block_indices=[0],
        out_indices=[1, 2],
    )
    sizes = {name: value for name, value in SIZES.items() if "encoder" not in name}
    return "LwDetr", sizes | dict(backbone_config=backbone, group_detr=3, projector_scale_factors=[1.0])


MODELS = {
    "detr": lambda: ("Detr", SIZES | dict(backbone_config=resnet(4))),
    "detr on timm": lambda: ("Detr", SIZES | dict(backbone="resnet18")),
    "table": lambda: ("TableTransformer", SIZES | dict(backbone_config=resnet(4))),
    "yolos": lambda: (
        "Yolos",
        dict(
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=32,
            image_size=[128, 128],
            num_detection_tokens=20,
            num_labels=4,
        ),
    ),
    "deformable": lambda: ("DeformableDetr", SIZES | dict(backbone_config=resnet(3, 4), num_feature_levels=2)),
    "conditional": lambda: ("ConditionalDetr", SIZES | dict(backbone_config=resnet(4))),
    "dab": lambda: (
        "DabDetr",
        {k: v for k, v in SIZES.items() if k != "d_model"} | dict(hidden_size=32, backbone_config=resnet(4)),
    ),
    "rt": lambda: real_time("RTDetr", False),
    "rt denoising": lambda: real_time("RTDetr", True),
    "rt v2 denoising": lambda: real_time("RTDetrV2", True),
    "d-fine": lambda: real_time("DFine", False),
    "d-fine denoising": lambda: real_time("DFine", True),
    "lw": light_weight,
}


def build(case, **changes):
    name, settings = MODELS[case]()
    model = getattr(transformers, f"{name}ForObjectDetection")(
        getattr(transformers, f"{name}Config")(**settings | changes)
    )
    for name, parameter in model.named_parameters():  # fresh queries tie, and then either matching is right
        parameter.data += (0.3 if "decoder" in name or "query" in name else 0.05) * torch.randn_like(parameter)
    return model.to(DEVICE).train()


def inputs(case="detr"):
    mask = torch.ones(3, 128, 128, dtype=torch.long, device=DEVICE)
    mask[1, 70:] = 0
    labels = [{"class_labels": target["labels"], "boxes": target["boxes"]} for target in random_targets([3, 0, 2], 4)]
    return {"pixel_values": torch.randn(3, 3, 128, 128, device=DEVICE), "labels": labels} | (
        {} if case == "yolos" else {"pixel_mask": mask}
    )


def step(model, given):
    torch.manual_seed(1)
    outputs = model(**given)
    outputs.loss.backward()
    return outputs, {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


def assert_agree(model, given, fused=True):
    patched = fastdetr.patch(copy.deepcopy(model))
    expected, expected_grads = step(model, given)
    with mock.patch.object(LossCore, "score", autospec=True, side_effect=LossCore.score) as score:
        actual, grads = step(patched, given)
    assert score.called or not fused
    torch.testing.assert_close(actual.loss, expected.loss, rtol=1e-4, atol=0)
    terms = actual.get("loss_dict"), expected.get("loss_dict")
    torch.testing.assert_close(*terms, rtol=1e-4, atol=1e-6)
    assert grads.keys() == expected_grads.keys() and list(patched.state_dict()) == list(model.state_dict())
    largest = max(grad.norm() for grad in expected_grads.values())
    for name, grad in expected_grads.items():
        assert (grads[name] - grad).norm() <= 1e-3 * grad.norm() + 1e-6 * largest, name
    return patched


@pytest.mark.parametrize("auxiliary_loss", [False, True])
@pytest.mark.parametrize("case", MODELS)
def test_losses_and_gradients_stay(case, auxiliary_loss):
    if case == "yolos" and auxiliary_loss:
        with pytest.raises(TypeError):  # it fails unpatched too
            step(build(case, auxiliary_loss=True), inputs(case))
        return
    model, given = build(case, auxiliary_loss=auxiliary_loss), inputs(case)
    if case.startswith("d-fine"):
        # This random network's gradients move by 1% when its features move by one fp32 rounding step.
        backbone = model.model.backbone.double()
        backbone.register_forward_pre_hook(lambda _, given: (given[0].double(), *given[1:]))
        backbone.register_forward_hook(lambda _, __, levels: [(grid.float(), mask) for grid, mask in levels])
    report = "\n".join(assert_agree(model, given).patch_report)
    assert "fused loss" in report and ("folded and channels-last" in report) == (case != "yolos")


def test_segmentation_keeps_its_own_mask_loss():
    model = transformers.DetrForSegmentation(
        transformers.DetrConfig(**SIZES | dict(d_model=128, backbone_config=resnet(1, 2, 3, 4), init_std=0.1))
    )
    given = inputs()
    for label in given["labels"]:
        label["masks"] = (torch.rand(len(label["boxes"]), 128, 128, device=DEVICE) > 0.5).float()
    assert_agree(model.to(DEVICE), given)


@pytest.mark.parametrize("name", ["MaskFormer", "Mask2Former"])
def test_mask_formers(name):
    if name == "MaskFormer":
        decoder = transformers.DetrConfig(**{k: v for k, v in SIZES.items() if k != "num_labels"}, init_std=0.2)
        config = transformers.MaskFormerConfig(
            backbone_config=resnet(1, 2, 3, 4), decoder_config=decoder, fpn_feature_size=32, mask_feature_size=32
        )
    else:
        sizes = dict(
            feature_size=32,
            mask_feature_size=32,
            hidden_dim=32,
            encoder_layers=1,
            decoder_layers=2,
            dim_feedforward=32,
            train_num_points=64,
        )
        config = transformers.Mask2FormerConfig(backbone_config=resnet(1, 2, 3, 4), num_queries=10, **sizes)
    model = getattr(transformers, f"{name}For{'Instance' if name == 'MaskFormer' else 'Universal'}Segmentation")(
        config
    ).to(DEVICE)
    for offsets in [parameter for key, parameter in model.named_parameters() if "sampling_offsets" in key]:
        offsets.data += 0.1 * torch.randn_like(offsets)  # off the pixel centres, where the gradient jumps
    masks = [(torch.rand(n, 64, 64, device=DEVICE) > 0.5).float() for n in (3, 0)]
    given = dict(
        pixel_values=torch.randn(2, 3, 64, 64, device=DEVICE),
        mask_labels=masks,
        class_labels=[torch.randint(2, (n,), device=DEVICE) for n in (3, 0)],
    )
    expected = "over our solver" if name == "MaskFormer" else "fused class and mask losses"
    assert expected in "\n".join(assert_agree(model, given, fused=False).patch_report)


def test_attention_with_dropout_keeps_the_padding_mask():
    model, given = build("detr", attention_dropout=1e-12), inputs()
    expected = model(**given).logits
    with fastdetr.backend("fused"):
        attention = fastdetr.patch(model.model.encoder)
        assert "fused attention" in "".join(attention.patch_report)
        torch.testing.assert_close(model(**given | {"labels": None}).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("case", ["detr", "conditional"])
def test_padding_arrives_as_a_key_mask_and_hidden_states_are_still_recorded(case):
    model = build(case, attention_dropout=1e-12)
    given = inputs() | {"labels": None, "output_hidden_states": True}
    expected = model(**given)
    with mock.patch.object(fastdetr.ops, "attention", side_effect=fastdetr.ops.attention) as attention:
        actual = fastdetr.patch(model, only="attention")(**given)
    masks = [(call.kwargs["key_padding_mask"], call.kwargs["attn_mask"]) for call in attention.call_args_list]
    assert all(attn_mask is None for _, attn_mask in masks)
    assert sum(key_mask is not None for key_mask, _ in masks) == 3  # one encoder layer and two decoder layers
    for name in ("logits", "encoder_hidden_states", "decoder_hidden_states"):
        torch.testing.assert_close(actual[name], expected[name], atol=1e-4, rtol=1e-4)


def test_it_changes_only_the_object_given_and_survives_copies(tmp_path):
    model, given = build("detr"), inputs()
    other, parameters = type(model)(model.config), list(model.parameters())
    assert fastdetr.patch(fastdetr.patch(model)) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert not any(hasattr(module, "unpatched_class") for module in other.modules()) and other.loss_function.__name__
    model.save_pretrained(tmp_path)
    expected = model(**given).loss
    for again in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        type(model).from_pretrained(tmp_path).to(DEVICE),
    ):
        torch.testing.assert_close(again(**given).loss, expected, rtol=1e-4, atol=0)
    clone = copy.deepcopy(model)
    clone(**given).loss.backward()
    assert all(parameter.grad is None for parameter in parameters)


def test_the_coco_model_agrees_on_real_padded_images(test_data, coco_weights):
    from PIL import Image

    images = [Image.open(path).convert("RGB") for path in sorted((test_data / "data/coco/val2017").iterdir())[:2]]
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 300, "longest_edge": 500})
    given, model = (
        processor(images, return_tensors="pt").to(DEVICE),
        transformers.DetrForObjectDetection.from_pretrained(coco_weights).to(DEVICE),
    )
    assert not given["pixel_mask"].all()
    with torch.no_grad():
        expected = model(**given)
        actual = fastdetr.patch(model)(**given)
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-3, rtol=0)
    torch.testing.assert_close(actual.pred_boxes, expected.pred_boxes, atol=2e-4, rtol=0)
