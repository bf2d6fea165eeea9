"""RMSNorm of queries and keys, and rotary embedding: three ops on one kernel."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ._arguments import (
    OutPair,
    check_eps,
    check_given,
    check_input,
    check_keys,
    check_tensor,
    shape_error,
    split_out,
    upcast,
)
from ._dispatch import Op, Results
from ._gpu import gpu_backends
from ._native import cpu_backend
from ._self_check import RandomInputs
from ._triton import triton_backends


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
    backend: str | None = None,
    out: OutPair = None,
) -> tuple[Tensor, Tensor]:
    """RMSNorm, then rotation, of q and k ([B, S, H, D]) in one pass. Returns (q, k).

    A weight of [D] norms each head, one of [H * D] norms across heads, and None skips the norm. cos and sin are
    [S, R/2] or [B|1, S, R/2] and rotate the first R channels, in neighbouring pairs or else as two halves.
    """
    check_given("k", k)
    q, k = ROPE(RopeCall(q, k, q_weight, k_weight, cos, sin, *split_out(out), eps, interleaved), backend)
    return q, k


def qk_norm(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    *,
    eps: float = 1e-6,
    backend: str | None = None,
    out: OutPair = None,
) -> tuple[Tensor, Tensor]:
    """`qk_norm_rope` without the rotation. k may have another length."""
    return qk_norm_rope(q, k, q_weight, k_weight, eps=eps, backend=backend, out=out)


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = True,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`qk_norm_rope`'s rotation alone, of one tensor."""
    check_given("cos", cos)
    return ROPE(RopeCall(x, None, None, None, cos, sin, out, None, 0.0, interleaved), backend)[0]


class RopeCall(NamedTuple):
    q: Tensor
    k: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    q_out: Tensor | None
    k_out: Tensor | None
    eps: float
    interleaved: bool


def _check_weight(name: str, weight: Tensor | None, x: Tensor) -> None:
    if weight is not None:
        check_tensor(name, weight, x.device)
        heads, width = x.shape[2:]
        if weight.shape != (width,) and weight.shape != (heads * width,):
            raise shape_error(name, weight, f"[{width}] to norm each head, or [{heads * width}] to norm across heads")


def _checked_angles(cos: Tensor | None, sin: Tensor | None, x: Tensor) -> tuple[Tensor, Tensor]:
    """Both as [B|1, S, R/2], in at least fp32."""
    if cos is None or sin is None:
        raise InputError("cos and sin go together, but one of them is None")
    check_tensor("cos", cos, x.device)
    check_tensor("sin", sin, x.device)
    batch, tokens, _, width = x.shape
    rows = cos.shape[:-1]
    if (rows != (tokens,) and rows != (1, tokens) and rows != (batch, tokens)) or 2 * cos.shape[-1] > width:
        raise shape_error("cos", cos, f"[{tokens}, R/2] or [{batch}, {tokens}, R/2], with R/2 at most {width // 2}")
    if sin.shape != cos.shape:
        raise shape_error("sin", sin, f"{list(cos.shape)}, like cos")
    return (upcast(cos), upcast(sin)) if cos.ndim == 3 else (upcast(cos)[None], upcast(sin)[None])


def _norm_and_rotate(x: Tensor, weight: Tensor | None, call: RopeCall) -> Tensor:
    y = upcast(x)
    if weight is not None:
        y = y if weight.shape[0] == x.shape[3] else y.flatten(2)
        y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + call.eps) * weight).reshape(x.shape)
    if call.cos is not None and call.sin is not None:
        cos = call.cos[:, :, None]
        sin = call.sin[:, :, None]
        pairs = call.cos.shape[2]
        turning = y[..., : 2 * pairs]
        resting = y[..., 2 * pairs :]
        a, b = (turning[..., 0::2], turning[..., 1::2]) if call.interleaved else turning.tensor_split(2, -1)
        turned = torch.stack((a * cos - b * sin, a * sin + b * cos), -1 if call.interleaved else -2)
        y = torch.cat((turned.flatten(-2), resting), -1)
    return y.to(x.dtype, copy=y is x).contiguous()


class RopeOp(Op):
    name = "qk_norm_rope"
    schema = (
        "Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, Tensor? cos, Tensor? sin, "
        "Tensor(a!) q_out, Tensor(b!)? k_out, float eps, bool interleaved"
    )
    call_type = RopeCall
    outputs: ClassVar = {"q_out": ("q",), "k_out": ("k",)}

    def checked(self, call: RopeCall) -> tuple[RopeCall, Results]:
        q = call.q
        k = call.k
        cos = call.cos
        sin = call.sin
        check_input("x" if k is None else "q", q, "BSHD")
        check_eps(call.eps)
        _check_weight("q_weight", call.q_weight, q)
        if k is not None:
            check_keys("k", k, q)
            _check_weight("k_weight", call.k_weight, k)
        if cos is not None or sin is not None:
            cos, sin = _checked_angles(cos, sin, q)
            if k is not None and k.shape[1] != q.shape[1]:
                lengths = f"q has {q.shape[1]} tokens and k has {k.shape[1]}"
                raise InputError(f"{lengths}, so one cos and sin cannot rotate both")
        call = RopeCall(q, k, call.q_weight, call.k_weight, cos, sin, *call[6:])
        return call, ((q.shape, q.dtype), None if k is None else (k.shape, k.dtype))

    def reference(self, call: RopeCall) -> tuple[Tensor, Tensor | None]:
        k = None if call.k is None else _norm_and_rotate(call.k, call.k_weight, call)
        return _norm_and_rotate(call.q, call.q_weight, call), k

    def variant(self, call: RopeCall) -> tuple:
        shapes = [t.shape[2:] for t in (call.q, call.k, call.cos) if t is not None]
        shapes += [weight.shape for weight in (call.q_weight, call.k_weight) if weight is not None]
        return *("x".join(map(str, shape)) for shape in shapes), "pairs" if call.interleaved else "halves"

    def sample(self, call: RopeCall, draw: RandomInputs) -> RopeCall:
        batch = 2
        tokens = 3
        k, cos, sin, q_out, k_out = (draw(t, batch, tokens) for t in (call.k, *call[4:8]))
        q = draw(call.q, batch, tokens)
        weights = (draw(call.q_weight), draw(call.k_weight))
        return RopeCall(q, k, *weights, cos, sin, q_out, k_out, 1e-2, call.interleaved)


ROPE = RopeOp(cpu=cpu_backend("qk_norm_rope"), **gpu_backends("qk_norm_rope"), **triton_backends("qk_norm_rope"))
