"""What a pattern gives, and the nodes that it stands for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from ._memory import Memory, works_in_place, written_by
from .nodes import nodes_in


@dataclass(frozen=True)
class Rewrite:
    """A call that gives a node's value as a new tensor, and writes to nothing. Nodes stand for its tensors."""

    name: str  # For the report.
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def inputs(self) -> list[Node]:
        return nodes_in((self.args, dict(self.kwargs)))


# Is given the last node of a formula.
Pattern = Callable[[Node], Rewrite | None]


def region_of(result: Node, inputs: list[Node], memory: Memory) -> list[Node]:
    """In order, all that it takes to get from the inputs to the result. Sizes count as inputs."""
    found: set[Node] = set()
    pending = [result]
    while pending:
        node = pending.pop()
        if node in found or node in inputs or not node.op.startswith("call"):
            continue
        found.add(node)
        pending += node.all_input_nodes
        if not memory.sharers(node).intersection(inputs):
            pending += [writer for writer in memory.writers(node) if memory.order[writer] < memory.order[result]]
    return sorted(found, key=memory.order.__getitem__)


def overwritten_input(result: Node, inputs: list[Node]) -> Node | None:
    """The input that the original leaves its result in, as `x += y` does."""
    node: Any = result
    while node not in inputs and works_in_place(node):
        node = node.args[0]
    return node if node in inputs else None


def can_replace(region: list[Node], inputs: list[Node], memory: Memory) -> bool:
    """Whether one call, where the region ends, reads what the region read and leaves what it left."""
    *inner, result = region
    if not memory.writers_between([*inputs, *region], region[0], result) <= set(region):
        return False
    overwritten = overwritten_input(result, inputs)
    for target in (target for node in region for target in written_by(node)):
        if memory.sharers(target).intersection(inputs) and not (overwritten and target in memory.sharers(overwritten)):
            return False
    # What shares written memory cannot be made a second time for another reader.
    shared = (node for node in inner if memory.writers(node) and not memory.sharers(node).intersection(inputs))
    written = (node for node in inner if written_by(node))
    return all(user in region for node in (*shared, *written) for user in node.users)
