"""Runs a module's own `forward`, and puts off each convolution until it is known what follows it.

The `forward` must be wiring (see machinery/wiring.py). It gets a stand-in for `self`, and `Value`s for tensors. A
convolution that has been put off absorbs a fixed norm, a parallel 1x1 branch, a shortcut and a ReLU. Any other child,
and any that has a hook or has been edited, is called as usual.
"""

import weakref
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastdetr.cpu.convolution import output_shape
from fastdetr.integrations.convolutions.norms import Affines, is_fixed_norm, is_plain_tensor
from fastdetr.integrations.machinery.swapping import host_class
from fastdetr.integrations.machinery.wiring import is_wiring
from fastdetr.nn.folding import Folded, convolution_dtype, convolve, fold, is_plain_convolution
from fastdetr.nn.stock import has_hooks, is_stock


def wiring_of(module: object) -> FunctionType | None:
    """The function that calling the module would run, if that is wiring and nothing else would run with it."""
    if not isinstance(module, nn.Module) or has_hooks(module) or module._compiled_call_impl is not None:
        return None
    forward: Any = module.forward
    if host_class(module).__call__ is not nn.Module.__call__ or not isinstance(forward, MethodType):
        return None
    function: Any = forward.__func__
    return function if forward.__self__ is module and is_wiring(function) else None


def run_fused(module: nn.Module, x: Tensor, affines: Affines) -> Any:
    """Returns `module(x)`, for a module that has `wiring_of`."""
    run = _Run(affines)
    return run.call(module, Value(run, x)).result()


class _Convolution(NamedTuple):
    """conv(x) + shortcut, with `folded` in place of conv's own weight and bias. It has not run yet."""

    conv: nn.Conv2d
    x: Tensor
    folded: Folded
    shortcut: Tensor | None = None

    def run(self, relu: bool = False) -> Tensor:
        x = self.x.contiguous(memory_format=torch.channels_last)
        return convolve(self.conv, x, self.folded, shortcut=self.shortcut, relu=relu)

    def can_add(self, shortcut: object) -> bool:
        """Whether the sum would need no broadcasting and no wider dtype."""
        if not isinstance(shortcut, Tensor) or not is_plain_tensor(shortcut):
            return False
        has_dtype = shortcut.dtype == convolution_dtype(self.folded.weight)
        return has_dtype and shortcut.shape == output_shape(self.conv, self.x)

    def can_merge(self, branch: "_Convolution") -> bool:
        """Whether the branch is a 1x1 convolution of the same pixels as this one's central tap, as in RepVGG."""
        wide = self.conv
        narrow = branch.conv
        is_centred = wide.kernel_size == (3, 3) and wide.padding == wide.dilation
        is_pointwise = narrow.kernel_size == (1, 1) and narrow.padding == (0, 0)
        is_parallel = all(getattr(wide, name) == getattr(narrow, name) for name in ("stride", "groups", "out_channels"))
        has_biases = self.folded.bias is not None and branch.folded.bias is not None
        return self.x is branch.x and is_centred and is_pointwise and is_parallel and has_biases

    def merged(self, branch: "_Convolution") -> "_Convolution":
        assert self.folded.bias is not None and branch.folded.bias is not None
        weight = self.folded.weight.clone()
        weight[:, :, 1:2, 1:2].add_(branch.folded.weight)
        return self._replace(folded=Folded(weight, self.folded.bias + branch.folded.bias))


