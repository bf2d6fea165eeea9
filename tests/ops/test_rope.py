import math

import pytest
import torch

from ditfuse import ops
from support import checks, formulas
from support.checks import DTYPES, Expected, Guarded, amid_nans, angles, random

# heads, head width, rotated width
SHAPES = [
    (12, 128, 128),
    (40, 128, 128),
    (30, 128, 96),
    (3, 40, 40),
    (1, 8, 2),
    (5, 37, 18),
    (70, 160, 160),
    (2, 512, 64),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("across", [True, False])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes_with_guards(backend, dtype, interleaved, across, shape):
    heads, width, rotated = shape
    margin = 8 if across else 1  # Keeps rows aligned, or not.
    q, k = (amid_nans(random(1, 2, heads, width, dtype=dtype), margin) for _ in range(2))
    weights = (random(heads * width if across else width, dtype=dtype) for _ in range(2))
    outs = [Guarded(*q.shape, dtype=dtype, margin=margin) for _ in range(2)]
    views = tuple(out.view for out in outs)
    checks.qk_norm_rope(backend, q, k, *weights, *angles(2, rotated // 2), interleaved=interleaved, out=views)
    for out in outs:
        out.check()


# Aligned heads, heads that no vector fits, and more of them than Triton's tile holds.
FEW_SHAPES = pytest.mark.parametrize(
    ("heads", "width", "rotated", "dtype"),
    [(3, 48, 32, torch.bfloat16), (5, 37, 18, torch.float16), (20, 256, 256, torch.float32)],
    ids=str,
)


@FEW_SHAPES
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_each_shape_of_weight_and_bias(backend, norm, heads, width, rotated, dtype):
    q, k = (amid_nans(random(1, 1, count, width, dtype=dtype), 8) for count in (heads, 2))
    weights, biases = random(2, heads, width, dtype=dtype), random(2, heads, width)
    rotation = angles(1, rotated // 2)
    each = {"q_bias": amid_nans(biases[0], 8), "k_bias": biases[1, 0], "eps": 0.5}
    checks.qk_norm_rope(backend, q, k, amid_nans(weights[0], 8), weights[1, 0], *rotation, norm=norm, **each)
    across = {"q_bias": biases[0].flatten(), "interleaved": False, "out": (q, k)}
    checks.qk_norm_rope(backend, q, k, weights[0].flatten(), None, *rotation, norm=norm, **across)
    checks.norm_rope(backend, q, norm=norm, across_heads=True)


def test_what_asks_for_a_norm_and_for_one_across_heads(backend):
    x = random(1, 2, 3, 16)
    checks.norm_rope(backend, x, across_heads=True)
    checks.norm_rope(backend, x, random(16), across_heads=True)
    checks.norm_rope(backend, x, bias=random(48), norm="layer")
    torch.testing.assert_close(ops.norm_rope(x, bias=x[0, 0], backend=backend), x + x[0, 0])


@FEW_SHAPES
@pytest.mark.parametrize("interleaved", [True, False])
def test_tables_by_channel_by_head_and_for_some_tokens(backend, interleaved, heads, width, rotated, dtype):
    q, k = random(2, 1, 3, heads, width, dtype=dtype)
    weight = random(width)

    def check(shape, arrange=lambda table: table, **options):
        # Not angles: nothing ties one column to another, or sin to cos.
        cos, sin = (arrange(amid_nans(random(*shape), 8)) for _ in range(2))
        checks.qk_norm_rope(backend, q, k, weight, None, cos, sin, interleaved=interleaved, **options)

    check((3, rotated), per_channel=True)
    check((1, heads, 2, rotated // 2), lambda table: table.transpose(1, 2), start=1)
    check((1, 1, heads, rotated), per_channel=True, start=1, norm="layer", out=(q, k))


@pytest.mark.parametrize("width", [16, 18])
def test_start_moves_the_rotation_and_other_tokens_pass_untouched(backend, width):
    x, (cos, sin) = random(2, 4, 2, width), angles(2, 2, 1, 8)
    for start in (0, 2, 2):  # The last takes the cached path, where there is one.
        checks.norm_rope(backend, x, None, cos, sin, start=start)
    x[:, 0, :, 0] = math.inf
    assert torch.equal(ops.rope(x, cos, sin, start=1, backend=backend)[:, ::3], x[:, ::3])
    assert torch.equal(ops.rope(x, cos[:, :0], sin[:, :0], start=4, backend=backend), x)


@pytest.mark.parametrize(("heads", "width"), [(12, 128), (15, 100)])
def test_constant_and_huge_heads_are_as_exact_as_eager(backend, heads, width):
    rows = checks.hard_rows(width)[None, None]
    result = ops.norm_rope(rows, norm="layer", backend=backend)
    assert not result[0, 0, :4].any()
    checks.assert_as_exact_as_eager_layer_norm(result, rows)
    rows = checks.hard_rows(heads * width)[None]
    result = ops.norm_rope(rows.unflatten(2, (heads, width)), norm="layer", across_heads=True, backend=backend)
    assert not result[0, :4].any()
    checks.assert_as_exact_as_eager_layer_norm(result.flatten(2), rows)


def test_a_quarter_turn(backend):
    x = torch.tensor([1.0, 2, 3, 4, 5]).view(1, 1, 1, 5)
    cos, sin = torch.tensor([[0.0, 1]]), torch.tensor([[1.0, 0]])
    assert ops.rope(x, cos, sin, backend=backend).flatten().tolist() == [-2, 1, 3, 4, 5]
    assert ops.rope(x, cos, sin, interleaved=False, backend=backend).flatten().tolist() == [-3, 2, 1, 4, 5]


@pytest.mark.parametrize("rows", [(5,), (1, 5), (2, 5)])
def test_angles_per_sample_and_fewer_key_heads(backend, rows):
    checks.qk_norm_rope(backend, random(2, 5, 6, 16), random(2, 5, 2, 16), random(16), random(32), *angles(*rows, 8))


@pytest.mark.parametrize("lengths", [(3, 7), (7, 3)])
def test_qk_norm_of_different_lengths(backend, lengths):
    tensors = [random(2, length, 3, 24, dtype=torch.bfloat16) for length in lengths]
    weights = random(72), random(24)
    for result, x, weight in zip(
        ops.qk_norm(*tensors, *weights, eps=0.5, backend=backend), tensors, weights, strict=True
    ):
        Expected(formulas.norm_rope, x, weight, eps=0.5).check(result)


@pytest.mark.parametrize("interleaved", [True, False])
def test_rope_alone_in_place(backend, interleaved):
    x, (cos, sin) = random(2, 4, 3, 64, dtype=torch.bfloat16), angles(4, 32)
    expected = Expected(formulas.norm_rope, x, None, cos, sin, interleaved=interleaved)
    ops.rope(x, cos, sin, interleaved=interleaved, backend=backend, out=x)
    expected.check(x)


def test_no_weight_means_no_norm(backend):
    q, k = random(1, 3, 2, 16), random(1, 3, 2, 16)
    checks.qk_norm_rope(backend, q, k, None, random(16), *angles(3, 8))
    same_q, same_k = ops.qk_norm_rope(q, k, backend=backend)
    assert torch.equal(same_q, q) and torch.equal(same_k, k)
    assert same_q.data_ptr() != q.data_ptr()


def test_unrotated_channels_do_not_mix(backend):
    x = random(1, 2, 1, 16)
    x[..., 9] = math.inf
    assert torch.equal(ops.rope(x, *angles(2, 4), backend=backend)[..., 8:], x[..., 8:])


def test_fp16_heads_whose_squares_overflow(backend):
    q = (torch.randn(1, 2, 2, 64) * 20 + 300).half()
    checks.qk_norm_rope(backend, q, q, random(64), random(128))


@pytest.mark.parametrize("interleaved", [True, False])
def test_fused_qkv_in_place_leaves_v_alone(backend, interleaved):
    qkv = random(2, 5, 3, 4, 32, dtype=torch.bfloat16)
    q, k, v = qkv.unbind(2)
    before = v.clone()
    checks.qk_norm_rope(backend, q, k, random(128), random(128), *angles(5, 16), interleaved=interleaved, out=(q, k))
    assert torch.equal(v, before)


def test_keys_go_straight_into_a_cache_slot(backend):
    cache = torch.zeros(2, 9, 2, 16)
    q, k = random(2, 3, 2, 16), random(2, 3, 2, 16)
    checks.qk_norm_rope(backend, q, k, random(16), random(16), *angles(3, 8), out=(None, cache[:, 4:7]))
    assert not cache[:, :4].any() and not cache[:, 7:].any()
