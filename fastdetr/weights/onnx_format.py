"""ONNX export with any batch, and any size that the model takes, checked against ONNX Runtime before it is kept."""

import importlib.util
import json
import logging
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdetr.config import Size
from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.runtime.files import replacing
from fastdetr.structures.nested import NestedTensor, outside

_LOGIT_TOLERANCE = 1e-2
_COORD_TOLERANCE = 1e-3
# transformers' networks choose their queries by rank, so a near tie lets rounding change a few.
_SHARE_OF_CHOSEN_QUERIES = 0.9
_WITHOUT_ASSERTIONS = {"TRANSFORMERS_DISABLE_TORCH_CHECK": "1"}  # ONNX has no op for them
_AXES = {"images": {0: "batch", 2: "height", 3: "width"}, "mask": {0: "batch", 1: "height", 2: "width"}}
_BATCH_AXES = {name: {0: "batch"} for name in _AXES}
# The sizes of the images in one batch to trace, and in others to check.
_TRACED_BATCH = [(230, 170), (150, 330)]
_CHECKED_BATCHES = ([(256, 320)], [(97, 200), (190, 130), (260, 75)])


class _KeepingSizesOpen(TorchFunctionMode):
    """Deformable DETR passes sizes to `linspace` and `as_tensor`, which would fix them at the traced ones."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is torch.linspace:
            start, end, count = args
            return start + torch.arange(count, **kwargs) * (end - start) / torch.sym_max(count - 1, 1)
        if func is torch.as_tensor and isinstance(args[0], list):
            return torch.tensor(*args, **kwargs)
        return func(*args, **kwargs)


class _TensorsInAndOut(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        with _KeepingSizesOpen():
            outputs = self.model(NestedTensor(images, mask))
        return outputs["pred_logits"], outputs[f"pred_{self.model.key}"]


@torch.no_grad()
def write(model: Detector, path: Path) -> None:
    """Writes a graph from normalised `images` [B, 3, H, W] and their padding `mask` [B, H, W] to the predictions."""
    if model.config.masks:
        raise ValueError("a model with a mask head cannot be exported as onnx")
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"ONNX export needs {package}: install fastdetr[onnx]")

    network = _TensorsInAndOut(model.exportable()).eval()
    has_one_size = model.family.network is not None and model.config.fixed_input_size is not None
    size = model.config.fixed_input_size if has_one_size else None
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), mock.patch.dict(os.environ, _WITHOUT_ASSERTIONS):
        program = torch.onnx.export(
            network,
            _example(_TRACED_BATCH, size),
            input_names=list(_AXES),
            output_names=["pred_logits", f"pred_{model.key}"],
            dynamic_shapes=_AXES if size is None else _BATCH_AXES,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["fastdetr"] = json.dumps(storage.stored_config(model.live_config()))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths

    with replacing(path) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
        _check(temporary, network, size)


def _check(path: Path, network: _TensorsInAndOut, size: Size | None) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    share = 1 if network.model.family.network is None else _SHARE_OF_CHOSEN_QUERIES
    for sizes in _CHECKED_BATCHES:
        images, mask = _example(sizes, size)
        actual = session.run(None, {"images": images.numpy(), "mask": mask.numpy()})
        expected = network(images, mask)
        for theirs, ours, tolerance in zip(actual, expected, (_LOGIT_TOLERANCE, _COORD_TOLERANCE), strict=True):
            error = (torch.from_numpy(theirs) - ours).abs().amax(-1).quantile(share)
            if not error <= tolerance:
                raise ValueError(
                    f"ONNX Runtime's outputs differ from the model's by {error:.3g}, so nothing was written"
                )


def _example(sizes: list[Size], only_size: Size | None) -> tuple[Tensor, Tensor]:
    if only_size is not None:
        sizes = [only_size] * len(sizes)
    height, width = torch.tensor(sizes).amax(0).tolist()
    mask = outside(torch.tensor(sizes), height, width)
    images = torch.randn(len(sizes), 3, height, width, generator=torch.Generator().manual_seed(0))
    return images * ~mask[:, None], mask
