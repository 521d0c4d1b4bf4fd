"""RT-DETR and its successors. Their denoising queries and losses take padded targets, so a step has fixed shapes."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fastdetr.config import LossConfig
from fastdetr.integrations.criteria.transformers_losses import loss_function_with
from fastdetr.integrations.detectors.capturing import capturable
from fastdetr.integrations.detectors.detector import TransformersDetector
from fastdetr.integrations.machinery.swapping import mix_in
from fastdetr.losses.layers import Layer
from fastdetr.losses.matcher import Outputs
from fastdetr.losses.outputs import edges_of
from fastdetr.losses.scored import Losses, LossNames, ScoredStack, named_losses
from fastdetr.models import denoising
from fastdetr.models.denoising import Denoising
from fastdetr.models.detector import Detector
from fastdetr.structures.batch import Batch
from fastdetr.structures.targets import Targets

_NO_OBJECT_LOGIT = -1e4  # its sigmoid, and so its loss, is exactly zero


class _Truth(NamedTuple):
    """What transformers' loss function hands on to the criterion, in place of its list of labels."""

    targets: Targets
    num_boxes: Tensor
    denoising: Denoising | None


class _OnPaddedTargets:
    """Goes before one of the mixins of `transformers_criteria`."""

    def forward(self: Any, outputs: Outputs, truth: _Truth) -> Losses:
        """Returns the weighted losses under transformers' names."""
        ordinary = self.layers({**outputs, "dn_auxiliary_outputs": ()}, truth.targets)
        stacks = self.core(ordinary).score(ordinary, truth.targets, truth.num_boxes)
        if truth.denoising is not None:
            stacks += self.score_denoising(outputs["dn_auxiliary_outputs"], truth.denoising, truth.num_boxes)
        return named_losses(stacks, LossNames.of(self.losses), self.weight_dict)

    def score_denoising(self: Any, sources: list[Outputs], queries: Denoising, num_boxes: Tensor) -> list[ScoredStack]:
        """All groups count as one, whose targets are repeated."""
        layers = [
            Layer(f"_dn_{n}", source["logits"], source["pred_boxes"], queries.query_of_target, edges=edges_of(source))
            for n, source in enumerate(sources)
        ]
        core = self.core(layers)
        core.union_matching = False
        if core.localisation is not None:
            core.localisation = core.localisation._replace(queries_in_use=(~queries.unused).sum())
        return core.score(layers, queries.targets, num_boxes * queries.num_groups)


