"""Attention whose queries and keys are multiplied in int8, and whose values are in fp8 where the card has that."""

import math
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from . import _cards
from ._arguments import check_tensor
from ._attention import ATTENTION
from ._backends import ATTENTION_BACKENDS, Backend, default_backend, dtype_refusal
from ._dispatch import Op, Results
from ._fp8 import FP8, LARGEST_FP8, SMALLEST_SCALE
from ._gpu import int8_attention_backend
from ._masks import AttentionCall
from ._native import cpu_backend
from ._private import constant_when_compiled
from ._quantize_heads import quantize_heads
from ._self_check import RandomInputs
from ._triton import triton_backends

# fp8 values are filled up to a multiple of this many keys, so that no kernel's last tile reads past them.
_TILE = 128
# With fewer keys, rounding the values takes longer than it saves.
FEWEST_FP8_KEYS = 1024
# fp8 weights have 3 bits, and a kernel rounds them relative to a maximum that depends on its order of work.
_FP8_TOLERANCE = 0.05
_INT16_TOLERANCE = 0.001
# A key whose bias is this far below the largest is masked, as with any dtype's lowest value.
_MASKING_BIAS = 3e4


class Int8AttentionCall(NamedTuple):
    q_scales: Tensor  # fp32 [B, H, S]
    k_scales: Tensor
    v_scales: Tensor | None  # fp32 [B, H, D]. With it, v is fp8 [B, H, D, S].
    q: Tensor
    k: Tensor
    v: Tensor
    kv_lens: Tensor | None
    key_bias: Tensor | None
    block_mask: Tensor | None
    out: Tensor
    lse: Tensor | None
    scale: float
    causal: bool
    block_size: int
    return_lse: bool
    rounds_values: bool  # whether the C++ kernel may multiply them as 16-bit integers

    @property
    def attention(self) -> AttentionCall:
        return AttentionCall(*self[3:-1])


@constant_when_compiled
def has_fp8_cores(device: torch.device) -> bool:
    card = _cards.card_of(device)
    return card is not None and card.capability >= 89


def takes_fp8_values(call: AttentionCall, device: torch.device) -> bool:
    fits = call.q.itemsize == 2 and call.q.shape[3] in (64, 128) and call.k.shape[1] >= FEWEST_FP8_KEYS
    # With a block mask as well, the kernel would spill registers.
    return fits and call.block_mask is None and has_fp8_cores(device)


