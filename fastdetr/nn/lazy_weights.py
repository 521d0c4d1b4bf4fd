"""Attention weights that are computed when something first reads them.

Attention modules return their weights beside their output, and most callers drop them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Formula = Callable[..., Tensor]


def lazy_weights(formula: Formula, shape: tuple[int, ...], *inputs: Tensor) -> Tensor:
    """Returns `formula(*inputs)`, which ends with a softmax, as a tensor that costs nothing until it is read.

    It has its shape, its dtype and its place in the autograd graph from the start.

    Args:
        formula: Must give the same result whenever it is called.
        shape: The result's.
        inputs: All that the result's gradient reaches.
    """
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return formula(*inputs)  # a compiler drops them if they are unused
    device_type = inputs[0].device.type
    softmax_widens = device_type == "cuda" and torch.is_autocast_enabled(device_type)
    dtype = torch.float32 if softmax_widens else inputs[0].dtype

    def as_called_now(*tensors: Tensor) -> Tensor:
        with torch.autocast(device_type, enabled=False):
            return formula(*tensors).to(dtype).contiguous()

    return _Deferred.apply(as_called_now, shape, dtype, *inputs)


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: Formula, shape: tuple[int, ...], dtype: torch.dtype, *inputs: Tensor) -> Tensor:
        ctx.formula = formula
        ctx.save_for_backward(*inputs)
        weights = Tensor._make_wrapper_subclass(_LazyTensor, shape, dtype=dtype, device=inputs[0].device)
        weights.compute = functools.partial(formula, *[tensor.detach() for tensor in inputs])
        return weights

    @staticmethod
    def backward(ctx: Any, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
        _, grads = torch.autograd.functional.vjp(
            ctx.formula, ctx.saved_tensors, grad_weights, create_graph=torch.is_grad_enabled()
        )
        return None, None, None, *grads


def _on_plain_view(name: str) -> Callable[..., Any]:
    """For a method that reads a tensor's memory without going through an op."""
    return lambda self, *arguments, **options: getattr(self.view(self.shape), name)(*arguments, **options)


class _LazyTensor(Tensor):
    """It has no memory. Every op on it gets its value instead."""

    compute: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @functools.cached_property
    def value(self) -> Tensor:
        with torch.inference_mode(self.is_inference()), torch.no_grad():
            return self.compute()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, lambda lazy: lazy.value, (args, kwargs or {}))
        return op(*args, **kwargs)

    numpy = _on_plain_view("numpy")
    tolist = _on_plain_view("tolist")
    data_ptr = _on_plain_view("data_ptr")
    untyped_storage = _on_plain_view("untyped_storage")
    __dlpack__ = _on_plain_view("__dlpack__")
    __deepcopy__ = _on_plain_view("__deepcopy__")
    __reduce_ex__ = _on_plain_view("__reduce_ex__")
    __repr__ = _on_plain_view("__repr__")  # type: ignore[assignment]
