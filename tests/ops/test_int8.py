"""Rows to int8, and their products."""

import math

import pytest
import torch
import torch.nn.functional as F

from ditfuse import ops
from ditfuse.errors import BackendError, InputError
from ditfuse.ops import Int8, _int8_product
from ditfuse.ops._int8_product import INT8_PRODUCT
from support import checks, formulas, libraries
from support.backends import NAMES, VNNI_NAMES
from support.checks import DTYPES, Guarded, random

BF16 = torch.bfloat16
multipliers = pytest.mark.parametrize(
    "backend", [*(n for n in NAMES if not n.startswith(("cuda", "hip"))), *VNNI_NAMES, "blas"], indirect=True
)


def assert_one_rounding_from(exact, quantised):
    rotated = formulas.rotated(exact, quantised.group)
    scales = quantised.scales.double()
    torch.testing.assert_close(scales, rotated.abs().amax(-1, keepdim=True) / 127, rtol=1e-5, atol=0)
    assert ((quantised.values - rotated / scales).abs() <= 0.5 + 1e-3).all()


def guarded_like(x, group=None):
    values = Guarded(*x.shape, dtype=torch.int8, margin=16, fill=7)
    return values, Int8.empty_like(x, group)._replace(values=values.view)


def is_refused(backend, width):
    return backend in ("cuda", "hip") and width % 16


@pytest.mark.parametrize(
    ("width", "group"), [(101, 1), (36, 4), (48, 16), (320, 64), (768, 256), (768, 1), (8448, 256)]
)
def test_the_norm_rotates_and_rounds_what_it_has_not_rounded(backend, width, group):
    (residual, x), (gate, scale, shift) = random(2, 2, 3, width, dtype=BF16), random(3, 2, width)
    values, out = guarded_like(x, group)
    if is_refused(backend, width):
        with pytest.raises(BackendError, match="16-byte"):
            ops.norm_modulate(x, scale, shift, backend=backend, out=out)
        return
    assert ops.norm_modulate(x, scale, shift, backend=backend, out=out) is out
    assert_one_rounding_from(formulas.norm_modulate(x.double(), scale, shift), out)
    normed, stored = ops.residual_norm_modulate(residual, x, gate, scale, rms=True, backend=backend, out=(out, None))
    assert torch.equal(stored, ops.gated_residual(residual, x, gate, backend=backend))
    assert_one_rounding_from(formulas.norm_modulate(stored.double(), scale, rms=True), normed)
    values.check()


@pytest.mark.parametrize("width", [80, 4352])
@pytest.mark.parametrize(("name", "halves"), [("bias_gelu", 1), ("swiglu", 2)])
def test_so_do_the_activations(backend, name, halves, width):
    x, bias = random(2, 2, halves * width, dtype=BF16), random(halves * width)
    values, out = guarded_like(x[..., :width])
    assert getattr(ops, name)(x, bias, backend=backend, out=out) is out
    assert_one_rounding_from(getattr(formulas, name)(x.double(), bias), out)
    values.check()


def test_so_do_the_other_forms(backend):
    checks.other_forms_to_8_bits(backend, Int8, assert_one_rounding_from)


@pytest.mark.parametrize("width", [48, 1536])
def test_zeros_stay_zero_and_a_fault_stays_in_its_row(backend, width):
    x = random(1, 4, width, dtype=BF16)
    x[0, 0], x[0, 1, 3], x[0, 2, -1] = 0, math.nan, -math.inf
    restored = ops.quantize_int8(x, backend=backend).widened()[0]
    assert not restored[0].any()
    assert restored.isnan().sum(1).tolist() == [0, width, width, 0]


def test_the_rotation_is_undone_and_spreads_an_outlier():
    x = random(700, 512)
    x[:, 5] *= 100
    torch.testing.assert_close(Int8.of(x).widened().double(), formulas.through_int8(x), rtol=0, atol=0.02)
    plain, rotated = ((Int8.of(x, group).widened() - x).norm() for group in (1, None))
    assert rotated < plain / 8


def integers(*shape):
    """With scales of 1."""
    return Int8(torch.randint(-128, 128, shape, dtype=torch.int8), torch.ones(*shape[:-1], 1), torch.float32, 1)


def sums_of(x, weight):
    return (x.values.cpu().long() @ weight.values.cpu().long().T).to(x.values.device)


@pytest.fixture(autouse=True)
def _blas_on_any_processor(monkeypatch):
    """torch's product is only slow without VNNI."""
    monkeypatch.setattr(_int8_product, "_FEATURES", {"avx512_vnni": True})


def product(backend, x, weight, *arguments, **options):
    try:
        return ops.linear(x, weight, *arguments, backend=backend, **options)
    except BackendError as refusal:
        assert backend == "blas" and "multiples of 8" in str(refusal), refusal
        pytest.skip(str(refusal))


