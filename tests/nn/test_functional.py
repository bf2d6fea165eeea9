"""The attention drop-ins keep their namesakes' layouts and rules."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import randn

from ditfuse import InputError, ops
from ditfuse.nn.functional import flash_attn_func, scaled_dot_product_attention

# The shapes of q, k and v, the options, and whether our op takes the call.
Q, K = (2, 4, 5, 8), (2, 4, 7, 8)
CASES = {
    "plain": (Q, K, K, {"scale": 0.7}, True),
    "causal, more keys": (Q, K, K, {"is_causal": True}, True),
    "causal, more queries": (K, Q, Q, {"is_causal": True}, False),
    "fewer key heads": (Q, (2, 2, 7, 8), (2, 2, 7, 8), {"enable_gqa": True}, True),
    "key mask": (Q, K, K, {"attn_mask": torch.arange(7) < torch.tensor([0, 4]).view(2, 1, 1, 1)}, True),
    "key bias": (Q, K, K, {"attn_mask": randn(1, 7)}, True),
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
