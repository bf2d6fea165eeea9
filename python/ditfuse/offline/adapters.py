"""SGLang Diffusion's way with LoRAs: each has a nickname, and each transformer has its own set."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import InputError, listed
from ..options import parse_value
from ..options.parsers import nonblank, several
from ..runtime.loras import LoraChoice
from ..runtime.pipeline import Pipeline


class Adapter(NamedTuple):
    nickname: str
    choice: LoraChoice
    is_merged: bool = True


class Adapters:
    """A call that fails changes nothing."""

    def __init__(self, pipeline: Pipeline, nicknames: Sequence[str]) -> None:
        """Those are for the LoRAs that the pipeline was loaded with. Any others are called by their paths."""
        self._pipeline = pipeline
        names = [*nicknames, *(choice.path for choice in pipeline.loras[len(nicknames) :])]
        self._adapters = [Adapter(*pair) for pair in zip(names, pipeline.loras, strict=False)]
        self._paths = {adapter.nickname: adapter.choice.path for adapter in self._adapters}
        specs = getattr(pipeline.family, "components", ())
        self._transformers = [spec.name for spec in specs if spec.role == "expert"] or ["transformer"]

    def set(self, nicknames: Any, paths: Any, targets: Any, strengths: Any, alphas: Any) -> None:
        names = parse_value("lora_nickname", several(nonblank), nicknames)
        given = {"lora_path": paths, "target": targets, "strength": strengths, "lora_alpha": alphas}
        columns = [_one_for_each(name, value, len(names)) for name, value in given.items()]
        new = []
        for nickname, path, target, strength, alpha in zip(names, *columns, strict=True):
            if path is None and nickname not in self._paths:
                known = listed(self._paths) or "none"
                raise InputError(f"no LoRA is called {nickname!r}, so give its lora_path; loaded: {known}")
            path = self._paths[nickname] if path is None else parse_value("lora_path", nonblank, path)
            new.append(Adapter(nickname, LoraChoice(path, strength, parse_value("target", nonblank, target), alpha)))
        kept = self._adapters
        for adapter in new:
            kept = self._split(kept, adapter.choice.target)[1]
        self._apply([*kept, *new])
        self._paths |= {adapter.nickname: adapter.choice.path for adapter in new}

    def merge(self, target: str, strength: float) -> None:
        chosen, others = self._split(self._adapters, self._checked(target))
        if not chosen:
            raise InputError(f"no LoRA has been set for {target}; call set_lora first")
        self._apply([*others, *(Adapter(each.nickname, each.choice._replace(scale=strength)) for each in chosen)])

    def unmerge(self, target: str) -> None:
        chosen, others = self._split(self._adapters, self._checked(target))
        self._apply([*others, *(adapter._replace(is_merged=False) for adapter in chosen)])

    def status(self) -> dict[str, Any]:
        active = {}
        for name in self._transformers:
            if merged := [adapter for adapter in self._split(self._adapters, name)[0] if adapter.is_merged]:
                nicknames = [adapter.nickname for adapter in merged]
                strengths = [float(adapter.choice.scale) for adapter in merged]
                first = {"nickname": ",".join(nicknames), "path": merged[0].choice.path, "strength": strengths[0]}
                lists = {"nicknames": nicknames, "strengths": strengths}
                active[name] = [{**first, **lists, "merged": True, "mode": "merged"}]
        loaded = [{"nickname": nickname, "path": path} for nickname, path in self._paths.items()]
        return {"loaded_adapters": loaded, "active": active}

    def _checked(self, target: str) -> str:
        targets = dict.fromkeys(["all", *self._transformers, *(adapter.choice.target for adapter in self._adapters)])
        if target not in list(targets):
            raise InputError(f"target must be one of {', '.join(targets)}")
        return target

    def _split(self, adapters: Sequence[Adapter], target: str) -> tuple[list[Adapter], list[Adapter]]:
        """Those that are on the target, and the others. One that is on both experts has a part in each."""
        parts = []
        for adapter in adapters:
            if adapter.choice.target == "all" and target in self._transformers and len(self._transformers) > 1:
                choices = (adapter.choice._replace(target=name) for name in self._transformers)
                parts += [adapter._replace(choice=choice) for choice in choices]
            else:
                parts.append(adapter)
        covered = {target, "all"} if target in self._transformers else {target}
        chosen = [part for part in parts if target == "all" or part.choice.target in covered]
        return chosen, [part for part in parts if part not in chosen]

    def _apply(self, adapters: list[Adapter]) -> None:
        choices = [adapter.choice for adapter in adapters if adapter.is_merged]
        if not choices:
            self._pipeline.remove_lora()
        else:
            paths, scales, targets, alphas = zip(*choices, strict=True)
            self._pipeline.set_lora(paths, scales, targets, alphas)
        self._adapters = adapters


def _one_for_each(name: str, value: Any, count: int) -> Sequence[Any]:
    values = value if isinstance(value, (list, tuple)) else [value] * count
    if len(values) != count:
        raise InputError(f"{name} has {len(values)} values for {count} nickname(s)")
    return values
