"""Trust, then use: a rewrite, and then the whole graph, must give what the original gives before it sees real data."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import Parameter
from torch.utils._pytree import tree_leaves

from ..errors import first_line
from ._rehearsal import Rehearsal, rehearsing
from ._rewrite import Rewrite
from ._sizes import Sizes, Symbols, sizes_to_try
from .nodes import example

_TOLERANCE = 1e-4
# The second is small enough for the place of eps in a formula to matter.
_MAGNITUDES = (1.0, 1e-3)
# In one tensor of a whole graph, all of whose tensors are held.
_MOST_ELEMENTS = 2**22


def _difference(ours: Any, theirs: Any) -> str | None:
    for a, b in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        if not isinstance(b, Tensor):
            continue
        if not isinstance(a, Tensor) or a.shape != b.shape:
            return "its result has another shape"
        a = a.to(torch.complex64)
        b = b.to(torch.complex64)
        gap = torch.where((a == b) | (a.isnan() & b.isnan()), 0, a - b).norm()
        if gap != 0 and not (error := gap / b[b.isfinite()].norm()) <= _TOLERANCE:
            return f"its maths is not what we fuse (relative difference {error:.1e} on a small input)"
    return None


def _fault(tries: list[Sizes], compare: Callable[[Sizes], str | None]) -> str | None:
    """From the first sizes at which both can be run."""
    failure = "it could be compared with the original only at its full size"
    for sizes in tries:
        try:
            return compare(sizes)
        except Exception as error:  # Another codebase's code can fail in any way.
            failure = f"it could not be compared with the original ({first_line(error)})"
    return failure


def rewrite_fault(rewrite: Rewrite, region: Sequence[Node], symbols: list[Symbols]) -> str | None:
    def compare_at(sizes: Sizes, magnitude: float) -> str | None:
        with rehearsing():
            theirs = Rehearsal(sizes, magnitude).run(region)
        with rehearsing():
            args, kwargs = Rehearsal(sizes, magnitude).filled((rewrite.args, dict(rewrite.kwargs)))
            return _difference(rewrite.function(*args, **kwargs), theirs)

    def compare(sizes: Sizes) -> str | None:
        return next(filter(None, (compare_at(sizes, magnitude) for magnitude in _MAGNITUDES)), None)

    return _fault(sizes_to_try(region, symbols), compare)


def graph_fault(rewritten: Graph, original: Graph, symbols: list[Symbols]) -> str | None:
    def observed(graph: Graph, sizes: Sizes) -> Any:
        """The results, and the inputs afterwards."""
        rehearsal = Rehearsal(sizes)
        inputs = [n for n in graph.find_nodes(op="placeholder") if not isinstance(example(n), Parameter)]
        with rehearsing():
            return rehearsal.run(graph.nodes, graph is original), list(map(rehearsal.value, inputs))

    def compare(sizes: Sizes) -> str | None:
        theirs = observed(original, sizes)
        return _difference(observed(rewritten, sizes), theirs)

    # Each match has had its own comparison, which must do for a graph that runs only with many tokens.
    tries = [Sizes(values, {}) for values in (*symbols[-1:], {})]
    tries = [sizes for sizes in tries if sizes.are_small(original.nodes, _MOST_ELEMENTS)]
    return _fault(tries, compare) if tries else None
