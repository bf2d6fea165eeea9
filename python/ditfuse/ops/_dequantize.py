"""From the bytes of a quantised file straight to a floating-point dtype."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError
from . import _buffers
from ._arguments import check_tensor, shape_error
from ._dispatch import Op, Results
from ._native import cpu_backend
from ._self_check import RandomInputs
from ._triton import triton_backends

# The values in a block, and its bytes. The order is that of Packing in csrc/common/arguments.h.
# A row of NVFP4 has its pairs of values, the first in the high bits, and then an e4m3 scale for each 16.
PACKINGS = {
    "e4m3": (1, 1),
    "e5m2": (1, 1),
    "nvfp4": (16, 9),
    "q4_0": (32, 18),
    "q8_0": (32, 34),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
}
_NAMES = tuple(PACKINGS)
_VALUES_AT_ONCE = 2**21


def dequantize(
    raw: Tensor,
    packing: str,
    scales: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    backend: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The values [R, C] in rows of bytes, times `scales` (fp32 [R|1, 1]). `out`, if given, decides the dtype.

    `packing` is e4m3, e5m2, nvfp4, or GGUF's q4_0, q8_0, q4_k, q5_k or q6_k.
    """
    if packing not in PACKINGS:
        raise InputError(f"packing is {packing!r}; it must be one of {', '.join(PACKINGS)}")
    check_tensor("raw", raw, None, (torch.uint8,))
    values, size = PACKINGS[packing]
    if raw.ndim != 2 or raw.shape[1] % size:
        raise shape_error("raw", raw, f"[rows, bytes], in whole blocks of {size} bytes")
    memory = _buffers.empty((len(raw), raw.shape[1] // size * values), dtype, raw.device) if out is None else out
    return DEQUANTIZE(DequantizeCall(raw, scales, memory, _NAMES.index(packing)), backend, spare=out is None)[0]


class DequantizeCall(NamedTuple):
    raw: Tensor
    scales: Tensor | None
    out: Tensor
    packing: int


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def _fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Each run of bytes holds several runs of values, the first in its lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    return (packed.unflatten(1, (-1, 1, run)) >> shifts & 2**bits - 1).flatten(1)


def _q4_k_or_q5_k(blocks: Tensor) -> Tensor:
    # Eight runs have a scale and a minimum of 6 bits each. The last four's top bits lie above the first four's.
    whole = blocks[:, 4:12]
    split = _fields(blocks[:, 12:16], 4, 4) | whole >> 6 << 4
    scales, minimums = torch.cat(((whole & 63).view(-1, 2, 4), split.view(-1, 2, 4)), 2).unbind(1)
    levels = _fields(blocks[:, -128:], 4, 32)
    if blocks.shape[1] == PACKINGS["q5_k"][1]:
        levels = levels | _fields(blocks[:, 16:48], 1, 32) << 4
    return (_half(blocks, 0) * scales)[..., None] * levels.view(-1, 8, 32) - (_half(blocks, 2) * minimums)[..., None]


def _q6_k(blocks: Tensor) -> Tensor:
    levels = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    steps = _half(blocks, 208) * blocks[:, 192:208].view(torch.int8)
    return steps[..., None] * (levels.view(-1, 16, 16).float() - 32)


def _nvfp4(rows: Tensor) -> Tensor:
    pairs, scales = rows.split([rows.shape[1] // 9 * 8, rows.shape[1] // 9], 1)
    codes = torch.stack((pairs >> 4, pairs & 15), 2).view(len(rows), -1, 16)
    # Moved to these places, an e2m1's bits are an e4m3 of 1/64 its value.
    levels = (codes >> 3 << 7 | (codes & 7) << 2).view(torch.float8_e4m3fn).float() * 64
    return levels * scales.view(torch.float8_e4m3fn).float()[..., None]


def _values_of(rows: Tensor, packing: str) -> Tensor:
    if packing in ("e4m3", "e5m2"):
        return rows.view(torch.float8_e4m3fn if packing == "e4m3" else torch.float8_e5m2).float()
    if packing == "nvfp4":
        return _nvfp4(rows)
    blocks = rows.reshape(-1, PACKINGS[packing][1])
    if packing == "q4_0":
        return _half(blocks, 0) * (_fields(blocks[:, 2:], 4, 16).float() - 8)
    if packing == "q8_0":
        return _half(blocks, 0) * blocks[:, 2:].view(torch.int8)
    return _q6_k(blocks) if packing == "q6_k" else _q4_k_or_q5_k(blocks)


class DequantizeOp(Op):
    name = "dequantize"
    schema = "Tensor raw, Tensor? scales, Tensor(a!) out, int packing"
    call_type = DequantizeCall
    outputs: ClassVar = {"out": ()}
    backend_names = ("triton", "cpu", "torch")

    def checked(self, call: DequantizeCall) -> tuple[DequantizeCall, Results]:
        rows, nbytes = call.raw.shape
        if call.scales is not None:
            check_tensor("scales", call.scales, call.raw.device, (torch.float32,))
            if call.scales.shape != (rows, 1) and call.scales.shape != (1, 1):
                raise shape_error("scales", call.scales, f"[{rows} or 1, 1]")
        check_tensor("out", call.out, call.raw.device)
        values, size = PACKINGS[_NAMES[call.packing]]
        return call, (((rows, nbytes // size * values), call.out.dtype),)

    def reference(self, call: DequantizeCall) -> tuple[Tensor]:
        out = torch.empty_like(call.out, memory_format=torch.contiguous_format)
        step = max(_VALUES_AT_ONCE // max(out.shape[1], 1), 1)
        for start in range(0, len(out) if out.numel() else 0, step):
            rows = slice(start, start + step)
            values = _values_of(call.raw[rows].contiguous(), _NAMES[call.packing]).reshape(out[rows].shape)
            out[rows] = values if call.scales is None else values * call.scales.expand(len(out), 1)[rows]
        return (out,)

    def differentiable(self, call: DequantizeCall, backend: str | None) -> tuple[Tensor]:
        """All at once, since vmap cannot fill a tensor that it has not batched."""
        if not call.out.numel():
            return self.reference(call)
        values = _values_of(call.raw.contiguous(), _NAMES[call.packing]).reshape(call.out.shape)
        return ((values if call.scales is None else values * call.scales).to(call.out.dtype),)

    def variant(self, call: DequantizeCall) -> tuple:
        return _NAMES[call.packing], call.out.shape[1]

    def sample(self, call: DequantizeCall, draw: RandomInputs) -> DequantizeCall:
        raw = draw(call.raw, 3, below=256)
        raw &= 0xB7  # Every scale is then finite and below 1, in fp16 and in fp8.
        return DequantizeCall(raw, draw(call.scales, 3), draw(call.out, 3), call.packing)


DEQUANTIZE = DequantizeOp(cpu=cpu_backend("dequantize"), **triton_backends("dequantize"))
