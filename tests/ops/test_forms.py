"""The row kernels that are compiled for the models' own forms, and every kernel's variants."""

import ctypes
import functools
import math

import pytest
import torch

from ditfuse import ops
from ditfuse.bench import problems
from ditfuse.bench.recording import model_calls
from ditfuse.bench.shapes import MODELS
from ditfuse.ops import _gpu
from ditfuse.ops._attention import ATTENTION
from ditfuse.ops._int8_product import INT8_PRODUCT
from ditfuse.ops._norm import NORM
from support import checks, formulas
from support.backends import GPU, HAS_TRITON, NAMES
from support.checks import Guarded, angles, assert_one_fp8_rounding_from, random

natives = pytest.mark.parametrize("backend", [n for n in NAMES if n.startswith(("cuda", "hip"))], indirect=True)
BF16 = torch.bfloat16


def ran_specialised():
    """On a card, there is no telling."""
    module = _gpu.kernels_for(torch.get_default_device()).module
    return not torch.empty(0).is_cpu or ctypes.CDLL(module.__file__).last_block_width() == 32


@functools.cache
def row_calls(name):
    calls = [call for kind in (None, "fp8", "int8") for call in model_calls(MODELS[name], 10, BF16, kind)[0]]
    return {op.form(call): (op, problems._described(call)) for op, call in calls if op not in (ATTENTION, INT8_PRODUCT)}


@natives
@pytest.mark.parametrize("name", [name for name in MODELS if name != "mova"])  # Its towers are Wan's.
def test_every_call_of_a_block_is_specialised_and_right(backend, name):
    for form, (op, described) in row_calls(name).items():
        call = problems._made(described, torch.get_default_device())
        expected = [wanted for wanted in op.reference(call) if wanted is not None]
        for result, wanted in zip(op(call, backend), expected, strict=True):
            if result.dtype == torch.float32:  # fp8's scales
                torch.testing.assert_close(result, wanted, rtol=2**-8, atol=0)
                continue
            # The same roundings of the same values: only a near tie may fall the other way.
            assert (result.float() != wanted.float()).float().mean() < 2e-3, form
            rtol, atol = (0, 1) if result.dtype == torch.int8 else (torch.finfo(result.dtype).eps, 0.05)
            torch.testing.assert_close(result.float(), wanted.float(), rtol=rtol, atol=atol)
        assert ran_specialised(), form


@natives
@pytest.mark.parametrize(("width", "rows"), [(1536, 1), (1536, 2), (3072, 3), (5120, 6)])
def test_batches_runs_of_tokens_and_guards(backend, width, rows):
    (residual, x), (gate, scale, shift) = random(2, 2, 6, width, dtype=BF16), random(3, 2, rows, width)
    out, stored = (Guarded(2, 6, width, dtype=BF16, margin=8) for _ in range(2))
    checks.residual_norm_modulate(backend, residual, x, None, scale, shift[:1], out=(out.view, stored.view))
    assert ran_specialised()
    out.check(), stored.check()
    affine = {"weight": random(width), "bias": random(width)}
    checks.residual_norm_modulate(backend, residual, x, gate, **affine, out=(x, residual))
    assert ran_specialised()
    checks.norm_modulate(backend, x + 100, scale, shift, eps=0.5)
    assert ran_specialised()


@natives
def test_an_index_names_rows_and_poisons_only_its_own_token(backend, monkeypatch):
    monkeypatch.setattr(NORM, "check_values", lambda call: None)
    x, (scale, shift) = random(2, 4, 3072, dtype=BF16), random(2, 2, 2, 3072)
    checks.norm_modulate(backend, x, scale, shift, index=torch.tensor([[1, 0, 0, 1], [0, 0, 1, 1]]).int())
    assert ran_specialised()
    index = torch.tensor([0, 2, 1, -1]).int()
    for result in (
        ops.norm_modulate(x, scale, shift, index=index, backend=backend),
        ops.gated_residual(x, x, scale, index=index, backend=backend),
    ):
        assert result.isnan().sum(-1).tolist() == [[0, 3072, 0, 3072]] * 2


@natives
@pytest.mark.parametrize(("heads", "across"), [(12, True), (40, True), (30, False), (32, False)])
def test_q_and_k_in_place_in_a_fused_qkv(backend, heads, across):
    qkv = random(2, 5, 3, heads, 128, dtype=BF16)
    (q, k, v), weights = qkv.unbind(2), random(2, heads * 128 if across else 128, dtype=BF16)
    values = v.clone()
    checks.qk_norm_rope(backend, q, k, *weights, *angles(2, 5, 64), eps=0.1, out=(q, k))
    assert ran_specialised()
    checks.qk_norm_rope(backend, q, k, *weights, *random(2, 5, 128), per_channel=True, out=(q, k))
    assert ran_specialised() and torch.equal(v, values)


