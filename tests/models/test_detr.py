import copy
from unittest import mock

import pytest
import torch
from helpers import DEVICE, detr_criterion, random_targets, tiny_model
from torch import nn

import fastdetr
from fastdetr import NestedTensor
from fastdetr.nn.attention import MultiheadAttention


def images(*sizes):
    return [torch.randn(3, *size, device=DEVICE) for size in sizes]


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        dict(backbone="resnet50"),
        dict(backbone="resnet50", dilation=True),
        dict(position_embedding="learned", pre_norm=True),
        dict(masks=True, hidden_dim=128, nheads=8),
    ],
    ids=str,
)
def test_an_image_does_not_depend_on_its_batch_or_padding(settings, backend):
    model, batch = tiny_model(**settings).to(DEVICE).eval(), images((97, 130), (150, 65), (33, 31))
    padded = NestedTensor.from_list([*batch, *images((192, 192))])
    padded.tensors.masked_fill_(padded.mask[:, None], torch.nan)
    with torch.no_grad(), fastdetr.backend(backend):
        together = model(NestedTensor(padded.tensors[:3], padded.mask[:3]))
        for index, image in enumerate(batch):
            alone = model(image[None])
            torch.testing.assert_close(together["pred_logits"][index], alone["pred_logits"][0], atol=1e-4, rtol=0)
            if "pred_masks" in alone:
                height, width = together["mask_sizes"][index]
                torch.testing.assert_close(
                    together["pred_masks"][index, :, :height, :width], alone["pred_masks"][0], atol=1e-3, rtol=1e-4
                )


@pytest.mark.parametrize("sizes", [[(250, 260), (40, 33)], [(40, 33), (40, 33)]])
def test_a_cpu_crops_much_padding_away_and_gets_the_same(sizes):
    backbone = tiny_model().backbone
    padded = NestedTensor.from_list([torch.randn(3, *size) for size in [*sizes, (256, 270)]])
    batch = NestedTensor(padded.tensors[:2], padded.mask[:2])
    with mock.patch.object(backbone[0].body, "forward", wraps=backbone[0].body.forward) as body:
        (actual,) = backbone.features(batch)
    assert [call.args[0].shape[2:] for call in body.call_args_list] == list(dict.fromkeys(sizes))
    with fastdetr.backend("reference"):
        (expected,) = backbone.features(batch)
    assert torch.equal(actual.mask, expected.mask)
    real = ~expected.mask[:, None]
    torch.testing.assert_close(actual.tensors * real, expected.tensors * real, atol=1e-3, rtol=1e-4)


def test_a_mask_with_a_hole_hides_those_tokens_as_for_the_image_alone():
    model, (image,) = tiny_model().to(DEVICE).eval(), images((100, 130))
    padded = NestedTensor.from_list([image, *images((160, 200))])
    unmasked = model(padded)["pred_logits"][0]
    padded.mask[0, 20:70, 30:90] = True
    expected = tiny_model(isolate_padding=False).to(DEVICE).eval()
    expected.load_state_dict(model.state_dict())
    expected = expected(NestedTensor(image[None], padded.mask[:1, :100, :130]))["pred_logits"][0]
    torch.testing.assert_close(model(padded)["pred_logits"][0], expected, atol=1e-4, rtol=0)
    assert not torch.allclose(expected, unmasked, atol=1e-3)


def test_fused_training_follows_the_reference_step_by_step():
    start, criterion = tiny_model().to(DEVICE), detr_criterion(3, 2)
    batch, targets = images((40, 66), (34, 30)), random_targets([3, 0], 3)
    curves = []
    for backend in ("fused", "reference"):
        model, curve = copy.deepcopy(start), []
        optimizer = torch.optim.SGD(model.parameters(), 2e-3)
        torch.manual_seed(1)
        for _ in range(4):
            with fastdetr.backend(backend):
                loss = criterion.total(criterion(model(batch[:1] * 2 if len(curve) == 3 else batch), targets))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curve.append([loss.detach(), *(p.grad.norm() for p in model.parameters() if p.requires_grad)])
        curves.append(torch.tensor(curve))
    torch.testing.assert_close(*curves, rtol=2e-3, atol=1e-5)


