"""Strides, aliasing and very large offsets, for every backend."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ditfuse import ops
from ditfuse.ops import _layout
from support import checks, formulas
from support.backends import GPU, NAMES
from support.checks import DTYPES, Guarded, angles, random

EXAMPLES = settings(max_examples=30)
NORMS = st.sampled_from([None, "rms", "layer"])


def laid_out(draw, tensor):
    """The same values with the axes permuted, spaced and offset in memory, and NaN in the gaps."""
    order = draw(st.permutations(range(tensor.ndim))) if draw(st.booleans()) else list(range(tensor.ndim))
    steps = [draw(st.sampled_from([1, 1, 1, 2])) for _ in order]
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    buffer = tensor.new_full(
        [tensor.shape[axis] * step + offset for axis, step in zip(order, steps, strict=True)], torch.nan
    )
    view = buffer[tuple(slice(offset, None, step) for step in steps)]
    return view.permute([order.index(axis) for axis in range(tensor.ndim)]).copy_(tensor)


@EXAMPLES
@given(data=st.data())
def test_norm_over_random_shapes_and_strides(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    batch, frames, run, width = (draw(st.integers(1, most)) for most in (3, 3, 3, 300))
    shape, dtype = (batch, frames * run, width), draw(st.sampled_from(DTYPES))

    def optional(*shapes):
        chosen = draw(st.sampled_from([None, *shapes]))
        return chosen and laid_out(draw, random(*chosen, dtype=draw(st.sampled_from([dtype, torch.float32]))))

    x = laid_out(draw, random(*shape, dtype=dtype))
    residual = laid_out(draw, random(*shape, dtype=draw(st.sampled_from([dtype, torch.float32]))))
    tables = [optional((width,), (batch, width), (1, frames, width), (batch, frames, width), shape) for _ in range(3)]
    out = tuple(draw(st.sampled_from([None, t, laid_out(draw, t)])) for t in (x, residual))
    options = {"weight": optional((width,)), "bias": optional((width,)), "rms": draw(st.booleans()), "eps": 1e-2}
    options |= {"x_norm": draw(NORMS), "x_weight": optional((width,)), "x_eps": 0.1}
    checks.residual_norm_modulate(backend, residual, x, *tables, **options, out=out)


@EXAMPLES
@given(data=st.data())
def test_rope_over_random_shapes_and_strides(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    batch, tokens, pairs, rest = (draw(st.integers(least, most)) for least, most in ((1, 2), (1, 4), (1, 40), (0, 9)))
    width, dtype = 2 * pairs + rest, draw(st.sampled_from(DTYPES))
    q, k = (laid_out(draw, random(batch, tokens, draw(st.integers(1, 19)), width, dtype=dtype)) for _ in range(2))
    sizes = [draw(st.sampled_from([None, width, t.shape[2] * width])) for t in (q, k)]
    weights = [size and laid_out(draw, random(size)) for size in sizes]
    cos, sin = (laid_out(draw, t) for t in angles(draw(st.sampled_from([1, batch])), tokens, pairs))
    out = tuple(draw(st.sampled_from([None, t, laid_out(draw, t)])) for t in (q, k))
    checks.qk_norm_rope(backend, q, k, *weights, cos, sin, interleaved=draw(st.booleans()), out=out)


@settings(max_examples=12)
@given(data=st.data())
def test_the_other_forms_of_rope_over_random_shapes_and_strides(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    batch, tokens, heads, pairs = (draw(st.integers(1, most)) for most in (2, 3, 5, 4))
    unit = draw(st.sampled_from([1, 8]))  # Whole vectors, or not.
    width = (2 * pairs + draw(st.integers(0, 2))) * unit
    start = draw(st.integers(0, tokens - 1))
    per_channel = draw(st.booleans())
    x = laid_out(draw, random(batch, tokens, heads, width, dtype=draw(st.sampled_from(DTYPES))))
    affine = draw(st.sampled_from([(width,), (heads, width), (heads * width,)]))
    weight, bias = (laid_out(draw, random(*affine)) if draw(st.booleans()) else None for _ in range(2))
    samples, table_heads = (draw(st.sampled_from([1, size])) for size in (batch, heads))
    table = samples, draw(st.integers(1, tokens - start)), table_heads, pairs * unit * (1 + per_channel)
    cos, sin = (laid_out(draw, random(*table)) for _ in range(2))
    options = {"norm": draw(NORMS), "across_heads": draw(st.booleans()), "interleaved": draw(st.booleans())}
    options |= {"bias": bias, "start": start, "per_channel": per_channel, "eps": 1e-2}
    checks.norm_rope(backend, x, weight, cos, sin, **options, out=draw(st.sampled_from([None, x, laid_out(draw, x)])))


@settings(max_examples=20)
@given(data=st.data())
def test_attention_over_random_shapes_and_strides(backend, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 999)))
    batch, queries, keys, kv_heads, group = (draw(st.integers(1, most)) for most in (2, 140, 150, 2, 2))
    width = draw(st.sampled_from([64, 128]) | st.integers(1, 70))
    dtype = draw(st.sampled_from(DTYPES))
    q = laid_out(draw, torch.randn(batch, queries, kv_heads * group, width).to(dtype))
    k, v = (laid_out(draw, torch.randn(batch, keys, kv_heads, width).to(dtype)) for _ in range(2))
    kv_lens = draw(st.sampled_from([None, torch.randint(keys + 1, (batch,))]))
    key_bias = draw(st.sampled_from([None, laid_out(draw, torch.randn(batch, keys))]))
    checks.attention(backend, q, k, v, causal=draw(st.booleans()), kv_lens=kv_lens, key_bias=key_bias)


def test_transposed_strided_and_expanded_arguments(backend):
    x = random(1, 128, 64).mT
    checks.norm_modulate(backend, x, random(1, 1, 1).expand(1, 64, 128), weight=random(256)[::2], rms=True)
    checks.norm_modulate(backend, random(1, 1, 32).expand(2, 3, 32), random(1, 32).expand(2, 32))
    every_second = random(1, 6, 64)[..., ::2]
    checks.norm_modulate(backend, every_second, out=every_second)


@pytest.mark.parametrize("width", [1, 127, 768, 769])
def test_dense_rows_from_a_base_moved_by_one_element(backend, width):
    x = random(7 * width + 1, dtype=torch.float16)[1:].view(1, 7, width)
    out = Guarded(7 * width, dtype=torch.float16)
    checks.norm_modulate(backend, x, weight=random(width).half(), rms=True, out=out.view.view(1, 7, width))
    out.check()


@pytest.mark.parametrize("width", [50, 64, 20000])
def test_every_way_of_working_in_place(backend, width):
    for first, second in itertools.permutations(range(2)):
        tensors = random(1, 3, width), random(1, 3, width)
        checks.residual_norm_modulate(backend, *tensors, random(width), out=(tensors[first], tensors[second]))
        checks.gated_residual(backend, *tensors, random(width), out=tensors[first])


def test_outputs_that_partly_cover_inputs(backend):
    buffer = random(1, 9, 32)
    checks.norm_modulate(backend, buffer[:, :8], out=buffer[:, 1:])
    checks.norm_modulate(backend, random(1, 9, 32), buffer[0, 0], out=buffer)
    q, k = random(1, 4, 2, 8), random(1, 4, 2, 8)
    checks.qk_norm_rope(backend, q, k, random(8), random(8), *angles(4, 4), out=(k, q))


def test_outputs_that_cover_a_branchs_weight_a_heads_tables_or_values(backend):
    x, out = random(2, 1, 4, 16)
    checks.gated_residual(backend, x, x, x_norm="rms", x_weight=out[0, 0], out=out)
    checks.gated_residual(backend, x[0], x[0], out[0, :1], out=out[0])
    q, out = random(2, 1, 4, 2, 8)
    checks.norm_rope(backend, q, out[0, 0], bias=out[0, 1], norm="layer", out=out)
    checks.norm_rope(backend, q, None, out[:, :3], out[:, :3], start=1, per_channel=True, out=out)
    buffer = random(1, 5, 16)
    expected = checks.Expected(formulas.geglu, x, values=buffer[:, :4])
    expected.check(ops.geglu(x, values=buffer[:, :4], backend=backend, out=buffer[:, 1:]))


@settings(max_examples=300)
@given(data=st.data())
def test_overlap_is_never_missed(data):
    addresses = torch.arange(200)

    def view():
        sizes, strides = (data.draw(st.tuples(*[st.integers(least, most)] * 3)) for least, most in ((1, 3), (0, 24)))
        return addresses.as_strided(sizes, strides, data.draw(st.integers(0, 40)))

    a, b = view(), view()
    assert _layout.may_overlap(a, b) or not torch.isin(a.contiguous(), b.contiguous()).any()


def test_parts_of_one_buffer_need_no_copy():
    joint, heads_first = torch.empty(2, 9, 4, 8), torch.empty(2, 4, 9, 8).transpose(1, 2)
    for parts in (
        torch.empty(2, 5, 3, 4, 8).unbind(2),
        torch.empty(2, 5, 4, 3, 8).unbind(3),
        joint.split(4, 1),
        heads_first.split(4, 1),
    ):
        assert not any(_layout.may_overlap(a, b) for a, b in itertools.permutations(parts, 2))


def test_empty_inputs(backend):
    for shape in ((0, 3, 8), (2, 0, 8)):
        x = torch.empty(shape)
        assert ops.residual_norm_modulate(x, x, random(8), random(8), backend=backend)[0].shape == shape
        q = x[:, :, None]
        assert ops.qk_norm(q, q, random(8), random(8), backend=backend)[1].shape == q.shape
        assert ops.attention(q, q, q, causal=True, backend=backend).shape == q.shape


@pytest.mark.parametrize("axis", [0, 1])
def test_offsets_past_two_to_the_31(backend, axis):
    # Only three rows of these 4 GiB are ever touched.
    rows = torch.empty(2**31 + 512, dtype=torch.bfloat16).as_strided((3, 512), (2**30, 1))
    x, residual, gate, _ = rows.copy_(random(3, 512)).unsqueeze(1 - axis).chunk(4, -1)
    checks.residual_norm_modulate(backend, residual, x, gate, gate, gate, out=(x, residual))
    q, k, v = (t.unflatten(-1, (2, 64)) for t in (x, residual, gate))
    checks.qk_norm_rope(backend, q, k, random(64), random(128), *angles(q.shape[1], 32), out=(q, k))
    checks.attention(backend, q, k, v, out=(q, None))
    checks.gated_residual(backend, residual, x, gate, x_norm="layer", out=residual)
    checks.Expected(formulas.geglu, x, values=gate).check(ops.geglu(x, values=gate, backend=backend, out=x))


@pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=[pytest.mark.slow] * ("emulated" in name)) for name in NAMES], indirect=True
)
def test_more_than_65535_tokens_or_heads(backend):
    if backend == "triton" and not GPU:
        pytest.skip("too slow in the interpreter; the launch grids are checked instead")
    q = random(1, 65536, 1, 64, dtype=torch.bfloat16)
    checks.qk_norm_rope(backend, q, q, random(64), random(64), *angles(65536, 32))
    checks.norm_modulate(backend, q[:, :, 0], random(64))
    if backend in ("cuda", "hip") and not q.is_cuda:
        return  # The emulator would need minutes for so many attention blocks.
    many_heads = torch.randn(260, 2, 260, 64).bfloat16()
    checks.attention(backend, many_heads, many_heads, many_heads)
