"""--component-residency: where the user wants each network, or each kind of them, to stay."""

import re
from collections.abc import Mapping
from typing import Any

from ..errors import InputError, listed, note
from .parsers import assignments, choice

KINDS = ("dit", "vae", "image_encoder", "text_encoder")
_mode = choice(
    "resident",
    "component-offload",
    "layerwise-offload",
    **{"snapshot-offload": "component-offload"},  # Offloaded weights are never copied back anyway.
)


def residency(value: Any) -> dict[str, str]:
    modes = {network: _mode(str(mode).replace("_", "-")) for network, mode in assignments(value).items()}
    if not all(re.fullmatch(r"\w{1,64}", network) for network in modes):
        raise ValueError("NETWORK=MODE, such as dit=resident")
    return modes


residency.takes_list = True  # type: ignore[attr-defined]


def residency_of(modes: Mapping[str, str] | None, name: str, kind: str) -> str | None:
    """A network's own name counts before its kind's, and that before "all"."""
    return next((modes[key] for key in (name, kind, "all") if modes and key in modes), None)


def check_residency(modes: Mapping[str, str] | None, kinds: Mapping[str, str]) -> None:
    """`kinds` has the kind of each of the model's networks, by its name."""
    if unknown := {*(modes or ())} - {*kinds, *KINDS, "all"}:
        known = ", ".join(dict.fromkeys([*kinds, *KINDS, "all"]))
        raise InputError(f"this model has no {listed(unknown)} to place; it has {known}")
    if any(kind == "vae" and residency_of(modes, name, kind) == "layerwise-offload" for name, kind in kinds.items()):
        note("a VAE is not streamed layer by layer, so it is offloaded whole")
