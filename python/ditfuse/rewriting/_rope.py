"""Pattern: rotary embedding, which has too many spellings to list.

So whatever is linear in one tensor, and keeps its shape, is run with tables that hold their own elements' numbers. The
result shows which element multiplies which channel. Nothing is assumed of the values that the real tables have.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from . import _calls
from ._calls import Lookup
from ._memory import Memory, tensors_of
from ._rehearsal import Rehearsal, rehearsing
from ._rewrite import Rewrite, region_of
from ._sizes import Sizes, Symbols, few_tokens, sizes_to_try
from .nodes import ARRANGEMENTS, example, hint, is_real, is_symbolic, operation, rank, shape

_PRODUCTS = {"mul", "addcmul", "matmul", "einsum"}
_MIXING = {"cat", "stack", "assign", "view_as_complex", "complex", "flip", "roll", "sum", "getitem", "matmul", "einsum"}
_BLANKS = {"empty_like", "zeros_like", "new_empty", "new_zeros", "empty", "zeros"}
_LINEAR = {"add", "sub", "neg", "to", "clone", "copy", "unbind", "chunk", "split", "narrow", "select", "view_as_real"}
_LINEAR |= _PRODUCTS | _MIXING | ARRANGEMENTS | {"getattr", "real", "imag"}
_MOST_NODES = 60
_WIDEST_FAST_HEAD = 256
_FIRST_NUMBER = 2  # A channel that is not rotated gives 0 or 1.


def _cone(result: Node, memory: Memory) -> list[Node]:
    """The latest of the linear steps that lead to the result, and their inputs, in order."""
    found: list[Node] = []
    pending = {result}
    while pending and len(found) < _MOST_NODES:
        node = max(pending, key=memory.order.__getitem__)
        pending.remove(node)
        found.append(node)
        if operation(node) in _LINEAR:
            writers = [writer for writer in memory.writers(node) if memory.order[writer] < memory.order[node]]
            pending.update(source for source in (*node.all_input_nodes, *writers) if _has_tensors(source))
    return found[::-1]


def _has_tensors(node: Node) -> bool:
    value = example(node)
    return isinstance(value[0] if isinstance(value, (tuple, list)) and value else value, Tensor)


def _tables_for(x: Node, cone: list[Node], memory: Memory) -> list[Node] | None:
    """The tables, if each path from x to the cone's end is multiplied by one at most, and nothing else joins in."""
    # For each node that x leads to linearly: the tables behind it, and whether its channels have been mixed.
    behind: dict[Node, tuple[dict[Node, None], bool]] = {x: ({}, False)}
    for node in cone[cone.index(x) + 1 :]:
        name = operation(node)
        sources = [source for source in node.all_input_nodes if _has_tensors(source)]
        ours = [source for source in sources if source in behind]
        others = [source for source in sources if source not in behind and operation(source) not in _BLANKS]
        if name not in _LINEAR or not ours or len(others) != (name in _PRODUCTS):
            continue
        multiplied = [t for t in ours if name != "addcmul" or t in node.args[1:]] if others else []
        if any(behind[source][0] for source in multiplied) or len(multiplied) != len(others):
            continue
        ours += [w for w in memory.writers(node) if w in behind and memory.order[w] < memory.order[node]]
        tables = {table: None for source in ours for table in behind[source][0]}
        tables |= {other.all_input_nodes[0] if operation(other) == "neg" else other: None for other in others}
        behind[node] = tables, name in _MIXING or any(behind[source][1] for source in ours)
    tables, mixed = behind.get(cone[-1], ({}, False))
    return list(tables) if tables and mixed else None


