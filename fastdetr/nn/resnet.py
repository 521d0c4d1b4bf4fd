"""torchvision's ResNets with frozen BatchNorm, run through the folded path."""

from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from fastdetr.config import RESNETS
from fastdetr.cpu.convolution import Workspace
from fastdetr.nn.folding import Folded, Foldings, Unit, conv_norm_relu, fold, residual_block, subsample
from fastdetr.nn.stock import Checkpointable

STAGES = ("layer1", "layer2", "layer3", "layer4")


def block_units(block: Any) -> tuple[list[Unit], Unit | None]:
    """The main path and the shortcut of a block with torchvision's attribute names."""
    path = [Unit(block.conv1, block.bn1), Unit(block.conv2, block.bn2)]
    if hasattr(block, "conv3"):
        path.append(Unit(block.conv3, block.bn3))
    return path, None if block.downsample is None else Unit(block.downsample[0], block.downsample[1])


class Block(nn.Module):
    def __init__(self, source: nn.Module) -> None:
        super().__init__()
        for name, child in source.named_children():
            self.add_module(name, child)
        self.downsample, self.stride = source.downsample, source.stride

    def units(self) -> list[Unit]:
        path, shortcut = block_units(self)
        return path if shortcut is None else [*path, shortcut]

    def forward(self, x: Tensor, foldings: Foldings | None = None, keep: Tensor | None = None) -> Tensor:
        return residual_block(*block_units(self), fold(self.units()) if foldings is None else foldings, x, keep, x)


class Stage(nn.Sequential, Checkpointable):
    def forward(self, x: Tensor, foldings: Foldings | None = None, keep: Tensor | None = None) -> Tensor:
        block: Any
        for block in self:
            x = self.run(block, x, foldings, keep)
            keep = subsample(keep, block.stride)
        return x


class ResNet(nn.Module):
    """Gives the maps of layer1 to layer4. The stem and layer1 never train."""

    def __init__(self, name: str, dilation: bool, stages: int = 4) -> None:
        super().__init__()
        if name not in RESNETS:
            raise ValueError(f"backbone must be one of {', '.join(RESNETS)}, got {name!r}")
        if dilation and name in ("resnet18", "resnet34"):
            raise ValueError(f"{name} cannot be dilated; use resnet50 or a larger one")
        dilated = [False, False, dilation]
        source = torchvision.models.get_model(name, norm_layer=FrozenBatchNorm2d, replace_stride_with_dilation=dilated)
        self.conv1, self.bn1, self.maxpool = source.conv1, source.bn1, source.maxpool
        self.stage_names = STAGES[:stages]
        for stage in self.stage_names:
            self.add_module(stage, Stage(*[Block(block) for block in getattr(source, stage)]))
        self.channels = [stage[-1].units()[-1].conv.out_channels for stage in self.stages()]
        self.strides = [4, 8, 16, 16 if dilation else 32]
        self.conv1.requires_grad_(False)
        self.stages()[0].requires_grad_(False)
        self._fixed_foldings: Foldings | None = None

    def stages(self) -> list[Any]:
        return [getattr(self, name) for name in self.stage_names]

    def fold(self) -> Foldings:
        if self._fixed_foldings is not None:
            return self._fixed_foldings
        return fold(
            [
                Unit(self.conv1, self.bn1),
                *[unit for stage in self.stages() for block in stage for unit in block.units()],
            ]
        )

    @torch.no_grad()
    def fix_weights(self, dtype: torch.dtype) -> None:
        """Folds once and for all. Only for an owner who knows that the weights will never change."""
        workspace = Workspace()
        self._fixed_foldings = {
            conv: Folded(weight.to(dtype, memory_format=torch.channels_last), bias, workspace)
            for conv, (weight, bias, _) in self.fold().items()
        }

    def forward(self, images: Tensor, keep: Tensor | None = None, foldings: Foldings | None = None) -> list[Tensor]:
        """With `keep` [B, H, W], a top-left rectangle per image, each result is that of the image alone."""
        foldings = self.fold() if foldings is None else foldings
        x = images if keep is None else images.where(keep[:, None], 0)
        keep = subsample(keep, 2)
        x = conv_norm_relu(Unit(self.conv1, self.bn1), foldings, x.contiguous(memory_format=torch.channels_last), keep)
        x, keep = self.maxpool(x), subsample(keep, 2)
        if keep is not None and self.stages()[0][0].conv1.kernel_size != (1, 1):
            x = x * keep[:, None]
        maps = []
        for stage in self.stages():
            x, keep = stage(x, foldings, keep), subsample(keep, stage[0].stride)
            maps.append(x)
        return maps
