import math

import pytest
import torch

from ditfuse import ops
from ditfuse.errors import BackendError, DitfuseWarning
from ditfuse.ops import Fp8, _fp8, _linear
from support import checks, formulas, libraries
from support.backends import NAMES
from support.checks import Guarded, assert_one_fp8_rounding_from, random

writers = pytest.mark.parametrize("backend", [n for n in NAMES if not n.startswith("cpu")], indirect=True)
EVERY = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
EVERY = EVERY[EVERY.isfinite()].sort().values


@writers
@pytest.mark.parametrize("width", [16, 101, 3072, 8201])
def test_the_norm_quantises_what_it_has_not_rounded(backend, width):
    (residual, x), (gate, scale, shift) = random(2, 2, 3, width, dtype=torch.bfloat16), random(3, 2, width)
    values = Guarded(2, 3, width, dtype=torch.uint8, margin=16 if width % 16 == 0 else 1, fill=7)
    out = Fp8(values.view.view(torch.float8_e4m3fn), torch.empty(2, 3, 1), x.dtype)
    assert ops.norm_modulate(x, scale, shift, backend=backend, out=out) is out
    assert_one_fp8_rounding_from(formulas.norm_modulate(x.double(), scale, shift), out)
    normed, stored = ops.residual_norm_modulate(residual, x, gate, scale, rms=True, backend=backend, out=(out, None))
    assert torch.equal(stored, ops.gated_residual(residual, x, gate, backend=backend))
    assert_one_fp8_rounding_from(formulas.norm_modulate(stored.double(), scale, rms=True), normed)
    values.check()


@writers
@pytest.mark.parametrize("width", [101, 2064, 12288])
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("name", "halves"), [("bias_gelu", 1), ("swiglu", 2)])
def test_the_activations_quantise_what_they_have_not_rounded(backend, name, halves, biased, width):
    x, bias = random(2, 2, halves * width, dtype=torch.bfloat16), random(halves * width) if biased else None
    values = Guarded(2, 2, width, dtype=torch.uint8, margin=16 if width % 16 == 0 else 1, fill=7)
    out = Fp8(values.view.view(torch.float8_e4m3fn), torch.empty(2, 2, 1), x.dtype)
    assert getattr(ops, name)(x, bias, backend=backend, out=out) is out
    assert_one_fp8_rounding_from(getattr(formulas, name)(x.double(), bias), out)
    values.check()


@writers
def test_so_do_the_other_forms(backend):
    checks.other_forms_to_8_bits(backend, Fp8, assert_one_fp8_rounding_from)


@writers
def test_rounding_is_torchs_for_every_value_and_every_tie(backend):
    every = EVERY.to(torch.get_default_device())
    ties = (every + every.roll(1)) / 2
    rows = torch.stack((every, ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2)))
    x = torch.nn.functional.pad(rows, (1, 1), value=448)[None]
    # As a shift, fp32 values reach the rounding whatever x's dtype.
    zeros = torch.zeros_like(x, dtype=torch.bfloat16)
    quantised = ops.norm_modulate(zeros, None, x, backend=backend, out=Fp8.empty_like(zeros))
    assert (quantised.scales == 1).all()
    assert torch.equal(quantised.values.float(), x.to(torch.float8_e4m3fn).float())


@writers
def test_zeros_stay_zero_and_a_fault_stays_in_its_row(backend):
    x = random(1, 4, 40, dtype=torch.bfloat16)
    x[0, 0], x[0, 1, 3], x[0, 2, 39] = 0, math.nan, -math.inf
    restored = ops.quantize_fp8(x, backend=backend).widened()[0]
    assert not restored[0].any()
    assert restored.isnan().sum(1).tolist() == [0, 40, 40, 0]


def test_the_cpu_leaves_fp8_to_the_reference():
    x = random(1, 2, 8)
    with pytest.raises(BackendError, match="does not write fp8"):
        ops.quantize_fp8(x, backend="cpu")
    assert_one_fp8_rounding_from(x.double(), ops.quantize_fp8(x))


def test_widening_is_exact_for_every_value():
    quantised = Fp8(EVERY.to(torch.float8_e4m3fn)[None], torch.tensor([[0.37]]), torch.float32)
    assert torch.equal(quantised.widened(), EVERY[None] * 0.37)


