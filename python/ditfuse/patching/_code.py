"""What can be told from a block's code without running it."""

import ast
import functools
import inspect
import textwrap
import types
from collections.abc import Iterable
from typing import Any

from torch import nn

_METHODS = (types.FunctionType, staticmethod, classmethod, property)
_LOOKUPS = {"id", "hash", "get", "setdefault", "pop", "add"}
# An attention processor is handed its module under the second.
_OWN_NAMES = {"self", "attn"}


def methods_of(kind: type) -> list[Any]:
    """The tracer does not notice when one is replaced, as extensions to a model often do."""
    bases = (base for base in kind.__mro__[:-1] if base is not nn.Module)
    return [value for base in bases for value in vars(base).values() if type(value) in _METHODS]


def _functions(methods: Iterable[Any]) -> list[Any]:
    return [method for method in methods if inspect.isfunction(method) and method.__name__ != "__init__"]


def names_in(methods: Iterable[Any]) -> set[str]:
    """Every attribute that they may use."""
    codes = [function.__code__ for function in _functions(methods)]
    return {name for code in codes for name in (*code.co_names, *code.co_consts) if isinstance(name, str)}


def uses_itself_as_a_key(methods: Iterable[Any]) -> bool:
    """A twin could not stand for such a module."""
    return any(map(_has_own_key, _functions(methods)))


@functools.cache
def _has_own_key(function: Any) -> bool:
    if function.__module__ and function.__module__.startswith("torch."):
        return False
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return False
    keys: list[ast.expr] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Subscript):
            keys += getattr(node.slice, "elts", [node.slice])
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], (ast.In, ast.NotIn)):
            keys.append(node.left)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", None)) in _LOOKUPS:
            keys += node.args[:1]
    return any(isinstance(key, ast.Name) and key.id in _OWN_NAMES for key in keys)
