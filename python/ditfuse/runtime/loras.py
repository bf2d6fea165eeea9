"""Which LoRA files go on which of a pipeline's networks, and how strongly."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..errors import InputError, listed, note
from ..io.checkpoint import single_file
from ..io.deltas import Delta
from ..io.lora import LoraFile
from ..io.lora.names import Layer
from ..io.lora.places import Places
from ..options import FileOptions
from .component import Component, ComponentSpec, Deltas


class LoraChoice(NamedTuple):
    path: str  # as it was given
    scale: float
    target: str  # a network's name, or all
    alpha: float | None


# Each choice with its file, which no change of the current folder can move.
Selection = Sequence[tuple[LoraChoice, Path]]


@dataclasses.dataclass(frozen=True, eq=False)
class Loras:
    """LoRAs that have been read, as the changes to each network."""

    choices: tuple[LoraChoice, ...] = ()
    deltas: Mapping[str, Deltas] = dataclasses.field(default_factory=dict)
    text_digest: str = ""  # of the changes to text encoders, on which a prompt's encoding depends


def select(options: FileOptions) -> Selection:
    """One value of a setting serves every file."""
    paths = options.lora_path or ()
    columns = []
    for name, default in (("scale", 1.0), ("target", "all"), ("alpha", None)):
        values = getattr(options, f"lora_{name}") or (default,)
        if not paths and set(values) != {default}:
            raise InputError(f"--lora-{name} needs --lora-path")
        if paths and len(values) not in (1, len(paths)):
            raise InputError(f"--lora-{name} has {len(values)} values for {len(paths)} file(s); give 1 or one for each")
        columns.append(values * len(paths))
    return [(LoraChoice(*row), single_file(row[0])) for row in zip(paths, *columns, strict=False)]


def read(selection: Selection, specs: Sequence[ComponentSpec], opened: Callable[[ComponentSpec], Component]) -> Loras:
    """Reads and checks every file, and changes nothing. Only networks that a file has layers for are opened."""

    @functools.cache
    def places(spec: ComponentSpec) -> Places:
        component = opened(spec)
        return Places(component.weights, component.module.load_spec.key_maps)

    networks = [spec for spec in specs if spec.is_dit or spec.name.startswith("text_encoder")]
    files: dict[Path, LoraFile] = {}  # One may be given several times, for different networks.
    deltas: dict[str, dict[str, list[Delta]]] = {}
    for choice, file in selection:
        if choice.target not in (targets := ["all", *(spec.name for spec in networks)]):
            raise InputError(f"--lora-target is {choice.target!r}; it must be one of {', '.join(targets)}")
        if file not in files:
            files[file] = LoraFile(file)
        found = _deltas_of(files[file], choice, networks, places)
        for network, changes in found.items() if choice.scale else ():
            for name, added in changes.items():
                deltas.setdefault(network, {}).setdefault(name, []).extend(added)
    for file, lora in files.items():
        _note_what_is_left(lora, [choice for choice, its_file in selection if its_file == file])
    text = {name: changes for name, changes in deltas.items() if name.startswith("text_encoder")}
    return Loras(tuple(choice for choice, _ in selection), deltas, _digest(text) if text else "")


def _deltas_of(
    lora: LoraFile, choice: LoraChoice, networks: Sequence[ComponentSpec], places: Callable[[ComponentSpec], Places]
) -> dict[str, Deltas]:
    prefix = ""
    while True:
        shares = _shares(lora.layers, choice.target, networks)
        found = {spec: lora.deltas(layers, places(spec), choice.scale, choice.alpha) for spec, layers in shares.items()}
        # Models share text encoders, so a file fits only if its layers for a transformer do.
        deciding = [spec for spec in found if spec.is_dit] or found
        if any(found[spec] for spec in deciding):
            break
        if not (word := lora.drop_shared_prefix()):
            where = "this model" if choice.target == "all" else choice.target
            where = f"{where}'s transformer" if any(found.values()) else where
            raise InputError(f"nothing in {choice.path} matches a layer of {where}; it has {listed(lora.unused, 3)}")
        prefix += word
    if prefix:
        note(f"the layers under {prefix}* in {choice.path} are taken to be this model's")
    return {spec.name: changes for spec, changes in found.items() if changes}


def _shares(
    layers: Sequence[Layer], target: str, networks: Sequence[ComponentSpec]
) -> dict[ComponentSpec, list[Layer]]:
    """The layers that are meant for each network."""
    dits = [spec for spec in networks if spec.is_dit]
    # Where there are experts, they are what people train LoRAs for.
    usual = [spec for spec in dits if spec.role == "expert"] or dits
    has_second = any(layer.owner == "transformer_2" for layer in layers)
    has_text = any(layer.is_for_text for layer in layers)
    shares = {}
    for spec in networks if target == "all" else [spec for spec in networks if spec.name == target]:
        own = f"transformer_{usual.index(spec) + 1}" if spec in usual else spec.name
        # FLUX.1's two encoders have no layer's name in common, and not every prefix tells them apart.
        owners = {own} if spec.is_dit else {own, "text_encoder"}
        takes_unnamed = spec in usual or (spec.name == target and (spec.is_dit or not has_text))
        if takes_unnamed and not (has_second and own == "transformer_2"):
            owners.add("")
        if its_layers := [layer for layer in layers if layer.owner in owners]:
            shares[spec] = its_layers
    return shares


def _note_what_is_left(lora: LoraFile, choices: Sequence[LoraChoice]) -> None:
    path = choices[0].path
    targets = dict.fromkeys(choice.target for choice in choices)
    where = "" if "all" in targets else f" of {' or '.join(targets)}"
    left: dict[str, list[str]] = {}
    for key in sorted(lora.unused):
        left.setdefault(lora.reasons.get(key, f"match no layer{where}, and are unused"), []).append(key)
    for reason, keys in left.items():
        note(f"{len(keys)} tensor(s) of {path} {reason}: {listed(keys, 20)}")
    if any(choice.alpha is not None for choice in choices) and not lora.has_taken_alpha:
        note(f"--lora-alpha has no effect on {path}, whose layers have their own alpha or need none; use --lora-scale")


def _digest(deltas: Mapping[str, Deltas]) -> str:
    def of_tensor(tensor: Tensor) -> tuple[str, ...]:
        values = tensor.flatten().view(torch.uint8).numpy()
        return str(tensor.dtype), str(tensor.shape), hashlib.sha256(values.data).hexdigest()

    return hashlib.sha256(repr(tree_map_only(Tensor, of_tensor, deltas)).encode()).hexdigest()
