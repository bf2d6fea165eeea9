"""FlashAttention 2's functions, over `ops.attention`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..errors import InputError
from ..ops._arguments import INDEX_DTYPES, check_input, check_tensor, needs_gradient, shape_error
from ..ops._dispatch import needs_reference
from ..ops._layout import check_storages
from ..ops._masked_attention import broadcasts
from ..ops._private import torch_sdpa


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """FlashAttention 2's, for [B, S, H, D] on any device. `causal` aligns the last query with the last key.

    `return_attn_probs` gives (output, log-sum-exp, None). A window or ALiBi costs a mask of [S, S_kv].
    """
    _check_options((q, k, v), dropout_p, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    result = _attend(q, k, v, alibi_slopes, dropout_p, softmax_scale, causal, window_size, return_attn_probs)
    return (*result, None) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` for sequences packed as [tokens, H, D]. Sequence i runs from cu_seqlens[i] to the next.

    Nothing is padded, so cu_seqlens is read on the host; it may be on the CPU. The log-sum-exp is [H, tokens].
    """
    if block_table is not None:
        raise InputError("block_table must be None: ditfuse has no paged attention")
    _check_options((q, k, v), dropout_p, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    check_storages(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, alibi_slopes=alibi_slopes)
    _check_packing(q, k, v, cu_seqlens_q, cu_seqlens_k)
    _check_slopes(alibi_slopes, len(cu_seqlens_q) - 1, q)
    attend: Any = _attend_packed
    if torch.compiler.is_compiling():
        # The lengths are values, which a graph must not depend on.
        attend = torch.compiler.disable(attend) if dropout_p or needs_reference(q, k, v, alibi_slopes) else _PACKED
    lengths = cu_seqlens_q, cu_seqlens_k, int(max_seqlen_q), int(max_seqlen_k)
    results = attend(q, k, v, *lengths, alibi_slopes, dropout_p, softmax_scale, causal, window_size, return_attn_probs)
    return (*results, None) if return_attn_probs else results[0]


def _check_options(
    tensors: tuple[Tensor, ...],
    dropout_p: float,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
    deterministic: bool,
    return_lse: bool,
) -> None:
    if softcap:
        raise InputError(f"softcap is {softcap}; ditfuse has no kernel that caps logits, so it must be 0")
    if not 0 <= dropout_p <= 1:
        raise InputError(f"dropout_p is {dropout_p}; it must be from 0 to 1")
    repeats = not (deterministic and needs_gradient(*tensors) and tensors[0].is_cuda)
    if not repeats and not torch.are_deterministic_algorithms_enabled():
        raise InputError(
            "torch runs the backward pass, so deterministic needs torch.use_deterministic_algorithms(True)"
        )
    if return_lse and (dropout_p or max(window) >= 0 or slopes is not None):
        raise InputError("return_attn_probs cannot be combined with dropout_p, window_size or alibi_slopes")


def _check_slopes(slopes: Tensor | None, batch: int, q: Tensor) -> None:
    if slopes is not None:
        check_tensor("alibi_slopes", slopes, q.device)
        heads = q.shape[-2]
        if not broadcasts(slopes, (batch, heads)):
            raise shape_error("alibi_slopes", slopes, f"[{heads}] or [{batch}, {heads}]")


def _check_packing(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_input(name, tensor, "THD")
    if k.shape[2] != q.shape[2]:
        raise shape_error("k", k, f"[tokens, heads, {q.shape[2]}], to match q")
    if v.shape != k.shape:
        raise shape_error("v", v, f"{list(k.shape)}, like k")
    for name, bounds in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        check_tensor(name, bounds, None, INDEX_DTYPES)
        if bounds.ndim != 1 or not len(bounds):
            raise shape_error(name, bounds, "[sequences + 1]")
    if len(cu_seqlens_k) != len(cu_seqlens_q):
        raise shape_error("cu_seqlens_k", cu_seqlens_k, f"[{len(cu_seqlens_q)}], like cu_seqlens_q")


def _band(q: Tensor, k: Tensor, left: int, right: int, slopes: Tensor | None) -> Tensor:
    """The mask of a window, each side of which is unlimited if negative, with ALiBi's bias."""
    queries = q.shape[1]
    keys = k.shape[1]
    ahead = torch.arange(keys, device=q.device) - torch.arange(keys - queries, keys, device=q.device)[:, None]
    mask = (ahead >= (-left if left >= 0 else -keys)) & (ahead <= (right if right >= 0 else queries))
    return mask if slopes is None else torch.where(mask, -slopes[..., None, None] * ahead.abs(), -math.inf).to(q.dtype)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    return_lse: bool,
) -> Any:
    is_banded = max(window) >= 0 or slopes is not None
    if not is_banded and not dropout_p:
        return ops.attention(q, k, v, scale=scale, causal=causal, return_lse=return_lse)
    check_storages(q=q, k=k, v=v, alibi_slopes=slopes)
    check_input("q", q, "BSHD")
    check_input("k", k, "BSHD")
    _check_slopes(slopes, len(q), q)
    # SDPA's own causal mask starts at the first key.
    needs_mask = is_banded or (causal and q.shape[1] != k.shape[1])
    mask = _band(q, k, window[0], 0 if causal else window[1], slopes) if needs_mask else None
    if not dropout_p or not q.numel() or not k.numel():
        return ops.attention(q, k, v, scale=scale, mask=mask, backend="auto")
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    out = torch_sdpa()(q, k, v, mask, dropout_p, causal and mask is None, scale=scale, enable_gqa=grouped)
    if mask is not None:
        hidden = ~mask if mask.dtype == torch.bool else mask == -math.inf
        out = out.masked_fill(hidden.all(-1, keepdim=True), 0)
    return out.transpose(1, 2).contiguous()


def _read_lengths(side: str, bounds: Tensor, tokens: int, longest: int) -> tuple[int, list[int]]:
    """Where the first sequence starts, and the length of each."""
    name = f"cu_seqlens_{side}"
    if bounds.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InputError(f"{name} is read on the host, so in a CUDA graph it must be on the CPU")
    ends = bounds.tolist()
    lengths = [end - start for start, end in itertools.pairwise(ends)]
    if min(lengths, default=0) < 0:
        raise InputError(f"{name} falls after entry {lengths.index(min(lengths))}; it must be a running sum of lengths")
    if ends[0] < 0 or ends[-1] > tokens:
        raise InputError(f"{name} runs from {ends[0]} to {ends[-1]}, but {side} has {tokens} tokens")
    if max(lengths, default=0) > longest:
        raise InputError(f"max_seqlen_{side} is {longest}, but {name} has a sequence of {max(lengths)}")
    return ends[0], lengths


def _attend_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    slopes: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: Sequence[int],
    return_lse: bool,
) -> list[Tensor]:
    """The output, and the log-sum-exp if asked. Neighbours of the same lengths are one batch, viewed where it lies."""
    q_first, q_lengths = _read_lengths("q", cu_seqlens_q, len(q), max_seqlen_q)
    k_first, k_lengths = _read_lengths("k", cu_seqlens_k, len(k), max_seqlen_k)
    runs = [(len(list(run)), *pair) for pair, run in itertools.groupby(zip(q_lengths, k_lengths, strict=True))]
    # Tokens before the first sequence or after the last are queries with no keys, or keys with no queries.
    before = [(1, q_first, 0), (1, 0, k_first)]
    after = [(1, len(q) - q_first - sum(q_lengths), 0), (1, 0, len(k) - k_first - sum(k_lengths))]
    runs = [*before, *runs, *after]
    counts = [count for count, _, _ in runs]
    run_slopes: Sequence[Tensor | None] = [None] * len(runs)
    if slopes is not None:
        each = slopes.expand(len(q_lengths), q.shape[1]).split(counts[2:-2])
        run_slopes = [None, None, *each, None, None]
    parts = _batches(q, runs, 1), _batches(k, runs, 2), _batches(v, runs, 2), run_slopes
    batches = list(zip(*parts, strict=True))
    batches = [batch for batch in batches if batch[0].shape[1]] or batches[:1]
    results = [_attend(*batch, dropout_p, scale, causal, window, return_lse) for batch in batches]
    if not return_lse:
        return [_joined([out.flatten(0, 1) for out in results], 0)]
    outs = [out.flatten(0, 1) for out, _ in results]
    return [_joined(outs, 0), _joined([lse.transpose(0, 1).flatten(1) for _, lse in results], 1)]


def _batches(packed: Tensor, runs: list[tuple[int, int, int]], column: int) -> list[Tensor]:
    """[count, length, H, D] for each run. One split has one backward step, where each slice would make a full copy."""
    parts = packed.split([run[0] * run[column] for run in runs])
    return [part.unflatten(0, (run[0], run[column])) for part, run in zip(parts, runs, strict=True)]


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts, axis)).contiguous()


def _packed_shapes(q: Tensor, *others: Any) -> list[Tensor]:
    lse = q.new_empty(q.shape[1], q.shape[0], dtype=torch.promote_types(q.dtype, torch.float32))
    return [q.new_empty(q.shape), lse] if others[-1] else [q.new_empty(q.shape)]


_PACKED = torch.library.custom_op(
    "ditfuse::packed_attention", _attend_packed, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
_PACKED.register_fake(_packed_shapes)
