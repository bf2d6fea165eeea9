"""The attention drop-ins keep their namesakes' layouts and rules."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from ditfuse import InputError, ops
from ditfuse.nn.functional import flash_attn_func, flash_attn_varlen_func, scaled_dot_product_attention
from support.backends import ATTENTION_NAMES
from support.checks import bytes_kept_for_gradients

# The shapes of q, k and v, the options, and whether our op takes the call.
Q, K = (2, 4, 5, 8), (2, 4, 7, 8)
CASES = {
    "plain": (Q, K, K, {"scale": 0.7}, True),
    "causal, more keys": (Q, K, K, {"is_causal": True}, True),
    "causal, more queries": (K, Q, Q, {"is_causal": True}, False),
    "fewer key heads": (Q, (2, 2, 7, 8), (2, 2, 7, 8), {"enable_gqa": True}, True),
    "key mask": (Q, K, K, {"attn_mask": torch.arange(7) < torch.tensor([0, 4]).view(2, 1, 1, 1)}, True),
    "key bias": (Q, K, K, {"attn_mask": randn(1, 7)}, True),
    "a key mask expanded over heads and queries": (Q, K, K, {"attn_mask": randn(2, 1, 1, 7).expand(2, 4, 5, 7)}, True),
    "a key mask copied for each head": (Q, K, K, {"attn_mask": randn(2, 1, 1, 7).repeat(1, 4, 1, 1)}, False),
    "a mask with a row a query": ((2, 4, 2, 8), K, K, {"attn_mask": randn(2, 7)}, False),
    "narrower values": (Q, K, (2, 4, 7, 3), {}, False),
    "keys shared by the batch": (Q, (1, 4, 7, 8), (1, 4, 7, 8), {}, False),
    "three axes": (Q[1:], K[1:], K[1:], {}, False),
    "dropout": (Q, K, K, {"dropout_p": 0.5}, False),
}


@pytest.mark.parametrize("case", CASES)
def test_sdpa(case, monkeypatch):
    *shapes, options, ours = CASES[case]
    tensors, calls, attention = [randn(shape) for shape in shapes], [], ops.attention
    monkeypatch.setattr(ops, "attention", lambda *args, **kwargs: calls.append(1) or attention(*args, **kwargs))
    with torch.random.fork_rng():
        expected = F.scaled_dot_product_attention(*tensors, **options)
    monkeypatch.setattr(F, "scaled_dot_product_attention", scaled_dot_product_attention)
    torch.testing.assert_close(scaled_dot_product_attention(*tensors, **options), expected, check_stride=True)
    assert bool(calls) == ours


def test_sdpa_refuses_a_mask_expanded_over_other_heads():
    with pytest.raises(RuntimeError, match="must match"):
        scaled_dot_product_attention(randn(Q), randn(K), randn(K), randn(7).expand(2, 3, 5, 7))


def test_sdpa_under_autocast_and_autograd():
    q, k, v = randn(3, *Q)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = (f(q, k, v.bfloat16()) for f in (scaled_dot_product_attention, F.scaled_dot_product_attention))
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.01)
    q.requires_grad_()
    functions = scaled_dot_product_attention, F.scaled_dot_product_attention
    torch.testing.assert_close(*(torch.autograd.grad(f(q, k, v).sin().sum(), q) for f in functions))


def by_the_manual(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), alibi_slopes=None):
    """The result and the log-sum-exp, one query at a time."""
    k, v = (t.repeat_interleave(q.shape[2] // t.shape[2], 2) for t in (k, v))
    (left, right), keys, results, sums = window_size, k.shape[1], [], []
    for i in range(q.shape[1]):
        centre = i + keys - q.shape[1]
        last = centre if causal else centre + right if right >= 0 else keys
        seen = [j for j in range(keys) if j <= last and (left < 0 or j >= centre - left)]
        logits = torch.einsum("bhd,bjhd->bhj", q[:, i], k[:, seen]) * (softmax_scale or 1 / math.sqrt(q.shape[3]))
        if alibi_slopes is not None:
            logits = logits - alibi_slopes[..., None] * (torch.tensor(seen) - centre).abs()
        results.append(torch.einsum("bhj,bjhd->bhd", logits.softmax(-1), v[:, seen]))
        sums.append(logits.logsumexp(-1))
    return torch.stack(results, 1), torch.stack(sums, 2)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("keys", [3, 5, 8])
@pytest.mark.parametrize(
    "options",
    [
        {"softmax_scale": 0.7},
        {"causal": True},
        {"window_size": (1, 2)},
        {"window_size": (2, 2), "causal": True},
        {"alibi_slopes": torch.rand(4)},
        {"alibi_slopes": torch.rand(2, 4), "causal": True},
    ],
)
def test_flash_attn_func(options, keys, gradient):
    q, (k, v) = randn(2, 5, 4, 8).requires_grad_(gradient), randn(2, 2, keys, 2, 8)
    result, expected = flash_attn_func(q, k, v, **options), by_the_manual(q, k, v, **options)[0]
    torch.testing.assert_close(result, expected, check_stride=True)
    if gradient:
        torch.testing.assert_close(*(torch.autograd.grad(t.sin().sum(), q) for t in (result, expected)))


def test_flash_attn_funcs_other_options():
    q, k, v = randn(3, 2, 5, 4, 8)
    torch.testing.assert_close(flash_attn_func(q, k, v, return_attn_probs=True)[:2], by_the_manual(q, k, v))
    # With one key, dropout leaves either nothing or its value, scaled up.
    kept = flash_attn_func(q, k[:, :1], v[:, :1], dropout_p=0.5) / v[:, :1]
    assert set(kept.round(decimals=3).unique().tolist()) == {0, 2}
    with pytest.raises(InputError, match="softcap is 30"):
        flash_attn_func(q, k, v, softcap=30)
    with pytest.raises(InputError, match="return_attn_probs cannot"):
        flash_attn_func(q, k, v, window_size=(1, 1), return_attn_probs=True)


@pytest.mark.parametrize("options", [{}, {"window_size": (1, 0)}, {"dropout_p": 0.5}], ids=str)
@pytest.mark.parametrize("gradient", [False, True])
def test_a_query_before_the_first_key_gives_zeros(options, gradient):
    q, k = randn(1, 5, 2, 8).requires_grad_(gradient), randn(1, 2, 2, 8)
    assert not flash_attn_func(q, k, k * math.inf, causal=True, **options)[:, :3].any()
    lengths = torch.tensor([0, 1, 5]), torch.tensor([0, 0, 2]), 4, 2
    assert not flash_attn_varlen_func(q[0], k[0], k[0] * math.inf, *lengths, causal=True, **options)[:3].any()


# Queries and keys: a run of two alike, sequences with neither or only one of them, and more queries than keys.
LENGTHS = (3, 5), (3, 5), (0, 0), (2, 0), (0, 4), (6, 2), (1, 1)


def packed(lengths=LENGTHS, width=8, dtype=torch.float32):
    """The function's first seven arguments."""
    sides = list(zip(*lengths, strict=True))
    bounds = [torch.tensor([0, *itertools.accumulate(side)], dtype=torch.int32) for side in sides]
    q, (k, v) = randn(sum(sides[0]), 4, width).to(dtype), randn(2, sum(sides[1]), 2, width).to(dtype)
    return q, k, v, *bounds, *map(max, sides)


