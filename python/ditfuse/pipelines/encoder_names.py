"""What other projects call the tensors of transformers' encoders."""

import re

from ..models.loading import KeyMap, key_maps, rewriting, same_names

# llama.cpp's names, and those of Wan's authors.
_T5 = {
    "shared": ("token_embd", "token_embedding"),
    "encoder.embed_tokens": ("token_embd", "token_embedding"),
    "encoder.final_layer_norm": ("enc.output_norm", "norm"),
    "encoder.block": ("enc.blk", "blocks"),
    "layer.0.layer_norm": ("attn_norm", "norm1"),
    **{f"layer.0.SelfAttention.{name}": (f"attn_{name}", f"attn.{name}") for name in "qkvo"},
    "layer.0.SelfAttention.relative_attention_bias": ("attn_rel_b", "pos_embedding.embedding"),
    "layer.1.layer_norm": ("ffn_norm", "norm2"),
    "layer.1.DenseReluDense.wi_0": ("ffn_gate", "ffn.gate.0"),
    "layer.1.DenseReluDense.wi_1": ("ffn_up", "ffn.fc1"),
    "layer.1.DenseReluDense.wo": ("ffn_down", "ffn.fc2"),
}
T5 = same_names, *key_maps(_T5)
T5_DECODER = r"(^|\.)(decoder|lm_head)\.|^(dec|output)\."

# llama.cpp's names.
_LANGUAGE_MODEL = {
    "embed_tokens": ["token_embd"],
    "norm": ["output_norm"],
    "layers": ["blk"],
    "input_layernorm": ["attn_norm"],
    **{f"self_attn.{name}_proj": [f"attn_{name}"] for name in "qkv"},
    **{f"self_attn.{name}_norm": [f"attn_{name}_norm"] for name in "qk"},
    "self_attn.o_proj": ["attn_output"],
    "post_attention_layernorm": ["ffn_norm"],
    **{f"mlp.{name}_proj": [f"ffn_{name}"] for name in ("gate", "up", "down")},
}
LANGUAGE_MODEL = same_names, *key_maps(_LANGUAGE_MODEL)
BESIDE_THE_TEXT_STACK = r"(^|\.)(lm_head|visual|vision_tower|multi_modal_projector)\.|^output\."
BESIDE_THE_VISION_TOWER = r"(^|\.)(lm_head|embed_tokens|layers|(language_)?model\.norm)\."


def past_layer(kept: int, total: int) -> str:
    """The keys of a language model's layers from number `kept` on, and of its final norm."""
    return rf"(^|\.)((output_)?norm\.weight|(layers|blk)\.({'|'.join(map(str, range(kept, total)))})\.)"


def _third(found: re.Match[str]) -> str:
    return f"attn.to_qkv#{'qkv'.index(found[1])}/3"


# Some transformers releases have the outer module, and some do not.
_WITHOUT_OUTER_MODULE = r"^vision_model\.", ""
_WAN_CLIP = rewriting(
    _WITHOUT_OUTER_MODULE,
    (r"embeddings\.class_embedding", "cls_embedding"),
    (r"embeddings\.position_embedding\.weight", "pos_embedding"),
    (r"embeddings\.", ""),
    ("pre_layrnorm", "pre_norm"),
    ("post_layernorm", "post_norm"),
    (r"encoder\.layers", "transformer"),
    ("layer_norm", "norm"),
    (r"self_attn\.([qkv])_proj", _third),
    (r"self_attn\.out_proj", "attn.proj"),
    ("fc1", "0"),
    ("fc2", "2"),
)
CLIP_VISION: tuple[KeyMap, ...] = same_names, rewriting(_WITHOUT_OUTER_MODULE), _WAN_CLIP
BESIDE_CLIP_VISION = r"position_ids|_projection|(^|\.)(text_model\.|textual\.|visual\.head$|log_scale$)"
BESIDE_CLIP_TEXT = r"position_ids|_projection|(^|\.)vision_model\."
