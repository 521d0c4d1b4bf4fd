"""ONNX export with any batch, height and width, checked against ONNX Runtime before it is kept."""

import copy
import importlib.util
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fastdetr.config import Size
from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.runtime.files import replacing
from fastdetr.structures.nested import NestedTensor, outside

_LOGIT_TOLERANCE = 1e-2
_COORD_TOLERANCE = 1e-3
_AXES = {"images": {0: "batch", 2: "height", 3: "width"}, "mask": {0: "batch", 1: "height", 2: "width"}}
# The sizes of the images in one batch to trace, and in others to check.
_TRACED_BATCH = [(230, 170), (150, 330)]
_CHECKED_BATCHES = ([(256, 320)], [(97, 200), (190, 130), (260, 75)])


class _TensorsInAndOut(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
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

    network = _TensorsInAndOut(copy.deepcopy(model).to("cpu", torch.float32)).eval()
    network.model.fix_for_inference(torch.float32)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            _example(_TRACED_BATCH),
            input_names=list(_AXES),
            output_names=["pred_logits", f"pred_{model.key}"],
            dynamic_shapes=_AXES,
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["fastdetr"] = json.dumps(storage.stored_config(model.live_config()))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths

    with replacing(path) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
        _check(temporary, network)


def _check(path: Path, network: _TensorsInAndOut) -> None:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for sizes in _CHECKED_BATCHES:
        images, mask = _example(sizes)
        actual = session.run(None, {"images": images.numpy(), "mask": mask.numpy()})
        expected = network(images, mask)
        for theirs, ours, tolerance in zip(actual, expected, (_LOGIT_TOLERANCE, _COORD_TOLERANCE), strict=True):
            error = (torch.from_numpy(theirs) - ours).abs().max()
            if not error <= tolerance:
                raise ValueError(
                    f"ONNX Runtime's outputs differ from the model's by {error:.3g}, so nothing was written"
                )


def _example(sizes: list[Size]) -> tuple[Tensor, Tensor]:
    height, width = torch.tensor(sizes).amax(0).tolist()
    mask = outside(torch.tensor(sizes), height, width)
    images = torch.randn(len(sizes), 3, height, width, generator=torch.Generator().manual_seed(0))
    return images * ~mask[:, None], mask
