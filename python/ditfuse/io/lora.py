"""LoRA files, in PEFT's, kohya's and ComfyUI's naming, as changes to a module's weights."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from . import key_map
from .stored import Stored
from .tensors import read_headers, read_metadata
from .text import read_mapping
from .weight import Delta, Weight

_PREFIX = re.compile(r"^((base_model|model|diffusion_model|transformer(_2)?|unet)\.)*(lora_(unet|transformer)_+)?")
_ROLES = {
    "down": r"(lora_A|lora_down|lora\.down)(\.\w+)?\.weight",
    "up": r"(lora_B|lora_up|lora\.up)(\.\w+)?\.weight",
    "up_bias": r"lora_B(\.\w+)?\.bias",
    "alpha": "alpha",
    "diff": "diff",
    "diff_b": "diff_b",
    "diff_m": "diff_m",
}
_OTHER_ADAPTERS = {
    "LoKr": r"\.lokr_",
    "LoHa": r"\.hada_",
    "DoRA": r"\.(dora_scale|lora_magnitude_vector)",
    "OFT": r"\.oft_",
    "Tucker LoCon": r"\.lora_mid\.",
}


class Place(NamedTuple):
    name: str  # ours
    shape: tuple[int, ...]
    pieces: list[key_map.Piece]


class LoraFile:
    """A file's tensors, grouped by layer. Each method that matches them notes which it used."""

    def __init__(self, file: Path, alpha: float | None = None) -> None:
        """`alpha` serves the layers that have none in the file."""
        self.file = file
        self._stored = read_headers([file])
        self.unused = set(self._stored)
        self._settings: dict[str, Any] = _peft_settings(file) | ({} if alpha is None else {"lora_alpha": alpha})
        self._layers: dict[str, dict[str, str]] = {}
        for key, tensor in self._stored.items():
            for adapter, pattern in _OTHER_ADAPTERS.items():
                if re.search(pattern, key):
                    raise InputError(f"{file} is a {adapter} adapter ({key}); only LoRA and plain deltas are supported")
            if not tensor.readable:
                raise InputError(f"{key} in {file} is {tensor.kind}, which is not a floating-point type")
            for role, pattern in _ROLES.items():
                found = re.fullmatch(rf"(.+)\.{pattern}", key)
                if found and self._layers.setdefault(found[1], {}).setdefault(role, key) != key:
                    raise InputError(f"{file} holds more than one adapter for {found[1]}")

    def deltas(self, places: Mapping[str, Place], component: str, scale: float) -> dict[str, list[Delta]]:
        """By our parameter names. A file that has layers for both experts gives each its own."""
        changes: dict[str, list[Delta]] = {}
        paired = any(layer.startswith("transformer_2.") for layer in self._layers)
        for layer, keys in self._layers.items():
            if paired and layer.startswith("transformer_2.") != (component == "transformer_2"):
                continue
            stem = _flat(_PREFIX.sub("", layer))
            for role, endings in (
                ("up", ["_weight"]),
                ("up_bias", ["_bias"]),
                ("diff", ["_weight", ""]),
                ("diff_b", ["_bias"]),
                ("diff_m", ["_modulation", "_scale_shift_table", ""]),
            ):
                place = next((places[stem + ending] for ending in endings if stem + ending in places), None)
                if place and role in keys:
                    changes.setdefault(place.name, []).extend(self._change(layer, role, place, scale))
        return changes

    def _change(self, layer: str, role: str, place: Place, scale: float) -> list[Delta]:
        keys = self._layers[layer]
        rows = sum(piece.rows for piece in place.pieces)
        columns = math.prod(place.shape[1:])
        tensor = self._stored[keys[role]]
        down = None
        if role.startswith("up"):
            if "down" not in keys:
                raise InputError(f"{self.file} has {keys[role]}, but not the other half of that pair")
            scale *= self._strength(layer, (self._stored[keys["down"]].shape or (1,))[0])
        if role == "up":
            down = self._stored[keys["down"]]
            rank = (down.shape or (1,))[0]
            self._check(keys["down"], down, rank, columns)
            self._check(keys[role], tensor, rows, rank)
            self.unused -= {keys["down"], keys.get("alpha")}
        elif math.prod(tensor.shape) != rows * columns or len(place.shape) == 2:
            self._check(keys[role], tensor, rows, columns)
        self.unused.discard(keys[role])
        up = tensor.read().view(rows, -1)
        right = None if down is None else down.read().view(-1, columns)
        if not all(part is None or part.float().isfinite().all() for part in (up, right)) or not math.isfinite(scale):
            raise InputError(f"{layer} in {self.file} has values that are not finite")
        return [Delta(p.at, scale, up[(p.half or 0) * p.rows :][: p.rows], right) for p in place.pieces]

    def _check(self, key: str, tensor: Stored, rows: int, columns: int) -> None:
        if tensor.shape[:1] != (rows,) or math.prod(tensor.shape) != rows * columns or not rows:
            raise InputError(
                f"{key} in {self.file} is {list(tensor.shape)}, and this model needs [{rows}, {columns}]; "
                "it was made for another model or size"
            )

    def _strength(self, layer: str, rank: int) -> float:
        if key := self._layers[layer].get("alpha"):
            if math.prod(self._stored[key].shape) != 1:
                raise InputError(f"{key} in {self.file} must be one number")
            return float(self._stored[key].read()) / max(rank, 1)
        try:
            patterns = self._settings.get("alpha_pattern") or {}
            own = (alpha for name, alpha in patterns.items() if layer == name or layer.endswith("." + name))
            alpha = next(own, self._settings.get("lora_alpha"))
            return 1.0 if alpha is None else float(alpha) / rank ** (0.5 if self._settings.get("use_rslora") else 1)
        except (AttributeError, TypeError, ValueError, ZeroDivisionError):
            raise InputError(f"the alpha or rank stored for {layer} in {self.file} is not a usable number") from None


def _flat(name: str) -> str:
    """kohya writes underscores for dots, so every name is compared in that form."""
    return name.replace(".", "_")


def places_of(weights: Iterable[Weight], key_maps: Sequence[key_map.KeyMap]) -> dict[str, Place]:
    """Where in a module each key of each naming belongs."""
    places: dict[str, Place] = {}
    for naming, weight in itertools.product(key_maps, weights):
        name = weight.names[0]
        pieces = key_map.pieces(naming, name, weight.shape[0])
        for key in {piece.key for piece in pieces}:
            places.setdefault(_flat(key), Place(name, weight.shape, [p for p in pieces if p.key == key]))
    return places


def _peft_settings(file: Path) -> dict[str, Any]:
    """PEFT keeps alpha beside the weights, and diffusers in their header."""
    if file.stem == "adapter_model" and (config := file.with_name("adapter_config.json")).exists():
        return read_mapping(config)
    try:
        settings: Mapping[str, Any] = json.loads(read_metadata(file).get("lora_adapter_metadata", "{}"))
        return {re.sub(r"^transformer(_2)?\.", "", key): value for key, value in settings.items()}
    except (ValueError, AttributeError):
        raise InputError(f"the lora_adapter_metadata of {file} is not a JSON object") from None
