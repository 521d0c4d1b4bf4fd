"""The families whose networks come from transformers, with transformers itself as the oracle."""

import functools
import importlib.util
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from helpers import random_targets
from networks import CASES, NAMES, SIZE, processor_of, seeded_network, write_network
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils._pytree import tree_map_only
from toy_data import NAMES as DATA_NAMES
from toy_data import write_coco

import fastdetr
from fastdetr import TrainConfig, Trainer
from fastdetr.data.batching import collate
from fastdetr.models import denoising
from fastdetr.training.parameter_groups import parameter_groups
from fastdetr.training.recipes import completed
from fastdetr.weights.export import export

REAL_TIME = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2")


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda family: write_network(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="module")
def model_of(folder_of):
    return functools.cache(lambda family: fastdetr.from_pretrained(folder_of(family)))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("data"), train=4, val=1)


def photo(width=90, height=70):
    coarse = torch.randint(256, (7, 9, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(width))
    return Image.fromarray(coarse.numpy()).resize((width, height), Image.Resampling.BICUBIC)


def photo_for(family):
    """RF-DETR's processor resizes floats, and so does not round them as we do."""
    return photo(SIZE, SIZE) if family == "rf_detr" else photo()


@torch.no_grad()
def their_detections(folder, image):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    outputs = transformers.AutoModelForObjectDetection.from_pretrained(folder)(**processor(image, return_tensors="pt"))
    (result,) = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[image.size[::-1]])
    order = result["scores"].argsort(descending=True, stable=True)
    return {name: values[order] for name, values in result.items()}