def one_by_one(q, k, v, cu_seqlens_q, cu_seqlens_k, *_, alibi_slopes=None, **options):
    results = []
    for i in range(len(cu_seqlens_q) - 1):
        rows, keys = (slice(*bounds[i : i + 2].tolist()) for bounds in (cu_seqlens_q, cu_seqlens_k))
        slopes = alibi_slopes if alibi_slopes is None or alibi_slopes.ndim == 1 else alibi_slopes[i]
        if rows.start < rows.stop:
            results.append(by_the_manual(q[None, rows], k[None, keys], v[None, keys], alibi_slopes=slopes, **options))
    return torch.cat([out[0] for out, _ in results]), torch.cat([lse[0] for _, lse in results], 1)


@pytest.mark.parametrize("backend", ATTENTION_NAMES, indirect=True)
def test_varlen_on_every_backend(backend):
    q, k, v, *lengths = packed(width=64, dtype=torch.float16)
    with ops.use_backend(attention=backend):
        out, lse, _ = flash_attn_varlen_func(q, k, v, *lengths, causal=True, return_attn_probs=True)
    expected = one_by_one(q.double(), k.double(), v.double(), *lengths, causal=True)
    assert (out.dtype, lse.dtype) == (torch.float16, torch.float32)
    torch.testing.assert_close((out.double(), lse.double()), expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"softmax_scale": 0.7},
        {"causal": True},
        {"window_size": (1, 2)},
        {"alibi_slopes": torch.rand(4)},
        {"alibi_slopes": torch.rand(len(LENGTHS), 4), "causal": True},
    ],
)
def test_varlen(options, gradient):
    arguments = packed()
    tensors = [t.requires_grad_(gradient) for t in arguments[:3]]
    result, expected = flash_attn_varlen_func(*arguments, **options), one_by_one(*arguments, **options)[0]
    torch.testing.assert_close(result, expected, check_stride=True)
    if gradient:
        torch.testing.assert_close(*(torch.autograd.grad(t.sin().sum(), tensors) for t in (result, expected)))


