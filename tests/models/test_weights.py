import argparse
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import TINY, tiny_model

import fastdetr
from fastdetr import NestedTensor, from_pretrained
from fastdetr.cli import main
from fastdetr.weights.tensors import locate

ROOT = Path(__file__).parents[2]
MASKS = dict(masks=True, hidden_dim=128, nheads=8, backbone="resnet50")


def export(source, kind, output):
    assert main(["export", "--weights", str(source), "--format", kind, "--output", str(output)]) == 0
    return output


def assert_same_model(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert loaded.config == model.config


@pytest.mark.parametrize(
    "settings",
    [
        dict(class_names=["<b>", "$x$", "../é"], class_ids=["a", "b", "c"], image_size=300),
        MASKS,
        dict(architecture="letr_fine"),
        dict(pre_norm=True, position_embedding="learned"),
    ],
    ids=str,
)
def test_our_folder_and_the_original_file_keep_everything(tmp_path, settings):
    model = tiny_model(**settings)
    model.save_pretrained(tmp_path / "ours")
    assert_same_model(from_pretrained(tmp_path / "ours"), model)
    assert_same_model(from_pretrained(export(tmp_path / "ours", "detr", tmp_path / "model.pth")), model)


def test_format_version_1_stays_readable(tmp_path):
    """A config as release 0.1 writes it. Later versions must open it, or migrate it."""
    model = tiny_model()
    model.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(Path(__file__).with_name("config_v1.json").read_text())
    assert_same_model(from_pretrained(tmp_path), model)
    (tmp_path / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="format version 99"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    "settings",
    [dict(class_names=["a", "b", "c"], position_embedding="learned"), dict(backbone="resnet50", dilation=True), MASKS],
    ids=str,
)
def test_to_transformers_and_back(tmp_path, settings):
    import transformers

    model, image = tiny_model(**settings, aux_loss=False).eval(), torch.randn(1, 3, 70, 90)
    model.save_pretrained(tmp_path / "ours")
    kind = transformers.DetrForSegmentation if model.config.masks else transformers.DetrForObjectDetection
    theirs = kind.from_pretrained(export(tmp_path / "ours", "transformers", tmp_path / "exported"))
    ours, expected = model(image), theirs(image)
    for name, values in expected.items():
        if f"pred_{name.removeprefix('pred_')}" in ours:
            torch.testing.assert_close(ours[f"pred_{name.removeprefix('pred_')}"], values, atol=1e-3, rtol=1e-3)
    for original_format in (True, False):
        theirs.save_pretrained(tmp_path / "back", save_original_format=original_format)
        assert_same_model(from_pretrained(tmp_path / "back"), model)


@pytest.mark.parametrize("auxiliary_loss", [False, True])
def test_a_model_made_in_transformers_keeps_its_outputs_even_padded(tmp_path, auxiliary_loss):
    import transformers

    backbone = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], out_features=["stage4"]
    )
    sizes = dict(d_model=32, encoder_layers=1, decoder_layers=3, encoder_ffn_dim=64, decoder_ffn_dim=64, init_std=0.3)
    theirs = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=backbone, auxiliary_loss=auxiliary_loss, **sizes)
    ).eval()
    theirs.model.decoder.layernorm.weight.data.uniform_(0.5, 2)
    theirs.save_pretrained(tmp_path)
    batch = NestedTensor.from_list([torch.randn(3, 70, 130) / 50, torch.randn(3, 100, 60) / 50])
    ours = from_pretrained(tmp_path, isolate_padding=False)(batch)
    torch.testing.assert_close(ours["pred_logits"], theirs(batch.tensors, ~batch.mask).logits, atol=1e-3, rtol=1e-3)


def test_a_bare_file_takes_what_it_cannot_tell_from_its_name_or_overrides_and_says_so(tmp_path, caplog):
    state = tiny_model(backbone="resnet50").state_dict()
    for name in ("plain.pth", "r50-dc5.pth"):
        torch.save({"model": {f"module.{key}": value for key, value in state.items()}}, tmp_path / name)
    assert from_pretrained(tmp_path / "r50-dc5.pth").config.dilation and "dilation=True, nheads=8" in caplog.text
    config = from_pretrained(tmp_path / "plain.pth", nheads=2).config
    assert (config.dilation, config.nheads, config.dec_layers) == (False, 2, 2)


def test_an_older_letr_file_is_recognised(tmp_path):
    state = tiny_model(architecture="letr_coarse", num_queries=1000, num_classes=1).state_dict()
    torch.save(
        {"model": {key.replace("lines_embed", "bbox_embed"): value for key, value in state.items()}},
        tmp_path / "old.pth",
    )
    config = from_pretrained(tmp_path / "old.pth").config
    assert (config.architecture, config.image_size) == ("letr_coarse", 1100)