def assert_same_detections(model, image, expected):
    (ours,) = fastdetr.Predictor(model, threshold=0, device="cpu")(image)
    torch.testing.assert_close({name: ours[name] for name in expected}, expected, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("family", CASES)
def test_detections_are_transformers_own_and_survive_saving_and_export(family, folder_of, model_of, tmp_path):
    image = photo_for(family)
    expected = their_detections(folder_of(family), image)
    model = model_of(family)
    assert model.config.architecture == family and model.config.names == NAMES
    assert "fused loss" in "".join(model.network.patch_report)
    assert_same_detections(model, image, expected)

    model.save_pretrained(tmp_path / "ours")
    loaded = fastdetr.from_pretrained(tmp_path / "ours")
    assert_same_detections(loaded, image, expected)
    export(loaded, "transformers", tmp_path / "theirs")
    torch.testing.assert_close(their_detections(tmp_path / "theirs", image), expected)


@pytest.mark.parametrize("family", ["deformable_detr", "dab_detr"])
def test_a_timm_backbone_as_on_the_hub_survives_too(family, tmp_path):
    folder = write_network(family, tmp_path / "hub", backbone_config=None, backbone="resnet18", num_feature_levels=4)
    config = json.loads((folder / "config.json").read_text())
    config |= dict(backbone_config=None, backbone="resnet18", use_timm_backbone=True, use_pretrained_backbone=True)
    (folder / "config.json").write_text(json.dumps(config))
    expected = their_detections(folder, photo())
    fastdetr.from_pretrained(folder).save_pretrained(tmp_path / "ours")
    model = fastdetr.from_pretrained(tmp_path / "ours")
    assert_same_detections(model, photo(), expected)
    export(model, "transformers", tmp_path / "theirs")
    torch.testing.assert_close(their_detections(tmp_path / "theirs", photo()), expected)


@pytest.fixture
def same_noise(monkeypatch):
    """Their denoising queries and ours are laid out differently, so only constant draws can be the same."""
    monkeypatch.setattr(torch, "rand_like", lambda like, dtype=None: torch.full_like(like, 0.2, dtype=dtype))
    monkeypatch.setattr(torch, "randint_like", lambda like, low, high, dtype=None: torch.ones_like(like, dtype=dtype))


def pixels_in_fp64(module, arguments, options):
    if arguments:
        return (arguments[0].double(),), options
    return (), options | {"pixel_values": options["pixel_values"].double()}


def attention_in_fp64(*arguments, attn_mask, attention=torch.nn.functional.scaled_dot_product_attention, **options):
    """It would misread an fp32 mask."""
    return attention(*arguments, attn_mask=None if attn_mask is None else attn_mask.double(), **options)


def called_in_fp32(function, *arguments, **options):
    arguments, options = tree_map_only(torch.Tensor, narrowed, (arguments, options))
    return function(*arguments, **options)


def narrowed(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor


LOSS_CASES = [(family, (3, 0, 2)) for family in CASES]
LOSS_CASES += [("rt_detr_v2", (0, 0, 0)), ("d_fine", (0, 0, 0)), ("d_fine", (11, 1, 4))]


@pytest.mark.parametrize(("family", "counts"), LOSS_CASES)
def test_losses_and_gradients_are_transformers_own(family, counts, folder_of, same_noise, monkeypatch):
    model = fastdetr.from_pretrained(folder_of(family)).train()
    network = transformers.AutoModelForObjectDetection.from_pretrained(folder_of(family)).train()
    if family in ("d_fine", "deimv2"):  # in fp32, BatchNorms over a dozen values magnify rounding to whole percents
        for module in (model.network.double().model, network.double().model):
            module.register_forward_pre_hook(pixels_in_fp64, with_kwargs=True)
        network.loss_function = functools.partial(called_in_fp32, network.loss_function)  # it takes nothing else
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention_in_fp64)
    monkeypatch.setattr(torch, "argsort", functools.partial(torch.argsort, stable=True))  # for ties in DEIM's union
    step = 0 if model.config.fixed_input_size else 16
    images = [torch.randint(256, (3, SIZE, SIZE + step * n), dtype=torch.uint8) for n in range(len(counts))]
    targets = random_targets(counts, len(NAMES), "cpu")
    batch = collate(images, targets, [], [], grid=None)
    ours = model.losses(batch, None, torch.tensor(max(1.0, sum(counts))))

    pixels, mask = model.normalised(batch).decompose()
    given = {} if mask is None or family == "yolos" else {"pixel_mask": (~mask).long()}
    labels = [{"class_labels": target["labels"], "boxes": target["boxes"]} for target in targets]
    outputs = network(pixels.contiguous(), labels=labels, **given)
    expected = {"loss": outputs.loss, **outputs.loss_dict}
    # Without targets they have no denoising losses, and ours are zero.
    expected |= {name: torch.zeros(()) for name in ours if "_dn_" in name and not any(counts)}
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3, check_dtype=False)

    ours["loss"].backward()
    outputs.loss.backward()
    actual, expected = gradients_of(model.network), gradients_of(network)
    rounding = 1e-5 * torch.nn.utils.get_total_norm(expected.values())  # a bias before a BatchNorm has little else
    for name, gradient in expected.items():
        assert (actual[name] - gradient).norm() <= rounding + 0.01 * gradient.norm(), name


def gradients_of(module):
    """transformers' `from_pretrained` unfreezes two constants of D-FINE, which we leave frozen."""
    trained = {name: own for name, own in module.named_parameters() if not name.endswith((".up", ".reg_scale"))}
    return {name: torch.zeros_like(own) if own.grad is None else own.grad for name, own in trained.items()}


def test_denoising_noise_has_the_published_ranges():
    boxes = torch.tensor([[0.5, 0.5, 0.2, 0.1]])
    targets = fastdetr.Targets.from_list([{"labels": torch.tensor([7]), "boxes": boxes}])
    queries = denoising.draw(targets, num_classes=1000, budget=4000, label_noise=0.5, box_noise=0.4)
    centre, size = queries.box_logits[0].sigmoid().chunk(2, -1)
    moves = (centre - size / 2 - torch.tensor([0.4, 0.45])) / (0.4 * boxes[0, 2:] / 2)
    positive, negative = moves.abs().chunk(2)
    assert [*positive.aminmax(), *negative.aminmax()] == pytest.approx([0, 1, 1, 2], abs=0.01)
    assert (moves > 0).float().mean() == pytest.approx(0.5, abs=0.02)
    assert (queries.labels != 7).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("family", CASES)
