"""LoRAs that clients choose by name, from the one folder that the operator offers."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError, listed, suggestion
from ..options import parse_value
from ..options.parsers import nonblank, number, several
from ..runtime.pipeline import Pipeline
from .bodies import refuse_unknown
from .errors import ApiError, invalid
from .worker import Task

MAX_LORAS = 8
_SETTINGS = {"strength": number(-100, 100), "target": nonblank, "lora_alpha": number(0, 1e6)}


class LoraRegistry:
    def __init__(self, pipeline: Pipeline, folder: Path | None) -> None:
        self._pipeline = pipeline
        self._folder = folder and folder.resolve()
        self._nicknames: dict[str, str] = {}  # by path, for those in use

    def _files(self) -> dict[str, Path]:
        """A client's text is only ever a key of this table, never a part of a path."""
        found = sorted(self._folder.glob("*.safetensors")) if self._folder else []
        return {file.name: file for file in found if file.is_file()}

    def listing(self) -> dict[str, Any]:
        active = [
            {
                "lora_nickname": self._nicknames.get(path, Path(path).stem),
                "lora_path": Path(path).name,
                "strength": scale,
                "target": target,
                "lora_alpha": alpha,
            }
            for path, scale, target, alpha in self._pipeline.loras
        ]
        return {"active": active, "available": list(self._files())}

    def setting(self, fields: dict[str, Any]) -> Task:
        refuse_unknown(fields, ("lora_path", "lora_nickname", *_SETTINGS))
        if not self._folder:
            raise ApiError(403, "no_lora_dir", "this server offers no LoRAs; its operator can name a --lora-dir")
        naming = "lora_path" if "lora_path" in fields else "lora_nickname"
        names = parse_value(naming, several(nonblank), fields.get(naming, []))
        if not 1 <= len(names) <= MAX_LORAS:
            raise invalid("lora_path", f"lora_path must name 1 to {MAX_LORAS} files; see /v1/list_loras")
        files = self._files()
        paths = [str(_chosen(files, name, naming)) for name in names]
        nicknames, *settings = (
            _column(fields, name, parse, len(paths)) for name, parse in {"lora_nickname": nonblank, **_SETTINGS}.items()
        )
        return _Change(lambda: self._apply(paths, settings, nicknames or ()))

    def removing(self, fields: dict[str, Any]) -> Task:
        refuse_unknown(fields, ["target"])
        if fields.get("target", "all") != "all":
            raise invalid("target", "target must be all; to keep some LoRAs, name them to /v1/set_lora")
        return _Change(self._pipeline.remove_lora)

    def _apply(self, paths: list[str], settings: list[Any], nicknames: tuple[str, ...]) -> None:
        try:
            self._pipeline.set_lora(paths, *settings)
        except InputError as error:
            message = str(error).replace(f"{self._folder}{os.sep}", "").replace("--lora-target", "target")
            raise invalid(None, message) from None
        self._nicknames = dict(zip(paths, nicknames, strict=False))


class _Change(Task):
    """It waits in the queue, so a job runs with the LoRAs that were asked for before it."""

    def __init__(self, apply: Callable[[], None]) -> None:
        super().__init__("lora", f"lora_{id(self):x}", [])
        self._apply = apply

    def run(self, carry_on: Callable[[], None]) -> None:
        self._apply()


def _chosen(files: dict[str, Path], name: str, param: str) -> Path:
    if file := files.get(name) or files.get(f"{name}.safetensors"):
        return file
    offered = listed(list(files), 8) if files else "none"
    message = f"there is no LoRA {name[:60]!r}{suggestion(name[:60], files)}; this server has {offered}"
    raise ApiError(404, "lora_not_found", message, param)


def _column(fields: dict[str, Any], name: str, parse: Callable[[Any], Any], files: int) -> Any:
    values = parse_value(name, several(parse), fields[name]) if name in fields else None
    if values is not None and len(values) not in (1, files):
        raise invalid(name, f"{name} has {len(values)} values for {files} file(s); give 1 or one for each")
    return values
