"""ImageNet weights for a backbone."""

import os

import torchvision

from fastdetr.models.detector import Detector
from fastdetr.runtime.log import logger
from fastdetr.weights.tensors import load_exactly, locate, read_file, state_of


def load_backbone(model: Detector, source: str | os.PathLike[str] | None = None) -> None:
    """Loads ImageNet weights into a model's backbone.

    `source` is a Hub id or a file with torchvision's keys, or "none" to load nothing. By default it is the paper's.
    """
    name = model.config.backbone
    if source == "none" or (source is None and name == "custom"):
        return
    if model.family.network is not None:
        raise ValueError(
            f"a {model.family.name} model starts from a whole detector, so give weights: a Hub id or a folder; "
            "or give backbone_weights none, for random ones"
        )
    try:
        path = locate(source or torchvision.models.get_model_weights(name)["IMAGENET1K_V1"].url)
    except OSError as error:
        if source is not None:
            raise
        source = f"timm/{name}.a1_in1k"
        logger.warning(f"{error}; taking the ImageNet weights {source} from the Hub instead (see backbone_weights)")
        path = locate(source)
    parts = dict(model.backbone_body().named_children())
    unused = tuple(f"{part}." for part in ("fc", "layer4") if part not in parts)
    state = {key: tensor for key, tensor in state_of(read_file(path)).items() if not key.startswith(unused)}
    load_exactly(model.backbone_body(), state, source or path)
