"""One network of a pipeline: checked early, loaded when needed, and placed from outside its own code."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import accelerate
import torch
from torch import nn

from .. import ops
from ..errors import InputError, first_line
from ..io.checkpoint import Part
from ..io.tensors import read_headers
from ..io.weights import Contents, Delta, Weight
from ..models.layers import Linear
from .packed import Fp8Linear, Fp8Weight, PackedLinear, PackedWeight
from .parallel import sharding
from .placement import Streamer, Unit, blocks_of, buffer_of, look_up_in_file

# When it runs, and which flags apply to it. Each "expert" is a "dit" that takes turns with the others.
Role = Literal["text_encoder", "image_encoder", "dit", "expert", "vae"]
# Always on the device; there while in use; there a block at a time; spread over ranks.
Mode = Literal["resident", "whole", "layerwise", "sharded"]
Builder = Callable[[dict[str, Any]], nn.Module]


class Placement(NamedTuple):
    mode: Mode = "resident"
    in_host_memory: bool = False  # Between visits to the device. Otherwise it is read from the checkpoint again.
    pinned: bool = False
    mesh: Any = None


class Component:
    """Every tensor of the module belongs to exactly one unit: a block, the rest, or a vocabulary table."""

    def __init__(self, name: str, role: Role, part: Part, build: Builder, device: torch.device, dtype: torch.dtype):
        self.name, self.role, self.device, self.dtype, self.part = name, role, device, dtype, part
        self.placement = Placement()
        self._contents: Contents | None = None
        self._units: list[Unit] = []
        self._streamer: Streamer | None = None
        self._loaded, self._build = False, build
        self.quantization: str | None = None
        self._deltas: Mapping[str, list[Delta]] = {}
        self.compiles = self.has_packed_weights = False
        self.version = 0  # Rises whenever the weights change or move.
        # `outline` has the sizes and the config, and never any weights.
        self.outline: Any = self._built(build)
        self.module: Any = self._built(build)

    def _built(self, build: Builder) -> nn.Module:
        try:
            # Only parameters go to the meta device, since no checkpoint has the buffers that a module computes.
            with torch.inference_mode(False), torch.random.fork_rng([]), torch.device("cpu"):  # noqa: SIM117
                with accelerate.init_empty_weights(include_buffers=False):
                    module: Any = build(self.part.config)
                    if self.part.replaces and hasattr(module, "resized"):
                        module = module.resized(self._read_contents(module))
        except InputError:
            raise
        except Exception as error:  # Each library has its own way to reject a config.
            what = self.part.label if self.part.replaces else f"{self.part.label}/config.json"
            raise InputError(f"{what} does not describe a model that can be built: {first_line(error)}") from None
        for ours, shared in getattr(module, "shared_modules", {}).items():
            module.set_submodule(ours, module.get_submodule(shared))
        return module.eval()

    def _read_contents(self, module: nn.Module) -> Contents:
        if self._contents is None:
            self._contents = Contents(module, read_headers(self.part.files()), self.part.label)
        return self._contents

    def verify(self) -> None:
        """Fetch the files and check every tensor's name and shape, without reading any."""
        if self._units:
            return
        for layer in self.module.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = Linear
        self._blocks = dict(blocks_of(self.module))
        weights = [self._as_held(weight) for weight in self._read_contents(self.outline).match(self.outline)]
        self.has_packed_weights = any(isinstance(weight, PackedWeight) for weight in weights)
        if self.compiles:
            self._compile()
        self._table: Any = _vocabulary(self.module) if self.role == "text_encoder" else None
        homes: dict[str, list[Weight]] = {home: [] for home in ("", "table", *self._blocks)}
        for weight in weights:
            weight.deltas = self._deltas.get(weight.names[0], [])
            owners = {next((p for p in _prefixes(name) if p in self._blocks), "") for name in weight.names}
            is_table = self.module.get_submodule(weight.names[0].rpartition(".")[0]) is self._table
            homes["table" if is_table else owners.pop() if len(owners) == 1 else ""].append(weight)
        with _plain_tensors():
            self._units = [Unit(self.module, members, self.device) for members in homes.values()]

    def _compile(self) -> None:
        for layer in self.module.modules():
            for name in getattr(layer, "compilable", ()):
                method = getattr(type(layer), name).__get__(layer)
                setattr(layer, name, torch.compile(method, fullgraph=not self.has_packed_weights))
            if isinstance(layer, PackedLinear):  # Some files' formats are widened by NumPy.
                vars(layer)["forward"] = torch.compiler.disable(layer.forward)

    def _as_held(self, weight: Weight) -> Weight:
        path, _, attribute = weight.names[0].rpartition(".")
        layer, in_fp32 = self.module.get_submodule(path), getattr(self.module, "fp32_names", "$^")
        if self.dtype == torch.float16:
            in_fp32 = getattr(self.module, "fp32_names_in_fp16", in_fp32)
        if not weight.dtype.is_floating_point or re.search(in_fp32, weight.names[0]):
            return weight
        weight.dtype = self.dtype
        # Other libraries' modules look at their layers' weights, and so need them widened.
        packable = isinstance(layer, Linear) and attribute == "weight" and self.is_dit
        # Modulation is left alone: every token depends on it, and its products are tiny.
        in_block = any(prefix in self._blocks for prefix in _prefixes(path)) and "modulation" not in path
        if packable and in_block and self.quantization:
            layer.__class__, layer.stands_for = Fp8Linear, self.dtype
            layer.multiplies_fp8 = ops.takes_fp8(weight.shape, self.dtype, self.device)
            weight = Fp8Weight(weight.names, weight.shape, weight.pieces, weight.dtype)
        elif packable and any(piece.quantised for piece in weight.pieces):
            layer.__class__ = PackedLinear
            layer.packed = weight = PackedWeight(weight.names, weight.shape, weight.pieces, weight.dtype)
        return weight

    def set_quantization(self, quantization: str | None) -> None:
        """A change frees its weights, and it must then be placed again."""
        if quantization != self.quantization:
            self.release()
            self.module, self._units, self.quantization = self._built(self._build), [], quantization
        self.verify()

    @property
    def is_dit(self) -> bool:
        return self.role in ("dit", "expert")

    @property
    def sizes(self) -> tuple[int, int, list[int]]:
        """The bytes of the rest, of the vocabulary table, and of each block."""
        rest, table, *blocks = (unit.nbytes for unit in self._units)
        return rest, table, blocks

    def _held_units(self) -> list[Unit]:
        looked_up = self._table is not None and self.placement.mode != "resident"
        return [unit for number, unit in enumerate(self._units) if number != 1 or not looked_up]

    def stage(self) -> None:
        """Bring it as near to the device as it stays between uses."""
        if self.placement.mode in ("resident", "sharded"):
            self.load()
        elif self.placement.in_host_memory:
            with _plain_tensors():
                for unit in self._held_units():
                    if unit.host is None:
                        unit.host = unit.read(buffer_of(unit.nbytes, "cpu", self.placement.pinned))

    def load(self) -> Any:
        """The module, ready to run."""
        if not self._loaded:
            self.verify()
            try:
                with _plain_tensors():
                    self._load()
            except BaseException:
                self.unload()
                raise
            self._loaded = True
        return self.module

    def _load(self) -> None:
        mode, (_, table, *units) = self.placement.mode, self._units
        blocks = list(zip(self._blocks.values(), units, strict=True)) if mode in ("layerwise", "sharded") else []
        for unit in self._held_units()[: -len(blocks) or None]:
            unit.bind(unit.fill(buffer_of(unit.nbytes, self.device)))
        if table not in self._held_units():
            look_up_in_file(self._table, table.weights[0], self.device)
        for layer in self.module.modules():
            for name in layer._non_persistent_buffers_set:
                if (computed := layer._buffers.get(name)) is not None:
                    layer._buffers[name] = computed.to(self.device)
        if blocks and mode == "layerwise":
            self._streamer = Streamer(blocks, self.device)
        elif blocks:
            sharding.shard(self.module, blocks, self.placement.mesh, self.device)

    def expect(self, blocks: Sequence[nn.Module]) -> None:
        """Say which blocks run next, in order, where that depends on the data. Then no other is fetched ahead."""
        if self._streamer is not None:
            self._streamer.expect(blocks)

    def set_deltas(self, deltas: Mapping[str, list[Delta]]) -> None:
        """Weights are always the checkpoint's plus these, so taking one away restores every bit."""
        self.verify()
        self.set_aside()
        self._deltas, self.version = deltas, self.version + 1
        changed = {w for unit in self._units for w in unit.weights if w.deltas or w.names[0] in deltas}
        for weight in changed:
            weight.deltas = deltas.get(weight.names[0], [])
        changed = {weight for weight in changed if not isinstance(weight, PackedWeight)}
        try:
            with _plain_tensors():
                if self._loaded and self.placement.mode == "sharded":
                    sharding.drop_prefetched(self.module)
                    sharding.read(
                        self.module, [w for u in self._units[2:] for w in u.weights if w in changed], self.device
                    )
                for unit in self._units:
                    for copy in (unit.host, unit.buffer):
                        if copy is not None:
                            unit.read(copy, changed)
        except BaseException:
            self.release()  # Half-changed weights must never run.
            raise

    def set_aside(self) -> None:
        """After a use."""
        if self._loaded and self.placement.mode in ("whole", "layerwise"):
            self.unload()

    def unload(self) -> None:
        """Free its device memory. The next use loads it again."""
        if self._streamer is not None:
            self._streamer.close()
        if self.placement.mode == "sharded" and sharding.is_sharded(self.module):
            sharding.free(self.module)
            units = self._units[:2]
        else:
            units = self._units
        if self._loaded and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # A copy from its host memory may still be on its way.
        self._streamer, self._loaded, self.version = None, False, self.version + 1
        for unit in units:
            unit.bind(None)

    def release(self) -> None:
        """Free its host memory too."""
        self.unload()
        for unit in self._units:
            unit.host = None


def _prefixes(name: str) -> Iterator[str]:
    return (name[: dot.end()] for dot in re.finditer(r"\.", name))


def _vocabulary(module: Any) -> Any:
    return max((m for m in module.modules() if type(m) is nn.Embedding), key=lambda m: m.num_embeddings, default=None)


@contextlib.contextmanager
def _plain_tensors() -> Iterator[None]:
    """Tensors made in inference mode could never be edited afterwards."""
    with torch.inference_mode(False), torch.no_grad():
        yield
