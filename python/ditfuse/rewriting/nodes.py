"""Reads the nodes of a graph from torch's tracer, however each operation was spelled."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

__all__ = ["argument", "example", "factors", "operation", "shape", "terms", "uncast", "unwidened"]

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# The same values in another arrangement.
ARRANGEMENTS = {"view", "reshape", "flatten", "unflatten", "transpose", "permute", "movedim", "contiguous"}
ARRANGEMENTS |= {"squeeze", "unsqueeze", "rearrange", "view_as", "reshape_as"}
# In a node's meta: the report's words for a node of ours.
LABEL = "ditfuse"

_SYNONYMS = {
    "iadd": "add_",
    "isub": "sub_",
    "imul": "mul_",
    "itruediv": "div_",
    "multiply": "mul",
    "subtract": "sub",
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "swapaxes": "transpose",
    "swapdims": "transpose",
    "and_": "and",
    "or_": "or",
    "not_": "not",
    "is_": "is",
    **{name: name[1:] + "_" for name in ("iand", "ior", "ixor", "ipow", "imod", "ifloordiv", "ilshift", "irshift")},
}
_TORCHS_OWN = ("torch", "torch.functional", "torch.nn.functional", "_operator", "builtins", "einops.einops")


class Product(NamedTuple):
    """The second term of an `addcmul`, which has no node."""

    first: Node
    second: Node


def assign(target: Tensor, index: Any, value: Any) -> Tensor:
    """`target[index] = value` with a result, by which later nodes can name what it leaves."""
    target[index] = value
    return target


def spelling(node: Any) -> str:
    """As `operation`, but one that works in place ends in an underscore."""
    if not isinstance(node, Node) or node.op not in ("call_method", "call_function"):
        return ""
    if node.target is assign:
        return "assign_"
    if isinstance(node.target, str):
        return _SYNONYMS.get(node.target, node.target)
    home = getattr(node.target, "__module__", None) or ""
    name = getattr(node.target, "__name__", "") if home in _TORCHS_OWN or home.startswith("torch._C") else ""
    return _SYNONYMS.get(name, name)


def operation(node: Any) -> str:
    """torch's name for what a node does, be it a function, a method or an operator, in place or not. Or else ""."""
    return spelling(node).removesuffix("_")


def is_foreign(node: Node) -> bool:
    """Whether it calls an extension's op, or a layer, about which torch's conventions say nothing."""
    return node.op in ("call_function", "call_module") and not spelling(node) and LABEL not in node.meta


def takes_any_layout(node: Node) -> bool:
    """Whether it is a product, or an extension's op that says that it does."""
    return operation(node) == "linear" or torch.Tag.flexible_layout in getattr(node.target, "tags", ())


def argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    """A method's own tensor is at position 0."""
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def example(node: Any) -> Any:
    """What the tracer knows of a node's value: for a tensor, a fake one."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def hint(size: Any) -> Any:
    """What a size was when it was traced. Reading that in any other way would tie the graph to it."""
    return size.node.hint if isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)) else size


def is_symbolic(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def shape(node: Any) -> tuple[int, ...] | None:
    """As traced, or None for what is no tensor. A length may differ in later calls, but is never 1 unless it is now."""
    value = example(node)
    if not isinstance(value, Tensor) or value.is_nested or value.layout != torch.strided:
        return None
    sizes = tuple(map(hint, value.shape))
    return None if None in sizes else sizes


def rank(node: Any) -> int:
    return len(shape(node) or ())


def is_real(node: Any) -> bool:
    """Whether it is a tensor that the kernels take."""
    value = example(node)
    if not rank(node) or value.dtype not in DTYPES or value.device.type not in ("cpu", "cuda"):
        return False
    return type(value).__name__ == "FakeTensor"  # A subclass has maths of its own.


def was_contiguous(node: Any) -> bool:
    if (sizes := shape(node)) is None:
        return False
    step = 1
    for size, stride in reversed(list(zip(sizes, example(node).stride(), strict=True))):
        if size != 1 and hint(stride) != step:
            return False
        step *= size
    return True


def cast_from(node: Any) -> Node | None:
    """The floating tensor of which this is only a conversion, or a dense copy."""
    if operation(node) not in ("to", "contiguous") or not is_real(node) or not is_real(source := node.args[0]):
        return None
    return source if example(source).device == example(node).device else None


def uncast(node: Any) -> Any:
    """What a node is before any conversions between floating types."""
    while source := cast_from(node):
        node = source
    return node


def unwidened(node: Any) -> Any:
    """What it is before conversions that lose nothing. The kernels widen as they read."""
    while (source := cast_from(node)) and example(node).dtype in (torch.float32, example(source).dtype):
        node = source
    return node


def _both_orders(first: Any, second: Any) -> list[tuple[Any, Any]]:
    return [(first, second), (second, first)]


def terms(node: Any) -> list[tuple[Any, Any]]:
    """A sum's two terms, in both orders. Empty for anything else."""
    if operation(node) == "add" and len(node.args) == 2 and not node.kwargs:
        return _both_orders(*node.args)
    if operation(node) == "addcmul" and len(node.args) == 3 and node.kwargs in ({}, {"value": 1}):
        return _both_orders(node.args[0], Product(*node.args[1:]))
    return []


def factors(node: Any) -> list[tuple[Any, Any]]:
    """A product's two factors, in both orders. Empty for anything else."""
    if isinstance(node, Product):
        return _both_orders(*node)
    is_product = operation(node) == "mul" and len(node.args) == 2 and not node.kwargs
    return _both_orders(*node.args) if is_product else []


def nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.map_arg(arguments, found.append)
    return list(dict.fromkeys(found))


def add_node(before: Node, target: Callable | str, *args: Any, like: Any = None, **kwargs: Any) -> Node:
    """A function or, by its name, a method. Its value is taken to be like that of `like`."""
    graph = before.graph
    with graph.inserting_before(before):
        node = graph.create_node("call_method" if isinstance(target, str) else "call_function", target, args, kwargs)
    node.meta["example_value"] = example(like)
    return node