class Fp32Anchors:
    """transformers gives the anchors the features' dtype, and bf16 moves them by whole pixels."""

    def generate_anchors(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """Takes the host's arguments, and returns its result."""
        return super().generate_anchors(*arguments, **options | {"dtype": torch.float32})  # type: ignore[misc]


class RtDetector(TransformersDetector):
    """RT-DETR, and the base of its successors."""

    loss_name: ClassVar[str] = "RTDetrForObjectDetection"  # in transformers' table of losses

    def pin_to_fp32(self) -> None:
        """Pins the anchors too."""
        super().pin_to_fp32()
        mix_in(self.network.model, Fp32Anchors)

    def size_multiple(self) -> int:
        """Each level must be exactly twice the size of the next."""
        return max(self.network.config.feat_strides)

    def proposal_strides(self) -> list[float]:
        """Further levels may follow the encoder's."""
        config = self.network.config
        further_levels = config.num_feature_levels - len(config.feat_strides)
        return [*config.feat_strides, *[2 * self.size_multiple()] * further_levels]

    def by_class(self, key: str, rows: Tensor, num_classes: int) -> Tensor:
        """The denoising embedding has one more row, for padding."""
        return super().by_class(key, rows[:num_classes], num_classes)

    def finish_transfer(self, source: Detector) -> None:
        """Keeps the denoising embedding's row for padding."""
        if self.network.config.num_denoising > 0:
            name = "network.model.denoising_class_embed.weight"
            self.get_parameter(name)[-1] = source.get_parameter(name)[-1]

    def build_criterion(self, settings: LossConfig) -> nn.Module:
        """Refuses the one setting of transformers that the loss core lacks."""
        if not self.network.config.use_focal_loss:
            raise ValueError(f"a {self.family.name} model with use_focal_loss=false in its config cannot be trained")
        return super().build_criterion(settings)

    def losses(self, batch: Batch, criterion: nn.Module, num_boxes: Tensor) -> dict[str, Tensor]:
        """Returns the network's losses, weighted, and their sum as "loss"."""
        settings = self.network.config
        with capturable(self, batch.pixels.device):
            targets = self._targets(batch)
            queries = None
            if self.training and settings.num_denoising > 0 and settings.auxiliary_loss:
                noise = settings.label_noise_ratio, settings.box_noise_scale
                queries = denoising.draw(targets, self.config.num_classes, settings.num_denoising, *noise)
            with self._decoding_too(queries):
                outputs = self.network.model(**self.network_inputs(self.normalised(batch)))

        logits = outputs.intermediate_logits  # [B, layers, queries, C]
        boxes = outputs.intermediate_reference_points
        split = None
        if queries is not None:
            unused = torch.cat([queries.unused, queries.unused.new_zeros(settings.num_queries)])
            logits = logits.masked_fill(unused[:, None], _NO_OBJECT_LOGIT)
            split = {"dn_num_split": [len(queries.unused), settings.num_queries]}
        loss, terms, _ = _loss_function(self.loss_name)(
            logits=logits[:, -1],
            labels=_Truth(targets, num_boxes, queries),
            device=logits.device,
            pred_boxes=boxes[:, -1],
            config=settings,
            outputs_class=logits,
            outputs_coord=boxes,
            enc_topk_logits=outputs.enc_topk_logits,
            enc_topk_bboxes=outputs.enc_topk_bboxes,
            denoising_meta_values=split,
            predicted_corners=outputs.intermediate_predicted_corners,
            initial_reference_points=outputs.initial_reference_points,
        )
        return {"loss": loss, **terms}

    def _targets(self, batch: Batch) -> Targets:
        """The network takes no mask, so its boxes are fractions of the padded size."""
        assert batch.targets is not None
        if self.config.fixed_input_size is not None:
            return batch.targets
        height, width = batch.pixels.shape[2:]
        shares = torch.stack([batch.extents[:, 1] / width, batch.extents[:, 0] / height], 1)
        return dataclasses.replace(batch.targets, coords=batch.targets.coords * shares.repeat(1, 2)[:, None])

    @contextlib.contextmanager
    def _decoding_too(self, queries: Denoising | None) -> Iterator[None]:
        """In this block, the decoder gets the denoising queries before the ordinary ones."""
        if queries is None:
            yield
            return
        model = self.network.model

        def prepend(decoder: nn.Module, arguments: tuple[()], given: dict[str, Any]) -> None:
            given["encoder_attention_mask"] = queries.attention_mask(given["inputs_embeds"].shape[1])
            given["inputs_embeds"] = torch.cat([model.denoising_class_embed(queries.labels), given["inputs_embeds"]], 1)
            given["reference_points"] = torch.cat([queries.box_logits, given["reference_points"]], 1)

        with model.decoder.register_forward_pre_hook(prepend, with_kwargs=True):
            yield


class RtV2Detector(RtDetector):
    """RT-DETRv2."""

    @property
    def replayable_in_training(self) -> bool:
        """A graph's buckets would add padding to inputs of other sizes."""
        return self.ignores_padding


class DFineDetector(RtV2Detector):
    """D-FINE."""

    loss_name = "DFineForObjectDetection"


class DeimDetector(RtDetector):
    """DEIMv2."""

    loss_name = "Deimv2ForObjectDetection"


@functools.cache
def _loss_function(name: str) -> Callable[..., Any]:
    from transformers.loss.loss_utils import LOSS_MAPPING

    return loss_function_with(LOSS_MAPPING[name], _OnPaddedTargets)
