"""From a model's outputs to detections in pixels."""

import io
from collections.abc import Mapping, Sequence
from typing import TypedDict

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from fastdetr.config import Size
from fastdetr.losses.matcher import Outputs, coords_key
from fastdetr.models.detector import Detections
from fastdetr.models.families.detr import DETR
from fastdetr.models.families.record import Scores
from fastdetr.nn.mask_head import masks_of
from fastdetr.structures.boxes import corners

Sizes = Tensor | Sequence[Sequence[float]]  # [B, (height, width)]
_SMALLEST_SEGMENT = 5
_MASKS_AT_ONCE = 8  # at full size, which bounds the memory


class PostProcess(nn.Module):
    """The original's postprocessor for boxes, which also takes LETR's lines."""

    @torch.no_grad()
    def forward(self, outputs: Outputs, target_sizes: Sizes) -> list[Detections]:
        """Returns for each image every query's `scores` [Q], `labels` [Q], and `boxes` or `lines` [Q, 4].

        Coordinates are (x1, y1, x2, y2), in pixels of `target_sizes`.
        """
        scores, labels = _probabilities(outputs["pred_logits"], DETR.scores).max(-1)
        coords = _in_pixels(outputs, target_sizes)
        key = coords_key(outputs)
        return [{"scores": scores[image], "labels": labels[image], key: coords[image]} for image in range(len(scores))]


@torch.no_grad()
def best_detections(
    outputs: Outputs, sizes: Sizes, reading: Scores, threshold: float, top_k: int | None = None
) -> list[Detections]:
    """Returns each image's detections that score at least `threshold`, by falling score, with their `queries`.

    Under a softmax, each query gives its likeliest class. Sigmoids score the classes separately, so the `top_k`
    best pairs of query and class are taken, and by default Q of them.
    """
    probabilities = _probabilities(outputs["pred_logits"], reading)
    _, num_queries, num_classes = probabilities.shape
    if reading.activation == "softmax":
        scores, labels = probabilities.max(-1)
        scores, queries = scores.sort(descending=True, stable=True)
        labels = labels.gather(1, queries)
    else:
        scores, pairs = probabilities.flatten(1).topk(min(top_k or num_queries, num_queries * num_classes))
        queries = pairs // num_classes
        labels = pairs % num_classes

    results = []
    for image, coords in enumerate(_in_pixels(outputs, sizes)):
        kept = ~(scores[image] < threshold)  # a NaN stays, so that it is noticed
        result = {"scores": scores[image, kept], "labels": labels[image, kept], "queries": queries[image, kept]}
        results.append(result | {coords_key(outputs): coords[result["queries"]]})
    return results


def _probabilities(logits: Tensor, reading: Scores) -> Tensor:
    """Of the object classes, in fp32."""
    if reading.activation == "softmax":
        return logits.softmax(-1, dtype=torch.float32)[..., reading.objects]
    return logits[..., reading.objects].float().sigmoid()


def _in_pixels(outputs: Outputs, sizes: Sizes) -> Tensor:
    """[B, Q, (x1, y1, x2, y2)]."""
    key = coords_key(outputs)
    coords = outputs[f"pred_{key}"].float()
    sizes = torch.as_tensor(sizes).to(coords.device)
    if sizes.shape != (coords.shape[0], 2):
        raise ValueError(f"target_sizes must be [{coords.shape[0]}, 2] (height, width), got {tuple(sizes.shape)}")
    if key == "boxes":
        coords = torch.cat(corners(coords.movedim(-1, 0))).movedim(0, -1)
    return coords * sizes.flip(1).repeat(1, 2)[:, None]


class PostProcessSegm(nn.Module):
    """The original's postprocessor for instance masks. A pixel is on if its probability is above `threshold`."""

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__()
        self.threshold = threshold

    @torch.no_grad()
    def forward(
        self, results: list[Detections], outputs: Outputs, orig_target_sizes: Sizes, max_target_sizes: Sizes
    ) -> list[Detections]:
        """Adds uint8 `masks` [Q, 1, H, W] to PostProcess's results, and returns those.

        `orig_target_sizes` are the sizes to draw at, and `max_target_sizes` those at which the model saw the images.
        """
        input_sizes = _as_list(max_target_sizes)
        queries = torch.arange(outputs["pred_logits"].shape[1], device=outputs["pred_logits"].device)
        for image, (result, size) in enumerate(zip(results, _as_list(orig_target_sizes), strict=True)):
            logits = masks_of(outputs, image, queries, input_sizes)
            result["masks"] = binary_masks(logits, input_sizes[image], size, self.threshold).view(torch.uint8)[:, None]
        return results