def test_widening_is_not_bound_by_a_backend_that_is_named_for_the_gpu(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with ops.use_backend("triton"):
        assert ops.Fp8.of(torch.ones(2, 16)).widened().eq(1).all()


def test_a_weight_of_several_pieces():
    weight = random(700, 1000) * torch.logspace(-3, 3, 700)[:, None]
    quantised = Fp8.of(weight)
    assert_one_fp8_rounding_from(weight.double(), quantised)
    assert torch.equal(quantised.widened(), quantised.values.float() * quantised.scales)


@pytest.mark.parametrize("native", [False, True])
def test_products(monkeypatch, native):
    """Natively, x is rounded too. torch's CPU has the same scaled product that a GPU runs."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(_linear, "multiplies_fp8", lambda device: native)
    x, weight, bias = (random(*shape, dtype=torch.bfloat16).to(device) for shape in ((2, 5, 64), (48, 64), (48,)))
    weight = Fp8.of(weight * torch.logspace(-2, 0, 48).to(weight)[:, None])
    seen = ops.quantize_fp8(x)._replace(dtype=torch.float64).widened() if native else x.double()
    exact = seen @ weight._replace(dtype=torch.float64).widened().T + bias
    result = ops.linear(x, weight, bias)
    assert result.dtype == torch.bfloat16
    assert (result - exact).norm() < 2**-8 * exact.norm()
    assert ops.linear(x[:, :0], weight, bias).shape == (2, 0, 48)


def test_an_mi300_multiplies_in_its_own_e4m3(monkeypatch):
    x, weight = Fp8.of(random(1, 5, 64, dtype=torch.bfloat16)), Fp8.of(random(48, 64, dtype=torch.bfloat16))
    x.values[0, 0, :9] = weight.values[0, :9] = -0.0

    def product(a, b, scale_a, scale_b, bias, out_dtype):
        assert a.dtype == b.dtype == torch.float8_e4m3fnuz
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    expected = ((x.values.float() @ weight.values.float().T) * x.scales * weight.scales.T).bfloat16()
    libraries.install(monkeypatch, "gfx942")
    monkeypatch.setattr(torch, "_scaled_mm", product)
    monkeypatch.setattr(_fp8, "_scaled_mm_works", _fp8._scaled_mm_works.__wrapped__)
    assert torch.equal(ops.linear(x, weight), expected)


@pytest.mark.parametrize("card", ["sm_80", "sm_89", "gfx1100", "gfx942"])
def test_fp8_products_are_tried_before_they_are_trusted(monkeypatch, card):
    libraries.install(monkeypatch, card)
    monkeypatch.setattr(_fp8, "_scaled_mm_works", _fp8._scaled_mm_works.__wrapped__)
    asked = (64, 64), torch.bfloat16, torch.device("cpu")

    def right(a, b, scale_a, scale_b, bias, out_dtype):
        assert (scale_a.shape, scale_b.shape, b.stride(0)) == ((len(a), 1), (1, b.shape[1]), 1)
        return (a.float() @ b.float() * scale_a * scale_b).to(out_dtype)

    def missing(*args, **kwargs):
        raise RuntimeError("Rowwise scaling is not currently supported on your device")

    monkeypatch.setattr(torch, "_scaled_mm", right)
    assert ops.takes_fp8(*asked) == (card in ("sm_89", "gfx942"))
    faults = {"Rowwise scaling": missing, "they differ": lambda *args, **kwargs: right(*args, **kwargs) * 1.1}
    for reason, fault in faults.items() if card == "sm_89" else ():
        monkeypatch.setattr(torch, "_scaled_mm", fault)
        with pytest.warns(DitfuseWarning, match=f"fp8 only saves memory: {reason}"):
            assert not ops.takes_fp8(*asked)


def test_the_trial_is_no_part_of_a_compiled_graph(monkeypatch):
    libraries.install(monkeypatch, "sm_89")
    x, weight = Fp8.of(random(1, 5, 64, dtype=torch.bfloat16)), Fp8.of(random(48, 64, dtype=torch.bfloat16))
    compiled = torch.compile(ops.linear, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x, weight), ops.linear(x, weight))
