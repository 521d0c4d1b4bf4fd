"""Which code can be given feature maps in channels-last memory.

The values are the same in either layout, but `view` and compiled extensions may refuse the unusual one.
"""

import functools
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any_only, tree_map_only

from fastdetr.integrations.machinery.swapping import host_class

# Their detectors and backbones are known to run in channels-last memory.
_TRUSTED_PACKAGES = ("torch", "torchvision", "timm", "transformers", "ultralytics", "math", "collections")
_DEPEND_ON_LAYOUT = {"view", "view_as", "as_strided", "data_ptr", "apply"}


def takes_channels_last(network: nn.Module) -> bool:
    """Whether all the code that the network and its parts run works in any layout."""
    parts = list(network.modules())
    if any(isinstance(part, nn.InstanceNorm2d) for part in parts):  # see `keep_gradient_layout`
        return False
    return all(_works_in_any_layout(host_class(part), "forward") for part in parts)


@functools.cache
def _works_in_any_layout(owner: type, entry: str) -> bool:
    """Reads the method and those that it names. A call to anything else outside the trusted packages rules it out."""
    own_classes = [base for base in owner.__mro__ if base is not object and not _is_trusted(base)]
    methods = [entry]
    for method in methods:  # this list grows
        for function in [vars(base)[method] for base in own_classes if method in vars(base)]:
            function = getattr(function, "__func__", function)
            if not isinstance(function, FunctionType):
                continue
            names = set(_names_in(function.__code__))
            helpers = [function.__globals__[name] for name in names if name in function.__globals__]
            if names & _DEPEND_ON_LAYOUT or not all(_is_trusted(helper, own_classes) for helper in helpers):
                return False
            methods += names.difference(methods)
    return True


def _is_trusted(value: object, own_classes: Sequence[type] = ()) -> bool:
    if any(value is own for own in own_classes):  # as in super(Block, self)
        return True
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0] in _TRUSTED_PACKAGES
    if callable(value):
        return str(getattr(value, "__module__", None)).partition(".")[0] in _TRUSTED_PACKAGES
    return True  # plain data


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether the tensor is a batch of maps in channels-last memory, and not in the usual layout too."""
    return tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()


def in_usual_layout(outputs: Any) -> Any:
    """Returns the outputs, which may be nested, with a contiguous copy of each channels-last map."""
    if not tree_any_only(Tensor, is_channels_last, outputs):
        return outputs
    return tree_map_only(Tensor, _contiguous_copy, outputs)


def _contiguous_copy(tensor: Tensor) -> Tensor:
    if not is_channels_last(tensor):
        return tensor
    if tensor.grad_fn is not None:  # or the gradient would keep the usual layout all down the residual sums
        tensor.register_hook(_gradient_in_channels_last)
    return tensor.contiguous()


def _gradient_in_channels_last(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous(memory_format=torch.channels_last)


def keep_gradient_layout(maps: Any) -> None:
    """Keeps a channels-last gradient from reaching the code that gave one image's maps in the usual layout on a CPU.

    PyTorch's batch and instance norms silently misread such a gradient once it has passed through a `view`.
    """
    if type(maps) is not Tensor or maps.grad_fn is None or not maps.is_cpu:
        return
    if maps.dim() == 4 and maps.shape[0] == 1 and maps.is_contiguous():
        maps.register_hook(_gradient_in_usual_layout)


def _gradient_in_usual_layout(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous()


def images_in_channels_last(value: Any) -> Any:
    """Converts a batch of colour images, so that the stem's maps, which are the largest, need no converting."""
    if type(value) is Tensor and value.dim() == 4 and value.shape[1] == 3:
        return value.contiguous(memory_format=torch.channels_last)
    return value
