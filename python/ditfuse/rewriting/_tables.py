"""A table with a row for each token is as large as the stream. Models make six at once; we make each when it is due."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .. import ops
from ._memory import Memory
from ._sizes import LENGTH
from ._tidy import remove_unused
from .nodes import (
    ARRANGEMENTS,
    LABEL,
    add_node,
    argument,
    example,
    is_real,
    is_symbolic,
    operation,
    shape,
    spelling,
    unwidened,
)

_CHEAP = {"add", "to", "chunk", "unbind", "select", "narrow", "getitem", "neg", "tanh"} | ARRANGEMENTS


def _summed(small: Tensor, large: Tensor) -> Tensor:
    """In one pass, where torch would first widen the large one."""
    if large.ndim < 2 or torch.broadcast_shapes(small.shape, large.shape) != large.shape:
        return small + large
    return ops.gated_residual(small.expand_as(large), large)


def _has_tokens(node: Node) -> bool:
    return any(is_symbolic(size) or size > LENGTH for size in example(node).shape[:-1])


def _addends(node: Node, axis: int, memory: Memory) -> list[Node] | None:
    """Of a sum that nothing else needs, and that can be taken apart along this axis, counted from the end."""
    if spelling(node) != "add" or len(node.args) != 2 or node.kwargs or len(node.users) != 1 or memory.writers(node):
        return None
    addends = list(map(unwidened, node.args))
    sizes = shape(node) or ()
    for addend in addends:
        own = shape(addend) or ()
        if not is_real(addend) or memory.writers(addend) or len(own) < -axis or own[axis] != sizes[axis]:
            return None
    return addends if _has_tokens(node) and not all(map(_has_tokens, addends)) else None


def _split(pieces: Any, memory: Memory) -> None:
    whole = pieces.args[0]
    axis = argument(pieces, 2 if operation(pieces) == "chunk" else 1, "dim", 0)
    if not is_real(whole) or type(axis) is not int:
        return
    axis -= len(shape(whole) or ()) * (axis >= 0)
    if not (addends := _addends(whole, axis, memory)) or any(operation(user) != "getitem" for user in pieces.users):
        return
    if any(type(user.args[1]) is not int for user in pieces.users) or memory.escapes(whole):
        return
    count = [argument(pieces, 1, "chunks")] * (operation(pieces) == "chunk")
    small, large = sorted(addends, key=_has_tokens)
    small = _added(pieces, "to", small, example(whole).dtype)  # Widening this one widens the sum.
    parts = [_added(pieces, operation(pieces), addend, *count, axis) for addend in (small, large)]
    for user in list(pieces.users):
        terms = [_added(user, operator.getitem, part, user.args[1]) for part in parts]
        total = _added(user, operator.add, *terms)
        total.target = _summed
        total.meta[LABEL] = ()
        user.replace_all_uses_with(total)


def _added(before: Node, target: Any, *args: Any) -> Node:
    first, *others = map(example, args)
    with (first[0] if isinstance(first, tuple) else first).fake_mode:
        value = getattr(first, target)(*others) if isinstance(target, str) else target(first, *others)
    return add_node(before, target, *args, like=value)


def split_sums(graph: Graph) -> None:
    """(a + b).chunk(n) becomes a sum for each chunk."""
    memory = Memory(graph)
    for node in list(graph.nodes):
        if operation(node) in ("chunk", "unbind") and node.args and node.args[0] in memory.order:
            _split(node, memory)
    remove_unused(graph)


def postpone(graph: Graph) -> None:
    """What is made cheaply from the graph's inputs alone moves to its first use. They are held all along anyway."""
    memory = Memory(graph)
    ready = dict.fromkeys(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        sources = node.all_input_nodes
        is_cheap = node.target is _summed or (spelling(node) in _CHEAP and isinstance(example(node), (Tensor, tuple)))
        if is_cheap and all(source in ready for source in sources) and not any(map(memory.writers, (node, *sources))):
            ready[node] = None
    for node in reversed(ready):
        if node.op != "placeholder" and node.users:
            min(node.users).prepend(node)
