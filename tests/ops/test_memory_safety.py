"""Storages that were freed or shrunk, outputs that overlap, and memory that is kept for reuse."""

import tracemalloc

import pytest
import torch

from ditfuse import nn, ops
from ditfuse.errors import InputError
from ditfuse.nn.functional import flash_attn_func, flash_attn_varlen_func, scaled_dot_product_attention
from ditfuse.ops import _buffers, _linear
from support import backends, checks, formulas
from support.checks import DTYPES, random

CPU = torch.device("cpu")
ROWS, HEADS, BOUNDS = (1, 4, 16), (1, 4, 2, 8), torch.tensor([0, 1, 4])
INT8, BYTES = torch.ones(16, 16, dtype=torch.int8), torch.ones(16, 16, dtype=torch.uint8)
TURNED, CHECKERED = torch.ones(2, 2, 2, 2, 16).permute(3, 2, 1, 0, 4), (2, 1, 2, 1, 16)
# A function, and its arguments or their shapes.
CALLS = {
    "norm": (lambda x, s, w, out: ops.norm_modulate(x, s, weight=w, out=out), ROWS, (16,), (16,), ROWS),
    "residual": (ops.residual_norm_modulate, ROWS, ROWS, (1, 16), (1, 2, 16)),
    "index": (lambda x, s, i: ops.norm_modulate(x, s, index=i), ROWS, (1, 2, 16), torch.tensor([0, 1, 1, 0])),
    "rope": (ops.qk_norm_rope, HEADS, HEADS, (8,), (8,), (4, 4), torch.ones(4, 4).half()),
    "gelu": (ops.bias_gelu, ROWS, (16,)),
    "swiglu": (ops.swiglu, ROWS, (16,)),
    "geglu": (lambda x, v, b, out: ops.geglu(x, b, values=v, out=out), ROWS, ROWS, (16,), ROWS),
    "branch norm": (lambda r, x, w: ops.gated_residual(r, x, x_norm="rms", x_weight=w), ROWS, ROWS, (16,)),
    "head biases": (lambda q, a, b: ops.qk_norm(q, q, None, None, q_bias=a, k_bias=b), HEADS, (2, 8), (16,)),
    "head tables": (lambda x, c, s: ops.rope(x, c, s, start=1, per_channel=True), HEADS, *[(1, 2, 2, 8)] * 2),
    "two axes": (lambda x, s, out: ops.norm_modulate(x, s, out=out), *[ROWS[1:]] * 3),
    "one run": (lambda x, s, out: ops.norm_modulate(x, s, out=out), HEADS, (8,), HEADS),
    # These are copied before an op sees them.
    "five axes": (lambda r, x, gate, out: ops.gated_residual(r, x, gate, out=out), TURNED, TURNED, CHECKERED, TURNED),
    "five axes, gated": (lambda x, v, out: ops.swiglu(x, values=v, out=out), *[TURNED] * 3),
    "norm layer": (nn.LayerNorm(16), TURNED),
    "attention": (lambda q, k, v, b: ops.attention(q, k, v, key_bias=b), HEADS, HEADS, HEADS, (1, 4)),
    "kv_lens": (lambda q, n: ops.attention(q, q, q, kv_lens=n), HEADS, torch.tensor([3])),
    "mask": (lambda q, mask: ops.attention(q, q, q, mask=mask), HEADS, (4, 4)),
    "int8 attention": (lambda q, k, v: ops.attention(q, k, v, precision="int8"), HEADS, HEADS, HEADS),
    "linear": (lambda x, w, b, out: ops.linear(x, w, b, out=out), ROWS, (16, 16), (16,), ROWS),
    "int8 linear": (lambda x, w, s: ops.linear(x, ops.Int8(w, s, x.dtype, 16)), ROWS, INT8, (16, 1)),
    "int8 out": (lambda x, v, s: ops.bias_gelu(x, out=ops.Int8(v, s, x.dtype, 16)), ROWS, INT8[None, :4], (1, 4, 1)),
    "int8 widened": (lambda v, s: ops.Int8(v, s, s.dtype, 16).widened(), INT8, (16, 1)),
    "fp8 linear": (lambda x, w, s: ops.linear(x, ops.Fp8(w, s, x.dtype)), ROWS, ops.Fp8.of(INT8).values, (16, 1)),
    "rounding": (lambda a, b, c: (ops.Int8.of(a), ops.Fp8.of(b), ops.quantize_int8(c)), ROWS, ROWS, ROWS),
    "dequantize": (lambda raw, s: ops.dequantize(raw, "e4m3", s), BYTES, (16, 1)),
    "adaptive norm": (nn.AdaLayerNormZeroSingle(16), ROWS, (1, 16)),
    "last norm": (nn.AdaLayerNormContinuous(16, 16), ROWS, (1, 16)),
    "attention layer": (nn.Attention(16, heads=2, dim_head=8), ROWS, ROWS, (1, 4)),
    "rotary": (nn.RotaryEmbedding(8), (4,)),
    "sdpa": (scaled_dot_product_attention, HEADS, HEADS, HEADS, (2, 2)),
    "alibi": (lambda q, slopes: flash_attn_func(q, q, q, alibi_slopes=slopes), HEADS, (2,)),
    "varlen": (lambda *tensors: flash_attn_varlen_func(*tensors, 4, 4), *[HEADS[1:]] * 3, BOUNDS, BOUNDS),
}


