"""Each formula is found however it is spelled, and what only resembles one keeps its own result."""

import pytest
import torch
import torch.nn.functional as F
from rewriting_checks import BATCH, HEAD, HEADS, WIDTH, check_same, drawn, fused_in, traced
from torch.nn.attention import SDPBackend, sdpa_kernel

X, TABLE, WEIGHT = (BATCH, "S", WIDTH), (BATCH, 1, WIDTH), (WIDTH,)
Q, HEADS_FIRST = (BATCH, "S", HEADS, HEAD), (BATCH, HEADS, "S", HEAD)
PAIRS, CHANNELS = ("S", HEAD // 2), ("S", HEAD)
sdpa = F.scaled_dot_product_attention


def layer(x):
    return F.layer_norm(x, x.shape[-1:], eps=1e-2)


def rms(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-2)


def written_layer(x):
    x = x - x.mean(-1, keepdim=True)
    return x / ((x * x).mean(-1, keepdim=True) + 1e-2).sqrt()


def chunked(x, table):
    shift, scale = table[:, None].chunk(2, -1)
    return layer(x) * (1 + scale) + shift


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


MODULATIONS = {
    "plain": (lambda x, a, b: layer(x) * (1 + a) + b, X, TABLE, TABLE),
    "operands swapped": (lambda x, a, b: b + (a + 1) * layer(x), X, TABLE, TABLE),
    "addcmul": (lambda x, a, b: torch.addcmul(b, layer(x), 1 + a), X, TABLE, TABLE),
    "in place": (lambda x, a, b: layer(x).mul_(1 + a).add_(b), X, TABLE, TABLE),
    "multiplied out": (lambda x, a: (y := layer(x)) + y * a, X, TABLE),
    "with the one added before": (lambda x, a, b: layer(x) * a + b, X, TABLE, TABLE),
    "written RMSNorm": (lambda x, w, a: w * rms(x) * (1 + a), X, WEIGHT, TABLE),
    "torch's RMSNorm": (lambda x, w, a: F.rms_norm(x, (WIDTH,), w) * (1 + a), X, WEIGHT, TABLE),
    "written LayerNorm": (lambda x, a, b: written_layer(x) * (1 + a) + b, X, TABLE, TABLE),
    "chunked": (chunked, X, (BATCH, 2 * WIDTH)),
    "per token": (lambda x, a, b: layer(x) * (1 + a) + b, X, X, X),
    "per frame": (lambda x, a: layer(x) * (1 + a), (BATCH, 5, "S", WIDTH), (BATCH, 5, 1, WIDTH)),
    "tokens first": (lambda x, a: layer(x) * (1 + a), ("S", BATCH, WIDTH), (1, BATCH, WIDTH)),
}


@cases(MODULATIONS)
def test_norm_and_modulation(case):
    assert fused_in(*case) == ["norm + modulate"]


def test_casts_to_fp32_and_back():
    def block(x, y, a, b):
        x = (x.float() + y * a.float()).type_as(x)
        return x, (rms(x.float()).to(x.dtype) * (1 + a.float()) + b).type_as(x)

    assert fused_in(block, X, X, TABLE, TABLE, dtype=torch.bfloat16) == ["gated residual", "norm + modulate"]


RESIDUALS = {
    "plain": (lambda x, y, g: x + g * y, X, X, TABLE),
    "operands swapped": (lambda x, y, g: y * g + x, X, X, TABLE),
    "addcmul": (lambda x, y, g: torch.addcmul(x, g, y), X, X, TABLE),
    "over its input": (lambda x, y, g: x.add_(y * g), X, X, TABLE),
    "per token": (lambda x, y, g: x + g * y, X, X, X),
    "with a normed branch": (lambda x, y, g, w: x + g.tanh() * (rms(y) * w), X, X, TABLE, WEIGHT),
}


@cases(RESIDUALS)
def test_gated_residual(case):
    assert fused_in(*case) == ["gated residual"]


def test_a_residual_and_the_norm_after_it_are_one_call():
    def block(x, y, g, a):
        x = x + g * y
        return x, layer(x) * (1 + a)

    compiled, outcomes = traced(block)
    check_same(compiled, block, drawn((X, X, TABLE, TABLE), 9))
    assert "residual_and_norm" in outcomes[0].run.__self__.code


@pytest.mark.parametrize("split", [lambda t: t.unbind(2), lambda t: [part.squeeze(2) for part in t.chunk(3, dim=2)]])
def test_tables_for_each_token_are_made_one_at_a_time(split):
    def block(x, table, time):
        shift, scale, gate = split(table + time.float())
        return x + gate * (layer(x) * (1 + scale) + shift).sin()

    compiled, outcomes = traced(block)
    check_same(compiled, block, drawn((X, (3, WIDTH), (BATCH, "S", 3, WIDTH)), 9, torch.bfloat16), 1e-2)
    steps = [getattr(node.target, "__name__", "").strip("_") for node in outcomes[0].run.__self__.graph.nodes]
    steps = [step for step in steps if step in ("summed", "norm", "residual")]
    assert steps == ["summed", "summed", "norm", "summed", "residual"]


def pairs(q, cos, sin):
    a, b = q.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)


