"""The adapters, against stand-ins for the libraries, and against the real ones where there is a GPU."""

import math
import threading
from types import SimpleNamespace

import pytest
import torch

from ditfuse import nn, ops
from ditfuse.errors import BackendError, DitfuseWarning
from ditfuse.ops import _cards, _torch_attention
from support import checks, formulas, libraries
from support.backends import GPU

# backend, card, what is installed, and the kernel that must be called
ADAPTERS = [
    ("cudnn", "sm_90", (), "cudnn"),
    ("sdpa", "sm_80", (), "flash"),
    ("sdpa", "sm_75", (), "efficient"),
    ("flash", "sm_80", libraries.EXTRAS, "flash 2"),
    ("flash", "sm_90", libraries.EXTRAS, "flash 3"),
    ("flash", "sm_90", ("old flash 3",), "old flash 3"),
    ("flash", "sm_100", libraries.EXTRAS, "flash 4"),
    ("flash", "sm_120", ("flash 4",), "flash 4"),
    ("flash/4", "sm_90", libraries.EXTRAS, "flash 4"),
    ("aiter", "gfx942", libraries.EXTRAS, "aiter, rounding mode 0"),
]


def qkv(queries, keys, width=64, dtype=torch.float16):
    return torch.randn(2, queries, 4, width).to(dtype), *torch.randn(2, 2, keys, 2, width).to(dtype)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("name", "card", "extras", "expected"), ADAPTERS)
def test_results_and_log_sum_exp(monkeypatch, name, card, extras, expected, causal):
    used = libraries.install(monkeypatch, card, extras)
    checks.attention(name, *qkv(37, 37), scale=0.3, causal=causal)
    assert set(used) == {expected}


@pytest.mark.parametrize(("name", "card", "extras", "expected"), ADAPTERS)
def test_the_diagonal_is_ours_or_the_call_is_refused(monkeypatch, name, card, extras, expected):
    libraries.install(monkeypatch, card, extras)
    for queries, keys in ((5, 12), (12, 5)):
        if name == "sdpa" or (name != "cudnn" and queries < keys):
            checks.attention(name, *qkv(queries, keys), causal=True)
            continue
        with pytest.raises(BackendError, match=r"one length|a key for every query"):
            ops.attention(*qkv(queries, keys), causal=True, backend=name)


@pytest.mark.parametrize(("name", "card", "extras", "expected"), ADAPTERS)
def test_a_result_is_copied_only_where_the_caller_placed_it(monkeypatch, name, card, extras, expected):
    libraries.install(monkeypatch, card, extras)
    (q, k, v), made, attend = qkv(9, 12), [], libraries._attend
    monkeypatch.setattr(torch.Tensor, "nan_to_num", lambda tensor, **ignored: tensor)
    monkeypatch.setattr(libraries, "_attend", lambda *args: made.append(attend(*args)) or made[-1])
    for _ in range(2):  # The second time, each call is planned.
        assert ops.attention(q, k, v, backend=name).data_ptr() == made[-1][0].data_ptr()
        assert ops.attention(q, k, v, return_lse=True, backend=name)[0].data_ptr() == made[-1][0].data_ptr()
        out = torch.zeros_like(q)
        assert ops.attention(q, k, v, backend=name, out=out, spare=True).data_ptr() == made[-1][0].data_ptr()
        assert not out.any()
        assert ops.attention(q, k, v, backend=name, out=out) is out
        assert torch.equal(out, made[-1][0].transpose(1, 2))
        with ops.use_backend(attention=name.partition("/")[0]):
            result = nn.functional.scaled_dot_product_attention(
                *(t.transpose(1, 2) for t in (q, k, v)), enable_gqa=True
            )
        assert result.data_ptr() == made[-1][0].data_ptr()


@pytest.mark.parametrize(("name", "card"), [("cudnn", "sm_90"), ("sdpa", "sm_80")])
def test_a_mask_of_keys(monkeypatch, name, card):
    libraries.install(monkeypatch, card)
    bias = torch.randn(2, 21).half()
    bias[0], bias[1, 3:9] = -math.inf, -math.inf
    checks.attention(name, *qkv(9, 21), key_bias=bias)


@pytest.mark.parametrize(("name", "card"), [("cudnn", "sm_90"), ("sdpa", "sm_80")])
def test_a_hidden_key_never_outranks_one_with_a_large_negative_bias(monkeypatch, name, card):
    libraries.install(monkeypatch, card)
    (q, k, v), bias = qkv(9, 2, dtype=torch.bfloat16), torch.tensor([[-1e9, -math.inf]]).bfloat16()
    assert torch.equal(
        ops.attention(q, k, v, key_bias=bias, backend=name), v[:, :1].repeat_interleave(2, 2).expand_as(q)
    )


def test_a_cudnn_that_torch_cannot_load_costs_only_that_backend(monkeypatch):
    def incompatible():
        raise RuntimeError("cuDNN version incompatibility")

    monkeypatch.setattr(torch.backends.cudnn, "version", incompatible)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda device: SimpleNamespace(name="H100", major=9, minor=0)
    )
    used = libraries.install(monkeypatch, _cards.card_of.__wrapped__(torch.device("cuda")))
    checks.attention(None, *qkv(9, 9))
    assert set(used) == {"flash"}


def test_sdpa_widens_rather_than_round_a_bias_or_refuse_bf16(monkeypatch):
    libraries.install(monkeypatch, "sm_75")
    checks.attention("sdpa", *qkv(9, 21), key_bias=torch.randn(2, 21) + 100)
    checks.attention("sdpa", *qkv(9, 21, dtype=torch.bfloat16))


