"""torchvision's ResNets with frozen BatchNorm, run through the folded path.

A layer that has a hook or has been replaced is called as torchvision would call it.
"""

from typing import Any, NamedTuple

import torch
import torchvision
from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from fastdetr.config import RESNETS
from fastdetr.cpu.convolution import Workspace
from fastdetr.nn.folding import Folded, affines_of, convolve, fold_all, is_plain_convolution, zero_outside
from fastdetr.nn.stock import Checkpointable, has_hooks, is_stock

STAGES = ("layer1", "layer2", "layer3", "layer4")
# Each convolution that has absorbed its norm, with the result.
Foldings = dict[nn.Module, Folded]


class Unit(NamedTuple):
    """A convolution and the norm that follows it."""

    conv: Any
    norm: Any


def fold_units(units: list[Unit]) -> Foldings:
    """Folds those of the units that are unmodified."""
    plain = [unit for unit in units if is_plain_convolution(unit.conv) and is_stock(unit.norm, FrozenBatchNorm2d)]
    if not plain:
        return {}
    affines = affines_of([unit.norm for unit in plain])
    convs = [unit.conv for unit in plain]
    return dict(zip(convs, fold_all(convs, affines), strict=True))


def _run_unit(
    unit: Unit,
    activation: nn.Module,
    folded: Folded | None,
    x: Tensor,
    keep: Tensor | None,
    shortcut: Tensor | None = None,
) -> Tensor:
    """activation(norm(conv(x)) + shortcut), zero where `keep` [B, h, w] is False."""
    if folded is not None and is_stock(activation, nn.ReLU):
        return convolve(unit.conv, x, folded, shortcut=shortcut, relu=True, keep=keep)
    out = unit.norm(unit.conv(x)) if folded is None else convolve(unit.conv, x, folded)
    if shortcut is not None:
        out = out + shortcut
    return zero_outside(activation(out), keep)


def _subsample(keep: Tensor | None, stride: int) -> Tensor | None:
    """The mask after a layer with this stride, which leaves ceil(size / stride) pixels."""
    if keep is None or stride == 1:
        return keep
    return keep[:, ::stride, ::stride].contiguous()


class Block(nn.Module):
    """A residual block that takes over the layers of one of torchvision's basic or bottleneck blocks."""

    relu: nn.Module

    def __init__(self, source: Any) -> None:
        super().__init__()
        for name, child in source.named_children():
            self.add_module(name, child)
        self.downsample = source.downsample
        self.stride = source.stride

    def path(self) -> list[Unit]:
        """The two or three units of the main path."""
        units = [Unit(self.conv1, self.bn1), Unit(self.conv2, self.bn2)]
        if hasattr(self, "conv3"):
            units.append(Unit(self.conv3, self.bn3))
        return units

    def units(self) -> list[Unit]:
        """Those of the main path, and the shortcut's if it is one."""
        if is_stock(self.downsample, nn.Sequential) and len(self.downsample) == 2:
            return [*self.path(), Unit(*self.downsample)]
        return self.path()

    def forward(self, x: Tensor, foldings: Foldings | None = None, keep: Tensor | None = None) -> Tensor:
        """Maps [B, C, H, W] to [B, N, h, w]. `foldings` and `keep` are as for `ResNet.forward`.

        With `keep`, whatever feeds a spatial convolution is zeroed outside the images, as that convolution's own
        padding would be for each image alone.
        """
        if foldings is None:
            foldings = fold_units(self.units())
        *inner, last = path = self.path()
        out = x
        for unit, following in zip(inner, path[1:], strict=True):
            if keep is not None:
                keep = _subsample(keep, unit.conv.stride[0])
            out = _run_unit(unit, self.relu, foldings.get(unit.conv), out, _keep_for(following.conv, keep))
        shortcut, folded = self._shortcut(x, foldings, foldings.get(last.conv))
        # The next block starts as this one does.
        return _run_unit(last, self.relu, folded, out, _keep_for(self.conv1, keep), shortcut)

    def _shortcut(self, x: Tensor, foldings: Foldings, last: Folded | None) -> tuple[Tensor, Folded | None]:
        """The shortcut, and the last unit's folding. That takes over the shortcut's bias, which saves a pass."""
        if self.downsample is None:
            return x, last
        own = foldings.get(self.downsample[0]) if is_stock(self.downsample, nn.Sequential) else None
        if own is None or last is None:
            return self.downsample(x), last
        assert own.bias is not None and last.bias is not None
        return convolve(self.downsample[0], x, own._replace(bias=None)), last._replace(bias=last.bias + own.bias)


