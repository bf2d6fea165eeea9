"""Under torch.func and forward-mode differentiation, every op gives what its formula gives."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from ditfuse import nn, ops
from ditfuse.nn.functional import flash_attn_func, flash_attn_varlen_func, scaled_dot_product_attention
from ditfuse.ops import _linear
from support import formulas
from support.checks import angles, random

with torch.random.fork_rng([]):
    torch.manual_seed(0)
    X, TABLE, WEIGHT, (COS, SIN) = random(2, 4, 16), random(16), random(16, 16) / 4, angles(4, 4)
    Q, MASK, INT8, FP8 = X.view(2, 4, 2, 8), random(4, 4), ops.Int8.of(WEIGHT), ops.Fp8.of(WEIGHT)
BOUNDS = torch.tensor([0, 4, 8])
TURNED = X.view(2, 2, 2, 1, 16).transpose(0, 2)  # No view makes [B, S, C] of it.


def attend(q, k=Q, v=Q, mask=None, causal=False):
    heads_first = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, mask, is_causal=causal).transpose(1, 2)


def in_place(x):
    y = x.clone()
    ops.gated_residual(y, X if x.ndim == 3 else TURNED, TABLE, out=y)
    return y


def both(name, call):
    return (functools.partial(call, getattr(home, name)) for home in (ops, formulas))


# The argument that varies, our function of it, and the formula.
CASES = {
    "norm's x": (X, ops.norm_modulate, formulas.norm_modulate),
    "norm's scale": (TABLE, functools.partial(ops.norm_modulate, X), functools.partial(formulas.norm_modulate, X)),
    "in place": (X, in_place, lambda x: x + X * TABLE),
    "residual": (X, lambda x: ops.residual_norm_modulate(x, X)[0], lambda x: formulas.norm_modulate(x + X)),
    "rope": (Q, lambda q: ops.rope(q, COS, SIN), lambda q: formulas.norm_rope(q, None, COS, SIN)),
    "k's weight": (TABLE, lambda w: ops.qk_norm(Q, Q, None, w)[1], lambda w: formulas.norm_rope(Q, w)),
    "gelu": (X, ops.bias_gelu, formulas.bias_gelu),
    "swiglu's bias": (TABLE, functools.partial(ops.swiglu, X), functools.partial(formulas.swiglu, X)),
    "geglu's values": (X, *both("geglu", lambda f, x: f(X, values=x, approximate="none"))),
    "x_weight": (TABLE, *both("gated_residual", lambda f, w: f(X, X, x_norm="layer", x_weight=w))),
    "head bias": (Q[0, 0], *both("norm_rope", lambda f, b: f(Q, bias=b, norm="layer"))),
    "head tables": (Q[:, :2], *both("norm_rope", lambda f, t: f(Q, None, t, t, start=1, per_channel=True))),
    "two axes": (X[0], ops.norm_modulate, formulas.norm_modulate),
    "five axes, in place": (TURNED, in_place, lambda x: x + TURNED * TABLE),
    "attention": (Q, lambda v: ops.attention(Q, Q, v, causal=True), lambda v: attend(Q, Q, v, causal=True)),
    "int8 attention": (Q, lambda q: ops.attention(q, Q, Q, precision="int8"), attend),
    "mask": (MASK, lambda mask: ops.attention(Q, Q, Q, mask=mask), lambda mask: attend(Q, mask=mask)),
    "linear": (X, lambda x: ops.linear(x, WEIGHT, gelu=True), lambda x: formulas.bias_gelu(x @ WEIGHT.T)),
    "linear's weight": (WEIGHT, lambda w: ops.linear(X, w, swiglu=True), lambda w: formulas.swiglu(X @ w.T)),
    "int8 linear": (X, lambda x: ops.linear(x, INT8), lambda x: x @ INT8.widened().T),
    "int8 linear's bias": (TABLE, lambda b: ops.linear(X, INT8, b), lambda b: X @ INT8.widened().T + b),
    "fp8 linear": (X, lambda x: ops.linear(x, FP8), lambda x: x @ (FP8.values.float() * FP8.scales).T),
    "fp8 scales": (FP8.scales, lambda s: FP8._replace(scales=s).widened(), lambda s: FP8.values.float() * s),
    "layer": (X, nn.RMSNorm(16, 1e-6, elementwise_affine=False), lambda x: F.rms_norm(x, [16], eps=1e-6)),
    "sdpa": (Q, lambda k: scaled_dot_product_attention(Q, k, k), lambda k: F.scaled_dot_product_attention(Q, k, k)),
    "window": (Q, lambda q: flash_attn_func(q, Q, Q, window_size=(-1, 0)), lambda q: attend(q, causal=True)),
    "varlen": (
        Q,
        lambda q: flash_attn_varlen_func(*(t.flatten(0, 1) for t in (q, Q, Q)), BOUNDS, BOUNDS, 4, 4).view(Q.shape),
        attend,
    ),
}


def forward_mode(function, x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))))


TRANSFORMS = {
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),)),
    "forward mode": forward_mode,
    "vmap": lambda function, x: torch.vmap(function)(torch.stack((x, x.cos()))),
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sin().sum())(x),
    "functionalize": lambda function, x: torch.func.functionalize(function)(x),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_a_transform_sees_the_formula(case, transform, monkeypatch):
    monkeypatch.setattr(_linear, "_ONEDNN_LEADS", True)
    monkeypatch.setattr(_linear, "_ONEDNN_FROM", 0)
    x, ours, formula = CASES[case]
    ours(x)  # So that its launch is cached.
    result = TRANSFORMS[transform](ours, x)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(result, TRANSFORMS[transform](formula, x), rtol=1e-4, atol=3e-5)


def test_a_named_backend_gives_way(backend):
    x = random(1, 3, 8)
    ours = functools.partial(ops.norm_modulate, backend=backend)
    torch.testing.assert_close(forward_mode(ours, x), forward_mode(formulas.norm_modulate, x))


@pytest.mark.parametrize("transform", ["jvp", "vmap"])
def test_a_product_that_is_widened_first(transform, monkeypatch):
    monkeypatch.setattr(_linear, "multiplies_natively", lambda dtype: dtype == torch.float32)
    functions = lambda x: ops.linear(x, WEIGHT.half()), lambda x: (x.float() @ WEIGHT.half().float().T).half()
    torch.testing.assert_close(*(TRANSFORMS[transform](function, X.half()) for function in functions))


def test_a_compiled_transform():
    compiled = torch.compile(lambda x: TRANSFORMS["jvp"](ops.norm_modulate, x), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(X), TRANSFORMS["jvp"](formulas.norm_modulate, X))
