"""Exact scaled dot-product attention."""

import math
from typing import ClassVar

import torch
from torch import Tensor

from ..errors import InputError
from . import _plain_attention
from ._arguments import INDEX_DTYPES, check_input, check_keys, check_tensor, shape_error
from ._backends import ATTENTION_BACKENDS
from ._dispatch import Op, Results
from ._gpu import gpu_backends
from ._libraries import LIBRARIES
from ._masks import AttentionCall
from ._native import cpu_backend, cpu_module, instruction_set
from ._private import is_transformed
from ._self_check import RandomInputs
from ._torch_attention import TORCH_BACKENDS
from ._triton import triton_backends


def _check_block_mask(mask: Tensor, size: int, q: Tensor, keys: int) -> None:
    check_tensor("block_mask", mask, q.device, (torch.bool,))
    if size < 1:
        raise InputError(f"block_size is {size}; it must be 1 or more")
    batch, queries, heads, _ = q.shape
    rows = (queries + size - 1) // size
    columns = (keys + size - 1) // size
    if mask.shape[2:] != (rows, columns) or mask.shape[0] not in (1, batch) or mask.shape[1] not in (1, heads):
        raise shape_error("block_mask", mask, f"[{batch} or 1, {heads} or 1, {rows}, {columns}] for blocks of {size}")


class AttentionOp(Op):
    name = "attention"
    schema = (
        "Tensor q, Tensor k, Tensor v, Tensor? kv_lens, Tensor? key_bias, Tensor? block_mask, "
        "Tensor(a!) out, Tensor(b!)? lse, float scale, bool causal, int block_size, bool return_lse"
    )
    call_type = AttentionCall
    outputs: ClassVar = {"out": ("q",), "lse": ()}
    backend_names = ATTENTION_BACKENDS
    self_check_tolerance = 1.0

    def checked(self, call: AttentionCall) -> tuple[AttentionCall, Results]:
        q, k, v, kv_lens, key_bias, block_mask = call[:6]
        check_input("q", q, "BSHD")
        check_keys("k", k, q)
        check_keys("v", v, q)
        batch, queries, heads, width = q.shape
        keys, kv_heads = k.shape[1:3]
        if v.shape != k.shape:
            raise shape_error("v", v, f"{list(k.shape)}, like k")
        if kv_heads == 0 or heads % kv_heads:
            raise InputError(f"k has {kv_heads} heads, which does not divide q's {heads}")
        if kv_lens is not None:
            check_tensor("kv_lens", kv_lens, q.device, INDEX_DTYPES)
            if kv_lens.shape != (batch,):
                raise shape_error("kv_lens", kv_lens, f"[{batch}]")
        if key_bias is not None:
            check_tensor("key_bias", key_bias, q.device)
            if key_bias.shape != (batch, keys) and key_bias.shape != (1, keys):
                raise shape_error("key_bias", key_bias, f"[{batch}, {keys}]")
        if block_mask is not None:
            _check_block_mask(block_mask, call.block_size, q, keys)
        scale = max(width, 1) ** -0.5 if call.scale is None else call.scale
        lse = ((batch, heads, queries), torch.promote_types(q.dtype, torch.float32)) if call.return_lse else None
        call = AttentionCall(q, k, v, kv_lens, key_bias, block_mask, call.out, call.lse, scale, *call[9:])
        return call, ((q.shape, q.dtype), lse)

    def reference(self, call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        return _plain_attention.reference(call)

    def differentiable(self, call: AttentionCall, backend: str | None) -> tuple[Tensor, Tensor | None]:
        if is_transformed(*call):  # SDPA has no forward mode, and torch.func allows no recomputation.
            return self.reference(call)
        # The compiler cannot read the scope.
        named = backend or ("auto" if torch.compiler.is_compiling() else self.scoped_backend())
        return _plain_attention.differentiable(call, fused=named != "torch")

    def check_values(self, call: AttentionCall) -> None:
        if call.kv_lens is not None and not all(0 <= n <= call.k.shape[1] for n in call.kv_lens.tolist()):
            raise InputError(f"kv_lens is {call.kv_lens.tolist()}; each must be from 0 to {call.k.shape[1]}")

    def variant(self, call: AttentionCall) -> tuple:
        blocks = [] if call.block_mask is None else [f"blocks-of-{call.block_size}"]
        return call.q.shape[3], *["causal"] * bool(call.causal), *blocks, *["lse"] * bool(call.return_lse)

    def lengths(self, call: AttentionCall) -> tuple[int, int]:
        return math.prod(call.q.shape[:3]), max(call.k.shape[1], 128)  # Fewer keys cost what one tile does.

    def sample_kind(self, call: AttentionCall) -> tuple[bool, bool]:
        return call.causal and call.q.shape[1] == call.k.shape[1], call.k.shape[2] == call.q.shape[2]

    def sample(self, call: AttentionCall, draw: RandomInputs) -> AttentionCall:
        # Every wave of one tile of queries has work, a second tile is ragged, and a ring of stages goes round.
        batch = 2
        keys = 293
        heads = 2
        size = call.block_size
        queries = keys if self.sample_kind(call)[0] else 141
        kv_heads = heads if call.k.shape[2] == call.q.shape[2] else 1
        kv_lens = draw(call.kv_lens, batch)
        mask = draw(call.block_mask, batch, heads, -(-queries // size), -(-keys // size), below=3)
        if mask is not None:
            mask[0, :, 0, 0] = torch.tensor([False, True])  # Whatever was drawn, a block is skipped and one is not.
        return call._replace(
            q=draw(call.q, batch, queries, heads),
            k=draw(call.k, batch, keys, kv_heads),
            v=draw(call.v, batch, keys, kv_heads),
            kv_lens=None if kv_lens is None else kv_lens.copy_(torch.tensor([keys - 3, 20])),
            key_bias=draw(call.key_bias, batch, keys),
            block_mask=mask,
            out=draw(call.out, batch, queries, heads),
            lse=draw(call.lse, batch, heads, queries),
            scale=call.q.shape[3] ** -0.5,
        )


def _sdpa_is_faster(call: AttentionCall) -> bool:
    """It has code for matrix tiles (AMX) and for Arm's vectors, and we have none. But it skips no masked block."""
    if isinstance(module := cpu_module(), str):
        return False
    tiles = call.q.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("amx_bf16", False)
    return call.block_mask is None and (tiles or instruction_set(module) == "portable")


ATTENTION = AttentionOp(
    cpu=cpu_backend("attention")._replace(outpaced=_sdpa_is_faster),
    **gpu_backends("attention"),
    **TORCH_BACKENDS,
    **LIBRARIES,
    **triton_backends("attention"),
)