@natives
def test_a_near_miss_of_q_and_k_takes_the_general_kernel(backend):
    (q, k), weights, rotation = random(2, 1, 2, 24, 128, dtype=BF16), random(2, 128, dtype=BF16), angles(2, 64)
    for arguments, options in (
        ((*weights, *rotation), {"norm": "layer"}),
        ((*weights, *rotation), {"k_bias": weights[0]}),
        ((*weights, *rotation), {"across_heads": True}),
        ((*weights, *rotation), {"per_channel": True}),
        ((*weights, *angles(1, 64)), {"start": 0}),
        ((*weights, *angles(1, 2, 24, 64)), {}),
        ((*random(2, 24, 128, dtype=BF16), *rotation), {}),
        ((None, None, *rotation), {"norm": "rms"}),
    ):
        checks.qk_norm_rope(backend, q, k, *arguments, **options)
        assert GPU or not ran_specialised()


@natives
@pytest.mark.parametrize("width", [1536, 15360])
def test_fp8_keeps_zeros_and_keeps_a_fault_in_its_row(backend, width):
    x = random(1, 5, width, dtype=BF16)
    x[0, 0], x[0, 1, 3], x[0, 2, -1] = 0, math.nan, -math.inf
    quantised = ops.quantize_fp8(x, backend=backend)
    assert ran_specialised()
    assert not quantised.widened()[0, 0].any()
    assert quantised.widened()[0].isnan().sum(1).tolist() == [0, width, width, 0, 0]
    assert_one_fp8_rounding_from(x[:, 3:].double(), ops.Fp8(quantised.values[:, 3:], quantised.scales[:, 3:], BF16))


@natives
def test_a_near_miss_takes_the_general_kernel(backend):
    x, table = random(1, 4, 1536, dtype=BF16), random(1, 1, 1536)
    for arguments, options in (
        ((x.half(), table, table), {}),
        ((x, table, table.to(BF16)), {}),
        ((x, table, random(1, 2, 1536)), {}),
        ((x, table, table), {"silu": True}),
        ((x, table, table), {"normalize": False}),
        ((x, table, table), {"rms": True}),
        ((checks.amid_nans(x), table, table), {}),
    ):
        checks.norm_modulate(backend, *arguments, **options)
        assert GPU or not ran_specialised()
    for options in ({"x_norm": "rms"}, {"x_weight": table.flatten()}):
        checks.gated_residual(backend, x, x, table, **options)
        assert GPU or not ran_specialised()
    checks.norm_modulate(f"{backend}/general", x, table, table)
    assert GPU or not ran_specialised()


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
@pytest.mark.parametrize("variant", ["triton/more-warps", "triton/fewer-warps"])
def test_tritons_row_variants(backend, variant):
    x, q = random(1, 3, 1536, dtype=BF16), random(1, 3, 12, 128, dtype=BF16)
    checks.norm_modulate(variant, x, random(1536), random(1536))
    checks.qk_norm_rope(variant, q, q + 1, random(128), random(128), *angles(3, 64))
    checks.Expected(formulas.bias_gelu, x).check(ops.bias_gelu(x, backend=variant))


def check_a_long_ragged_call(backend, width=128):
    q, (k, v) = torch.randn(1, 130, 2, width).to(BF16), torch.randn(2, 1, 1000, 1, width).to(BF16)
    checks.attention(backend, q, k, v)
    mask = torch.tensor([1, 0, 1, 1, 0, 1, 1, 1] * 2 + [0, 1, 0, 0, 1, 0, 0, 0] * 2).bool().view(1, 2, 2, 8)
    checks.attention(
        backend, q, k, v, block_mask=mask, kv_lens=torch.tensor([900]), key_bias=torch.randn(1, 1000).to(BF16)
    )


@natives
def test_eight_waves(backend):
    check_a_long_ragged_call(f"{backend}/8-waves")


@pytest.mark.parametrize("backend", ["hopper-emulated", *["hopper-native"] * GPU], indirect=True)
@pytest.mark.parametrize("variant", ["", *(f"/{name}" for name in _gpu.VARIANTS["hopper_attention"])])
def test_hoppers_ring_goes_round(backend, variant):
    check_a_long_ragged_call(backend + variant, 64 if "no-turns" in variant else 128)


@pytest.mark.skipif(GPU or not HAS_TRITON, reason="needs Triton's interpreter")
@pytest.mark.parametrize(("variant", "width"), [("triton", 64), ("triton", 80), ("triton/128x64x3", 128)])
def test_tritons_tensor_descriptors(monkeypatch, variant, width):
    from ditfuse.triton_kernels import attention

    made, descriptor = [], attention.TensorDescriptor
    monkeypatch.setattr(attention, "current_architecture", lambda: "sm_90")
    monkeypatch.setattr(attention, "TensorDescriptor", lambda *args: made.append(args) or descriptor(*args))
    check_a_long_ragged_call(variant, width)
    assert len(made) >= 4


@pytest.mark.skipif(GPU or not HAS_TRITON, reason="needs Triton's interpreter")
def test_blackwell_gets_small_tensors_dense(monkeypatch):
    from ditfuse.triton_kernels import attention

    bases, descriptor = [], attention.TensorDescriptor
    monkeypatch.setattr(attention, "current_architecture", lambda: "sm_100")
    monkeypatch.setattr(attention, "TensorDescriptor", lambda *args: bases.append(args[0]) or descriptor(*args))
    checks.attention("triton", *torch.randn(1, 140, 3, 2, 64).to(BF16).unbind(2))
    assert bases[-1].shape == (1, 140, 2, 64) and bases[-1].is_contiguous()
