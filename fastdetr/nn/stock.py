"""Fused paths stand in for a module only while it is exactly what they assume it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.utils.checkpoint import checkpoint

from fastdetr.cpu.linear import linear
from fastdetr.nn.monkeypatches import is_monkeypatched


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module would run a hook: its own, or one that is registered for all modules."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_stock(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the module is of exactly this class, with no hook and no replaced `forward`."""
    if type(module) is not kind or has_hooks(module):
        return False
    return "forward" not in module.__dict__ and not is_monkeypatched(kind.forward)


def dropout_rate(module: nn.Dropout) -> float:
    """The share that the module would drop now."""
    return module.p if module.training else 0.0


class FastLinear:
    """A mixin for nn.Linear, which gives its large products on a CPU to oneDNN."""

    def forward(self: Any, input: Tensor) -> Tensor:
        """Maps [..., N] to [..., M]."""
        are_plain = type(input) is Tensor and type(self.weight) is nn.Parameter
        if are_plain and input.is_cpu and not input.is_nested and not is_monkeypatched(nn.Linear.forward):
            return linear(input, self.weight, self.bias)
        return super().forward(input)  # type: ignore[misc]


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module is an unmodified nn.Linear, with or without `FastLinear`."""
    kind = type(module)
    is_linear = kind is nn.Linear or (isinstance(module, FastLinear) and kind.forward is FastLinear.forward)
    return is_linear and is_stock(module, kind) and not is_monkeypatched(nn.Linear.forward)


def apply_linear(module: nn.Linear, inputs: Tensor) -> Tensor:
    """Calls a linear layer, by the faster route if it is unmodified."""
    if is_stock(module, nn.Linear):
        return linear(inputs, module.weight, module.bias)
    return module(inputs)


class Checkpointable:
    """A container whose layers can be recomputed in the backward pass to save memory."""

    checkpointing = False

    def run(self, layer: Callable[..., Any], *inputs: Any) -> Any:
        """Returns `layer(*inputs)`. With `checkpointing`, the layer keeps nothing for the backward pass."""
        if self.checkpointing and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False)
        return layer(*inputs)
