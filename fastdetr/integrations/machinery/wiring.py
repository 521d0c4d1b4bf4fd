"""Recognises a `forward` that is only wiring: it passes its input from child to child, and adds their results.

Such code never looks at a tensor. So it can be run, as it is, on objects that only stand for tensors.
"""

import ast
import functools
from types import CodeType, FunctionType

from fastdetr.integrations.machinery.syntax_trees import syntax_tree


def is_wiring(function: object) -> bool:
    """Whether the function takes `self` and one input, and is made of nothing but the following.

    - `self.child(value)`, `value + value`, `name += value`, assignments to plain names and `return value`.
    - `for child in self.children:`, or `in self`.
    - `if` on `self.name`, `self.name is None`, `self.name is not None` and `hasattr(self, "name")`.
    """
    return isinstance(function, FunctionType) and _is_wiring_code(function.__code__)


@functools.cache
def _is_wiring_code(code: CodeType) -> bool:
    tree = syntax_tree(code)
    if not isinstance(tree, ast.FunctionDef) or code.co_argcount != 2 or code.co_freevars:
        return False
    if tree.args.vararg or tree.args.kwarg or tree.args.kwonlyargs:
        return False
    return _Grammar(tree, code).are_statements(tree.body)


class _Grammar:
    def __init__(self, tree: ast.FunctionDef, code: CodeType) -> None:
        loops = [node.target for node in ast.walk(tree) if isinstance(node, ast.For)]
        self.self_name = code.co_varnames[0]
        self.child_names = {target.id for target in loops if isinstance(target, ast.Name)}
        self.value_names = set(code.co_varnames[1:]) - self.child_names

    def are_statements(self, nodes: list[ast.stmt]) -> bool:
        return all(self.is_statement(node) for node in nodes)

    def is_statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Expr(ast.Constant()):  # a docstring
                return True
            case ast.Assign([ast.Name(name)], value) | ast.AugAssign(ast.Name(name), ast.Add(), value):
                return name in self.value_names and self.is_value(value)
            case ast.Return(value):
                return self.is_value(value)
            case ast.If(test, body, otherwise):
                return self.is_condition(test) and self.are_statements(body + otherwise)
            case ast.For(ast.Name(), children, body, []):
                return (self.is_self(children) or self.is_child(children)) and self.are_statements(body)
        return False

    def is_value(self, node: ast.expr | None) -> bool:
        match node:
            case ast.Name(name):
                return name in self.value_names
            case ast.Constant(0):  # as in `side = 0 if self.bn is None else self.bn(x)`
                return True
            case ast.Call(child, [argument], []):
                return self.is_child(child) and self.is_value(argument)
            case ast.BinOp(left, ast.Add(), right):
                return self.is_value(left) and self.is_value(right)
            case ast.IfExp(test, first, second):
                return self.is_condition(test) and self.is_value(first) and self.is_value(second)
        return False

    def is_condition(self, node: ast.expr) -> bool:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                return self.is_condition(operand)
            case ast.BoolOp(_, operands):
                return all(self.is_condition(operand) for operand in operands)
            case ast.Compare(child, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                return self.is_child(child)
            case ast.Call(ast.Name("hasattr"), [owner, ast.Constant()], []):
                return self.is_self(owner)
        return self.is_child(node)

    def is_child(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute):
            return self.is_self(node.value)
        return isinstance(node, ast.Name) and node.id in self.child_names

    def is_self(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and node.id == self.self_name