def test_new_classes_and_queries_keep_the_rows_that_still_apply(family, folder_of, model_of):
    old = model_of(family)
    new = fastdetr.from_pretrained(folder_of(family), class_names=["dog", "new", "cat"], num_queries=14)
    known = old.state_dict()
    changed = {key: rows for key, rows in new.state_dict().items() if not torch.equal(rows, known[key])}
    heads = [key for key in changed if new.is_class_head(key)]
    assert len(heads) >= (7 if family in REAL_TIME else 2)
    for key, rows in changed.items():
        if key in heads:
            assert torch.equal(rows[[0, 2]], known[key][[2, 0]])
            assert len(rows) == 3 or torch.equal(rows[-1], known[key][-1])  # no object, or padding
        elif family in ("lw_detr", "rf_detr"):
            assert torch.equal(rows[14:26], known[key][12:24])  # the second group
        else:
            assert torch.equal(rows[..., :-2, :], known[key])
    assert new(torch.randn(1, 3, SIZE, SIZE))["pred_boxes"].shape == (1, 14, 4)


@pytest.mark.parametrize("family", CASES)
def test_the_backbone_has_its_own_rate_and_the_heads_stay_in_fp32(family, model_of):
    model = model_of(family)
    groups = parameter_groups(model, completed(TrainConfig(model=family, lr=1.0, lr_backbone=1e-3)), False)
    slow = {parameter for group in groups if group.rate <= 1e-3 for parameter in group.parameters}
    body = model.backbone_body().model if family == "deimv2" else model.backbone_body()
    assert slow == set(body.parameters())
    batch = collate([torch.randint(256, (3, SIZE, SIZE), dtype=torch.uint8)], [{}], [], [], grid=None)
    outputs = fastdetr.Predictor(model, device="cpu", precision="bf16").infer(batch)
    assert all(value.dtype == torch.float32 and value.isfinite().all() for value in outputs.values())


def test_anchors_do_not_move_under_autocast(folder_of):
    model = fastdetr.from_pretrained(folder_of("d_fine"), image_size=96).network.model
    model.enc_bbox_head.layers[-1].weight.data.zero_()
    pixels = torch.randn(1, 3, 96, 96)
    with torch.autocast("cpu", torch.bfloat16):
        proposals = model(pixels).enc_outputs_coord_logits
    assert torch.equal(proposals, model(pixels).enc_outputs_coord_logits)


def test_a_shared_head_that_is_stored_once_is_loaded(tmp_path):
    network = seeded_network("deimv2")
    network.save_pretrained(tmp_path)
    torch.testing.assert_close(fastdetr.from_pretrained(tmp_path).network.state_dict(), network.state_dict())


def test_heads_that_a_checkpoint_keeps_apart_stay_apart(tmp_path):
    two_stages = dict(two_stage=True, with_box_refine=True, two_stage_num_proposals=10)
    network = seeded_network("deformable_detr", **two_stages)
    for head in network.class_embed:
        head.weight = torch.nn.Parameter(torch.randn_like(head.weight) / 4)
    for own, other in zip(network.class_embed, network.model.decoder.class_embed, strict=True):
        other.weight = own.weight
    network.save_pretrained(tmp_path / "theirs")
    save_file({key: rows.clone() for key, rows in network.state_dict().items()}, tmp_path / "theirs/model.safetensors")
    processor_of("deformable_detr").save_pretrained(tmp_path / "theirs")
    expected = their_detections(tmp_path / "theirs", photo())
    fastdetr.from_pretrained(tmp_path / "theirs").save_pretrained(tmp_path / "ours")
    assert_same_detections(tmp_path / "ours", photo(), expected)

    model = fastdetr.from_pretrained(tmp_path / "ours", class_names=["new", "dog"])
    assert model.config.num_queries == 10
    assert torch.equal(model.network.class_embed[0].weight[1], network.class_embed[0].weight[2])
    assert torch.equal(model.network.model.decoder.class_embed[-1].weight[0], network.class_embed[-1].weight[0])


