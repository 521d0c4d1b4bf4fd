"""What a function, or a class's method, would run: its code and that of every helper it reaches.

Each function gets a digest of its syntax tree, without comments, docstrings or annotations. Functions of PyTorch,
NumPy and the like are not followed; they count by name.
"""

import ast
import collections
import functools
import hashlib
import inspect
import operator
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from fastdetr.integrations.machinery.syntax_trees import canonical, syntax_tree

_LIBRARIES = (
    *("torch", "torchvision", "numpy", "scipy", "accelerate", "packaging", "typing_extensions"),
    *("transformers.utils", "transformers.modeling_utils", "transformers.modeling_layers"),
    # Deformable attention's compiled op is the same to us whoever provides it.
    *("MultiScaleDeformableAttention", "groundingdino._C", "mmcv._ext", "fastdetr.integrations.deformable_extension"),
    "mmengine",
    *sys.stdlib_module_names,
)
_LIBRARY_PREFIXES = tuple(f"{name}." for name in _LIBRARIES)
_NAMED_TUPLE_METHODS = set(vars(collections.namedtuple("Empty", ())))
_MISSING = object()
# A namespace, a name in it, and what that name meant when the fingerprint was taken.
Binding = tuple[Mapping[str, Any], str, object]


class Body(NamedTuple):
    """The parts of a function that can be changed in place, as IPython's autoreload does."""

    code: CodeType
    defaults: tuple[object, ...]

    @classmethod
    def of(cls, function: FunctionType) -> "Body":
        """Takes them as they are now."""
        return cls(function.__code__, _defaults_of(function))

    def is_that_of(self, function: FunctionType) -> bool:
        """Whether the function still has this code and these default arguments."""
        defaults = _defaults_of(function)
        has_same_defaults = len(defaults) == len(self.defaults) and all(map(operator.is_, defaults, self.defaults))
        return has_same_defaults and function.__code__ is self.code


@dataclass
class Fingerprint:
    """The code that something would run.

    Attributes:
        digests: "name:digest" for each function. It is "unreadable" if the source does not tell what runs.
        files: Where those functions are defined.
        methods: The names looked up on `self`, which an instance could shadow.
    """

    digests: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)
    _bindings: list[Binding] = field(default_factory=list)
    _bodies: dict[FunctionType, Body] = field(default_factory=dict)
    _looked_up: set[tuple[type, str]] = field(default_factory=set)
    _method_places: dict[int, tuple[type, str]] = field(default_factory=dict)
    _helper_names: dict[str, str] = field(default_factory=dict)
    _own_packages: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, owner: type | FunctionType, entries: Sequence[str] = ("forward",)) -> "Fingerprint":
        """Takes the fingerprint of a function, or of a class's `entries` methods."""
        fingerprint = cls()
        if isinstance(owner, type):
            # torchvision's own detectors are hosts, though to everybody else it is a library.
            fingerprint._own_packages = {
                base.__module__ for base in owner.__mro__ if base.__module__.startswith("torchvision")
            }
            for name in entries:
                fingerprint._add_method(owner, name)
        else:
            fingerprint._add_function(owner, None)
        return fingerprint

    def rebound_name(self) -> str | None:
        """A method, helper or constant that has been replaced since the fingerprint was taken, or None."""
        for namespace, name, value in self._bindings:
            if namespace.get(name, _MISSING) is not value:
                return name
        for function, body in self._bodies.items():
            if not body.is_that_of(function):
                return function.__name__
        return None

    def _is_library(self, module_name: str | None) -> bool:
        return f"{module_name}.".startswith(_LIBRARY_PREFIXES) and module_name not in self._own_packages

    def _own_bases(self, owner: type) -> list[type]:
        """A class that `exec` or `types.new_class` made names a library as its module, but is not found there."""

        def is_of_library(base: type) -> bool:
            return self._is_library(base.__module__) and hasattr(sys.modules.get(base.__module__), base.__name__)

        return [base for base in owner.__mro__ if not is_of_library(base)]

    def _add_method(self, owner: type, name: str) -> None:
        """Every definition counts, since an override may call `super()`."""
        if (owner, name) in self._looked_up:
            return
        self._looked_up.add((owner, name))
        for base in self._own_bases(owner):
            self._bindings.append((vars(base), name, vars(base).get(name, _MISSING)))
            function = _function_in(vars(base).get(name))
            if function is not None:
                self.methods.add(name)
                self._note_method(function, base, name)
                self._add_function(function, owner)

    # One known function that is put in the place of another leaves the set of digests as it was, if the other is
    # still reached. The next two methods notice that.

    def _note_method(self, function: object, base: type, name: str) -> None:
        first_base, first_name = self._method_places.setdefault(id(function), (base, name))
        if first_base is not base or first_name != name:
            self.digests |= {f"{first_name}:unreadable", f"{name}:unreadable"}

    def _note_helper(self, function: object, name: str) -> None:
        own_name = getattr(function, "__name__", name)
        if self._helper_names.setdefault(name, own_name) != own_name:
            self.digests.add(f"{name}:unreadable")

    def _add_function(self, function: object, owner: type | None) -> None:
        wrappers = 0
        while hasattr(function, "__wrapped__") and self._is_library(_defining_module(function)):
            # transformers wraps every layer for checkpointing, and so wraps a patched one again.
            wrappers += _defining_module(function) != "transformers.modeling_layers"
            function = function.__wrapped__
        if not isinstance(function, FunctionType):
            self.digests.add(f"{getattr(function, '__name__', type(function).__name__)}:unreadable")
            return
        if function in self._bodies:
            return
        self._bodies[function] = Body.of(function)
        self.files.add(function.__code__.co_filename)
        tree = syntax_tree(function.__code__)
        if tree is None or wrappers > len(getattr(tree, "decorator_list", ())) or _has_other_defaults(function, tree):
            self.digests.add(f"{function.__name__}:unreadable")
            return
        meanings = sorted(set(self._follow_names(function, tree, owner)))
        digest = hashlib.sha256(repr((canonical(tree), meanings)).encode()).hexdigest()
        self.digests.add(f"{function.__name__}:{digest[:12]}")

    def _follow_names(self, function: FunctionType, tree: ast.AST, owner: type | None) -> Iterator[str]:
        """Adds the helpers that the function names, and yields what its other names stand for."""
        code = function.__code__
        nodes = [node for statement in _body(tree) for node in ast.walk(statement)]
        self_name = code.co_varnames[0] if owner is not None and code.co_argcount else None
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        state = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}  # it sets these itself
        for path in dict.fromkeys(filter(None, map(_dotted_path, nodes))):
            first, *rest = path
            if owner is not None and first in (self_name, "super") and rest:
                self._add_method(owner, rest[0])
            elif first in cells and first != "__class__":
                yield from self._follow({first: cells[first].cell_contents}, path)
            elif first not in (*code.co_varnames, *code.co_cellvars, *state):
                yield from self._follow(function.__globals__, path)
        if owner is not None and any(_is_computed_getattr(node, self_name) for node in nodes):
            self._add_class(owner, with_constructor=False)

    def _follow(self, namespace: Mapping[str, Any], path: Sequence[str]) -> Iterator[str]:
        name, *rest = path
        value = namespace.get(name, _MISSING)
        if isinstance(value, ModuleType) and rest and rest[0] not in vars(value):
            getattr(value, rest[0], None)  # a lazy module fills its namespace now, and not on the first call
        self._bindings.append((namespace, name, value))
        if isinstance(value, ModuleType):
            yield from self._follow(vars(value), rest) if rest else ()
        elif isinstance(value, bool | int | float | str | tuple | list) and not name.startswith("__"):
            yield f"{name}={value!r}"
        elif isinstance(value, torch.jit.ScriptFunction):  # PyTorch's object, but the host's code
            self._add_function(getattr(value, "_torchdynamo_inline", value), None)
        elif value is _MISSING or not callable(value):
            return
        elif self._is_library(_defining_module(inspect.unwrap(value))) and self._is_library(_defining_module(value)):
            if getattr(value, "__name__", name) != name:
                yield f"{name} is {value.__name__}"
        elif isinstance(value, type):
            self._add_class(value, with_constructor=True)
        else:
            self._note_helper(value, name)
            self._add_function(value, None)

    def _add_class(self, owner: type, with_constructor: bool) -> None:
        for base in self._own_bases(owner):
            for name, value in vars(base).items():
                is_generated = hasattr(base, "_fields") and name in _NAMED_TUPLE_METHODS
                if _function_in(value) is not None and not is_generated and (with_constructor or name != "__init__"):
                    self._add_method(owner, name)


