"""Running a host's own code with some of its global names bound to something else, while its module stays as it is."""

import dis
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FunctionType
from typing import Any, ClassVar

import torch

from fastdetr.integrations.machinery.fingerprint import Body
from fastdetr.runtime.backends import current_backend

# Takes a global's name and value, and returns what the copy should see instead, or the value itself.
Substitute = Callable[[str, Any], Any]
_MISSING = object()


class Rebound:
    """Makes copies of functions in which some globals are substituted. A copy follows later changes to the rest.

    Args:
        substitute: Chooses the replacements.
    """

    def __init__(self, substitute: Substitute) -> None:
        self._substitute = substitute
        self._copies: dict[FunctionType, tuple[Body, Mapping[str, Any], FunctionType]] = {}

    def __call__(self, function: Any) -> Any:
        """Returns the copy, or the function itself if it has nothing to substitute or cannot be copied safely."""
        if not isinstance(function, FunctionType):
            return function
        if hasattr(function, "__wrapped__"):
            return self._rewrapped(function)
        if function in self._copies:
            body, seen, duplicate = self._copies[function]
            current = function.__globals__
            if body.is_that_of(function) and all(current.get(name, _MISSING) is seen[name] for name in seen):
                return duplicate
        return self._copy(function)

    def _copy(self, function: FunctionType) -> FunctionType:
        instructions = list(_instructions(function.__code__))
        names = {step.argval for step in instructions if step.opname == "LOAD_GLOBAL"}
        seen = {name: function.__globals__.get(name, _MISSING) for name in names}
        changes = {name: self._substitute(name, value) for name, value in seen.items() if value is not _MISSING}
        changes = {name: value for name, value in changes.items() if value is not seen[name]}
        # A copy has globals of its own, so what it assigned to one would not reach the module.
        writes_globals = "globals" in names or any(
            step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in instructions
        )
        duplicate = function
        if changes and not writes_globals:
            duplicate = _like(function, function.__globals__ | changes, function.__closure__)
        self._copies[function] = Body.of(function), seen, duplicate
        return duplicate

    def changes(self, host: type[torch.nn.Module]) -> bool:
        """Whether the class's `forward` has anything to substitute."""
        forward = host.forward
        return self(forward) is not forward

    def _rewrapped(self, wrapper: FunctionType) -> FunctionType:
        """A decorated function's copy keeps its decorators."""
        inner = wrapper.__wrapped__  # type: ignore[attr-defined]
        duplicate = self(inner)
        if duplicate is inner or wrapper.__closure__ is None:
            return wrapper
        cells = tuple(CellType(duplicate) if cell.cell_contents is inner else cell for cell in wrapper.__closure__)
        return _like(wrapper, wrapper.__globals__, cells)


class OverOurLeaf:
    """The base of a mixin that runs the host's `forward`, whatever it is now, with the substitutions of `rebound`."""

    rebound: ClassVar[Rebound]

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        """Takes the host's arguments, and returns its result."""
        if current_backend() == "reference":
            return self.unpatched_class.forward(self, *arguments, **options)
        _refresh(type(self))
        return type(self).rebound_forward(self, *arguments, **options)


@torch.compiler.assume_constant_result
def _refresh(patched_class: Any) -> None:
    """Leaves the copy on the class, since torch.compile cannot call a function that this returned."""
    forward = patched_class.rebound(patched_class.unpatched_class.forward)
    if vars(patched_class).get("rebound_forward") is not forward:
        patched_class.rebound_forward = forward


def _like(function: FunctionType, namespace: dict[str, Any], closure: tuple[CellType, ...] | None) -> FunctionType:
    duplicate = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    duplicate.__kwdefaults__ = function.__kwdefaults__
    return duplicate


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of nested functions and comprehensions too."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
