"""The row ops on inputs that are not [B, S, C]."""

import itertools

import pytest
import torch

from ditfuse import ops
from ditfuse.bench.recording import recorded_calls
from ditfuse.errors import InputError
from support import checks, formulas
from support.checks import Expected, Guarded, amid_nans, random

# x's leading axes, and those of a gate, a scale and a shift
LAYOUTS = [
    ((), (), (), ()),
    ((3,), (3,), (1,), ()),
    ((2, 2, 2), (2,), (1,), (2, 2, 1)),
    ((2, 2, 1, 2), (2, 1, 1, 1), (2, 2, 1, 1), (1, 1, 1, 2)),
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_each_op_on_each_backend(backend, layout):
    leading, *tables = layout
    residual, x = random(2, *leading, 24, dtype=torch.bfloat16)
    gate, scale, shift = (random(*shape, 24) for shape in tables)
    checks.norm_modulate(backend, x, scale, shift)
    checks.gated_residual(backend, residual, x, gate)
    checks.residual_norm_modulate(backend, residual, x, gate, scale, shift, out=(None, residual))
    Expected(formulas.swiglu, x).check(ops.swiglu(x, backend=backend))


def test_every_pattern_of_broadcasting():
    shape = 2, 3, 4, 5, 8
    x = random(*shape)
    patterns = list(itertools.product(*[(1, size) for size in shape]))
    for scale, shift in zip(patterns * 2, patterns + patterns[::-1], strict=True):
        checks.norm_modulate(None, x, random(*scale), random(*shift))


def test_tensors_that_no_view_can_fold():
    x, out = amid_nans(random(2, 3, 4, 8)), Guarded(2, 3, 4, 8, dtype=torch.float32)
    checks.norm_modulate(None, x, random(2, 8), out=out.view)
    out.check()
    channels_first = random(2, 8, 3, 4, 5).movedim(1, -1)
    checks.gated_residual(None, channels_first, random(2, 3, 4, 5, 8), out=channels_first)
    with pytest.raises(InputError, match="expanded"):
        ops.bias_gelu(x, out=random(3, 1, 8).expand(2, 3, 4, 8))


@pytest.mark.parametrize(
    ("make", "table"),
    [
        (lambda: torch.empty(7, 16)[:, :8], (7, 8)),
        (lambda: torch.empty(2, 3, 4, 5, 8), (2, 1, 1, 1, 8)),
        (lambda: torch.empty(2, 3, 4, 5, 8), (2, 3, 1, 1, 8)),
        (lambda: torch.empty(2, 3, 4, 5, 8), (1, 1, 4, 5, 8)),
        (lambda: torch.empty(2, 5, 3, 4, 8)[:, :, 1], (2, 5, 1, 8)),  # the heads of a fused QKV
        (lambda: torch.empty(1, 5, 4, 8).transpose(1, 2), (8,)),
    ],
)
def test_nothing_is_copied_where_a_view_will_do(make, table):
    x, scale = make(), torch.empty(table)
    quantised = ops.Int8.empty_like(x)
    ((_, call),) = recorded_calls(lambda: ops.residual_norm_modulate(x, x, None, scale, out=(quantised, x)))
    passed = call.x, call.residual_out, call.scale, call.out, call.out_scales
    assert [t.data_ptr() for t in passed] == [t.data_ptr() for t in (x, x, scale, *quantised[:2])]


@pytest.mark.parametrize("kind", [ops.Fp8, ops.Int8])
@pytest.mark.parametrize("leading", [(), (3,), (2, 3, 2)], ids=str)
def test_eight_bit_results_are_those_of_rank_three(kind, leading):
    x = random(*leading, 32)
    rows = x.view(1, -1, 32)
    for op in (ops.norm_modulate, ops.bias_gelu):
        out = kind.empty_like(x)
        assert op(x, out=out) is out
        assert torch.equal(out.widened().view(rows.shape), op(rows, out=kind.empty_like(rows)).widened())
    quantize = ops.quantize_fp8 if kind is ops.Fp8 else ops.quantize_int8
    assert torch.equal(quantize(x).widened().view(rows.shape), quantize(rows).widened())


def test_gradients_and_empty_inputs():
    x, gate = (random(*shape).double().requires_grad_() for shape in ((2, 2, 3, 4), (2, 1, 3, 4)))
    assert torch.autograd.gradcheck(lambda x, gate: ops.gated_residual(x, x, gate, x_norm="layer"), (x, gate))
    for shape in ((0, 8), (0, 2, 3, 8), (2, 0, 3, 8), (2, 3, 0, 8)):
        x = torch.empty(shape)
        assert ops.norm_modulate(x, x, random(8)).shape == ops.bias_gelu(x).shape == shape
