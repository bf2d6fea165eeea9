"""Which LoRA files go on which of a pipeline's transformers, and how strongly."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError, listed, note
from ..io.checkpoint import single_file
from ..io.lora import LoraFile, places_of
from ..io.weight import Delta
from ..options import FileOptions
from .component import Component, Deltas


class LoraChoice(NamedTuple):
    path: str  # as it was given
    scale: float
    target: str  # a transformer's name, or all
    alpha: float | None


# Each choice with its file, which no change of the current folder can move.
Selection = Sequence[tuple[LoraChoice, Path]]


@dataclasses.dataclass(frozen=True, eq=False)
class Loras:
    """LoRAs that have been read, as the changes to each transformer."""

    choices: tuple[LoraChoice, ...] = ()
    deltas: Mapping[str, Deltas] = dataclasses.field(default_factory=dict)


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


def read(selection: Selection, dits: Sequence[Component]) -> Loras:
    """Reads and checks every file, and changes nothing."""
    places = {dit: places_of(dit.weights, dit.module.load_spec.key_maps) for dit in dits}
    deltas: dict[str, dict[str, list[Delta]]] = {}
    for (path, scale, target, alpha), file in selection:
        # Where there are experts, they are what people train LoRAs for.
        usual = [dit for dit in dits if dit.spec.role == "expert"] or dits
        targets = usual if target == "all" else [dit for dit in dits if dit.spec.name == target]
        if not targets:
            names = ", ".join(dit.spec.name for dit in dits)
            raise InputError(f"--lora-target is {target!r}; it must be one of all, {names}")
        lora = LoraFile(file, alpha)
        found = {dit.spec.name: lora.deltas(places[dit], dit.spec.name, scale) for dit in targets}
        if not any(found.values()):
            raise InputError(f"nothing in {path} matches a layer of this model; it has {listed(lora.unused, 3)}")
        if lora.unused:
            note(f"{len(lora.unused)} tensor(s) of {path} match no layer, and are unused: {listed(lora.unused, 20)}")
        for component, changes in found.items() if scale else ():
            for name, added in changes.items():
                deltas.setdefault(component, {}).setdefault(name, []).extend(added)
    return Loras(tuple(choice for choice, _ in selection), deltas)
