"""Gated residual, LayerNorm or RMSNorm, and modulation: three ops on one kernel."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from ._any_rank import at_any_rank, has_three_axes
from ._arguments import (
    INDEX_DTYPES,
    NORMS,
    check_eps,
    check_given,
    check_input,
    check_rows,
    check_tensor,
    code_of,
    shape_error,
    split_out,
    upcast,
)
from ._dispatch import Op, Results
from ._fp8 import Fp8
from ._gpu import gpu_backends
from ._int8 import Int8, quantized, quantized_results, quantized_variant, split_quantized
from ._native import cpu_backend
from ._self_check import RandomInputs
from ._triton import triton_backends


def norm_modulate(
    x: Tensor,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    rms: bool = False,
    index: Tensor | None = None,
    normalize: bool = True,
    silu: bool = False,
    backend: str | None = None,
    out: Tensor | Fp8 | Int8 | None = None,
) -> Any:
    """(norm(x) * weight + bias) * (1 + scale) + shift, with LayerNorm, or RMSNorm when `rms`.

    For x of [B, S, C], scale and shift are [C], [B|1, C] or [B|1, G, C]. Row g serves the g-th of G equal runs of
    tokens, unless `index` ([S] or [B|1, S]) names each token's row. For x of any other rank they are [C], or have
    x's rank and broadcast against it, or from rank 4 on are [B|1, C].

    Without `normalize`, norm(x) is x. With `silu`, that comes last. Given an `Fp8` or an `Int8` as `out`, the result is
    quantised on its way there.
    """
    values, scales, group = split_quantized(out)
    tensors = x, None, None, scale, shift, weight, bias, index, None, values, None, scales
    call = NormCall(*tensors, eps, rms, normalize, silu, group)
    normed = (NORM if has_three_axes(x) else _at_any_rank)(call, backend)[0]
    return normed if scales is None else out


def quantize_fp8(x: Tensor, *, backend: str | None = None) -> Fp8:
    """x, [..., C], in fp8 with a scale for each token."""
    check_rows("x", x)
    return norm_modulate(x, normalize=False, backend=backend, out=Fp8.empty_like(x))


def quantize_int8(x: Tensor, group: int | None = None, *, backend: str | None = None) -> Int8:
    """x, [..., C], rotated in groups of columns and rounded to int8, with a scale for each token."""
    check_rows("x", x)
    return norm_modulate(x, normalize=False, backend=backend, out=Int8.empty_like(x, group))


def gated_residual(
    residual: Tensor,
    x: Tensor,
    gate: Tensor | None = None,
    *,
    index: Tensor | None = None,
    x_norm: str | None = None,
    x_weight: Tensor | None = None,
    x_eps: float = 1e-6,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """residual + gate * (norm(x) * x_weight), in the residual's dtype. gate is laid out like `norm_modulate`'s scale.

    `x_norm` is "rms" or "layer". Without it, norm(x) is x.
    """
    check_given("residual", residual)
    code = 0 if x_norm is None else code_of("x_norm", x_norm, NORMS)
    tensors = x, residual, gate, None, None, None, None, index, x_weight, None, out, None
    call = NormCall(*tensors, 0.0, False, True, False, 0, code, x_eps, False)
    return (NORM if has_three_axes(x) else _at_any_rank)(call, backend)[0]


def residual_norm_modulate(
    residual: Tensor,
    x: Tensor,
    gate: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-6,
    rms: bool = False,
    index: Tensor | None = None,
    x_norm: str | None = None,
    x_weight: Tensor | None = None,
    x_eps: float = 1e-6,
    backend: str | None = None,
    out: tuple[Tensor | Fp8 | Int8 | None, Tensor | None] | None = None,
) -> tuple[Any, Tensor]:
    """`gated_residual`, then `norm_modulate` of its result as stored, in one pass.

    Returns (normed, new residual), in x's dtype and the residual's.
    """
    check_given("residual", residual)
    first, second = split_out(out)
    values, scales, group = split_quantized(first)
    code = 0 if x_norm is None else code_of("x_norm", x_norm, NORMS)
    tensors = x, residual, gate, scale, shift, weight, bias, index, x_weight, values, second, scales
    call = NormCall(*tensors, eps, rms, True, False, group, code, x_eps)
    normed, stored, *_ = (NORM if has_three_axes(x) else _at_any_rank)(call, backend)
    return normed if scales is None else first, stored


class NormCall(NamedTuple):
    x: Tensor
    residual: Tensor | None
    gate: Tensor | None
    scale: Tensor | None
    shift: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    row_index: Tensor | None
    x_weight: Tensor | None
    out: Tensor | None
    residual_out: Tensor | None
    out_scales: Tensor | None = None
    eps: float = 0.0
    rms: bool = False
    normalize: bool = True
    silu: bool = False
    group: int = 0
    x_norm: int = 0  # a position in NORMS
    x_eps: float = 0.0
    normed: bool = True


def _at_any_rank(call: NormCall, backend: str | None) -> list[Tensor]:
    if call.row_index is not None:
        raise shape_error("x", call.x, "[B, S, C] to go with index")
    return at_any_rank(NORM, call, backend, ("x", "residual"), ("gate", "scale", "shift"))


def _checked(call: NormCall) -> NormCall:
    """The call with every table as [B|1, G, C] and the index as [B|1, S]."""
    x = call.x
    index = call.row_index
    check_input("x", x, "BSC")
    check_eps(call.eps)
    check_eps(call.x_eps, "x_eps")
    batch, tokens, width = x.shape
    for name, tensor, shape in (
        ("residual", call.residual, x.shape),
        ("weight", call.weight, (width,)),
        ("bias", call.bias, (width,)),
        ("x_weight", call.x_weight, (width,)),
    ):
        if tensor is not None:
            check_tensor(name, tensor, x.device)
            if tensor.shape != shape:
                raise shape_error(name, tensor, str(list(shape)))
    if index is not None:
        check_tensor("index", index, x.device, INDEX_DTYPES)
        if index.shape != (tokens,) and index.shape != (1, tokens) and index.shape != (batch, tokens):
            raise shape_error("index", index, f"[{tokens}] or [{batch}, {tokens}]")
        index = index if index.ndim == 2 else index[None]
    gate = _checked_table("gate", call.gate, x, index)
    scale = _checked_table("scale", call.scale, x, index)
    shift = _checked_table("shift", call.shift, x, index)
    return NormCall(x, call.residual, gate, scale, shift, call.weight, call.bias, index, *call[8:])


def _checked_table(name: str, given: Tensor | None, x: Tensor, index: Tensor | None) -> Tensor | None:
    if given is None:
        return None
    check_tensor(name, given, x.device)
    batch, tokens, width = x.shape
    table = given[None, None] if given.ndim == 1 else given[:, None] if given.ndim == 2 else given
    if table.ndim != 3 or table.shape[2] != width or (table.shape[0] != 1 and table.shape[0] != batch):
        raise shape_error(name, given, f"[{width}], [B, {width}] or [B, G, {width}], where B is {batch} or 1")
    rows = table.shape[1]
    if tokens and (rows == 0 or (index is None and tokens % rows)):
        raise InputError(
            f"{name} has {rows} rows, which cannot share {tokens} tokens equally; pass index= to name rows"
        )
    return table


def _per_token(table: Tensor, call: NormCall) -> Tensor:
    batch, tokens, _ = call.x.shape
    table, rows = upcast(table), table.shape[1]
    if rows == 1:
        return table
    if call.row_index is None:
        return table.repeat_interleave(tokens // max(rows, 1), dim=1)
    index = call.row_index.long()[..., None].expand(call.x.shape)
    return table.expand(batch, -1, -1).gather(1, index)


def normalized(y: Tensor, norm: str | None, eps: float) -> Tensor:
    """Over the last axis, by one of NORMS."""
    if norm == "rms":
        return y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)
    return torch.nn.functional.layer_norm(y, y.shape[-1:], eps=eps) if norm else y


class NormOp(Op):
    name = "norm_modulate"
    schema = (
        "Tensor x, Tensor? residual, Tensor? gate, Tensor? scale, Tensor? shift, Tensor? weight, Tensor? bias, "
        "Tensor? row_index, Tensor? x_weight, Tensor(a!)? out, Tensor(b!)? residual_out, Tensor(c!)? out_scales, "
        "float eps, bool rms, bool normalize, bool silu, int group, int x_norm, float x_eps, bool normed"
    )
    call_type = NormCall
    outputs: ClassVar = {"out": ("x", "residual"), "residual_out": ("x", "residual"), "out_scales": ()}

    def checked(self, call: NormCall) -> tuple[NormCall, Results]:
        call = _checked(call)
        x = call.x
        residual = call.residual
        stored = None if residual is None else (x.shape, residual.dtype)
        if call.out_scales is not None:
            values, scales = quantized_results(x, call.group)
            return call, (values, stored, scales)
        return call, ((x.shape, x.dtype) if call.normed else None, stored, None)

    def reference(self, call: NormCall) -> tuple[Tensor | None, ...]:
        y = upcast(call.x)
        stored = None
        if call.residual is not None:
            y = normalized(y, NORMS[call.x_norm], call.x_eps)
            if call.x_weight is not None:
                y = y * call.x_weight
            y = upcast(call.residual) + (y if call.gate is None else y * _per_token(call.gate, call))
            stored = y.to(call.residual.dtype).contiguous()
            y = upcast(stored)
        if not call.normed:
            return None, stored, None
        if call.normalize:
            y = normalized(y, "rms" if call.rms else "layer", call.eps)
        if call.weight is not None:
            y = y * call.weight
        if call.bias is not None:
            y = y + call.bias
        if call.scale is not None:
            y = y * (1 + _per_token(call.scale, call))
        if call.shift is not None:
            y = y + _per_token(call.shift, call)
        if call.silu:
            y = torch.nn.functional.silu(y)
        if call.out_scales is None:
            return y.to(call.x.dtype, copy=y is call.x).contiguous(), stored, None
        values, scales = quantized(y, call.group)
        return values, stored, scales

    def check_values(self, call: NormCall) -> None:
        if call.row_index is None or call.row_index.numel() == 0:
            return
        low, high = map(int, torch.aminmax(call.row_index))
        for name, table in (("gate", call.gate), ("scale", call.scale), ("shift", call.shift)):
            if table is not None and table.shape[1] > 1 and not 0 <= low <= high < table.shape[1]:
                raise InputError(f"index runs from {low} to {high}, but {name} has rows 0 to {table.shape[1] - 1}")

    def variant(self, call: NormCall) -> tuple:
        flags = {"rms": call.rms, "unnormalized": not (call.normalize and call.normed), "silu": call.silu}
        named = [name for name, value in flags.items() if value]
        if call.x_norm:
            named.append(f"x_{NORMS[call.x_norm]}")
        return call.x.shape[2], *named, *quantized_variant(call.out_scales, call.group)

    def sample_kind(self, call: NormCall) -> tuple:
        return tuple(table is not None and table.shape[1] > 1 for table in (call.gate, call.scale, call.shift))

    def sample(self, call: NormCall, draw: RandomInputs) -> NormCall:
        batch = 2
        tokens = 6
        rows = 3
        x = draw(call.x, batch, tokens)
        residual, *outs = (
            draw(t, batch, tokens) for t in (call.residual, call.out, call.residual_out, call.out_scales)
        )
        tables = zip((call.gate, call.scale, call.shift), self.sample_kind(call), strict=True)
        gate, scale, shift = (draw(table, batch, rows if several else 1) for table, several in tables)
        weight = draw(call.weight)
        bias = draw(call.bias)
        index = draw(call.row_index, batch, tokens, below=rows)
        tensors = x, residual, gate, scale, shift, weight, bias, index, draw(call.x_weight), *outs
        return NormCall._make((*tensors, *call[len(tensors) :]))._replace(eps=1e-2, x_eps=2e-2)


NORM = NormOp(cpu=cpu_backend("norm_modulate"), **gpu_backends("norm_modulate"), **triton_backends("norm_modulate"))
