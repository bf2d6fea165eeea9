"""Patterns: a norm and its modulation, and a gated residual."""

from typing import Any

import torch
from torch.fx import Node

from . import _calls
from ._rewrite import Rewrite
from .nodes import (
    argument,
    example,
    factors,
    hint,
    is_real,
    is_symbolic,
    operation,
    rank,
    shape,
    terms,
    uncast,
    unwidened,
)

Call = dict[str, Any]
# What may follow a norm, in the kernel's order.
_STAGES = ("weight", "bias", "scale", "shift")


def _is_number(value: Any) -> bool:
    return type(hint(example(value))) in (int, float)


def _mean_of(node: Any) -> Any:
    """What it is the mean of, over the last axis alone, which it keeps."""
    node = uncast(node)
    if operation(node) != "mean" or not is_real(node):
        return None
    sizes = shape(node.args[0]) or ()
    return node.args[0] if shape(node) == (*sizes[:-1], 1) and sizes[-1] > 1 else None


def _squared(node: Any) -> Any:
    node = uncast(node)
    if operation(node) == "square" or (operation(node) == "pow" and argument(node, 1, "exponent") == 2):
        return node.args[0]
    return next((a for a, b in factors(node) if uncast(a) is uncast(b)), None)


def _rms_eps(root: Any, name: str, x: Any) -> Any:
    """eps, if this is rsqrt or sqrt of mean(x^2) + eps."""
    root = uncast(root)
    is_power = operation(root) == "pow" and argument(root, 1, "exponent") == {"rsqrt": -0.5, "sqrt": 0.5}[name]
    if operation(root) != name and not is_power:
        return None
    for mean, eps in terms(uncast(root.args[0])):
        if _is_number(eps) and (base := _squared(_mean_of(mean))) is not None and uncast(base) is uncast(x):
            return eps
    return None


def _written_out(node: Node) -> Call | None:
    divided = operation(node) == "div" and len(node.args) == 2 and not node.kwargs
    for x, root in [node.args] if divided else factors(node):
        if is_real(x) and (eps := _rms_eps(root, "sqrt" if divided else "rsqrt", x)) is not None:
            centred = uncast(x)
            is_difference = operation(centred) == "sub" and len(centred.args) == 2 and not centred.kwargs
            if is_difference and uncast(_mean_of(centred.args[1])) is uncast(centred.args[0]):
                return {"x": unwidened(centred.args[0]), "rms": False, "eps": eps}
            return {"x": unwidened(x), "rms": True, "eps": eps}
    return None


def _built_in(node: Node) -> Call | None:
    rms = operation(node) == "rms_norm"
    x = argument(node, 0, "input")
    axes = example(argument(node, 1, "normalized_shape"))
    weight = argument(node, 2, "weight")
    bias = None if rms else argument(node, 3, "bias")
    if not isinstance(axes, (tuple, list)) or len(axes) != 1 or not all(is_real(t) for t in (x, weight, bias) if t):
        return None
    eps = argument(node, 3, "eps") if rms else argument(node, 4, "eps", 1e-5)
    affine = {name: unwidened(t) for name, t in (("weight", weight), ("bias", bias)) if t}
    return {"x": unwidened(x), "rms": rms, "eps": torch.finfo(torch.float32).eps if eps is None else eps, **affine}


def is_table(table: Any, x: Node) -> bool:
    """Whether it has a value for each of x's channels, and broadcasts to x."""
    sizes = shape(x) or ()
    if not is_real(table) or rank(table) > len(sizes) or example(table).device != example(x).device:
        return False
    own = shape(table) or ()
    return own[-1] == sizes[-1] and all(a in (1, b) for a, b in zip(own[::-1], sizes[::-1], strict=False))


def _has_room(call: Call, stage: str) -> bool:
    return not any(name in call for name in (*_STAGES[_STAGES.index(stage) :], *["factor"] * (stage != "shift")))


def _multiplied(call: Call, table: Any) -> Call | None:
    if not is_table(table, call["x"]):
        return None
    if rank(table) == 1 and _has_room(call, "weight"):
        return {**call, "weight": unwidened(table)}
    if not _has_room(call, "scale"):
        return None
    for scale, one in terms(uncast(table)):
        if type(one) in (int, float) and one == 1 and is_table(scale, call["x"]):
            return {**call, "scale": unwidened(scale)}
    # The kernel adds 1, so the call takes that off. For a table as large as x, that would cost a pass.
    return None if shape(table) == shape(call["x"]) else {**call, "factor": unwidened(table)}


