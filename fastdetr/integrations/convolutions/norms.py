"""BatchNorm layers whose statistics are fixed, and which can therefore be folded into a convolution."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdetr.integrations.machinery.known_code import KnownCode
from fastdetr.integrations.machinery.replacement import Replacement, mixin_for
from fastdetr.integrations.machinery.swapping import mix_in, trial_copy
from fastdetr.nn.folding import Affine, affines_of
from fastdetr.nn.monkeypatches import is_monkeypatched
from fastdetr.nn.stock import has_hooks

_STATISTICS = ("weight", "bias", "running_mean", "running_var")


class FrozenNorm(Replacement):
    """The FrozenBatchNorm2d of torchvision and of most repositories, in one pass rather than two."""

    known = KnownCode("norms/frozen norm")

    def cannot_fuse(self: Any, x: Tensor) -> str | None:
        """Says why this call must run the host's code, or returns None."""
        dtypes = x.dtype, torch.promote_types(x.dtype, torch.float32)
        if x.dim() != 4 or self.eps <= 0 or self.weight.dtype not in dtypes:
            return "PyTorch's batch norm does not take its input or its epsilon"
        return None

    def fused_forward(self: Any, x: Tensor) -> Tensor:
        """Normalises [B, C, H, W]."""
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class DETRFrozenNorm(FrozenNorm):
    """That of DETR and transformers, whose epsilon is written in `forward`."""

    known = KnownCode("norms/DETR frozen norm")

    @property
    def eps(self) -> float:
        """What the host's code adds to the variance."""
        return 1e-5


def replace_frozen_norm(module: nn.Module) -> str | None:
    """For a module that is called a frozen BatchNorm, and has the four vectors of one."""
    if "FrozenBatchNorm" not in type(module).__name__ or not all(hasattr(module, name) for name in _STATISTICS):
        return None
    mix_in(module, mixin_for(module, [FrozenNorm, DETRFrozenNorm], _try_out))
    return "one pass, or folded into its convolution"


def _try_out(module: nn.Module, mixin: type[FrozenNorm]) -> None:
    """Compares a norm from a new release of its package with its replacement."""
    with trial_copy(module) as probe:
        for name in _STATISTICS:
            getattr(probe, name).uniform_(0.5, 1.5)
        probe.running_var[0] = 1e-5  # so that epsilon matters
        x = torch.randn(2, len(probe.weight), 2, 2)
        expected = probe(x)
        mix_in(probe, mixin)
        torch.testing.assert_close(probe.fused_forward(x), expected, atol=1e-4, rtol=1e-4)


def is_fixed_norm(module: Any) -> bool:
    """Whether a call now would only scale and shift each channel, by amounts that need no gradient."""
    if isinstance(module, FrozenNorm):
        if type(module).forward is not Replacement.forward or module.known.later_edit(module):  # type: ignore[arg-type]
            return False
    elif (
        type(module) not in (nn.BatchNorm2d, nn.SyncBatchNorm)
        or module.training
        or is_monkeypatched(type(module).forward)
    ):
        return False
    return _has_constant_statistics(module) and not _is_intercepted(module)


def _has_constant_statistics(norm: Any) -> bool:
    vectors = [getattr(norm, name) for name in _STATISTICS]
    if not all([is_plain_tensor(vector) for vector in vectors]):
        return False
    return not (torch.is_grad_enabled() and any([vector.requires_grad for vector in vectors]))


def is_plain_tensor(value: object) -> bool:
    """Whether the value is a tensor, and not of a subclass such as a sharded or quantised one."""
    return type(value) in (Tensor, nn.Parameter)


def _is_intercepted(module: nn.Module) -> bool:
    return has_hooks(module) or "forward" in module.__dict__


class Affines:
    """The scales and shifts of the fixed norms in a network, for one call of it.

    The first request computes them all, so that they share the same few launches.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._computed: dict[torch.dtype, dict[nn.Module, Affine]] = {}

    def of(self, norm: Any, dtype: torch.dtype) -> Affine:
        """Returns the scale and shift of a norm for which `is_fixed_norm` holds, for a convolution in `dtype`."""
        if dtype not in self._computed:
            norms = [other for other in _norms_in(self._network) if other.weight.device == norm.weight.device]
            self._computed[dtype] = _constant_affines(norms, dtype) if norms else {}
        return self._computed[dtype].get(norm) or _constant_affines([norm], dtype)[norm]


@torch.no_grad()
def _constant_affines(norms: list[Any], dtype: torch.dtype) -> dict[nn.Module, Affine]:
    return dict(zip(norms, affines_of(norms, dtype), strict=True))


def _norms_in(network: nn.Module) -> Iterator[Any]:
    """Leaves out whatever is beneath a hook, which may yet load or change it."""
    for child in network._modules.values():
        if child is None or _is_intercepted(child):
            continue
        if is_fixed_norm(child):
            yield child
        elif child._modules:
            yield from _norms_in(child)
