"""What a function, or a class's method, would run: its code and that of every helper it reaches.

Each function gets a digest of its syntax tree, without comments, docstrings or annotations. Functions of PyTorch,
NumPy and the like are not followed; they count by name.
"""

import ast
import collections
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

_LIBRARIES = (
    *("torch", "torchvision", "numpy", "scipy", "accelerate", "packaging", "typing_extensions"),
    *("transformers.utils", "transformers.modeling_utils", "transformers.modeling_layers"),
    # Deformable attention's compiled op is the same to us whoever provides it.
    *("MultiScaleDeformableAttention", "groundingdino._C", "mmcv._ext", "fastdetr.integrations.deformable_extension"),
    "mmengine",
    *sys.stdlib_module_names,
)
_LIBRARY_PREFIXES = tuple(f"{name}." for name in _LIBRARIES)
_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")
_NAMED_TUPLE_METHODS = set(vars(collections.namedtuple("Empty", ())))
_MISSING = object()
# A namespace, a name in it, and what that name meant when the fingerprint was taken.
Binding = tuple[Mapping[str, Any], str, object]


@dataclass
class Fingerprint:
    """The code that something would run.

    Attributes:
        digests: "name:digest" for each function. The digest is "unreadable" if the source is not to be had.
        files: Where those functions are defined.
        methods: The names looked up on `self`, which an instance could shadow.
    """

    digests: set[str] = field(default_factory=set)
    files: set[str] = field(default_factory=set)
    methods: set[str] = field(default_factory=set)
    _bindings: list[Binding] = field(default_factory=list)
    _code: dict[FunctionType, CodeType] = field(default_factory=dict)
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
        for function, code in self._code.items():
            if function.__code__ is not code:  # as IPython's autoreload does it
                return function.__name__
        return None

    def _is_library(self, module_name: str | None) -> bool:
        return f"{module_name}.".startswith(_LIBRARY_PREFIXES) and module_name not in self._own_packages

    def _add_method(self, owner: type, name: str) -> None:
        """Every definition counts, since an override may call `super()`."""
        if name in self.methods:
            return
        definitions = []
        for base in owner.__mro__:
            if not self._is_library(base.__module__):
                self._bindings.append((vars(base), name, vars(base).get(name, _MISSING)))
                definitions.append(_function_in(vars(base).get(name)))
        functions = [function for function in definitions if function is not None]
        if functions:
            self.methods.add(name)
        for function in functions:
            self._add_function(function, owner)

    def _add_function(self, function: object, owner: type | None) -> None:
        wrappers = 0
        while hasattr(function, "__wrapped__") and self._is_library(_defining_module(function)):
            # transformers wraps every layer for checkpointing, and so wraps a patched one again.
            wrappers += _defining_module(function) != "transformers.modeling_layers"
            function = function.__wrapped__
        if not isinstance(function, FunctionType):
            self.digests.add(f"{getattr(function, '__name__', type(function).__name__)}:unreadable")
            return
        if function in self._code:
            return
        self._code[function] = function.__code__
        self.files.add(function.__code__.co_filename)
        tree = syntax_tree(function.__code__)
        if tree is None or wrappers > len(getattr(tree, "decorator_list", ())):
            self.digests.add(f"{function.__name__}:unreadable")
            return
        meanings = sorted(set(self._follow_names(function, tree, owner)))
        digest = hashlib.sha256(repr((_canonical(tree), meanings)).encode()).hexdigest()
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
            self._add_function(value, None)

    def _add_class(self, owner: type, with_constructor: bool) -> None:
        for base in owner.__mro__:
            if self._is_library(base.__module__):
                continue
            for name, value in vars(base).items():
                function = _function_in(value)
                is_generated = hasattr(base, "_fields") and name in _NAMED_TUPLE_METHODS
                if function is not None and not is_generated and (with_constructor or name != "__init__"):
                    self._bindings.append((vars(base), name, value))
                    self._bindings.append((vars(owner), name, vars(owner).get(name, _MISSING)))
                    self.methods.add(name)
                    self._add_function(function, owner)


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
    return [*statements, *tree.args.defaults, *filter(None, tree.args.kw_defaults)]


def _canonical(node: object) -> object:
    """The tree as nested tuples. Unlike `ast.dump`, they are the same on every version of Python."""
    if isinstance(node, list):
        return tuple(_canonical(item) for item in node if not _is_docstring(item))
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
    return type(node).__name__, *[(name, _canonical(value)) for name, value in fields if value not in (None, [])]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def syntax_tree(code: CodeType) -> ast.AST | None:
    """None if there is no source, or if the file no longer holds the code that was imported from it."""
    linecache.checkcache(code.co_filename)
    trees, compiled = _parse("".join(linecache.getlines(code.co_filename)))
    return trees.get((code.co_name, code.co_firstlineno)) if code in compiled else None


@functools.lru_cache(maxsize=32)
def _parse(source: str) -> tuple[dict[tuple[str, int], ast.AST], set[CodeType]]:
    """A file's functions by name and first line, and the code that they compile to."""
    try:
        module = ast.parse(source)
        pending = [compile(module, "<host>", "exec", dont_inherit=True)]
    except SyntaxError:  # the file is being edited
        return {}, set()
    compiled = set()
    while pending:
        code = pending.pop()
        compiled.add(code)
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    trees: dict[tuple[str, int], ast.AST] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            trees[node.name, first_line] = node
        elif isinstance(node, ast.Lambda):
            trees["<lambda>", node.lineno] = node
    return trees, compiled
