"""Workloads for each kind of detector, from pixels to detections."""

import functools

import torch

from fastdetr.bench.seeded import INFERENCE_KERNELS, random_pixels, seeded_model
from fastdetr.bench.workload import OURS, Case, Workload
from fastdetr.config import ModelConfig
from fastdetr.inference.predictor import Predictor
from fastdetr.runtime.backends import backend

USUAL = ("detr", "faster_rcnn", "retinanet", "fast_rcnn", "rcnn")
_COMPARED_DETECTIONS = 10


def _case(name: str, device: torch.device) -> Case:
    """Selective search is cached after the first call, and not counted."""
    image = random_pixels((480, 640))
    model = seeded_model(ModelConfig(architecture=name), device)
    for key, tensor in model.state_dict().items():  # or there would be no detections to sort, suppress and check
        if model.is_class_head(key) and key.endswith("bias"):
            model.by_class(key, tensor, model.config.num_classes)[1] += 4

    def detect(precision: str = "auto") -> functools.partial:
        return functools.partial(Predictor(model, device=device, precision=precision, threshold=0), image)

    def check() -> None:
        (ours,) = detect()()
        with backend("reference"):
            (expected,) = detect("fp32")()
        if len(expected["scores"]) < _COMPARED_DETECTIONS:
            raise AssertionError("the reference has too few detections to compare")
        best_scores = [result["scores"][:_COMPARED_DETECTIONS] for result in (ours, expected)]
        torch.testing.assert_close(*best_scores, rtol=5e-2 if device.type == "cuda" else 1e-3, atol=0)

    return Case({OURS: detect}, check, is_one_op=False)


def workload(name: str) -> Workload:
    """The workload of one model family."""
    return Workload("detector", name, functools.partial(_case, name), INFERENCE_KERNELS if name == "detr" else ())
