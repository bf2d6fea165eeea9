import math

import pytest
import torch

from ditfuse import ops
from ditfuse.errors import BackendError
from ditfuse.ops import _masks
from support import checks, formulas
from support.backends import ATTENTION_NAMES
from support.checks import DTYPES, TENSOR_CORES, Guarded, amid_nans

pytestmark = pytest.mark.parametrize("backend", ATTENTION_NAMES, indirect=True)


def qkv(queries, keys, width=64, heads=2, kv_heads=None, batch=2, dtype=torch.float32):
    shapes = [(queries, heads)] + [(keys, kv_heads or heads)] * 2
    return [torch.randn(batch, length, count, width).to(dtype) for length, count in shapes]


def half_for(backend):
    """Tensor-core kernels take 16-bit input only; the others are held to fp32's tighter bound."""
    return torch.float16 if backend in TENSOR_CORES else torch.float32


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [1, 8, 40, 64, 80, 96, 128, 160, 384, 512])
def test_head_widths_with_guards(backend, dtype, width):
    q, k, v = (amid_nans(t, 8 if width % 8 == 0 else 1) for t in qkv(19, 70, width, batch=1, dtype=dtype))
    out, lse = Guarded(*q.shape, dtype=dtype, margin=8), Guarded(1, 2, 19, dtype=torch.float32)
    checks.attention(backend, q, k, v, out=(out.view, lse.view))
    out.check()
    lse.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(1, 1), (1, 200), (129, 129), (128, 256), (150, 33), (70, 193)], ids=str)
