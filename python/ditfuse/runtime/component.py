"""One network of a pipeline: checked early, loaded when needed, and placed from outside its own code."""

import contextlib
import dataclasses
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import accelerate
import torch
from torch import nn

from ..errors import InputError, first_line
from ..io import key_map, networks
from ..io.checkpoint import Part
from ..io.cut import Cut
from ..io.state_dict import StateDict
from ..io.tensors import read_headers
from ..io.weight import Delta, Weight
from ..models.context import DiT
from ..models.layers import Linear
from . import quant
from .distributed import fsdp, tensor
from .distributed.sequence import ALONE, Axis
from .offload import LayerwiseOffloader, WeightGroup, blocks_of, buffer_of, group_bytes, look_up_in_file

# When it runs, and which flags apply to it. Each "expert" is a "dit" that takes turns with the others.
Role = Literal["text_encoder", "image_encoder", "dit", "expert", "vae"]
# Always on the device; there while in use; there a block at a time; spread over ranks.
Mode = Literal["resident", "whole", "layerwise", "sharded"]
Builder = Callable[[dict[str, Any]], nn.Module]
Deltas = Mapping[str, list[Delta]]

NO_DELTAS: Deltas = {}
_building = threading.Lock()  # accelerate patches nn.Module for all threads.


class ComponentSpec:
    """What a family says of one network. Its `model` has the sizes and the config; `WeightStore.use` adds weights."""

    def __init__(self, name: str, role: Role, part: Part, builder: Builder, dtype: torch.dtype) -> None:
        self.name = name
        self.role = role
        self.is_dit = role in ("dit", "expert")
        self.part = part
        self.dtype = dtype
        self.encoder_dtype = dtype  # A VAE's encoder may have its own.
        self._builder = builder
        self._state_dict: StateDict | None = None
        self.model = self.build()
        self.gathered_width = tensor.widest_input(self.model) if self.is_dit else 0  # Splitting narrows `model`.
        self.quantization: str | None = None  # for one that is no DiT, and so does not follow the request
        self.ignored_layers: set[str] = set()
        self.shares_file = False  # Other networks are read from its file too.
        if part.replaces and "encoder" in role:
            self.state_dict(self.model)  # A wrong file is refused before any other part is fetched.

    def layers_matching(self, part: str) -> set[str]:
        """The linear layers whose name contains `part`, in our naming or in any that files use."""
        found = set()
        for name, layer in self.model.named_modules():
            if isinstance(layer, Linear):
                keys = [
                    key for naming in self.model.load_spec.key_maps for key in key_map.keys(naming, f"{name}.weight")
                ]
                found.update([name] * any(part in key for key in (f"{name}.weight", *keys)))
        return found

    @property
    def has_int8_file(self) -> bool:
        """False until its files have been opened."""
        return self._state_dict is not None and any(tensor.group for tensor in self._state_dict.stored.values())

    def gathers(self, quantization: str | None) -> bool:
        """Whether --tp-size works by `gathering`. In 16 bits, speed comes first."""
        return self.dtype == torch.float32 and (quantization == "int8" or self.has_int8_file)

    def build(self) -> Any:
        try:
            # Only parameters go to the meta device, since no checkpoint has the buffers that a module computes.
            with _building, torch.random.fork_rng([]), accelerate.init_empty_weights(include_buffers=False):
                model: Any = self._builder(self.part.config)
                if self.part.replaces and isinstance(model, DiT):
                    model = model.resized(self.state_dict(model))
        except InputError:
            raise
        except Exception as error:  # Each library has its own way to reject a config.
            what = self.part.label if self.part.replaces else f"{self.part.label}/config.json"
            raise InputError(f"{what} does not describe a model that can be built: {first_line(error)}") from None
        for name, other in model.load_spec.tied.items():
            model.set_submodule(name, model.get_submodule(other))
        for layer in model.modules():
            if type(layer) is nn.Linear:
                layer.__class__ = Linear
        return model.eval()

    def state_dict(self, model: Any) -> StateDict:
        """Fetches the files, and reads their headers."""
        if self._state_dict is None:
            stored = read_headers(self.part.files())
            if self.part.replaces:
                shapes = {key: tensor.shape for key, tensor in stored.items()}
                networks.check_holds(self.part.label, shapes, self.name, _usual_shapes(model))
            self._state_dict = StateDict(model, model.load_spec.key_maps, stored, self.part.label)
        return self._state_dict


