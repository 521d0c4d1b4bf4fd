"""DETR, with or without its mask head."""

from fastdetr.config import DEFAULT_WEIGHTS
from fastdetr.models.families.record import Family, Recipe, Scores

ADAMW = {
    "optimizer": "adamw",
    "lr": 1e-4,
    "weight_decay": 1e-4,
    "clip_max_norm": 0.1,
    "batch_size": 2,
    "augmentation": "full",
}

DETR = Family(
    name="detr",
    model_class="fastdetr.models.detr:DETR",
    mask_model_class="fastdetr.models.segmentation:DETRsegm",
    takes_own_backbone=True,
    scores=Scores("softmax", background="last"),
    class_heads=r"class_embed$",
    query_embeddings=r"query_embed$",
    recipe=Recipe(
        ADAMW | {"epochs": 30, "dropout": 0.1},
        weights=DEFAULT_WEIGHTS,
        backbone_factor=0.3,
        class_head_factor=10,
        short_run={"augmentation": "flips", "dropout": 0.0},
    ),
    paper_recipe=Recipe(
        ADAMW | {"epochs": 300, "lr_drop": 200, "warmup_steps": 0, "lr_backbone": 1e-5}, logs_validation_losses=True
    ),
    readers=("fastdetr.weights.original", "fastdetr.weights.transformers_format"),
    writers={
        "detr": "fastdetr.weights.original:write",
        "onnx": "fastdetr.weights.onnx_format:write",
        "transformers": "fastdetr.weights.transformers_format:write",
    },
)
