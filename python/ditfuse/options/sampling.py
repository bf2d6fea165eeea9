"""The options that are given with a request."""

from dataclasses import dataclass
from typing import Any

from . import parsers
from .engine import ApproximateOptions
from .fields import option
from .parsers import boolean, choice, nonblank, number, several, text

MAX_SIDE = 8192
MAX_FRAMES = 10_000_001
MAX_BLOCKS = 400_000
MAX_SEED = 2**63 - 1
_SEED = number(0, MAX_SEED, whole=True)


def seed_or_list(value: Any) -> Any:
    """`Pipeline.check` moves a list into the request, so the options that a model sees have one seed."""
    return several(_SEED)(value) if isinstance(value, (list, tuple)) and value else _SEED(value)


@dataclass(frozen=True)
class CommonOptions:
    """Sampling (defaults depend on the model)"""

    negative_prompt: str = option(text, "what guidance steers away from")
    height: int = option(number(1, MAX_SIDE, whole=True), "in pixels; for most models a multiple of 16")
    width: int = option(number(1, MAX_SIDE, whole=True), "the same")
    num_frames: int = option(number(1, MAX_FRAMES, whole=True), "for a video, 1, 5, 9, ...")
    fps: int = option(number(1, 240, whole=True), "playback rate")
    num_inference_steps: int = option(number(1, 1000, whole=True), "denoising steps")
    guidance_scale: float = option(number(0, 100), "as in the model's reference pipeline")
    flow_shift: float | None = option(number(0.01, 100), "overrides the shift in the checkpoint's scheduler")
    seed: int = option(seed_or_list, "default 42; further outputs of a prompt count up from it, or give one each", 42)
    num_outputs_per_prompt: int = option(number(1, 1000, whole=True), "default 1", 1)
    scheduler: str | None = option(choice("euler", "unipc", "lcm", uni_pc="unipc"), "euler, unipc or lcm")
    sigmas: tuple[float, ...] | None = option(parsers.sigmas, "each step's noise before the shift, as in 1,0.75,0.5")
    guidance_rescale: float | None = option(number(0, 1), "pulls the guided prediction's spread back by this share")
    generator_device: str | None = option(choice("cpu", "cuda"), "where noise is drawn: cpu (default) or cuda")
    adjust_frames: bool | None = option(boolean, "round --num-frames to a count that the model takes (default false)")
    num_frames_round_down: bool | None = option(boolean, "with that, never round up")


@dataclass(frozen=True, kw_only=True)
class FamilyOptions:
    """Sampling, for some models"""

    image_path: Any = option(several(parsers.image), "the first frame, or what to edit: files or http(s) URLs")
    strength: float | None = option(number(0, 1), "pictures: how much of the first image is redrawn, up to 1")
    mask_path: Any = option(parsers.image, "pictures: redraw only where this is white, or else transparent")
    reference_area: int | None = option(
        number(32**2, 4096**2, whole=True), "editing: pixels that each reference is scaled to (1024 x 1024)"
    )
    last_image_path: Any = option(parsers.image, "Wan FLF2V and Wan2.2 I2V: the last frame")
    guidance_scale_2: float | None = option(number(0, 100), "Wan2.2: for the low-noise expert")
    boundary_ratio: float | None = option(number(0, 1), "Wan2.2: that expert takes over below this noise level")
    dmd_denoising_steps: tuple[float, ...] | None = option(
        parsers.timesteps, "Wan: a few-step model's, as in 1000,757,522"
    )
    true_cfg_scale: float | None = option(number(0, 100), "Qwen-Image, FLUX.1: guidance by the negative prompt")
    embedded_cfg_scale: float | None = option(number(0, 100), "FLUX dev: another name for --guidance-scale")
    cfg_normalization: float | None = option(parsers.factor, "Z-Image: caps the guided norm at this many times")
    diffusers_kwargs: dict[str, Any] | None = option(parsers.keywords, "--backend diffusers: more arguments, as JSON")
    condition_path: str | None = option(nonblank, "Ming: prompts that were encoded before; then no prompt is needed")
    save_condition_path: str | None = option(nonblank, "Ming: write the encoded prompts to this .safetensors file")


@dataclass(frozen=True, kw_only=True)
class LongLiveOptions:
    """LongLive"""

    block_prompts: tuple[str, ...] | None = option(several(nonblank), "a prompt for each block of frames")
    shot_prompts: tuple[str, ...] | None = option(several(nonblank), "a prompt for each shot, with cuts")
    shot_durations: tuple[int, ...] | None = option(several(number(1, MAX_BLOCKS, whole=True)), "in blocks")
    shots_path: str | None = option(nonblank, "those three from JSON or YAML, or a line of text for each block")
    scene_cut_prefix: str = option(text, "a block's prompt that starts with this is a cut")
    num_frame_per_block: int = option(number(1, 1024, whole=True), "in latent frames (default 8)")
    local_attn_size: int = option(number(-1, 4096, whole=True), "latent frames in the cache (32)")
    sink_size: int = option(number(0, 4096, whole=True), "how many of the first are never evicted (8)")
    multi_shot_sink: bool = option(boolean, "keep the start of the current shot too (true)")
    multi_shot_rope_offset: float = option(number(0, 10**6), "the jump in time at a cut (8)")
    shot_clean_recache: bool = option(boolean, "after a cut, forget all but the sink (false)")
    use_relative_rope: bool = option(boolean, "time counts places in the cache (false)")
    t_scale: float = option(number(0.001, 1000), "multiplies positions in time (1)")
    independent_first_frame: bool = option(boolean, "without an image, make the first frame alone (false)")


@dataclass(frozen=True)
class SamplingOptions(LongLiveOptions, FamilyOptions, CommonOptions, ApproximateOptions):
    """Those that are given with a request."""
