"""The folded path for ResNets with frozen BatchNorm from torchvision, timm and transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdetr.integrations.machinery.replacement import Replacer
from fastdetr.integrations.machinery.swapping import CannotPatch, mix_in, trial_copy
from fastdetr.nn.folding import Unit, fold, residual_block
from fastdetr.nn.stock import has_hooks

_STATISTICS = ("weight", "bias", "running_mean", "running_var")
_PASSIVE = (nn.ReLU, nn.Identity, nn.AvgPool2d)


class FrozenNorm:
    is_frozen_norm = True
    eps = 1e-5

    def forward(self: Any, x: Tensor) -> Tensor:
        if x.dim() != 4 or self.eps == 0 or self.weight.dtype not in (x.dtype, torch.float32):
            return super().forward(x)  # type: ignore[misc]
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


def _randomise(module: nn.Module) -> None:
    """Trained values may hide a difference, as a gain of zero would."""
    for name, tensor in module.state_dict().items():
        if tensor.dim() == 4:
            nn.init.kaiming_uniform_(tensor)
        elif tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if name.endswith(("weight", "var")) else (-0.5, 0.5)))


def replace_norm(module: nn.Module) -> str | None:
    if "FrozenBatchNorm" not in type(module).__name__ or tuple(dict(module.named_buffers()))[:4] != _STATISTICS:
        return None
    with trial_copy(module) as probe:
        _randomise(probe)
        probe.running_var[0] = 1e-5  # so that epsilon matters
        x = torch.randn(2, len(probe.weight), 2, 2)
        expected = probe(x)
        scale = probe.weight * (probe.running_var + getattr(probe, "eps", FrozenNorm.eps)).rsqrt()
        ours = (x - probe.running_mean[:, None, None]) * scale[:, None, None] + probe.bias[:, None, None]
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
    mix_in(module, FrozenNorm)
    return "one pass, or folded into its convolution"


def _units(module: nn.Module | None) -> list[Unit]:
    leaves = (
        []
        if module is None
        else [part for part in module.modules() if not part._modules and not isinstance(part, _PASSIVE)]
    )
    return [Unit(*pair) for pair in zip(leaves[::2], leaves[1::2], strict=False)]


def _parts(block: Any) -> tuple[list[Unit], Unit | None, list[nn.Module]]:
    """The main path, the shortcut, and any pooling before the shortcut."""
    shortcut = block.shortcut if hasattr(block, "layer") else block.downsample
    if hasattr(block, "layer"):
        path = _units(block.layer)
    else:
        path = [
            Unit(getattr(block, f"conv{n}"), getattr(block, f"bn{n}")) for n in (1, 2, 3) if hasattr(block, f"conv{n}")
        ]
    pools: list[nn.Module] = (
        [] if shortcut is None else [part for part in shortcut.modules() if isinstance(part, nn.AvgPool2d)]
    )
    return path, next(iter(_units(shortcut)), None), pools


class FoldedBlock:
    # Unknown code after the backbone may call .view() in ways that channels-last memory refuses.
    restores_layout = False

    def forward(self: Any, x: Tensor) -> Tensor:
        if any([has_hooks(part) for part in self.modules() if part is not self]):
            return super().forward(x)  # type: ignore[misc]
        path, shortcut, pools = _parts(self)
        x = side = x.contiguous(memory_format=torch.channels_last)
        for pool in pools:
            side = pool(side)
        out = residual_block(path, shortcut, fold([*path, shortcut] if shortcut else path), x, None, side)
        return out.contiguous() if self.restores_layout else out


class ChannelsLastInput:
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x)  # type: ignore[misc]


def replace_block(module: Any) -> str | None:
    """Its norms must have been replaced first."""
    if not all(hasattr(module, name) for name in ("layer", "shortcut")) and not all(
        hasattr(module, name) for name in ("conv1", "bn1", "conv2", "bn2", "downsample")
    ):
        return None
    path, shortcut, _ = _parts(module)
    units = [*path, shortcut] if shortcut else path
    if not all(isinstance(unit.conv, nn.Conv2d) and unit.is_foldable() for unit in units):
        raise CannotPatch("its BatchNorm is not frozen, or its convolutions are not plain ones")
    known = {part for unit in units for part in unit}
    if any(not part._modules and part not in known and not isinstance(part, _PASSIVE) for part in module.modules()):
        raise CannotPatch("it has layers that a plain ResNet block lacks")
    with trial_copy(module) as probe:
        _randomise(probe)
        x = torch.randn(1, path[0].conv.in_channels, 6, 6)
        expected = [probe.train(mode)(x.clone()) for mode in (True, False)]
        mix_in(probe, FoldedBlock)
        torch.testing.assert_close([probe(x)] * 2, expected, atol=1e-3, rtol=1e-3)
    mix_in(module, FoldedBlock)
    return "folded and channels-last"


def finish_layout(root: Any, host_takes_channels_last: bool) -> None:
    """Starts channels-last at each stem, whose maps are the largest."""
    # DETR's mask head copies each map once per query, and in the default layout would transpose every copy.
    if host_takes_channels_last and hasattr(root, "mask_head"):
        for module in root.mask_head.modules():
            if type(module) is nn.Conv2d:
                mix_in(module, ChannelsLastInput)
    stem = None
    for module in root.modules():
        if type(module) is nn.Conv2d and module.in_channels <= 4:
            stem = module
        if isinstance(module, FoldedBlock) and stem is not None and host_takes_channels_last:
            mix_in(stem, ChannelsLastInput)
            stem = None
        blocks = [child for child in module.children() if isinstance(child, FoldedBlock)]
        if blocks and not host_takes_channels_last:
            blocks[-1].restores_layout = True


REPLACERS: list[Replacer] = [Replacer("backbone", replace_norm), Replacer("backbone", replace_block)]
