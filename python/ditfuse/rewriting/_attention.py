"""Pattern: torch's attention, without the copies that models make for it."""

from typing import Any

from torch.fx import Node

from . import _calls
from ._rewrite import Rewrite
from .nodes import argument, example, is_real, is_symbolic, operation, rank, shape

_NAME = "scaled_dot_product_attention"


def _inputs(node: Node) -> list[Any]:
    return [argument(node, position, name) for position, name in enumerate(("query", "key", "value", "attn_mask"))]


def _repeated_from(node: Any, axis: int) -> Any:
    """The tensor of which this repeats each slice along that axis, or None."""
    if operation(node) in ("flatten", "reshape") and operation(node.args[0]) in ("repeat", "expand"):
        added = node.args[0].args[0]
        sizes = list(shape(added) or ())
        is_new_axis = operation(added) in ("unsqueeze", "getitem") and len(sizes) == 5 and sizes.pop(axis + 1) == 1
        return added.args[0] if is_new_axis and shape(added.args[0]) == tuple(sizes) else None
    if operation(node) != "repeat_interleave" or type(argument(node, 1, "repeats")) is not int:
        return None
    return node.args[0] if argument(node, 2, "dim") in (axis, axis - rank(node)) else None


def _swaps_heads_and_tokens(node: Any) -> bool:
    axes = tuple(node.args[1] if len(node.args) == 2 else node.args[1:]) if operation(node) == "permute" else ()
    return axes == (0, 2, 1, 3) or (operation(node) in ("transpose", "movedim") and node.args[1:] in ((1, 2), (2, 1)))


def _shared_heads(k: Node, v: Node) -> dict[str, Any]:
    """Keys and values from before each head was repeated for its group of queries."""
    swapped = _swaps_heads_and_tokens(k) and _swaps_heads_and_tokens(v)
    few_k, few_v = (_repeated_from(t.args[0], 2) if swapped else _repeated_from(t, 1) for t in (k, v))
    if few_k is None or few_v is None or shape(few_k) != shape(few_v):
        return {"k": k, "v": v, "layout": "BHSD"}
    return {"k": few_k, "v": few_v, "layout": "BSHD" if swapped else "BHSD"}


def _key_mask(mask: Node, q: Node, k: Node) -> Node | None:
    """One with nothing but a batch axis and the keys, from which `mask` is made."""
    batch, heads, *_ = shape(q) or ()
    keys = (shape(k) or ())[2]
    sizes = (1,) * (4 - rank(mask)) + (shape(mask) or ())
    if sizes[1:] == (1, 1, keys):
        return mask
    if operation(mask) == "expand" and sizes[3] == keys:
        return _key_mask(mask.all_input_nodes[0], q, k)
    if operation(mask) in ("view", "reshape") and sizes == (batch, heads, 1, keys):  # As diffusers prepares it.
        source = _repeated_from(mask.args[0], 0)
        return source if shape(source) in ((batch, 1, keys), (batch, keys), (batch, 1, 1, keys)) else None
    return None


def why_not(node: Node) -> str | None:
    """Why torch's attention at this node stays, or None."""
    if operation(node) != _NAME:
        return None
    q, k, v, mask = _inputs(node)
    if not all(is_real(t) and rank(t) == 4 for t in (q, k, v)) or shape(k) != shape(v):
        return "its shapes or dtypes are not the kernels'"
    if (shape(q) or ())[0] != (shape(k) or ())[0]:
        return "its keys are shared by the batch"
    if argument(node, 4, "dropout_p"):
        return "it has dropout"
    if argument(node, 5, "is_causal") and (mask is not None or not _is_square(q, k)):
        return "it is causal at two lengths"
    if mask is not None and _key_mask(mask, q, k) is None:
        return "its mask differs between queries or heads"
    if any(map(_rules_out_kernels, node.graph.nodes)):
        return "the model chooses torch's kernel"
    return None


def _rules_out_kernels(node: Node) -> bool:
    """ComfyUI only puts torch's kernels in another order."""
    if getattr(node.target, "__name__", None) != "_sdpa_kernel":
        return False
    return not {"FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"} <= {kind.args[0] for kind in node.all_input_nodes}


def _is_square(q: Node, k: Node) -> bool:
    """At every length, and not by chance."""
    queries, keys = (example(t).shape[2] for t in (q, k))
    if is_symbolic(queries) and is_symbolic(keys):
        return bool(queries.node.expr == keys.node.expr)
    return not is_symbolic(queries) and not is_symbolic(keys) and (shape(q) or ())[2] == (shape(k) or ())[2]


def is_self_attention(node: Node) -> bool:
    """Whether it is one that our op takes as it stands."""
    if operation(node) != _NAME or why_not(node):
        return False
    q, k, _, mask = _inputs(node)
    return _is_square(q, k) and (mask is None or _key_mask(mask, q, k) is mask)


def attention(node: Node) -> Rewrite | None:
    if operation(node) != _NAME or why_not(node):
        return None
    q, k, v, mask = _inputs(node)
    call = {
        "x": q,
        **_shared_heads(k, v),
        "mask": mask and _key_mask(mask, q, k),
        "causal": argument(node, 5, "is_causal", False),
        "scale": node.kwargs.get("scale"),
        "own": _is_square(q, k),
        "dtype": example(node).dtype,
    }
    return Rewrite("attention", _calls.attention, (call,))
