"""A family's networks, from loading to closing: their placement, LoRAs, quantisation and ranks."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import ops
from ..errors import DitfuseWarning, InputError, RunError, first_line, is_out_of_memory
from ..ops import _cards
from . import approximations, devices, loras, memory
from .component import Component
from .family import Family
from .loras import Choice
from .options import EngineOptions, SamplingOptions, updated
from .parallel import degrees as parallel
from .parallel.ranks import MeshRanks, launched
from .parallel.team import Team
from .request import Request


class LoadedFamily(Family):
    memory_plan = ""
    _team: Team | None = None
    _closed = _prepared = False
    _loras: tuple[Choice, ...] = ()

    def _usual_options(self) -> SamplingOptions:
        """The model's defaults with this pipeline's approximations."""
        given = approximations.inherited(self.engine, {}) | {"enable_teacache": None}  # Each request notes that one.
        return approximations.settled(updated(self.defaults, given))

    def prepare(self, request: Request | None = None, on_plan: Callable[[str], None] | None = None) -> None:
        """Check every file, plan the memory for `request` or a default one, and load what stays loaded."""
        engine = self.engine
        with self.running("loading"):
            for component in self._needed(request):
                if component.is_dit:
                    component.set_quantization((request.options if request else self._usual_options()).quantization)
                component.verify()
            chosen = loras.choices(engine.lora_path, engine.lora_scale, engine.lora_target, engine.lora_alpha)
            deltas = self._deltas(chosen)
            if self.degrees.world > 1 and not launched():
                self._team = Team(self.degrees.world, engine.master_port, (self.checkpoint.source, engine))
                self._team.call("prepare", request, on_report=self._announcing(on_plan))
            else:
                for component, changes in deltas.items():
                    component.set_deltas(changes)
                self._load(request, self._announcing(on_plan))
        self._loras, self._prepared = chosen, True

    def _needed(self, request: Request | None) -> list[Component]:
        return self.components if request is None or request.latents is None else [self.vae]

    def _announcing(self, on_plan: Callable[[str], None] | None) -> Callable[[str], None]:
        def announce(plan: str) -> None:
            self.memory_plan = plan
            if on_plan:
                on_plan(plan)

        return announce

    def _load(self, request: Request | None, announce: Callable[[str], None]) -> None:
        engine = self.engine
        if self.degrees.world > 1:
            shards = parallel.shard_layout(engine, self.degrees.world)
            self.ranks = MeshRanks(self.degrees, shards, self.device, engine.dist_timeout)
        # A backend that was named but cannot run here should say so now.
        probe = torch.ones(1, 128, 2, 128, dtype=self.dit.dtype, device=self.device)
        ops.attention(*ops.qk_norm(probe, probe, None, None), probe)
        card = _cards.card_of(self.device)
        if card and not card.has_bf16 and self.dit.dtype == torch.bfloat16:
            advice = "use --dit-precision fp16" if self.fp16_works else f"{self.model_id} overflows fp16"
            warnings.warn(
                f"the {card.name} has no bf16 instructions, so bf16 is slow on it; {advice}", DitfuseWarning, 2
            )
        self._place(request, announce)

    def _place(self, request: Request | None, announce: Callable[[str], None]) -> None:
        engine, ranks, samples = self.engine, self.ranks, request is None or request.latents is None
        activations = self.activation_bytes(request.options if request else self._usual_options())
        runs_here = {"dit": True, "expert": True, "vae": ranks.leads_replica}
        ours = [c for c in self._needed(request) if runs_here.get(c.role, ranks.rank == 0)]

        def plan() -> str:
            certain = request is not None and samples
            return memory.plan(ours, engine, activations, certain, ranks.neighbours, ranks.shard_mesh) if ours else ""

        announce(ranks.share(plan)[0])  # Every rank looks at the free memory before any takes some.
        for component in ours:
            component.stage()

    def quantize_for(self, request: Request) -> None:
        """If it wants the weights in another form than they have, plan the memory anew and load them again."""
        wanted, previous = request.options.quantization, self.dit.quantization
        dits = [component for component in self.components if component.is_dit]

        def change_to(quantization: str | None) -> None:
            for component in self.components:
                component.release()
            for component in dits:
                component.set_quantization(quantization)
            gc.collect()
            memory.return_cached_memory(self.device)
            self._place(None, self._announcing(None))  # Later requests inherit the plan, so it is for a usual one.

        if any(component.quantization != wanted for component in dits):
            try:
                change_to(wanted)
            except InputError:  # It does not fit.
                change_to(previous)
                raise

    @property
    def loras(self) -> tuple[Choice, ...]:
        return self._loras

    def set_lora(self, lora_path: Any, lora_scale: Any = None, lora_target: Any = None, lora_alpha: Any = None) -> None:
        """Replace the LoRAs in use. Each argument is one value or a list. If any is refused, nothing changes."""
        given = {"lora_path": lora_path, "lora_scale": lora_scale, "lora_target": lora_target, "lora_alpha": lora_alpha}
        parsed = updated(EngineOptions(), given)
        chosen = loras.choices(parsed.lora_path, parsed.lora_scale, parsed.lora_target, parsed.lora_alpha)
        with self.running("setting a LoRA"):
            deltas = self._deltas(chosen)
            if self._team:
                self._team.call("set_lora", *(getattr(parsed, name) for name in given))
            else:
                self._loras = chosen  # Whatever happens now, the next load is of these.
                with contextlib.ExitStack() as all_of_them:
                    for component, changes in deltas.items():
                        all_of_them.callback(component.set_deltas, changes)
        self._loras = chosen

    def _deltas(self, chosen: tuple[Choice, ...]) -> dict[Component, Any]:
        if chosen:
            self.check_loras([choice.path for choice in chosen])
        return loras.resolve(chosen, self.components)

    def remove_lora(self) -> None:
        """Restore the checkpoint's weights, bit for bit."""
        self.set_lora(None)

    def unload_all_but(self, kept: Component) -> None:
        for component in self.components:
            if component is not kept:
                component.unload()
        gc.collect()
        memory.return_cached_memory(self.device)

    def peak_memory_mib(self) -> dict[str, int]:
        """The most that any one rank has held so far."""
        peaks = self._team.call("peak_memory_mib") if self._team else [devices.peak_memory_mib(self.device)]
        return {place: max(peak[place] for peak in peaks) for place in peaks[0]}

    @property
    def alive(self) -> bool:
        """False once it is closed, or a rank has died."""
        return not self._closed and (self._team is None or self._team.alive)

    @contextlib.contextmanager
    def running(self, activity: str) -> Iterator[None]:
        if self._closed:
            raise InputError("this pipeline has been closed")
        exact = devices.without_tf32() if self.engine.dit_precision == "fp32" else contextlib.nullcontext()
        # Native attention takes only some head sizes and dtypes, so it must be asked for by itself.
        attention = self.engine.attention_backend or ("auto" if self.engine.kernel_backend in ("cuda", "hip") else None)
        backends = ops.use_backend(self.engine.kernel_backend, attention=attention)
        try:
            with torch.no_grad(), torch.autocast("cuda" if self.device.type == "cuda" else "cpu", enabled=False):  # noqa: SIM117
                with exact, backends, _many_shapes() if self.engine.enable_torch_compile else contextlib.nullcontext():
                    yield
        except (RuntimeError, MemoryError) as error:
            if isinstance(error, RunError) or not is_out_of_memory(error):
                raise
            activity = {"text_encoder": "encoding text", "image_encoder": "encoding the image"}.get(activity, activity)
            hint = "try a smaller size, or a lower --max-memory so that more is offloaded"
            where = f" on rank {self.ranks.rank}" * (self.ranks.degrees.world > 1)
            reworded = RunError(f"out of memory{where} while {activity}; {hint} ({first_line(error)})")
            vars(reworded).update(vars(error))  # Such as whether the ranks are still in step.
            raise reworded from None

    def close(self) -> None:
        """Free the weights and end the ranks. The pipeline cannot be used again."""
        self._closed = True
        if self._team:
            self._team.close()
        for component in self.components:
            component.release()
        self.ranks.close()
        memory.return_cached_memory(self.device)


def _many_shapes() -> contextlib.AbstractContextManager:
    """Every block, size and dtype shares one function's compiled versions, and torch raises at the ninth."""
    return torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024)
