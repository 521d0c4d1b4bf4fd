"""The detectors whose networks come from transformers. docs/training.md says where each recipe is from."""

import dataclasses

from fastdetr.models.families.detr import ADAMW
from fastdetr.models.families.record import Family, Network, ParameterGroup, Recipe, Scores

_DETECTORS = "fastdetr.integrations.detectors."
_FORMAT = "fastdetr.weights.transformers_networks"
_NORMS_AND_BIASES = r"(norm|\.bias$)"
_VIT_LAYERS = 12
_VIT_LAYER_DECAY = 0.8
_COMPONENT_DECAY = 0.7

_DEFORMABLE = Family(
    name="deformable_detr",
    model_class=_DETECTORS + "variants:DeformableDetector",
    model_settings={"num_queries": 300, "top_k": 100, "size_rounding": "transformers"},
    network=Network("deformable_detr", "DeformableDetr", backbone="model.backbone", box_heads=r"bbox_embed\."),
    scores=Scores("sigmoid"),
    class_heads=r"class_embed(\.\d+)?$",
    query_embeddings=r"query_position_embeddings$",
    recipe=Recipe(ADAMW | {"lr": 2e-4, "epochs": 50}, weights="SenseTime/deformable-detr"),
    parameter_groups=(
        ParameterGroup("backbone", "lr_backbone"),
        ParameterGroup("reference_points|sampling_offsets", factor=0.1),
    ),
    readers=(_FORMAT,),
    writers={"onnx": "fastdetr.weights.onnx_format:write", "transformers": _FORMAT + ":write"},
)
_CONDITIONAL = dataclasses.replace(
    _DEFORMABLE,
    name="conditional_detr",
    model_class=_DETECTORS + "detector:TransformersDetector",
    network=Network(
        "conditional_detr",
        "ConditionalDetr",
        backbone="model.backbone",
        box_heads=r"bbox_predictor\.|ref_point_head\.",
        switches_aux_loss=False,  # with it, each decoder layer gets another input
    ),
    class_heads=r"class_labels_classifier$",
    recipe=Recipe(ADAMW | {"epochs": 50}, weights="microsoft/conditional-detr-resnet-50"),
    parameter_groups=(ParameterGroup("backbone", "lr_backbone"),),
)
_DAB = dataclasses.replace(
    _CONDITIONAL,
    name="dab_detr",
    network=Network("dab-detr", "ConditionalDetr", backbone="model.backbone", box_heads=r"bbox_(predictor|embed)\."),
    class_heads=r"class_embed$",
    query_embeddings=r"query_refpoint_embeddings$",
    recipe=Recipe(ADAMW | {"epochs": 50}, weights="IDEA-Research/dab-detr-resnet-50"),
)
_YOLOS = dataclasses.replace(
    _CONDITIONAL,
    name="yolos",
    model_settings={"dropout": 0.0, "size_rounding": "transformers", "size_divisor": 16},
    network=Network(
        "yolos",
        "Yolos",
        backbone="vit.encoder",
        box_heads=r"bbox_predictor\.",
        num_queries="num_detection_tokens",
        dropout="hidden_dropout_prob",
        takes_mask=False,
        switches_aux_loss=False,  # it has no decoder
    ),
    scores=Scores("softmax", background="last"),
    class_heads=r"class_labels_classifier\.layers\.2$",
    query_embeddings=r"vit\.(embeddings|encoder\.interpolation)$",
    recipe=Recipe(ADAMW | {"lr": 2.5e-5, "epochs": 150}, weights="hustvl/yolos-tiny", backbone_factor=1),
    parameter_groups=(ParameterGroup(r"vit\.encoder", "lr_backbone"),),
)


def _vit_groups() -> tuple[ParameterGroup, ...]:
    """A layer of the backbone trains at 0.8 times the rate of the next. Norms, biases and gains do not decay."""
    backbone = r"backbone\.backbone\."
    depths = {backbone + "embeddings": 0}
    depths |= {backbone + rf"encoder\.layer\.{layer}\.": layer + 1 for layer in range(_VIT_LAYERS)}
    depths[backbone] = _VIT_LAYERS + 1
    groups = []
    for pattern, depth in depths.items():
        factor = _COMPONENT_DECAY**2 * _VIT_LAYER_DECAY ** (_VIT_LAYERS + 1 - depth)
        undecayed = rf"(?=.*(embeddings|norm|bias|gamma|lambda)){pattern}"
        groups.append(ParameterGroup(undecayed, "lr_backbone", factor, has_weight_decay=False))
        groups.append(ParameterGroup(pattern, "lr_backbone", factor))
    return (*groups, ParameterGroup(r"model\.decoder\.", factor=_COMPONENT_DECAY))


