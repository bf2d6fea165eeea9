"""What a rewritten graph calls: the ops, with the original's shapes and dtypes.

Each takes a dictionary of named arguments, which later steps can add to. Its `dtype` is the result's. The result goes
into `out` if there is one, and may take the place of the argument that `spare` names.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypedDict

import torch
from torch import Tensor

from .. import ops

Call = dict[str, Any]

# Of self-attention, for the graphs that run in this thread.
_precision: ContextVar[str | None] = ContextVar("ditfuse_attention_precision", default=None)


@contextlib.contextmanager
def attention_precision(precision: str | None) -> Iterator[None]:
    token = _precision.set(precision)
    try:
        yield
    finally:
        _precision.reset(token)


def _no_narrower(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A kernel's result has its input's dtype."""
    return x if x.dtype in (dtype, torch.float32) else x.float()


def _destination(call: Call, dtype: torch.dtype, dense: bool = True) -> Tensor | None:
    """The product that follows would copy a result that is not dense."""
    if (out := call.get("out")) is None and "spare" in call and (call[call["spare"]].is_contiguous() or not dense):
        out = call[call["spare"]]
    return out if out is not None and out.dtype == dtype else None


def _delivered(result: Tensor, call: Call) -> Tensor:
    if (out := call.get("out")) is not None:
        return out if result.data_ptr() == out.data_ptr() else out.copy_(result)
    return result if result.dtype == call["dtype"] else result.to(call["dtype"])


def _table(table: Tensor | None, x: Tensor) -> Tensor | None:
    return table if table is None or table.ndim in (1, x.ndim) else table[(None,) * (x.ndim - table.ndim)]


def _modulation(call: Call, x: Tensor) -> tuple[tuple, Call]:
    scale = call["factor"].float() - 1 if "factor" in call else call.get("scale")
    options = {"weight": call.get("weight"), "bias": call.get("bias"), "eps": call["eps"], "rms": call["rms"]}
    return (_table(scale, x), _table(call.get("shift"), x)), options


def norm(call: Call) -> Tensor:
    x = _no_narrower(call["x"], call["dtype"])
    tables, options = _modulation(call, x)
    y = ops.norm_modulate(x, *tables, **options, index=call.get("index"), out=_destination(call, x.dtype))
    return _delivered(y, call)


def _branch_norm(call: Call) -> Call:
    return {name: call[name] for name in ("x_norm", "x_weight", "x_eps")} if "x_norm" in call else {}


def residual(call: Call) -> Tensor:
    stream = _no_narrower(call["residual"], call["dtype"])
    options = {**_branch_norm(call), "index": call.get("index"), "out": _destination(call, stream.dtype)}
    return _delivered(ops.gated_residual(stream, call["x"], _table(call.get("gate"), stream), **options), call)


def residual_and_norm(first: Call, second: Call) -> tuple[Tensor, Tensor]:
    """For a stream and a branch that have the two results' dtypes. The second call's x is the branch."""
    x = first["x"]
    tables, options = _modulation(second, x)
    out = _destination(second, x.dtype), _destination(first, first["dtype"])
    options |= {**_branch_norm(first), "index": first.get("index", second.get("index")), "out": out}
    normed, stream = ops.residual_norm_modulate(first["residual"], x, _table(first.get("gate"), x), *tables, **options)
    return stream, normed


def activation(call: Call) -> Tensor:
    x = call["x"]
    values = call.get("values")
    x = _no_narrower(x, call["dtype"] if values is None or values.dtype == x.dtype else torch.float32)
    out = _destination(call, x.dtype, dense=False)
    if (axis := call["axis"]) != -1:
        x, values, out = (None if t is None else t.movedim(axis, -1) for t in (x, values, out))
    if values is None:
        y = ops.bias_gelu(x, approximate=call["approximate"], out=out)
    elif "approximate" in call:
        y = ops.geglu(x, values=values.to(x.dtype), approximate=call["approximate"], out=out)
    else:
        y = ops.swiglu(x, values=values.to(x.dtype), out=out)
    return _delivered(y if axis == -1 else y.movedim(-1, axis), call)


def by_heads(x: Tensor, layout: str, head: int) -> Tensor:
    """A view as [B, S, H, D]. In a layout, C stands for all heads' channels."""
    x = x if "B" in layout else x[None]
    return x.unflatten(2, (-1, head)) if "C" in layout else x.transpose(1, 2) if layout == "BHSD" else x


def _laid_out(x: Tensor, layout: str) -> Tensor:
    x = x.flatten(2) if "C" in layout else x.transpose(1, 2) if layout == "BHSD" else x
    return x if "B" in layout else x[0]