def test_a_pickle_that_runs_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": MakesAFolder()}, tmp_path / "model.pth")
    with pytest.raises(ValueError, match="was refused"):
        from_pretrained(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


def test_bad_sources_and_settings_are_named(tmp_path):
    tiny_model().save_pretrained(tmp_path / "ours")
    torch.save({"weight": torch.zeros(9999)}, tmp_path / "other.pth")
    (tmp_path / "cut.pth").write_bytes((tmp_path / "other.pth").read_bytes()[:999])
    for source, overrides, message in [
        ("missing.pth", {}, "no weights at"),
        ("", {}, "holds no model.safetensors"),
        ("other.pth", {}, "not a checkpoint of a model that fastdetr reads"),
        ("cut.pth", {}, "damaged"),
        ("ours", {"querys": 3}, "unknown model setting 'querys'"),
        ("ours", {"hidden_dim": 64}, "in the weights, but"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            from_pretrained(tmp_path / source, **overrides)


def test_build_model_takes_the_originals_flags_and_an_imagenet_file(tmp_path):
    import torchvision

    resnet = torchvision.models.resnet18()
    torch.save(resnet.state_dict(), tmp_path / "resnet.pth")
    flags = TINY | dict(
        hidden_dim=128, nheads=8, masks=True, dataset_file="coco_panoptic", bbox_loss_coef=3, frozen_weights="detr.pth"
    )
    model, criterion, postprocessors = fastdetr.build_model(
        argparse.Namespace(**flags, backbone_weights=tmp_path / "resnet.pth")
    )
    assert torch.equal(model.detr.backbone[0].body.layer4[1].conv2.weight, resnet.layer4[1].conv2.weight)
    assert list(postprocessors) == ["bbox", "segm", "panoptic"] and criterion.weight_dict["loss_bbox_0"] == 3
    assert criterion.num_classes == 250 and not any(p.requires_grad for p in model.detr.parameters())


def test_build_model_counts_the_padding_as_the_original_does_unless_asked():
    from torchvision.ops import sigmoid_focal_loss

    flags = TINY | dict(hidden_dim=128, nheads=8, masks=True, backbone_weights="none")
    images = [torch.randn(3, 40, 90), torch.randn(3, 70, 50)]
    targets = [
        {"labels": torch.tensor([1]), "boxes": torch.full((1, 4), 0.4), "masks": image[:1] > 0} for image in images
    ]
    ours, _, _ = fastdetr.build_model(argparse.Namespace(**flags, isolate_padding=True))
    model, criterion, _ = fastdetr.build_model(argparse.Namespace(**flags))
    assert ours.config.isolate_padding and not model.config.isolate_padding

    outputs = model(images)
    matched = torch.cat([queries for queries, _ in criterion.matcher(outputs, targets)])
    logits = torch.nn.functional.interpolate(outputs["pred_masks"][[0, 1], matched, None], (70, 90), mode="bilinear")
    truth = NestedTensor.from_list([target["masks"].float() for target in targets]).tensors
    expected = sigmoid_focal_loss(logits, truth, reduction="mean")
    torch.testing.assert_close(criterion(outputs, targets)["loss_mask"], expected)


@pytest.mark.parametrize("settings", [{}, dict(architecture="letr_coarse", position_embedding="learned")], ids=str)
def test_onnx_takes_any_batch_and_size_with_a_mask(tmp_path, settings):
    import onnxruntime

    model = tiny_model(**settings, dec_layers=1).eval()
    model.save_pretrained(tmp_path)
    session = onnxruntime.InferenceSession(export(tmp_path, "onnx", tmp_path / "model.onnx"))
    for sizes in [[(33, 31)], [(70, 161), (129, 50), (64, 64), (20, 90)]]:
        batch = NestedTensor.from_list([torch.randn(3, *size) for size in sizes])
        logits, _ = session.run(None, {"images": batch.tensors.numpy(), "mask": batch.mask.numpy()})
        np.testing.assert_allclose(logits, model(batch)["pred_logits"].detach(), atol=1e-3)
    assert json.loads(session.get_modelmeta().custom_metadata_map["fastdetr"])["num_classes"] == 3


def test_hubconf_works_from_a_zip_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "main.zip", "w") as archive:
        for path in [ROOT / "hubconf.py", *(ROOT / "kernels").glob("*.*"), *(ROOT / "fastdetr").rglob("*.py*")]:
            if path.suffix != ".pyc" and "fastdetr/kernels" not in path.as_posix():
                archive.write(path, path.relative_to(ROOT))
        archive.writestr("fastdetr/kernels", "../kernels")
        archive.extractall(tmp_path / "repo")
    code = """
import sys, torch
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder).lower()]
options = dict(source="local", return_postprocessor=True, backbone_weights="none")
model, postprocess = torch.hub.load("repo", "detr_resnet101_dc5", num_classes=4, **options)
import fastdetr, fastdetr.kernels.attention
assert "repo" in fastdetr.kernels.attention.__file__
assert fastdetr.kernels.attention.tiling("set_loss", torch.device("cpu"))
print(postprocess(model(torch.zeros(1, 3, 64, 64)), torch.tensor([[64, 64]]))[0]["boxes"].shape)
print(torch.hub.load("repo", "detr_resnet50_panoptic", threshold=0.7, **options)[1].threshold)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "torch.Size([100, 4])\n0.7\n"
    )


def test_a_checkpoint_whose_args_hold_paths_is_loaded(tmp_path):
    model = tiny_model()
    args = argparse.Namespace(output_dir=Path("jobs/12"), nheads=2, dilation=False, aux_loss=True)
    torch.save({"model": model.state_dict(), "args": args}, tmp_path / "checkpoint.pth")
    assert_same_model(from_pretrained(tmp_path / "checkpoint.pth"), model)


def test_two_urls_that_end_in_one_file_name_are_cached_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda url, path, checksum: Path(path).write_text(url))
    urls = [f"https://models.invalid/{run}/checkpoint.pth" for run in ("a", "b")]
    assert [locate(url).read_text() for url in urls] == urls