@multipliers
@pytest.mark.parametrize(
    ("tokens", "depth", "columns"), [(1, 1, 1), (7, 101, 77), (5, 64, 24), (400, 136, 264), (13, 4112, 520)]
)
def test_sums_are_the_integers_own(backend, tokens, depth, columns):
    x, weight = integers(2, tokens, depth), integers(columns, depth)
    x.values[0, 0], weight.values[0], weight.values[-1] = -128, -128, 127  # Pairs of these would saturate 16 bits.
    assert torch.equal(product(backend, x, weight), sums_of(x, weight).float())


@multipliers
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", [None, "gelu", "swiglu"])
@pytest.mark.parametrize("columns", [74, 272])
def test_the_epilogue_rounds_once_and_stays_inside_its_views(backend, dtype, activation, columns):
    values = Guarded(2, 9, 80, dtype=torch.int8, margin=3, fill=99).view.copy_(integers(2, 9, 80).values)
    x = Int8(values, (torch.rand(2, 9, 3) / 200)[..., :1], dtype, 1)
    weight, bias = integers(columns, 80)._replace(scales=torch.rand(columns, 1) / 100), random(columns, dtype=dtype)
    exact = sums_of(x, weight) * x.scales.double() * weight.scales.double().T + bias
    exact = {"gelu": formulas.bias_gelu, "swiglu": formulas.swiglu}.get(activation, lambda y: y)(exact)
    out = Guarded(*exact.shape, dtype=dtype)
    assert product(backend, x, weight, bias, out=out.view, **{activation: True} if activation else {}) is out.view
    torch.testing.assert_close(out.view.double(), exact, rtol=max(torch.finfo(dtype).eps / 2, 2e-6), atol=2e-6)
    out.check()


@pytest.mark.parametrize("shape", [(64,), (5, 64), (2, 3, 64), (2, 1, 3, 64), (2, 0, 64)], ids=str)
def test_a_floating_point_input_of_any_rank_is_quantised_first(shape):
    x, weight, bias = random(*shape), random(24, 64), random(24)
    expected = (
        F.linear(formulas.through_int8(x), formulas.through_int8(weight), bias.double()) if x.numel() else x[..., :24]
    )
    torch.testing.assert_close(ops.linear(x, Int8.of(weight), bias), expected.float(), rtol=0, atol=1e-4)


def test_sums_too_deep_for_32_bits_go_to_the_reference():
    x, weight = integers(1, 1, 140_000), integers(8, 140_000)
    x.values[:], weight.values[:] = -128, -128
    assert ops.linear(x, weight).unique().tolist() == [140_000 * 2**14]


def test_gradients_pass_through_the_widened_weight():
    x, weight = random(3, 64).requires_grad_(), Int8.of(random(24, 64))
    ops.linear(x, weight, swiglu=True).sum().backward()
    twin = x.detach().requires_grad_()
    formulas.swiglu(F.linear(twin, weight.widened())).sum().backward()
    torch.testing.assert_close(x.grad, twin.grad, rtol=1e-4, atol=1e-3)


@torch.no_grad()
def test_it_compiles_as_one_graph():
    def layer(x, weight, bias):
        return ops.linear(ops.norm_modulate(x, out=Int8.empty_like(x)), weight, bias, gelu=True)

    arguments = random(2, 5, 64), Int8.of(random(24, 64)), random(24)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(*arguments), layer(*arguments))


def test_a_backend_named_for_all_ops_does_not_bind_the_product():
    x, weight = integers(1, 3, 16), integers(8, 16)
    with ops.use_backend("cuda"):
        assert torch.equal(ops.linear(x, weight), sums_of(x, weight).float())


@pytest.mark.parametrize(("card", "first"), [("sm_75", "blas"), ("sm_80", "triton"), ("gfx1100", "triton")])
def test_each_card_has_a_product(monkeypatch, card, first):
    libraries.install(monkeypatch, card)
    x, weight = integers(1, 3, 64), integers(24, 64)
    call = INT8_PRODUCT.call_type(*x[:2], *weight[:2], None, torch.empty(1, 3, 24), 0)
    assert next(name for name in INT8_PRODUCT.order(call) if not INT8_PRODUCT.refusal(name, call)) == first
    assert torch.equal(ops.linear(x, weight), sums_of(x, weight).float())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, w: ops.linear(x[..., :48], w), "x has 48 channels, and the weight takes 64"),
        (lambda x, w: ops.linear(Int8.of(x, 16), w), "groups of 16, and the weight in groups of 64"),
        (lambda x, w: ops.linear(x, w, x[0, 0]), r"bias has shape \[64\]"),
        (lambda x, w: ops.linear(x, w._replace(scales=w.scales[0])), "the weight's scales has shape"),
        (lambda x, w: ops.linear(x, w, out=x), "out has shape"),
        (lambda x, w: ops.linear(x, w, gelu=True, swiglu=True), "cannot go with gelu"),
        (lambda x, w: ops.quantize_int8(x, 32), "group is 32"),
        (lambda x, w: ops.quantize_int8(x, 256), "divide the width, 64"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(random(1, 3, 64), Int8.of(random(24, 64)))
