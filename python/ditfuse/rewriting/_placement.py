"""Where our results go: into the tensor that they would be joined into, or over an input that is done with."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .. import ops
from . import _calls
from ._memory import FILLS, Memory, outs_of
from ._side_by_side import rows_for
from ._tidy import size_node
from .nodes import (
    LABEL,
    add_node,
    argument,
    example,
    is_foreign,
    operation,
    rank,
    shape,
    takes_any_layout,
    was_contiguous,
)

_FILLS_VIEWS = (_calls.norm, _calls.residual, _calls.residual_and_norm, _calls.activation, _calls.heads)
_OURS = (*_FILLS_VIEWS, _calls.attention)


def _slot(result: Any) -> tuple[Any, int] | None:
    """The node of ours that makes this result, and which of its calls does."""
    if operation(result) == "getitem" and result.args[0].target in _FILLS_VIEWS and len(result.args[0].args) > 1:
        return result.args[0], result.args[1]
    return (result, 0) if result.target in _FILLS_VIEWS else None


def _joint(sizes: list[int], dtype: torch.dtype, device: torch.device, heads_first: bool) -> Tensor:
    if not heads_first:
        return ops.empty(sizes, dtype, device)
    return ops.empty((sizes[0], sizes[2], sizes[1], sizes[3]), dtype, device).transpose(1, 2)


def _filled(joint: Tensor, *pieces: Tensor) -> Tensor:
    return joint


def _add_own(before: Node, function: Any, *args: Any, like: Node, fills: bool = False) -> Node:
    node = add_node(before, function, *args, like=like)
    node.meta |= {LABEL: (), FILLS: fills}
    return node


def _join_in_place(cat: Any, memory: Memory) -> bool:
    pieces = list(cat.args[0])
    axis = argument(cat, 1, "dim", 0)
    value = example(cat)
    if "out" in cat.kwargs or any(rank(p) != rank(cat) or example(p).dtype != value.dtype for p in pieces):
        return False
    slots = {p: slot for p in pieces if len(p.users) == 1 and (slot := _slot(p)) and "out" not in slot[0].args[slot[1]]}
    if not slots or len(set(pieces)) < len(pieces):
        return False
    earliest = min((node for node, _ in slots.values()), key=memory.order.__getitem__)
    sizes = [size_node(size, earliest) for size in value.shape]
    lengths = [size_node(example(piece).shape[axis], earliest) for piece in pieces]
    if None in (*sizes, *lengths):
        return False
    heads_first = any(node.args[number].get("layout") == "BHSD" for node, number in slots.values())
    joint = _add_own(earliest, _joint, sizes, value.dtype, value.device, heads_first, like=cat)
    views = add_node(earliest, "split", joint, lengths, axis, like=cat)
    results = []
    for position, piece in enumerate(pieces):
        node, number = slots.get(piece, (cat, 0))
        view = add_node(node, "__getitem__", views, position, like=cat)
        if piece in slots:
            node.update_arg(number, {**node.args[number], "out": view})
        results.append(piece if piece in slots else add_node(cat, "copy_", view, piece, like=cat))
    cat.replace_all_uses_with(_add_own(cat, _filled, joint, *results, like=cat, fills=True))
    cat.graph.erase_node(cat)
    return True


def join_in_place(graph: Graph) -> None:
    memory = Memory(graph)
    for node in list(graph.nodes):
        pieces = node.args[0] if operation(node) == "cat" and shape(node) and node.args else None
        if isinstance(pieces, (list, tuple)) and not rows_for(node, memory):
            _join_in_place(node, memory)


def _offers(node: Node, number: int, call: Any) -> list[tuple[str, Node]]:
    """The arguments that this call's result could take the place of, the best first."""
    if "parts" in call:
        return [("x", call["parts"][0]["x"])] * (len(call["parts"]) == 1)
    names = ["residual"] if node.target is _calls.residual_and_norm and number == 0 else ["residual", "x"]
    return [(name, call[name]) for name in names if name in call]


def overwrite_spare_inputs(graph: Graph) -> None:
    memory = Memory(graph)
    for node in graph.nodes:
        taken = outs_of(node)
        for number, call in enumerate(node.args if node.target in _OURS else ()):
            for name, tensor in () if "out" in call else _offers(node, number, call):
                # A kernel copes with any overlap, but the parts of q and k take several.
                calls = [each for position, each in enumerate(node.args) if position != number]
                others = [*taken, *(part["x"] for each in calls for part in each.get("parts", ()))]
                if memory.is_spare(tensor, node) and all(memory.are_apart(tensor, other) for other in others):
                    node.update_arg(number, {**call, "spare": name})
                    taken.append(tensor)
                    break


def allow_other_layouts(graph: Graph) -> None:
    """Our results are laid out as suits the kernels. torch's operations do not mind, but `view` and strangers may."""
    memory = Memory(graph)
    changed: set[Node] = set()
    for node in list(graph.nodes):
        sources = changed.intersection(node.all_input_nodes)
        if takes_any_layout(node):
            continue
        if LABEL in node.meta or sources:
            changed.add(node)
        is_retyping = shape(node) and node.all_input_nodes and example(node).dtype != _dtype(node.all_input_nodes[0])
        if sources and operation(node) in ("view", "view_as") and not memory.writers(node) and not is_retyping:
            node.target = str(node.target).replace("view", "reshape")
        elif is_foreign(node) or node.op == "output" or operation(node) in ("as_strided", "view_as_complex", "view"):
            for source in filter(was_contiguous, sources):
                if node.op == "output" or all(memory.order[w] < memory.order[node] for w in memory.writers(source)):
                    node.replace_input_with(source, add_node(node, "contiguous", source, like=source))


def _dtype(node: Node) -> torch.dtype | None:
    return getattr(example(node), "dtype", None)