@pytest.mark.parametrize("route", ["data", "buffer", "load_state_dict", "replace"])
def test_no_change_to_a_weight_leaves_a_stale_fold(route):
    model, batch = tiny_model().to(DEVICE).eval(), images((64, 64))
    block = model.backbone[0].body.layer2[0]
    with torch.no_grad():
        before = model(batch)["pred_logits"]
        if route == "data":
            block.conv1.weight.data.mul_(-1)
        elif route == "buffer":
            block.bn1.running_mean.data.add_(1)
        elif route == "replace":
            block.bn1 = nn.GroupNorm(4, 128).to(DEVICE)
        else:
            model.load_state_dict(tiny_model().state_dict())
        after = model(batch)["pred_logits"]
        for module in model.modules():  # hooks turn every fused path off
            module.register_forward_hook(lambda *_: None)
        torch.testing.assert_close(after, model(batch)["pred_logits"], atol=1e-4, rtol=0)
    assert not torch.allclose(before, after, atol=1e-3)


def test_hooks_read_attention_weights_in_the_images_order():
    model, seen = tiny_model().to(DEVICE).eval(), []
    model.transformer.decoder.layers[-1].multihead_attn.register_forward_hook(lambda _, __, out: seen.append(out[1]))
    model.backbone[-2].register_forward_hook(lambda _, __, out: seen.append(out["0"]))
    model(images((64, 128), (96, 64)))
    features, weights = seen
    assert torch.equal(weights[:, 0].view(2, 3, 4) == 0, features.mask)
    torch.testing.assert_close(weights.sum(-1), torch.ones(2, 10, device=DEVICE))


def test_replaced_heads_work_and_are_saved(tmp_path):
    model = tiny_model(class_names=["a", "b", "c"]).eval()
    model.class_embed, model.query_embed = nn.Linear(32, 8), nn.Embedding(17, 32)
    model.save_pretrained(tmp_path)
    batch = torch.randn(1, 3, 64, 64)
    assert model(batch)["pred_logits"].shape == (1, 17, 8)
    torch.testing.assert_close(fastdetr.from_pretrained(tmp_path)(batch), model(batch))


def test_heads_are_fp32_under_autocast():
    with torch.autocast(DEVICE.type, torch.bfloat16):
        outputs = tiny_model().to(DEVICE)(images((64, 64), (40, 50)))
    assert outputs["pred_logits"].dtype == outputs["pred_boxes"].dtype == torch.float32


def test_activation_checkpointing_changes_no_gradient():
    model, batch, grads = tiny_model().to(DEVICE), images((64, 64), (40, 50)), []
    for enabled in (False, True):
        model.set_activation_checkpointing(enabled)
        torch.manual_seed(2)
        grads.append(
            torch.autograd.grad(model(batch)["pred_boxes"].sum(), model.backbone[0].body.layer2[0].conv1.weight)
        )
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("mask", [None, torch.rand(5, 5) < 0.3, torch.rand(10, 5, 5) < 0.1, torch.randn(5, 5)])
def test_multihead_attention_is_pytorchs(batch_first, mask):
    ours, theirs = (kind(32, 2, batch_first=batch_first) for kind in (MultiheadAttention, nn.MultiheadAttention))
    theirs.load_state_dict(ours.state_dict())
    query, value = torch.randn(2, 5, 5, 32)
    for key in (query, value):
        output, weights = ours(query, key, value, attn_mask=mask)
        torch.testing.assert_close((output, weights), theirs(query, key, value, attn_mask=mask))


def test_learned_positions_name_their_limit():
    with pytest.raises(ValueError, match="learned positions cover 50 x 50"):
        tiny_model(position_embedding="learned")(torch.zeros(1, 3, 32, 1664))
