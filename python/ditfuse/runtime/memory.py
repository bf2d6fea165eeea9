"""Plans one request's memory: where each component's weights stay, and whether the VAE needs tiles."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..errors import InputError
from ..options import EngineOptions, SamplingOptions
from ..options.residency import residency_of
from . import device as devices
from .activations import activation_bytes, certain_dit_bytes
from .component import NO_DELTAS, Component, Deltas, Mode, Placement, Sizes
from .distributed.mesh import Mesh
from .family import Family
from .loras import Loras
from .quant import PackedWeight
from .request import Request
from .weights import MemoryPlan, Setup, WeightStore

# On a GPU: for the libraries' handles and workspaces, and for what the allocator cannot hand out.
RESERVE = 2**29
# From the one that it costs most to move, since it runs at every step, to the one that it costs least.
_KINDS = ("dit", "vae", "image_encoder", "text_encoder")
# Each stage, and the kind of component that runs in it.
_STAGES = {**{kind: kind for kind in _KINDS}, "vae_encoder": "vae"}
_WORDS = {"resident": "resident", "whole": "offloaded", "layerwise": "layer by layer", "sharded": "sharded"}
_NAMED: dict[str, Mode] = {"resident": "resident", "component-offload": "whole", "layerwise-offload": "layerwise"}
_TILED = {"vae_encoder": "the image is encoded", "vae": "the output is decoded"}
_TILING_NOTE = "there is too little memory to do it whole, so {} in tiles, which changes it slightly"


class Entry(NamedTuple):
    component: Component
    sizes: Sizes
    adapters: int = 0  # the bytes of those that stay on the device

    @property
    def kind(self) -> str:
        return "dit" if self.component.spec.is_dit else self.component.spec.role

    @property
    def total(self) -> int:
        return self.sizes.rest + self.sizes.table + sum(self.sizes.blocks)

    def device_bytes(self, mode: Mode, shards: int) -> tuple[int, int]:
        """What stays on the device, and what comes on top while it runs."""
        rest, _, blocks, _ = self.sizes
        two_blocks = 2 * max(blocks, default=0)
        stays = {"resident": self.total, "sharded": rest + sum(blocks) // shards}.get(mode, 0)
        visits = {"whole": rest + sum(blocks), "layerwise": rest + two_blocks, "sharded": two_blocks}.get(mode, 0)
        return stays + self.adapters, visits


def _entry(component: Component, quantization: str | None, deltas: Deltas, device: torch.device) -> Entry:
    sizes = component.sizes(quantization)
    if not deltas:
        return Entry(component, sizes)
    changed = [weight for group in component.grouped(quantization) for weight in group if weight.names[0] in deltas]
    scratch = max([sizes.scratch, *(weight.scratch_bytes(True) for weight in changed)])
    # Most deltas are merged and stay in RAM, but a packed weight's are added at every step.
    packed = [weight for weight in changed if isinstance(weight, PackedWeight) and device.type != "cpu"]
    adapters = sum(t.nbytes for weight in packed for delta in deltas[weight.names[0]] for t in delta.tensors)
    return Entry(component, sizes._replace(scratch=scratch), adapters)


def _uploaded_adapter_bytes(component: Component) -> int:
    packed = [w for group in component.grouped(component.quantization) for w in group if isinstance(w, PackedWeight)]
    deltas = [delta for weight in packed for delta in weight.deltas]
    return sum(tensor.nbytes for delta in deltas for tensor in delta.tensors if not tensor.is_cpu)


def plan_request(
    family: Family, weights: WeightStore, mesh: Mesh, options: SamplingOptions, request: Request | None, loras: Loras
) -> Setup:
    """Changes nothing, and raises InputError if nothing fits. Without a request, `options` are the usual ones."""
    only_decodes = bool(request and request.saved)
    # Decoding has no use for the DiT, and so leaves it in whatever form it has.
    loras = weights.setup.loras if only_decodes else loras
    quantization = weights.setup.quantization if only_decodes else options.quantization
    runs_here = {"dit": True, "expert": True, "vae": mesh.leads_replica}
    ours = [component for component in weights if runs_here.get(component.spec.role, mesh.rank == 0)]
    if only_decodes:
        ours = [c for c in ours if c.spec is family.vae or c.spec.name in weights.setup.plan.placements]
    entries = [_entry(c, quantization, loras.deltas.get(c.spec.name, NO_DELTAS), weights.device) for c in ours]
    planner = Planner(family.engine, entries, weights, mesh)
    if only_decodes:
        planner.offload_no_less_than(weights.setup.plan)
    elif not family.is_causal and (request is None or len(request.prompts) == 1):
        planner.prefer_streaming_text()
    whole, in_tiles = (activation_bytes(family, options, request, mesh.degrees, tiled) for tiled in (False, True))
    certain = certain_dit_bytes(family, options, mesh.degrees) if request else 0
    return Setup(loras, quantization, planner.plan(whole, in_tiles, certain))


class Planner:
    def __init__(self, engine: EngineOptions, entries: Sequence[Entry], weights: WeightStore, mesh: Mesh) -> None:
        self._engine = engine
        self._entries = entries
        self._device = weights.device
        self._mesh = mesh
        self._shards = 1 if mesh.shard_mesh is None else mesh.shard_mesh.size(-1)
        self._named = {entry.component.spec.name: self._named_mode(entry) for entry in entries}
        self._choices = {kind: self._allowed_modes(kind) for kind in _KINDS}
        # What the weights hold already is theirs to plan with.
        held = sum(self._held_bytes(component) for component in weights if component.is_loaded)
        held += sum(_uploaded_adapter_bytes(component) for component in weights if component.deltas)
        self._host = devices.free_host_bytes() // mesh.neighbours + sum(c.host_bytes for c in weights)
        free = held + (self._host if self._device.type == "cpu" else devices.free_device_bytes(self._device))
        self._budget = min(engine.max_memory or free, free)

    def _held_bytes(self, component: Component) -> int:
        entry = Entry(component, component.sizes(component.quantization))
        return sum(entry.device_bytes(component.placement.mode, self._shards))

    def _named_mode(self, entry: Entry) -> Mode | None:
        """What --component-residency says, which counts before the flags for its kind."""
        word = residency_of(self._engine.component_residency, entry.component.spec.name, entry.kind)
        if word is None or (entry.kind == "dit" and self._mesh.shard_mesh is not None):
            return None
        return "whole" if entry.kind == "vae" and _NAMED[word] == "layerwise" else _NAMED[word]

    def _mode_of(self, entry: Entry, modes: Mapping[str, Mode]) -> Mode:
        return self._named[entry.component.spec.name] or modes[entry.kind]

    def _allowed_modes(self, kind: str) -> list[Mode]:
        """Those that the flags allow, fastest first."""
        engine = self._engine
        if kind == "dit" and engine.use_fsdp_inference:
            return ["sharded"]
        if kind == "dit" and engine.dit_layerwise_offload:
            return ["layerwise"]
        offload = getattr(engine, f"{kind}_cpu_offload")
        members = [entry for entry in self._entries if entry.kind == kind]
        mostly_idle = any(e.component.spec.role == "expert" or ("encoder" in kind and e.total > 2**30) for e in members)
        mostly_idle = mostly_idle and engine.performance_mode != "speed"
        streams = kind != "vae" and offload is not False
        if kind == "dit":
            streams = engine.dit_layerwise_offload is None and not engine.enable_breakable_cuda_graph
        allowed: dict[Mode, bool] = {
            "resident": offload is False or (offload is None and not mostly_idle),
            "whole": offload is not False,
            "layerwise": streams,
        }
        modes = [mode for mode in allowed if allowed[mode]]
        return modes[-1:] if engine.performance_mode == "memory" and offload is None else modes

    def offload_no_less_than(self, earlier: MemoryPlan) -> None:
        """A preview must not load what the request that it interrupts has no room for."""
        for entry in self._entries:
            modes = self._choices[entry.kind]
            name = entry.component.spec.name
            if (placement := earlier.placements.get(name)) and not self._named[name]:
                self._choices[entry.kind] = modes[modes.index(placement.mode) :] if placement.mode in modes else modes

    def prefer_streaming_text(self) -> None:
        """On the CPU, loading an encoder whole is copying it into RAM, which one prompt does not repay."""
        is_plain = not any(entry.component.spec.quantization for entry in self._entries)
        if self._device.type == "cpu" and is_plain and self._choices["text_encoder"] == ["whole", "layerwise"]:
            self._choices["text_encoder"] = ["layerwise"]

    def _weight_bytes(self, modes: Mapping[str, Mode]) -> dict[str, int]:
        """What is on the device during each stage, besides activations."""
        always = 0
        visiting = dict.fromkeys(_KINDS, 0)
        largest_expert = 0
        for entry in self._entries:
            stays, visits = entry.device_bytes(self._mode_of(entry, modes), self._shards)
            always += stays
            if entry.component.spec.role == "expert":
                largest_expert = max(largest_expert, visits)
            else:
                visiting[entry.kind] += visits
        visiting["dit"] += largest_expert
        return {stage: always + visiting[kind] for stage, kind in _STAGES.items()}

    def _overhead(self, stage: str) -> int:
        scratch = max(entry.sizes.scratch for entry in self._entries if entry.kind == _STAGES[stage])
        return scratch + (RESERVE if self._device.type == "cuda" else 0)

    def plan(self, whole: Mapping[str, int], in_tiles: Mapping[str, int], certain: int) -> MemoryPlan:
        """Takes the estimated activations without tiles and with them, and the bytes that the DiT's surely need."""
        kinds = {entry.kind for entry in self._entries}
        room = {stage: self._budget - self._overhead(stage) for stage in whole if _STAGES[stage] in kinds}
        candidates = [dict(zip(_KINDS, modes, strict=True)) for modes in itertools.product(*self._choices.values())]
        needs = [self._weight_bytes(modes) for modes in candidates]

        asked = {"vae"} if self._engine.vae_tiling else set()

        def needs_tiles(stage: str) -> bool:
            overflows = min(need[stage] for need in needs) + whole[stage] > room[stage]
            return stage in asked or (overflows and in_tiles[stage] < whole[stage])

        tiled = frozenset(stage for stage in room if _STAGES[stage] == "vae" and needs_tiles(stage))
        # Tiles in decoding change what lasts through the other stages too.
        activations = {s: (in_tiles if (s if s == "vae_encoder" else "vae") in tiled else whole)[s] for s in room}
        shortfalls = [[max(need[s] + activations[s] - room[s], 0) for s in room] for need in needs]
        best = shortfalls.index(min(shortfalls, key=sum))
        least = {stage: needs[best][stage] + (certain if stage == "dit" else 0) for stage in room}
        self._check_fits(least)
        placements, description = self._place(candidates[best])
        notes = [_TILING_NOTE.format(_TILED[stage]) for stage in sorted(tiled - asked)]
        if missing := max(shortfalls[best], default=0):
            notes.append(f"this request may not fit: it is estimated to need {readable(missing)} more memory")
        return MemoryPlan(placements, tiled, description, notes)

    def _check_fits(self, least: Mapping[str, int]) -> None:
        if max(least.values(), default=0) > self._budget:
            stage = max(least, key=least.__getitem__)
            limit = "--max-memory allows" if self._budget == self._engine.max_memory else f"{self._device} has free"
            raise InputError(
                f"nothing fits: with all the offloading that the flags allow, the {stage} stage needs "
                f"{readable(least[stage])}, and {readable(self._budget)} is what {limit}; try a smaller size, "
                "a quantised --transformer-path, or more GPUs"
            )

    def _place(self, modes: Mapping[str, Mode]) -> tuple[dict[str, Placement], str]:
        """RAM goes to the components that it costs most to read again."""
        spare = 0 if self._device.type == "cpu" else int(0.8 * self._host)
        placements = {}
        described = []
        for entry in sorted(self._entries, key=lambda entry: _KINDS.index(entry.kind)):
            name = entry.component.spec.name
            mode = self._mode_of(entry, modes)
            moves = mode in ("whole", "layerwise")
            size = entry.total - entry.sizes.table
            in_host = moves and size <= spare
            spare -= entry.component.host_bytes if mode == "resident" else size * in_host
            pinned = in_host and self._engine.pin_cpu_memory and self._device.type == "cuda"
            placements[name] = Placement(mode, in_host, pinned, self._mesh.shard_mesh if mode == "sharded" else None)
            source = f" from {'RAM' if in_host else 'disk'}" if moves else ""
            described.append(f"{name} {readable(entry.total)} {_WORDS[mode]}{source}")
        return placements, f"{readable(self._budget)} on {self._device}: {', '.join(described)}"


def readable(nbytes: int) -> str:
    unit, scale = next(((u, s) for u, s in (("GiB", 2**30), ("MiB", 2**20)) if nbytes >= s), ("KiB", 2**10))
    return f"{nbytes / scale:.1f} {unit}"