def _keep_for(conv: Any, keep: Tensor | None) -> Tensor | None:
    """The mask for a convolution's input. A 1x1 convolution reads no neighbours, and so needs none."""
    return None if keep is None or conv.kernel_size == (1, 1) else keep


class Stage(nn.Sequential, Checkpointable):
    """The blocks that work at one resolution."""

    def forward(self, x: Tensor, foldings: Foldings | None = None, keep: Tensor | None = None) -> Tensor:
        """Takes the arguments of `Block.forward`, and runs the blocks in turn."""
        block: Any
        for block in self:
            x = self.run(block, x, foldings, keep)
            keep = _subsample(keep, block.stride)
        return x


class ResNet(nn.Module):
    """A ResNet without its classifier. The stem and layer1 never train.

    Args:
        name: torchvision's name for it, such as "resnet50".
        dilation: Whether layer4 is dilated rather than strided.
        stages: How many of the four stages to keep.
    """

    def __init__(self, name: str, dilation: bool, stages: int = 4) -> None:
        super().__init__()
        if name not in RESNETS:
            raise ValueError(f"backbone must be one of {', '.join(RESNETS)}, got {name!r}")
        if dilation and name in ("resnet18", "resnet34"):
            raise ValueError(f"{name} cannot be dilated; use resnet50 or a larger one")
        dilated = [False, False, dilation]
        source = torchvision.models.get_model(name, norm_layer=FrozenBatchNorm2d, replace_stride_with_dilation=dilated)
        self.conv1 = source.conv1
        self.bn1 = source.bn1
        self.relu = source.relu
        self.maxpool = source.maxpool
        self.stage_names = STAGES[:stages]
        for stage in self.stage_names:
            self.add_module(stage, Stage(*[Block(block) for block in getattr(source, stage)]))
        self.channels = [stage[-1].path()[-1].conv.out_channels for stage in self.stages()]
        self.strides = [4, 8, 16, 16 if dilation else 32]
        self.conv1.requires_grad_(False)
        self.stages()[0].requires_grad_(False)
        self._fixed_foldings: Foldings | None = None
        self._layers_when_fixed: list[nn.Module] = []

    def stages(self) -> list[Any]:
        """The modules layer1, layer2 and so on."""
        return [getattr(self, name) for name in self.stage_names]

    def fold(self) -> Foldings:
        """Folds every unmodified unit, for one or more calls of `forward`."""
        if self._fixed_foldings is not None and self._is_as_fixed():
            return self._fixed_foldings
        units = [Unit(self.conv1, self.bn1)]
        for stage in self.stages():
            units += [unit for block in stage for unit in block.units()]
        return fold_units(units)

    @torch.no_grad()
    def fix_weights(self, dtype: torch.dtype) -> None:
        """Folds once and for all, in `dtype`. Only for an owner who knows that the weights will never change."""
        workspace = Workspace()
        self._fixed_foldings = {
            conv: Folded(folded.weight.to(dtype, memory_format=torch.channels_last), folded.bias, workspace)
            for conv, folded in self.fold().items()
        }
        self._layers_when_fixed = self._layers()

    def _layers(self) -> list[nn.Module]:
        return [layer for layer in self.modules() if layer is not self]

    def _is_as_fixed(self) -> bool:
        """A hook may keep an activation, which the fixed path would overwrite."""
        layers = self._layers()
        is_edited = any([has_hooks(layer) or "forward" in layer.__dict__ for layer in layers])
        return not is_edited and layers == self._layers_when_fixed

    def forward(self, images: Tensor, keep: Tensor | None = None, foldings: Foldings | None = None) -> list[Tensor]:
        """Returns each stage's feature map, [B, C, H / stride, W / stride].

        Args:
            images: [B, 3, H, W].
            keep: Boolean [B, H, W], True on a top-left rectangle of each image. Each image's result is then that of
                its rectangle alone.
            foldings: From `fold`, to share it between calls.
        """
        if foldings is None:
            foldings = self.fold()
        if keep is not None:
            images = images.where(keep[:, None], 0)
        x = images.contiguous(memory_format=torch.channels_last)
        keep = _subsample(keep, 2)
        x = _run_unit(Unit(self.conv1, self.bn1), self.relu, foldings.get(self.conv1), x, keep)
        keep = _subsample(keep, 2)
        x = zero_outside(self.maxpool(x), _keep_for(self.stages()[0][0].conv1, keep))
        maps = []
        for stage in self.stages():
            x = stage(x, foldings, keep)
            keep = _subsample(keep, stage[0].stride)
            maps.append(x)
        return maps
