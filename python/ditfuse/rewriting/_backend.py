"""Rewrites a graph: match, compare, replace, merge, and place the results."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch.fx import Graph, GraphModule, Node

from ..errors import DitfuseWarning, InputError, first_line
from . import _attention, _calls, _placement, _tables
from ._activations import activation
from ._memory import Memory, tensors_of
from ._merges import merge
from ._norms import norm, residual
from ._qk_norm import norm_before_rope, rope_on_some_tokens
from ._rewrite import Pattern, Rewrite, can_replace, overwritten_input, region_of
from ._rope import rope_pattern
from ._side_by_side import join_side_by_side
from ._sizes import Symbols, few_tokens
from ._tidy import remove_unused, tidy
from ._trial import graph_fault, rewrite_fault
from .nodes import LABEL, add_node, example, shape, spelling

# These change a tensor's shape in place, and the tracer keeps only the last.
_RESHAPING = {"transpose_", "t_", "squeeze_", "unsqueeze_", "resize_", "as_strided_", "set_", "swapaxes_"}

_own_patterns: list[Pattern] = []


class Outcome(NamedTuple):
    run: Callable[..., Any]
    fused: tuple[str, ...] = ()
    # What stays as it was, and why. A fault is a match of a user's pattern that failed its comparison.
    left: tuple[str, ...] = ()
    faults: tuple[str, ...] = ()
    # Why the whole graph stays as it was, whatever it has that matches.
    refusal: str | None = None


def add_pattern(pattern: Pattern) -> Pattern:
    """Have graphs that are captured from now on searched with this, before the built-in patterns."""
    if not callable(pattern):
        raise InputError(f"a pattern is a function from a node to a Rewrite or None, not a {type(pattern).__name__}")
    _own_patterns.append(pattern)
    return pattern


def remove_pattern(pattern: Pattern) -> None:
    """Graphs that have been rewritten with it stay so."""
    _own_patterns[:] = [other for other in _own_patterns if other is not pattern]


def own_patterns() -> tuple[Pattern, ...]:
    return tuple(_own_patterns)


def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """For torch.compile, which knows it as "ditfuse"."""
    if calls_flex_attention(module.graph):
        warnings.warn("FlexAttention is not fused by this backend, as it is by inductor.", DitfuseWarning, stacklevel=1)
    outcome = rewritten(module)
    for fault in outcome.faults:
        warnings.warn(f"a match is left unfused: {fault}.", DitfuseWarning, stacklevel=1)
    if outcome.refusal:
        warnings.warn(f"a graph is left unfused: {outcome.refusal}.", DitfuseWarning, stacklevel=1)
    return outcome.run


def calls_flex_attention(graph: Graph) -> bool:
    """Without inductor, that holds every score in memory."""
    return any(getattr(node.target, "__name__", None) == "flex_attention" for node in graph.nodes)


def depends_on_values(graph: Graph) -> bool:
    """Whether a size or a number in it is read from a tensor, which random values cannot stand in for."""
    return any(node.meta.get("unbacked_bindings") for node in graph.nodes)


def rewritten(module: GraphModule) -> Outcome:
    """The module's graph is left as it is."""
    nodes = module.graph.nodes
    if any(t.requires_grad and t.grad_fn is not None for node in nodes for t in tensors_of(node)):
        return Outcome(module.forward, left=("it needs a gradient",))
    if any(spelling(node) in _RESHAPING for node in nodes):
        return Outcome(module.forward, refusal="it reshapes a tensor in place")
    try:
        return _rewritten(module)
    except Exception as error:  # A graph can hold anything, and a user's pattern can fail in any way.
        return Outcome(module.forward, refusal=f"it could not be rewritten ({first_line(error)})")


def _rewritten(module: GraphModule) -> Outcome:
    original = module.graph
    result = GraphModule(module, copy.deepcopy(original))
    graph = result.graph
    symbols = few_tokens(graph.nodes)
    tidy(graph)
    _tables.split_sums(graph)
    memory = Memory(graph)
    patterns = [*_own_patterns, _attention.attention, rope_pattern(memory, symbols), norm, activation, residual]
    misses = _replace(graph, patterns, memory, symbols)
    misses |= _replace(graph, [rope_on_some_tokens, norm_before_rope], Memory(graph), symbols)
    faults = [reason for reason, pattern in misses.items() if pattern in _own_patterns]
    left = [f"attention is torch's, since {reason}" for reason in map(_attention.why_not, graph.nodes) if reason]
    left += [reason for reason in misses if reason not in faults]
    fused = tuple(name for node in graph.nodes for name in node.meta.get(LABEL, ()))
    if not fused:
        return Outcome(module.forward, (), tuple(left), tuple(faults))
    merge(graph)
    _tables.postpone(graph)
    _placement.allow_other_layouts(graph)
    _placement.join_in_place(graph)
    _placement.overwrite_spare_inputs(graph)
    join_side_by_side(graph)
    if not depends_on_values(original) and (fault := graph_fault(graph, original, symbols)):
        return Outcome(module.forward, faults=tuple(faults), refusal=fault)
    result.recompile()
    return Outcome(result.forward, fused, tuple(left), tuple(faults))


def _replace(graph: Graph, patterns: list[Pattern], memory: Memory, symbols: list[Symbols]) -> dict[str, Pattern]:
    """From the end backwards, so that the longest formula wins. Returns why matches failed, and whose they were."""
    misses = {}
    chosen: dict[Node, tuple[Rewrite, list[Node]]] = {}
    needed: set[Node] = set()
    replaced: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in replaced and node not in needed:
            continue
        for pattern in patterns if node.op.startswith("call") and shape(node) else ():
            if (rewrite := pattern(node)) is None or node in rewrite.inputs:
                continue
            region = region_of(node, rewrite.inputs, memory)
            if not can_replace(region, rewrite.inputs, memory):
                continue
            if not (fault := rewrite_fault(rewrite, region, symbols)):
                chosen[node] = rewrite, region
                replaced.update(region)
                break
            misses[f"{rewrite.name}: {fault}"] = pattern
        needed.update(chosen[node][0].inputs if node in chosen else node.all_input_nodes)
    for node, (rewrite, region) in chosen.items():
        _put(rewrite, node)
        for inner in reversed(region):
            if not inner.users and inner in memory.order and (inner is node or inner not in needed):
                del memory.order[inner]
                graph.erase_node(inner)
    remove_unused(graph)
    return misses


def _put(rewrite: Rewrite, node: Node) -> None:
    overwritten = overwritten_input(node, rewrite.inputs)
    takes_out = getattr(rewrite.function, "__module__", None) == _calls.__name__
    args = ({**rewrite.args[0], "out": overwritten},) if overwritten and takes_out else rewrite.args
    new = add_node(
        node, rewrite.function if takes_out else _named(rewrite.function), *args, like=node, **rewrite.kwargs
    )
    new.meta[LABEL] = (rewrite.name,)
    if not takes_out:
        # The comparison is in fp32, so it says nothing of the dtype.
        new = add_node(node, "to", new, example(node).dtype, like=node)
        new = add_node(node, "copy_", overwritten, new, like=node) if overwritten else new
    node.replace_all_uses_with(new)


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph's code can call only what has a name in a module."""

    def own(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return own
