"""Finds the layers to score in outputs with the keys of DETR, Deformable DETR, DINO, RT-DETR and D-FINE."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastdetr.losses.layers import Layer
from fastdetr.losses.localisation import Edges, Localisation, Teacher
from fastdetr.losses.matcher import Outputs, coords_key, coords_of
from fastdetr.structures.targets import Targets

_PREDICTIONS = ("pred_logits", "pred_boxes", "pred_lines", "pred_masks", "mask_sizes", "mask_source")
_FURTHER_LAYERS = ("aux_outputs", "enc_outputs", "enc_aux_outputs", "interm_outputs", "pre_outputs")
_DENOISING_LAYERS = ("dn_aux_outputs", "dn_outputs", "dn_pre_outputs")
_EDGES = ("pred_corners", "ref_points", "teacher_corners", "teacher_logits", "up", "reg_scale")
# DINO returns the last for plots, and its own criterion does not score it either.
_DESCRIPTIONS = ("enc_meta", "dn_meta", "interm_outputs_for_matching_pre")


def find_layers(outputs: Outputs, targets: Targets, aux_prefix: str = "") -> list[tuple[Layer, Outputs]]:
    """Lists every layer with the dict that it came from, the last decoder layer first.

    Args:
        outputs: A model's result.
        targets: The batch's, for the pairs of denoising queries.
        aux_prefix: Goes before the number in the suffix of an earlier decoder layer. RT-DETR has "aux_".
    """
    found: list[tuple[Layer, Outputs]] = []
    key = coords_key(outputs)

    def add(suffix: str, source: Outputs, pairs: Tensor | None = None, class_agnostic: bool = False) -> None:
        coords = coords_of(source, key)
        layer = Layer(suffix, source["pred_logits"], coords, pairs, class_agnostic, masks=source.get("pred_masks"))
        layer.edges = edges_of(source)
        found.append((layer, source))

    add("", outputs)
    for index, source in enumerate(outputs.get("aux_outputs") or ()):
        add(f"_{aux_prefix}{index}", source)
    if outputs.get("pre_outputs"):  # D-FINE's preliminary boxes
        add("_pre", outputs["pre_outputs"])
    if outputs.get("interm_outputs"):  # DINO's selected proposals
        add("_interm", outputs["interm_outputs"])

    encoder = outputs.get("enc_outputs") or ()
    if isinstance(encoder, Mapping):  # Deformable DETR's proposals only tell objects from background
        add("_enc", encoder, class_agnostic=True)
        encoder = ()
    class_agnostic = bool((outputs.get("enc_meta") or {}).get("class_agnostic"))
    for index, source in enumerate([*encoder, *(outputs.get("enc_aux_outputs") or ())]):
        add(f"_enc_{index}", source, class_agnostic=class_agnostic)

    denoising = denoising_layers(outputs)
    queries = denoising[0][1]["pred_logits"].shape[1] if denoising else 0
    if queries:  # D-FINE returns empty layers for a batch without targets
        pairs = denoising_pairs(outputs["dn_meta"], targets, queries)
        for suffix, source in denoising:
            add(suffix, source, pairs)
    return found


def edges_of(source: Outputs) -> Edges | None:
    """Returns a layer's distributions over box edges, under D-FINE's keys, or None if it has none."""
    if source.get("pred_corners") is None:
        return None
    teacher = None
    if source.get("teacher_corners") is not None:
        teacher = Teacher(source["teacher_corners"], source["teacher_logits"])
    return Edges(source["pred_corners"], source["ref_points"], teacher)


def localisation_of(outputs: Outputs) -> Localisation | None:
    """Returns the settings that D-FINE's outputs carry. In evaluation mode it returns no edges, and this is None."""
    edges = edges_of(outputs)
    return edges and Localisation.of(edges, outputs["up"], outputs["reg_scale"])


def check_all_known(sources: Sequence[Outputs], scores_edges: bool) -> None:
    """Raises for an output that nothing would score, because its head would never learn."""
    known = (*_PREDICTIONS, *_FURTHER_LAYERS, *_DENOISING_LAYERS, *_DESCRIPTIONS, *(_EDGES if scores_edges else ()))
    for source in sources:
        for name, value in source.items():
            if name not in known and value is not None:
                raise ValueError(
                    f"SetCriterion does not know the output {name!r}, so nothing would train it; leave it out of the "
                    f"dict, or score it in a subclass's loss method. The known outputs are {', '.join(known)}"
                )


def denoising_layers(outputs: Outputs) -> list[tuple[str, Outputs]]:
    """Lists the denoising queries' layers, each with its suffix."""
    meta = outputs.get("dn_meta")
    earlier = outputs.get("dn_aux_outputs") or outputs.get("dn_outputs") or ()
    if earlier and not meta:
        raise ValueError("denoising outputs need dn_meta, with dn_num_group and perhaps dn_positive_idx")
    last = []
    if meta and "output_known_lbs_bboxes" in meta:  # DINO's
        last = [("_dn", meta["output_known_lbs_bboxes"])]
        earlier = meta["output_known_lbs_bboxes"].get("aux_outputs") or ()
    preliminary = [("_dn_pre", outputs["dn_pre_outputs"])] if outputs.get("dn_pre_outputs") else []
    return [*last, *[(f"_dn_{index}", source) for index, source in enumerate(earlier)], *preliminary]


def denoising_pairs(meta: Mapping[str, Any], targets: Targets, queries: int) -> Tensor:
    """Returns `query_of_target` [B, G, T] for `queries` denoising queries in G equal groups.

    Args:
        meta: Has G as `dn_num_group` or `num_dn_group`. With `dn_positive_idx`, that lists each image's queries,
            group after group. Without it, target j has query j of each group.
        targets: The batch's.
        queries: The number of denoising queries, positive and negative.
    """
    groups = meta.get("dn_num_group", meta.get("num_dn_group"))
    images, capacity = targets.labels.shape
    device = targets.labels.device
    if not groups:
        raise ValueError(f"dn_meta must give the number of groups as dn_num_group or num_dn_group, got {list(meta)}")
    if meta.get("dn_positive_idx") is None:
        return torch.arange(capacity, device=device).expand(images, groups, capacity)

    filler = meta["dn_positive_idx"][0].new_zeros(groups, capacity, dtype=torch.int64)
    parts = []
    for positives in meta["dn_positive_idx"]:
        count = len(positives) // groups
        parts += [positives.reshape(groups, count), filler[:, count:]]
    group_size = queries // groups
    first_query = torch.arange(0, groups * group_size, group_size, device=device)
    positives = torch.cat(parts, 1).to(device, non_blocking=filler.is_cpu)
    within_group = (positives - first_query[:, None]).view(groups, images, capacity).transpose(0, 1)
    # A query before its group must be reported like one beyond it, and not pass for "unmatched".
    return within_group.where(within_group >= 0, group_size)
