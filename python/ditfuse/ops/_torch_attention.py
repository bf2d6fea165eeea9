"""The sdpa and cudnn backends on a GPU: PyTorch's fused kernels.

They are called by name. The public function has no log-sum-exp, may build every score, and is steered by flags that
all threads share.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _cards, _private
from ._backends import Backend, making
from ._cpu_sdpa import run_cpu_sdpa
from ._layout import UNALIGNED, rows_aligned
from ._masks import (
    AttentionCall,
    bias_fits,
    biases,
    is_dense,
    logit_bias,
    mask_per_query,
    query_slices,
    valid_keys_values,
)

# Before this, cuDNN's attention is wrong at some lengths that 128 does not divide.
OLDEST_CUDNN = 91501
# What torch itself gives cuDNN in place of -inf.
_HIDDEN = -65504.0

aten: Any = torch.ops.aten


def _heads_first(call: AttentionCall) -> list[Tensor]:
    return [t.transpose(1, 2) for t in (call.q, call.k, call.v)]


def can_use(kernel: str, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool) -> bool:
    cuda: Any = torch.backends.cuda
    params = cuda.SDPAParams(q, k, v, bias, 0.0, causal, q.shape[1] != k.shape[1])
    return getattr(cuda, f"can_use_{kernel}_attention")(params)


def _runs(kernel: str, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool) -> bool:
    return _private.gpu_attention(aten, kernel) is not None and can_use(kernel, q, k, v, bias, causal)


def _takes_as_is(call: AttentionCall) -> bool:
    """Whether a kernel needs no mask to be built, and no tensor widened for the sake of the bias."""
    return is_dense(call) and bias_fits(call, call.q.dtype)


def _for_kernel(bias: Tensor, q: Tensor) -> Tensor:
    """With aligned rows, and expanded to every score."""
    keys = bias.shape[-1]
    return F.pad(bias, (0, -keys % 16))[..., :keys].expand(*q.shape[:3], keys)


def _finite(bias: Tensor) -> Tensor:
    """For cuDNN. What stands for -inf lies far below the best key, even if that has a large negative bias itself."""
    best = bias.amax(-1, keepdim=True).nan_to_num(neginf=0).clamp(max=0)
    return torch.where(bias == -math.inf, (2 * best + _HIDDEN).clamp(min=torch.finfo(bias.dtype).min), bias)


def _results(call: AttentionCall, out: Tensor, lse: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """From a kernel's, whose log-sum-exp may be padded or have a fourth axis."""
    lse = lse.flatten(2)[..., : out.shape[2]] if lse is not None and call.return_lse else None
    if bias is not None:
        keyless = bias.amax(-1) == -math.inf
        out.masked_fill_(keyless[..., None], 0)
        lse = None if lse is None else lse.masked_fill(keyless, -math.inf)
    return out.transpose(1, 2), lse


def _cudnn_refusal(call: AttentionCall) -> str | None:
    card = _cards.card_of(call.q.device)
    if card is None or card.is_amd:
        return "it needs an NVIDIA GPU"
    if not card.cudnn:
        return "PyTorch cannot load cuDNN"
    if card.cudnn < OLDEST_CUDNN:
        return f"cuDNN {card.cudnn} is wrong at some lengths; it must be {OLDEST_CUDNN} or later"
    if not _takes_as_is(call):
        return "it takes no kv_lens or block_mask, a key_bias only in q's dtype, and causal only at one length"
    if not all(map(rows_aligned, call[:3])):
        return UNALIGNED
    q, k, v = _heads_first(call)
    bias = None if call.key_bias is None else call.key_bias[:, None, None]
    return None if _runs("cudnn", q, k, v, bias, call.causal) else "PyTorch's cudnn kernel does not take these tensors"


def _cudnn(call: AttentionCall) -> tuple[Tensor, Tensor | None]:
    q, k, v = _heads_first(call)
    bias = None if call.key_bias is None else call.key_bias[:, None, None]
    given = None if bias is None else _for_kernel(_finite(bias), q)
    attend = _private.gpu_attention(aten, "cudnn")
    out, lse, *_ = attend(q, k, v, given, call.return_lse, 0.0, call.causal, False, scale=call.scale)
    return _results(call, out, lse, bias)


