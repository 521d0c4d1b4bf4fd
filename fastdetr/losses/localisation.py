"""D-FINE's losses on the distributions of box edges (Peng et al., 2025): fine-grained localisation (FGL), and
decoupled distillation focal (DDF). They take all layers at once, and never wait for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdetr import ops
from fastdetr.losses.pairs import Pairs, Slots
from fastdetr.reference.precision import at_least_fp32

TEMPERATURE = 5
EDGES = 4  # left, top, right and bottom


class Teacher(NamedTuple):
    """The last layer's predictions, which the earlier layers learn from."""

    edge_logits: Tensor  # [B, Q, 4 x bins]
    class_logits: Tensor  # [B, Q, C]


class Edges(NamedTuple):
    """One layer's distributions over each edge's distance from a reference box."""

    logits: Tensor  # [B, Q, 4 x bins]
    reference: Tensor  # [B, Q, 4], as (cx, cy, w, h)
    teacher: Teacher | None = None


class Localisation(NamedTuple):
    """The settings of both losses.

    Attributes:
        bins: Each bin's distance, from `bin_values`.
        reg_scale: A distance's unit is the reference box's size divided by this. It has one element.
        recounts_denoising: DDF balances matched against unmatched queries by their numbers. The original takes those
            of the ordinary queries for the denoising ones too, and transformers counts again.
        queries_in_use: How many of an image's queries DDF counts, if not all. The others' scores must be zero.
    """

    bins: Tensor
    reg_scale: Tensor
    recounts_denoising: bool = False
    queries_in_use: Tensor | None = None

    @classmethod
    def of(cls, edges: Edges, up: Tensor, reg_scale: Tensor, recounts_denoising: bool = False) -> "Localisation":
        """Takes the number of bins from a layer, and their spacing from the model's `up` and `reg_scale`."""
        count, rest = divmod(edges.logits.shape[-1], EDGES)
        if rest or count < 5 or count % 2 == 0:
            raise ValueError(f"each edge needs an odd number of bins, at least 5; got {count + rest / EDGES:g}")
        reg_scale = reg_scale.detach().float().abs()
        return cls(bin_values(count, up.detach().float().abs() * reg_scale), reg_scale, recounts_denoising)

    def losses(
        self, edges: Sequence[Edges], boxes: Tensor, pairs: Pairs, matched_share: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Scores L layers.

        Args:
            edges: Each layer's. The DDF of one without a teacher means nothing.
            boxes: [L, B, Q, 4], whose IoUs weight the pairs.
            pairs: Of these layers.
            matched_share: The matched queries' weight in DDF; by default it follows from their number.

        Returns:
            FGL and DDF as [2, L], and the last layer's matched share.
        """
        logits = at_least_fp32(torch.stack([layer.logits for layer in edges]))
        slots = pairs.slots(logits.shape[2])
        with torch.no_grad():
            iou = ops.box_iou(slots.rows(boxes), slots.truth, box_format="cxcywh", paired=True).where(slots.matched, 0)
            reference = slots.rows(torch.stack([layer.reference for layer in edges]))
            lower_bin, upper_share = self._true_bins(at_least_fp32(reference), slots.truth)
            both_bins = torch.stack([lower_bin, lower_bin + 1], -1)
            weights = torch.stack([1 - upper_share, upper_share], -1) * (iou / -pairs.num_boxes)[..., None, None]
        log_p = _by_edge(slots.rows(logits)).log_softmax(-1)
        fgl = (weights * log_p.gather(-1, both_bins)).sum((1, 2, 3, 4))

        teachers = [layer.teacher for layer in edges if layer.teacher is not None]
        if not teachers:
            return torch.stack([fgl, torch.zeros_like(fgl)]), fgl.new_zeros(())
        teacher = _stacked([layer.teacher or teachers[0] for layer in edges])
        factors, matched_share = _distillation_factors(teacher, slots, iou, matched_share, self.queries_in_use)
        ddf = (factors * _divergence(logits, teacher.edge_logits)).sum((1, 2))
        return torch.stack([fgl, ddf]), matched_share[-1]

    def _true_bins(self, reference: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        """For each edge [L, B, P, 4], the bin below its true distance, and how far that lies towards the next."""
        shift = truth[..., :2] - reference[..., :2]
        half_size = truth[..., 2:] / 2
        from_centre = torch.stack([half_size - shift, half_size + shift], -2)
        unit = reference[..., None, 2:] / self.reg_scale + 1e-16
        distance = (from_centre / unit - self.reg_scale / 2).flatten(-2)
        lower_bin = torch.bucketize(distance, self.bins[1:-1], right=True)
        upper_share = (distance - self.bins[lower_bin]) / self.bins.diff()[lower_bin]
        return lower_bin, upper_share.clamp(0, 1)


def bin_values(count: int, reach: Tensor) -> Tensor:
    """Returns the distance of each of `count` bins. They grow from zero in the middle to `reach`, and the two
    outermost lie at twice that."""
    steps = count // 2 - 1
    inner = (reach + 1) ** (torch.arange(1, steps + 1, device=reach.device) / steps) - 1
    positive = torch.cat([inner, 2 * reach.view(1)])
    return torch.cat([-positive.flip(0), F.pad(positive, (1, 0))])


def _by_edge(logits: Tensor) -> Tensor:
    return logits.unflatten(-1, (EDGES, logits.shape[-1] // EDGES))


def _stacked(teachers: Sequence[Teacher]) -> Teacher:
    """With a leading dimension for the layers, which has size 1 if they all have one teacher."""
    first = teachers[0]
    if all([other.edge_logits is first.edge_logits and other.class_logits is first.class_logits for other in teachers]):
        return Teacher(first.edge_logits.detach()[None], first.class_logits.detach()[None])
    return Teacher(*[torch.stack(tensors).detach() for tensors in zip(*teachers, strict=True)])


def _divergence(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Each query's Kullback-Leibler divergence from its teacher [L, B, Q], summed over the edges."""
    log_p = _by_edge(logits / TEMPERATURE).log_softmax(-1)
    teacher_log_p = _by_edge(at_least_fp32(teacher_logits) / TEMPERATURE).log_softmax(-1)
    return (-teacher_log_p.exp() * (log_p - teacher_log_p)).sum((3, 4))


def _distillation_factors(
    teacher: Teacher, slots: Slots, iou: Tensor, matched_share: Tensor | None, queries_in_use: Tensor | None
) -> tuple[Tensor, Tensor]:
    """What multiplies each query's divergence [L, B, Q], and the matched queries' share of the loss [L]."""
    _, images, queries, _ = teacher.class_logits.shape
    matched_count = slots.matched.sum((1, 2))
    counted = queries if queries_in_use is None else queries_in_use
    counts = torch.stack([matched_count, images * counted - matched_count])
    if matched_share is None:
        roots = counts.sqrt()
        matched_share = roots[0] / roots.sum(0).clamp(min=1)
    matched_share = matched_share.expand_as(matched_count)
    shares = torch.stack([matched_share, 1 - matched_share])
    per_matched, per_unmatched = (TEMPERATURE**2 / EDGES * shares / counts.clamp(min=1))[..., None, None]

    confidence = at_least_fp32(teacher.class_logits.amax(3)).sigmoid()
    factors = F.pad(confidence * per_unmatched, (0, 1))  # the spare place takes the slots without a pair
    factors.scatter_(2, slots.query.where(slots.matched, queries), (iou * per_matched).to(factors.dtype))
    return factors[..., :queries], matched_share
