"""Files of LoRA, DoRA, LoKr, LoHa and plain deltas, as changes to a network's weights."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ...errors import InputError
from ..deltas import Delta, Dora
from ..tensors import read_headers
from .factors import METHODS, LayerTensors, MisfitError, rank_of
from .metadata import read_configs
from .names import Layer, layers_of, without_prefixes
from .places import Place, Places

# Plain deltas, and how the name of the tensor that each changes may end.
_PLAIN = {
    "up_bias": ["_bias"],
    "diff": ["_weight", ""],
    "diff_b": ["_bias"],
    "diff_m": ["_modulation", "_scale_shift_table", ""],
}
_REPEATED = "repeat layers that it also has under other names, wholly or in part, and are left out"
_MISFIT = "were made for a layer of another size, and are unused"


class Match(NamedTuple):
    layer: Layer
    kind: str  # a method, or a plain delta's role
    place: Place

    @property
    def keys(self) -> list[str]:
        keys = self.layer.keys
        return [keys[self.kind]] if self.kind in _PLAIN else [key for role, key in keys.items() if role not in _PLAIN]

    @property
    def precedence(self) -> tuple[int, int, bool]:
        """As in diffusers: split layers before fused ones, and its own names before the authors'."""
        return self.place.rows, self.place.naming, not self.layer.name.startswith("transformer.")

    def repeats(self, other: "Match") -> bool:
        is_alike = (self.kind in METHODS) == (other.kind in METHODS)
        return is_alike and self.layer is not other.layer and self.place.overlaps(other.place)


class LoraFile:
    """A file's tensors, grouped by layer. It keeps account of what becomes of each."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self._stored = read_headers([file])
        self.layers = layers_of(self._stored, file)
        for key, tensor in self._stored.items():
            if not tensor.readable:
                raise InputError(f"{key} in {file} is {tensor.kind}, which is not a floating-point type")
        ranks = {rank for layer in self.layers if (rank := rank_of(layer, self._stored))}
        self._configs = read_configs(file, ranks, self.layers)
        self._values: dict[str, Tensor] = {}
        self.unused = set(self._stored)
        self.reasons: dict[str, str] = {}  # why a tensor that matches a layer was not applied to it
        self.has_taken_alpha = False  # whether some layer had a use for an alpha that was given

    def drop_shared_prefix(self) -> str:
        """Takes off a first word that all layers have, where none names a network. Returns it, or nothing."""
        words = {layer.path.partition(".")[0] for layer in self.layers}
        if len(words) != 1 or any(layer.owner or "." not in layer.path for layer in self.layers):
            return ""
        prefix = words.pop() + "."
        if prefix[:-1].isdigit():
            return ""
        self.layers = [
            Layer(layer.name, *without_prefixes(layer.path.removeprefix(prefix)), layer.keys) for layer in self.layers
        ]
        return prefix

    def deltas(
        self, layers: Sequence[Layer], places: Places, scale: float, alpha: float | None
    ) -> dict[str, list[Delta]]:
        """By our parameter names. `alpha` serves the layers that have no tensor for it."""
        matches = [match for layer in layers for match in self._matches(layer, places)]
        taken: dict[str, list[Match]] = {}
        changes: dict[str, list[Delta]] = {}
        for match in sorted(matches, key=lambda match: match.precedence):
            name = match.place.weight.names[0]
            if any(map(match.repeats, taken.get(name, ()))):
                self.reasons |= dict.fromkeys(match.keys, _REPEATED)
                continue
            try:
                delta = self._delta(match, scale, alpha)
            except MisfitError:
                # Wan's text-to-video and image-to-video models share LoRAs, and differ in their input channels.
                if name != "patch_embedding.weight" and not match.layer.is_for_text:
                    raise
                self.reasons |= dict.fromkeys(match.keys, _MISFIT)
                continue
            taken.setdefault(name, []).append(match)
            changes.setdefault(name, []).append(delta)
        return changes

    def _matches(self, layer: Layer, places: Places) -> Iterator[Match]:
        methods = [method for method, roles in METHODS.items() if any(role in layer.keys for role in roles)]
        if len(methods) > 1:
            raise InputError(f"{self.file} holds more than one adapter for {layer.name}")
        for kind in (*methods, *(role for role in _PLAIN if role in layer.keys)):
            if place := places.find(layer.path, _PLAIN.get(kind, ["_weight"])):
                yield Match(layer, kind, place)

    def _delta(self, match: Match, scale: float, alpha: float | None) -> Delta:
        layer, kind, place = match
        tensors = LayerTensors(layer, place, self._stored, self._values)
        matrix = tensors.matrix(kind)
        strength = 1.0 if kind.startswith("diff") else self._strength(layer, tensors, alpha)
        delta = Delta(place.spans, scale * strength, matrix)
        # Each spelling of DoRA is scaled as by the loader that reads it: PEFT scales the change inside the
        # normalisation, and ComfyUI moves the weight part of the way.
        if kind in METHODS and "magnitude" in layer.keys:
            delta = delta._replace(dora=Dora(tensors.magnitudes("magnitude")))
        elif kind in METHODS and "dora_scale" in layer.keys:
            delta = delta._replace(factor=strength, dora=Dora(tensors.magnitudes("dora_scale"), scale))
        self.unused -= tensors.used
        return delta

    def _strength(self, layer: Layer, tensors: LayerTensors, alpha: float | None) -> float:
        rank = rank_of(layer, self._stored)
        if "alpha" in layer.keys:
            tensors.used.add(layer.keys["alpha"])
            # LyCORIS does not scale a LoKr of two whole factors, whatever alpha it saves.
            return tensors.number("alpha") / rank if rank else 1.0
        strength = self._configs.get(layer.owner, self._configs[""]).strength(layer, rank, alpha)
        if strength is None:
            return 1.0
        if not math.isfinite(strength):
            raise InputError(f"the alpha stored for {layer.name} in {self.file} is not finite")
        self.has_taken_alpha |= alpha is not None
        return strength
