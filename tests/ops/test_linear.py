import pytest
import torch

from ditfuse import ops
from ditfuse.ops import _buffers, _linear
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
