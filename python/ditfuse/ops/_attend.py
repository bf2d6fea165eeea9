"""The public attention function, which chooses between the exact op and the 8-bit one."""

from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ._arguments import OutPair, split_out
from ._attention import ATTENTION
from ._backends import ATTENTION_BACKENDS, check_name
from ._dispatch import needs_reference
from ._int8_attention import INT8_ATTENTION, int8_attention
from ._layout import check_storages
from ._masked_attention import with_mask
from ._masks import AttentionCall

ATTENTION_PRECISIONS = ("int8", "int8-qk")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    kv_lens: Tensor | None = None,
    key_bias: Tensor | None = None,
    block_mask: Tensor | None = None,
    block_size: int = 128,
    mask: Tensor | None = None,
    return_lse: bool = False,
    precision: str | None = None,
    backend: str | None = None,
    out: Tensor | OutPair = None,
    spare: bool = False,
) -> Any:
    """softmax(scale * q k^T + key_bias) v for [B, S, H, D] tensors; k and v may have another length and fewer heads.

    kv_lens ([B]) counts each sample's valid keys, and `causal` aligns the last query with the last of them.
    key_bias is [B|1, S_kv]. block_mask is bool [B|1, H|1, ceil(S / n), ceil(S_kv / n)] for n = block_size; True
    attends. With `return_lse` the result is (output, fp32 log-sum-exp [B, H, S]). A query with no keys gives zeros
    and -inf.

    `mask` is bool or additive, and broadcasts to [B, H, S, S_kv]. One of keys alone is taken as a key_bias. Any other
    runs on torch's SDPA, and cannot go with block_mask or precision.

    With `spare`, `out` is only memory on offer, such as q's: a library's result is returned as it is, not copied there.

    With `precision="int8"`, q and k are centred, rotated and rounded to int8, and values to fp8 or 16 bits where that
    is faster. "int8-qk" leaves the values alone. Where a gradient is needed, the result is exact.
    """
    if isinstance(out, Tensor) and not return_lse:
        outs: tuple[Tensor | None, Tensor | None] = (out, None)
    elif out is None or return_lse:
        outs = split_out(out)
    else:
        raise InputError("out must be one tensor, unless return_lse is set")

    # AttentionOp.checked fills in a scale of None.
    options: tuple[Any, bool, int, bool] = scale, causal, block_size, return_lse
    call = AttentionCall(q, k, v, kv_lens, key_bias, block_mask, *outs, *options)
    op = ATTENTION
    if mask is not None:
        op, call = with_mask(call, mask)
        if precision is not None and op is not ATTENTION:
            raise InputError(f"precision={precision!r} cannot go with a mask that differs between heads or queries")
    results = op(call, backend, spare) if precision is None else _rounded(call, precision, backend)
    return (results[0], results[1]) if return_lse else results[0]


def _rounded(call: AttentionCall, precision: str, backend: str | None) -> list[Tensor]:
    if precision not in ATTENTION_PRECISIONS:
        raise InputError(f"precision is {precision!r}; it must be None or one of {', '.join(ATTENTION_PRECISIONS)}")
    check_storages(**call._asdict())
    call, _ = ATTENTION.checked(call)
    if call.q.dtype == torch.float64:
        raise InputError(f"precision={precision!r} is for fp32, fp16 and bf16, and q is float64")
    if needs_reference(*call[:5]) or not call.q.numel() or not call.k.numel():
        check_name(backend or "auto", (*ATTENTION_BACKENDS, *INT8_ATTENTION.backends))
        return ATTENTION(call, backend if backend in ATTENTION_BACKENDS else None)
    return int8_attention(call, precision == "int8", backend)