class _Probe:
    def __init__(self, x: Node, tables: list[Node], region: list[Node], sizes: Sizes) -> None:
        self.x = x
        self.region = region
        self.sizes = sizes
        self.shape = list(map(sizes, example(x).shape))
        self.numbered = {}
        self.starts = [_FIRST_NUMBER]
        for table in tables:
            layout = [*map(sizes, example(table).shape), *[2] * example(table).is_complex()]
            numbers = torch.arange(math.prod(layout), dtype=torch.float32, device="cpu") + self.starts[-1]
            self.numbered[table] = numbers.view(layout)
            self.starts.append(self.starts[-1] + len(numbers))

    def __call__(self, channels: Tensor) -> Tensor:
        """The result for an x that is 1 in these channels and 0 in the others."""
        rehearsal = Rehearsal(self.sizes)
        rehearsal.values[self.x] = channels.float().expand(self.shape).clone()
        for table, numbers in self.numbered.items():
            rehearsal.values[table] = torch.view_as_complex(numbers) if example(table).is_complex() else numbers
        return rehearsal.run(self.region).round().long()

    def lookup(self, numbers: Tensor) -> Lookup | None:
        """Where these coefficients, [B, S, H, pairs], lie in the tables, if they are a strided view of one."""
        first = int(numbers[0, 0, 0, 0])
        which = sum(start <= abs(first) for start in self.starts) - 1
        if not 0 <= which < len(self.numbered):
            return None
        table = list(self.numbered.values())[which]

        def place(number: Tensor) -> list[int]:
            offset = abs(int(number)) - self.starts[which]
            return [offset // stride % size for stride, size in zip(table.stride(), table.shape, strict=True)]

        origin = place(numbers[0, 0, 0, 0])
        steps: list[tuple[int, int]] = []
        for axis, size in enumerate(numbers.shape):
            following = place(numbers[tuple(int(other == axis and size > 1) for other in range(4))])
            moves = [(i, b - a) for i, (a, b) in enumerate(zip(origin, following, strict=True)) if a != b] or [(0, 0)]
            # A longer step from token to token would be a length in disguise.
            if len(moves) > 1 or moves[0][1] < 0 or (axis < 2 and moves[0][1] > 1):
                return None
            if origin[moves[0][0]] + moves[0][1] * (size - 1) >= table.shape[moves[0][0]]:
                return None
            steps += moves
        lookup = Lookup(table=which, negated=first < 0, origin=tuple(origin), steps=tuple(steps))
        return lookup if (_calls.looked_up(lookup, table, numbers.shape) == numbers).all() else None


def _joined(first: Lookup, second: Lookup, pairs: int, interleaved: bool) -> list[Lookup]:
    """One view for all channels, if those for a pair's first and second lie that way."""
    axis, step = first["steps"][3]
    origin = tuple(n + (i == axis) * (1 if interleaved else pairs) for i, n in enumerate(first["origin"]))
    if second == first | {"origin": origin} and step == 1 + interleaved:
        return [first | {"steps": (*first["steps"][:3], (axis, 1))}]
    return [first, second]


def _rotation(probe: _Probe, partner: int, layout: str, head: int) -> dict[str, Any] | None:
    interleaved = partner == 1
    channel = torch.arange(probe.shape[-1], device="cpu") % head
    is_first = channel % 2 == 0 if interleaved else channel < partner
    from_first, from_second = (_calls.by_heads(probe(mask), layout, head) for mask in (is_first, ~is_first))
    pairs = int((from_first[0, 0, 0].abs() >= _FIRST_NUMBER).sum()) // 2
    if not pairs or not (interleaved or pairs == partner) or ((from_first + from_second)[..., 2 * pairs :] != 1).any():
        return None
    halves = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    # Of (a cos - b sin, b cos + a sin).
    numbers = from_first[..., halves[0]], -from_second[..., halves[0]], from_second[..., halves[1]]
    lookups = [lookup for part in (*numbers, from_first[..., halves[1]]) if (lookup := probe.lookup(part))]
    if len(lookups) < 4:
        return None
    cos, sin, other_cos, other_sin = lookups
    rotation = {"interleaved": interleaved, "pairs": pairs, "per_channel": (cos, sin) != (other_cos, other_sin)}
    if not rotation["per_channel"]:
        return {**rotation, "cos": [cos], "sin": [sin]}
    both = {"cos": (cos, other_cos), "sin": (sin, other_sin)}
    return rotation | {name: _joined(*pair, pairs, interleaved) for name, pair in both.items()}


def _layouts(x: Node, region: list[Node]) -> Iterator[tuple[str, int]]:
    """Ways to see x as heads, and the size of one."""
    width = (shape(x) or ())[-1]
    if rank(x) == 4:
        yield from (("BSHD", width), ("BHSD", width))
        return
    if rank(x) == 3:
        yield "SHD", width
    endings = {math.prod(sizes[-count:]) for node in region if (sizes := shape(node)) for count in (1, 2)}
    heads = {size for size in (width, 64, 128, *endings) if size > 2 and width % size == 0}
    for head in sorted(heads, key=lambda size: (size > _WIDEST_FAST_HEAD, -size)):
        yield "BSC" if rank(x) == 3 else "SC", head


def _cost(x: Node, layout: str, rotation: dict[str, Any]) -> tuple:
    """A kernel is compiled for each number of heads, and is fastest with a table that they share."""
    has_heads = "H" in layout and is_symbolic(example(x).shape[layout.index("H")])
    steps = rotation["cos"][0]["steps"]
    return has_heads, not steps[1][1], bool(steps[2][1])


def _found(x: Node, probe: _Probe, region: list[Node]) -> dict[str, Any] | None:
    reached = probe(torch.arange(probe.shape[-1], device="cpu") == 0).flatten(0, -2)[0].nonzero()
    if len(reached) != 2 or probe.starts[-1] > 2**24:
        return None
    calls: list[dict[str, Any]] = [
        {"layout": layout, "head": head, "rotation": rotation}
        for layout, head in _layouts(x, region)
        if (rotation := _rotation(probe, int(reached[1]), layout, head))
    ]
    return min(calls, key=lambda call: _cost(x, call["layout"], call["rotation"]), default=None)


def _channel_sizes(x: Node, nodes: list[Node]) -> list[Any]:
    """The symbolic sizes that do not follow from x's batch, tokens and heads, such as how much of a head is rotated."""
    leading = {symbol for size in example(x).shape[:-1] if is_symbolic(size) for symbol in size.node.expr.free_symbols}
    sizes: list[Any] = [size for node in (x, *nodes) for tensor in tensors_of(node) for size in tensor.shape]
    return [size for size in sizes if is_symbolic(size) and not size.node.expr.free_symbols <= leading]


def _probed(x: Node, tables: list[Node], region: list[Node], symbols: list[Symbols]) -> dict[str, Any] | None:
    channel_sizes = _channel_sizes(x, [*tables, *region])
    if any(hint(size) is None for size in channel_sizes):
        return None
    kept = {symbol for size in channel_sizes for symbol in size.node.expr.free_symbols}
    for sizes in sizes_to_try(region, few_tokens(x.graph.nodes, kept) if kept else symbols):
        try:
            with rehearsing():
                call = _found(x, _Probe(x, tables, region, sizes), region)
        except (RuntimeError, IndexError, ValueError):  # The graph does not run at these sizes.
            continue
        for size in channel_sizes if call else ():
            int(size)  # The call holds for these alone, and this has the tracer check them.
        return call
    return None


def rope_pattern(memory: Memory, symbols: list[Symbols]) -> Callable[[Node], Rewrite | None]:
    def rope(node: Node) -> Rewrite | None:
        if operation(node) not in _LINEAR or not is_real(node) or not 2 <= rank(node) <= 4:
            return None
        cone = _cone(node, memory)
        for x in cone[:-1]:  # The earliest takes in the most conversions.
            if shape(x) != shape(node) or not is_real(x) or not (tables := _tables_for(x, cone, memory)):
                continue
            if call := _probed(x, tables, region_of(node, [x, *tables], memory), symbols):
                call |= {"parts": [{"x": x, "layout": call["layout"]}], "tables": tables, "dtype": example(node).dtype}
                return Rewrite("RoPE", _calls.heads, (call,))
        return None

    return rope
