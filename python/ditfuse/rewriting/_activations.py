"""Pattern: GELU, and an activation that gates another tensor."""

from typing import Any

from torch.fx import Node

from . import _calls
from ._rewrite import Rewrite
from .nodes import argument, example, factors, hint, is_real, operation, rank, shape, uncast, unwidened


def _activated(node: Any) -> dict[str, Any] | None:
    node = uncast(node)
    if operation(node) == "gelu":
        return {"x": argument(node, 0, "input"), "approximate": argument(node, 1, "approximate", "none")}
    if operation(node) == "silu":
        return {"x": argument(node, 0, "input")}
    return next(({"x": x} for x, gate in factors(node) if operation(gate) == "sigmoid" and gate.args[0] is x), None)


def _dense_axis(x: Node) -> int | None:
    """The last, unless x is a convolution's result with its channels innermost."""
    layout = enumerate(zip(shape(x) or (), example(x).stride(), strict=True))
    return max((axis for axis, (size, stride) in layout if size > 1 and hint(stride) == 1), default=None)


def activation(node: Node) -> Rewrite | None:
    if not is_real(node) or rank(node) < 2:
        return None
    calls = [
        {**call, "values": unwidened(values)}
        for gate, values in factors(uncast(node))
        if (call := _activated(gate)) and is_real(values) and shape(values) == shape(gate) == shape(node)
    ]
    if operation(uncast(node)) == "gelu":
        calls.append(_activated(node) or {})
    for call in calls:
        if is_real(x := unwidened(call["x"])) and (axis := _dense_axis(x)) is not None:
            call = {**call, "x": x, "axis": axis - rank(x), "dtype": example(node).dtype}
            return Rewrite("activation", _calls.activation, (call,))
    return None
