"""The adapters, against stand-ins that have each library's signature, defaults and habits."""

import sys
from types import SimpleNamespace

import pytest
import torch

from ditfuse import ops
from ditfuse.errors import BackendError
from ditfuse.ops import _libraries
from ditfuse.ops._attention import ATTENTION
from support import formulas
from support.backends import GPU, HAS_TRITON


def exact(q, k, v, scale, causal):
    assert q.dtype in (torch.float16, torch.bfloat16)
    return formulas.attention(q.float(), k.float(), v.float(), scale=scale, causal=causal)[0].to(q.dtype)


@pytest.fixture
def libraries(monkeypatch):
    used = []

    def flash_2(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
        used.append("flash 2")
        return exact(q, k, v, softmax_scale, causal)

    def old_flash_3(q, k, v, softmax_scale=None, causal=False):
        used.append("flash 3")
        return exact(q, k, v, softmax_scale, causal), None

    def aiter(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, how_v3_bf16_cvt=1):
        used.append(f"aiter, rounding mode {how_v3_bf16_cvt}")
        return exact(q, k, v, softmax_scale, causal)

    def sage_1(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **ignored):
        used.append(f"sage {tensor_layout}")
        result = exact(q, k, v, sm_scale, is_causal)
        k -= k.mean(1, keepdim=True)
        return result

    for name, function in {"flash_attn": flash_2, "flash_attn_interface": old_flash_3, "aiter": aiter}.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(flash_attn_func=function))
    monkeypatch.setitem(sys.modules, "sageattention", SimpleNamespace(sageattn=sage_1))
    monkeypatch.setattr(_libraries, "_gpu_refusal", lambda call: None)
    monkeypatch.setattr(_libraries, "_find", _libraries._find.__wrapped__)
    monkeypatch.setattr(ATTENTION, "_verdicts", {})
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    return used


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("name", "major", "expected"),
    [("flash", 8, "flash 2"), ("flash", 9, "flash 3"), ("aiter", 9, "aiter, rounding mode 0"), ("sage", 9, "sage NHD")],
)
def test_arguments_and_layout(libraries, monkeypatch, name, major, expected, causal):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    q, (k, v) = torch.randn(2, 9, 4, 64).bfloat16(), torch.randn(2, 2, 9, 2, 64).bfloat16()
    wanted, keys = exact(q, k, v, 0.3, causal), k.clone()
    assert torch.equal(ops.attention(q, k, v, scale=0.3, causal=causal, backend=name), wanted)
    assert torch.equal(k, keys)
    assert set(libraries) == {expected}


@pytest.mark.parametrize("name", ["flash", "aiter", "sage"])
def test_what_a_library_would_get_wrong_is_refused(libraries, name):
    q = torch.randn(1, 9, 2, 64).half()
    for tensors, options, message in (
        ([q.float()] * 3, {}, "fp16 or bf16, not torch.float32"),
        ([torch.randn(1, 9, 2, 264).half()] * 3, {}, "it takes heads of"),
        ([q[:, :4], q, q], {"causal": True}, "of one length"),
        ([q] * 3, {"kv_lens": torch.tensor([3])}, "takes no kv_lens"),
    ):
        with pytest.raises(BackendError, match=message):
            ops.attention(*tensors, **options, backend=name)
    assert not libraries


@pytest.mark.parametrize(
    ("hip", "major", "expected"),
    [
        (None, 9, "cudnn flash sdpa cuda triton torch"),
        (None, 8, "sdpa cuda triton torch"),
        ("7.1", 9, "aiter sdpa hip triton torch"),
    ],
)
def test_automatic_order_never_includes_the_lossy_one(monkeypatch, hip, major, expected):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    order = ops.backend_order.__wrapped__
    assert order("attention", "cuda") == tuple(expected.split())
    assert order("norm_modulate", "cuda") == tuple(expected.split()[-3:])


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", [None, "sdpa", "cudnn", "flash", "aiter"])
@pytest.mark.parametrize("causal", [False, True])
def test_the_real_libraries(name, causal):
    q, k, v = torch.randn(2, 333, 3, 4, 128, device="cuda").bfloat16().unbind(2)
    try:
        result = ops.attention(q, k, v, causal=causal, backend=name)
    except BackendError as refusal:
        if "not installed" not in str(refusal) and "does not take" not in str(refusal):
            raise
        pytest.skip(str(refusal))
    wanted = exact(q, k, v, None, causal).float()
    assert (result - wanted).norm() < 2**-7 * wanted.norm()


@pytest.mark.skipif(GPU or not HAS_TRITON, reason="needs Triton's interpreter")
@pytest.mark.parametrize("width", [64, 80])
def test_tritons_tensor_descriptors(monkeypatch, width):
    from ditfuse.triton_kernels import attention

    from support import checks

    made, descriptor = [], attention.TensorDescriptor
    monkeypatch.setattr(attention, "current_target", lambda: SimpleNamespace(backend="cuda", arch=90))
    monkeypatch.setattr(attention, "TensorDescriptor", lambda *args: made.append(args) or descriptor(*args))
    q, (k, v) = torch.randn(2, 20, 4, width).bfloat16(), torch.randn(2, 200, 2, 2, width).bfloat16().unbind(2)
    checks.attention("triton", q, k, v)
    checks.attention("triton", q, k, v, causal=True, kv_lens=torch.tensor([200, 70]))
    assert len(made) >= 4
