"""Runs an op and holds its result to the error bound that ditfuse promises."""

import math

import pytest
import torch
from ditfuse.triton_kernels.tilings import attention_tilings

from ditfuse import ops
from ditfuse.errors import BackendError
from ditfuse.ops import _cards
from support import formulas

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TENSOR_CORES = "cuda", "hip", "hopper"


def in_dtype(dtype, formula, *args, **kwargs):
    def cast(value):
        return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    return formula(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


class Expected:
    """A formula's result in float64, and how far eager PyTorch is from it. Made before the op overwrites anything."""

    def __init__(self, formula, *args, **kwargs):
        self.dtype = args[0].dtype
        self.exact = in_dtype(torch.float64, formula, *args, **kwargs)
        fp32_error = (in_dtype(torch.float32, formula, *args, **kwargs) - self.exact).abs().max()
        self.fp32_noise = 4 * fp32_error + 2**-21 * self.exact.abs().max()
        self.eager_error = (formula(*args, **kwargs).to(self.dtype) - self.exact).norm()

    def check(self, result, dtype=None):
        """Each element is one rounding from the exact value, and the whole is no worse than eager."""
        assert result.shape == self.exact.shape
        assert result.dtype == (dtype or self.dtype)
        info, error = torch.finfo(result.dtype), (result - self.exact).abs()
        one_rounding = info.eps / 2 * self.exact.abs().clamp(min=info.smallest_normal)
        assert (error <= one_rounding + self.fp32_noise).all(), f"largest error {error.max():.3g}"
        if result.dtype == self.dtype:
            assert error.norm() <= self.eager_error + self.fp32_noise * math.sqrt(error.numel())


def norm_modulate(backend, *args, out=None, **kwargs):
    expected = Expected(formulas.norm_modulate, *args, **kwargs)
    result = ops.norm_modulate(*args, **kwargs, backend=backend, out=out)
    expected.check(result)
    assert out is None or result is out


def gated_residual(backend, *args, out=None, **kwargs):
    expected = Expected(formulas.gated_residual, *args, **kwargs)
    result = ops.gated_residual(*args, **kwargs, backend=backend, out=out)
    expected.check(result)
    assert out is None or result is out


def residual_norm_modulate(backend, residual, x, gate=None, scale=None, shift=None, *, out=None, **kwargs):
    of_x = {name: kwargs.pop(name) for name in ("x_norm", "x_weight", "x_eps") if name in kwargs}
    expected = Expected(formulas.gated_residual, residual, x, gate, index=kwargs.get("index"), **of_x)
    tensors = residual, x, gate, scale, shift
    normed, stored = ops.residual_norm_modulate(*tensors, **kwargs, **of_x, backend=backend, out=out)
    expected.check(stored)
    Expected(formulas.norm_modulate, stored, scale, shift, **kwargs).check(normed, x.dtype)
    assert all(given is None or given is made for given, made in zip(out or (), (normed, stored), strict=False))


def qk_norm_rope(backend, q, k, q_weight=None, k_weight=None, cos=None, sin=None, *, out=None, **kwargs):
    shared = {name: value for name, value in kwargs.items() if not name.endswith("_bias")}
    sides = (q, q_weight, kwargs.get("q_bias")), (k, k_weight, kwargs.get("k_bias"))
    expected = [Expected(formulas.norm_rope, x, weight, cos, sin, bias=bias, **shared) for x, weight, bias in sides]
    results = ops.qk_norm_rope(q, k, q_weight, k_weight, cos, sin, **kwargs, backend=backend, out=out)
    for wanted, result, given in zip(expected, results, out or (None, None), strict=True):
        wanted.check(result)
        assert given is None or given is result


def norm_rope(backend, *args, out=None, **kwargs):
    expected = Expected(formulas.norm_rope, *args, **kwargs)
    result = ops.norm_rope(*args, **kwargs, backend=backend, out=out)
    expected.check(result)
    assert out is None or result is out


def assert_one_fp8_rounding_from(exact, quantised):
    values, scales = quantised.values.double(), quantised.scales.double()
    torch.testing.assert_close(scales, exact.abs().amax(-1, keepdim=True) / 448, rtol=1e-5, atol=0)
    step = 2.0 ** ((exact / scales).abs().clamp(min=2**-6).log2().floor() - 3)
    assert ((values - exact / scales).abs() <= 0.5 * step + 1e-3).all()


def other_forms_to_8_bits(backend, kind, assert_one_rounding_from):
    """The less common options of the norm and the activations, with an `out` of this kind."""
    (x, other), table = random(2, 1, 2, 96, dtype=torch.bfloat16), random(96)
    for name, width, options in (
        ("bias_gelu", 96, {"approximate": "none"}),
        ("swiglu", 48, {"gate": "second"}),
        ("geglu", 96, {"values": other}),
    ):
        out = getattr(ops, name)(x, table, **options, backend=backend, out=kind.empty_like(x[..., :width]))
        assert_one_rounding_from(in_dtype(torch.float64, getattr(formulas, name), x, table, **options), out)
    options = {"x_norm": "layer", "x_weight": table, "backend": backend}
    normed, stored = ops.residual_norm_modulate(other, x, table, **options, out=(kind.empty_like(x), None))
    assert torch.equal(stored, ops.gated_residual(other, x, table, **options))
    assert_one_rounding_from(formulas.norm_modulate(stored.double()), normed)


def is_refused(backend, *tensors):
    """For tensors that a GPU's kernels are not meant to take."""

    def aligned(t):
        rows = (t.narrow(axis, start, 1) for axis in range(3) for start in range(min(2, t.shape[axis])))
        return t.stride(3) != 1 or all(row.data_ptr() % 16 == 0 for row in rows)

    (q, *_), card = tensors, _cards.card_of(tensors[0].device)
    if backend in TENSOR_CORES:
        return not all(t.itemsize == 2 and t.shape[3] in (64, 128) and aligned(t) for t in tensors)
    if backend == "triton" and card:
        return not attention_tilings(card.architecture, q.shape[3], q.itemsize)
    return backend == "sdpa" and card and not all(t.shape[3] % 4 == 0 and aligned(t) for t in tensors)


def attention(backend, q, k, v, *, out=None, **kwargs):
    """No worse than SDPA in the same dtype, give or take rounding the probabilities."""
    if is_refused(backend, q, k, v):
        with pytest.raises(BackendError, match=r"heads of 64 or 128|16-byte|would spill|do not take"):
            ops.attention(q, k, v, **kwargs, backend=backend)
        return
    exact, exact_lse = in_dtype(torch.float64, formulas.attention, q, k, v, **kwargs)
    sdpa_error = formulas.attention(q, k, v, **kwargs)[0] - exact
    result, lse = ops.attention(q, k, v, **kwargs, return_lse=True, backend=backend, out=out)
    assert (result.dtype, result.shape, lse.dtype) == (q.dtype, q.shape, torch.float32)
    rounding = max(torch.finfo(q.dtype).eps / 2, 1e-6)
    assert (result - exact).norm() <= sdpa_error.norm() + rounding * exact.norm()
    assert (result - exact).abs().max() <= 2 * sdpa_error.abs().max() + 2 * rounding * exact.abs().max()
    # PyTorch's CPU kernel takes a quick exponential for 16-bit inputs, good to about 1e-4.
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-5, atol=1e-5 if q.dtype == torch.float32 else 2e-4)