@pytest.mark.parametrize("options", [{}, {"causal": True, "return_attn_probs": True}], ids=str)
def test_varlen_keeps_no_scores_for_the_backward_pass(options):
    arguments = packed([(512, 512), (300, 400)])
    q, *_ = [t.requires_grad_() for t in arguments[:3]]
    # The output, and k and v for each head. One head's scores would be 13 times q.
    assert 0 < bytes_kept_for_gradients(flash_attn_varlen_func, *arguments, **options) <= 3.5 * q.nbytes


def test_varlen_pads_nothing_and_batches_equal_neighbours(monkeypatch):
    shapes, attention = [], ops.attention
    monkeypatch.setattr(
        ops, "attention", lambda q, *rest, **more: shapes.append(q.shape) or attention(q, *rest, **more)
    )
    flash_attn_varlen_func(*packed([(300, 300), *[(1, 1)] * 1000]))
    assert shapes == [(1, 300, 4, 8), (1000, 1, 4, 8)]


def test_varlen_dropout_and_tokens_outside_every_sequence():
    q, k, v = randn(3, 40, 2, 8)
    bounds = torch.arange(2, 39)
    kept = flash_attn_varlen_func(q, k, v, bounds, bounds, 1, 1, dropout_p=0.5) / v
    assert set(kept[2:38].round(decimals=3).unique().tolist()) == {0, 2}
    assert not kept[:2].any() and not kept[38:].any()
    for tokens in (0, 40):
        out = flash_attn_varlen_func(q[:tokens], k, v, bounds[:1] * 0, bounds[:1], 0, 0)
        assert torch.equal(out, torch.zeros(tokens, 2, 8))


def test_varlen_compiles_once_for_all_lengths_and_trains_with_a_break():
    def attend(*arguments):
        return flash_attn_varlen_func(*arguments, causal=True, return_attn_probs=True)[:2]

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for arguments in (packed(width=16), packed([(7, 9), (5, 4)], 16)):
            torch.testing.assert_close(compiled(*arguments), one_by_one(*arguments, causal=True))
    q = arguments[0].requires_grad_()
    results = torch.compile(attend, backend="aot_eager")(*arguments), attend(*arguments)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), q) for out, _ in results))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": randn(1, 5, 4, 8)}, r"q has shape \[1, 5, 4, 8\]"),
        ({"v": randn(4, 2, 8)}, r"v has shape \[4, 2, 8\]; it must be \[5, 2, 8\]"),
        ({"cu_seqlens_q": torch.tensor([0.0, 2, 5])}, "cu_seqlens_q is torch.float32"),
        ({"cu_seqlens_k": torch.tensor([0, 5])}, r"cu_seqlens_k has shape \[2\]; it must be \[3\]"),
        ({"cu_seqlens_k": torch.tensor([0, 3, 2])}, "cu_seqlens_k falls after entry 1"),
        ({"cu_seqlens_q": torch.tensor([0, 3, 6])}, "runs from 0 to 6, but q has 5 tokens"),
        ({"max_seqlen_k": 2}, "max_seqlen_k is 2, but cu_seqlens_k has a sequence of 3"),
        ({"alibi_slopes": torch.rand(3, 4)}, r"alibi_slopes has shape \[3, 4\]; it must be \[4\] or \[2, 4\]"),
        ({"block_table": torch.zeros(2, 1)}, "no paged attention"),
        ({"softcap": 30}, "softcap is 30"),
        ({"dropout_p": 2}, "dropout_p is 2"),
    ],
)
def test_varlen_names_what_is_wrong(changes, message):
    names = "q", "k", "v", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
    with pytest.raises(InputError, match=message):
        flash_attn_varlen_func(**dict(zip(names, packed([(2, 2), (3, 3)]), strict=True)) | changes)
