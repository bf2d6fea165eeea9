"""Triton's interpreter keeps bf16 as raw uint16: it truncates casts to it and multiplies the bits in tl.dot.

It also drops the carry when it rounds up to fp8. This corrects all three, with torch doing the conversions. Our kernels
do no other arithmetic in bf16.
"""

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

ORIGINALS = {name: getattr(InterpreterBuilder, name) for name in ("cast_impl", "create_dot", "create_fp_to_fp")}


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle(
        torch.from_numpy(handle.data.view(np.int16).copy()).view(torch.bfloat16).float().numpy(), tl.float32
    )


def _cast(builder, source, target):
    if target.scalar != tl.bfloat16:
        return ORIGINALS["cast_impl"](builder, _widened(source), target)
    rounded = torch.from_numpy(_widened(source).data.astype(np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.int16).numpy().view(np.uint16), tl.bfloat16)


def _dot(builder, a, b, *rest):
    return ORIGINALS["create_dot"](builder, _widened(a), _widened(b), *rest)


def _round(builder, source, target, mode):
    if target.scalar != tl.float8e4nv:
        return ORIGINALS["create_fp_to_fp"](builder, source, target, mode)
    rounded = torch.from_numpy(_widened(source).data.astype(np.float32)).to(torch.float8_e4m3fn)
    return TensorHandle(rounded.view(torch.uint8).numpy(), tl.float8e4nv)


def install():
    InterpreterBuilder.create_fp_to_fp = _round
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = _cast, _dot