def _defaults_of(function: FunctionType) -> tuple[object, ...]:
    return *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()


def _written_defaults(tree: Any) -> list[ast.expr]:
    return [*tree.args.defaults, *filter(None, tree.args.kw_defaults)]


def _has_other_defaults(function: FunctionType, tree: ast.AST) -> bool:
    """Whether a default argument that is written as a constant has been given another value since."""
    written = _written_defaults(tree)
    actual = _defaults_of(function)
    if len(written) != len(actual):
        return True
    pairs = zip(written, actual, strict=True)
    return any(isinstance(node, ast.Constant) and repr(node.value) != repr(value) for node, value in pairs)


def _function_in(attribute: object) -> object | None:
    """What a class attribute would call, or None if it is plain data."""
    if isinstance(attribute, property):
        return attribute.fget
    if isinstance(attribute, staticmethod | classmethod):
        return attribute.__func__
    is_method = callable(attribute) or isinstance(attribute, functools.partialmethod)
    return attribute if is_method and not isinstance(attribute, type) else None


def _defining_module(value: object) -> str | None:
    """`functools.wraps` copies `__module__`, but not the globals."""
    if isinstance(value, FunctionType):
        return value.__globals__.get("__name__")
    if isinstance(value, functools.partial):
        return None  # its arguments may be anybody's
    if hasattr(value, "__wrapped__"):
        return type(value).__module__
    return getattr(value, "__module__", None) or type(value).__module__


def _dotted_path(node: ast.AST) -> tuple[str, ...] | None:
    """("F", "l1_loss") for `F.l1_loss`, and ("super", "forward") for `super().forward`."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Call) and _dotted_path(node.func) == ("super",):
        return ("super",)
    if isinstance(node, ast.Attribute):
        start = _dotted_path(node.value)
        return start and (*start, node.attr)
    return None


def _is_computed_getattr(node: ast.AST, self_name: str | None) -> bool:
    """Such a call could reach any method."""
    if not (isinstance(node, ast.Call) and _dotted_path(node.func) == ("getattr",) and len(node.args) > 1):
        return False
    return _dotted_path(node.args[0]) == (self_name,) and not isinstance(node.args[1], ast.Constant)


def _body(tree: Any) -> list[ast.AST]:
    """A function's statements and its default values, without annotations and decorators."""
    statements = tree.body if isinstance(tree.body, list) else [tree.body]
    return [*statements, *_written_defaults(tree)]