def shrink(tensor, by):
    storage = tensor.untyped_storage()
    storage.resize_(0 if by == "all" else storage.nbytes() - 1)


@pytest.mark.parametrize("by", ["all", "a byte"])
@pytest.mark.parametrize("name", CALLS)
@torch.no_grad()
def test_any_argument_whose_storage_has_shrunk_is_refused(name, by):
    function, *specs = CALLS[name]
    for position in range(len(specs)):
        tensors = [random(*spec) if isinstance(spec, tuple) else spec.clone() for spec in specs]
        function(*tensors)  # So that its launch is cached.
        shrink(tensors[position], by)
        # swiglu first takes views, and there torch objects.
        with pytest.raises((InputError, RuntimeError), match=r"freed or shrunk|out of bounds for storage"):
            function(*tensors)


@pytest.mark.parametrize("label", backends.NAMES)
def test_a_cached_launch_minds_where_a_view_starts(label, monkeypatch):
    backend, device = backends.select(label, monkeypatch)
    memory = random(2, 1, 4, 16).to(device)
    first, second = memory
    memory.untyped_storage().resize_(first.nbytes + 4)
    checks.norm_modulate(backend, first)
    with pytest.raises(InputError, match="x needs 512 bytes of storage and has 260"):
        ops.norm_modulate(second, backend=backend)


def test_a_freed_weight_is_refused_with_gradients_and_in_a_compiled_graph():
    x, norm = random(*ROWS), nn.LayerNorm(16)
    compiled = torch.no_grad()(torch.compile(norm, fullgraph=True, backend="aot_eager"))
    compiled(x)
    shrink(norm.weight, "all")
    for function in (norm, compiled):
        with pytest.raises(InputError, match="weight needs 64 bytes of storage and has 0"):
            function(x)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("over", ["x", "part of x", "weight", "bias"])
