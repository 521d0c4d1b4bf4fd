"""Changing one module's behaviour without touching its class, its package or its parameters."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn


class CannotPatch(Exception):
    """A module that looks replaceable is not; the message says why."""


def mix_in(module: nn.Module, mixin: type) -> None:
    """Gives the module a subclass of its class in which the mixin's methods come first.

    Unlike a replaced `forward` attribute, this survives deepcopy, pickling and DataParallel.
    """
    host: type = type(module)
    module.__class__ = _subclass(mixin, host)


def host_class(module: nn.Module) -> type:
    """The class that the module had before it was patched."""
    return getattr(type(module), "unpatched_class", type(module))


def is_ours(module: nn.Module) -> bool:
    """Whether the module is one of fastdetr's own, or has been patched. The benchmarks' baselines are not ours."""
    origin = type(module).__module__
    return hasattr(module, "unpatched_class") or (origin.startswith("fastdetr.") and ".bench." not in origin)


@functools.cache
def _subclass(mixin: type, host: type) -> type:
    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not subclass:  # a user's own subclass of it, which pickle finds by name
            return object.__reduce_ex__(self, protocol)
        return _blank, (mixin, host), self.__getstate__()

    # The same name, since libraries look modules up by it.
    members = {"__reduce_ex__": reduce, "unpatched_class": host, "__module__": mixin.__module__}
    if getattr(mixin, "keeps_module_name", False):
        members |= {"__module__": host.__module__, "__qualname__": host.__qualname__}
    subclass = type(host.__name__, (mixin, host), members)
    return subclass


def _blank(mixin: type, host: type) -> Any:
    return object.__new__(_subclass(mixin, host))


@contextmanager
def trial_copy(module: nn.Module, to_cpu: bool = True) -> Iterator[Any]:
    """Yields a copy to try a replacement on, and keeps the caller's random state. Any failure raises CannotPatch."""
    with torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            duplicate = copy.deepcopy(module)
            yield duplicate.to("cpu", torch.float32) if to_cpu else duplicate
        except CannotPatch:
            raise
        except AssertionError:
            raise CannotPatch("it computes something else than our replacement") from None
        except Exception as error:  # other people's code, on inputs it may not expect
            first_line = str(error).partition("\n")[0]
            raise CannotPatch(
                f"it could not be tried on a small input ({type(error).__name__}: {first_line})"
            ) from None
