"""Finds a model's files: a pipeline's folder, and single files that replace its parts. On disk or on the Hub."""

import functools
import glob
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ..errors import InputError, listed, note
from . import hub
from .tensors import SUFFIXES
from .text import read_mapping

DEMO = Path(__file__).parents[1] / "demo"
_INDEX = "model_index.json"
_MODULAR_INDEX = "modular_model_index.json"
_WEIGHT_STEMS = ("diffusion_pytorch_model", "model")
# A file of weights or an index of shards. Libraries have put a variant's name in each of these three places.
_WEIGHTS = re.compile(rf"({'|'.join(_WEIGHT_STEMS)})(\.\w+)?\.safetensors((\.\w+)?\.index(\.\w+)?\.json)?")
_PRECISIONS = ("", "fp32", "bf16", "fp16")  # in order of preference; the plain files have no variant's name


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
        self._path = DEMO if source == "demo" else _absolute(self.source)
        self._repository = None
        self._inside = ""
        if not os.path.exists(self._path):
            place = hub.split_id(self.source)
            if not place or self.source.lower().endswith(SUFFIXES) or (place[1] and _starts_here(self.source)):
                raise InputError(f"{self.source} does not exist; give a pipeline folder, a Hub id (owner/name) or demo")
            self._repository = hub.Repository(place[0], revision)
            self._inside = place[1]
            if self._inside and not _names_under(self._repository, self._inside):
                raise self._repository.missing(f"folder {self._inside}")
            self.download(_INDEX, _MODULAR_INDEX, "config.json", "*/config.json", "scheduler/*.json")
        elif revision is not None:
            raise InputError(f"a revision applies only to a Hub id, and {self.source} is on this machine")

    @property
    def folder(self) -> Path:
        return self._repository.folder / self._inside if self._repository else self._path

    @functools.cached_property
    def index(self) -> dict[str, Any]:
        """Its model_index.json, or nothing."""
        return read_mapping(self.folder / _INDEX) if (self.folder / _INDEX).is_file() else {}

    @functools.cached_property
    def modular_index(self) -> dict[str, Any]:
        """The index of one of diffusers' modular pipelines, or nothing."""
        return read_mapping(self.folder / _MODULAR_INDEX) if (self.folder / _MODULAR_INDEX).is_file() else {}

    def has_folder(self, component: str) -> bool:
        return bool(self._names(component))

    def config(self, component: str, name: str = "config.json") -> dict[str, Any]:
        if self._repository and name in self._names(component) and not (self.folder / component / name).exists():
            self._download_files(component, name)
        if self._repository and not (self.folder / component / name).exists():
            raise self._missing(PurePosixPath(component, name).as_posix())
        return read_mapping(self.folder / component / name)

    def whole_folder(self, component: str) -> Path:
        """For a component that is only small files, such as a tokenizer."""
        self.download(_joined(component, "*"))
        if not (self.folder / component).is_dir():
            raise self._missing(f"{component} folder")
        return self.folder / component

    def weight_files(self, component: str) -> list[Path]:
        return self.weights(component)[1]

    def weights(self, component: str) -> tuple[str, list[Path]]:
        """The plain files if they are all there, or else the most precise variant that is, and that one's name."""
        names = self._names(component)
        candidates = sorted(filter(_WEIGHTS.fullmatch, names), key=_preference)
        if not candidates:
            usual = " or ".join(PurePosixPath(component, f"{stem}.safetensors").as_posix() for stem in _WEIGHT_STEMS)
            raise self._missing(f"{usual}, and no index of shards (only safetensors are read)")
        whole = (name for name in candidates if set(self._shards(component, name)) <= set(names))
        chosen = next(whole, candidates[0])  # If none is whole, reading it names the shard that is missing.
        variant = _variant(chosen)
        if variant and (others := {_variant(name) or "plain" for name in candidates} - {variant}):
            where = PurePosixPath(self.source, component)
            if variant not in _PRECISIONS and others - {*_PRECISIONS, "plain"}:
                raise InputError(f"{where} has only variants ({listed({variant, *others})}); keep or name one's file")
            note(f"the {variant} weights of {where} are used, and not the {listed(others)} ones")
        shards = self._shards(component, chosen)
        self._download_files(component, *shards)
        return variant, [self.folder / component / shard for shard in shards]

    def part(self, component: str, replacement: str | None = None) -> Part:
        """`replacement` is a single file, or a folder that holds the component, is it, or has one file of weights."""
        if replacement is None:
            return Part(str(self.folder / component), self.config(component), lambda: self.weight_files(component))
        if replacement.lower().endswith(SUFFIXES) or os.path.isfile(_absolute(replacement)):
            file = single_file(replacement)
        else:
            other = Checkpoint(replacement)
            inner = component if other._names(component) else ""
            names = other._names(inner)
            if any(map(_WEIGHTS.fullmatch, names)):
                config = other.config(inner) if "config.json" in names else self.config(component)
                return Part(str(other.folder / inner), config, lambda: other.weight_files(inner), replaces=True)
            if other.index and not inner:
                raise other._missing(f"{component} folder")
            file = other._only_file(inner)
        return Part(str(file), self.config(component), lambda: [file], replaces=True)

    def download(self, *patterns: str) -> None:
        if self._repository:
            self._repository.download(*(_joined(glob.escape(self._inside), pattern) for pattern in patterns))

    def _download_files(self, component: str, *names: str) -> None:
        self.download(*(glob.escape(_joined(component, name)) for name in names))

    def _names(self, component: str) -> list[str]:
        """Of the files in a component's folder, downloaded or not."""
        if self._repository:
            names = _names_under(self._repository, _joined(self._inside, component))
            return [name for name in names if "/" not in name]
        return [path.name for path in (self.folder / component).glob("*")]

    def _only_file(self, component: str) -> Path:
        if self._repository:
            return _hub_file(self._repository, _joined(self._inside, component))
        return single_file(str(self.folder / component))

    def _shards(self, component: str, name: str) -> list[str]:
        if not name.endswith(".json"):
            return [name]
        self._download_files(component, name)
        index = self.folder / component / name
        shards = read_mapping(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
            raise InputError(f"{index} must have a weight_map from tensor names to files in its own folder")
        return sorted(set(shards.values()))

    def _missing(self, what: str) -> InputError:
        if self._repository:
            return self._repository.missing(_joined(self._inside, what))
        return InputError(f"{self.source} has no {what}")


def single_file(source: str) -> Path:
    """A file, a folder that has one file of weights, or either on the Hub: owner/name[/path]."""
    path = _absolute(source)
    if not os.path.exists(path):
        place = hub.split_id(source)
        if not place or place[0].lower().endswith(SUFFIXES) or _starts_here(source):
            raise InputError(f"{source} does not exist; give a file, or one on the Hub as owner/name/file")
        return _hub_file(hub.Repository(place[0]), place[1])
    if path.is_dir():
        path /= _only([file.name for file in path.iterdir()], source)
    _check_format(path.name, source)
    return path


def _hub_file(repository: hub.Repository, inside: str) -> Path:
    """With the config that PEFT keeps beside an adapter."""
    source = _joined(repository.name, inside)
    if inside not in repository.files:
        names = [name for name in _names_under(repository, inside) if name.lower().endswith(SUFFIXES)]
        if not names:
            raise repository.missing(f"weights at {inside}" if inside else "file of weights")
        # Trainers leave their earlier saves in folders beside the last.
        inside = _joined(inside, _only([name for name in names if "/" not in name] or names, source))
    _check_format(inside, source)
    config = PurePosixPath(inside).with_name("adapter_config.json").as_posix()
    repository.download(glob.escape(inside), glob.escape(config))
    return repository.folder / inside


def _absolute(source: str) -> Path:
    return Path(os.path.expanduser(source)).absolute()


def _starts_here(source: str) -> bool:
    """Then it is a mistyped path rather than a Hub id."""
    return os.path.exists(source.partition("/")[0])


def _joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _names_under(repository: hub.Repository, folder: str) -> list[str]:
    prefix = f"{folder}/" if folder else ""
    return [name.removeprefix(prefix) for name in repository.files if name.startswith(prefix)]


def _check_format(name: str, source: str) -> None:
    if not name.lower().endswith(SUFFIXES):
        raise InputError(f"{source} is not in a supported format; its name must end in {', '.join(SUFFIXES)}")


def _only(names: list[str], source: str) -> str:
    files = [name for name in names if name.lower().endswith(SUFFIXES)]
    files = [name for name in files if name.endswith(".safetensors")] or files
    if len(files) != 1:
        raise InputError(f"{source} has {len(files)} files of weights; name one: {listed(files, 8)}".rstrip(": "))
    return files[0]


def _variant(name: str) -> str:
    return next((word for word in name.split(".")[1:] if word not in ("safetensors", "index", "json")), "")


def _preference(name: str) -> tuple[int, bool, str]:
    """Lower is better. An index goes before a lone file of the same variant."""
    variant = _variant(name)
    return _PRECISIONS.index(variant) if variant in _PRECISIONS else len(_PRECISIONS), not name.endswith(".json"), name