def _efficient_dtype(call: AttentionCall) -> torch.dtype | None:
    """q's, or else fp32: for a bias that would be rounded, and for bf16 on a GPU that lacks it."""
    q = call.q.transpose(1, 2)
    k = call.k.transpose(1, 2)[:, :1].expand(-1, q.shape[1], -1, -1)
    if bias_fits(call, q.dtype) and _runs("efficient", q, k, k, None, False):
        return q.dtype
    probe = q.new_empty(1, 1, 8, q.shape[3], dtype=torch.float32)
    return torch.float32 if _runs("efficient", probe, probe, probe, None, False) else None


def _efficient(call: AttentionCall) -> tuple[Tensor, Tensor | None]:
    queries, heads = call.q.shape[1:3]
    kv_heads = call.k.shape[2]
    dtype = _efficient_dtype(call)
    assert dtype is not None
    q, k, v = (t.transpose(1, 2).to(dtype) for t in (call.q, *valid_keys_values(call)))
    if kv_heads != heads:
        k, v = (t.repeat_interleave(heads // kv_heads, 1) for t in (k, v))
    causal = call.causal and is_dense(call)
    # A mask that differs from query to query is built a slice at a time.
    is_sliced = not causal and mask_per_query(call)
    parts = []
    for rows in query_slices(queries, mask_per_query(call)) if is_sliced else [slice(0, queries)]:
        bias = None if causal else logit_bias(call, rows, dtype)
        given = None if bias is None else _for_kernel(bias, q[:, :, rows])
        attend = _private.gpu_attention(aten, "efficient")
        out, lse, *_ = attend(q[:, :, rows], k, v, given, call.return_lse, 0.0, causal, scale=call.scale)
        parts.append(_results(call, out.to(call.q.dtype), lse, bias))
    if len(parts) == 1:
        return parts[0]
    lses = [lse for _, lse in parts if lse is not None]
    return torch.cat([out for out, _ in parts], 1), torch.cat(lses, 2) if lses else None


def _flash_takes(call: AttentionCall) -> bool:
    q, k, v = _heads_first(call)
    return (
        is_dense(call) and call.key_bias is None and q.shape[3] % 8 == 0 and _runs("flash", q, k, v, None, call.causal)
    )


def _sdpa_refusal(call: AttentionCall) -> str | None:
    if _on_cpu(call):
        return None if _private.cpu_attention() else "this PyTorch has no flash kernel for the CPU"
    if not _cards.card_of(call.q.device):
        plain = is_dense(call) and call.key_bias is None and not call.return_lse
        return None if plain else f"on {call.q.device} it takes only plain dense attention"
    if any(t.dtype == torch.float64 for t in (call.q, *biases(call))):
        return "PyTorch's fused kernels do not take float64"
    if not all(map(rows_aligned, call[:3])):
        return UNALIGNED
    return None if _flash_takes(call) or _efficient_dtype(call) else "PyTorch's fused kernels do not take these tensors"


def _sdpa(call: AttentionCall) -> tuple[Tensor, Tensor | None]:
    q, k, v = _heads_first(call)
    if not _cards.card_of(q.device):
        attend = _private.torch_sdpa()
        out = attend(q, k, v, is_causal=call.causal, scale=call.scale, enable_gqa=q.shape[1] != k.shape[1])
        return out.transpose(1, 2), None
    if not _flash_takes(call):
        return _efficient(call)
    attend = _private.gpu_attention(aten, "flash")
    out, lse, *_ = attend(q, k, v, 0.0, call.causal, False, scale=call.scale)
    return _results(call, out, lse, None)


def _outside_autocast(attend: Any) -> Any:
    def without(call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        with _private.without_autocast(call.q.device):
            return attend(call)

    return without


def _on_cpu(call: AttentionCall) -> bool:
    return call.q.is_cpu and not _cards.card_of(call.q.device)


_SDPA = making(_outside_autocast(_sdpa), _sdpa_refusal)
TORCH_BACKENDS = {
    "sdpa": Backend(
        lambda call: run_cpu_sdpa(call) if _on_cpu(call) else _SDPA.run(call),
        _sdpa_refusal,
        outpaced=lambda call: not _on_cpu(call) and not _takes_as_is(call),
        maker=lambda call: None if _on_cpu(call) else _SDPA.maker(call),
    ),
    "cudnn": making(_outside_autocast(_cudnn), _cudnn_refusal),
}
