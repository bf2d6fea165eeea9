"""Patterns over nodes that are ours already: a rotation takes in the norms before it."""

from typing import Any

from torch.fx import Node

from . import _calls
from ._norms import head_norm
from ._rewrite import Rewrite
from .nodes import ARRANGEMENTS, argument, cast_from, example, operation, rank, shape

_NAME = "QK-norm + RoPE"


def _rearranged_from(node: Any) -> Any:
    while len(node.users) == 1 and (operation(node) in ARRANGEMENTS or cast_from(node)):
        node = node.args[0]
    return node


def _sizes(x: Node, layout: str, head: int) -> tuple[int, ...] | None:
    """As [B, S, H, D]."""
    sizes = dict(zip(layout, shape(x) or (), strict=False))
    if rank(x) != len(layout) or sizes.get("D", head) != head or sizes.get("C", 0) % head:
        return None
    return sizes.get("B", 1), sizes["S"], sizes["H"] if "H" in sizes else sizes["C"] // head, head


def _normed_part(x: Node, layout: str, head: int) -> dict[str, Any] | None:
    """The norm that makes x, if nothing else needs its result."""
    source = _rearranged_from(x)
    if len(source.users) != 1:
        return None
    if source.target is _calls.heads and "rotation" not in source.args[0]:
        part = source.args[0]["parts"][0]
    elif source.target is not _calls.norm or not (part := head_norm(source.args[0], "")):
        return None
    wanted = _sizes(x, layout, head)
    layouts = (layout,) if source is x else ("BSHD", "BHSD", "BSC", "SHD", "SC")
    return next(({**part, "layout": own} for own in layouts if _sizes(source, own, head) == wanted), None)


def norm_before_rope(node: Node) -> Rewrite | None:
    """Text and image may each be normed, and then be joined to be rotated together."""
    call: Any = node.args[0] if node.target is _calls.heads else {}
    if "rotation" not in call or "norm" in call["parts"][0]:
        return None
    layout = call["layout"]
    x = call["parts"][0]["x"]
    is_joined = operation(x) == "cat" and len(x.users) == 1 and argument(x, 1, "dim", 0) % rank(x) == layout.index("S")
    pieces = x.args[0] if is_joined else [x]
    parts = [_normed_part(piece, layout, call["head"]) or {"x": piece, "layout": layout} for piece in pieces]
    if not any("norm" in part for part in parts) or any(rank(piece) != rank(x) for piece in pieces):
        return None
    return Rewrite(_NAME, _calls.heads, ({**call, "parts": parts},))


def rope_on_some_tokens(node: Node) -> Rewrite | None:
    """q[:, n:] = rope(q[:, n:]), where q has just been normed."""
    if operation(node) != "assign":
        return None
    normed, index, rotated = arguments = list[Any](node.args)
    if any(getattr(t, "target", None) is not _calls.heads for t in arguments[::2]) or not isinstance(index, tuple):
        return None
    call = rotated.args[0]
    layout = call["layout"]
    some = call["parts"][0]["x"]
    if "rotation" not in call or "rotation" in normed.args[0] or "norm" in call["parts"][0]:
        return None
    if operation(some) != "getitem" or some.args != (normed, index) or normed.users.keys() != {some, node}:
        return None
    whole = list(index)
    tokens = whole.pop(layout.index("S")) if len(whole) > layout.index("S") else None
    if any(part != slice(None) for part in whole) or not isinstance(tokens, slice) or tokens.step is not None:
        return None
    parts = [{**normed.args[0]["parts"][0], "layout": layout}]
    return Rewrite(_NAME, _calls.heads, ({**call, "parts": parts, "tokens": tokens, "dtype": example(node).dtype},))
