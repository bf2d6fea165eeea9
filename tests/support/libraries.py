"""Cards that are not here, and stand-ins for their attention libraries.

Each stand-in has the real one's signature, limits, causal diagonal and habits, as read from its source.
"""

import math
import sys
from types import SimpleNamespace

import torch

from ditfuse.bench.recording import OPS
from ditfuse.ops import _cards, _libraries, _tables, _torch_attention
from ditfuse.ops._cards import Card

CARDS = {
    architecture: Card(name, architecture, 0 if architecture.startswith("gfx") else 91900)
    for architecture, name in {
        "sm_75": "Tesla T4",
        "sm_80": "NVIDIA A100",
        "sm_89": "NVIDIA GeForce RTX 4090",
        "sm_90": "NVIDIA H100 80GB HBM3",
        "sm_100": "NVIDIA B200",
        "sm_120": "NVIDIA GeForce RTX 5090",
        "gfx942": "AMD Instinct MI300X",
        "gfx1100": "AMD Radeon RX 7900 XTX",
    }.items()
}
EXTRAS = "flash 2", "flash 3", "flash 4", "aiter", "sage 2"


def _attend(q, k, v, scale, diagonal=None, bias=None):
    """For [B, H, S, D]. Query i sees the keys up to i + diagonal. One that sees none gives NaN."""
    k, v = (t.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    logits = q.float() @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale) + (0 if bias is None else bias)
    if diagonal is not None:
        logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(diagonal + 1), -math.inf)
    out = (logits.softmax(-1) @ v).to(q.dtype)
    return out.transpose(1, 2).contiguous().transpose(1, 2), logits.logsumexp(-1)


