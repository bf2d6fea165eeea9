"""What a user calls."""

import contextlib
import dataclasses
import gc
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import ops
from .._version import __version__
from ..errors import DitfuseWarning, InputError, RunError, first_line
from ..io import media
from . import approximations, devices, graphs, loras, memory
from .component import Component
from .denoise import StepCallback
from .family import Family
from .loras import Choice
from .options import EngineOptions, SamplingOptions, label, nonblank, parse_value, updated
from .output import Output, whole_outputs
from .parallel import degrees as parallel
from .parallel.ranks import MeshRanks, launched
from .parallel.team import Team
from .request import Request, checked_options
from .runner import Runner


class Pipeline(Family):
    """One request runs at a time."""

    memory_plan = ""
    _team: Team | None = None
    _closed = _prepared = False
    _loras: tuple[Choice, ...] = ()

    def generate(self, prompt: str, *, on_step: StepCallback | None = None, **options: Any) -> Output:
        """One video or picture. `on_step(done, total, latents)` sees each step, and may raise to stop."""
        return self._whole(self._single(prompt, options), on_step)[0]

    def generate_many(
        self, prompts: Iterable[str], *, on_step: StepCallback | None = None, **options: Any
    ) -> list[Output]:
        """`num_outputs_per_prompt` outputs for each prompt in turn. Each equals `generate` with its own seed."""
        return self._whole(self.check(prompts, **options), on_step)

    def stream(self, prompt: str, *, on_step: StepCallback | None = None, **options: Any) -> Iterator[Output]:
        """One video, a few frames at a time, as they are decoded."""
        return self.run(self._single(prompt, options), on_step)

    def set_prompt(self, prompt: str) -> None:
        """While a stream runs: from its next block on, in place of its prompts. Only LongLive makes blocks."""
        raise InputError(f"{self.model_id} makes all its frames together, so its prompt cannot change midway")

    def pass_to_ranks(self, method: str, *arguments: Any) -> bool:
        """If ranks do this pipeline's work, have the first make this call when it next reports."""
        if self._team:
            self._team.posted.append((method, arguments))
        return self._team is not None

    def decode(self, latents: Tensor | str | os.PathLike[str]) -> Output:
        """The frames of an output's latents, or of those in a .safetensors file that ditfuse saved."""
        return self._whole(self.check_latents(latents), None)[0]

    def _single(self, prompt: str, options: dict[str, Any]) -> Request:
        request = self.check([prompt], **options)
        if request.options.num_outputs_per_prompt != 1:
            raise InputError("this makes one output; use generate_many for num_outputs_per_prompt above 1")
        return request

    def _whole(self, request: Request, on_step: StepCallback | None) -> list[Output]:
        devices.check_frames_fit(request.options.num_frames * request.options.height * request.options.width * 3)
        return whole_outputs(self.run(request, on_step))

    def check(self, prompts: Iterable[str], **given: Any) -> Request:
        """Raise InputError for anything that would be refused later. Needs no weights."""
        listed = [prompts] if isinstance(prompts, str) else prompts
        checked = [parse_value("prompt", nonblank, prompt) for prompt in listed]
        given = approximations.inherited(self.engine, given)
        options, picture = checked_options(self.defaults, given, self.model_id, self.extras, self.size_rules)
        options = self.settled(options, [name for name, value in given.items() if value is not None])
        options = approximations.settled(options)
        self._check_shortcuts(options)
        if options.num_frames > self.max_frames:
            raise InputError(f"num_frames (--num-frames) is {options.num_frames}; the limit is {self.max_frames}")
        self.scheduler(options)
        if given.get("negative_prompt") and not self.is_guided(options):
            warnings.warn("the negative prompt has no effect while classifier-free guidance is off", DitfuseWarning, 2)
        return Request(checked, options, picture)

    def _check_shortcuts(self, options: SamplingOptions) -> None:
        engine = self.engine
        if options.sparse_attention and self.streams_blocks:
            raise InputError(f"--sparse-attention is not supported by {self.model_id}; narrow its --local-attn-size")
        if options.sparse_attention and engine.attention_backend in ops.LIBRARY_BACKENDS:
            raise InputError(f"--sparse-attention needs ditfuse's kernels; {engine.attention_backend} skips no blocks")
        if engine.enable_breakable_cuda_graph and (obstacle := self.graph_obstacle(options)):
            raise InputError(f"--enable-breakable-cuda-graph cannot go with {obstacle}")

    def check_latents(self, latents: Tensor | str | os.PathLike[str]) -> Request:
        settings: dict[str, Any] = {}
        sound = None
        if not isinstance(latents, Tensor):
            latents, sound, settings = media.read_latents(Path(latents).expanduser())
        usual = self.latent_shape(self.defaults)
        if latents.ndim != len(usual) or latents.shape[:2] != usual[:2] or not latents.numel():
            raise InputError(f"the latents are {list(latents.shape)}, and {self.model_id}'s are like {list(usual)}")
        scale, fps = self.defaults.width // usual[-1], settings.get("fps")
        size = {"height": latents.shape[-2] * scale, "width": latents.shape[-1] * scale, "fps": fps}
        options = dataclasses.replace(updated(self.defaults, size), num_frames=self.frame_count(latents))
        settings = {**settings, "vae_tiling": self.engine.vae_tiling, "vae_precision": self.engine.vae_precision}
        return Request([str(settings.get("prompt", "latents"))], options, None, latents.float().cpu(), sound, settings)

    def check_engine(self) -> None:
        """The engine options against this model, once its components are known."""
        engine = self.engine
        if engine.dit_precision == "fp16" and not self.fp16_works:
            raise InputError(f"{self.model_id}'s activations overflow fp16; use --dit-precision bf16 or fp32")
        for name in ("transformer_2_path", "tokenizer_path", "kv_cache_quant"):
            if getattr(engine, name) != getattr(EngineOptions, name) and name not in self.engine_extras:
                raise InputError(f"{name} ({label(name)}) is not supported by {self.model_id}, which has no use for it")
        if len(engine.text_encoder_precisions or ()) > max(sum(c.role == "text_encoder" for c in self.components), 1):
            raise InputError(f"--text-encoder-precisions has more entries than {self.model_id} has text encoders")
        if parallel.asks_for_ranks(engine):
            heads, guided = self.dit.outline.heads, self.is_guided(self.defaults)
            self.degrees = parallel.choose(engine, launched(), heads, guided, self.ring_works)
            if not launched():
                devices.check_gpu_count(engine.device, self.degrees.world)
        parallel.shard_layout(engine, self.degrees.world)
        if engine.enable_breakable_cuda_graph and not graphs.can_capture(self.device):
            raise InputError(f"--enable-breakable-cuda-graph needs a GPU, and the device is {self.device}")
        self._check_shortcuts(self._usual_options())

    def _usual_options(self) -> SamplingOptions:
        """The model's defaults with this pipeline's approximations."""
        given = approximations.inherited(self.engine, {}) | {"enable_teacache": None}  # Each request notes that one.
        return approximations.settled(updated(self.defaults, given))

    def prepare(self, request: Request | None = None, on_plan: Callable[[str], None] | None = None) -> None:
        """Check every file, plan the memory for `request` or a default one, and load what stays loaded."""
        engine = self.engine
        with self.running("loading"):
            for component in self._needed(request):
                if component.role in ("dit", "expert"):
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
        probe = torch.ones(1, 1, 1, 64, dtype=self.dit.dtype, device=self.device)
        ops.attention(*ops.qk_norm(probe, probe, None, None), probe)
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
        dits = [component for component in self.components if component.role in ("dit", "expert")]

        def change_to(quantization: str | None, request: Request | None) -> None:
            for component in self.components:
                component.release()
            for component in dits:
                component.set_quantization(quantization)
            gc.collect()
            self._place(request, self._announcing(None))

        if any(component.quantization != wanted for component in dits):
            try:
                change_to(wanted, request)
            except InputError:  # It does not fit.
                change_to(previous, None)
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

    def run(self, request: Request, on_step: StepCallback | None = None) -> Iterator[Output]:
        """Each output in chunks, which say whose they are. With --dp-size, several outputs' chunks are interleaved."""
        if self._closed or not self._prepared:
            raise InputError("this pipeline has been closed" if self._closed else "call prepare() first")
        return self._team.run(request, on_step) if self._team else Runner(self, request, on_step).chunks()

    def settings(self, prompt: str, options: SamplingOptions) -> dict[str, Any]:
        sampling = {**vars(self.engine), **vars(options)}
        for name in ("num_outputs_per_prompt", "lora_path", "lora_scale", "lora_target", "lora_alpha"):
            del sampling[name]
        config = self.scheduler(options).config
        if not config.get("use_dynamic_shifting"):
            sampling["flow_shift"] = config.get("flow_shift", config.get("shift"))
        sampling |= {"model_id": self.model_id, "device": str(self.device), "loras": [c._asdict() for c in self._loras]}
        given = {name: value for name, value in sampling.items() if value is not None}
        return {"ditfuse": __version__, "model_path": self.checkpoint.source, "prompt": prompt, **given}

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
            if isinstance(error, RunError) or not devices.is_out_of_memory(error):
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

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _many_shapes() -> contextlib.AbstractContextManager:
    """Every block, size and dtype shares one function's compiled versions, and torch raises at the ninth."""
    return torch._dynamo.config.patch(recompile_limit=1024, accumulated_recompile_limit=1024)