class Placement(NamedTuple):
    mode: Mode = "resident"
    in_host_memory: bool = False  # Between visits to the device. Otherwise it is read from the checkpoint again.
    pinned: bool = False
    mesh: Any = None


class Sizes(NamedTuple):
    """In bytes. Every tensor belongs to a block, to an encoder's vocabulary table, or to the rest."""

    rest: int
    table: int
    blocks: list[int]
    scratch: int = 0  # what reading or dequantising one weight takes for a moment


class Component:
    """Making one checks every tensor's name and shape, and reads no values."""

    def __init__(self, spec: ComponentSpec, device: torch.device, compiles: bool = False) -> None:
        self.spec = spec
        self.device = device
        self.module = spec.model
        stored = spec.state_dict(self.module)
        stored.refuse(self.module.load_spec.refused)
        self.weights = stored.match(self.module, self.module.load_spec.unused, not spec.shares_file)
        self.placement = Placement()
        self.quantization: str | None = None
        self.deltas = NO_DELTAS
        self.is_loaded = False
        self.version = 0  # It rises whenever the weights change or move.
        self._compiles = compiles and spec.is_dit
        self._loads = 0
        self._is_module_altered = False
        self._groups: list[WeightGroup] = []
        self._offloader: LayerwiseOffloader | None = None
        self._grouped: dict[str | None, list[list[Weight]]] = {}
        self._sizes: dict[str | None, Sizes] = {}
        self._tp = ALONE
        self._cuts: dict[bool, dict[str, Cut | None]] = {False: {}, True: {}}  # by whether the ranks gather

    def split(self, tp: Axis) -> None:
        """A DiT then holds only this rank's heads and columns. It must not have been planned for yet."""
        if self.spec.is_dit and tp.size > 1:
            assert not self._grouped
            self._tp = tp
            self._cuts = {gathers: tensor.own_cuts(self.module, tp, gathers) for gathers in self._cuts}

    def grouped(self, quantization: str | None) -> list[list[Weight]]:
        """The rest, the vocabulary table, and each block, as they are held under this quantisation."""
        quantization = quantization if self.spec.is_dit else self.spec.quantization
        if quantization not in self._grouped:
            table = self._vocabulary()
            cuts = self._cuts[self.spec.gathers(quantization)]
            groups: dict[str, list[Weight]] = {home: [] for home in ("", "table", *dict(blocks_of(self.module)))}
            for weight in self.weights:
                layer = self._layer_of(weight)
                homes = {next((p for p in _prefixes(name) if p in groups), "") for name in weight.names}
                home = "table" if layer is table else homes.pop() if len(homes) == 1 else ""
                held = self._as_held(weight, layer, quantization if home else None)
                if weight.names[0] not in cuts:
                    groups[home].append(held)
                elif cut := cuts[weight.names[0]]:
                    groups[home].append(held.part(cut))
            self._grouped[quantization] = list(groups.values())
        return self._grouped[quantization]

    def _layer_of(self, weight: Weight) -> Any:
        return self.module.get_submodule(weight.names[0].rpartition(".")[0])

    def _vocabulary(self) -> Any:
        tables = [m for m in self.module.modules() if type(m) is nn.Embedding and self.spec.role == "text_encoder"]
        return max(tables, key=lambda table: table.num_embeddings, default=None)

    def _as_held(self, weight: Weight, layer: nn.Module, quantization: str | None) -> Weight:
        name = weight.names[0]
        encodes = self.spec.role == "vae" and name.startswith(("encoder.", "quant_conv."))
        dtype = self.spec.encoder_dtype if encodes else self.spec.dtype
        load_spec = self.module.load_spec
        in_fp32 = f"{load_spec.fp32}|{load_spec.fp32_in_fp16}" if dtype == torch.float16 else load_spec.fp32
        if not weight.dtype.is_floating_point or re.search(in_fp32, name):
            return dataclasses.replace(weight)
        kind = Weight
        # Other libraries' modules may look at their layers' weights, and so get them dequantised unless the user asks.
        if isinstance(layer, Linear) and name.endswith(".weight"):
            if self.spec.is_dit or quantization:
                kind = quant.kind_of(weight, quantization, name.removesuffix(".weight") in self.spec.ignored_layers)
            elif self.spec.role == "text_encoder" and self.spec.part.replaces:
                kind = quant.kind_of(weight, None, is_ignored=True)
        return kind(weight.names, weight.shape, weight.pieces, dtype)

    def sizes(self, quantization: str | None) -> Sizes:
        if quantization not in self._sizes:
            groups = self.grouped(quantization)
            rest, table, *blocks = map(group_bytes, groups)
            scratch = max(weight.scratch_bytes(has_deltas=False) for group in groups for weight in group)
            self._sizes[quantization] = Sizes(rest, table, blocks, scratch)
        return self._sizes[quantization]

    @property
    def has_packed_weights(self) -> bool:
        return any(isinstance(w, quant.PackedWeight) for group in self.grouped(self.quantization) for w in group)

    @property
    def host_bytes(self) -> int:
        return sum(group.nbytes for group in self._groups if group.host is not None)

    @property
    def needs_files(self) -> bool:
        """Whether its next use reads the checkpoint."""
        stays = self.is_loaded and self.placement.mode in ("resident", "sharded")
        return not stays and (self._vocabulary() is not None or not self.host_bytes)

    def check_files(self) -> None:
        for piece in {piece.file: piece for weight in self.weights for piece in weight.pieces}.values():
            piece.check_unchanged()

    def configure(self, quantization: str | None, deltas: Deltas, placement: Placement) -> None:
        """Frees whatever the change outdates, and loads nothing new."""
        if placement != self.placement:
            # A resident component keeps its copy in RAM, since the next large request will offload it again.
            self.unload() if placement.in_host_memory or placement.mode == "resident" else self.release()
            self.placement = placement
        if quantization != self.quantization or not self._groups:
            self._make_groups(quantization)
        if deltas is not self.deltas:
            self._set_deltas(deltas)

    def _make_groups(self, quantization: str | None) -> None:
        if self._is_module_altered:
            self.release()
            self._groups = []
            self.module = self.spec.build()  # FSDP cannot be undone.
        self._is_module_altered = True
        for weight in (weight for group in self.grouped(quantization) for weight in group):
            weight.deltas = weight.own_deltas(self.deltas.get(weight.names[0], []), self.device)
            if isinstance(weight, quant.QuantizedWeight):
                layer = self._layer_of(weight)
                layer.__class__ = quant.QuantizedLinear
                layer.held = weight
                layer.multiplies_fp8 = weight.multiplies_fp8(self.device)
                layer.int8_group = weight.int8_group
                if self._compiles and isinstance(weight, quant.PackedWeight):  # NumPy dequantises some formats.
                    layer.forward = torch.compiler.disable(layer.forward)
        if self._tp.size > 1:
            tensor.attach(self.module, self._tp, self.device, self.spec.gathers(quantization))
        for _, block in blocks_of(self.module) if self._compiles else ():
            block.forward = torch.compile(block.forward)
        groups = [WeightGroup(self.module, weights, self.device) for weights in self.grouped(quantization)]
        self.quantization = quantization
        self._groups = groups

    def _set_deltas(self, deltas: Deltas) -> None:
        """Weights are always the checkpoint's plus these, so taking one away restores every bit."""
        self.offload()
        changed = {w for group in self._groups for w in group.weights if w.deltas or w.names[0] in deltas}
        own = {weight: weight.own_deltas(deltas.get(weight.names[0], []), self.device) for weight in changed}
        self.deltas = deltas
        self.version += 1
        for weight in changed:
            weight.deltas = own[weight]
        changed = {weight for weight in changed if not isinstance(weight, quant.PackedWeight)}
        try:
            if self.is_loaded and self.placement.mode == "sharded":
                fsdp.drop_prefetched(self.module)
                fsdp.read(self.module, [w for g in self._groups[2:] for w in g.weights if w in changed], self.device)
            for group in self._groups:
                for copy in (group.host, group.buffer):
                    if copy is not None:
                        group.read(copy, changed)
        except BaseException:
            self.release()  # Half-changed weights must never run.
            raise

    def _moving_groups(self) -> list[WeightGroup]:
        """An offloaded vocabulary table stays in its file."""
        rest, table, *blocks = self._groups
        return [rest, table, *blocks] if self.placement.mode == "resident" else [rest, *blocks]

    def stage(self) -> None:
        """Bring it as near to the device as it stays between uses."""
        if self.placement.mode in ("resident", "sharded"):
            self.load()
        elif "encoder" not in self.spec.role:
            self._copy_to_host()

    def _copy_to_host(self) -> None:
        for group in self._moving_groups() if self.placement.in_host_memory else ():
            if group.host is None:
                # Pinning opens a context on the current GPU.
                with torch.cuda.device(self.device) if self.placement.pinned else contextlib.nullcontext():
                    group.host = group.read(buffer_of(group.nbytes, "cpu", self.placement.pinned))

    def load(self) -> Any:
        """The module, ready to run."""
        if not self.is_loaded:
            self.configure(self.quantization, self.deltas, self.placement)
            try:
                self._load()
            except BaseException:
                self.unload()
                raise
            self.is_loaded = True
            self._loads += 1
        return self.module

    def _load(self) -> None:
        mode = self.placement.mode
        if self._loads:  # An encoder may never run again, so its first visit comes straight from the file.
            self._copy_to_host()
        modules = [block for _, block in blocks_of(self.module)]
        blocks = list(zip(modules, self._groups[2:], strict=True)) if mode in ("layerwise", "sharded") else []
        for group in self._moving_groups()[: -len(blocks) or None]:
            group.bind(group.fill(buffer_of(group.nbytes, self.device)))
        if (table := self._vocabulary()) is not None:
            vars(table).pop("forward", None)
            if mode != "resident":
                look_up_in_file(table, self._groups[1].weights[0], self.device)
        for layer in self.module.modules():
            for name in layer._non_persistent_buffers_set:
                if (computed := layer._buffers.get(name)) is not None:
                    layer._buffers[name] = computed.to(self.device)
        if blocks and mode == "layerwise":
            self._offloader = LayerwiseOffloader(blocks, self.device)
        elif blocks:
            fsdp.shard(self.module, blocks, self.placement.mesh, self.device)

    def prefetch(self, blocks: Sequence[nn.Module]) -> None:
        """As `Context.prefetch`."""
        if self._offloader is not None:
            self._offloader.expect(blocks)

    def offload(self) -> None:
        """Leave the device, unless that is where it stays."""
        if self.is_loaded and self.placement.mode in ("whole", "layerwise"):
            self.unload()

    def unload(self) -> None:
        """Free its device memory. The next use loads it again."""
        if self._offloader is not None:
            self._offloader.close()
        is_sharded = fsdp.is_sharded(self.module)
        if is_sharded:
            fsdp.free(self.module)
        if self.is_loaded and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # A copy from its host memory may still be on its way.
        self._offloader = None
        self.is_loaded = False
        self.version += 1
        for group in self._groups[:2] if is_sharded else self._groups:
            group.bind(None)

    def release(self) -> None:
        """Free its host memory too."""
        self.unload()
        for group in self._groups:
            group.host = None


def _usual_shapes(model: Any) -> networks.Shapes:
    """By the keys of diffusers or transformers."""
    naming = model.load_spec.key_maps[0]
    return {key: tensor.shape for name, tensor in model.state_dict().items() for key in key_map.keys(naming, name)}


def _prefixes(name: str) -> Iterator[str]:
    return (name[: dot.end()] for dot in re.finditer(r"\.", name))
