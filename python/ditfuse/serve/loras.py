"""LoRAs that clients choose by name, for one job or for all, from the one folder that the operator offers."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, listed, note, notes_to, suggestion
from ..io.checkpoint import single_file
from ..runtime.pipeline import Pipeline
from .errors import ApiError, invalid
from .schemas import MAX_LORAS
from .worker import Task

_FIELDS = {"--lora-target": "target", "--lora-scale": "strength", "--lora-alpha": "lora_alpha"}


class LoraFile(NamedTuple):
    path: str
    strength: float = 1.0
    target: str = "all"
    alpha: float | None = None

    def shown(self) -> dict[str, Any]:
        """As a request would name it."""
        aimed = {} if self.target == "all" else {"target": self.target}
        alpha = {} if self.alpha is None else {"lora_alpha": self.alpha}
        return {"name": Path(self.path).name.removesuffix(".safetensors"), "strength": self.strength, **aimed, **alpha}


class _Selection(NamedTuple):
    """LoRAs, and the state of their files at one moment."""

    loras: tuple[LoraFile, ...]
    stamps: tuple[Any, ...]

    @staticmethod
    def now(loras: Sequence[LoraFile]) -> "_Selection":
        return _Selection(tuple(loras), tuple(_stamp(lora.path) for lora in loras))


class LoraRegistry:
    """A job's own LoRAs stay merged until a job needs others, so a run of jobs with the same ones merges once."""

    def __init__(self, pipeline: Pipeline, folder: Path | None) -> None:
        self._pipeline = pipeline
        self._folder = folder and folder.resolve()
        self._usual = _Selection.now([LoraFile(*choice) for choice in pipeline.loras])  # for jobs that name none
        self._merged = self._usual
        self._merge_notes: list[str] = []
        self._last_set = self._usual.loras  # It outlasts an unmerge.
        self._nicknames: dict[str, str] = {}  # by path

    def _files(self) -> dict[str, Path]:
        """A client's text is only ever a key of this table, never a part of a path."""
        found = sorted(self._folder.glob("*.safetensors")) if self._folder else []
        return {file.name: file for file in found if file.is_file()}

    def _paths(self, names: Sequence[str], param: str) -> list[str]:
        if names and not self._folder:
            raise ApiError(403, "no_lora_dir", "this server offers no LoRAs; its operator can name a --lora-dir", param)
        files = self._files()
        for name in names:
            if not _find(files, name):
                offered = listed(list(files), 8) if files else "none"
                message = f"there is no LoRA {name[:60]!r}{suggestion(name[:60], files)}; this server has {offered}"
                raise ApiError(404, "lora_not_found", message, param)
        return [str(_find(files, name)) for name in names]

    @property
    def usual(self) -> tuple[LoraFile, ...]:
        return self._usual.loras

    def is_offered(self, lora: LoraFile) -> bool:
        """Whether a job's `lora` field could ask for it."""
        file = self._files().get(Path(lora.path).name)
        return lora.alpha is None and file is not None and file.resolve() == Path(lora.path).resolve()

    def listing(self) -> dict[str, Any]:
        def nickname(lora: LoraFile) -> str:
            return self._nicknames.get(lora.path, Path(lora.path).stem)

        active = [
            {
                "lora_nickname": nickname(lora),
                "lora_path": Path(lora.path).name,
                "strength": lora.strength,
                "target": lora.target,
                "lora_alpha": lora.alpha,
            }
            for lora in self._usual.loras
        ]
        loaded = [{"nickname": nickname(lora), "path": Path(lora.path).name} for lora in self._last_set]
        return {"active": active, "loaded_adapters": loaded, "available": list(self._files())}

    def requested(self, items: Sequence[Any]) -> tuple[LoraFile, ...]:
        """From a job's `lora` field."""
        if not all(item.path or item.name for item in items):
            raise invalid("lora", "each LoRA needs a name; see /v1/list_loras", "missing_required_parameter")
        paths = self._paths([item.path or item.name for item in items], "lora")
        loras = []
        for item, path in zip(items, paths, strict=True):
            if item.path and item.name and str(_find(self._files(), item.name) or path) != path:
                raise invalid("lora", f"the name {item.name!r} and the path {item.path!r} are two LoRAs; give one")
            if item.strength is not None and item.scale is not None:
                raise invalid("lora", "give either strength or scale")
            strength = next(value for value in (item.strength, item.scale, 1.0) if value is not None)
            loras.append(LoraFile(path, strength, item.target or "all"))
        return tuple(loras)

    def setting(self, given: dict[str, Any]) -> Task:
        naming = "lora_path" if "lora_path" in given else "lora_nickname"
        names = given.get(naming, ())
        if not 1 <= len(names) <= MAX_LORAS:
            raise invalid("lora_path", f"lora_path must name 1 to {MAX_LORAS} files; see /v1/list_loras")
        paths = self._paths(names, naming)

        def column(name: str, default: Any) -> Sequence[Any]:
            values = given.get(name, (default,))
            if len(values) not in (1, len(paths)):
                raise invalid(name, f"{name} has {len(values)} values for {len(paths)} file(s); give 1 or one for each")
            return values * (len(paths) // len(values))

        loras = list(map(LoraFile, paths, column("strength", 1.0), column("target", "all"), column("lora_alpha", None)))
        nicknames = {path: name for path, name in zip(paths, column("lora_nickname", None), strict=True) if name}

        def apply() -> None:
            self._make_usual(loras)
            self._nicknames = nicknames

        return _Change(apply)

    def unmerging(self, given: dict[str, Any]) -> Task:
        return _Change(lambda: self._make_usual([]))

    def merging(self, given: dict[str, Any]) -> Task:
        """As in SGLang, the LoRAs that were last set come back, all at this strength."""

        def apply() -> None:
            if not self._last_set:
                raise ApiError(409, "no_lora", "no LoRA has been set, so there is none to merge; see /v1/set_lora")
            self._make_usual([lora._replace(strength=given.get("strength", 1.0)) for lora in self._last_set])

        return _Change(apply)

    # The rest runs in the worker's thread.

    def merge_for_job(self, own: Sequence[LoraFile] | None) -> None:
        wanted = self._usual if own is None else _Selection.now(own)
        if wanted != self._merged:
            if self._usual in (wanted, self._merged):
                self._check_usual_files()
            self._merge(wanted, None if own is None else "lora")
        for message in self._merge_notes if own else ():
            note(message)

    def _check_usual_files(self) -> None:
        """They are read again after another job's have been merged, and must then be the same."""
        for lora, stamp in zip(*self._usual, strict=True):
            if _stamp(lora.path) != stamp:
                name = Path(lora.path).name
                message = f"the server's LoRA {name} has changed on disk since it was set; set it again, or unmerge it"
                raise ApiError(409, "lora_changed", message)

    def _make_usual(self, loras: Sequence[LoraFile]) -> None:
        self._merge(_Selection.now(loras), None)
        self._usual = self._merged
        self._last_set = self._usual.loras or self._last_set
        for message in self._merge_notes:
            note(message)

    def _merge(self, selection: _Selection, param: str | None) -> None:
        noted: list[str] = []
        try:
            with notes_to(noted.append):
                if selection.loras:
                    paths, strengths, targets, alphas = zip(*selection.loras, strict=True)
                    self._pipeline.set_lora(paths, strengths, targets, None if None in alphas else alphas)
                else:
                    self._pipeline.remove_lora()
        except InputError as error:
            raise invalid(param, self._for_clients(str(error))) from None
        self._merged = selection
        self._merge_notes = list(map(self._for_clients, noted))

    def _for_clients(self, message: str) -> str:
        for flag, field in _FIELDS.items():
            message = message.replace(flag, field)
        return message.replace(f"{self._folder}{os.sep}", "")


class _Change(Task):
    """It waits in the queue, so a job runs with the LoRAs that were asked for before it."""

    def __init__(self, apply: Callable[[], None]) -> None:
        super().__init__("lora", f"lora_{id(self):x}", [])
        self._apply = apply

    def run(self, carry_on: Callable[[], None]) -> None:
        self._apply()


def _find(files: dict[str, Path], name: str) -> Path | None:
    return files.get(name) or files.get(f"{name}.safetensors")


def _stamp(path: str) -> tuple[int, int, int] | None:
    try:
        status = single_file(path).stat()
    except (InputError, OSError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
