"""Workloads for each kind of detector, from pixels to detections."""

import functools
from pathlib import Path

import torch

from fastdetr.bench.seeded import INFERENCE_KERNELS, random_pixels, seeded_model
from fastdetr.bench.workload import OURS, Case, Workload
from fastdetr.config import ModelConfig
from fastdetr.inference.predictor import Predictor
from fastdetr.models.detector import Detector
from fastdetr.models.families import FAMILIES
from fastdetr.runtime.backends import backend
from fastdetr.weights.pretrained import family_of_weights, from_pretrained

USUAL = ("detr", "faster_rcnn", "retinanet", "fast_rcnn", "rcnn")
_COMPARED_DETECTIONS = 10
_DEFORMABLE = ("rt_detr", "rt_detr_v2", "d_fine", "deimv2", "lw_detr", "rf_detr", "deformable_detr")
_KERNELS = {"detr": INFERENCE_KERNELS, **dict.fromkeys(_DEFORMABLE, ("deformable_attention",))}


def _model(name: str, device: torch.device) -> Detector:
    """A family's usual model with seeded weights, or else the model that `name` holds."""
    if name not in FAMILIES:
        return from_pretrained(name)
    model = seeded_model(ModelConfig(architecture=name, **FAMILIES[name].model_settings), device)
    for key, tensor in model.state_dict().items():  # or there would be no detections to sort, suppress and check
        if model.is_class_head(key) and key.endswith("bias"):
            model.by_class(key, tensor, model.config.num_classes)[1] += 4
    return model


def _case(name: str, device: torch.device) -> Case:
    """Selective search is cached after the first call, and not counted."""
    image = random_pixels((480, 640))
    model = _model(name, device)

    def detect(precision: str = "auto") -> functools.partial:
        return functools.partial(Predictor(model, device=device, precision=precision, threshold=0), image)

    def check() -> None:
        (ours,) = detect()()
        with backend("reference"):
            (expected,) = detect("fp32")()
        if len(expected["scores"]) < min(_COMPARED_DETECTIONS, model.config.num_queries):
            raise AssertionError("the reference has too few detections to compare")
        best_scores = [result["scores"][:_COMPARED_DETECTIONS] for result in (ours, expected)]
        torch.testing.assert_close(*best_scores, rtol=5e-2 if device.type == "cuda" else 1e-3, atol=0)

    return Case({OURS: detect}, check, is_one_op=False)


def workload(name: str) -> Workload:
    """The workload of a model family, or of the weights at a Hub id, folder or file."""
    if name not in FAMILIES and "/" not in name and not Path(name).exists():
        raise ValueError(f"model must be all, a Hub id, a path, or one of {', '.join(FAMILIES)}; got {name!r}")
    family = name if name in FAMILIES else family_of_weights(name)
    return Workload("detector", name, functools.partial(_case, name), _KERNELS.get(family, ()))
