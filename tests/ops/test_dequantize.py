import gguf
import numpy as np
import pytest
import torch

from ditfuse import InputError, ops
from ditfuse.ops._dequantize import PACKINGS
from support.backends import NAMES
from support.checks import DTYPES, Guarded

pytestmark = pytest.mark.parametrize("backend", [n for n in NAMES if not n.startswith(("cuda", "hip"))], indirect=True)


def random_rows(packing, width, rows=5):
    values, size = PACKINGS[packing]
    return torch.randint(256, (rows, width // values * size), dtype=torch.uint8)


def check(backend, raw, packing, scales, exact, dtype):
    out = Guarded(*exact.shape, dtype=dtype)
    assert ops.dequantize(raw, packing, scales, backend=backend, out=out.view) is out.view
    torch.testing.assert_close(out.view, exact.to(out.view), rtol=0, atol=0, equal_nan=True)
    out.check()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("packing", [name for name in PACKINGS if name.startswith("q")])
def test_gguf_blocks_are_the_gguf_packages(backend, packing, dtype):
    raw = random_rows(packing, 1280, 12)
    with np.errstate(all="ignore"):
        exact = torch.from_numpy(gguf.dequantize(raw.cpu().numpy(), gguf.GGMLQuantizationType[packing.upper()]))
    check(backend, raw, packing, None, exact, dtype)


@pytest.mark.parametrize(("packing", "stored"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
@pytest.mark.parametrize("rows_of_scales", [0, 1, 3])
def test_every_fp8_value(backend, packing, stored, rows_of_scales):
    raw = torch.arange(3 * 259).to(torch.uint8).view(3, 259)
    scales = torch.rand(rows_of_scales, 1) if rows_of_scales else None
    check(backend, raw, packing, scales, raw.view(stored).float() * (1 if scales is None else scales), torch.bfloat16)


@pytest.mark.parametrize("width", [16, 1072])
def test_nvfp4(backend, width):
    raw, scale = random_rows("nvfp4", width), torch.tensor([[0.37]])
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    pairs = raw[:, : width // 2].long()
    values = torch.cat((levels, -levels))[torch.stack((pairs // 16, pairs % 16), 2).flatten(1)]
    block_scales = raw[:, width // 2 :].view(torch.float8_e4m3fn).float().repeat_interleave(16, 1)
    check(backend, raw, "nvfp4", scale, values * block_scales * scale, torch.float32)


def test_mistakes_are_named(backend):
    raw = random_rows("q4_0", 64)
    with pytest.raises(InputError, match="in whole blocks of 34 bytes"):
        ops.dequantize(raw, "q8_0", backend=backend)
    with pytest.raises(InputError, match="packing is 'q3_k'"):
        ops.dequantize(raw, "q3_k", backend=backend)
    with pytest.raises(InputError, match="scales has shape"):
        ops.dequantize(raw, "q4_0", torch.ones(2, 1), backend=backend)
