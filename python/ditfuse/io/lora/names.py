"""What a key in an adapter's file says: which network, which layer, and what part the tensor plays."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError

_SLOT = r"(\.(?!bias$)[\w-]+)?"  # PEFT's name for the adapter
_LYCORIS = "lokr_w1 lokr_w1_a lokr_w1_b lokr_w2 lokr_w2_a lokr_w2_b hada_w1_a hada_w1_b hada_w2_a hada_w2_b"


def _half(letter: str, word: str) -> str:
    usual = rf"\.(lora_{letter}|lora_{word}|lora\.{word}|lora_linear_layer\.{word})({_SLOT}\.weight)?"
    return rf"{usual}|((?<=_lora)|(?<=_lora\d))\.{word}\.weight"


_ROLES = {
    "down": _half("A", "down"),
    "up": _half("B", "up"),
    "up_bias": rf"\.lora_B{_SLOT}\.bias",
    "alpha": r"\.alpha",
    "dora_scale": r"\.dora_scale",
    "magnitude": rf"\.(lora_magnitude_vector{_SLOT}(\.weight)?|magnitude)",
    "diff": r"\.(diff|w_norm)",
    "diff_b": r"\.(diff_b|b_norm)",
    "diff_m": r"\.diff_m",
    **{role: rf"\.{role}{_SLOT}" for role in _LYCORIS.split()},
}
_KEY = re.compile("(?P<layer>.+?)(" + "|".join(f"(?P<{role}>{ending})" for role, ending in _ROLES.items()) + ")")
_UNSUPPORTED = {"OFT": r"\.b?oft_", "Tucker": r"\.(lora_mid\.|lokr_t\d|hada_t\d)"}

# Prefixes that say which network a layer is in.
_OWNERS = {
    "transformer_1": r"(transformer_1|high_noise_model|video_dit)\.",
    "transformer_2": r"(transformer_2|low_noise_model|video_dit_2|dit2)\.",
    "audio_dit": r"audio_dit\.",
    "dual_tower_bridge": r"dual_tower_bridge\.",
    "text_encoder_2": r"text_encoder_2\.|lora_te[23][._]+",  # kohya calls FLUX.1's T5 the third.
    "text_encoder": r"text_encoder(_1)?\.|lora_te1?[._]+|text_encoders\.\w+\.",
}
# Prefixes that say nothing. kohya's come last in a key, since the rest of it then has no dots.
_WRAPPER = re.compile(
    r"(base_model|peft_model|model|module|diffusion_model|transformer|unet|dit|net|pipe|generator)\."
    r"|(lora_unet|lora_transformer|lycoris)[._]+"
)
# torch.compile, FSDP and gradient checkpointing may wrap any module.
_TORCH_WRAPPER = re.compile(r"_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)[._]")


class Layer(NamedTuple):
    name: str  # as the file has it
    owner: str  # the network that its prefix names, or nothing
    path: str  # inside that network
    keys: dict[str, str]  # by role

    @property
    def is_for_text(self) -> bool:
        return self.owner.startswith("text_encoder")


def layers_of(keys: Iterable[str], file: Path) -> list[Layer]:
    """A key that plays no part that we know is in none of them."""
    layers: dict[str, dict[str, str]] = {}
    for key in keys:
        for method, pattern in _UNSUPPORTED.items():
            if re.search(pattern, key):
                raise InputError(f"{file} has {method} layers ({key}); only LoRA, DoRA, LoKr, LoHa and deltas are read")
        if found := _KEY.fullmatch(key):
            role = next(role for role in _ROLES if found[role])
            if layers.setdefault(found["layer"], {}).setdefault(role, key) != key:
                raise InputError(f"{file} holds more than one adapter for {found['layer']}")
    return [Layer(name, *without_prefixes(name), roles) for name, roles in layers.items()]


def without_prefixes(name: str) -> tuple[str, str]:
    """The network that they name, if any, and the rest."""
    path = _TORCH_WRAPPER.sub("", name)
    owner = ""
    while True:
        if found := _WRAPPER.match(path):
            path = path[found.end() :]
            continue
        owners = ((named, found) for named, prefix in _OWNERS.items() if (found := re.match(prefix, path)))
        if owner or (first := next(owners, None)) is None:
            return owner, path
        owner = first[0]
        path = path[first[1].end() :]
