"""A family is its own class and record, and one registration."""

import pkgutil

import pytest
import torch
from helpers import TINY, tiny_model
from networks import CASES
from toy_data import NAMES, write_coco

import fastdetr
from fastdetr import TrainConfig, Trainer
from fastdetr.models.detr import DETR
from fastdetr.models.families import FAMILIES
from fastdetr.models.families.detr import ADAMW
from fastdetr.models.families.record import Family, ParameterGroup, Recipe, Scores
from fastdetr.models.postprocess import best_detections
from fastdetr.training.recipes import completed
from fastdetr.weights.export import export


class FocalDETR(DETR):
    def build_criterion(self, settings):
        matcher = fastdetr.HungarianMatcher(2, 5, 2, class_cost="focal")
        weights = {"loss_ce": 2, "loss_bbox": settings.bbox_loss_coef, "loss_giou": settings.giou_loss_coef}
        losses = ["labels", "boxes"]
        return fastdetr.SetCriterion(self.config.num_classes, matcher, weights, 0.1, losses, class_loss="focal")


FOCAL = Family(
    name="focal_detr",
    model_class=f"{__name__}:FocalDETR",
    scores=Scores("sigmoid"),
    class_heads=r"class_embed$",
    recipe=Recipe(ADAMW | {"epochs": 1, "lr": 1e-9, "ema": 0.9}),
    parameter_groups=(
        ParameterGroup("backbone", "lr_backbone"),
        ParameterGroup(r"norm\d?\.", factor=0.5, has_weight_decay=False),
    ),
)


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, FOCAL.name, FOCAL)


def test_a_new_family_fine_tunes_resumes_and_predicts(registered, tmp_path):
    start = tiny_model(architecture=FOCAL.name, num_classes=2, class_names=["red", "cat"], image_size=64)
    start.save_pretrained(tmp_path / "start")
    data = write_coco(tmp_path / "data", train=2, val=1)
    # The weights tell the family.
    Trainer(TrainConfig(data=data, output_dir=tmp_path / "out", weights=tmp_path / "start", device="cpu")).fit()
    Trainer(TrainConfig(resume=tmp_path / "out", epochs=2, device="cpu")).fit()

    model = fastdetr.from_pretrained(tmp_path / "out/last")
    assert isinstance(model, FocalDETR) and model.class_embed.out_features == len(NAMES)
    torch.testing.assert_close(model.class_embed.weight[NAMES.index("red")], start.class_embed.weight[0])
    checkpoint = torch.load(tmp_path / "out/last/checkpoint.pth", weights_only=False)
    assert checkpoint["averaged"] is not None
    assert checkpoint["lr_scheduler"]["base_lrs"] == pytest.approx([1e-9, 1e-10, 5e-10], rel=1e-6, abs=0)
    assert [group["weight_decay"] for group in checkpoint["optimizer"]["param_groups"]] == [1e-4, 1e-4, 0]
    (result,) = fastdetr.Predictor(model, threshold=0)(data / "val2017/1_00.png")
    assert result["boxes"].shape == (TINY["num_queries"], 4)
    with pytest.raises(ValueError, match="a focal_detr model cannot be exported as onnx"):
        export(model, "onnx", tmp_path / "model.onnx")


def test_a_setting_given_at_its_default_overrides_the_recipe(registered):
    assert completed(TrainConfig(model=FOCAL.name)).ema == 0.9
    assert completed(TrainConfig(model=FOCAL.name, ema=0).changed(seed=1)).ema == 0


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_scores_are_decoded_as_transformers_does(activation):
    from types import SimpleNamespace

    import transformers

    logits = 3 * torch.randn(2, 7, 4)
    boxes = torch.rand(2, 7, 4)
    sizes = [(60, 80), (90, 50)]
    processor, reading = {
        "softmax": (transformers.DetrImageProcessor(), Scores("softmax", background="last")),
        "sigmoid": (transformers.RTDetrImageProcessor(), Scores("sigmoid")),
    }[activation]
    theirs = processor.post_process_object_detection(SimpleNamespace(logits=logits, pred_boxes=boxes), 0.4, sizes)
    ours = best_detections({"pred_logits": logits, "pred_boxes": boxes}, sizes, reading, threshold=0.4)
    for own, other in zip(ours, theirs, strict=True):
        order = other["scores"].argsort(descending=True)
        torch.testing.assert_close({name: own[name] for name in other}, {name: other[name][order] for name in other})


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
def test_each_record_names_code_and_modules_that_exist(family):
    for name in filter(None, (family.mask_model_class, *family.readers, *family.writers.values())):
        assert pkgutil.resolve_name(name)
    assert completed(TrainConfig(model=family.name)).lr > 0
    if family.network is not None:  # test_networks.py builds those
        assert family.name in CASES
        return
    with torch.device("meta"):
        model = fastdetr.models.build(fastdetr.ModelConfig(architecture=family.name, num_classes=6, **TINY))
    heads = {key: tensor for key, tensor in model.state_dict().items() if model.is_class_head(key)}
    assert heads and all(len(model.by_class(key, rows, 6)[family.scores.objects]) == 6 for key, rows in heads.items())


def test_a_fine_letr_from_a_coarse_one_follows_classes_by_name(tmp_path):
    coarse = tiny_model(architecture="letr_coarse", class_names=["a", "b", "c"])
    coarse.save_pretrained(tmp_path)
    fine = fastdetr.from_pretrained(tmp_path, architecture="letr_fine", class_names=["c", "a"])
    for head in (fine.class_embed, fine.letr.class_embed):
        torch.testing.assert_close(head.weight, coarse.class_embed.weight[[2, 0, 3]])
