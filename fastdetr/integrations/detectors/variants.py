"""Where Deformable DETR, LW-DETR and RF-DETR differ from transformers' other networks."""

from torch import Tensor

from fastdetr.integrations.detectors.detector import TransformersDetector
from fastdetr.models.detector import Detector


class DeformableDetector(TransformersDetector):
    """Deformable DETR, in one stage or two."""

    def finish_transfer(self, source: Detector) -> None:
        """With two stages, the last head's first row ranks the proposals, whichever class comes first."""
        heads = self.network.class_embed
        if self.network.config.two_stage and heads[-1].weight is not heads[0].weight:
            known = source.get_submodule("network.class_embed")[-1]  # type: ignore[index]
            heads[-1].weight[0] = known.weight[0]
            heads[-1].bias[0] = known.bias[0]


class LwDetector(TransformersDetector):
    """LW-DETR. It attends within windows, and trains several groups of queries."""

    def by_query(self, rows: Tensor) -> Tensor:
        """Its rows go group by group."""
        return rows.unflatten(0, (self.network.config.group_detr, -1))

    def size_multiple(self) -> int:
        """Each window holds whole patches."""
        backbone = self.network.config.backbone_config
        return backbone.patch_size * backbone.num_windows_side

    def proposal_strides(self) -> list[float]:
        """The projector scales the grid of patches."""
        config = self.network.config
        return [config.backbone_config.patch_size / scale for scale in config.projector_scale_factors]


class RfDetector(LwDetector):
    """RF-DETR, which is LW-DETR on a DINOv2."""

    def size_multiple(self) -> int:
        """Its config counts the windows along one side."""
        backbone = self.network.config.backbone_config
        return backbone.patch_size * backbone.num_windows

    def proposal_strides(self) -> list[float]:
        """It has one feature map."""
        return [self.network.config.backbone_config.patch_size]
