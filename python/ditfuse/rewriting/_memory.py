"""Which of a graph's tensors may share memory, which nodes write to it, and when it is free to be overwritten."""

import collections
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from .nodes import ARRANGEMENTS, LABEL, argument, example, is_foreign, nodes_in, operation, spelling

# In the meta of a node that calls a layer: whether hooks or wrappers may keep what it takes or gives.
WATCHED = "ditfuse_watched"
# In the meta of a node of ours: that its result lies in its first argument.
FILLS = "ditfuse_fills"
_OVERLAPPING_VIEWS = {"expand", "expand_as", "broadcast_to", "broadcast_tensors", "unfold", "as_strided"}
_INPLACE_POSITIONS = {"silu": 1, "relu": 1, "mish": 1, "leaky_relu": 2, "elu": 2, "dropout": 3}


def tensors_of(node: Node) -> list[Tensor]:
    return [value for value in tree_leaves(example(node)) if isinstance(value, Tensor)]


def _storages(node: Node) -> set[int]:
    return {id(t.untyped_storage()) for t in tensors_of(node) if torch._C._has_storage(t)}


def works_in_place(node: Node) -> bool:
    """Whether it writes to its first argument and returns that."""
    name = spelling(node)
    flagged = argument(node, _INPLACE_POSITIONS.get(name, len(node.args)), "inplace") is True
    return (flagged or name.endswith("_")) and bool(node.args) and isinstance(example(node.args[0]), Tensor)


def _may_write(op: Any) -> bool:
    if isinstance(op, torch._ops.OpOverloadPacket):
        return any(_may_write(getattr(op, overload)) for overload in op.overloads())
    return not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable


def outs_of(node: Node) -> list[Node]:
    """The tensors that a node of ours has been told to write its results into."""
    if node.meta.get(FILLS):
        return nodes_in(node.args[0])
    return nodes_in([call.get("out") for call in node.args if isinstance(call, dict)])


def written_by(node: Node) -> list[Node]:
    if LABEL in node.meta or WATCHED in node.meta:
        return outs_of(node)
    if works_in_place(node):
        return nodes_in(node.args[0])
    if node.op.startswith("call") and (example(node) is None or (is_foreign(node) and _may_write(node.target))):
        return [source for source in node.all_input_nodes if tensors_of(source)]
    return nodes_in(node.kwargs.get("out"))


def _sources(node: Node) -> list[Node]:
    """The inputs of which it may be a view. Whether `reshape` copies depends on layouts, which rewriting changes."""
    if LABEL in node.meta:
        return outs_of(node)
    if operation(node) in ARRANGEMENTS or works_in_place(node):
        return nodes_in(node.args[0])
    first = node.args[0] if operation(node) == "getitem" else None
    if isinstance(first, Node) and LABEL in first.meta and isinstance(example(first), tuple):
        return outs_of(first)
    storages = _storages(node)
    return [source for source in node.all_input_nodes if storages & _storages(source)]


class Memory:
    """Holds for the graph as it was when this was made."""

    def __init__(self, graph: Graph) -> None:
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        self._sources = {node: _sources(node) for node in graph.nodes}
        self._sharers: dict[Node, set[Node]] = {}
        inputs: set[Node] = set()  # The caller may pass views of one tensor.
        for node, sources in self._sources.items():
            is_input = node.op == "placeholder" and not isinstance(example(node), torch.nn.Parameter)
            sharers = self._sharers[sources[0]] if sources else inputs if is_input else set()
            for member in {node}.union(*(self._sharers[source] for source in sources[1:])):
                sharers.add(member)
                self._sharers[member] = sharers
        self._writers = collections.defaultdict(list)
        for node in graph.nodes:
            for target in written_by(node):
                self._writers[id(self._sharers[target])].append(node)

    def sharers(self, node: Node) -> set[Node]:
        return self._sharers[node]

    def writers(self, node: Node) -> list[Node]:
        """Whatever writes to its memory, in order."""
        return self._writers.get(id(self._sharers[node]), [])

    def writers_between(self, tensors: list[Node], first: Node, last: Node) -> set[Node]:
        span = range(self.order[first] + 1, self.order[last])
        return {writer for tensor in tensors for writer in self.writers(tensor) if self.order[writer] in span}

    def escapes(self, node: Node) -> bool:
        """Whether anyone outside the graph can see its memory."""
        return any(
            seen.op in ("placeholder", "get_attr", "output") or seen.meta.get(WATCHED)
            for member in self._sharers[node]
            for seen in (member, *(user for user in member.users if user.op == "output" or user.meta.get(WATCHED)))
        )

    def is_spare(self, tensor: Node, at: Node) -> bool:
        """Whether nothing after that node can tell if this tensor was overwritten."""
        members = self._sharers[tensor]
        if self.escapes(tensor) or any(operation(member) in _OVERLAPPING_VIEWS for member in members):
            return False
        return not any(
            self.order[user] > self.order[at] and not (user in members and self.are_apart(user, tensor))
            for member in members
            if not self.are_apart(member, tensor)
            for user in member.users
        )

    def are_apart(self, first: Node, second: Node) -> bool:
        """Whether they share no element, as the parts of a fused QKV do not."""
        if self._sharers[first] is not self._sharers[second]:
            return True
        pieces = self._pieces(second)
        return any(pieces.get(whole, number) != number for whole, number in self._pieces(first).items())

    def _pieces(self, node: Node) -> dict[Node, int]:
        """Which piece it lies in, of each tensor that was taken apart on its way."""
        pieces = {}
        while len(sources := self._sources[node]) == 1:
            if operation(node) == "getitem" and isinstance(node.args[1], int) and node.args[1] >= 0:
                pieces[sources[0]] = node.args[1]
            node = sources[0]
        return pieces


def written_inputs(graph: Graph) -> list[int]:
    """The positions of those that the graph may write to."""
    memory = Memory(graph)
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    return [position for position, node in inputs if tensors_of(node) and memory.writers(node)]
