import pytest
import torch

from ditfuse import ops
from ditfuse.errors import BackendError
from ditfuse.ops import _buffers, _linear
from support import libraries
from support.checks import DTYPES, random

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("onednn", [False, True])
@torch.no_grad()
def test_every_route_gives_the_product(monkeypatch, dtype, onednn):
    monkeypatch.setattr(_linear, "_ONEDNN_LEADS", onednn)
    monkeypatch.setattr(_linear, "_ONEDNN_FROM", 0)
    monkeypatch.setattr(_buffers, "SMALLEST", 1)
    x, weight, bias = random(2, 9, 80, dtype=dtype)[..., 8:72], random(24, 64, dtype=dtype), random(24, dtype=dtype)
    with ops.reusing_buffers():
        for b in (None, bias):
            exact = x.double() @ weight.double().T + (0 if b is None else b)
            for out in (None, torch.empty(2, 9, 24, dtype=dtype), torch.empty(2, 9, 30, dtype=dtype)[..., :24]):
                result = ops.linear(x, weight, b, out=out)
                assert result.dtype == dtype and (out is None or result is out)
                assert (result - exact).norm() < 2 * torch.finfo(dtype).eps * exact.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(2, 9, 64), (9, 64), (64,), (2, 0, 64)], ids=str)
@pytest.mark.parametrize("widened", [False, True], ids=["as this CPU does", "as without bf16 instructions"])
@torch.no_grad()
def test_every_route_applies_gelu_in_its_tanh_form(dtype, shape, widened, monkeypatch):
    if widened:
        monkeypatch.setitem(_linear._NATIVE_16_BIT, torch.bfloat16, False)
    x, weight, bias = random(*shape, dtype=dtype), random(24, 64, dtype=dtype) / 8, random(24, dtype=dtype)
    exact = torch.nn.functional.gelu(x.double() @ weight.double().T + bias, approximate="tanh")
    for route in ["auto", *_linear.routes(x, weight, bias, True)]:
        for out in (None, torch.empty(*shape[:-1], 30, dtype=dtype)[..., :24]):
            result = ops.linear(x, weight, bias, gelu=True, backend=route, out=out)
            assert (result.dtype, result.shape) == (dtype, exact.shape) and (out is None or result is out)
            assert (result - exact).norm() <= max(torch.finfo(dtype).eps, 1e-6) * exact.norm()


@torch.no_grad()
def test_the_gemms_epilogue_is_a_route_on_a_gpu_alone(monkeypatch):
    """On a CPU torch gives it GELU's other form, which differs by less than a rounding to bf16."""
    x, weight, bias = (random(*shape, dtype=torch.bfloat16) for shape in ((2, 9, 64), (24, 64), (24,)))
    with pytest.raises(BackendError, match="the blas/gelu backend cannot run linear"):
        ops.linear(x, weight, bias, gelu=True, backend="blas/gelu")
    if torch.cuda.is_available():
        x, weight, bias = x.cuda(), weight.cuda(), bias.cuda()
    else:
        libraries.install(monkeypatch, "sm_90")
        monkeypatch.setattr(_linear, "multiplies_natively", lambda dtype: True)
    exact = torch.nn.functional.gelu(x.double() @ weight.double().T + bias, approximate="tanh")
    assert (ops.linear(x, weight, bias, gelu=True, backend="blas/gelu") - exact).norm() < 2**-7 * exact.norm()


def test_a_named_route_runs_unless_a_gradient_is_needed(monkeypatch):
    x, weight = random(9, 64), random(24, 64)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *arguments: "torch's own")
    exact = x.double() @ weight.double().T
    assert (ops.linear(x, weight, backend="onednn") - exact).norm() < 1e-6 * exact.norm()
    assert ops.linear(x, weight.requires_grad_(), backend="onednn") == "torch's own"


def test_memory_is_reused_only_once_its_last_view_has_died():
    shape = 2, _buffers.SMALLEST
    with ops.reusing_buffers():
        first = ops.empty(shape, torch.bfloat16, CPU)
        address, view = first.data_ptr(), first[1].fill_(3)
        del first
        second = ops.empty(shape, torch.bfloat16, CPU).zero_()
        assert second.data_ptr() != address and (view == 3).all()
        del view
        assert ops.empty(shape[1:], torch.uint8, CPU).data_ptr() != address, (
            "a small tensor must not hold a large block"
        )
        kept = ops.norm_modulate(torch.ones(1, 1024, 1024, dtype=torch.bfloat16), None, torch.ones(1024))
        assert kept.data_ptr() == address
    assert (kept == 1).all()
