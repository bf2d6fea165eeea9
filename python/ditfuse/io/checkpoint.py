"""A pipeline in the diffusers layout, from a folder or the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from .text import read_mapping

DEMO = Path(__file__).parents[1] / "demo"
_INDEX = "model_index.json"
_WEIGHT_STEMS = ("diffusion_pytorch_model", "model")


class Checkpoint:
    """From the Hub, configs come first and each component's weights only when asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source = os.fspath(source)
        self.folder = DEMO if source == "demo" else Path(self.source).expanduser()
        self._revision, self._from_hub = revision, not os.path.exists(self.folder)
        if self._from_hub:
            if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.source):
                raise InputError(f"{self.source} does not exist; give a pipeline folder, a Hub id (owner/name) or demo")
            self._download(_INDEX, "*/config.json", "*/*.safetensors.index.json", "scheduler/*.json")
            # The folder is named after its commit. Later files must come from the same one.
            self._revision = self.folder.name
        elif revision is not None:
            raise InputError(f"a revision applies only to a Hub id, and {self.source} is on this machine")
        if not (self.folder / _INDEX).is_file():
            hint = "give the top folder of a pipeline in the diffusers layout (for Wan, one named ...-Diffusers)"
            raise InputError(f"{self.source} is not a pipeline: it has no {_INDEX}; {hint}")
        self.index = read_mapping(self.folder / _INDEX)

    def config(self, component: str, name: str = "config.json") -> dict[str, Any]:
        return read_mapping(self.folder / component / name)

    def whole_folder(self, component: str) -> Path:
        """For a component that is only small files, such as a tokenizer."""
        self._download(f"{component}/*")
        if not (self.folder / component).is_dir():
            raise InputError(f"{self.source} has no {component} folder")
        return self.folder / component

    def weight_files(self, component: str) -> list[Path]:
        folder = self.folder / component
        for stem in _WEIGHT_STEMS:
            if (index := folder / f"{stem}.safetensors.index.json").exists():
                shards = _shard_names(index)
                self._download(*(f"{component}/{shard}" for shard in shards))
                return [folder / shard for shard in shards]
        names = [f"{stem}.safetensors" for stem in _WEIGHT_STEMS]
        self._download(*(f"{component}/{name}" for name in names))
        for name in names:
            if (folder / name).exists():
                return [folder / name]
        raise InputError(f"{folder} has no {' or '.join(names)}, and no index of shards; only safetensors are read")

    def _download(self, *patterns: str) -> None:
        if not self._from_hub:
            return
        import huggingface_hub

        try:
            folder = huggingface_hub.snapshot_download(self.source, revision=self._revision, allow_patterns=[*patterns])
        except Exception as error:  # The Hub client's errors share no base class with its HTTP library's.
            reason = first_line(error)
            raise InputError(f"{self.source} is not a folder here, and the Hub did not supply it: {reason}") from None
        self.folder = Path(folder)


def _shard_names(index: Path) -> list[str]:
    shards = read_mapping(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise InputError(f"{index} must have a weight_map from tensor names to files in its own folder")
    return sorted(set(shards.values()))