def bytes_kept_for_gradients(function, *args, **kwargs):
    """Besides its arguments."""
    given = {t.untyped_storage().data_ptr() for t in (*args, *kwargs.values()) if isinstance(t, torch.Tensor)}
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        function(*args, **kwargs)
    return sum(storage.nbytes() for address, storage in kept.items() if address not in given)


def random(*shape, dtype=torch.float32):
    """Neither centred nor of unit size, so that a missing mean, weight or `1 +` shows."""
    return (torch.randn(shape) * 1.7 + 0.4).to(dtype)


def angles(*shape):
    theta = torch.rand(shape) * 2 * math.pi
    return theta.cos(), theta.sin()


def hard_rows(width):
    """fp32 [rows, width], all of which eager LayerNorm gets right. The first four are constant."""
    noise = torch.randn(width)
    constants = [torch.full([width], value) for value in (100, 100.1, -3333.3, 1e18)]
    return torch.stack([*constants, (1 + noise / 100) * 1e18, torch.rand(width) * 1e18, 100.1 + noise / 1000])


def assert_as_exact_as_eager_layer_norm(result, x):
    """Row by row, so that a hard one cannot hide behind another's error."""
    exact, eager = (torch.nn.functional.layer_norm(t, t.shape[-1:], eps=1e-6) for t in (x.double(), x))
    errors, eager_errors = ((t - exact).abs().amax(-1) for t in (result, eager))
    rounding = max(torch.finfo(x.dtype).eps, 2**-21) * exact.abs().amax(-1)
    assert (errors <= 1.01 * eager_errors + rounding).all(), (errors, eager_errors)


class Guarded:
    """A view with a margin round every axis, filled with a value that must survive and must not be read."""

    def __init__(self, *shape, dtype, margin=1, fill=-1984.0):
        self.fill = fill
        self.buffer = torch.full([size + 2 * margin for size in shape], fill, dtype=dtype)
        self.inner = tuple(slice(margin, margin + size) for size in shape)
        self.view = self.buffer[self.inner]

    def check(self):
        margins = self.buffer.clone()
        margins[self.inner] = self.fill
        assert (margins == self.fill).all(), "something was written outside the output"


def amid_nans(tensor, margin=1):
    return Guarded(*tensor.shape, dtype=tensor.dtype, margin=margin, fill=math.nan).view.copy_(tensor)
