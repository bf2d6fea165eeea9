"""MOVA: an image and a prompt to a video with sound."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..errors import InputError, RunError, first_line
from ..io.checkpoint import Checkpoint
from ..models.context import Context
from ..models.loading import read_config
from ..models.mova import Bridge, BridgeConfig, MovaCond, MovaDiT
from ..models.vae.dac import DacConfig, DacDecoder
from ..models.wan import WanDiT
from ..options import EngineOptions, SamplingOptions
from ..runtime.family import Latents, Stage
from ..runtime.schedulers import make_scheduler, with_solver
from ..runtime.weights import WeightStore
from .wan import WanLineage, build_dit, padded_text
from .wan_defaults import CHINESE_NEGATIVE_PROMPT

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
        schedule = read_config(Schedule, config, shift_terminal=None, **off)
        trained = schedule.sigmas(schedule.num_train_timesteps)
        scale = schedule.num_train_timesteps
        self.config = {"shift": shift or schedule.shift}
        self.timesteps = dataclasses.replace(schedule, shift=self.config["shift"]).sigmas(steps) * scale
        nearest = (trained * scale - self.timesteps[:, None]).abs().argmin(1)
        self.sigmas = torch.cat((trained[nearest], trained.new_zeros(1)))
        self._differences = iter(self.sigmas.diff().tolist())

    def step(self, velocity: Tensor, timestep: Tensor, latents: Tensor, return_dict: bool) -> tuple[Tensor]:
        return (latents + next(self._differences) * velocity,)


def build_tower(config: dict[str, Any]) -> WanDiT:
    """Sound is a video whose frames are single points."""
    if config.get("vae_type", "dac") != "dac" or config.get("has_image_input") or config.get("has_ref_conv"):
        raise ValueError("only vae_type dac is supported, with has_image_input and has_ref_conv off")
    return build_dit({**config, "patch_size": (*config["patch_size"], 1, 1)[:3]})


class Mova(WanLineage):
    own_options = ("image_path", "boundary_ratio")
    own_engine_options = ("transformer_2_path",)
    resampling = Image.Resampling.BICUBIC

    def __init__(self, checkpoint: Checkpoint, engine: EngineOptions, device: torch.device) -> None:
        super().__init__(checkpoint, engine, device)
        paths = {"video_dit": engine.transformer_path, "video_dit_2": engine.transformer_2_path}
        self.experts = [self.add(name, "expert", build_tower, checkpoint.part(name, paths[name])) for name in paths]
        self.dit = self.experts[0]
        self.audio_dit = self.add("audio_dit", "dit", build_tower)
        self.bridge = self.add("dual_tower_bridge", "dit", lambda config: Bridge(BridgeConfig.read(config)))
        self.audio_vae = self.add("audio_vae", "vae", lambda config: DacDecoder(DacConfig.read(config)))
        self.add_vae_and_text_encoder("video_vae")
        audio = self.audio_dit.model.config
        bridge = self.bridge.model.config
        for video in (expert.model.config for expert in self.experts):
            self.require_fit(
                video=(video.width, bridge.visual_hidden_dim),
                audio=(audio.width, bridge.audio_hidden_dim),
                sound=(audio.in_channels, self.audio_vae.model.config.latent_dim),
                text=(audio.text_dim, video.text_dim),
            )
            if not self.needs_image or not video.num_layers >= audio.num_layers == len(self.bridge.model.layers):
                raise InputError(f"the towers and the bridge of {checkpoint.source} do not fit each other")
        # The two releases have the same configs.
        self.choose_model(DEFAULTS, "MOVA-360p" if checkpoint.source == "OpenMOSS-Team/MOVA-360p" else "MOVA-720p")
        self.set_boundary(checkpoint.index.get("boundary_ratio", 0.9))

    def adjusted_frames(self, frames: int) -> int:
        """For this model it rounds up."""
        return frames + (1 - frames) % self.vae.model.time_stride

    def is_guided(self, options: SamplingOptions) -> bool:
        return options.guidance_scale != 1

    def scheduler(self, options: SamplingOptions) -> Any:
        if options.scheduler or options.sigmas:
            shift = {"shift": self.scheduler_config.get("shift", Schedule.shift)}
            return make_scheduler(with_solver(shift, "euler"), options)
        try:
            return SnappedEuler(self.scheduler_config, options.num_inference_steps, options.flow_shift)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"the checkpoint's scheduler cannot be set up: {first_line(error)}") from None

    def _samples(self, options: SamplingOptions) -> int:
        return self.audio_vae.model.config.sample_rate * options.num_frames // options.fps

    def latent_shapes(self, options: SamplingOptions) -> dict[str, tuple[int, ...]]:
        config = self.audio_vae.model.config
        return {
            **super().latent_shapes(options),
            "audio": (1, config.latent_dim, -(-self._samples(options) // config.hop)),
        }

    def stage(self, timestep: float, options: SamplingOptions) -> Stage:
        expert = self.experts[self.is_low_noise(timestep, options)]
        return super().stage(timestep, options)._replace(components=(expert, self.audio_dit, self.bridge))

    def cond(self, text: Tensor, image: Tensor, options: SamplingOptions) -> tuple[MovaCond, Tensor]:
        return MovaCond(padded_text(text), options.fps / self.vae.model.time_stride), image

    def predict(self, nets: Sequence[Any], latents: Latents, timestep: Tensor, cond: Any, ctx: Context) -> Latents:
        text, image = cond
        inputs = torch.cat((latents["visual"], image), 1), latents["audio"]
        video, audio = MovaDiT(*nets).velocities(inputs, (timestep, timestep), text, ctx)
        return {"visual": video, "audio": audio}

    def decode_audio(self, weights: WeightStore, latents: Tensor, options: SamplingOptions) -> tuple[np.ndarray, int]:
        """The sound is cut where the picture ends."""
        (decoder,) = weights.use(self.audio_vae)
        sound = decoder(latents)[0, :, : self._samples(options)].cpu()
        if not sound.isfinite().all():
            raise RunError("the sound is not finite: a weight is damaged, or the precision is too narrow")
        return sound.numpy(), decoder.config.sample_rate

    def dit_bytes(self, options: SamplingOptions, tokens: int, branches: int) -> int:
        audio = self.audio_dit.model.activation_values(self.latent_shapes(options)["audio"][2], branches, 0)
        return super().dit_bytes(options, tokens, branches) + audio * self.dit.dtype.itemsize

    def audio_bytes(self, options: SamplingOptions) -> int:
        config = self.audio_vae.model.config
        return 4 * 6 * self._samples(options) * (config.decoder_dim >> len(config.decoder_rates))
