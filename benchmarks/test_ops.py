"""Each op at real shapes in bf16, against eager PyTorch, torch.compile of the same formula, and a copy."""

import pytest
import torch
import torch.nn.functional as F

from ditfuse import ops

# tokens, heads of 128, RMSNorm in the block (else LayerNorm), QK norm across heads (else per head)
MODELS = {
    "wan-1.3b": (4680, 12, False, True),
    "wan-14b": (4680, 40, False, True),
    "z-image": (4128, 30, True, False),
    "qwen-image": (6889, 24, False, False),
}
# Times faster than torch.compile that the CPU kernels must be.
CPU_GOALS = {"norm_modulate": 1.5, "residual_norm_modulate": 1.5, "qk_norm_rope": 3.0}


def norm_modulate(x, scale, shift, rms):
    normed = (F.rms_norm if rms else F.layer_norm)(x.float(), x.shape[-1:], eps=1e-6)
    return (normed * (1 + scale) + shift).type_as(x)


def gated_residual(residual, x, gate):
    return (residual.float() + x * gate).type_as(residual)


def residual_norm_modulate(residual, x, gate, scale, shift, rms):
    residual = gated_residual(residual, x, gate)
    return norm_modulate(residual, scale, shift, rms), residual


def rms_norm(x, weight):
    return F.rms_norm(x.float().view(*x.shape[:2], -1, len(weight)), weight.shape, weight.float(), 1e-6).view(x.shape)


def rotated(x, cos, sin):
    (a, b), cos, sin = x.unflatten(-1, (-1, 2)).unbind(-1), cos[:, None], sin[:, None]
    return torch.stack((a * cos - b * sin, a * sin + b * cos), -1).flatten(-2)


def qk_norm(q, k, q_weight, k_weight):
    return rms_norm(q, q_weight).type_as(q), rms_norm(k, k_weight).type_as(k)


def rope(x, cos, sin):
    return rotated(x, cos, sin).type_as(x)


def qk_norm_rope(q, k, q_weight, k_weight, cos, sin):
    return rotated(rms_norm(q, q_weight), cos, sin).type_as(q), rotated(rms_norm(k, k_weight), cos, sin).type_as(k)


def attention(q, k, v):
    return F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v))).transpose(1, 2)


def inputs(formula, model, device):
    tokens, heads, rms, across = MODELS[model]
    with device:
        rows = torch.randn(2, 1, tokens, heads * 128).bfloat16().unbind()
        tables = torch.randn(3, 1, 1, heads * 128).unbind()
        q, k, v = torch.randn(1, tokens, 3, heads, 128).bfloat16().unbind(2)
        weights = torch.randn(2, heads * 128 if across else 128).bfloat16().unbind()
        theta = torch.rand(tokens, 64) * 6
    return {
        norm_modulate: ((rows[0], *tables[:2]), {"rms": rms}),
        gated_residual: ((*rows, tables[0]), {}),
        residual_norm_modulate: ((*rows, *tables), {"rms": rms}),
        qk_norm: ((q, k, *weights), {}),
        rope: ((q, theta.cos(), theta.sin()), {}),
        qk_norm_rope: ((q, k, *weights, theta.cos(), theta.sin()), {}),
        attention: ((q, k, v), {}),
    }[formula]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    "formula",
    [norm_modulate, gated_residual, residual_norm_modulate, qk_norm, rope, qk_norm_rope, attention],
    ids=lambda formula: formula.__name__,
)
def test_op(race, device, formula, model):
    args, options = inputs(formula, model, device)
    torch.compiler.reset()
    op, compiled = getattr(ops, formula.__name__), torch.compile(formula, fullgraph=True, dynamic=False)
    expected = as_tuple(formula(*args, **options))
    # As many bytes as the op reads and writes, between buffers that already exist.
    source = torch.ones(sum(t.nbytes for t in (*args, *expected)) // 8, device=device)
    target = torch.ones_like(source)
    rivals = {
        "eager": lambda: formula(*args, **options),
        "compile": lambda: compiled(*args, **options),
        "copy": lambda: target.copy_(source),
    }
    results, ratios = race(lambda: op(*args, **options), rivals, rounds=3 if formula is attention else 25)
    for result, wanted in zip(as_tuple(results), expected, strict=True):
        assert (result.float() - wanted.float()).norm() < 2**-8 * wanted.float().norm()
    if device.type == "cpu":
        assert ratios["compile"] >= CPU_GOALS.get(formula.__name__, 0)
