"""The tables that `ditfuse tune` writes: for each class of calls, the backend that was fastest on one device."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..errors import DitfuseWarning, first_line
from . import _cards, _native

TABLE_FORMAT_VERSION = 1
SHIPPED = Path(__file__).with_name("tables")
# A measurement says nothing of lengths further from its own than this factor.
REACH = 4
_GPU_LIBRARIES = (
    "triton",
    "pytorch-triton-rocm",
    "flash_attn",
    "flash_attn_3",
    "fa4",
    "flash-attn-4",
    "aiter",
    "amd-aiter",
)


@dataclass(frozen=True)
class Measurement:
    form: str  # what all calls of the class have in common
    lengths: list[int]
    seconds: dict[str, float]  # medians

    def __post_init__(self) -> None:
        if not (self.lengths and all(number > 0 for number in (*self.lengths, *{**self.seconds}.values()))):
            raise ValueError("a length or a time is not positive")


@dataclass(frozen=True)
class Race(Measurement):
    winner: str
    struck: dict[str, str]  # backends that were wrong, hung or faulted, and how


Kind = TypeVar("Kind", bound=Measurement)


def nearest(measurements: Iterable[Kind], form: str, lengths: Sequence[int]) -> Kind | None:
    def distance(measurement: Measurement) -> float:
        return max(max(a, b) / min(a, b) for a, b in zip(measurement.lengths, lengths, strict=False))

    if min(lengths) < 1:
        return None
    return min((m for m in measurements if m.form == form and distance(m) <= REACH), key=distance, default=None)


@dataclass
class Table:
    path: Path
    key: dict[str, str]
    races: list[Race] = field(default_factory=list)
    costs: list[Measurement] = field(default_factory=list)  # of approximations, beside the exact run's

    @staticmethod
    def read(path: Path) -> "Table":
        stored = json.loads(path.read_bytes())
        if stored["format_version"] != TABLE_FORMAT_VERSION:
            raise ValueError(f"its format is version {stored['format_version']}, not {TABLE_FORMAT_VERSION}")
        races = [
            Race(**{**race, "winner": str(race["winner"]), "struck": dict(race["struck"])}) for race in stored["races"]
        ]
        return Table(path, dict(stored["key"]), races, [Measurement(**cost) for cost in stored["costs"]])

    def as_json(self) -> str:
        fields = {name: value for name, value in dataclasses.asdict(self).items() if name != "path"}
        return json.dumps({"format_version": TABLE_FORMAT_VERSION, **fields}, indent=1)

    def add(self, new: Measurement) -> None:
        """In place of an earlier measurement of the same."""
        kept: list[Any] = self.races if isinstance(new, Race) else self.costs
        kept[:] = [*(old for old in kept if (old.form, old.lengths) != (new.form, new.lengths)), new]


_in_use: dict[torch.device, Table] = {}


def cache_folder() -> Path:
    if named := os.environ.get("DITFUSE_CACHE_DIR"):
        return Path(os.path.expanduser(named))
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ditfuse")


def _device_name(device: torch.device) -> str:
    card = _cards.card_of(device)
    return f"{card.name}, {card.architecture}" if card else torch.cpu.get_capabilities().get("cpu_name") or "CPU"


def _file_prefix(device: torch.device) -> str:
    return "-".join(re.findall("[a-z0-9]+", _device_name(device).lower()))[:100]


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _source_digest() -> str:
    triton_kernels = importlib.import_module("ditfuse.triton_kernels").__path__[0]
    texts = [file.read_text(encoding="utf-8") for file in sorted(Path(triton_kernels).glob("*.py"))]
    return hashlib.sha256("".join([_native.source_digest(), *texts]).encode()).hexdigest()[:16]


def key_for(device: torch.device) -> dict[str, str]:
    """All that a table's measurements depend on."""
    key = {"device": _device_name(device), "kernel source": _source_digest(), "torch": str(torch.__version__)}
    if card := _cards.card_of(device):
        key |= {"cuDNN": str(card.cudnn), "native kernels": _native.build_info().get("gpu", "").partition(" (")[0]}
        return key | {name: version for name in _GPU_LIBRARIES if (version := _installed(name))}
    module = _native.cpu_module()
    return key | {"instruction set": "none" if isinstance(module, str) else _native.instruction_set(module)}


def _note(message: str) -> None:
    warnings.warn(f"{message}; `ditfuse tune` makes a new one", DitfuseWarning, 2)


def _readable(path: Path) -> Table | None:
    try:
        return Table.read(path)
    except (OSError, ValueError, TypeError, LookupError, RecursionError) as error:
        _note(f"the tuning table {path} cannot be read, and is not used ({first_line(error)})")
        return None


def own_table(device: torch.device) -> Table:
    """The user's table for this device and software, which is empty if there is none."""
    key = key_for(device)
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:12]
    path = cache_folder() / f"{_file_prefix(device)}.{digest}.json"
    table = _readable(path) if os.path.exists(path) else None
    return table if table and table.key == key else Table(path, key)


def _files(folder: Path, device: torch.device) -> list[Path]:
    try:
        return sorted(folder.glob(f"{_file_prefix(device)}.*json"), key=os.path.getmtime)
    except OSError:
        return []


@functools.cache
def tables_for(device: torch.device) -> tuple[Table, ...]:
    """The user's table and the one shipped for the card, where they exist and are current."""
    if device in _in_use:
        return (_in_use[device],)
    if device.type != "cpu" and not _cards.card_of(device):
        return ()
    stored = _files(cache_folder(), device)
    shipped = _files(SHIPPED, device)
    if not stored and not shipped:
        return ()
    own = own_table(device)
    if stored and own.path not in stored and (stale := _readable(stored[-1])):
        changed = [name for name in {**own.key, **stale.key} if own.key.get(name) != stale.key.get(name)]
        _note(f"the tuning table {stale.path} is not used: it was made with another {', '.join(changed) or 'name'}")
    # Few users have the very library versions of a shipped table, and it is still a better guess than none.
    others = [t for t in map(_readable, shipped) if t and t.key.get("kernel source") == own.key["kernel source"]]
    return tuple(table for table in (own, *others) if table.races or table.costs)


@functools.lru_cache(maxsize=1024)
def race_for(device: torch.device, form: str, lengths: tuple[int, ...]) -> Race | None:
    return next(filter(None, (nearest(table.races, form, lengths) for table in tables_for(device))), None)


def cost_of(device: torch.device, form: str, lengths: Sequence[int]) -> Measurement | None:
    return next(filter(None, (nearest(table.costs, form, lengths) for table in tables_for(device))), None)


def forget() -> None:
    """The files are read again. A call that an op has cached keeps its backend until `Op.forget_launches`."""
    tables_for.cache_clear()
    race_for.cache_clear()


def use(device: torch.device, table: Table) -> None:
    """In place of the files, for a process that is making this table."""
    _in_use[device] = table
    forget()
