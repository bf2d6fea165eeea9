"""Tells from its tensors' names which networks a file holds, under whatever prefix and in any naming that we read."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import InputError

Shapes = Mapping[str, Sequence[int]]


class Kind(NamedTuple):
    """`marker` and `size` are patterns of whole keys, after the network's prefix."""

    name: str
    use: str  # where such a file is given
    marker: str  # a key that no kind further down the table has
    size: str = "$^"  # a vector whose length tells the releases apart, where the config and not the file decides it
    size_text: str = "of width {}"
    values_each: int = 1


def _t5_bias(layer: int) -> str:
    namings = (
        rf"encoder\.block\.{layer}\.layer\.0\.SelfAttention\.relative_attention_bias",
        rf"enc\.blk\.{layer}\.attn_rel_b",
        rf"blocks\.{layer}\.pos_embedding\.embedding",
    )
    return rf"({'|'.join(namings)})\.weight"


_T5_WIDTH = r"(encoder\.final_layer_norm|enc\.output_norm|norm)\.weight"
_LANGUAGE_WIDTH = r"(layers\.0\.input_layernorm|blk\.0\.attn_norm)\.weight"
# The encoder's last layer gives a mean and a variance for each channel.
_LATENT_CHANNELS = r"encoder\.(conv_out|head\.2)\.bias", "of {} latent channels", 2

WAN = Kind("a Wan transformer", "--transformer-path", r"blocks\.0\.(modulation|scale_shift_table)")
QWEN_IMAGE = Kind("a Qwen-Image transformer", "--transformer-path", r"transformer_blocks\.0\.img_mod\.1\.weight")
Z_IMAGE = Kind("a Z-Image transformer", "--transformer-path", "cap_pad_token")
FLUX_1 = Kind(
    "a FLUX.1 transformer",
    "--transformer-path",
    r"(single_blocks\.0\.modulation\.lin|single_transformer_blocks\.0\.norm\.linear)\.weight",
)
FLUX_2 = Kind("a FLUX.2 transformer", "--transformer-path", r"double_stream_modulation_img\.lin(ear)?\.weight")
WAN_VAE = Kind("a Wan or Qwen-Image VAE", "--vae-path", r"decoder\.(norm_out|head\.0)\.gamma", *_LATENT_CHANNELS)
IMAGE_VAE = Kind("a FLUX or Z-Image VAE", "--vae-path", r"decoder\.(conv_)?norm_out\.weight", *_LATENT_CHANNELS)
TINY_VAE = Kind(
    "a tiny autoencoder",
    "FLUX's or Z-Image's --vae-path, as a folder with its config.json",
    r"decoder\.layers\.2\.conv\.0\.weight",
)
# UMT5 has a position bias in every layer, and T5 only in the first.
UMT5 = Kind("a UMT5 encoder", "Wan's --text-encoder-path", _t5_bias(1), _T5_WIDTH)
T5 = Kind("a T5 encoder", "FLUX.1's --text-encoder-2-path", _t5_bias(0), _T5_WIDTH)
CLIP_TEXT = Kind(
    "a CLIP text encoder",
    "FLUX.1's --text-encoder-path",
    r"embeddings\.token_embedding\.weight",
    r"final_layer_norm\.weight",
)
CLIP_VISION = Kind(
    "a CLIP vision encoder",
    "Wan2.1's --image-encoder-path",
    r"embeddings\.class_embedding|visual\.cls_embedding",
    r"(pre_layrnorm|visual\.pre_norm)\.weight",
)
GEMMA = Kind(
    "a Gemma language model",
    "no model that ditfuse runs",
    r"(layers\.0\.post_feedforward_layernorm|blk\.0\.post_ffw_norm)\.weight",
)
QWEN_3 = Kind(
    "a Qwen3 language model",
    "Z-Image's or FLUX.2 klein's --text-encoder-path",
    r"(layers\.0\.self_attn\.|blk\.0\.attn_)q_norm\.weight",
    _LANGUAGE_WIDTH,
)
QWEN_2 = Kind(
    "a Qwen2.5 language model",
    "Qwen-Image's --text-encoder-path",
    r"(?<!\bencoder\.)(layers\.0\.self_attn\.q_proj|blk\.0\.attn_q)\.bias",  # CLIP has one too.
    _LANGUAGE_WIDTH,
)
MISTRAL = Kind(
    "a Mistral or Llama language model",
    "FLUX.2 dev's --text-encoder-path",
    rf"(?<!enc\.)(?<!dec\.){_LANGUAGE_WIDTH}",  # llama.cpp calls T5's norms the same.
    _LANGUAGE_WIDTH,
)
LORA = Kind("a LoRA", "--lora-path", r".*[._](lora_A|lora_down|lokr_w1|hada_w1_a)(\..*)?")
TRANSFORMERS = WAN, QWEN_IMAGE, Z_IMAGE, FLUX_1, FLUX_2
_VAES = WAN_VAE, IMAGE_VAE, TINY_VAE
_KINDS = *TRANSFORMERS, *_VAES, UMT5, T5, CLIP_TEXT, CLIP_VISION, GEMMA, QWEN_3, QWEN_2, MISTRAL, LORA


class Network(NamedTuple):
    kind: Kind
    shapes: Shapes  # of the tensors under its prefix, which their keys are without

    def count(self, pattern: str) -> int:
        """How many values the tensor with such a key has, or 0 if there is none."""
        wanted = re.compile(pattern)
        return next((math.prod(shape) for key, shape in self.shapes.items() if wanted.fullmatch(key)), 0)

    @property
    def size(self) -> int:
        return self.count(self.kind.size) // self.kind.values_each

    def __str__(self) -> str:
        return f"{self.kind.name} {self.kind.size_text.format(self.size)}" if self.size else self.kind.name


def networks_in(shapes: Shapes) -> list[Network]:
    kinds: dict[str, Kind] = {}
    for kind in _KINDS:
        marker = re.compile(rf"(|.*\.)(?:{kind.marker})")
        for key in shapes:
            if found := marker.fullmatch(key):
                kinds.setdefault(found[1], kind)
    return [
        Network(kind, {key.removeprefix(prefix): shape for key, shape in shapes.items() if key.startswith(prefix)})
        for prefix, kind in kinds.items()
    ]


def described(networks: Sequence[Network]) -> str:
    return ", and ".join(dict.fromkeys(f"{network} (for {network.kind.use})" for network in networks))


def check_holds(label: str, stored: Shapes, part: str, wanted: Shapes) -> None:
    """Refuses a file that is known to be something else than the network which has the `wanted` tensors."""
    needed = next(iter(networks_in(wanted)), None)
    found = networks_in(stored)
    if needed is None or not found:
        return
    alike = [network for network in found if network.kind is needed.kind]
    if not alike:
        raise InputError(f"{label} holds {described(found)}; this model's {part} is {needed}")
    if all(network.size not in (0, needed.size) for network in alike):
        raise InputError(f"{label} holds {alike[0]}; this model's {part} is {needed}")
