"""transformers' DETR and Table Transformer folders, in both directions. This needs no transformers installed."""

import re
from collections.abc import Callable
from pathlib import Path

import torch

from fastdetr.config import Fields, ModelConfig
from fastdetr.models import storage
from fastdetr.models.detector import Detector
from fastdetr.runtime.files import JsonObject, write_json
from fastdetr.weights import processors
from fastdetr.weights.inferred import class_settings, resnet_name
from fastdetr.weights.source import WeightSource
from fastdetr.weights.tensors import State

_PRE_NORM = "table-transformer"  # the model_type of a pre-norm DETR
# Ours and theirs, in order. Theirs are spelt as on the Hub; "#" is a layer's number.
_NAMES = [
    ("backbone.0.body.", "model.backbone.conv_encoder.model."),
    ("backbone.1.row_embed.", "model.position_embedding.row_embeddings."),
    ("backbone.1.col_embed.", "model.position_embedding.column_embeddings."),
    ("input_proj.", "model.input_projection."),
    ("query_embed.", "model.query_position_embeddings."),
    ("class_embed.", "class_labels_classifier."),
    ("bbox_embed.", "bbox_predictor."),
    ("transformer.encoder.norm.", "model.encoder.layernorm."),
    ("transformer.decoder.norm.", "model.decoder.layernorm."),
    *[
        (f"transformer.{side}.layers.#.{ours}.", f"model.{side}.layers.#.{theirs}.")
        for side, last_norm in (("encoder", "norm2"), ("decoder", "norm3"))
        for ours, theirs in [
            (last_norm, "final_layer_norm"),
            ("norm1", "self_attn_layer_norm"),
            ("norm2", "encoder_attn_layer_norm"),
            ("self_attn", "self_attn"),
            ("multihead_attn", "encoder_attn"),
            ("linear1", "fc1"),
            ("linear2", "fc2"),
        ]
    ],
]
# Other spellings of theirs: newer versions' own, and their ResNet in place of timm's.
_SPELLINGS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"backbone\.model\.", "backbone.conv_encoder.model."),
    (r"backbone\.position_embedding\.", "position_embedding."),
    (r"\.o_proj\.", ".out_proj."),
    (r"\.mlp\.fc", ".fc"),
    (r"embedder\.embedder\.convolution", "conv1"),
    (r"embedder\.embedder\.normalization", "bn1"),
    (r"encoder\.stages\.(\d)\.layers", lambda match: f"layer{int(match[1]) + 1}"),
    (r"layer\.(\d)\.convolution", lambda match: f"conv{int(match[1]) + 1}"),
    (r"layer\.(\d)\.normalization", lambda match: f"bn{int(match[1]) + 1}"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    (r"(bbox_attention\.[qk])_proj", r"\1_linear"),
    (r"mask_head\.conv(\d)\.conv", r"mask_head.lay\1"),
    (r"mask_head\.conv(\d)\.norm", r"mask_head.gn\1"),
    (r"fpn_stages\.(\d)\.fpn_adapter", lambda match: f"adapter{int(match[1]) + 1}"),
    (r"fpn_stages\.(\d)\.refine\.conv", lambda match: f"lay{int(match[1]) + 3}"),
    (r"fpn_stages\.(\d)\.refine\.norm", lambda match: f"gn{int(match[1]) + 3}"),
    (r"output_conv", "out_lay"),
]
_SETTINGS = {
    "position_embedding": "position_embedding_type",
    "enc_layers": "encoder_layers",
    "dec_layers": "decoder_layers",
    "dim_feedforward": "decoder_ffn_dim",
    "hidden_dim": "d_model",
    "dropout": "dropout",
    "nheads": "decoder_attention_heads",
    "num_queries": "num_queries",
    "decoder_feeds_norm": "auxiliary_loss",
    # Ours alone; transformers keeps entries that it does not know.
    "class_ids": "class_ids",
    "stuff_classes": "stuff_classes",
    "size_rounding": "size_rounding",
}


def our_key(key: str) -> str:
    """Returns our name for a tensor of transformers' DETR, in any of its spellings."""
    for pattern, replacement in _SPELLINGS:
        key = re.sub(pattern, replacement, key)
    return _renamed(key, [(theirs, ours) for ours, theirs in _NAMES])


def _their_key(key: str) -> str:
    return _renamed(key, _NAMES)


def _renamed(key: str, names: list[tuple[str, str]]) -> str:
    for old, new in names:
        pattern = r"(?P<prefix>detr\.|)" + re.escape(old).replace(r"\#", r"(?P<layer>\d+)")
        if match := re.match(pattern, key):
            return match["prefix"] + new.replace("#", match.groupdict().get("layer", "")) + key[match.end() :]
    return key