def test_lengths(backend, dtype, causal, lengths):
    checks.attention(backend, *qkv(*lengths, batch=1, dtype=dtype), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_kv_lens_key_bias_and_grouped_heads(backend, causal, dtype):
    tensors = qkv(20, 140, heads=4, kv_heads=2, batch=4, dtype=dtype)
    kv_lens = torch.tensor([140, 65, 7, 0], dtype=torch.int32)
    checks.attention(backend, *tensors, causal=causal, kv_lens=kv_lens.long(), scale=0.3)
    checks.attention(backend, *tensors, causal=causal, kv_lens=kv_lens, key_bias=torch.randn(4, 140) * 3)


def test_keys_past_kv_lens_are_never_used(backend):
    q, k, v = qkv(5, 80, dtype=half_for(backend))
    kv_lens = torch.tensor([70, 3])
    clean = ops.attention(q, k, v, kv_lens=kv_lens, backend=backend)
    for tensor in (k, v):
        tensor[0, 70:], tensor[1, 3:] = math.nan, math.inf
    assert torch.equal(ops.attention(q, k, v, kv_lens=kv_lens, backend=backend), clean)


def test_a_query_with_no_keys_gives_zeros(backend):
    q, k, v = qkv(4, 100, dtype=half_for(backend))
    bias = torch.zeros(2, 100)
    bias[0], bias[1, :70] = -math.inf, -math.inf
    checks.attention(backend, q, k, v, key_bias=bias)
    for options, keys in (({"key_bias": bias}, 100), ({"kv_lens": torch.tensor([0, 1])}, 100), ({}, 0)):
        out, lse = ops.attention(q, k[:, :keys], v[:, :keys], **options, return_lse=True, backend=backend)
        assert not out[0].any()
        assert (lse[0] == -math.inf).all()


def test_key_bias_stands_for_repeated_keys(backend):
    q, k, v = qkv(6, 3, batch=1, dtype=half_for(backend))
    counts = torch.tensor([1, 1, 50])
    repeated = formulas.attention(q.double(), *(t.double().repeat_interleave(counts, 1) for t in (k, v)))[0]
    merged = ops.attention(q, k, v, key_bias=counts.log()[None], backend=backend)
    torch.testing.assert_close(merged.double(), repeated, rtol=0, atol=10 * torch.finfo(q.dtype).eps)


@pytest.mark.parametrize(("mask_shape", "causal"), [((1, 1), False), ((2, 1), True), ((1, 4), True), ((2, 4), False)])
def test_block_mask(backend, mask_shape, causal):
    size = 128 if backend in TENSOR_CORES else 16
    queries, keys = 2 * size + 8, 3 * size + 2
    mask = torch.rand(*mask_shape, 3, 4) < 0.5
    mask[..., 1, :] = False
    options = {"block_mask": mask, "block_size": size, "causal": causal, "kv_lens": torch.tensor([keys, 2 * size - 1])}
    checks.attention(backend, *qkv(queries, keys, heads=4, kv_heads=2, dtype=half_for(backend)), **options)


@pytest.mark.parametrize("size", [1, 7, 48, 128, 256, 512])
def test_block_sizes(backend, size):
    q, k, v = qkv(min(size + 9, 400), min(2 * size + 37, 600), batch=1, dtype=torch.bfloat16)
    mask = torch.rand(1, 2, -(-q.shape[1] // size), -(-k.shape[1] // size)) < 0.6
    options = {"block_mask": mask, "block_size": size, "key_bias": torch.randn(1, k.shape[1])}
    if size % {"cuda": 128, "hip": 128, "hopper": 128, "triton": 16}.get(backend, 1):
        with pytest.raises(BackendError, match="block_size must be a multiple"):
            ops.attention(q, k, v, **options, backend=backend)
        backend = None
    checks.attention(backend, q, k, v, **options)


def test_a_full_mask_is_dense_attention(backend):
    q, k, v = qkv(130, 300, batch=1, dtype=half_for(backend))
    full = ops.attention(q, k, v, block_mask=torch.ones(1, 1, 2, 3, dtype=torch.bool), backend=backend)
    torch.testing.assert_close(full, ops.attention(q, k, v, backend=backend), rtol=0, atol=torch.finfo(q.dtype).eps)


def test_masked_blocks_are_never_read(backend):
    if backend in ("torch", "sdpa"):
        pytest.skip("it multiplies every block")
    q, k, v = qkv(20, 420, batch=1, dtype=half_for(backend))
    mask = torch.tensor([False, True, False, True]).view(1, 1, 1, 4)
    clean = ops.attention(q, k, v, block_mask=mask, backend=backend)
    for tensor in (k, v):
        tensor[:, :128] = tensor[:, 256:384] = math.nan
    assert torch.equal(ops.attention(q, k, v, block_mask=mask, backend=backend), clean)


def test_a_nan_stays_in_its_query(backend):
    q, k, v = qkv(5, 40, batch=1, heads=1, dtype=half_for(backend))
    q[0, 3, 0, 7] = math.nan
    assert ops.attention(q, k, v, backend=backend).isnan().sum(-1).flatten().tolist() == [0, 0, 0, 64, 0]


def test_query_slices_join_up(backend, monkeypatch):
    monkeypatch.setattr(_masks, "SCORES_PER_SLICE", 500)
    checks.attention(backend, *qkv(37, 45, dtype=half_for(backend)), causal=True, key_bias=torch.randn(1, 45))


def test_outliers_stay_finite(backend):
    q, k, v = qkv(20, 130, dtype=torch.bfloat16, batch=1)
    for tensor in (q, k, v):
        tensor.view(-1)[::401] = torch.empty(len(tensor.view(-1)[::401])).uniform_(1e4, 1e5).to(tensor.dtype)
    checks.attention(backend, q, k, v)


def test_fused_qkv_views_and_output_over_q(backend):
    q, k, v = torch.randn(2, 33, 3, 2, 64).bfloat16().unbind(2)
    expected = ops.attention(q.contiguous(), k.contiguous(), v.contiguous(), backend=backend)
    assert ops.attention(q, k, v, backend=backend, out=q) is q
    assert torch.equal(q, expected)


def test_output_over_an_input_that_is_read_again(backend):
    x = torch.randn(1, 200, 1, 64).to(half_for(backend))
    expected = ops.attention(x, x, x, backend=backend)
    assert torch.equal(ops.attention(x, x, x, backend=backend, out=x), expected)


def test_strided_channels(backend):
    q, k, v = (t[..., ::2] for t in qkv(9, 12, 128, dtype=half_for(backend)))
    checks.attention(backend, q, k, v, key_bias=torch.randn(12, 2).T, kv_lens=torch.tensor([12, 0, 5, 0])[::2])


def test_many_steps_of_wide_heads(backend):
    checks.attention(backend, *qkv(260, 333, 128, batch=1, dtype=torch.bfloat16), key_bias=torch.randn(1, 333))


def test_autocast_changes_nothing(backend):
    q, k, v = qkv(9, 12, dtype=half_for(backend))
    expected = ops.attention(q, k, v, backend=backend)
    with torch.autocast(q.device.type, torch.bfloat16):
        assert torch.equal(ops.attention(q, k, v, backend=backend), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_bias_of_any_dtype(backend, dtype):
    checks.attention(backend, *qkv(9, 140, dtype=torch.bfloat16), key_bias=torch.randn(2, 140).to(dtype))


def test_heads_before_tokens(backend):
    tensors = qkv(20, 140, dtype=half_for(backend))
    checks.attention(backend, *(t.transpose(1, 2).contiguous().transpose(1, 2) for t in tensors))