@pytest.mark.parametrize("family", ["d_fine", "rf_detr"])
def test_a_resumed_run_ends_as_an_unbroken_one(family, folder_of, data, tmp_path):
    settings = dict(data=data, weights=folder_of(family), device="cpu", batch_size=2, lr_drop=9, warmup_steps=0)
    settings["augmentation"] = "zoom" if family == "d_fine" else None
    Trainer(TrainConfig(output_dir=tmp_path / "whole", epochs=2, **settings)).fit()
    Trainer(TrainConfig(output_dir=tmp_path / "parts", epochs=1, **settings)).fit()
    Trainer(TrainConfig(resume=tmp_path / "parts", epochs=2, device="cpu")).fit()
    whole, parts = (load_file(tmp_path / name / "last/model.safetensors") for name in ("whole", "parts"))
    torch.testing.assert_close(parts, whole, atol=0, rtol=0)
    assert fastdetr.from_pretrained(tmp_path / "whole/best").config.names == list(DATA_NAMES)
    assert (tmp_path / "whole/curves.png").exists()


def test_two_ranks_train_with_live_norms_and_unused_heads(folder_of, data, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", "2", "--rdzv_backend", "c10d"]
    launcher += ["--rdzv_endpoint", "127.0.0.1:0", "--local_addr", "127.0.0.1", "-m", "fastdetr", "train"]
    flags = ["--data", data, "--weights", folder_of("d_fine"), "--output_dir", tmp_path, "--device", "cpu"]
    flags += ["--epochs", "2", "--batch_size", "2", "--no_aux_loss"]
    subprocess.run([*launcher, *flags], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    key = "model.encoder_input_proj.0.1.running_mean"
    trained = load_file(tmp_path / "best/model.safetensors")["network." + key]
    assert not torch.allclose(trained, load_file(folder_of("d_fine") / "model.safetensors")[key])


def test_a_crowded_image_lifts_the_processors_limit_on_detections(folder_of, data, tmp_path):
    model = fastdetr.from_pretrained(folder_of("conditional_detr"), top_k=1)
    assert len(fastdetr.Predictor(model, threshold=0, device="cpu")(photo())[0]["scores"]) == 1
    model.save_pretrained(tmp_path / "start")
    Trainer(
        TrainConfig(data=data, weights=tmp_path / "start", output_dir=tmp_path / "out", epochs=1, device="cpu")
    ).fit()
    assert len(fastdetr.Predictor(tmp_path / "out/best", threshold=0, device="cpu")(photo())[0]["scores"]) == 12


@pytest.mark.parametrize("family", ["rt_detr_v2", "yolos"])
def test_onnx_runtime_gives_the_same_predictions(family, model_of, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = model_of(family)
    export(model, "onnx", tmp_path / "model.onnx")
    images = torch.randn(3, 3, *(model.config.fixed_input_size or (80, 112)))
    given = {"images": images.numpy(), "mask": torch.zeros_like(images[:, 0], dtype=torch.bool).numpy()}
    actual = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, given)
    torch.testing.assert_close(list(map(torch.from_numpy, actual)), list(model(images).values()), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(hidden_dim=64), "hidden_dim cannot be set for a rt_detr_v2 model"),
        (dict(giou_loss_coef=1), "giou_loss_coef cannot be set"),
        (dict(image_size=80), "multiples of 32"),
        (dict(num_queries=100), "only 84 places"),
        (dict(masks=True), "has no mask head"),
        (dict(model="d_fine"), "d_fine cannot start from rt_detr_v2"),
        (dict(activation_checkpointing=True), "no activation checkpointing"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(settings, message, folder_of, data, tmp_path):
    config = TrainConfig(data=data, output_dir=tmp_path, weights=folder_of("rt_detr_v2"), device="cpu", **settings)
    with pytest.raises(ValueError, match=message):
        Trainer(config).fit()


def test_a_folder_that_lacks_weights_or_transformers_is_refused(tmp_path, monkeypatch):
    folder = write_network("yolos", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": 48}))
    with pytest.raises(ValueError, match="tensors that do not fit its config"):
        fastdetr.from_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    state = {key: rows.clone() for key, rows in load_file(folder / "model.safetensors").items() if "bbox" not in key}
    save_file(state, folder / "model.safetensors")
    with pytest.raises(ValueError, match="lacks 6 tensors"):
        fastdetr.from_pretrained(folder)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModuleNotFoundError, match=r"needs transformers: install fastdetr\[transformers\]"):
        fastdetr.from_pretrained(folder)
