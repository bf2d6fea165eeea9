"""The ops as a model's author would write them, sharing no code with ditfuse. They compute in their input's dtype."""

import math

import torch
import torch.nn.functional as F

NORMS = {"rms": F.rms_norm, "layer": F.layer_norm, None: lambda x, shape, eps: x}


def per_token(table, x, index=None):
    if x.ndim != 3:
        return table.reshape(len(table), *[1] * (x.ndim - 2), -1) if table.ndim == 2 < x.ndim else table
    batch, tokens, width = x.shape
    table = table.reshape(1, 1, width) if table.ndim == 1 else table.reshape(len(table), -1, width)
    if table.shape[1] == 1:
        return table
    rows = torch.arange(tokens, device=x.device) * table.shape[1] // tokens if index is None else index.long()
    return table.expand(batch, -1, -1)[torch.arange(batch, device=x.device)[:, None], rows.expand(batch, tokens)]


def norm_modulate(
    x, scale=None, shift=None, *, weight=None, bias=None, eps=1e-6, rms=False, index=None, normalize=True, silu=False
):
    y = (F.rms_norm if rms else F.layer_norm)(x, x.shape[-1:], eps=eps) if normalize else x
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    y = y if scale is None else y * (1 + per_token(scale, x, index))
    y = y if shift is None else y + per_token(shift, x, index)
    return F.silu(y) if silu else y


def gated_residual(residual, x, gate=None, *, index=None, x_norm=None, x_weight=None, x_eps=1e-6):
    x = NORMS[x_norm](x, x.shape[-1:], eps=x_eps)
    x = x if x_weight is None else x * x_weight
    return residual + (x if gate is None else x * per_token(gate, x, index))


def bias_gelu(x, bias=None, *, approximate="tanh"):
    return F.gelu(x if bias is None else x + bias, approximate=approximate)


def gates_and_values(x, bias, values, gate):
    x = x if bias is None else x + bias
    if values is not None:
        return x, values
    first, second = x.chunk(2, -1)
    return (first, second) if gate == "first" else (second, first)


def swiglu(x, bias=None, *, values=None, gate="first"):
    gates, values = gates_and_values(x, bias, values, gate)
    return F.silu(gates) * values


def geglu(x, bias=None, *, values=None, gate="first", approximate="tanh"):
    gates, values = gates_and_values(x, bias, values, gate)
    return F.gelu(gates, approximate=approximate) * values


def head_norm(x, weight, bias, eps, norm, across_heads):
    heads, width = x.shape[2:]
    norm = norm or ("rms" if weight is not None or across_heads else None)
    across_heads = across_heads or any(t is not None and t.shape == (heads * width,) for t in (weight, bias))
    x = NORMS[norm](x, (heads, width) if across_heads else (width,), eps=eps)
    x = x if weight is None else x * weight.reshape(-1, width)
    return x if bias is None else x + bias.reshape(-1, width)


def norm_rope(
    x, weight=None, cos=None, sin=None, *, bias=None, eps=1e-6, interleaved=True, norm=None, across_heads=False,
    start=None, per_channel=False,
):  # fmt: skip
    x = head_norm(x, weight, bias, eps, norm, across_heads)
    if cos is None:
        return x
    cos, sin = (t if t.ndim == 4 else t.unsqueeze(-2) for t in (cos, sin))
    pairs = cos.shape[-1] // 2 if per_channel else cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    i, j = (first, second) if per_channel else (slice(None), slice(None))
    tokens = slice(None) if start is None else slice(start, start + cos.shape[-3])
    a, b = x[:, tokens, :, first], x[:, tokens, :, second]
    a, b = a * cos[..., i] - b * sin[..., i], b * cos[..., j] + a * sin[..., j]
    turned = a.new_empty(x.shape).copy_(x)  # In the wider dtype, and batched under vmap if x or a table is.
    turned[:, tokens, :, first], turned[:, tokens, :, second] = a, b
    return turned


def attention_bias(q, k, *, causal=False, kv_lens=None, key_bias=None, block_mask=None, block_size=128):
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    bias = q.new_zeros(batch, heads, queries, keys, dtype=torch.float64)
    if key_bias is not None:
        bias += key_bias[:, None, None]
    if block_mask is not None:
        allowed = block_mask.repeat_interleave(block_size, 2).repeat_interleave(block_size, 3)
        bias.masked_fill_(~allowed[:, :, :queries, :keys], -math.inf)
    for sample, valid in zip(bias, [keys] * batch if kv_lens is None else kv_lens.tolist(), strict=True):
        sample[..., valid:] = -math.inf
        if causal:
            sample.masked_fill_(torch.ones_like(sample[0], dtype=torch.bool).triu(valid - queries + 1), -math.inf)
    return bias


def attention(q, k, v, *, scale=None, **masks):
    """(output, log-sum-exp), through SDPA in the input's dtype."""
    bias = attention_bias(q, k, **masks)
    group = q.shape[2] // k.shape[2]
    q, k, v = (
        t.transpose(1, 2).contiguous() for t in (q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2))
    )
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    lse = (q.double() @ k.double().mT * scale + bias).logsumexp(-1)
    out = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), scale=scale)
    return torch.where(lse[..., None] == -math.inf, 0, out).transpose(1, 2), lse


def hadamard(group):
    """The regular one, normalised."""
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < group:
        matrix = torch.kron(matrix, matrix.new_tensor([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]]) / 2)
    return matrix


def rotated(x, group=None):
    group = group or max(size for size in (1, 4, 16, 64, 256) if x.shape[-1] % size == 0)
    return (x.double().unflatten(-1, (-1, group)) @ hadamard(group).to(x.device)).flatten(-2)


def through_int8(x, group=None):
    """What is left of x after it has been rotated, rounded and rotated back, in float64."""
    y = rotated(x, group)
    scales = (y.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    return rotated((y / scales).round() * scales, group)