class Value:
    """Stands for a tensor in a `forward` that is wiring. It holds the tensor, or the convolution that will give it."""

    def __init__(self, run: "_Run", content: Any) -> None:
        self.run = run
        self.content = content
        if isinstance(content, _Convolution):
            run.deferred.append(weakref.ref(self))

    def result(self) -> Any:
        """The tensor, which is computed now if it has not been."""
        if isinstance(self.content, _Convolution):
            self.content = self.content.run()
        return self.content

    def open_convolution(self) -> _Convolution | None:
        """The convolution, if it has not run and has no shortcut yet."""
        is_open = isinstance(self.content, _Convolution) and self.content.shortcut is None
        return self.content if is_open else None

    def __add__(self, other: "Value | int") -> "Value":
        other = self.run.value_of(other)
        fused = self._fused_sum(other) or other._fused_sum(self)
        return Value(self.run, fused or self.result() + other.result())

    __radd__ = __add__

    def __iadd__(self, other: "Value | int") -> "Value":
        other = self.run.value_of(other)
        fused = self._fused_sum(other)
        if fused:
            self.content = fused
        else:
            self.run.compute_deferred()
            self.content += other.content
        return self

    def _fused_sum(self, other: "Value") -> _Convolution | None:
        own = self.open_convolution()
        branch = other.open_convolution()
        if own is None or other is self:
            return None
        if branch is not None and own.can_merge(branch):
            return own.merged(branch)
        if branch is not None and branch.can_merge(own):
            return branch.merged(own)
        if type(other.content) is int and other.content == 0:
            return own
        shortcut = other.result()
        return own._replace(shortcut=shortcut) if own.can_add(shortcut) else None


class _Run:
    """One call of a module that is wiring, with those of its children that are wiring too."""

    def __init__(self, affines: Affines) -> None:
        self.affines = affines
        self.deferred: list[weakref.ref[Value]] = []  # weak, since a value that nobody holds need never be computed

    def value_of(self, operand: Any) -> Value:
        return operand if isinstance(operand, Value) else Value(self, operand)

    def compute_deferred(self) -> None:
        """Must come before any code that may overwrite a tensor that a deferred convolution has yet to read."""
        for reference in self.deferred:
            value = reference()
            if value is not None:
                value.result()
        self.deferred.clear()

    def call(self, child: Any, value: Value) -> Value:
        """Stands for `child(value)`."""
        if is_stock(child, nn.Identity):
            return value
        if is_plain_convolution(child) and is_plain_tensor(child.weight) and _is_batch(value.result()):
            return Value(self, _Convolution(child, value.result(), Folded(child.weight, child.bias)))
        if is_stock(child, nn.ReLU) and isinstance(value.content, _Convolution):
            return self._relu(value, child.inplace)
        convolution = value.open_convolution()
        if convolution is not None and is_fixed_norm(child):
            weight, bias, _ = convolution.folded
            folded = fold(weight, bias, self.affines.of(child, convolution_dtype(weight)))
            return Value(self, convolution._replace(folded=folded))
        wiring = wiring_of(child)
        if wiring is not None:
            return self.value_of(wiring(_StandIn(self, child), value))
        if not is_stock(child, nn.AvgPool2d):  # it opens ResNet-D's shortcuts, and overwrites nothing
            self.compute_deferred()
        return Value(self, child(value.result()))

    def _relu(self, value: Value, in_place: bool) -> Value:
        activated = value.content.run(relu=True)
        if not in_place:
            return Value(self, activated)
        value.content = activated
        return value


def _is_batch(value: Any) -> bool:
    return is_plain_tensor(value) and value.dim() == 4


class _StandIn:
    """Stands for `self`, or for one of its attributes, in all the ways that wiring can use them."""

    def __init__(self, run: _Run, target: Any) -> None:
        self.__run = run
        self.__target = target

    def __getattr__(self, name: str) -> "_StandIn | None":
        attribute = getattr(self.__target, name)
        return None if attribute is None else _StandIn(self.__run, attribute)

    def __iter__(self) -> Iterator["_StandIn | None"]:
        return (None if child is None else _StandIn(self.__run, child) for child in self.__target)

    def __bool__(self) -> bool:
        return bool(self.__target)

    def __call__(self, argument: Value | int) -> Value:
        return self.__run.call(self.__target, self.__run.value_of(argument))
