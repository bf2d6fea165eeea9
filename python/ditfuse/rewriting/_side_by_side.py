"""cat(attention, activation), where one product made q, k, v and the activation's input, as in FLUX's single blocks.

The activation works in place. With attention's result in v's columns, the next product's input needs no memory.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from . import _calls
from ._memory import FILLS, Memory
from .nodes import LABEL, add_node, argument, example, hint, operation, rank, shape, takes_any_layout


def _side_by_side(rows: Tensor, first: Tensor, second: Tensor) -> Tensor:
    def column(x: Tensor) -> int | None:
        start = (x.data_ptr() - rows.data_ptr()) // rows.itemsize
        is_part = x.stride()[-2:] == rows.stride()[-2:] and (len(x) == 1 or x.stride() == rows.stride())
        return start if is_part and 0 <= start <= rows.shape[-1] - x.shape[-1] else None

    width = first.shape[-1]
    start = column(second)
    if start is None or start < width or not rows.is_contiguous():
        return torch.cat((first, second), -1)
    is_clear = first.untyped_storage() is not rows.untyped_storage() or column(first) in range(start - 2 * width + 1)
    rows[..., start - width : start] = first if is_clear else first.clone()
    return rows[..., start - width : start + second.shape[-1]]


def rows_for(cat: Any, memory: Memory) -> Node | None:
    """The product's result, if this node joins two such pieces for another product."""
    pieces = cat.args[0] if operation(cat) == "cat" and cat.args and "out" not in cat.kwargs else ()
    if (
        not isinstance(pieces, (list, tuple))
        or len(pieces) != 2
        or pieces[0] is pieces[1]
        or pieces[1].target is not _calls.activation
    ):
        return None
    if rank(cat) != 3 or argument(cat, 1, "dim", 0) not in (-1, 2) or not all(map(takes_any_layout, cat.users)):
        return None
    x = pieces[1].args[0]["x"]
    rows = min(memory.sharers(x), key=memory.order.__getitem__)
    if not rank(rows) or len({((shape(t) or ())[:-1], example(t).dtype) for t in (cat, rows, *pieces)}) > 1:
        return None
    return rows if hint(example(x).storage_offset()) >= hint(example(pieces[0]).shape[-1]) else None


def _is_done_with(rows: Node, at: Node, memory: Memory) -> bool:
    """Results that may have taken the place of a part of it count too."""
    members = set(memory.sharers(rows))
    for node in rows.graph.nodes:
        calls = [call for call in node.args if isinstance(call, dict)] if LABEL in node.meta else []
        if any("spare" in call for call in calls) and members.intersection(node.all_input_nodes):
            for result in (node, *(node.users if len(calls) > 1 else ())):
                members |= memory.sharers(result)
    is_used_later = any(memory.order[user] > memory.order[at] for member in members for user in member.users)
    return not is_used_later and not any(map(memory.escapes, members))


def join_side_by_side(graph: Graph) -> None:
    """After spare inputs have been given out, since this reads the whole of `rows`."""
    memory = Memory(graph)
    for node in list(graph.nodes):
        if (rows := rows_for(node, memory)) and _is_done_with(rows, node, memory):
            joint = add_node(node, _side_by_side, rows, *node.all_input_nodes, like=node)
            joint.meta |= {LABEL: (), FILLS: True}
            node.replace_all_uses_with(joint)
            graph.erase_node(node)
            memory = Memory(graph)