def attention(call: Call) -> Tensor:
    dtype = call["dtype"]  # Under autocast it may not be the inputs'.
    q = call["x"].to(dtype).transpose(1, 2)
    k, v = (by_heads(call[name].to(dtype), call["layout"], 0) for name in "kv")
    if (bias := call["mask"]) is not None:
        bias = bias.reshape(-1, k.shape[1])
        bias = torch.zeros_like(bias, dtype=dtype).masked_fill_(~bias, -math.inf) if bias.dtype == torch.bool else bias
    options = {"scale": call["scale"], "causal": call["causal"], "key_bias": bias}
    precision = _precision.get() if call["own"] else None
    out = q if "spare" in call and q.is_contiguous() else None
    y = ops.attention(q, k, v, **options, precision=precision, out=out, spare=True)
    return _delivered(y.transpose(1, 2), call)


class Lookup(TypedDict):
    """Rotary coefficients, [B, S, H, n], as a view of one of the model's own tables."""

    table: int
    negated: bool
    origin: tuple[int, ...]
    # For each of the four axes: the table's axis that it moves along, and by how much.
    steps: tuple[tuple[int, int], ...]


def looked_up(lookup: Lookup, table: Tensor, sizes: Sequence[int], first: int = 0) -> Tensor:
    """From the token `first` on. Batch and heads are left at 1 where they make no difference."""
    own = table.stride()
    strides = [own[axis] * step for axis, step in lookup["steps"]]
    sizes = [
        size if step or i % 2 else 1 for i, (size, (_, step)) in enumerate(zip(sizes, lookup["steps"], strict=True))
    ]
    offset = table.storage_offset() + first * strides[1] + sum(map(int.__mul__, lookup["origin"], own))
    view = table.as_strided(sizes, strides, offset)
    return -view if lookup["negated"] else view


def _rotation(call: Call, sizes: Sequence[int], first: int) -> Call:
    if not (rotation := call.get("rotation")):
        return {}
    tables = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t.resolve_neg() for t in call["tables"]]
    options = {"interleaved": rotation["interleaved"], "per_channel": rotation["per_channel"]}
    for name in ("cos", "sin"):
        lookups = rotation[name]
        width = rotation["pairs"] * (2 if rotation["per_channel"] and len(lookups) == 1 else 1)
        views = [looked_up(lookup, tables[lookup["table"]], (*sizes, width), first) for lookup in lookups]
        if len(views) == 2:
            views = [torch.stack(torch.broadcast_tensors(*views), -1 if rotation["interleaved"] else -2).flatten(3)]
        view = views[0] if views[0].shape[2] > 1 else views[0][:, :, 0]
        options[name] = view if view.dtype == torch.float32 and view.stride(-1) == 1 else view.float().contiguous()
    return options


def _norm_options(part: Call) -> Call:
    if "norm" not in part:
        return {}
    return {"norm": part["norm"], "eps": part["eps"], "across_heads": "C" in part["layout"]}


def _joint(call: Call, parts: list[Tensor]) -> Tensor:
    """Where the result goes, as [B, S, H, D]."""
    x = parts[0]
    if (out := call.get("out")) is not None and out.dtype == x.dtype:
        return by_heads(out, call["layout"], call["head"])
    if "spare" in call and len(parts) == 1:
        return x
    return ops.empty((len(x), sum(part.shape[1] for part in parts), *x.shape[2:]), x.dtype, x.device)


def _parts(call: Call) -> list[Tensor]:
    parts = [by_heads(part["x"], part["layout"], call["head"]) for part in call["parts"]]
    return parts if all(x.dtype == call["dtype"] for x in parts) else [x.float() for x in parts]


def heads(*calls: Call) -> Any:
    """Norms and rotates q, or q and k alike. Each is one or more parts, whose tokens the result has in turn."""
    call = calls[0]
    inputs = list(map(_parts, calls))
    results = list(map(_joint, calls, inputs))
    first = 0
    for number, xs in enumerate(zip(*inputs, strict=True)):
        batch, tokens, count, _ = xs[0].shape
        parts = [each["parts"][number] for each in calls]
        outs = [out if out.shape[1] == tokens else out[:, first : first + tokens] for out in results]
        rotated = range(tokens)[call.get("tokens", slice(None))]
        options = _rotation(call, (batch, len(rotated), count), first) | _norm_options(parts[0])
        options |= {"start": rotated.start} if "tokens" in call else {}
        weights = [part.get("weight") for part in parts]
        if len(calls) == 1:
            ops.norm_rope(xs[0], weights[0], bias=parts[0].get("bias"), **options, out=outs[0])
        else:
            biases: Call = {"q_bias": parts[0].get("bias"), "k_bias": parts[1].get("bias")}
            ops.qk_norm_rope(xs[0], xs[1], weights[0], weights[1], **biases, **options, out=(outs[0], outs[1]))
        first += tokens
    results = [_delivered(_laid_out(y, each["layout"]), each) for y, each in zip(results, calls, strict=True)]
    return results[0] if len(calls) == 1 else tuple(results)