@torch.no_grad()
def test_a_products_out_may_overlap_any_input(dtype, over):
    for route in _linear.routes(random(1, 1, dtype=dtype), random(1, 1, dtype=dtype), None, False):
        memory = random(4, 96, 96, dtype=dtype)
        x, weight, bias = memory[0], memory[2], memory[3, 5]
        out = {"x": x, "part of x": memory.flatten(0, 1)[7:103], "weight": weight, "bias": memory[3]}[over]
        exact = x.double() @ weight.double().T + bias
        assert ops.linear(x, weight, bias, out=out, backend=route) is out
        assert (out - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("kind", [ops.Int8, ops.Fp8])
@torch.no_grad()
def test_an_8_bit_products_out_may_be_x(kind):
    x, weight = random(2, 40, 64), kind.of(random(64, 64))
    expected = ops.linear(x, weight, gelu=True)
    assert torch.equal(ops.linear(x, weight, gelu=True, out=x), expected)


def test_a_product_written_over_x_has_its_gradient():
    x, weight = random(5, 8), random(8, 8).requires_grad_()
    expected = x.sum(0).expand(8, 8)
    ops.linear(x, weight, out=x).sum().backward()
    torch.testing.assert_close(weight.grad, expected)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("strides", [(64, 8, 1), (16, 16, 1), (50, 16, 1), (200, 3, 2)], ids=str)
def test_an_out_that_overlaps_itself_is_refused(strides, gradient):
    x, weight = random(2, 4, 16).requires_grad_(gradient), random(16, 16)
    out, q = torch.zeros(400).as_strided(x.shape, strides), x[:, :, None]
    for call in (
        lambda: ops.norm_modulate(x, out=out),
        lambda: ops.gated_residual(x[None], x[None], x_norm="rms", out=out[None]),
        lambda: ops.geglu(x, values=x, out=out),
        lambda: ops.norm_rope(q, norm="layer", out=out[:, :, None]),
        lambda: ops.attention(q, q, q, out=out[:, :, None]),
        lambda: ops.attention(q, q, q, mask=random(4, 4), out=out[:, :, None]),
        lambda: ops.attention(q, q, q, precision="int8", out=out[:, :, None]),
        lambda: ops.linear(x, weight, out=out),
        lambda: ops.linear(x, ops.Int8.of(weight), out=out),
    ):
        with pytest.raises(InputError, match="out is a view that overlaps itself"):
            call()


def test_two_outs_that_overlap_are_refused_with_gradients_too():
    q, out = random(*HEADS).requires_grad_(), torch.zeros(HEADS)
    with pytest.raises(InputError, match="the two tensors of out overlap"):
        ops.qk_norm(q, q, None, None, out=(out, out))


def test_an_out_whose_axes_interleave_without_meeting_is_filled():
    x, out = random(2, 3, 8), torch.zeros(64).as_strided((2, 3, 8), (24, 16, 1))
    torch.testing.assert_close(ops.norm_modulate(x, out=out), formulas.norm_modulate(x))


@pytest.fixture
def held():
    """The bytes that NumPy holds, which is where reused memory comes from."""
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()


@pytest.mark.parametrize("order", [sorted, reversed, lambda sizes: sorted(sizes, key=lambda size: size * 37 % 101)])
def test_reused_memory_is_bounded_whatever_the_lengths(held, order):
    with ops.reusing_buffers():
        for mebibytes in order(range(1, 101)):
            ops.empty((mebibytes, 2**20), torch.uint8, CPU)
            assert held() < 2 * 100 * 2**20


def test_so_it_is_for_the_results_of_ops(held):
    x = torch.ones(40, 2**8, 2, 2**9)
    with ops.reusing_buffers():
        for part in (x[:length] for length in range(1, len(x) + 1)):
            for op in (ops.norm_modulate, ops.geglu, ops.norm_rope):
                op(part)
        assert x.nbytes <= held() < 2 * x.nbytes


def test_a_repeated_step_comes_to_allocate_nothing(monkeypatch):
    def step():
        kept = ops.empty((4, 2**20), torch.uint8, CPU)
        return kept, [len(ops.empty((size, 2**20), torch.uint8, CPU)) for size in (3, 4, 12, 5, 20, 4)]

    with ops.reusing_buffers():
        step(), step()
        monkeypatch.setattr(_buffers, "np", None)
        assert step()[1] == [3, 4, 12, 5, 20, 4]


def test_results_that_outlive_the_block_are_freed_one_by_one(held):
    with ops.reusing_buffers():
        results = [ops.empty((2**24,), torch.uint8, CPU) for _ in range(4)]
    del results[1:]
    assert 2**24 <= held() < 2 * 2**24
