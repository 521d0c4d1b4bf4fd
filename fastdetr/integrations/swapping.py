"""Changing one module's behaviour without touching its class, its package or its parameters."""

import copy
import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


class Left(Exception):
    """A module that looks replaceable is not; the message says why."""


@functools.cache
def _subclass(mixin: type, base: type) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        return _blank, (mixin, base), self.__getstate__()

    # The same name, since libraries look modules up by it.
    return type(
        base.__name__, (mixin, base), {"__reduce_ex__": reduce, "unpatched_class": base, "__module__": mixin.__module__}
    )


def _blank(mixin: type, base: type) -> Any:
    return object.__new__(_subclass(mixin, base))


def mix_in(module: nn.Module, mixin: type) -> None:
    """Unlike a replaced `forward` attribute, this survives deepcopy, pickling and DataParallel."""
    base: type = type(module)
    module.__class__ = _subclass(mixin, base)


def is_patched(module: nn.Module) -> bool:
    return type(module).__module__.startswith("fastdetr.") and "fastdetr.bench." not in type(module).__module__


@functools.cache
def with_globals(function: Any, **replacements: Any) -> Callable[..., Any]:
    """A copy of the function, without its decorators, that sees other values for some of its module's names."""
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    missing = replacements.keys() - set(function.__code__.co_names)
    if missing:
        raise Left(f"{function.__qualname__} does not use {', '.join(missing)} in this version")
    result = types.FunctionType(
        function.__code__, function.__globals__ | replacements, None, function.__defaults__, function.__closure__
    )
    result.__kwdefaults__ = function.__kwdefaults__
    return result


@contextmanager
def probing(module: nn.Module, to_cpu: bool = True) -> Iterator[Any]:
    """A copy to try things on, with the caller's random state kept. Any failure means "leave it"."""
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            yield copy.deepcopy(module).to("cpu", torch.float32) if to_cpu else copy.deepcopy(module)
        except Left:
            raise
        except AssertionError:
            raise Left("it computes something else than our replacement") from None
        except Exception as error:  # other people's code, on inputs it may not expect
            raise Left(
                f"it could not be checked on a small input ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
            ) from None
