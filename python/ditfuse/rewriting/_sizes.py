"""The sizes at which a graph is rehearsed: its own widths, and as few tokens as it will run with."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ._memory import tensors_of
from .nodes import example, hint, operation

# All different, so that mixing two up shows.
_FEW = (5, 7, 11, 13, 3, 9, 6, 10, 4, 8, 12)
_MANY = 16
# A size above this is taken for a count of tokens.
LENGTH = 256
# What a rehearsal may cost: the elements of one tensor, and attention's scores for one head.
_MOST_ELEMENTS = 2**24
_MOST_SCORES = 2**22

# Values for a graph's symbols.
Symbols = dict[Any, Any]


class Sizes:
    """Stands in for a graph's sizes: as traced, or with few tokens."""

    def __init__(self, symbols: Symbols, fixed: dict[int, int]) -> None:
        self.symbols = symbols
        self.fixed = fixed

    def __call__(self, size: Any) -> Any:
        if isinstance(size, torch.SymInt):
            return int(size.node.expr.xreplace(self.symbols)) if self.symbols else hint(size)
        return self.fixed.get(size, size) if type(size) is int else hint(size)

    def are_small(self, nodes: Iterable[Node], most: int = _MOST_ELEMENTS) -> bool:
        for node in nodes:
            shapes = [t.shape for t in tensors_of(node) if None not in map(hint, t.shape)]
            if node.op.startswith("call") and any(math.prod(map(self, sizes)) > most for sizes in shapes):
                return False
            if operation(node) == "scaled_dot_product_attention" and shapes and self(shapes[0][-2]) ** 2 > _MOST_SCORES:
                return False
        return True


def few_tokens(nodes: Iterable[Node], kept: Collection[Any] = ()) -> list[Symbols]:
    """Small values for the symbols that are not `kept`, the last of which meets the tracer's conditions on them.

    Those may tie a length down for the sake of one part of the graph. The other parts can run with the first.
    """
    import sympy  # torch's tracer has loaded it.

    values = [value for node in nodes if node.op == "placeholder" for value in tree_leaves(example(node))]
    sizes: list[Any] = [size for value in values for size in (value.shape if isinstance(value, Tensor) else [value])]
    sizes = [size for size in sizes if isinstance(size, torch.SymInt)]
    if not sizes:
        return []
    known = sizes[0].node.shape_env
    conditions = [known.replace(guard.expr) for guard in known.guards]
    bounds = {abs(int(bound)) for condition in conditions for bound in condition.atoms(sympy.Integer)}
    strict = {size.node.expr: sympy.Integer(hint(size)) for size in sizes if size.node.expr.is_Symbol}
    loose = dict(strict)
    for number, large in enumerate(sorted({value for value in strict.values() if value > _MANY})):
        alike = [symbol for symbol, value in strict.items() if value == large and symbol not in kept]
        few = _FEW[number % len(_FEW) :]
        # A length may have to exceed a bound, or be a multiple of another size.
        others = {*(bound + few[0] for bound in bounds), *(2 * int(value) for value in (*bounds, *strict.values()))}
        for small in (*few, _MANY, *sorted(value for value in others if _MANY < value < large)):
            tried = strict | dict.fromkeys(alike, sympy.Integer(small))
            if all(condition.xreplace(tried) is not sympy.false for condition in conditions):
                strict = tried
                break
        loose |= {symbol: strict[symbol] if strict[symbol] <= LENGTH else sympy.Integer(few[0]) for symbol in alike}
    return [strict] if loose == strict else [loose, strict]


def _few_for_fixed(region: Sequence[Node]) -> dict[int, int]:
    """A graph that was traced for one length has that written into it."""
    shapes = [t.shape for node in region for t in tensors_of(node) if t.ndim]
    widths = {hint(sizes[-1]) for sizes in shapes}
    shapes += [t.shape for node in region for source in node.all_input_nodes for t in tensors_of(source)]
    counts = {size for sizes in shapes for size in sizes[:-1] if type(size) is int and size}
    fixed: dict[int, int] = {}
    for length, few in zip(sorted(size for size in counts - widths if size > LENGTH), _FEW, strict=False):
        # Text and image may be joined.
        part = next((size for size in sorted(counts) if length - size in counts), None)
        fixed[length] = few if part is None else fixed.get(part, part) + fixed.get(length - part, length - part)
    return fixed


def sizes_to_try(region: Sequence[Node], symbols: list[Symbols]) -> list[Sizes]:
    """Small ones first, and none that would cost much."""
    fixed = _few_for_fixed(region)
    tries = [Sizes(values, fixed) for values in symbols or [{}] * bool(fixed)]
    return [sizes for sizes in (*tries, Sizes({}, {})) if sizes.are_small(region)]
