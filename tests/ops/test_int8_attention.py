import math

import pytest
import torch

from ditfuse import ops
from ditfuse.errors import BackendError, InputError
from ditfuse.ops import _int8_attention
from ditfuse.ops._int8_attention import INT8_ATTENTION, quantized_call
from ditfuse.ops._masks import AttentionCall
from ditfuse.ops._quantize_heads import quantize_heads
from ditfuse.runtime.distributed.sequence import merge_attention
from support import formulas, libraries
from support.backends import NAMES, VNNI_NAMES
from support.checks import Guarded, amid_nans, random

BF16 = torch.bfloat16
WITHOUT_HIP = [name for name in NAMES if not name.startswith("hip")]
attenders = pytest.mark.parametrize("backend", [*WITHOUT_HIP, *VNNI_NAMES], indirect=True)
with_fp8 = pytest.mark.parametrize("backend", [n for n in WITHOUT_HIP if not n.startswith("cpu")], indirect=True)


def qkv(queries, keys, width=64, heads=2, kv_heads=None, batch=2, dtype=torch.float16):
    """Keys share a large mean, as trained models' do."""
    q, (k, v) = torch.randn(batch, queries, heads, width), torch.randn(2, batch, keys, kv_heads or heads, width)
    return q.to(dtype), (k + 3 * torch.randn(k.shape[2:])).to(dtype), v.to(dtype)


def distance(result, exact):
    return float((result - exact).norm() / exact.norm())


def from_integers(q, k, v, **options):
    """In float64, from the very integers that the kernel gets."""
    call = AttentionCall(
        q, k, v, options.get("kv_lens"), options.get("key_bias"), None, None, None, 1.0, False, 128, True
    )
    made, dots = quantized_call(call, False, q.device)
    q, k = (
        values * scales.double().mT[..., None] for values, scales in ((made.q, made.q_scales), (made.k, made.k_scales))
    )
    out, lse = formulas.attention(q, k, made.v.double(), **options)
    return out, lse + dots * options.get("scale", q.shape[3] ** -0.5)


def check(backend, q, k, v, precision="int8-qk", out=None, **options):
    result, lse = ops.attention(q, k, v, **options, precision=precision, return_lse=True, backend=backend, out=out)
    expected, expected_lse = from_integers(q, k, v, **options)
    assert result.dtype == q.dtype
    assert distance(result, expected) < (0.045 if precision == "int8" else max(torch.finfo(q.dtype).eps, 3e-6))
    torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("backend", [n for n in NAMES if not n.startswith(("cuda", "hip"))], indirect=True)
@pytest.mark.parametrize("width", [1, 20, 80, 128, 256])
def test_heads_are_centred_rotated_and_rounded(backend, width):
    x, (minus, along) = amid_nans(random(2, 19, 3, width, dtype=BF16)), random(2, 2, 3, width)
    with ops.use_backend(backend):
        values, scales, dots = quantize_heads(x, minus, along)
    exact = formulas.rotated(x.double() - minus[:, None])
    torch.testing.assert_close(scales.mT.double(), exact.abs().amax(3) / 127, rtol=1e-5, atol=1e-8)
    assert ((values - exact / scales.mT[..., None]).abs() <= 0.501).all()
    torch.testing.assert_close(
        dots.double(), torch.einsum("bshd,bhd->bhs", x.double(), along.double()), rtol=0, atol=1e-4
    )


@attenders
@pytest.mark.parametrize(
    ("width", "dtype"), [(64, BF16), (128, torch.float16), (128, BF16), (7, torch.float32), (80, BF16)], ids=str
)
def test_head_widths_with_guards(backend, width, dtype):
    q, k, v = (amid_nans(t, 8) for t in qkv(19, 70, width, batch=1, dtype=dtype))
    out = Guarded(*q.shape, dtype=dtype, margin=8)
    if (backend == "cuda" and width not in (64, 128)) or (backend == "triton" and q.is_cuda and dtype == torch.float32):
        with pytest.raises(BackendError, match=r"heads of 64 or 128|would spill"):
            check(backend, q, k, v)
        return
    check(backend, q, k, v, out=(out.view, None))
    out.check()


