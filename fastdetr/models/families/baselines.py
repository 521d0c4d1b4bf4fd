"""The detectors that DETR is judged against. Their rates are torchvision's, for 2 images in place of 16.

RetinaNet keeps the rate for 16: at an eighth of it, a small dataset's steps end before its scores leave their prior.
"""

import dataclasses

from fastdetr.models.families.record import Family, Recipe, Scores

_TORCHVISION = "https://download.pytorch.org/models/"
_SGD = {
    "optimizer": "sgd",
    "lr": 0.0025,
    "weight_decay": 1e-4,
    "clip_max_norm": 10,
    "batch_size": 2,
    "augmentation": "flips",
    "epochs": 26,
}

_FAST_RCNN = Family(
    name="fast_rcnn",
    model_class="fastdetr.models.baselines:FastRCNN",
    scores=Scores("softmax", background="first"),
    class_heads=r"box_predictor\.(cls_score|bbox_pred)$",
    recipe=Recipe(_SGD, backbone_factor=1),
)
_RCNN = dataclasses.replace(_FAST_RCNN, name="rcnn", model_class="fastdetr.models.baselines:RCNN")
_FASTER_RCNN = dataclasses.replace(
    _FAST_RCNN,
    name="faster_rcnn",
    model_class="fastdetr.models.baselines:FasterRCNN",
    recipe=Recipe(_SGD, weights=_TORCHVISION + "fasterrcnn_resnet50_fpn_coco-258fb6c6.pth", backbone_factor=1),
    readers=("fastdetr.weights.torchvision_format",),
)
_RETINANET = Family(
    name="retinanet",
    model_class="fastdetr.models.baselines:RetinaNet",
    scores=Scores("sigmoid", background="first"),  # torchvision's has that row, and never trains it to fire
    class_heads=r"classification_head\.cls_logits$",
    recipe=Recipe(
        _SGD | {"lr": 0.01}, weights=_TORCHVISION + "retinanet_resnet50_fpn_coco-eeacb38b.pth", backbone_factor=1
    ),
    readers=("fastdetr.weights.torchvision_format",),
)
FAMILIES = (_FASTER_RCNN, _RETINANET, _FAST_RCNN, _RCNN)
