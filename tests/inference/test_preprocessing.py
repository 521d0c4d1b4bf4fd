"""A model's config says how its images are prepared. transformers' own processors are the oracle."""

import json
import random

import numpy as np
import pytest
import torch
from helpers import tiny_model
from PIL import Image
from toy_data import NAMES, write_coco

import fastdetr
from fastdetr import ModelConfig, Predictor
from fastdetr.cli import main
from fastdetr.data.augmentation import Augmentation, apply_to_boxes, apply_to_pixels, plan_for
from fastdetr.data.batching import collate
from fastdetr.models.detr import DETR
from fastdetr.weights import processors

CANVAS = dict(size={"max_height": 96, "max_width": 128}, do_pad=True, pad_size={"height": 96, "width": 128})
ON_CANVAS = dict(resize="fit", target_size=(96, 128), canvas=(96, 128))


def photo(width, height):
    coarse = np.random.default_rng(width).integers(256, size=(15, 20, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def export(source, kind, output):
    return main(["export", "--weights", str(source), "--format", kind, "--output", str(output)])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Detr", dict(do_resize=False)),
        ("Detr", dict(size={"height": 70, "width": 90}, resample=3)),
        ("Detr", dict(size={"max_height": 60, "max_width": 100}, resample=0)),
        ("Detr", dict(size=96, max_size=128, do_rescale=False)),
        ("Detr", CANVAS),
        ("ConditionalDetr", dict(CANVAS, size={"shortest_edge": 64, "longest_edge": 96}, rescale_factor=1 / 127.5)),
        ("DeformableDetr", dict(CANVAS, do_pad=False, image_mean=0.5, image_std=0.5)),
        ("RTDetr", dict(size={"height": 64, "width": 64})),
        ("RfDetr", dict(size={"height": 48, "width": 48})),
        ("Yolos", dict(size={"shortest_edge": 70, "longest_edge": 120})),
    ],
    ids=str,
)
def test_pixels_and_training_boxes_are_the_processors(tmp_path, family, settings):
    import transformers

    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    processor.save_pretrained(tmp_path)
    config, rng = ModelConfig(**processors.read(tmp_path)), random.Random(0)
    for width, height in [(300, 100), *((rng.randint(60, 250), rng.randint(60, 250)) for _ in range(12))]:
        image = photo(width, height)
        objects = [{"bbox": [10, 20, 30, 25], "category_id": 0, "area": 750, "iscrowd": 0}]
        theirs = processor(images=image, annotations={"image_id": 1, "annotations": objects}, return_tensors="pt")
        plan = plan_for((height, width), config)
        pixels = apply_to_pixels(torch.tensor(np.asarray(image)).permute(2, 0, 1), plan)
        batch = collate([pixels], [{}], [], [], grid=None, fixed_size=config.fixed_input_size)
        one_level = 1.01 / 255 / min(config.std)
        ours = batch.normalised(config.mean, config.std).tensors
        torch.testing.assert_close(ours, theirs["pixel_values"], atol=one_level, rtol=0)
        boxes, _ = apply_to_boxes(torch.tensor([[10.0, 20, 40, 45]]), plan)
        torch.testing.assert_close(boxes, theirs["labels"][0]["boxes"])


@pytest.mark.parametrize(
    "settings",
    [dict(resize="none"), dict(resize="stretch", target_size=(64, 96), interpolation="bicubic"), ON_CANVAS],
    ids=str,
)
def test_an_exported_model_finds_the_same_boxes_in_transformers_and_comes_back(tmp_path, settings):
    import transformers

    model, images = tiny_model(**settings, aux_loss=False).eval(), [photo(200, 100), photo(90, 160)]
    model.bbox_embed.layers[-1].weight.data *= 20
    model.save_pretrained(tmp_path / "ours")
    assert export(tmp_path / "ours", "transformers", tmp_path / "theirs") == 0
    assert fastdetr.from_pretrained(tmp_path / "theirs").config == model.config
    theirs = transformers.DetrForObjectDetection.from_pretrained(tmp_path / "theirs")
    processor = transformers.DetrImageProcessor.from_pretrained(tmp_path / "theirs")
    results = Predictor(tmp_path / "theirs", threshold=0, precision="fp32", batch_size=2)(images)
    for image, result, canvas_in_image in zip(images, results, [(150, 200), (160, 213.3)], strict=True):
        frame = canvas_in_image if "canvas" in settings else image.size[::-1]
        outputs = theirs(**processor(images=image, return_tensors="pt"))
        (expected,) = processor.post_process_object_detection(outputs, 0, [frame])
        order = expected["scores"].argsort(descending=True)
        torch.testing.assert_close(result["boxes"], expected["boxes"][order], atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ({"do_center_crop": True}, "do_center_crop"),
        ({"resample": 1}, "resample=1"),
        ({"size": {"area": 9}}, "size="),
        ({"image_processor_type": "CLIPImageProcessor"}, "image_processor_type is CLIP"),
    ],
)
def test_a_processor_setting_without_a_counterpart_is_refused_by_name(tmp_path, stored, named):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stored))
    with pytest.raises(ValueError, match=named):
        processors.read(tmp_path)