def masks(batch, heads, queries, keys):
    blocks = torch.rand(batch, heads, -(-queries // 128), -(-keys // 128)) < 0.6
    blocks[0, 0, 0] = False
    lengths = torch.tensor([keys - 3, 131, 7, 0][:batch])
    return [
        {},
        {"causal": True, "scale": 0.3},
        {"kv_lens": lengths, "key_bias": torch.randn(batch, keys) * 3},
        {"kv_lens": lengths, "causal": True, "block_mask": blocks},
    ]


@attenders
@pytest.mark.parametrize("case", range(4))
def test_masks_and_grouped_heads(backend, case):
    q, k, v = qkv(135, 300, heads=2, kv_heads=1, batch=4 if case > 1 else 1)
    options = masks(len(q), 2, 135, 300)[case]
    for sample, length in enumerate(options.get("kv_lens", ())):
        k[sample, length:] = v[sample, length:] = math.nan
    check(backend, q, k, v, **options)


@pytest.mark.parametrize("backend", [n for n in (*NAMES, *VNNI_NAMES) if n.startswith("cpu")], indirect=True)
class TestValuesAsIntegers:
    @pytest.mark.parametrize(("case", "width"), [(0, 128), (1, 7), (2, 80), (3, 64)])
    def test_they_cost_less_than_fp16_would(self, backend, case, width):
        q, k, v = qkv(135, 301, width, heads=2, kv_heads=1, batch=4 if case > 1 else 1, dtype=torch.float32)
        v *= torch.logspace(-20, 20, width)
        options = masks(len(q), 2, 135, 301)[case]
        result, lse = ops.attention(q, k, v, **options, precision="int8", return_lse=True, backend=backend)
        expected, expected_lse = from_integers(q, k, v, **options)
        errors = (result - expected).flatten(0, 2).norm(dim=0) / expected.flatten(0, 2).norm(dim=0)
        assert errors.min() > 1e-5 and errors.max() < 2**-10
        torch.testing.assert_close(lse.double(), expected_lse, rtol=1e-5, atol=2e-5)

    def test_small_weights_count_beside_a_sink_and_sums_cannot_overflow(self, backend):
        q, k, v = torch.zeros(1, 3, 1, 16), torch.zeros(1, 8192, 1, 16), torch.ones(1, 8192, 1, 16)
        v[:, 0] = -1
        bias = torch.zeros(1, 8192)
        bias[0, 0] = 11  # Every other weight is below a 16-bit integer's half step.
        result = ops.attention(q, k, v, key_bias=bias, precision="int8", backend=backend)
        torch.testing.assert_close(result, ops.attention(q, k, v, key_bias=bias), rtol=0, atol=3e-3)

    def test_a_fault_stays_in_its_channel(self, backend):
        q, k, v = qkv(5, 200, batch=1, heads=1, dtype=torch.float32)
        v[0, 150, 0, 3], v[0, 2, 0, 40] = math.nan, math.inf
        faulty = ~ops.attention(q, k, v, precision="int8", backend=backend).isfinite()
        assert faulty[..., [3, 40]].all() and faulty.sum() == 10


@pytest.fixture
def fp8_values(monkeypatch):
    if torch.cuda.is_available() and not _int8_attention.has_fp8_cores(torch.device("cuda", 0)):
        pytest.skip("this card has no fp8")
    monkeypatch.setattr(_int8_attention, "has_fp8_cores", lambda device: True)
    monkeypatch.setattr(_int8_attention, "FEWEST_FP8_KEYS", 1)


@with_fp8
@pytest.mark.parametrize(("case", "width"), [(0, 128), (1, 64), (2, 64)])
def test_fp8_values(backend, fp8_values, case, width):
    q, k, v = qkv(135, 300, width, heads=2, kv_heads=1, batch=2 if case > 1 else 1)
    v = v * torch.logspace(-1, 1, width).to(v)
    check(backend, q, k, v, "int8", **masks(len(q), 2, 135, 300)[case])
    assert distance(ops.attention(q, k, v, precision="int8", backend=backend), from_integers(q, k, v)[0]) > 0.01


@with_fp8
def test_fp8_values_are_exact_where_nothing_needs_rounding(backend, fp8_values):
    """Each query sees one key, so any value that is in the wrong place shows."""
    q, k, _ = qkv(200, 200, batch=1)
    v = torch.randint(-7, 8, q.shape).to(q)
    v[:, 0] = 7
    order = torch.randperm(200)
    result = ops.attention((k - k.mean(1, keepdim=True))[:, order], k, v, scale=4, precision="int8", backend=backend)
    assert torch.equal(result, v[:, order])


@attenders
@pytest.mark.parametrize(("dtype", "outlier"), [(BF16, 1e5), (torch.float16, 1e4), (torch.float16, 65504)], ids=str)
def test_outliers_give_no_nan(backend, monkeypatch, dtype, outlier):
    monkeypatch.setattr(_int8_attention, "FEWEST_FP8_KEYS", 1)
    if not torch.cuda.is_available():
        monkeypatch.setattr(_int8_attention, "has_fp8_cores", lambda device: backend != "cpu")
    q, k, v = qkv(40, 150, batch=1, dtype=dtype)
    q[0, 3, 0, 5], q[0, 4], k[0, 9, :, 5], k[0, 10, 1], v[0, 9, 0, 2] = (
        outlier,
        -outlier,
        outlier,
        -outlier,
        outlier / 2,
    )
    for precision in ops.ATTENTION_PRECISIONS:
        result, lse = ops.attention(q, k, v, precision=precision, return_lse=True, backend=backend)
        assert result.isfinite().all() and lse.isfinite().all()
        torch.testing.assert_close(result[0, 3, 0], v[0, 9, 0], rtol=0.07, atol=1e-2)


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float16).min])
def test_padding_behind_a_bias_changes_nothing(masked):
    q, k, v = qkv(30, 200, dtype=torch.float32)
    bias = torch.randn(1, 200).index_fill(1, torch.arange(50, 130), masked)
    options = {"key_bias": bias, "kv_lens": torch.tensor([200, 190]), "precision": "int8"}
    expected = ops.attention(q, k, v, **options)
    k[:, 50:130] *= 100
    v[:, 50:130] *= 1000
    assert torch.equal(ops.attention(q, k, v, **options), expected)
    assert distance(expected, ops.attention(q, k, v, **options | {"precision": None})) < 0.015


