import math

import pytest
import torch

from ditfuse import ops
from ditfuse.errors import InputError
from support import formulas
from support.checks import DTYPES, Expected, Guarded, amid_nans, random

pytestmark = pytest.mark.parametrize(("name", "parts"), [("bias_gelu", 1), ("swiglu", 2)])


def check(backend, name, x, bias=None, out=None):
    expected = Expected(getattr(formulas, name), x, bias)
    result = getattr(ops, name)(x, bias, backend=backend, out=out)
    expected.check(result)
    assert out is None or result is out


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 64, 127, 4200])
def test_any_width_with_guards(backend, name, parts, dtype, width):
    x, out = random(2, 2, parts * width, dtype=dtype), Guarded(2, 2, width, dtype=dtype)
    check(backend, name, amid_nans(x), amid_nans(random(parts * width)), out.view)
    out.check()
    check(backend, name, x, random(parts * width, dtype=dtype))


def test_in_place_in_a_slice_of_a_wider_row(backend, name, parts):
    wide = random(1, 5, 40 + parts * 48, dtype=torch.bfloat16)
    before = wide.clone()
    check(backend, name, wide[..., 40:], out=wide[..., 40:88])
    assert torch.equal(wide[..., :40], before[..., :40]) and torch.equal(wide[..., 88:], before[..., 88:])


def test_small_and_huge_values_keep_their_precision(backend, name, parts):
    gates = torch.cat((torch.linspace(-4, 12, 500), torch.tensor([1e-20, -1e-20, 1e20, -1e20, 3e38, -3e38, -200, 0])))
    x = torch.cat((gates, torch.ones_like(gates))[:parts]).view(1, 1, -1)
    exact = getattr(formulas, name)(x.double())
    # torch's own 1 + tanh cancels for negative inputs.
    atol = 2e-7 if backend == "torch" else 0
    torch.testing.assert_close(getattr(ops, name)(x, backend=backend).double(), exact, rtol=3e-6, atol=atol + 1e-37)
    x[..., 3] = math.nan
    assert getattr(ops, name)(x, backend=backend).isnan().nonzero().tolist() == [[0, 0, 3]]


def test_it_compiles_and_differentiates(name, parts):
    x, bias, op = random(1, 3, 16), random(16), getattr(ops, name)
    assert torch.equal(torch.compile(op, fullgraph=True, backend="aot_eager")(x, bias), op(x, bias))
    assert torch.autograd.gradcheck(op, (x.double().requires_grad_(), bias.double().requires_grad_()))


def test_bad_shapes_are_named(name, parts):
    with pytest.raises(InputError, match=r"bias has shape \[4\]; it must be \[8\]"):
        getattr(ops, name)(random(1, 2, 8), random(4))
    with pytest.raises(InputError, match=r"x has shape \[1, 2, 7\]; it must be \[B, S, 2C\]"):
        ops.swiglu(random(1, 2, 7))
