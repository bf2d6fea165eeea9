"""What a user calls."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import ops
from .._version import __version__
from ..errors import DitfuseWarning, InputError
from ..io import media
from . import approximations, costs, devices, graphs
from .denoise import StepCallback
from .loaded import LoadedFamily
from .options import EngineOptions, SamplingOptions, label, parse_value, updated
from .output import Output, whole_outputs
from .parallel import degrees as parallel
from .parallel.ranks import launched
from .parsers import nonblank
from .request import Request, checked_options
from .runner import Runner


class Pipeline(LoadedFamily):
    """One request runs at a time."""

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
        sage, width = self.engine.attention_backend == "sage", self.dit.outline.width
        costs.warn_of_slow_approximations(options, sage, width, self.token_count(options), self.dit.dtype, self.device)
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

    def __enter__(self) -> "Pipeline":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
