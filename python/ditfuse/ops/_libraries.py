"""FlashAttention, AITER and SageAttention, where they are installed. None is given a dtype that it would cast."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import first_line
from . import _cards
from ._backends import Backend, making
from ._cards import Card
from ._layout import UNALIGNED, rows_aligned
from ._masks import AttentionCall

_SAGE_2_CAPABILITIES = (80, 86, 89, 90, 120, 121)


@functools.cache
def _find(module: str, name: str) -> Callable | str:
    try:
        return getattr(importlib.import_module(module), name)
    except ModuleNotFoundError:
        return f"{module} is not installed"
    except Exception as error:  # A wheel built for another torch fails in many ways.
        return f"{module} cannot be imported ({first_line(error)})"


@functools.cache
def _takes(function: Callable, name: str) -> bool:
    return name in inspect.signature(function).parameters


class Library(NamedTuple):
    module: str
    widest_head: Callable[[Card], int]  # or 0, on a card that it does not run on
    # The argument that asks for the log-sum-exp. Older FlashAttention 3 builds lack it, and always return that.
    lse_flag: str

    def refusal(self, call: AttentionCall) -> str | None:
        if reason := _common_refusal(call):
            return reason
        if isinstance(function := _find(self.module, "flash_attn_func"), str):
            return function
        card = _cards.card_of(call.q.device)
        assert card is not None
        if not (widest := self.widest_head(card)):
            return f"{self.module} does not run on {card.architecture}"
        if call.q.shape[3] % 8 or call.q.shape[3] > widest:
            return f"it takes heads of 8, 16, ... {widest}"
        # Its diagonal is ours, but it gives a query with no keys +inf for a log-sum-exp.
        return "it needs a key for every query" if call.causal and call.q.shape[1] > call.k.shape[1] else None

    def attend(self, call: AttentionCall) -> tuple[Tensor, Tensor | None]:
        function = _find(self.module, "flash_attn_func")
        assert callable(function)
        options: dict[str, Any] = {"softmax_scale": call.scale, "causal": call.causal}
        if call.return_lse and _takes(function, self.lse_flag):
            options[self.lse_flag] = True
        if _takes(function, "how_v3_bf16_cvt"):  # AITER's way of rounding, where 0 is to nearest even.
            options["how_v3_bf16_cvt"] = 0
        with torch.cuda.device_of(call.q):
            results = function(call.q, call.k, call.v, **options)
        return (results, None) if isinstance(results, Tensor) else (results[0], results[1] if call.return_lse else None)


def _common_refusal(call: AttentionCall) -> str | None:
    if not _cards.card_of(call.q.device):
        return f"the tensors are on {call.q.device}"
    if call.kv_lens is not None or call.key_bias is not None or call.block_mask is not None:
        return "it takes no kv_lens, key_bias or block_mask"
    if call.q.itemsize != 2:
        return f"it takes fp16 or bf16, not {call.q.dtype}"
    return None if all(map(rows_aligned, call[:3])) else UNALIGNED


_FLASH = {
    2: Library("flash_attn", lambda card: 256 * (card.is_amd or card.capability >= 80), "return_attn_probs"),
    3: Library("flash_attn_interface", lambda card: 256 * (card.capability == 90), "return_attn_probs"),
    4: Library(
        "flash_attn.cute", lambda card: 256 if card.capability == 90 else 128 * (card.capability >= 80), "return_lse"
    ),
}
_AITER = Library("aiter", lambda card: 256 * card.is_amd, "return_lse")


def _best_flash(call: AttentionCall) -> Library:
    """The version that was written for this card, if it can take the call. If none can, the one with most to say."""
    card = _cards.card_of(call.q.device)
    major = card.capability // 10 if card else 0
    versions = [_FLASH[version] for version in {9: (3, 4, 2), 10: (4, 2), 11: (4, 2)}.get(major, (2, 4))]
    installed = (library for library in versions if callable(_find(library.module, "flash_attn_func")))
    return next((library for library in versions if not library.refusal(call)), None) or next(installed, _FLASH[2])


def _sage_refusal(call: AttentionCall) -> str | None:
    if reason := _common_refusal(call):
        return reason
    if isinstance(function := _find("sageattention", "sageattn"), str):
        return function
    card = _cards.card_of(call.q.device)
    assert card is not None
    # Version 1 is all Triton, and runs on any card. Version 2 has this function, and kernels for some.
    is_version_2 = callable(_find("sageattention", "sageattn_qk_int8_pv_fp16_cuda"))
    if is_version_2 and card.capability not in _SAGE_2_CAPABILITIES:
        return f"SageAttention 2 has no kernel for {card.architecture}"
    if call.return_lse:
        return "it takes no return_lse"
    if call.causal and call.q.shape[1] != call.k.shape[1]:
        return "it needs q and k of one length to be causal"
    return None if call.q.shape[3] in (64, 96, 128) else "it takes heads of 64, 96 or 128"


def _sage(call: AttentionCall) -> tuple[Tensor, None]:
    function = _find("sageattention", "sageattn")
    assert callable(function)
    # Version 1 centres k in place, and 2 changes the current device.
    with torch.cuda.device_of(call.q):
        return function(
            call.q, call.k.clone(), call.v, tensor_layout="NHD", sm_scale=call.scale, is_causal=call.causal
        ), None


LIBRARIES: dict[str, Backend] = {
    "flash": making(lambda call: _best_flash(call).attend(call), lambda call: _best_flash(call).refusal(call)),
    **{f"flash/{version}": making(library.attend, library.refusal) for version, library in _FLASH.items()},
    "aiter": making(_AITER.attend, _AITER.refusal),
    "sage": making(_sage, _sage_refusal)._replace(lossy=True),
}
