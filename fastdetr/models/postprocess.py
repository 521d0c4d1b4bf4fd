"""From a model's outputs to detections in pixels."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from fastdetr.losses.matcher import Outputs, coords_key
from fastdetr.nn.mask_head import masks_of
from fastdetr.structures.boxes import corners

_SMALLEST_SEGMENT = 5


def _as_list(sizes: Any) -> list[tuple[int, int]]:
    return [(int(height), int(width)) for height, width in (sizes.tolist() if isinstance(sizes, Tensor) else sizes)]


def _resized(masks: Tensor, size: Sequence[int], mode: str) -> Tensor:
    return F.interpolate(masks[None], tuple(size), mode=mode)[0] if len(masks) else masks.new_zeros(0, *size)


class PostProcess(nn.Module):
    """Per image, every query's `scores`, `labels` and xyxy `boxes` (or `lines`) for `target_sizes` [B, (h, w)]."""

    @torch.no_grad()
    def forward(self, outputs: Outputs, target_sizes: Any) -> list[dict[str, Tensor]]:
        logits, key = outputs["pred_logits"], coords_key(outputs)
        sizes = torch.as_tensor(target_sizes).to(logits.device)
        if sizes.shape != (logits.shape[0], 2):
            raise ValueError(f"target_sizes must be [{logits.shape[0]}, 2] (height, width), got {tuple(sizes.shape)}")
        scores, labels = logits.softmax(-1, dtype=torch.float32)[..., :-1].max(-1)
        coords = outputs[f"pred_{key}"].float()
        if key == "boxes":
            coords = torch.cat(corners(coords.movedim(-1, 0))).movedim(0, -1)
        coords = coords * sizes.flip(1).repeat(1, 2)[:, None]
        return [{"scores": s, "labels": label, key: c} for s, label, c in zip(scores, labels, coords, strict=True)]


def binary_masks(
    logits: Tensor, input_size: Sequence[int], original_size: Sequence[int], threshold: float = 0.5
) -> Tensor:
    """Boolean [N, H, W] at the original size, a few at a time to bound memory."""
    parts = (_resized(part.float(), input_size, "bilinear").sigmoid() > threshold for part in logits.split(8))
    return torch.cat([_resized(part.view(torch.uint8), original_size, "nearest") for part in parts]).bool()


class PostProcessSegm(nn.Module):
    """Adds uint8 `masks` [Q, 1, H, W] to PostProcess's results."""

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__()
        self.threshold = threshold

    @torch.no_grad()
    def forward(
        self, results: list[dict[str, Tensor]], outputs: Outputs, orig_target_sizes: Any, max_target_sizes: Any
    ) -> list[dict[str, Tensor]]:
        input_sizes = _as_list(max_target_sizes)
        queries = torch.arange(outputs["pred_logits"].shape[1], device=outputs["pred_logits"].device)
        for image, (result, size) in enumerate(zip(results, _as_list(orig_target_sizes), strict=True)):
            logits = masks_of(outputs, image, queries, input_sizes)
            result["masks"] = binary_masks(logits, input_sizes[image], size, self.threshold).view(torch.uint8)[:, None]
        return results


def panoptic_segments(
    logits: Tensor, labels: Sequence[int], is_thing: Mapping[int, bool], input_size: Sequence[int], size: Sequence[int]
) -> tuple[Tensor, list[int]]:
    """Each pixel's segment, or -1 if there is none, and for each segment the first of its queries."""
    first_of_stuff: dict[int, int] = {}
    leaders = [q if is_thing[label] else first_of_stuff.setdefault(label, q) for q, label in enumerate(labels)]
    leader_of = torch.tensor(leaders, dtype=torch.int64, device=logits.device)
    logits = _resized(logits.float(), input_size, "bilinear")
    while len(logits):
        winners = _resized(logits.max(0).indices[None].float(), size, "nearest-exact")[0].long()
        segment_of_pixel = leader_of[winners]
        large = segment_of_pixel.flatten().bincount(minlength=len(labels))[leader_of] >= _SMALLEST_SEGMENT
        if large.all():
            kept = leader_of.unique()
            return torch.searchsorted(kept, segment_of_pixel), kept.tolist()
        logits, leader_of = logits[large], leader_of[large]
    return torch.full(tuple(size), -1, device=logits.device), []


def panoptic_png(ids: Tensor) -> bytes:
    """COCO's format: an id is R + 256 G + 65536 B."""
    channels = torch.stack([ids & 255, ids >> 8 & 255, ids >> 16], -1).to(torch.uint8)
    buffer = io.BytesIO()
    Image.fromarray(channels.cpu().numpy()).save(buffer, "PNG")
    return buffer.getvalue()


class PostProcessPanoptic(nn.Module):
    """Per image, `png_string` and `segments_info`. Ids count from 1, since COCO reads 0 as void."""

    def __init__(self, is_thing_map: Mapping[int, bool], threshold: float = 0.85) -> None:
        super().__init__()
        self.is_thing_map, self.threshold = is_thing_map, threshold

    @torch.no_grad()
    def forward(self, outputs: Outputs, processed_sizes: Any, target_sizes: Any = None) -> list[dict[str, Any]]:
        input_sizes = _as_list(processed_sizes)
        sizes = input_sizes if target_sizes is None else _as_list(target_sizes)
        results = []
        for image, (logits, size) in enumerate(zip(outputs["pred_logits"], sizes, strict=True)):
            scores, classes = logits.softmax(-1, dtype=torch.float32).max(-1)
            queries = ((classes != logits.shape[-1] - 1) & (scores > self.threshold)).nonzero()[:, 0]
            labels = classes[queries].tolist()
            masks = masks_of(outputs, image, queries, input_sizes)
            segments, leaders = panoptic_segments(masks, labels, self.is_thing_map, input_sizes[image], size)
            areas = (segments + 1).flatten().bincount().tolist()
            info = [
                {"id": number, "isthing": self.is_thing_map[labels[q]], "category_id": labels[q], "area": areas[number]}
                for number, q in enumerate(leaders, 1)
            ]
            results.append({"png_string": panoptic_png(segments + 1), "segments_info": info})
        return results
