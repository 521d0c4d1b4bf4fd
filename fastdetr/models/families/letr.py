"""LETR's two models for line segments, and the stages that train them."""

import dataclasses

from fastdetr.config import DEFAULT_WEIGHTS, LETR_SETTINGS
from fastdetr.models.families.detr import ADAMW, DETR
from fastdetr.models.families.record import Family, Recipe, Stage

_COARSE = Family(
    name="letr_coarse",
    model_class="fastdetr.models.letr:CoarseLETR",
    model_settings=LETR_SETTINGS,
    key="lines",
    scores=DETR.scores,
    class_heads=DETR.class_heads,
    query_embeddings=DETR.query_embeddings,
    recipe=Recipe(ADAMW | {"epochs": 100}, weights=DEFAULT_WEIGHTS),
    starts_from=(DETR.name,),
    readers=("fastdetr.weights.original",),
    writers={name: DETR.writers[name] for name in ("detr", "onnx")},
)
_FINE = dataclasses.replace(
    _COARSE,
    name="letr_fine",
    model_class="fastdetr.models.letr:FineLETR",
    recipe=Recipe(_COARSE.recipe.settings),
    starts_from=(_COARSE.name,),
)
FAMILIES = (_COARSE, _FINE)

# In the proportions of its paper's 500, 325 and 25 epochs.
STAGES = (
    Stage("coarse", _COARSE.name, settings={}),
    Stage("fine", _FINE.name, settings={}, epochs_factor=0.65),
    Stage("focal", _FINE.name, settings={"class_loss": "softmax_focal"}, epochs_factor=0.05, lr_divisor=10),
)