_SQUARE = {"resize": "stretch", "target_size": (640, 640), "num_queries": 300, "dropout": 0.0}
_VIT_RECIPE = ADAMW | {"batch_size": 4, "epochs": 100, "ema": 0.993}
_LW_DETR = dataclasses.replace(
    _DEFORMABLE,
    name="lw_detr",
    model_class=_DETECTORS + "variants:LwDetector",
    model_settings=_SQUARE | {"top_k": 100, "transformers_config": {"projector_scale_factors": [1.0]}},
    network=Network("lw_detr", "DeformableDetr", backbone="model.backbone.backbone", box_heads=r"bbox_embed\."),
    query_embeddings=r"(reference_point_embed|query_feat)$",
    recipe=Recipe(_VIT_RECIPE, weights="AnnaZhang/lwdetr_small_60e_coco", backbone_factor=1.5),
    parameter_groups=_vit_groups(),
)
_RF_DETR = dataclasses.replace(
    _LW_DETR,
    name="rf_detr",
    model_class=_DETECTORS + "variants:RfDetector",
    model_settings=_SQUARE | {"target_size": (560, 560), "antialias": False},
    network=Network("rf_detr", "RfDetr", backbone="model.backbone.backbone", box_heads=r"bbox_embed\."),
    recipe=Recipe(_VIT_RECIPE, weights="Roboflow/rf-detr-base", backbone_factor=1.5),
)

# The encoder's box head runs on every pixel, so only its last layer, which gives the offsets, is kept in fp32.
_REAL_TIME_NETWORK = Network(
    "rt_detr",
    "RTDetr",
    backbone="model.backbone",
    box_heads=r"bbox_embed\.|pre_bbox_head\.|enc_bbox_head\.layers\.2$|\.integral$",
    takes_mask=False,
)
_RT_DETR_RECIPE = Recipe(
    ADAMW | {"batch_size": 8, "epochs": 72, "ema": 0.9999, "augmentation": "zoom"},
    weights="PekingU/rtdetr_r18vd",
    short_run={"augmentation": "flips"},
)
_RT_DETR = dataclasses.replace(
    _DEFORMABLE,
    name="rt_detr",
    model_class=_DETECTORS + "real_time:RtDetector",
    model_settings=_SQUARE | {"mean": (0.0, 0.0, 0.0), "std": (1.0, 1.0, 1.0)},
    network=_REAL_TIME_NETWORK,
    class_heads=r"(class_embed\.\d+|enc_score_head|denoising_class_embed)$",
    query_embeddings=None,
    recipe=_RT_DETR_RECIPE,
    parameter_groups=(
        ParameterGroup("backbone.*norm", "lr_backbone", has_weight_decay=False),
        ParameterGroup("backbone", "lr_backbone"),
        ParameterGroup("norm", has_weight_decay=False),
    ),
)
_RT_DETR_V2 = dataclasses.replace(
    _RT_DETR,
    name="rt_detr_v2",
    model_class=_DETECTORS + "real_time:RtV2Detector",
    network=_REAL_TIME_NETWORK._replace(model_type="rt_detr_v2"),
    recipe=dataclasses.replace(_RT_DETR_RECIPE, weights="PekingU/rtdetr_v2_r18vd"),
)
_D_FINE_RECIPE = dataclasses.replace(
    _RT_DETR_RECIPE,
    settings={**_RT_DETR_RECIPE.settings, "lr": 2.5e-4, "weight_decay": 1.25e-4, "epochs": 64},
    weights="ustc-community/dfine-small-coco",
    backbone_factor=0.5,
)
_D_FINE = dataclasses.replace(
    _RT_DETR,
    name="d_fine",
    model_class=_DETECTORS + "real_time:DFineDetector",
    network=_REAL_TIME_NETWORK._replace(model_type="d_fine"),
    recipe=_D_FINE_RECIPE,
    parameter_groups=(
        ParameterGroup("backbone.*norm", "lr_backbone", has_weight_decay=False),
        ParameterGroup("backbone", "lr_backbone"),
        ParameterGroup(_NORMS_AND_BIASES, has_weight_decay=False),
    ),
)
_DEIM_BACKBONE = r"conv_encoder\.(model|backbone)\."
_DEIM_V2 = dataclasses.replace(
    _D_FINE,
    name="deimv2",
    model_class=_DETECTORS + "real_time:DeimDetector",
    network=_REAL_TIME_NETWORK._replace(model_type="deimv2", backbone="model.conv_encoder"),
    recipe=dataclasses.replace(_D_FINE_RECIPE, weights=None),
    parameter_groups=(
        ParameterGroup(_DEIM_BACKBONE + ".*norm", "lr_backbone", has_weight_decay=False),
        ParameterGroup(_DEIM_BACKBONE, "lr_backbone"),
        ParameterGroup(_NORMS_AND_BIASES, has_weight_decay=False),
    ),
)
FAMILIES = (_RT_DETR, _RT_DETR_V2, _D_FINE, _DEIM_V2, _LW_DETR, _RF_DETR, _DEFORMABLE, _CONDITIONAL, _DAB, _YOLOS)