class Torch:
    """aten's fused kernels, and sdp_utils.cpp's checks. Causal masks start at the first key."""

    def __init__(self, card, used):
        self.card, self.used = card, used

    def can_use(self, kernel, q, k, v, bias, causal):
        card, width, sixteen = self.card, q.shape[3], q.itemsize == 2
        if not all(t.stride(3) == 1 for t in (q, k, v)):
            return False
        if kernel == "efficient":
            dtype_fits = q.dtype != torch.bfloat16 or card.has_bf16
            return dtype_fits and width % (16 // q.itemsize) == 0 and q.shape[1] == k.shape[1]
        modern = sixteen and (card.is_amd or card.capability >= 80)
        if kernel == "flash":
            return modern and width <= 256 and bias is None and not (causal and q.shape[2] != k.shape[2])
        return modern and not card.is_amd and width <= 128 and width % 8 == 0 and k.shape[2] > 1

    def _check(self, kernel, q, k, v, bias=None):
        self.used.append(kernel)
        if not self.can_use(kernel, q, k, v, None, False) or q.shape[3] % (16 // q.itemsize):
            raise RuntimeError(f"{kernel}: no kernel found to launch")
        if bias is not None:
            assert bias.dtype == q.dtype, "invalid dtype for bias - should match query's dtype"
            assert bias.shape == (*q.shape[:3], k.shape[2]), "attn_bias: wrong shape"
            assert bias.stride(3) == 1 and not any(s % 8 for s in bias.stride()[:3]), "attn_bias is not aligned"

    def _scaled_dot_product_flash_attention(self, q, k, v, dropout_p, is_causal, return_debug_mask, *, scale):
        self._check("flash", q, k, v)
        return *_attend(q, k, v, scale, k.shape[2] - q.shape[2] if is_causal else None), *[None] * 7

    def _scaled_dot_product_efficient_attention(
        self, q, k, v, bias, compute_log_sumexp, dropout_p, is_causal, *, scale
    ):
        self._check("efficient", q, k, v, bias)
        out, lse = _attend(q, k, v, scale, 0 if is_causal else None, bias)
        padded = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=math.inf)
        return out, padded if compute_log_sumexp else padded[..., :0], None, None

    def _scaled_dot_product_cudnn_attention(
        self, q, k, v, bias, compute_log_sumexp, dropout_p, is_causal, return_debug_mask, *, scale
    ):
        self._check("cudnn", q, k, v, bias)
        out, lse = _attend(q, k, v, scale, 0 if is_causal else None, bias)
        return out, lse[..., None] if compute_log_sumexp else None, *[None] * 7


def _modules(card, used):
    def flash(name, runs, widest, q, k, v, scale, causal):
        """FlashAttention's masks end at the last key, and a query with no keys gets zeros and +inf."""
        used.append(name)
        if not runs or q.shape[3] > widest or q.itemsize != 2:
            raise RuntimeError(f"{name} does not support this GPU, head or dtype")
        out, lse = _attend(*(t.transpose(1, 2) for t in (q, k, v)), scale, k.shape[1] - q.shape[1] if causal else None)
        return out.nan_to_num().transpose(1, 2), lse.nan_to_num(neginf=math.inf)

    def flash_2(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, return_attn_probs=False):
        out, lse = flash("flash 2", card.is_amd or card.capability >= 80, 256, q, k, v, softmax_scale, causal)
        return (out, lse, None) if return_attn_probs else out

    def flash_3(q, k, v, softmax_scale=None, causal=False, return_attn_probs=False):
        out, lse = flash("flash 3", card.capability == 90, 256, q, k, v, softmax_scale, causal)
        return (out, lse) if return_attn_probs else out

    def old_flash_3(q, k, v, softmax_scale=None, causal=False):
        return flash("old flash 3", card.capability == 90, 256, q, k, v, softmax_scale, causal)

    def flash_4(q, k, v, qv=None, gather_kv_indices=None, softmax_scale=None, causal=False, return_lse=False):
        out, lse = flash(
            "flash 4", card.capability >= 80, 256 if card.capability == 90 else 128, q, k, v, softmax_scale, causal
        )
        return out, lse if return_lse else None

    def aiter(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, return_lse=False, how_v3_bf16_cvt=1):
        out, lse = flash(f"aiter, rounding mode {how_v3_bf16_cvt}", card.is_amd, 256, q, k, v, softmax_scale, causal)
        return (out, lse) if return_lse else out

    def sage_1(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, **ignored):
        used.append(f"sage {tensor_layout}")
        k -= k.mean(1, keepdim=True)
        return _attend(*(t.transpose(1, 2) for t in (q, k, v)), sm_scale, 0 if is_causal else None)[0].transpose(1, 2)

    def sage_2(q, k, v, **options):
        if card.capability not in (80, 86, 89, 90, 120, 121):
            raise ValueError(f"Unsupported CUDA architecture: sm{card.capability}")
        return sage_1(q, k.clone(), v, **options)

    return {
        "flash 2": ("flash_attn", {"flash_attn_func": flash_2}),
        "flash 3": ("flash_attn_interface", {"flash_attn_func": flash_3}),
        "old flash 3": ("flash_attn_interface", {"flash_attn_func": old_flash_3}),
        "flash 4": ("flash_attn.cute", {"flash_attn_func": flash_4}),
        "aiter": ("aiter", {"flash_attn_func": aiter}),
        "sage 1": ("sageattention", {"sageattn": sage_1}),
        "sage 2": ("sageattention", {"sageattn": sage_2, "sageattn_qk_int8_pv_fp16_cuda": sage_2}),
    }


def install(monkeypatch, card, extras=()):
    """Every device becomes this card, with these libraries besides torch's. Returns the kernels that get called."""
    card, used = CARDS.get(card, card), []
    modules, stand_in = _modules(card, used), Torch(card, used)
    for module, _ in modules.values():
        monkeypatch.setitem(sys.modules, module, None)
    for module, functions in map(modules.get, extras):
        monkeypatch.setitem(sys.modules, module, SimpleNamespace(**functions))
    monkeypatch.setattr(_cards, "card_of", lambda device: card)
    monkeypatch.setattr(_torch_attention, "aten", stand_in)
    monkeypatch.setattr(_torch_attention, "can_use", stand_in.can_use)
    monkeypatch.setattr(_libraries, "_find", getattr(_libraries._find, "__wrapped__", _libraries._find))
    for op in OPS.values():
        monkeypatch.setattr(op, "_verdicts", {})
        monkeypatch.setattr(op, "_launches", {})
    _tables.forget()
    return used