def test_an_export_that_would_lose_a_setting_is_refused(tmp_path, capsys):
    tiny_model(**ON_CANVAS, size_divisor=16).save_pretrained(tmp_path / "ours")
    for kind, named in [("transformers", "size_divisor=16"), ("detr", "canvas")]:
        assert export(tmp_path / "ours", kind, tmp_path / kind) == 1
        assert named in capsys.readouterr().err and not (tmp_path / kind).exists()


def test_only_new_preprocessing_raises_the_format_version(tmp_path):
    for version, settings in [(1, dict(image_size=300)), (2, dict(resize="stretch", target_size=(64, 96)))]:
        model = tiny_model(**settings)
        model.save_pretrained(tmp_path)
        assert json.loads((tmp_path / "config.json").read_text())["format_version"] == version
        assert fastdetr.from_pretrained(tmp_path).config == model.config


def test_image_size_scales_every_kind_of_preprocessing():
    halved = ModelConfig(**ON_CANVAS).changed(image_size=48)
    assert halved.target_size == halved.canvas == (48, 64) and halved.changed(image_size=48) == halved
    assert plan_for((100, 200), ModelConfig(resize="none").changed(image_size=50)).size == (42, 84)
    with pytest.raises(ValueError, match="target_size is needed"):
        ModelConfig(resize="stretch")
    with pytest.raises(ValueError, match=r"200x100 image .* does not fit the model's canvas of 128x96"):
        plan_for((100, 200), ModelConfig(resize="none", canvas=(96, 128)))


def test_random_crops_always_fit_a_wide_canvas():
    augmentation = Augmentation.named("full", ModelConfig(canvas=(800, 1333), size_rounding="transformers"))
    sizes = np.array([augmentation.plan((480, 640), random.Random(seed)).size for seed in range(300)])
    assert (sizes <= (800, 1333)).all() and len(np.unique(sizes, axis=0)) > 50


def test_masks_and_attention_maps_cover_the_image_and_not_its_canvas():
    model = tiny_model(**ON_CANVAS, masks=True, hidden_dim=128, nheads=8).eval()
    image = photo(128, 64)
    pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)
    batch = collate([pixels], [{}], [], [], grid=None, fixed_size=(96, 128))
    model.mask_head.out_lay.bias.data -= model(model.normalised(batch))["pred_masks"][..., :16, :].median()
    outputs = model(model.normalised(batch))
    expected = torch.nn.functional.interpolate(outputs["pred_masks"], (96, 128), mode="bilinear")[0, :, :64] > 0
    order = outputs["pred_logits"][0].softmax(1)[:, :-1].amax(1).argsort(descending=True)
    result = Predictor(model, threshold=0, device="cpu").attention(image, points=[(100, 50)])
    assert (result["masks"] != expected[order]).float().mean() < 0.02
    assert result["encoder_attention"].shape == (1, 2, 4)


def test_the_trainer_follows_the_starting_models_preprocessing(tmp_path, monkeypatch):
    losses, batches = DETR.losses, []
    monkeypatch.setattr(DETR, "losses", lambda self, batch, *more: batches.append(batch) or losses(self, batch, *more))
    tiny_model(**ON_CANVAS, class_names=NAMES).save_pretrained(tmp_path / "start")
    data = write_coco(tmp_path / "data", train=4, val=1)
    config = fastdetr.TrainConfig(data=data, output_dir=tmp_path / "out", weights=tmp_path / "start", epochs=1)
    fastdetr.Trainer(config).fit()
    assert fastdetr.from_pretrained(tmp_path / "out/best").config.canvas == (96, 128)
    assert len(batches) == 2
    for batch in batches:
        assert batch.pixels.shape[2:] == (96, 128)
        for pixels, target in zip(batch.pixels, batch.target_dicts(), strict=True):
            for label, (x, y, _, _) in zip(target["labels"][-1:], target["boxes"][-1:], strict=True):
                assert "bgr"[label] == "rgb"[pixels[:, int(96 * y), int(128 * x)].argmax()]
                assert pixels[:, int(96 * y), int(128 * x)].min() == 0  # the object's colour, and not grey