def family_of(source: WeightSource) -> str | None:
    """Returns "detr" for a folder of transformers' DETR or Table Transformer."""
    return "detr" if source.config.get("model_type") in ("detr", _PRE_NORM) else None


def read(source: WeightSource, overrides: Fields) -> tuple[ModelConfig, State]:
    """Returns a folder's config, with its processor's settings, and its tensors under our keys."""
    theirs = source.config
    if reason := _unsupported(theirs):
        raise ValueError(f"cannot load {source.path}: {reason}")
    state = {our_key(key): tensor for key, tensor in source.state.items()}
    for key in [key for key in state if ".q_proj." in key]:
        parts = [state.pop(key.replace(".q_proj.", f".{letter}_proj.")) for letter in "qkv"]
        state[key.replace(".q_proj.", ".in_proj_")] = torch.cat(parts)
    masks = "mask_head.out_lay.weight" in state
    head = state.get("detr.class_embed.weight" if masks else "class_embed.weight")
    if head is None:
        raise ValueError(f"cannot load {source.path}: it has no detection heads")

    labels = [theirs.get("id2label", {}).get(str(index), f"LABEL_{index}") for index in range(len(head) - 1)]
    names = None if all(label.startswith("LABEL_") for label in labels) else labels
    settings = {ours: theirs[name] for ours, name in _SETTINGS.items() if name in theirs}
    dilation = bool(theirs.get("dilation"))
    if theirs.get("backbone_config"):  # transformers then ignores `dilation`
        dilation = theirs["backbone_config"].get("output_stride") == 16
    pre_norm = theirs["model_type"] == _PRE_NORM
    preprocessing = processors.read(source.path) if pre_norm else _preprocessing(source.path)
    flags = {**class_settings(len(labels), masks, names), **preprocessing, **settings, "pre_norm": pre_norm}
    return ModelConfig.from_flags(flags, backbone=resnet_name(state), dilation=dilation, masks=masks), state


def _unsupported(theirs: JsonObject) -> str | None:
    backbone = theirs.get("backbone_config") or {}
    if theirs.get("activation_function", "relu") != "relu" or backbone.get("hidden_act", "relu") != "relu":
        return "its activation is not ReLU"
    if backbone.get("downsample_in_bottleneck") or backbone.get("downsample_in_first_stage"):
        return "its ResNet strides in other places"
    if theirs.get("encoder_attention_heads") != theirs.get("decoder_attention_heads"):
        return "its encoder and decoder have different head counts"
    return None


def _preprocessing(folder: Path) -> JsonObject:
    fields = processors.read(folder)
    # The Hub's DETRs were converted from the original, and learnt at its sizes with its rounding.
    has_original_sizes = (fields.get("image_size"), fields.get("max_size")) == (800, 1333) and "canvas" not in fields
    return fields | {"size_rounding": "original"} if has_original_sizes else fields


def write(model: Detector, folder: Path) -> None:
    """Writes a folder that transformers loads as its DETR, or with `pre_norm` as a Table Transformer."""
    config = model.live_config()
    if config.backbone == "custom":
        raise ValueError("a model with a custom backbone cannot be exported as transformers")
    if config.pre_norm and config.masks:
        raise ValueError("transformers has no pre-norm DETR with a mask head")
    state = {}
    for key, tensor in model.state_dict().items():
        if ".in_proj_" in key:
            for letter, part in zip("qkv", tensor.chunk(3), strict=True):
                state[_their_key(key).replace(".in_proj_", f".{letter}_proj.")] = part
        else:
            state[_their_key(key)] = tensor
    names = config.class_names or [f"LABEL_{index}" for index in range(config.num_classes)]
    theirs = {
        "model_type": "detr",
        "architectures": ["DetrForSegmentation" if config.masks else "DetrForObjectDetection"],
        "backbone": config.backbone,
        "dilation": config.dilation,
        **{name: getattr(config, ours) for ours, name in _SETTINGS.items() if getattr(config, ours) is not None},
        "encoder_ffn_dim": config.dim_feedforward,
        "encoder_attention_heads": config.nheads,
        "id2label": dict(enumerate(names)),
        "label2id": {name: index for index, name in enumerate(names)},
    }
    if config.pre_norm:
        theirs |= {"model_type": _PRE_NORM, "architectures": ["TableTransformerForObjectDetection"]}
    processors.write(config, folder)  # first, since it may refuse
    storage.write_tensors(folder / storage.WEIGHTS, state)
    write_json(folder / storage.CONFIG, theirs)
