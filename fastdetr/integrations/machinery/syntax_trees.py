"""The syntax tree of the code that a function runs, and a form of it to compare."""

import ast
import functools
import linecache
from types import CodeType

_IGNORED_FIELDS = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx")


def canonical(node: object) -> object:
    """The tree as nested tuples. Unlike `ast.dump`, they are the same on every version of Python."""
    if isinstance(node, list):
        return tuple(canonical(item) for item in node if not _is_docstring(item))
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS]
    return type(node).__name__, *[(name, canonical(value)) for name, value in fields if value not in (None, [])]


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
