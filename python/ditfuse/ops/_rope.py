"""RMSNorm or LayerNorm of queries and keys, and rotary embedding: four ops on one kernel."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ._arguments import (
    NORMS,
    OutPair,
    check_eps,
    check_given,
    check_input,
    check_keys,
    check_tensor,
    code_of,
    shape_error,
    split_out,
    upcast,
)
from ._dispatch import Op, Results
from ._gpu import gpu_backends
from ._native import cpu_backend
from ._norm import normalized
from ._self_check import RandomInputs
from ._triton import triton_backends

# A call's `start` when none was given, so that its tables must cover every token.
_ALL_TOKENS = -1


def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    eps: float = 1e-6,
    interleaved: bool = True,
    norm: str | None = None,
    across_heads: bool = False,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    start: int | None = None,
    per_channel: bool = False,
    backend: str | None = None,
    out: OutPair = None,
) -> tuple[Tensor, Tensor]:
    """norm(x) * weight + bias, then rotation, of q and k ([B, S, H, D]) in one pass. Returns (q, k).

    `norm` is "rms" or "layer". None means RMSNorm where there is a weight or `across_heads`, and otherwise no norm.
    A weight or bias of [D] or [H, D] norms each head by itself. One of [H * D], or `across_heads`, norms them together.

    cos and sin are [S, R/2], [B|1, S, R/2] or [B|1, S, H|1, R/2], and rotate the first R channels, in neighbouring
    pairs or else as two halves. With `per_channel` they are R wide, and each channel of the result uses its own column.
    With `start` they may be shorter than S, and rotate only the tokens from there on that they cover.
    """
    check_given("k", k)
    q_out, k_out = split_out(out)
    code = 0 if norm is None else code_of("norm", norm, NORMS)
    first = _ALL_TOKENS if start is None else _checked_start(start)
    # fmt: off
    call = RopeCall(
        q, k, q_weight, k_weight, q_bias, k_bias, cos, sin, q_out, k_out,
        eps, code, code, across_heads, across_heads, interleaved, per_channel, first,
    )
    # fmt: on
    q, k = ROPE(call, backend)
    return q, k


def qk_norm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    *,
    eps: float = 1e-6,
    norm: str | None = None,
    across_heads: bool = False,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    backend: str | None = None,
    out: OutPair = None,
) -> tuple[Tensor, Tensor]:
    """`qk_norm_rope` without the rotation. k may have another length."""
    return qk_norm_rope(
        q,
        k,
        q_weight,
        k_weight,
        eps=eps,
        norm=norm,
        across_heads=across_heads,
        q_bias=q_bias,
        k_bias=k_bias,
        backend=backend,
        out=out,
    )


def norm_rope(
    x: Tensor,
    weight: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    interleaved: bool = True,
    norm: str | None = None,
    across_heads: bool = False,
    start: int | None = None,
    per_channel: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`qk_norm_rope` of one tensor."""
    code = 0 if norm is None else code_of("norm", norm, NORMS)
    first = _ALL_TOKENS if start is None else _checked_start(start)
    # fmt: off
    call = RopeCall(
        x, None, weight, None, bias, None, cos, sin, out, None,
        eps, code, 0, across_heads, False, interleaved, per_channel, first,
    )
    # fmt: on
    return ROPE(call, backend)[0]


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = True,
    start: int | None = None,
    per_channel: bool = False,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`qk_norm_rope`'s rotation alone, of one tensor."""
    check_given("cos", cos)
    return norm_rope(
        x, None, cos, sin, interleaved=interleaved, start=start, per_channel=per_channel, backend=backend, out=out
    )


class RopeCall(NamedTuple):
    """Once checked, weights and biases are [H|1, D], tables have four axes, and the options say all that is done."""

    q: Tensor
    k: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    q_bias: Tensor | None
    k_bias: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    q_out: Tensor | None
    k_out: Tensor | None
    eps: float
    q_norm: int  # a position in NORMS
    k_norm: int
    q_across: bool
    k_across: bool
    interleaved: bool
    per_channel: bool
    start: int


class Side(NamedTuple):
    """q or k, and how it is normed."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    norm: int
    across: bool


def _sides(call: RopeCall) -> dict[str, Side]:
    """By the prefix of their arguments' names."""
    q = Side(call.q, call.q_weight, call.q_bias, call.q_norm, call.q_across)
    if call.k is None:
        return {"": q}
    return {"q_": q, "k_": Side(call.k, call.k_weight, call.k_bias, call.k_norm, call.k_across)}


def _checked_start(start: int) -> int:
    if isinstance(start, bool) or not isinstance(start, (int, torch.SymInt)) or start < 0:
        raise InputError(f"start is {start!r}; it must be an int, 0 or more")
    return start


