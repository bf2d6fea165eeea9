import math

import pytest
import torch

from ditfuse import ops
from ditfuse.errors import InputError
from support import formulas
from support.checks import DTYPES, Expected, Guarded, amid_nans, random

each_op = pytest.mark.parametrize(("name", "parts"), [("bias_gelu", 1), ("swiglu", 2)])
OTHER_FORMS = [
    ("bias_gelu", 1, {"approximate": "none"}),
    ("swiglu", 2, {"gate": "second"}),
    ("geglu", 2, {}),
    ("geglu", 2, {"gate": "second", "approximate": "none"}),
]


def check(backend, name, x, bias=None, out=None, **options):
    expected = Expected(getattr(formulas, name), x, bias, **options)
    result = getattr(ops, name)(x, bias, **options, backend=backend, out=out)
    expected.check(result)
    assert out is None or result is out


@each_op
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 64, 127, 4200])
def test_any_width_with_guards(backend, name, parts, dtype, width):
    x, out = random(2, 2, parts * width, dtype=dtype), Guarded(2, 2, width, dtype=dtype)
    check(backend, name, amid_nans(x), amid_nans(random(parts * width)), out.view)
    out.check()
    check(backend, name, x, random(parts * width, dtype=dtype))


@pytest.mark.parametrize(("name", "parts", "options"), OTHER_FORMS, ids=str)
def test_the_other_forms(backend, name, parts, options):
    for width, dtype in ((1032, torch.float32), (127, torch.float16)):
        check(backend, name, random(1, 2, parts * width, dtype=dtype), random(parts * width), **options)
    # At a width that the GPU has a specialised kernel for, which computes another function.
    check(backend, name, random(1, 1, parts * 12288, dtype=torch.bfloat16), **options)


@pytest.mark.parametrize("name", ["swiglu", "geglu"])
def test_values_from_a_second_tensor(backend, name):
    x, values = random(2, 3, 40, dtype=torch.bfloat16), amid_nans(random(2, 3, 40, dtype=torch.bfloat16))
    check(backend, name, x, random(40), values=values, out=values)


def test_exact_gelu_is_as_exact_as_eager(backend):
    x = torch.linspace(-9, 9, 4000).view(1, 1, -1)
    exact = x.double() * torch.special.erfc(x.double() * -(0.5**0.5)) / 2
    error = (ops.bias_gelu(x, approximate="none", backend=backend) - exact).abs()
    assert (error <= 2**-22 * x.abs()).all() or backend == "torch"
    assert error.norm() <= (formulas.bias_gelu(x, approximate="none") - exact).norm() * (
        1.1 if backend == "triton" else 1
    )
    extremes = torch.tensor([[[1e-20, -1e-20, 1e20, -1e20, 1e38, -1e38, -200, 0, math.nan]]])
    wanted = torch.tensor([[[5e-21, -5e-21, 1e20, 0, 1e38, 0, 0, 0, math.nan]]])
    result = ops.bias_gelu(extremes, approximate="none", backend=backend)
    torch.testing.assert_close(result, wanted, rtol=1e-6, atol=1e-37, equal_nan=True)


@torch.no_grad()
def test_diffusers_gates_with_the_second_half():
    from diffusers.models.activations import GEGLU, SwiGLU

    x, swiglu, geglu = random(2, 3, 16), SwiGLU(16, 24), GEGLU(16, 24)
    torch.testing.assert_close(ops.swiglu(swiglu.proj(x), gate="second"), swiglu(x))
    torch.testing.assert_close(ops.geglu(geglu.proj(x), gate="second", approximate="none"), geglu(x))


@each_op
def test_in_place_in_a_slice_of_a_wider_row(backend, name, parts):
    wide = random(1, 5, 40 + parts * 48, dtype=torch.bfloat16)
    before = wide.clone()
    check(backend, name, wide[..., 40:], out=wide[..., 40:88])
    assert torch.equal(wide[..., :40], before[..., :40]) and torch.equal(wide[..., 88:], before[..., 88:])


@each_op
def test_small_and_huge_values_keep_their_precision(backend, name, parts):
    gates = torch.cat((torch.linspace(-4, 12, 500), torch.tensor([1e-20, -1e-20, 1e20, -1e20, 3e38, -3e38, -200, 0])))
    x = torch.cat((gates, torch.ones_like(gates))[:parts]).view(1, 1, -1)
    exact = getattr(formulas, name)(x.double())
    # torch's own 1 + tanh cancels for negative inputs.
    atol = 2e-7 if backend == "torch" else 0
    torch.testing.assert_close(getattr(ops, name)(x, backend=backend).double(), exact, rtol=3e-6, atol=atol + 1e-37)
    x[..., 3] = math.nan
    assert getattr(ops, name)(x, backend=backend).isnan().nonzero().tolist() == [[0, 0, 3]]


@each_op
def test_it_compiles_and_differentiates(name, parts):
    x, bias, op = random(1, 3, 16), random(16), getattr(ops, name)
    assert torch.equal(torch.compile(op, fullgraph=True, backend="aot_eager")(x, bias), op(x, bias))
    assert torch.autograd.gradcheck(op, (x.double().requires_grad_(), bias.double().requires_grad_()))


@each_op
def test_bad_shapes_are_named(name, parts):
    with pytest.raises(InputError, match=r"bias has shape \[4\]; it must be \[8\]"):
        getattr(ops, name)(random(1, 2, 8), random(4))
    with pytest.raises(InputError, match=r"x has shape \[1, 2, 7\]; it must be \[..., 2C\]"):
        ops.swiglu(random(1, 2, 7))