@pytest.mark.parametrize(("version", "card"), [("sage 1", "sm_100"), ("sage 2", "sm_89")])
def test_sage_leaves_the_keys_alone(monkeypatch, version, card):
    used = libraries.install(monkeypatch, card, [version])
    q, k, v = qkv(9, 9)
    wanted, keys = formulas.attention(q.double(), k.double(), v.double(), scale=0.3, causal=True)[0], k.clone()
    result = ops.attention(q, k, v, scale=0.3, causal=True, backend="sage")
    assert (result - wanted).norm() < 2**-9 * wanted.norm()
    assert torch.equal(k, keys) and set(used) == {"sage NHD"}


@pytest.mark.parametrize(
    ("name", "card", "call", "message"),
    [
        *[(name, "gfx942", {"dtype": torch.float32}, "fp16 or bf16, not torch.float32") for name in ("flash", "aiter")],
        *[(name, "sm_90", {"width": 264}, "it takes heads of") for name in ("flash", "sage")],
        *[
            (name, "sm_90", {"kv_lens": torch.tensor([3, 3])}, "takes no kv_lens")
            for name in ("flash", "sage", "cudnn")
        ],
        ("flash/4", "sm_100", {"width": 256}, r"heads of 8, 16, \.\.\. 128"),
        ("flash", "sm_75", {}, "flash_attn does not run on sm_75"),
        ("sage", "sm_100", {}, "SageAttention 2 has no kernel for sm_100"),
        ("sage", "sm_90", {"return_lse": True}, "no return_lse"),
        ("cudnn", "sm_90", {"keys": 1}, "does not take these tensors"),
        ("cudnn", "sm_90", {"key_bias": torch.zeros(1, 9)}, "a key_bias only in q's dtype"),
        ("cudnn", "gfx942", {}, "needs an NVIDIA GPU"),
        ("cudnn", libraries.CARDS["sm_90"]._replace(cudnn=91500), {}, "cuDNN 91500 is wrong at some lengths"),
    ],
)
def test_what_a_library_would_get_wrong_is_refused(monkeypatch, name, card, call, message):
    used, options = libraries.install(monkeypatch, card, libraries.EXTRAS), dict(call)
    tensors = qkv(9, options.pop("keys", 9), options.pop("width", 64), options.pop("dtype", torch.float16))
    with pytest.raises(BackendError, match=message):
        ops.attention(*tensors, **options, backend=name)
    assert not used


def test_a_library_that_is_wrong_on_this_card_is_set_aside(monkeypatch):
    used = libraries.install(monkeypatch, "sm_90")
    right = _torch_attention.aten._scaled_dot_product_cudnn_attention

    def wrong_at_ragged_lengths(q, k, v, *rest, scale):
        whole = k.shape[2] // 128 * 128
        return right(q, k[:, :, :whole], v[:, :, :whole], *rest, scale=scale)

    _torch_attention.aten._scaled_dot_product_cudnn_attention = wrong_at_ragged_lengths
    with pytest.warns(DitfuseWarning, match="the cudnn kernel for attention is not used"):
        checks.attention(None, *qkv(9, 200))
    assert used == ["cudnn", "flash", "flash"]


def test_cudnn_leaves_other_threads_their_kernels(monkeypatch):
    libraries.install(monkeypatch, "sm_90")
    seen, attend = [], libraries._attend

    def look():
        seen.append((torch.backends.cuda.flash_sdp_enabled(), torch.backends.cuda.math_sdp_enabled()))

    def while_another_thread_looks(*args):
        (thread := threading.Thread(target=look)).start()
        thread.join()
        return attend(*args)

    monkeypatch.setattr(libraries, "_attend", while_another_thread_looks)
    ops.attention(*qkv(9, 9), backend="cudnn")
    assert set(seen) == {(True, True)}


@pytest.mark.parametrize("name", ["cudnn", "sdpa"])
@pytest.mark.parametrize("biased", [False, True])
def test_torchs_own_ops_accept_the_arguments(monkeypatch, name, biased):
    """On the meta device, where they check their signatures and give their real results' shapes."""
    libraries.install(monkeypatch, "sm_90")
    monkeypatch.setattr(_torch_attention, "aten", torch.ops.aten)
    q, k, v = (t.to("meta") for t in qkv(37, 50))
    bias = q.new_empty(1, 50) if biased else None
    call = _torch_attention.AttentionCall(q, k, v, None, bias, None, None, None, 0.1, False, 128, True)
    out, lse = _torch_attention.TORCH_BACKENDS[name].maker(call)(call)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (q.shape, q.dtype, (2, 4, 37), torch.float32)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", [None, "sdpa", "cudnn", "flash/2", "flash/3", "flash/4", "aiter"])
@pytest.mark.parametrize("kind", ["dense", "causal", "masked"])
def test_the_real_libraries(name, kind):
    q, k, v = torch.randn(2, 333, 3, 4, 128, device="cuda").bfloat16().unbind(2)
    bias = q.new_zeros(2, 333).masked_fill(torch.rand(2, 333, device="cuda") < 0.3, -math.inf)
    try:
        checks.attention(name, q, k, v, causal=kind == "causal", key_bias=bias if kind == "masked" else None)
    except BackendError as refusal:
        if "differs from the reference" in str(refusal) or "failed to launch" in str(refusal):
            raise
        pytest.skip(str(refusal))