def _checked_affine(name: str, given: Tensor | None, x: Tensor) -> Tensor | None:
    if given is None:
        return None
    check_tensor(name, given, x.device)
    heads, width = x.shape[2:]
    if given.shape == (width,):
        return given[None]
    if given.shape == (heads * width,):
        return given.view(heads, width)
    if given.shape != (heads, width) and given.shape != (1, width):
        each = f"[{width}] or [{heads}, {width}] to norm each head"
        raise shape_error(name, given, f"{each}, or [{heads * width}] to norm across heads")
    return given


def _checked_side(prefix: str, side: Side) -> Side:
    weight = _checked_affine(f"{prefix}weight", side.weight, side.x)
    bias = _checked_affine(f"{prefix}bias", side.bias, side.x)
    if side.weight is not None and side.bias is not None and side.bias.shape != side.weight.shape:
        raise shape_error(f"{prefix}bias", side.bias, f"{list(side.weight.shape)}, like {prefix}weight")
    norm = side.norm or (NORMS.index("rms") if weight is not None or side.across else 0)
    given = side.bias if side.weight is None else side.weight
    spans_heads = given is not None and given.ndim == 1 and given.shape[0] != side.x.shape[3]
    across = bool(norm and side.x.shape[2] > 1 and (side.across or spans_heads))
    return Side(side.x, weight, bias, norm, across)


def _checked_angles(call: RopeCall) -> tuple[Tensor, Tensor]:
    """Both as [B|1, tokens, H|1, columns], in at least fp32."""
    cos = call.cos
    sin = call.sin
    if cos is None or sin is None:
        raise InputError("cos and sin go together, but one of them is None")
    check_tensor("cos", cos, call.q.device)
    check_tensor("sin", sin, call.q.device)
    if sin.shape != cos.shape:
        raise shape_error("sin", sin, f"{list(cos.shape)}, like cos")
    if not 2 <= cos.ndim <= 4:
        raise _angles_error(cos, call)
    cos, sin = (t[None, :, None] if t.ndim == 2 else t[:, :, None] if t.ndim == 3 else t for t in (cos, sin))
    _check_coverage(call, *cos.shape)
    return upcast(cos), upcast(sin)


def _check_coverage(call: RopeCall, samples: int, length: int, table_heads: int, columns: int) -> None:
    assert call.cos is not None
    batch, tokens, heads, width = call.q.shape
    rotated = columns if call.per_channel else 2 * columns
    if (samples != 1 and samples != batch) or (table_heads != 1 and table_heads != heads):
        raise _angles_error(call.cos, call)
    if rotated > width or rotated % 2 or (call.start == _ALL_TOKENS and length != tokens):
        raise _angles_error(call.cos, call)
    if call.start + length > tokens:
        raise InputError(f"cos covers {length} tokens from start={call.start} on, but there are only {tokens}")
    if call.k is not None and call.k.shape[1] != tokens:
        raise InputError(f"q has {tokens} tokens and k has {call.k.shape[1]}, so one cos and sin cannot rotate both")
    if call.k is not None and table_heads != 1 and call.k.shape[2] != heads:
        raise InputError(f"cos has a table for each of q's {heads} heads, but k has {call.k.shape[2]}")


def _angles_error(cos: Tensor, call: RopeCall) -> InputError:
    batch, tokens, heads, width = call.q.shape
    length = tokens if call.start == _ALL_TOKENS else "m"
    last, limit = ("R", f"even and at most {width}") if call.per_channel else ("R/2", f"at most {width // 2}")
    shapes = f"[{length}, {last}], [{batch} or 1, {length}, {last}] or [{batch} or 1, {length}, {heads} or 1, {last}]"
    return shape_error("cos", cos, f"{shapes}, with {last} {limit}")


def _rotated(y: Tensor, cos: Tensor, sin: Tensor, call: RopeCall) -> Tensor:
    def paired(t: Tensor) -> tuple[Tensor, Tensor]:
        half = t.shape[3] // 2
        return (t[..., 0::2], t[..., 1::2]) if call.interleaved else (t[..., :half], t[..., half:])

    rotated = cos.shape[3] if call.per_channel else 2 * cos.shape[3]
    a, b = paired(y[..., :rotated])
    a_cos, b_cos = paired(cos) if call.per_channel else (cos, cos)
    a_sin, b_sin = paired(sin) if call.per_channel else (sin, sin)
    turned = torch.stack((a * a_cos - b * a_sin, a * b_sin + b * b_cos), -1 if call.interleaved else -2)
    return torch.cat((turned.flatten(-2), y[..., rotated:]), -1)