def binary_masks(logits: Tensor, input_size: Size, original_size: Size, threshold: float = 0.5) -> Tensor:
    """Turns mask logits [N, h, w] into boolean [N, H, W] at `original_size`, by way of `input_size`."""
    masks = []
    for some_logits in logits.split(_MASKS_AT_ONCE):
        is_on = _resized(some_logits.float(), input_size, "bilinear").sigmoid() > threshold
        masks.append(_resized(is_on.view(torch.uint8), original_size, "nearest"))
    return torch.cat(masks).bool()


class PanopticResult(TypedDict):
    """One image's segments, in COCO's format."""

    png_string: bytes
    segments_info: list[dict[str, int]]


class PostProcessPanoptic(nn.Module):
    """The original's postprocessor for panoptic segments.

    Args:
        is_thing_map: for each label, whether it is a thing. All segments of one stuff class are merged.
        threshold: the score that a query must pass.
    """

    def __init__(self, is_thing_map: Mapping[int, bool], threshold: float = 0.85) -> None:
        super().__init__()
        self.is_thing_map = is_thing_map
        self.threshold = threshold

    @torch.no_grad()
    def forward(
        self, outputs: Outputs, processed_sizes: Sizes, target_sizes: Sizes | None = None
    ) -> list[PanopticResult]:
        """Returns each image's segments. Their ids count from 1, since COCO reads 0 as void.

        `processed_sizes` are the sizes at which the model saw the images, and `target_sizes` those to draw at.
        """
        input_sizes = _as_list(processed_sizes)
        sizes = input_sizes if target_sizes is None else _as_list(target_sizes)
        results = []
        for image, (logits, size) in enumerate(zip(outputs["pred_logits"], sizes, strict=True)):
            scores, classes = logits.softmax(-1, dtype=torch.float32).max(-1)
            is_object = classes != logits.shape[-1] - 1
            queries = (is_object & (scores > self.threshold)).nonzero()[:, 0]
            labels = classes[queries].tolist()
            masks = masks_of(outputs, image, queries, input_sizes)
            segments, leaders = panoptic_segments(masks, labels, self.is_thing_map, input_sizes[image], size)
            ids = segments + 1
            areas = ids.flatten().bincount().tolist()
            info = []
            for number, leader in enumerate(leaders, 1):
                label = labels[leader]
                is_thing = self.is_thing_map[label]
                info.append({"id": number, "isthing": is_thing, "category_id": label, "area": areas[number]})
            results.append(PanopticResult(png_string=_panoptic_png(ids), segments_info=info))
        return results


def panoptic_segments(
    logits: Tensor, labels: Sequence[int], is_thing: Mapping[int, bool], input_size: Size, size: Size
) -> tuple[Tensor, list[int]]:
    """Gives each pixel to the mask with the highest of `logits` [N, h, w], and drops segments of a few pixels.

    It returns each pixel's segment [H, W] at `size`, which is -1 if there are none, and each segment's leader:
    the first of the masks that it is made of.
    """
    first_of_stuff: dict[int, int] = {}
    leaders = [mask if is_thing[label] else first_of_stuff.setdefault(label, mask) for mask, label in enumerate(labels)]
    leader_of = torch.tensor(leaders, dtype=torch.int64, device=logits.device)
    logits = _resized(logits.float(), input_size, "bilinear")
    while len(logits):
        winners = _resized(logits.max(0).indices[None].float(), size, "nearest-exact")[0].long()
        leader_of_pixel = leader_of[winners]
        areas = leader_of_pixel.flatten().bincount(minlength=len(labels))
        is_large = areas[leader_of] >= _SMALLEST_SEGMENT
        if is_large.all():
            kept = leader_of.unique()
            return torch.searchsorted(kept, leader_of_pixel), kept.tolist()
        logits = logits[is_large]
        leader_of = leader_of[is_large]
    return torch.full(tuple(size), -1, device=logits.device), []


def _panoptic_png(ids: Tensor) -> bytes:
    """COCO's format: an id is R + 256 G + 65536 B."""
    channels = torch.stack([ids & 255, ids >> 8 & 255, ids >> 16], -1).to(torch.uint8)
    buffer = io.BytesIO()
    Image.fromarray(channels.cpu().numpy()).save(buffer, "PNG")
    return buffer.getvalue()


def _as_list(sizes: Sizes) -> list[Size]:
    rows = sizes.tolist() if isinstance(sizes, Tensor) else sizes
    return [(int(height), int(width)) for height, width in rows]


def _resized(masks: Tensor, size: Size, mode: str) -> Tensor:
    if len(masks) == 0:
        return masks.new_zeros(0, *size)
    return F.interpolate(masks[None], tuple(size), mode=mode)[0]
