"""Changes to a graph that change no result, and leave patterns fewer spellings to know."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ._memory import WATCHED, Memory, works_in_place, written_by
from .nodes import LABEL, add_node, argument, assign, example, is_foreign, operation, shape, spelling

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16"}
_CHEAP = {"to", "getitem", "neg", "unsqueeze", "squeeze", "view", "reshape", "transpose", "permute", "cos", "sin"}


def tidy(graph: Graph) -> None:
    for node in list(graph.nodes):
        if operation(node) == "setitem" and isinstance(example(node.args[0]), Tensor):
            node.target = assign
            node.meta["example_value"] = example(node.args[0])
        if operation(node) in _CASTS:
            _tidy_cast(node)
        elif operation(node) == "dropout" and not (argument(node, 1, "p", 0.5) and argument(node, 2, "training", True)):
            _bypass(node)
        elif _is_size(node):
            _tidy_size(node)
    _name_results_of_writes(graph)
    remove_unused(graph)
    _remove_repeats(graph)


def _is_size(node: Node) -> bool:
    return operation(node.args[0]) in ("size", "getattr") if operation(node) == "getitem" else operation(node) == "size"


def _bypass(node: Any, source: Any = None) -> None:
    node.replace_all_uses_with(source or node.args[0])
    node.graph.erase_node(node)


def _tidy_cast(node: Node) -> None:
    """All become `to(dtype)`, which unlike `type_as` keeps no other tensor alive."""
    before = example(node.args[0])
    after = example(node)
    if not isinstance(after, Tensor) or before.device != after.device or {"copy", "memory_format"} & node.kwargs.keys():
        return
    if before.dtype != after.dtype:
        _bypass(node, add_node(node, "to", node.args[0], after.dtype, like=node))
    elif before.untyped_storage() is after.untyped_storage():
        _bypass(node)


def _tidy_size(node: Node) -> None:
    """Asking a tensor for its size would keep it from being fused away."""
    if isinstance(example(node), torch.SymInt) and isinstance(size := size_node(example(node), node), Node):
        _bypass(node, size)


def size_node(size: Any, before: Node) -> Node | int | None:
    """A size in terms of the graph's inputs, or None if it is no plain sum or product of theirs."""
    return _computed(size.node.expr, before) if isinstance(size, torch.SymInt) else size


def _computed(expression: Any, before: Node) -> Node | int | None:
    if expression.is_number:
        return int(expression)
    if expression.is_Add or expression.is_Mul:
        parts = [_computed(part, before) for part in expression.args]
        combine = operator.add if expression.is_Add else operator.mul
        return None if None in parts else functools.reduce(lambda a, b: _combined(combine, a, b, before), parts)
    inputs = before.graph.find_nodes(op="placeholder")
    return next(
        (n for n in inputs if isinstance(example(n), torch.SymInt) and example(n).node.expr == expression), None
    )


def _combined(combine: Any, first: Any, second: Any, before: Node) -> Node:
    return add_node(before, combine, first, second, like=combine(example(first), example(second)))


def _name_results_of_writes(graph: Graph) -> None:
    """After `x.mul_(y)`, readers of x read that node, so a chain in place looks like any other."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    for node in filter(works_in_place, graph.nodes):
        target: Any = node.args[0]
        if shape(node) == shape(target):
            for user in [user for user in target.users if order[user] > order[node]]:
                user.replace_input_with(target, node)


def remove_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        is_pure = not (is_foreign(node) or WATCHED in node.meta or written_by(node) or _draws(node))
        if node.op.startswith("call") and not node.users and is_pure and example(node) is not None:
            graph.erase_node(node)


def _draws(node: Node) -> bool:
    return LABEL not in node.meta and any(word in spelling(node) for word in ("rand", "dropout", "bernoulli", "normal"))


def _is_copy(node: Node) -> bool:
    name = spelling(node)
    if name in ("mul", "div", "repeat_interleave") and len(node.args) > 1 and "rounding_mode" not in node.kwargs:
        is_one = isinstance(node.args[1], (int, float)) and node.args[1] == 1
        return is_one and shape(node) == shape(node.args[0]) and example(node).dtype == example(node.args[0]).dtype
    return False


def _remove_repeats(graph: Graph) -> None:
    """Multiplying by one, and preparing one table for q and again for k."""
    memory = Memory(graph)
    seen: dict[str, Node] = {}

    def is_private(node: Node) -> bool:
        return not memory.writers(node) and not any(u.op == "output" for m in memory.sharers(node) for u in m.users)

    for node in list(graph.nodes):
        if not shape(node) or not is_private(node) or any(map(memory.writers, node.all_input_nodes)):
            continue
        if _is_copy(node):
            _bypass(node)
        elif spelling(node) in _CHEAP:
            first = seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
            # A view costs nothing to keep. A converted stream would be held for as long as both its uses.
            if first is not node and (spelling(node) != "to" or memory.escapes(node.all_input_nodes[0])):
                _bypass(node, first)