def test_centring_and_rotating_both_lower_the_error():
    q, k, v = qkv(256, 256, 128, dtype=torch.float32)
    q[..., 3] *= 12
    k[..., 70] *= 12
    exact = formulas.attention(q.double(), k.double(), v.double())[0]

    def simulated(keys, group):
        return formulas.attention(formulas.through_int8(q, group), formulas.through_int8(keys, group), v.double())[0]

    ours = distance(ops.attention(q, k, v, precision="int8-qk"), exact)
    assert ours < 0.7 * min(distance(simulated(k, 64), exact), distance(simulated(k - k.mean(1, True), 1), exact))
    assert ours == pytest.approx(distance(simulated(k - k.mean(1, True), 64), exact), rel=0.01)


def test_parts_with_different_means_merge_as_in_a_ring():
    q, k, v = qkv(30, 200, dtype=torch.float32)
    k[:, 100:] += torch.randn(64) / 2
    parts = (
        ops.attention(q, k[:, s], v[:, s], precision="int8", return_lse=True) for s in (slice(100), slice(100, 200))
    )
    assert distance(merge_attention(*parts)[0], ops.attention(q, k, v)) < 0.015


@pytest.mark.parametrize(
    ("card", "width", "taken"),
    [("sm_75", 64, "widened"), ("sm_80", 128, "triton"), ("sm_90", 256, "widened"), ("gfx942", 64, "triton")],
)
def test_every_card_takes_every_head(monkeypatch, card, width, taken):
    libraries.install(monkeypatch, card)
    q, k, v = qkv(20, 40, width, batch=1)
    exact = AttentionCall(q, k, v, None, None, None, None, None, 1.0, False, 128, False)
    call = quantized_call(exact, False, q.device)[0]
    assert next(name for name in INT8_ATTENTION.order(call) if not INT8_ATTENTION.refusal(name, call)) == taken
    assert distance(ops.attention(q, k, v, precision="int8"), from_integers(q, k, v)[0]) < 2e-3


def test_in_place_compiled_and_with_gradients():
    q, k, v = qkv(20, 40, dtype=torch.float32)
    expected = ops.attention(q, k, v, precision="int8")
    compiled = torch.compile(ops.attention, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v, precision="int8"), expected)
    twin = q.clone()
    assert ops.attention(twin, k, v, precision="int8", out=twin) is twin and torch.equal(twin, expected)
    assert ops.attention(q[:, :0], k, v, precision="int8").shape == (2, 0, 2, 64)
    assert not ops.attention(q, k[:, :0], v[:, :0], precision="int8").any()
    q.requires_grad_()
    assert torch.equal(ops.attention(q, k, v, precision="int8"), ops.attention(q, k, v))


def test_mistakes_are_named():
    q, k, v = qkv(4, 4)
    with pytest.raises(InputError, match="precision is 'fp4'"):
        ops.attention(q, k, v, precision="fp4")
    with pytest.raises(BackendError, match="sdpa backend cannot run int8_attention: it has no int8 kernel"):
        ops.attention(q, k, v, precision="int8", backend="sdpa")
    with pytest.raises(InputError, match=r"kv_lens is \[9, 1\]"):
        ops.attention(q, k, v, precision="int8", kv_lens=torch.tensor([9, 1]))
    with pytest.raises(InputError, match="out has shape"):
        ops.attention(q, k, v, precision="int8", out=q[:1])