def _norm_and_rotate(side: Side, call: RopeCall) -> Tensor:
    y = upcast(side.x)
    y = normalized(y.flatten(2) if side.across else y, NORMS[side.norm], call.eps).reshape(y.shape)
    if side.weight is not None:
        y = y * side.weight
    if side.bias is not None:
        y = y + side.bias
    if call.cos is not None and call.sin is not None:
        end = call.start + call.cos.shape[1]
        turned = _rotated(y[:, call.start : end], call.cos, call.sin, call)
        y = turned if turned.shape[1] == y.shape[1] else torch.cat((y[:, : call.start], turned, y[:, end:]), 1)
    return y.to(side.x.dtype, copy=True, memory_format=torch.contiguous_format)


def _affine_variant(side: Side) -> list[str]:
    """The shapes of the weight and the bias, as the caller gives them."""
    shapes = [t.shape for t in (side.weight, side.bias) if t is not None]
    return [str(rows * width) if side.across or rows == 1 else f"{rows}x{width}" for rows, width in shapes]


def _norm_variant(prefix: str, side: Side) -> list[str]:
    """What the weight's shape does not tell."""
    names = []
    if side.norm and (side.weight is None or NORMS[side.norm] != "rms"):
        names.append(f"{prefix}{NORMS[side.norm]}")
    if side.across and (side.weight is None or len(side.weight) == 1):
        names.append(f"{prefix}across")
    return names


class RopeOp(Op):
    name = "qk_norm_rope"
    schema = (
        "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? q_bias, Tensor? k_bias, "
        "Tensor? cos, Tensor? sin, Tensor(a!) q_out, Tensor(b!)? k_out, float eps, int q_norm, int k_norm, "
        "bool q_across, bool k_across, bool interleaved, bool per_channel, SymInt start"
    )
    call_type = RopeCall
    outputs: ClassVar = {"q_out": ("q",), "k_out": ("k",)}

    def checked(self, call: RopeCall) -> tuple[RopeCall, Results]:
        check_input("x" if call.k is None else "q", call.q, "BSHD")
        check_eps(call.eps)
        if call.k is not None:
            check_keys("k", call.k, call.q)
        q, *keys = (_checked_side(prefix, side) for prefix, side in _sides(call).items())
        rotates = call.cos is not None or call.sin is not None
        cos, sin = _checked_angles(call) if rotates else (None, None)
        start = 0 if call.start == _ALL_TOKENS else call.start
        call = call._replace(q_weight=q.weight, q_bias=q.bias, q_norm=q.norm, q_across=q.across)
        for k in keys:
            call = call._replace(k_weight=k.weight, k_bias=k.bias, k_norm=k.norm, k_across=k.across)
        results = (call.q.shape, call.q.dtype), None if call.k is None else (call.k.shape, call.k.dtype)
        return call._replace(cos=cos, sin=sin, start=start), results

    def reference(self, call: RopeCall) -> tuple[Tensor, Tensor | None]:
        q, *keys = (_norm_and_rotate(side, call) for side in _sides(call).values())
        return q, keys[0] if keys else None

    def variant(self, call: RopeCall) -> tuple:
        sides = _sides(call)
        shapes = [side.x.shape[2:] for side in sides.values()]
        if call.cos is not None:
            shapes.append(call.cos.shape[3:] if call.cos.shape[2] == 1 else call.cos.shape[2:])
        return (
            *("x".join(map(str, shape)) for shape in shapes),
            *(shape for side in sides.values() for shape in _affine_variant(side)),
            "pairs" if call.interleaved else "halves",
            *["per-channel"] * (call.per_channel and call.cos is not None),
            *(name for prefix, side in sides.items() for name in _norm_variant(prefix, side)),
        )

    def sample_kind(self, call: RopeCall) -> tuple:
        return (call.cos is not None and call.cos.shape[1] < call.q.shape[1],)

    def sample(self, call: RopeCall, draw: RandomInputs) -> RopeCall:
        batch = 2
        (leaves_tokens_out,) = self.sample_kind(call)
        start = int(leaves_tokens_out)
        length = 3
        tokens = length + 2 * start
        q, k, q_out, k_out = (draw(t, batch, tokens) for t in (call.q, call.k, call.q_out, call.k_out))
        affine = [draw(t) for t in (call.q_weight, call.k_weight, call.q_bias, call.k_bias)]
        cos, sin = (draw(t, batch, length) for t in (call.cos, call.sin))
        tensors = q, k, *affine, cos, sin, q_out, k_out
        return RopeCall._make((*tensors, *call[len(tensors) :]))._replace(eps=1e-2, start=start)


ROPE = RopeOp(cpu=cpu_backend("qk_norm_rope"), **gpu_backends("qk_norm_rope"), **triton_backends("qk_norm_rope"))
