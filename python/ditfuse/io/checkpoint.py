"""Finds a model's files: a pipeline's folder, and single files that replace its parts. On disk or on the Hub."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, first_line, listed
from .tensors import SUFFIXES
from .text import read_mapping

DEMO = Path(__file__).parents[1] / "demo"
_INDEX = "model_index.json"
_WEIGHT_STEMS = ("diffusion_pytorch_model", "model")


class Part(NamedTuple):
    """One network's files."""

    label: str
    config: dict[str, Any]
    files: Callable[[], list[Path]]  # may download
    replaces: bool = False  # Then the config may be another's or incomplete, and the weights' shapes overrule it.


class Checkpoint:
    """A folder of a model. From the Hub, configs come first and weights only when asked for."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source = os.fspath(source)
        self.folder = DEMO if source == "demo" else Path(self.source).expanduser().absolute()
        self._revision = revision
        self._from_hub = not os.path.exists(self.folder)
        if self._from_hub:
            if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", self.source) or self.source.lower().endswith(SUFFIXES):
                raise InputError(f"{self.source} does not exist; give a pipeline folder, a Hub id (owner/name) or demo")
            self.download(_INDEX, "config.json", "*/config.json", "*.safetensors.index.json", "scheduler/*.json")
            # The folder is named after its commit. Later files must come from the same one.
            self._revision = self.folder.name
        elif revision is not None:
            raise InputError(f"a revision applies only to a Hub id, and {self.source} is on this machine")

    @functools.cached_property
    def index(self) -> dict[str, Any]:
        """Its model_index.json, or nothing."""
        return read_mapping(self.folder / _INDEX) if (self.folder / _INDEX).is_file() else {}

    def config(self, component: str, name: str = "config.json") -> dict[str, Any]:
        return read_mapping(self.folder / component / name)

    def whole_folder(self, component: str) -> Path:
        """For a component that is only small files, such as a tokenizer."""
        self.download(f"{component}/*")
        if not (self.folder / component).is_dir():
            raise InputError(f"{self.source} has no {component} folder")
        return self.folder / component

    def weight_files(self, component: str) -> list[Path]:
        folder = self.folder / component
        for stem in _WEIGHT_STEMS:
            if (index := folder / f"{stem}.safetensors.index.json").exists():
                shards = _shard_names(index)
                self.download(*(Path(component, shard).as_posix() for shard in shards))
                return [folder / shard for shard in shards]
        names = [f"{stem}.safetensors" for stem in _WEIGHT_STEMS]
        self.download(*(Path(component, name).as_posix() for name in names))
        for name in names:
            if (folder / name).exists():
                return [folder / name]
        raise InputError(f"{folder} has no {' or '.join(names)}, and no index of shards; only safetensors are read")

    def part(self, component: str, replacement: str | None = None) -> Part:
        """`replacement` is a single file, or a folder that holds the component or is it."""
        if replacement is None:
            return Part(str(self.folder / component), self.config(component), lambda: self.weight_files(component))
        if replacement.lower().endswith(SUFFIXES) or os.path.isfile(os.path.expanduser(replacement)):
            file = single_file(replacement)
            return Part(str(file), self.config(component), lambda: [file], replaces=True)
        other = Checkpoint(replacement)
        return other.part(component if (other.folder / component).is_dir() else "")._replace(replaces=True)

    def download(self, *patterns: str) -> None:
        if self._from_hub:
            self.folder = _snapshot(self.source, self._revision, list(patterns))


def single_file(source: str) -> Path:
    """A file, a folder that has one file of weights, or either on the Hub: owner/name[/path]."""
    path = Path(source).expanduser().absolute()
    if not os.path.exists(path):
        repo = "/".join(source.split("/")[:2])
        inside = "/".join(source.split("/")[2:])
        on_hub = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", repo) and not repo.lower().endswith(SUFFIXES)
        if not on_hub or os.path.exists(source.split("/")[0]) or ".." in inside.split("/"):
            raise InputError(f"{source} does not exist; give a file, or one on the Hub as owner/name/file")
        if not inside:
            names = _from_hub(repo, "list_repo_files")
            inside = _only([name for name in names if name.lower().endswith(SUFFIXES)], source)
        path = _snapshot(repo, None, [re.sub(r"([*?[])", r"[\1]", inside), "adapter_config.json"]) / inside
        if not path.is_file():
            raise InputError(f"{repo} on the Hub has no {inside}")
    if path.is_dir():
        path /= _only([file.name for file in path.iterdir() if file.suffix.lower() in SUFFIXES], source)
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{source} is not in a supported format; its name must end in {', '.join(SUFFIXES)}")
    return path


def _only(files: list[str], source: str) -> str:
    files = [name for name in files if name.endswith(".safetensors")] or files
    if len(files) != 1:
        raise InputError(f"{source} has {len(files)} files of weights; name one: {listed(files, 8)}".rstrip(": "))
    return files[0]


def _snapshot(repo: str, revision: str | None, patterns: list[str]) -> Path:
    return Path(_from_hub(repo, "snapshot_download", revision=revision, allow_patterns=patterns)).absolute()


def _from_hub(repo: str, function: str, **arguments: Any) -> Any:
    import huggingface_hub

    try:
        return getattr(huggingface_hub, function)(repo, **arguments)
    except Exception as error:  # The Hub client's errors share no base class with its HTTP library's.
        raise InputError(f"{repo} is not a folder here, and the Hub did not supply it: {first_line(error)}") from None


def _shard_names(index: Path) -> list[str]:
    shards = read_mapping(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise InputError(f"{index} must have a weight_map from tensor names to files in its own folder")
    return sorted(set(shards.values()))
