import math

import pytest
import torch

from ditfuse import ops
from support import checks
from support.checks import DTYPES, Guarded, amid_nans, random

TABLES = {
    "channel": (64,),
    "sample": (2, 64),
    "shared": (1, 64),
    "frame": (2, 3, 64),
    "shared frame": (1, 3, 64),
    "token": (2, 12, 64),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("rms", [False, True])
@pytest.mark.parametrize("width", [1, 64, 127, 769, 1536, 3840, 5120, 16384, 20001])
def test_any_width_with_guards(backend, dtype, rms, width):
    residual, x = (amid_nans(random(1, 3, width, dtype=dtype)) for _ in range(2))
    gate, scale, shift, weight, bias = (amid_nans(random(width, dtype=dtype)) for _ in range(5))
    normed, stored = (Guarded(1, 3, width, dtype=dtype) for _ in range(2))
    options = {"weight": weight, "bias": bias, "rms": rms}
    checks.norm_modulate(backend, x, scale, shift, **options, out=normed.view)
    checks.gated_residual(backend, residual, x, gate, out=stored.view)
    checks.residual_norm_modulate(backend, residual, x, gate, scale, shift, **options, out=(normed.view, stored.view))
    normed.check()
    stored.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [8, 72, 1536, 3072, 3840, 5120, 8200, 16384, 40000])
def test_aligned_widths(backend, dtype, width):
    residual, x = random(1, 5, width, dtype=dtype), random(1, 5, width, dtype=dtype)
    checks.norm_modulate(backend, x, random(width), random(width))
    checks.residual_norm_modulate(backend, residual, x, random(width), random(width, dtype=dtype), random(width))


@pytest.mark.parametrize("shape", TABLES.values(), ids=TABLES)
@pytest.mark.parametrize("table_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_modulation_layouts(backend, shape, table_dtype):
    residual, x = random(2, 12, 64, dtype=torch.bfloat16), random(2, 12, 64, dtype=torch.bfloat16)
    gate, scale, shift = (random(*shape, dtype=table_dtype) for _ in range(3))
    checks.norm_modulate(backend, x, scale, shift)
    checks.gated_residual(backend, residual, x, gate)
    checks.residual_norm_modulate(backend, residual, x, gate, scale, shift)


@pytest.mark.parametrize("width", [96, 101, 20000])
@pytest.mark.parametrize("normalize", [False, True])
def test_silu_with_and_without_the_norm(backend, width, normalize):
    x, weight, bias = random(1, 3, width, dtype=torch.bfloat16), random(width), random(width)
    checks.norm_modulate(backend, x, weight=weight, bias=bias, normalize=normalize, silu=True)
    checks.norm_modulate(backend, x.float(), random(width), normalize=normalize, rms=True, silu=normalize)


def test_each_table_has_its_own_layout(backend):
    tables = random(2, 3, 64), random(64), random(1, 4, 64)
    checks.residual_norm_modulate(backend, random(2, 12, 64), random(2, 12, 64), *tables)


@pytest.mark.parametrize("absent", ["gate", "scale", "shift", "weight", "bias"])
def test_each_argument_is_optional(backend, absent):
    given = {name: random(40) for name in ("gate", "scale", "shift", "weight", "bias") if name != absent}
    checks.residual_norm_modulate(backend, random(2, 3, 40), random(2, 3, 40), **given)
    checks.residual_norm_modulate(backend, random(2, 3, 40), random(2, 3, 40), **{absent: random(40)})


@pytest.mark.parametrize("shape", [(7,), (1, 7), (2, 7)])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_index_names_each_tokens_row(backend, shape, index_dtype):
    index = torch.randint(3, shape, dtype=index_dtype)
    residual, x = random(2, 7, 48), random(2, 7, 48)
    checks.residual_norm_modulate(backend, residual, x, random(2, 3, 48), random(1, 3, 48), random(2, 48), index=index)
    checks.gated_residual(backend, residual, x, random(1, 3, 48), index=index)


@pytest.mark.parametrize("x_dtype", DTYPES, ids=str)
@pytest.mark.parametrize("residual_dtype", DTYPES, ids=str)
def test_residual_keeps_its_dtype(backend, x_dtype, residual_dtype):
    residual, x = random(2, 5, 104, dtype=residual_dtype), random(2, 5, 104, dtype=x_dtype)
    checks.gated_residual(backend, residual, x, random(2, 104))
    checks.residual_norm_modulate(backend, residual, x, random(2, 104), random(2, 104), random(2, 104))


@pytest.mark.parametrize("rms", [False, True])
def test_fp16_rows_whose_squares_overflow(backend, rms):
    checks.norm_modulate(backend, (torch.randn(1, 4, 256) * 20 + 300).half(), rms=rms)


def test_fp32_residual_beyond_the_fp16_range(backend):
    checks.residual_norm_modulate(backend, random(1, 4, 96) * 1e5, random(1, 4, 96).half(), random(96) * 1e5)


@pytest.mark.parametrize("width", [100, 1536, 20001])
def test_constant_and_huge_rows_are_as_exact_as_eager(backend, width):
    x = checks.hard_rows(min(width, 1536)).repeat(1, 14)[None, :, :width].clone()
    x[:, 4:6] *= min(1536 / width, 1)  # Or eager's sums would overflow too.
    zeros = torch.zeros_like(x)
    for result in (
        ops.norm_modulate(x, backend=backend),
        ops.residual_norm_modulate(zeros, x, backend=backend)[0],
        ops.gated_residual(zeros, x, x_norm="layer", backend=backend),
    ):
        assert not result[0, :4].any()
        checks.assert_as_exact_as_eager_layer_norm(result, x)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [1536, 5120])
