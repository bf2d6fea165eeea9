"""Two of our nodes become one call: a residual and the norm that follows it, or q and k."""

import operator
from typing import Any

from torch.fx import Graph, Node

from . import _calls
from ._memory import Memory, outs_of
from .nodes import LABEL, add_node, example

# How many of our nodes may lie between q's and k's.
_NEAR = 3


def _has_one_index(first: Any, second: Any) -> bool:
    """A call has one, which serves every table that has several rows."""
    if first.get("index") is second.get("index"):
        return True
    if "index" in first and "index" in second:
        return False
    return not (second if "index" in first else first).keys() & {"gate", "scale", "factor", "shift"}


def _norm_follows(first: Any, second: Any) -> bool:
    added = first.args[0]
    if second.target is not _calls.norm or second.args[0]["x"] is not first or "out" in second.args[0]:
        return False
    normed = second.args[0]
    dtypes = example(added["residual"]).dtype, example(added["x"]).dtype
    return dtypes == (added["dtype"], normed["dtype"]) and _has_one_index(added, normed)


def _form(call: Any) -> tuple:
    """What q and k must have in common."""

    def lengths(x: Node, layout: str) -> list[str]:
        is_shared = call.get("rotation") and not any(lookup["steps"][2][1] for lookup in call["rotation"]["cos"])
        return [str(n) for axis, n in zip(layout, example(x).shape, strict=True) if axis != "H" or not is_shared]

    def part_form(part: Any) -> tuple:
        x = part["x"]
        return part["layout"], part.get("norm"), part.get("eps"), example(x).dtype, lengths(x, part["layout"])

    return {name: value for name, value in call.items() if name != "parts"}, list(map(part_form, call["parts"]))


def _merge(first: Any, second: Any, function: Any, calls: tuple, memory: Memory) -> bool:
    """At the second's place or else the first's, if all that is read there is ready and is the same."""
    order = memory.order
    inputs = [node for node in second.all_input_nodes if node is not first]
    between = memory.writers_between([*first.all_input_nodes, *inputs], first, second)
    written = outs_of(first)
    readers = {user for node in (first, *written) for sharer in memory.sharers(node) for user in sharer.users}
    if not between and not any(order[first] < order[reader] < order[second] for reader in readers):
        place = second
    elif not between and not written and all(order[node] < order[first] for node in inputs):
        place = first
    else:
        return False
    both = add_node(place, function, *calls, like=(example(first), example(second)))
    both.meta[LABEL] = first.meta[LABEL] + second.meta[LABEL]
    for number, node in enumerate((first, second)):
        node.replace_all_uses_with(add_node(place, operator.getitem, both, number, like=node))
    first.graph.erase_node(second)
    first.graph.erase_node(first)
    return True


def merge(graph: Graph) -> None:
    ours = [node for node in graph.nodes if LABEL in node.meta]
    memory = Memory(graph)
    for first in list(ours):
        if first not in ours:
            continue
        options: list[tuple[Node, Any, Any]]
        if first.target is _calls.residual:
            options = [
                (second, _calls.residual_and_norm, {**second.args[0], "x": first.args[0]["x"]})
                for second in first.users
                if _norm_follows(first, second)
            ]
        else:
            later = ours[ours.index(first) + 1 :][:_NEAR] if first.target is _calls.heads else []
            alike = (n for n in later if n.target is first.target and _form(n.args[0]) == _form(first.args[0]))
            options = [
                (second, _calls.heads, second.args[0]) for second in alike if first not in second.all_input_nodes
            ]
        for second, function, call in options:
            if _merge(first, second, function, (first.args[0], call), memory):
                ours.remove(second)
                memory = Memory(graph)
                break
