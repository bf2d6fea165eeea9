"""MOVA: an image and a prompt to a video with sound."""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError, RunError, first_line
from ..io.checkpoint import Checkpoint
from ..models.dac import DacConfig, DacDecoder
from ..models.layers import configured
from ..models.mova import Bridge, BridgeConfig, velocities
from ..models.shortcuts import Shortcuts
from ..models.wan import WanDiT
from ..runtime.component import Component
from ..runtime.denoise import Predictor, StepCallback, denoise, extrapolated
from ..runtime.family import Conditions, Sampled, Sampler
from ..runtime.options import EngineOptions, SamplingOptions, parse_value
from ..runtime.parsers import number
from ..runtime.passes import Pass, Passes
from ..runtime.schedulers import noise
from .wan import CHINESE_NEGATIVE_PROMPT, WanParts, build_dit, padded_text

# The first part of Wan's, as far as "extra fingers".
NEGATIVE_PROMPT = CHINESE_NEGATIVE_PROMPT[: CHINESE_NEGATIVE_PROMPT.index("多余的手指") + 5]
DEFAULTS = {
    "MOVA-720p": SamplingOptions(NEGATIVE_PROMPT, 720, 1280, 193, 24, 50, 5.0),
    "MOVA-360p": SamplingOptions(NEGATIVE_PROMPT, 352, 640, 193, 24, 50, 5.0),
}


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The paired scheduler's settings, with its class's defaults."""

    shift: float = 3.0
    sigma_max: float = 1.0
    sigma_min: float = 0.003 / 1.002
    extra_one_step: bool = False
    num_train_timesteps: int = 1000

    def sigmas(self, steps: int) -> Tensor:
        u = torch.linspace(self.sigma_max, self.sigma_min, steps + self.extra_one_step, device="cpu")[:steps]
        return self.shift * u / (1 + (self.shift - 1) * u)


class SnappedEuler:
    """The networks get each timestep as it is, but the update uses the nearest sigma that training used."""

    def __init__(self, config: Mapping[str, Any], steps: int, shift: float | None) -> None:
        off = dict.fromkeys(("exponential_shift", "inverse_timesteps", "reverse_sigmas"), False)
        schedule = configured(Schedule, config, shift_terminal=None, **off)
        trained, scale = schedule.sigmas(schedule.num_train_timesteps), schedule.num_train_timesteps
        self.config = {"shift": shift or schedule.shift}
        self.timesteps = dataclasses.replace(schedule, shift=self.config["shift"]).sigmas(steps) * scale
        nearest = (trained * scale - self.timesteps[:, None]).abs().argmin(1)
        self.sigmas = torch.cat((trained[nearest], trained.new_zeros(1)))
        self._differences = iter(self.sigmas.diff().tolist())

    def step(self, velocity: Tensor, timestep: Tensor, latents: Tensor, return_dict: bool) -> tuple[Tensor]:
        return (latents + next(self._differences) * velocity,)


def _tower(config: dict[str, Any]) -> WanDiT:
    """Sound is a video whose frames are single points."""
    if config.get("vae_type", "dac") != "dac" or config.get("has_image_input") or config.get("has_ref_conv"):
        raise ValueError("only vae_type dac is supported, with has_image_input and has_ref_conv off")
    return build_dit({**config, "patch_size": (*config["patch_size"], 1, 1)[:3]})


class MovaPipeline(WanParts):
    extras = ("image_path", "boundary_ratio")
    engine_extras = ("transformer_2_path",)

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        paths = {"video_dit": engine.transformer_path, "video_dit_2": engine.transformer_2_path}
        self.experts = [self.add(name, "expert", _tower, checkpoint.part(name, path)) for name, path in paths.items()]
        self.dit, self.audio_dit = self.experts[0], self.add("audio_dit", "dit", _tower)
        self.bridge = self.add("dual_tower_bridge", "dit", lambda config: Bridge(BridgeConfig.read(config)))
        self.audio_vae = self.add("audio_vae", "vae", lambda config: DacDecoder(DacConfig.read(config)))
        self.add_wan_parts("video_vae")
        audio, bridge = self.audio_dit.outline.config, self.bridge.outline.config
        for video in (expert.outline.config for expert in self.experts):
            self.require_fit(
                video=(video.width, bridge.visual_hidden_dim),
                audio=(audio.width, bridge.audio_hidden_dim),
                sound=(audio.in_channels, self.audio_vae.outline.config.latent_dim),
                text=(audio.text_dim, video.text_dim),
            )
            if not self.needs_image or not video.num_layers >= audio.num_layers == len(self.bridge.outline.layers):
                raise InputError(f"the towers and the bridge of {checkpoint.source} do not fit each other")
        # The two releases have the same configs.
        self.choose_model(DEFAULTS, "MOVA-720p")
        ratio = parse_value("boundary_ratio", number(0, 1), checkpoint.index.get("boundary_ratio", 0.9))
        self.defaults = dataclasses.replace(self.defaults, boundary_ratio=ratio)

    def is_guided(self, options: SamplingOptions) -> bool:
        return options.guidance_scale != 1

    def settled(self, options: SamplingOptions, given: Collection[str]) -> SamplingOptions:
        self.require_image(options)
        return options

    def scheduler(self, options: SamplingOptions) -> SnappedEuler:
        try:
            return SnappedEuler(self.scheduler_config, options.num_inference_steps, options.flow_shift)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the checkpoint's scheduler cannot be set up: {first_line(error)}") from None

    def encode_image(self, picture: Image.Image, options: SamplingOptions) -> Tensor:
        sized = picture.resize((options.width, options.height), Image.Resampling.BICUBIC)
        return self.masked(self.image_latents(sized, options.num_frames))

    def _samples(self, options: SamplingOptions) -> int:
        return self.audio_vae.outline.config.sample_rate * options.num_frames // options.fps

    def _shapes(self, options: SamplingOptions) -> list[tuple[int, ...]]:
        config = self.audio_vae.outline.config
        return [self.latent_shape(options), (1, config.latent_dim, -(-self._samples(options) // config.hop))]

    def _apart(self, both: Tensor, options: SamplingOptions) -> list[Tensor]:
        """The loop sees the video's and the audio's latents as one vector."""
        shapes = self._shapes(options)
        return [part.view(shape) for part, shape in zip(both.split([*map(math.prod, shapes)]), shapes, strict=True)]

    def predictor(self, conditions: Conditions, options: SamplingOptions) -> Predictor:
        boundary = self.boundary(options)
        experts = [
            self._expert_predictor(expert, until, conditions, options)
            for expert, until in zip(self.experts, (boundary, 0), strict=True)
        ]
        return lambda both, timestep: experts[timestep < boundary](both, timestep)

    def _expert_predictor(
        self, expert: Component, until: float, conditions: Conditions, options: SamplingOptions
    ) -> Predictor:
        (shape, (_, _, steps)), video, image = self._shapes(options), expert.outline, conditions.image
        passes = Passes(self, options, [expert, self.audio_dit, self.bridge], conditions.negative is not None)
        own, latent_fps = video.layout(shape, self.device, passes.split), options.fps / self.strides[0]
        layout = self.bridge.outline.layout(own, video.grid(shape), latent_fps, self.audio_dit.outline, steps)

        def branch(states: Tensor) -> Pass:
            texts = [padded_text(states) for _ in range(2)]

            def predict(networks: list[Any], both: Tensor, timestep: Tensor, shortcuts: Shortcuts) -> Tensor:
                assert image is not None
                z, a = self._apart(both, options)
                pair = velocities(networks, (torch.cat((z, image), 1), a), [timestep] * 2, texts, layout, shortcuts)
                return torch.cat([velocity.flatten() for velocity in pair])

            return predict

        negative = None if conditions.negative is None else branch(conditions.negative)
        combine = functools.partial(extrapolated, scale=options.guidance_scale)
        return passes.predictor(branch(conditions.positive), negative, combine, until)

    def sampler(self, conditions: Conditions, options: SamplingOptions) -> Sampler:
        predict = self.predictor(conditions, options)

        def sample(seed: int, on_step: StepCallback) -> Iterator[Sampled]:
            def show_video(done: int, total: int, both: Tensor) -> None:
                on_step(done, total, self._apart(both, options)[0])

            generator = torch.Generator("cpu").manual_seed(seed)
            start = torch.cat([noise(shape, generator, self.device).flatten() for shape in self._shapes(options)])
            video, audio = self._apart(denoise(predict, self.scheduler(options), start, generator, show_video), options)
            yield Sampled(video.clone(), audio_latents=audio)

        return sample

    def decode_audio(self, latents: Tensor, options: SamplingOptions) -> tuple[np.ndarray, int]:
        """Cut where the picture ends."""
        decoder = self.use(self.audio_vae)[0]
        sound = decoder(latents)[0, :, : self._samples(options)].cpu()
        if not sound.isfinite().all():
            raise RunError("the sound is not finite: a weight is damaged, or the precision is too narrow")
        return sound.numpy(), decoder.config.sample_rate