def _shifted(call: Call, table: Any) -> Call | None:
    if not is_table(table, call["x"]) or "shift" in call:
        return None
    if rank(table) == 1 and _has_room(call, "bias"):
        return {**call, "bias": unwidened(table)}
    is_residual = shape(table) == shape(call["x"]) and "scale" not in call
    return None if is_residual else {**call, "shift": unwidened(table)}


def norm_call(node: Any, depth: int = len(_STAGES)) -> Call | None:
    """A norm over the last axis, and then whichever of the stages lead to this node."""
    node = uncast(node)
    if operation(node) in ("layer_norm", "rms_norm"):
        return _built_in(node)
    if call := _written_out(node):
        return call
    if not depth:
        return None
    for normed, table in factors(node):
        if (call := norm_call(normed, depth - 1)) and (call := _multiplied(call, table)):
            return call
    for normed, other in terms(node):
        if not (call := norm_call(normed, depth - 1)):
            continue
        scale = next((b for a, b in factors(uncast(other)) if uncast(a) is uncast(normed)), None)
        if is_table(scale, call["x"]) and _has_room(call, "scale"):  # y + y * scale
            return {**call, "scale": unwidened(scale)}
        if call := _shifted(call, other):
            return call
    return None


def _with_index(call: Call, *names: str) -> Call:
    """Where each token's row is looked up in every table, the kernel can do that."""
    tables = {name: call[name] for name in names if name in call}
    lookups = {name: t for name, t in tables.items() if operation(t) == "index_select" and rank(t) == 2}
    indices = {argument(t, 2, "index") if argument(t, 1, "dim") == 0 else None for t in lookups.values()}
    if rank(call["x"]) != 3 or len(lookups) < len(tables) or len(indices) != 1 or None in indices:
        return call
    if any((shape(t) or ())[0] != (shape(call["x"]) or ())[1] for t in lookups.values()):
        return call
    return {**call, **{name: t.args[0] for name, t in lookups.items()}, "index": indices.pop()}


def heads_layout(x: Node) -> str:
    """For four axes. Either is right for a norm, but a kernel is compiled for each number of heads."""
    first, second = ((is_symbolic(size), hint(size)) for size in example(x).shape[1:3])
    return "BHSD" if first < second else "BSHD"


def head_norm(call: Call, layout: str) -> Call | None:
    """A norm that has no modulation, as one of the parts that `_calls.heads` takes."""
    if call.keys() - {"x", "rms", "eps", "weight", "bias", "dtype"}:
        return None
    options: Call = {name: call[name] for name in ("x", "eps", "weight", "bias") if name in call}
    return {**options, "layout": layout, "norm": "rms" if call["rms"] else "layer"}


def norm(node: Node) -> Rewrite | None:
    if not is_real(node) or not (call := norm_call(node)) or shape(call["x"]) != shape(node):
        return None
    dtype = example(node).dtype
    if rank(node) == 4 and (part := head_norm(call, layout := heads_layout(node))):
        call = {"parts": [part], "layout": layout, "head": (shape(node) or ())[-1], "dtype": dtype}
        return Rewrite("QK-norm", _calls.heads, (call,))
    name = "norm + modulate" if call.keys() & {"scale", "factor", "shift"} else "norm"
    return Rewrite(name, _calls.norm, ({**_with_index(call, "scale", "factor", "shift"), "dtype": dtype},))


def _branch(x: Any) -> Call:
    """With the norm that some models put between a branch and its gate."""
    call = norm_call(x)
    if call and call.keys() <= {"x", "rms", "eps", "weight"} and len(x.users) == 1:
        kind = "rms" if call["rms"] else "layer"
        return {"x": call["x"], "x_norm": kind, "x_weight": call.get("weight"), "x_eps": call["eps"]}
    return {"x": unwidened(x)}


def residual(node: Node) -> Rewrite | None:
    def is_stream(x: Any) -> bool:
        return is_real(x) and shape(x) == shape(node) and example(x).device == example(node).device

    if not is_real(node) or rank(node) < 2:
        return None
    sums = [(stream, update) for stream, update in terms(uncast(node)) if is_stream(stream)]
    calls = [
        {"residual": unwidened(stream), **_branch(x), "gate": unwidened(gate)}
        for stream, update in sums
        for x, gate in factors(uncast(update))
        if is_stream(x) and is_table(gate, node)
    ]
    if not calls and rank(node) > 2 and hint(example(node).stride(-1)) == 1:
        calls = [{"residual": unwidened(stream), **_branch(x)} for stream, x in sums if is_stream(x)]
    if not calls:
        return None
    # With a gate as large as the stream, either factor could be the branch.
    call = max((_with_index(call, "gate") for call in calls), key=len)
    name = "gated residual" if "gate" in call else "residual"
    return Rewrite(name, _calls.residual, ({**call, "dtype": example(node).dtype},))