def pairs_per_channel(q, cos, sin):
    a, b = q.reshape(*q.shape[:-1], -1, 2).unbind(-1)
    return q * cos[:, None] + torch.stack([-b, a], -1).flatten(3) * sin[:, None]


def assigned(q, cos, sin):
    result = torch.empty_like(q)
    a, b = q[..., 0::2], q[..., 1::2]
    result[..., 0::2] = a * cos[:, None, 0::2] - b * sin[:, None, 1::2]
    result[..., 1::2] = a * sin[:, None, 1::2] + b * cos[:, None, 0::2]
    return result


def halves(q, cos, sin):
    a, b = q.chunk(2, -1)
    return q * cos + torch.cat([-b, a], -1) * sin


def complex_numbers(q, turns):
    pairs = torch.view_as_complex(q.float().reshape(*q.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * torch.view_as_complex(turns)[:, None]).flatten(3)


def matrices(q, table):
    q = q.reshape(*q.shape[:-1], -1, 1, 2)
    return (table[..., 0] * q[..., 0] + table[..., 1] * q[..., 1]).flatten(-2)


def first_channels(q, cos, sin):
    width = cos.shape[-1]
    return torch.cat([halves(q[..., :width], cos, sin), q[..., width:]], -1)


def last_tokens(q, cos, sin):
    q[:, :, 2:] = halves(q[:, :, 2:], cos[2:], sin[2:])
    return q


ROTATIONS = {
    "pairs": (pairs, Q, PAIRS, PAIRS),
    "pairs, a column for each channel": (pairs_per_channel, Q, CHANNELS, CHANNELS),
    "pairs, assigned": (assigned, Q, CHANNELS, CHANNELS),
    "halves, heads first": (halves, HEADS_FIRST, CHANNELS, CHANNELS),
    "halves, a table for each head": (halves, HEADS_FIRST, HEADS_FIRST, HEADS_FIRST),
    "complex numbers": (complex_numbers, Q, (*PAIRS, 2)),
    "matrices": (matrices, HEADS_FIRST, (BATCH, 1, *PAIRS, 2, 2)),
    "some channels": (first_channels, HEADS_FIRST, ("S", 6), ("S", 6)),
    "some tokens": (last_tokens, HEADS_FIRST, CHANNELS, CHANNELS),
}


@cases(ROTATIONS)
def test_qk_norm_and_rope(case):
    rotate, heads, *tables = case

    def both(q, k, w, *tables):
        return rotate(rms(q) * w, *tables), rotate(rms(k) * w, *tables)

    assert fused_in(both, heads, heads, (HEAD,), *tables) == ["QK-norm + RoPE"] * 2


def test_a_norm_across_heads_before_rope():
    def wan(q, w, cos, sin):
        return pairs((rms(q) * w).unflatten(2, (HEADS, -1)), cos, sin)

    assert fused_in(wan, X, WEIGHT, PAIRS, PAIRS) == ["QK-norm + RoPE"]


def test_rope_in_float64_on_heads_that_are_not_yet_split():
    def rotate(x, turns):
        pairs = x.double().unflatten(2, (HEADS, -1, 2))
        turned = torch.complex(pairs[..., 0], pairs[..., 1]) * torch.view_as_complex(turns.double()).conj()
        return torch.view_as_real(turned).flatten(2).to(x.dtype)

    assert fused_in(rotate, X, ("S", 1, HEAD // 2, 2)) == ["RoPE"]


def test_streams_that_are_normed_apart_and_rotated_together():
    def joint(text, image, w, table):
        q = torch.cat([layer(text), rms(image) * w], 1)
        return pairs(q, *table[: q.shape[1]].unbind(-1))

    assert fused_in(joint, (BATCH, "T", HEADS, HEAD), Q, (HEAD,), (64, HEAD // 2, 2)) == ["QK-norm + RoPE"]


def test_a_rotated_width_that_changes():
    compiled, outcomes = traced(first_channels)
    for width in (6, 10, 20):
        check_same(compiled, first_channels, [torch.randn(2, 3, 5, 32), *torch.randn(2, 5, width).unbind()])
    assert [outcome.fused for outcome in outcomes] == [("RoPE",)] * 3


ACTIVATIONS = {
    "GELU": (F.gelu, X),
    "tanh GELU": (lambda x: F.gelu(x, approximate="tanh"), X),
    "SwiGLU": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], X),
    "SwiGLU, gated by the second half": (lambda x: x[..., :12] * F.silu(x[..., 12:]), X),
    "SwiGLU, written out": (lambda x, y: x * x.sigmoid() * y, X, X),
    "GEGLU": (lambda x, y: y * F.gelu(x), X, X),
}


@cases(ACTIVATIONS)
def test_activations(case):
    assert fused_in(*case) == ["activation"]


KEYS = (BATCH, HEADS, "T", HEAD)
KERNELS = [SDPBackend.MATH, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def chosen(kernels, q):
    with sdpa_kernel(kernels, set_priority=True):
        return sdpa(q, q, q)


ATTENTIONS = {
    "heads first": (lambda q, k, v: sdpa(q, k, v), HEADS_FIRST, KEYS, KEYS),
    "tokens first": (lambda *qkv: sdpa(*(t.transpose(1, 2) for t in qkv), scale=0.2).transpose(1, 2), Q, Q, Q),
    "causal": (lambda q: sdpa(q, q, q, is_causal=True), HEADS_FIRST),
    "a bias of keys": (lambda q, k, bias: sdpa(q, k, k, bias), HEADS_FIRST, KEYS, (BATCH, 1, 1, "T")),
    "a mask of keys": (lambda q, k, bias: sdpa(q, k, k, bias > 0), HEADS_FIRST, KEYS, (BATCH, 1, 1, "T")),
    "grouped": (lambda q, k: sdpa(q, k, k, enable_gqa=True), (BATCH, 6, "S", HEAD), KEYS),
    "expanded": (
        lambda q, k: sdpa(q, *[k[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)] * 2),
        (BATCH, 6, "S", HEAD),
        KEYS,
    ),
    "with torch's kernels in another order": (lambda q: chosen([SDPBackend.CUDNN_ATTENTION, *KERNELS], q), HEADS_FIRST),
    "repeated": (lambda q, k: sdpa(q, *[k.repeat_interleave(2, 1)] * 2), (BATCH, 6, "S", HEAD), KEYS),
}


@cases(ATTENTIONS)
def test_attention(case):
    assert fused_in(*case) == ["attention"]


def shifted_pairs(q, cos, sin):
    return q * cos + q.roll(1, -1) * sin


# What is left to be fused, and the function.
NEAR_MISSES = {
    "eps outside the root": ([], lambda x: x / (x.square().mean(-1, keepdim=True).sqrt() + 0.1), X),
    "a sum for the mean": ([], lambda x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 0.1), X),
    "a mean over tokens": ([], lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1), X),
    "another tensor's mean": ([], lambda x, y: x * torch.rsqrt(y.pow(2).mean(-1, keepdim=True) + 0.1), X, X),
    "a norm over two axes": ([], lambda q: F.layer_norm(q, (HEADS, HEAD)), Q),
    "two plus the scale": (["norm + modulate"], lambda x, a: layer(x) * (2 + a), X, TABLE),
    "a weighted addcmul": ([], lambda x, y, g: torch.addcmul(x, g, y, value=0.5), X, X, TABLE),
    "a weighted sum": ([], lambda x, y, g: torch.add(x, g * y, alpha=2), X, X, TABLE),
    "a gate for each token": (["residual"], lambda x, y, g: x + g * y, X, X, (BATCH, "S", 1)),
    "quick GELU": ([], lambda x, y: x * torch.sigmoid(1.702 * x) * y, X, X),
    "channels that are no pairs": (["gated residual"], shifted_pairs, HEADS_FIRST, CHANNELS, CHANNELS),
    "a mask of queries": ([], lambda q, mask: sdpa(q, q, q, mask), HEADS_FIRST, ("S", "S")),
    "a kernel of the model's choice": ([], lambda q: chosen(KERNELS[:1], q), HEADS_FIRST),
    "causal at two lengths": ([], lambda q, k: sdpa(q, k, k, is_causal=True), HEADS_FIRST, KEYS),
}


@cases(NEAR_MISSES)
def test_near_misses(case):
    assert fused_in(*case[1:]) == case[0]
