"""Which LoRA files go on which of a pipeline's transformers, and how strongly."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import DitfuseWarning, InputError
from ..io.checkpoint import single_file
from ..io.lora import Lora
from ..io.names import listed
from ..io.weights import Delta
from .component import Component


class Choice(NamedTuple):
    path: str
    scale: float
    target: str  # a transformer's name, or all
    alpha: float | None


def choices(paths: Sequence[str] | None, *settings: Sequence[Any] | None) -> tuple[Choice, ...]:
    """From the paths, scales, targets and alphas. One value of a setting serves every file."""
    columns = []
    for name, default, values in zip(("scale", "target", "alpha"), (1.0, "all", None), settings, strict=True):
        if not paths and values and set(values) != {default}:
            raise InputError(f"--lora-{name} needs --lora-path")
        if paths and values and len(values) not in (1, len(paths)):
            raise InputError(f"--lora-{name} has {len(values)} values for {len(paths)} file(s); give 1 or one for each")
        columns.append(list(values or [default]) * len(paths or ()))
    return tuple(Choice(*row) for row in zip(paths or (), *columns, strict=False))


def resolve(chosen: Sequence[Choice], components: Sequence[Component]) -> dict[Component, dict[str, list[Delta]]]:
    """The changes to each transformer. Reads and checks every file, and changes nothing."""
    deltas: dict[Component, dict[str, list[Delta]]] = {c: {} for c in components if c.is_dit}
    for path, scale, target, alpha in chosen:
        # Where there are experts, they are what people train LoRAs for.
        usual = [c for c in deltas if c.role == "expert"] or list(deltas)
        targets = usual if target == "all" else [c for c in deltas if c.name == target]
        if not targets:
            raise InputError(f"--lora-target is {target!r}; it must be one of all, {', '.join(c.name for c in deltas)}")
        lora, matched = Lora(single_file(path), alpha), False
        for component in targets:
            for name, changes in lora.deltas(component.outline, component.name, scale).items():
                matched = True
                if scale:
                    deltas[component].setdefault(name, []).extend(changes)
        if not matched:
            raise InputError(f"nothing in {path} matches a layer of this model; it has {listed(lora.unused, 3)}")
        if lora.unused:
            message = (
                f"{len(lora.unused)} tensor(s) of {path} match no layer, and are unused: {listed(lora.unused, 20)}"
            )
            warnings.warn(message, DitfuseWarning, 2)
    return deltas
