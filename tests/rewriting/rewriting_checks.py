"""Runs a function as it is and rewritten. Tables are random, so a rewrite that assumes anything of them is wrong."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ditfuse.rewriting._backend import rewritten

# All different, so that mixing two up shows.
BATCH, HEADS, HEAD = 2, 3, 8
WIDTH = HEADS * HEAD


def drawn(shapes, tokens, dtype=torch.float32):
    """In a shape, S is the number of tokens, and T the text's. A tensor stands for itself."""
    sizes = {"S": tokens, "T": tokens // 3}

    def draw(shape):
        if isinstance(shape, torch.Tensor):
            return shape.clone()
        tensor = (torch.randn([sizes.get(size, size) for size in shape]) + 0.3).to(dtype)
        torch._dynamo.mark_static(tensor, [axis for axis, size in enumerate(shape) if size not in sizes])
        return tensor

    return list(map(draw, shapes))


def traced(function):
    """The function rewritten, and a list that gains the outcome for each graph."""
    outcomes = []

    def backend(module, inputs):
        outcomes.append(rewritten(module))
        return outcomes[-1].run

    return torch.compile(function, backend=backend, fullgraph=True, dynamic=True), outcomes


def check_same(compiled, function, inputs, tolerance=1e-5):
    """The same results, and the same inputs afterwards."""
    copies = tree_map_only(torch.Tensor, torch.clone, inputs)
    with torch._dynamo.config.patch(specialize_float=True):
        ours = tree_leaves((compiled(*inputs), inputs))
    for a, b in zip(ours, tree_leaves((function(*copies), copies)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert (a.cdouble() - b.cdouble()).norm() <= tolerance * b.cdouble().norm()


def fused_in(function, *shapes, dtype=torch.float32):
    """What is fused, once it is right at two lengths, from one graph."""
    compiled, outcomes = traced(function)
    for tokens in (21, 34):
        check_same(compiled, function, drawn(shapes, tokens, dtype), 1e-5 if dtype == torch.float32 else 1e-2)
    (outcome,) = outcomes
    assert not outcome.faults and not outcome.refusal
    return list(outcome.fused)
