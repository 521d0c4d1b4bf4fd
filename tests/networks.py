"""Tiny networks of transformers with seeded weights, for each family that runs one."""

import torch
import transformers
from torch import nn

NAMES = ["cat", "red", "dog", "bird"]
SIZE = 64
_DECODER = dict(decoder_layers=2, decoder_ffn_dim=32, num_queries=12, dropout=0.0)
_BOTH = _DECODER | dict(encoder_layers=1, encoder_ffn_dim=32, encoder_attention_heads=2, decoder_attention_heads=2)
_WIDTHS = dict(embedding_size=8, hidden_sizes=[16, 16, 32, 32], depths=[1, 1, 1, 1])
_VIT = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
_HGNET = dict(
    model_type="hgnet_v2",
    stem_channels=[3, 8, 8],
    stage_in_channels=[8, 16, 16, 32],
    stage_mid_channels=[8, 8, 8, 8],
    stage_out_channels=[16, 16, 32, 32],
    hidden_sizes=[16, 16, 32, 32],
    stage_num_blocks=[1, 1, 1, 1],
    stage_numb_of_layers=[1, 1, 1, 1],
    use_learnable_affine_block=True,
    out_indices=[2, 3, 4],
)
_REAL_TIME = _BOTH | dict(
    d_model=32,
    encoder_hidden_dim=32,
    decoder_in_channels=[32] * 3,
    encoder_in_channels=[16, 32, 32],
    num_denoising=8,
    anchor_image_size=[SIZE, SIZE],
    backbone_config=dict(model_type="rt_detr_resnet", out_indices=[2, 3, 4], **_WIDTHS),
)
_FINE = _REAL_TIME | dict(backbone_config=_HGNET, depth_mult=0.34, decoder_layers=3, freeze_backbone_batch_norms=False)
_GROUPED = _DECODER | dict(d_model=32, group_detr=3, c2f_num_blocks=1, decoder_cross_attention_heads=2)


def _resnet(*stages):
    return dict(model_type="resnet", out_indices=list(stages), **_WIDTHS)


_DEFORMABLE = _BOTH | dict(d_model=32, backbone_config=_resnet(3, 4), num_feature_levels=2, auxiliary_loss=True)
_SQUARE = {"height": SIZE, "width": SIZE}
_SHORT_SIDE = {"shortest_edge": SIZE, "longest_edge": 96}
# transformers' prefix, its settings, its processor's prefix, and the size.
CASES = {
    "rt_detr": ("RTDetr", _REAL_TIME, "RTDetr", _SQUARE),
    "rt_detr_v2": ("RTDetrV2", _REAL_TIME, "RTDetr", _SQUARE),
    "d_fine": ("DFine", _FINE, "RTDetr", _SQUARE),
    "deimv2": ("Deimv2", _FINE | dict(share_bbox_head=True), "RTDetr", _SQUARE),
    "lw_detr": (
        "LwDetr",
        _GROUPED
        | dict(
            projector_scale_factors=[1.0],
            backbone_config=_VIT
            | dict(
                model_type="lw_detr_vit", image_size=SIZE, num_windows=4, window_block_indices=[0], out_indices=[1, 2]
            ),
        ),
        "DeformableDetr",
        _SQUARE,
    ),
    "rf_detr": (
        "RfDetr",
        _GROUPED
        | dict(
            backbone_config=_VIT
            | dict(model_type="rf_detr_dinov2", image_size=SIZE, patch_size=16, num_windows=2, out_indices=[1, 2])
        ),
        "RfDetr",
        _SQUARE,
    ),
    "deformable_detr": ("DeformableDetr", _DEFORMABLE, "DeformableDetr", _SHORT_SIDE),
    "conditional_detr": (
        "ConditionalDetr",
        _BOTH | dict(d_model=32, backbone_config=_resnet(4)),
        "ConditionalDetr",
        _SHORT_SIDE,
    ),
    "dab_detr": ("DabDetr", _BOTH | dict(hidden_size=32, backbone_config=_resnet(4)), "ConditionalDetr", _SHORT_SIDE),
    "yolos": (
        "Yolos",
        _VIT | dict(intermediate_size=32, image_size=[SIZE, SIZE], num_detection_tokens=12),
        "Yolos",
        _SHORT_SIDE,
    ),
}


def seeded_network(family, **changes):
    """As initialised, many layers are zero or pass on next to nothing, and would hide a difference."""
    prefix, settings, _, _ = CASES[family]
    torch.manual_seed(0)
    config = getattr(transformers, f"{prefix}Config")(**settings | changes, id2label=dict(enumerate(NAMES)))
    network = getattr(transformers, f"{prefix}ForObjectDetection")(config)
    with torch.no_grad():
        for module in network.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                module.weight.normal_(0, module.weight[0].numel() ** -0.5)
            elif "BatchNorm" in type(module).__name__:
                module.weight.uniform_(0.8, 1.4)
                module.running_mean.normal_(0, 0.1)
        for parameter in network.parameters():
            if parameter.requires_grad:
                parameter += 0.02 * torch.randn_like(parameter)
    return network.eval()


def processor_of(family):
    _, _, prefix, size = CASES[family]
    return getattr(transformers, f"{prefix}ImageProcessor")(size=size)


def write_network(family, folder, **changes):
    network = seeded_network(family, **changes)
    # transformers loses DEIMv2's shared head unless the file has all its names.
    state = {key: rows.clone() for key, rows in network.state_dict().items()} if family == "deimv2" else None
    network.save_pretrained(folder, state_dict=state)
    processor_of(family).save_pretrained(folder)
    return folder
