"""ONNX export with any batch, height and width, checked against ONNX Runtime before it is kept."""

import copy
import importlib.util
import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.models.detr import SetPredictor
from fastdetr.runtime.files import replacing
from fastdetr.structures.nested import NestedTensor, outside

_LOGIT_TOLERANCE, _COORD_TOLERANCE = 1e-2, 1e-3


class _Flat(nn.Module):
    def __init__(self, model: SetPredictor) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(NestedTensor(images, mask))
        return outputs["pred_logits"], outputs[f"pred_{self.model.key}"]


def _example(*sizes: tuple[int, int]) -> tuple[Tensor, Tensor]:
    height, width = torch.tensor(sizes).amax(0).tolist()
    mask = outside(torch.tensor(sizes), height, width)
    return torch.randn(len(sizes), 3, height, width, generator=torch.Generator().manual_seed(0)) * ~mask[:, None], mask


@torch.no_grad()
def write(model: Detector, path: Path) -> None:
    """Inputs: normalised `images` [B, 3, H, W], and `mask` [B, H, W], True on the padding."""
    if not isinstance(model, SetPredictor) or model.config.masks:
        raise ValueError("ONNX export is for DETR without a mask head, and for LETR")
    for package in ("onnx", "onnxscript", "onnxruntime"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(f"ONNX export needs {package}: install fastdetr[onnx]")
    import onnxruntime

    flat = _Flat(copy.deepcopy(model).to("cpu", torch.float32)).eval()
    flat.model.fix_for_inference(torch.float32)
    axes = {"images": {0: "batch", 2: "height", 3: "width"}, "mask": {0: "batch", 1: "height", 2: "width"}}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(axes), "output_names": ["pred_logits", f"pred_{model.key}"]}
        program = torch.onnx.export(flat, _example((230, 170), (150, 330)), dynamic_shapes=axes, verbose=False, **names)  # type: ignore[arg-type]
    assert program is not None
    program.model.metadata_props["fastdetr"] = json.dumps(storage.stored_config(model.live_config()))
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths

    with replacing(path) as temporary:
        temporary.write_bytes(program.model_proto.SerializeToString())
        session = onnxruntime.InferenceSession(temporary, providers=["CPUExecutionProvider"])
        for inputs in (_example((256, 320)), _example((97, 200), (190, 130), (260, 75))):
            actual = session.run(None, {name: tensor.numpy() for name, tensor in zip(axes, inputs, strict=True)})
            for theirs, ours, tolerance in zip(
                actual, flat(*inputs), (_LOGIT_TOLERANCE, _COORD_TOLERANCE), strict=True
            ):
                if not (error := (torch.from_numpy(theirs) - ours).abs().max()) <= tolerance:
                    raise ValueError(
                        f"ONNX Runtime's outputs differ from the model's by {error:.3g}, so nothing was written"
                    )