def _fp8_values(v: Tensor) -> tuple[Tensor, Tensor]:
    """With a scale for each channel, and the keys along the rows, as tensor cores need them."""
    batch, keys, heads, width = v.shape
    largest = torch.linalg.vector_norm(v, torch.inf, 1).float()
    scales = (largest / LARGEST_FP8).clamp(min=SMALLEST_SCALE)
    scaled = torch.empty_like(v)  # Eagerly, that spares a copy in fp32.
    scaled = v / scales[:, None] if torch.compiler.is_compiling() else torch.div(v, scales[:, None], out=scaled)
    values = v.new_zeros(batch, heads, width, -(-keys // _TILE) * _TILE, dtype=FP8)
    values[..., :keys] = scaled.permute(0, 2, 3, 1)
    return values, scales


def _without_padding(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor | int]:
    """k and v with zeros for hidden keys, which must not move the mean or the scales, and how many are left."""
    keys = call.k.shape[1]
    hidden = None
    if call.kv_lens is not None:
        hidden = torch.arange(keys, device=call.k.device) >= call.kv_lens[:, None]
    if call.key_bias is not None:
        bias = call.key_bias.float() if hidden is None else torch.where(hidden, -math.inf, call.key_bias.float())
        hidden = (bias < bias.amax(1, keepdim=True) - _MASKING_BIAS) | (bias == -math.inf)
    if hidden is None:
        return call.k, call.v, keys
    k, v = (t.masked_fill(hidden[..., None, None], 0) for t in (call.k, call.v))
    return k, v, (keys - hidden.sum(1)).clamp(min=1)[:, None, None]


def quantized_call(
    call: AttentionCall, rounds_values: bool, device: torch.device
) -> tuple[Int8AttentionCall, Tensor | None]:
    """From a checked call. Also gives what each query's logits lose by the keys' being centred, if the lse needs it."""
    q = call.q
    k, v, count = _without_padding(call)
    # Keys share a large mean, which would take up their 8 bits, and which the softmax does not depend on.
    mean = k.sum(1, dtype=torch.float32) / count
    along = mean.repeat_interleave(q.shape[2] // k.shape[2], 1) if call.return_lse else None
    q_values, q_scales, *dots = quantize_heads(q, along=along)
    k_values, k_scales = quantize_heads(k, minus=mean)
    v, v_scales = _fp8_values(v) if rounds_values and takes_fp8_values(call, device) else (v, None)
    out = q.new_empty(q.shape) if call.out is None else call.out
    tensors = q_scales, k_scales, v_scales, q_values, k_values, v, call.kv_lens, call.key_bias, call.block_mask, out
    return Int8AttentionCall(*tensors, *call[7:], rounds_values), dots[0] if dots else None


def int8_attention(call: AttentionCall, rounds_values: bool, backend: str | None) -> list[Tensor]:
    if call.out is not None:
        check_tensor("out", call.out, call.q.device, (call.q.dtype,))
    quantized, dots = quantized_call(call, rounds_values, call.q.device)
    results = INT8_ATTENTION(quantized, backend)
    if dots is not None:
        # A query with no keys keeps its -inf, even if the mean of other queries' keys is not finite.
        results[1].add_(dots.masked_fill_(results[1] == -math.inf, 0), alpha=call.scale)
    return results


def _widened(call: Int8AttentionCall, dtype: torch.dtype) -> AttentionCall:
    """The exact call that it stands for. q and k stay rotated, and are shrunk by as much as that can enlarge them."""
    q = (call.q * (call.q_scales.mT[..., None] / 16)).to(dtype)
    k = (call.k * (call.k_scales.mT[..., None] / 32)).to(dtype)
    v = call.v
    if call.v_scales is not None:
        v = (v[..., : k.shape[1]].float() * call.v_scales[..., None]).permute(0, 3, 1, 2)
    return call.attention._replace(q=q, k=k, v=v.to(dtype), scale=call.scale * 16 * 32)


def _run_widened(call: Int8AttentionCall) -> None:
    """For what no int8 kernel takes."""
    ATTENTION(_widened(call, call.out.dtype), "auto")


class Int8AttentionOp(Op):
    name = "int8_attention"
    schema = f"Tensor q_scales, Tensor k_scales, Tensor? v_scales, {ATTENTION.schema}, bool rounds_values"
    call_type = Int8AttentionCall
    outputs: ClassVar = {"out": (), "lse": ()}
    backend_names = ATTENTION_BACKENDS
    self_check_tolerance = 1.0

    def checked(self, call: Int8AttentionCall) -> tuple[Int8AttentionCall, Results]:
        lse = (call.q_scales.shape, torch.float32) if call.return_lse else None
        return call, ((call.q.shape, call.out.dtype), lse)

    def reference(self, call: Int8AttentionCall) -> tuple[Tensor, Tensor | None]:
        out, lse = ATTENTION.reference(_widened(call, torch.float32))
        return out.to(call.out.dtype), lse

    def check_values(self, call: Int8AttentionCall) -> None:
        ATTENTION.check_values(call.attention)

    def scoped_backend(self) -> str:
        return default_backend("attention")

    def refusal(self, name: str, call: Int8AttentionCall) -> str | None:
        return super().refusal(name, call) if name in self.backends else "it has no int8 kernel"

    def is_self_checked(self, name: str, call: Int8AttentionCall) -> bool:
        return name != "widened" and super().is_self_checked(name, call)  # The exact op checks its own kernels.

    def tolerance(self, call: Int8AttentionCall) -> float:
        error = (
            _FP8_TOLERANCE if call.v_scales is not None else _INT16_TOLERANCE * (call.rounds_values and call.q.is_cpu)
        )
        return max(self.self_check_tolerance, error / torch.finfo(call.out.dtype).eps)

    def variant(self, call: Int8AttentionCall) -> tuple:
        return *ATTENTION.variant(call.attention), str(call.out.dtype)[6:]

    def lengths(self, call: Int8AttentionCall) -> tuple[int, int]:
        return ATTENTION.lengths(call.attention)

    def sample_kind(self, call: Int8AttentionCall) -> tuple[bool, bool]:
        return ATTENTION.sample_kind(call.attention)

    def sample(self, call: Int8AttentionCall, draw: RandomInputs) -> Int8AttentionCall:
        like = call.attention
        exact = ATTENTION.sample(like if call.v_scales is None else like._replace(v=call.out), draw)
        q_scales, k_scales = (draw(call.q_scales, len(t), t.shape[2], t.shape[1]).abs_() for t in exact[:2])
        v, v_scales = (exact.v, None) if call.v_scales is None else _fp8_values(exact.v)
        scales = q_scales.add_(1).div_(128), k_scales.add_(1).div_(128), v_scales
        fields = *scales, exact.q.contiguous(), exact.k.contiguous(), v, *exact[3:], call.rounds_values
        return Int8AttentionCall._make(fields)


def _cpu_refusal(call: Int8AttentionCall) -> str | None:
    return "it takes no fp8 values" if call.v_scales is not None else _CPU.refusal(call)


_CPU = cpu_backend("int8_attention")
INT8_ATTENTION = Int8AttentionOp(
    cpu=_CPU._replace(refusal=_cpu_refusal),
    cuda=int8_attention_backend(),
    widened=Backend(_run_widened, dtype_refusal),
    **triton_backends("int8_attention"),
)