def test_constant_16_bit_rows_give_their_shift(backend, dtype, width):
    x, shift = (torch.randn(1, 6, 1) * 3000).to(dtype).repeat(1, 1, width), random(width, dtype=dtype)
    assert (ops.norm_modulate(x, random(width), shift.float(), backend=backend) == shift).all()


@pytest.mark.parametrize("x_norm", ["rms", "layer"])
@pytest.mark.parametrize(
    ("width", "dtype"), [(127, torch.float16), (3840, torch.bfloat16), (2049, torch.float32), (16392, torch.bfloat16)]
)
def test_a_norm_before_the_gate(backend, x_norm, width, dtype):
    residual, x = (amid_nans(random(1, 2, width, dtype=dtype), 8) for _ in range(2))
    gate, scale, x_weight = (amid_nans(random(width), 8) for _ in range(3))
    checks.gated_residual(backend, residual.float(), x, x_norm=x_norm)
    options = {"x_norm": x_norm, "x_weight": x_weight.to(dtype), "x_eps": 0.5, "rms": x_norm == "layer"}
    checks.residual_norm_modulate(backend, residual, x, gate, scale, **options, out=(residual, x))


def test_x_weight_alone_and_with_a_gate_for_each_frame(backend):
    residual, x, gate = random(2, 6, 40), random(2, 6, 40), random(2, 3, 40)
    checks.gated_residual(backend, residual, x, x_weight=amid_nans(random(40)))
    checks.gated_residual(backend, residual, x, gate, x_norm="rms", x_weight=random(40))


def test_large_mean_does_not_cancel(backend):
    x = torch.randn(1, 4, 1000) + 3000
    exact = torch.nn.functional.layer_norm(x.double(), [1000], eps=1e-6)
    assert (ops.norm_modulate(x, backend=backend) - exact).abs().max() < 2e-3


@pytest.mark.parametrize("rms", [False, True])
def test_eps_is_added_to_the_variance(backend, rms):
    checks.norm_modulate(backend, random(1, 3, 32) * 0.01, eps=1e-3, rms=rms)
    assert not ops.norm_modulate(torch.zeros(1, 2, 32), rms=rms, backend=backend).any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_nan_stays_in_its_token(backend, dtype):
    x = random(1, 3, 33, dtype=dtype)
    x[0, 1, 32] = math.nan
    assert ops.norm_modulate(x, backend=backend).isnan().sum(-1).tolist() == [[0, 33, 0]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_conversions_equal_torchs_for_every_value_and_every_tie(backend, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(1, 16, 4096)
    widened = ops.gated_residual(torch.zeros(every.shape), every, backend=backend)
    torch.testing.assert_close(widened, every.float(), rtol=0, atol=0, equal_nan=True)
    ties = (every.double() / 2 + every.roll(1, -1).double() / 2).float()
    extremes = torch.tensor([65519.99, 65520, 3.4e38, 2.0**-25]).repeat(1, 1, 1024)
    for values in (ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), extremes):
        narrowed = ops.gated_residual(torch.zeros_like(values, dtype=dtype), values, backend=backend)
        torch.testing.assert_close(narrowed, values.to(dtype), rtol=0, atol=0, equal_nan=True)
