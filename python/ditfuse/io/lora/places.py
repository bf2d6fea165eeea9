"""Where in a network's weights each layer lies, under every name that adapters have for it."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from .. import key_map
from ..deltas import Span
from ..weight import Weight

# All names are compared with underscores for dots, as kohya writes them.
# transformers' classes and releases differ in how deep they put a text stack.
_TEXT_STACK = re.compile(r"^((model|language_model|text_model)_)*")
_SINGLE_QKV = " ".join(rf"single_transformer_blocks_\1_attn_to_{letter}" for letter in "qkv")
# Names that no checkpoint has. Spaces separate layers that are fused.
_ALIASES = {
    # XLabs'
    r"(.+)_processor_(qkv|proj)_lora1": r"\1_img_attn_\2",
    r"(.+)_processor_(qkv|proj)_lora2": r"\1_txt_attn_\2",
    r"single_blocks_(\d+)_processor_qkv_lora": _SINGLE_QKV,
    r"(.+)_processor_proj_lora": r"\1_linear2",
    # ComfyUI's
    r"single_blocks_(\d+)_linear1_qkv": _SINGLE_QKV,
    r"(.+_norm)_scale": r"\1",
    # diffusers', after `fuse_qkv_projections`, and for CLIP before it used PEFT
    r"(.+)_to_qkv": r"\1_to_q \1_to_k \1_to_v",
    r"(.+)_to_kv": r"\1_to_k \1_to_v",
    r"(.+)_to_added_qkv": r"\1_add_q_proj \1_add_k_proj \1_add_v_proj",
    r"(.+)_to_added_kv": r"\1_add_k_proj \1_add_v_proj",
    r"(.+_self_attn)_to_(q|k|v|out)_lora": r"\1_\2_proj",
}


class Place(NamedTuple):
    weight: Weight
    spans: tuple[Span, ...]
    naming: int  # 0 for diffusers'

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def overlaps(self, other: "Place") -> bool:
        pairs = itertools.product(self.spans, other.spans)
        return self.weight is other.weight and any(a.at < b.at + b.rows and b.at < a.at + a.rows for a, b in pairs)


class Places:
    def __init__(self, weights: Sequence[Weight], key_maps: Sequence[key_map.KeyMap]) -> None:
        self._places: dict[str, Place] = {}
        for (number, naming), weight in itertools.product(enumerate(key_maps), weights):
            for name in weight.names if weight.shape else ():
                pieces = key_map.pieces(naming, name, weight.shape[0])
                for key in {piece.key for piece in pieces}:
                    spans = tuple(Span(p.at, p.rows, (p.half or 0) * p.rows) for p in pieces if p.key == key)
                    self._places.setdefault(_flat(key), Place(weight, spans, number))

    def find(self, path: str, endings: Sequence[str]) -> Place | None:
        """The layer's tensor whose name has the first of these endings."""
        name = _flat(path)
        aliases = (found.expand(to).split() for alias, to in _ALIASES.items() if (found := re.fullmatch(alias, name)))
        for layers in itertools.chain([[name]], aliases):
            for ending in endings:
                if all(layer + ending in self._places for layer in layers):
                    return _fused([self._places[layer + ending] for layer in layers])
        return None


def _flat(name: str) -> str:
    return _TEXT_STACK.sub("", name.replace(".", "_"))


def _fused(places: Sequence[Place]) -> Place | None:
    if any(place.weight is not places[0].weight for place in places):
        return None
    starts = itertools.accumulate((place.rows for place in places), initial=0)
    spans = [s._replace(first=s.first + start) for p, start in zip(places, starts, strict=False) for s in p.spans]
    return places[0]._replace(spans=tuple(spans))
