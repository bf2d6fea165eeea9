"""A torch or a Python that has lost any one private name costs speed and nothing else."""

import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import ditfuse
from ditfuse import ops
from ditfuse.bench.recording import OPS
from ditfuse.errors import BackendError
from ditfuse.nn.functional import scaled_dot_product_attention
from ditfuse.ops import _fp8, _launch_cache, _linear, _private
from support import checks, formulas, libraries
from support.checks import random

NAMES = [
    "os.environ._data",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._is_torch_function_mode_enabled",
    "torch._C._are_functorch_transforms_active",
    "torch._C._is_tracing",
    "torch.autograd.profiler._is_profiler_enabled",
    "torch.autograd.forward_ad._current_level",
    "torch._C._dynamo",
    "torch._C._dynamo.guards",
    "torch._C._dynamo.guards.TensorGuards",
    "torch._C._increment_version",
    "torch._C._cuda_getCurrentRawStream",
    "torch._C._cuda_getDevice",
    "torch._C._DisableAutocast",
    "torch._C._nn",
    "torch._scaled_dot_product_flash_attention_for_cpu",
    "torch._int_mm",
    "torch._scaled_mm",
    "torch._addmm_activation",
    "torch.ops.mkldnn._linear_pointwise",
    "torch.ops.mkldnn._is_mkldnn_bf16_supported",
]


class Without:
    """A module as it would be without one name. torch's own code keeps it, as a release that dropped it would cope."""

    def __init__(self, real, hidden):
        self._real, (self._first, *self._rest) = real, hidden

    def __getattr__(self, name):
        if name != self._first:
            return getattr(self._real, name)
        if not self._rest:
            raise AttributeError(name)
        return Without(getattr(self._real, name), self._rest)


@pytest.fixture
def hide(monkeypatch):
    def take_away(name):
        root, *rest = name.split(".")
        monkeypatch.setattr(_private, root, Without(getattr(_private, root), rest))

    monkeypatch.setattr(_launch_cache, "_guards_work", _launch_cache._guards_work.__wrapped__)
    for op in OPS.values():
        monkeypatch.setattr(op, "_launches", {})
    return take_away


def check_what_the_cache_must_heed(monkeypatch):
    x, weight = random(1, 4, 8), random(8).requires_grad_()
    for given in (x, x, x.half(), random(1, 8, 4).mT):
        checks.norm_modulate(None, given)

    with monkeypatch.context() as changed, pytest.raises(BackendError, match="the cuda backend"):
        changed.setenv("DITFUSE_BACKEND", "cuda")
        ops.norm_modulate(x)

    ops.norm_modulate(x, out=x)
    loss = (x * weight).sum()
    ops.norm_modulate(x, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    expected = torch.func.jvp(formulas.norm_modulate, (x,), (x.cos(),))
    torch.testing.assert_close(torch.func.jvp(ops.norm_modulate, (x,), (x.cos(),)), expected)
    torch.testing.assert_close(torch.vmap(ops.norm_modulate)(x[None])[0], expected[0])
    with forward_ad.dual_level():
        dual = ops.norm_modulate(forward_ad.make_dual(x, x.cos()))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, expected[1])

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.namespace)
            return function(*args, **kwargs or {})

    seen = []
    with Recorder():
        ops.norm_modulate(x)
    assert "ditfuse" in seen


def check_torchs_kernels():
    q, x, weight, bias = random(1, 5, 2, 8), random(1, 20, 16), random(16, 16), random(16)
    expected = formulas.attention(q, q, q, causal=True)[0]
    torch.testing.assert_close(ops.attention(q, q, q, mask=torch.ones(5, 5).bool().tril()), expected)
    torch.testing.assert_close(ops.attention(q.clone().requires_grad_(), q, q, causal=True), expected)
    mask = random(2, 2)
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, mask)
    torch.testing.assert_close(scaled_dot_product_attention(q, q, q, mask), expected)
    for dtype in (torch.float32, torch.bfloat16):
        tensors = [t.to(dtype) for t in (x, weight, bias)]
        exact = formulas.bias_gelu(tensors[0].double() @ tensors[1].double().T, tensors[2])
        for route in _linear.routes(*tensors, True):
            result = ops.linear(*tensors, gelu=True, backend=route)
            assert (result - exact).norm() < 4 * torch.finfo(dtype).eps * exact.norm()
    rounded = ops.Int8.of(weight)
    torch.testing.assert_close(ops.linear(x, rounded), ops.linear(x, rounded, backend="torch"))


@pytest.mark.parametrize("name", NAMES)
def test_without_one_name(name, hide, monkeypatch):
    hide(name)
    check_what_the_cache_must_heed(monkeypatch)
    check_torchs_kernels()
    libraries.install(monkeypatch, "sm_90")
    q = random(1, 5, 2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        result = ops.attention(q, q, q, backend="sdpa")
    torch.testing.assert_close(result, formulas.attention(q, q, q)[0])


def test_without_the_quick_ways_to_the_stream_and_the_device(hide, monkeypatch):
    hide("torch._C._cuda_getCurrentRawStream")
    hide("torch._C._cuda_getDevice")
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(cuda_stream=100 + device.index))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert (_private.current_stream(torch.device("cuda", 1)), _private.current_device()) == (101, 3)


@pytest.mark.parametrize("kernel", ["cudnn", "flash", "efficient"])
def test_without_one_of_a_gpus_attention_kernels(kernel, monkeypatch):
    used = libraries.install(monkeypatch, "sm_90")
    monkeypatch.delattr(libraries.Torch, f"_scaled_dot_product_{kernel}_attention")
    q = random(1, 5, 2, 8, dtype=torch.float16)
    for options in ({}, {"kv_lens": torch.tensor([3])}):
        checks.attention(None, q, q, q, **options)
    checks.attention("sdpa", q, q, q)
    assert used and kernel not in used


def test_without_a_gpus_products(hide, monkeypatch):
    libraries.install(monkeypatch, "sm_90")
    monkeypatch.setattr(_fp8, "_scaled_mm_works", _fp8._scaled_mm_works.__wrapped__)
    for name in ("_scaled_mm", "_int_mm", "_addmm_activation"):
        hide(f"torch.{name}")
    x, weight = random(2, 32, 16, dtype=torch.bfloat16)
    assert _linear.routes(x, weight, weight[:, 0], True) == ["blas"]
    assert torch.equal(ops.linear(x, ops.Fp8.of(weight)), ops.linear(x, ops.Fp8.of(weight).widened()))
    with pytest.raises(BackendError, match="this PyTorch has no int8 product"):
        ops.linear(x, ops.Int8.of(weight), backend="blas")


def test_importing_needs_none_of_them():
    code = f"""
import os, torch
os.environ = dict(os.environ)
for owner, _, name in (path.rpartition(".") for path in reversed({NAMES[1:]})):
    if hasattr(eval(owner), name):
        delattr(eval(owner), name)
import ditfuse.nn
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_no_other_file_uses_such_a_name():
    package = Path(ditfuse.__file__).parent
    files = *package.glob("ops/*.py"), *package.glob("nn/*.py")
    private = re.compile(r"\b(torch|aten|os)(\.\w+)*\._[A-Za-z]|_dynamo")
    assert [file.name for file in files if private.search(file.read_text())] == ["_private.py"]
