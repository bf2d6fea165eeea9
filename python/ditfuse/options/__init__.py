"""Every option, once: its type, limits and help serve Python keywords, flags and config files alike.

The command line's --help reads this, so it must not import torch.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from ..errors import InputError, suggestion
from . import parsers
from .parsers import Parser, boolean, byte_count, choice, nonblank, number, several, text
from .unsupported import UNSUPPORTED

MAX_SIDE = 8192
MAX_FRAMES = 10_000_001
MAX_BLOCKS = 400_000
QUALITIES = {"default": None, "maximum": 100, "high": 90, "medium": 55, "low": 35}
MAX_SEED = 2**63 - 1


def option(parse: Parser, help: str, default: Any = None) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help})


_precision = choice("bf16", "fp16", "fp32", bfloat16="bf16", float16="fp16", float32="fp32")
_quantization = choice("off", "fp8", "int8", false="off", none="off", convrot_int8="int8")
_count = number(1, 4096, whole=True)
_KERNELS = ("auto", "cuda", "hip", "triton", "cpu", "torch")
_ATTENTION_ONLY = ("hopper", "sdpa", "cudnn", "flash", "aiter", "sage")
_SGLANG_ATTENTION = {"torch_sdpa": "sdpa", "torch_cudnn_sdpa": "cudnn", "fa": "flash", "sage_attn": "sage"}


@dataclass(frozen=True)
class FileOptions:
    """Files that replace or change a part of the model"""

    transformer_path: str | None = option(nonblank, "a .safetensors, .gguf or .pt file, or a folder")
    transformer_2_path: str | None = option(nonblank, "the same, for the low-noise expert")
    vae_path: str | None = option(nonblank, "the same, for the VAE")
    text_encoder_path: str | None = option(nonblank, "the same, for the text encoder (FLUX.1: CLIP)")
    text_encoder_2_path: str | None = option(nonblank, "the same, for FLUX.1's T5")
    image_encoder_path: str | None = option(nonblank, "the same, for Wan2.1's CLIP vision encoder")
    tokenizer_path: str | None = option(nonblank, "Ming: a folder or Hub id, if the model's folder has no tokenizer")
    lora_path: tuple[str, ...] | None = option(
        several(nonblank), "LoRA, DoRA, LoKr or LoHa files, here or on the Hub (owner/name/file)"
    )
    lora_scale: tuple[float, ...] | None = option(several(number(-100, 100)), "default 1; one for all, or for each")
    lora_target: tuple[str, ...] | None = option(
        several(nonblank), "all (default), transformer, transformer_2, text_encoder or text_encoder_2"
    )
    lora_alpha: tuple[float, ...] | None = option(
        several(number(0, 1e6)), "for layers with no alpha tensor, in place of a file's metadata"
    )


@dataclass(frozen=True)
class MemoryOptions:
    """Memory (by default, planned from what is free)"""

    max_memory: int | None = option(byte_count, "plan for this much on each device, such as 12GB")
    dit_cpu_offload: bool | None = option(boolean, "keep the DiT off the device except while it samples")
    dit_layerwise_offload: bool | None = option(boolean, "keep only two of its blocks on the device")
    text_encoder_cpu_offload: bool | None = option(boolean, "keep it off the device (default: if it is over 1 GiB)")
    image_encoder_cpu_offload: bool | None = option(boolean, "the same")
    vae_cpu_offload: bool | None = option(boolean, "keep the VAE off the device except while it runs")
    pin_cpu_memory: bool = option(boolean, "pin offloaded weights, for faster copies (default true)", True)
    vae_tiling: bool = option(boolean, "run the VAE in tiles: less memory, slightly different pixels", False)
    kv_cache_quant: str = option(
        choice("off", "nvfp4", false="off", true="nvfp4", int4="nvfp4"), "LongLive: off (default) or nvfp4", "off"
    )


@dataclass(frozen=True)
class ParallelOptions:
    """Several GPUs (what is left open is chosen)"""

    num_gpus: int | None = option(_count, "ranks in all; with --device cpu, processes")
    enable_cfg_parallel: bool | None = option(boolean, "run the two branches of guidance side by side")
    sp_degree: int | None = option(_count, "ranks that share one sequence: Ulysses x ring")
    ulysses_degree: int | None = option(_count, "ranks that trade tokens for heads")
    ring_degree: int | None = option(_count, "ranks that pass keys round a ring")
    dp_size: int | None = option(_count, "replicas, which take different outputs")
    use_fsdp_inference: bool = option(boolean, "spread the DiT's weights over the ranks", False)
    hsdp_replicate_dim: int | None = option(_count, "copies of those weights")
    hsdp_shard_dim: int | None = option(_count, "ranks that hold each copy")
    dist_timeout: float = option(number(1, 10**6), "seconds to wait for another rank (default 3600)", 3600)
    master_port: int | None = option(number(1, 65535, whole=True), "on loopback (default: a free one)")


@dataclass(frozen=True)
class ModelOptions:
    """Model and kernels"""

    revision: str | None = option(nonblank, "branch, tag or commit of a Hub model")
    model_id: str | None = option(nonblank, "whose defaults to use (default: told from the checkpoint)")
    device: str | None = option(lambda value: nonblank(str(value)), "cpu, cuda or cuda:N (default: a GPU if present)")
    dit_precision: str = option(_precision, "bf16 (default), fp16, or fp32, which the other parts then follow", "bf16")
    vae_precision: str = option(_precision, "fp32 (default), bf16 or fp16", "fp32")
    text_encoder_precisions: tuple[str, ...] | None = option(
        several(_precision), "bf16 (default), fp16 or fp32; one for all text encoders, or one for each"
    )
    image_encoder_precision: str = option(_precision, "fp32 (default), bf16 or fp16", "fp32")
    text_encoder_quantization: str | None = option(_quantization, "int8, fp8 or off (default)")
    quantization_ignored_layers: tuple[str, ...] | None = option(
        several(nonblank), "parts of the names of layers that are never multiplied in 8 bits"
    )
    max_sequence_length: int = option(number(1, 512, whole=True), "FLUX.1: T5's tokens, with padding (512)", 512)
    kernel_backend: str | None = option(choice(*_KERNELS), "auto (default), cuda, hip, triton, cpu or torch")
    attention_backend: str | None = option(
        choice(*_KERNELS, *_ATTENTION_ONLY, **_SGLANG_ATTENTION),
        "for attention alone: those, or hopper, sdpa, cudnn, flash, aiter, or sage (lossy)",
    )
    enable_torch_compile: bool = option(boolean, "torch.compile each block of the DiT", False)
    enable_breakable_cuda_graph: bool | None = option(boolean, "replay steps as a CUDA graph (default false)")


@dataclass(frozen=True, kw_only=True)
class ApproximateOptions:
    """Faster, with a different result (off by default; a request can set its own)"""

    step_cache: float | None = option(
        number(0, 100), "skip the other blocks while the first one's work has changed by less than this, such as 0.1"
    )
    enable_teacache: bool | None = option(boolean, "another way to ask for --step-cache 0.1")
    sparse_attention: str | None = option(
        choice("off", "tile", "topk", false="off"), "tile: nearby blocks; topk: those with the best pooled scores; off"
    )
    sparsity: float | None = option(number(0, 1), "the share of blocks that it masks (default 0.5)")
    dense_steps: int | None = option(number(0, 1000, whole=True), "steps before it starts (default: a fifth)")
    quantization: str | None = option(
        _quantization, "the blocks' weights and products: int8, fp8 (products only if the GPU can) or off"
    )
    attention_precision: str | None = option(
        choice("off", "int8", "int8-qk", false="off", none="off"),
        "int8: queries and keys, with values rounded where that is faster; int8-qk: exact values; off",
    )


@dataclass(frozen=True)
class EngineOptions(ApproximateOptions, ParallelOptions, MemoryOptions, FileOptions, ModelOptions):
    """Those that are given when a pipeline is loaded."""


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
    seed: int = option(number(0, MAX_SEED, whole=True), "default 42; further outputs of a prompt count up from it", 42)
    num_outputs_per_prompt: int = option(number(1, 1000, whole=True), "default 1", 1)
    scheduler: str | None = option(choice("euler", "unipc", "lcm", uni_pc="unipc"), "euler, unipc or lcm")
    sigmas: tuple[float, ...] | None = option(parsers.sigmas, "each step's noise before the shift, as in 1,0.75,0.5")


@dataclass(frozen=True, kw_only=True)
class FamilyOptions:
    """Sampling, for some models"""

    image_path: Any = option(several(parsers.image), "the first frame: a file or an http(s) URL")
    last_image_path: Any = option(parsers.image, "Wan FLF2V and Wan2.2 I2V: the last frame")
    guidance_scale_2: float | None = option(number(0, 100), "Wan2.2: for the low-noise expert")
    boundary_ratio: float | None = option(number(0, 1), "Wan2.2: that expert takes over below this noise level")
    dmd_denoising_steps: tuple[float, ...] | None = option(
        parsers.timesteps, "Wan: a few-step model's, as in 1000,757,522"
    )
    true_cfg_scale: float | None = option(number(0, 100), "Qwen-Image, FLUX.1: guidance by the negative prompt")
    embedded_cfg_scale: float | None = option(number(0, 100), "FLUX dev: another name for --guidance-scale")
    cfg_normalization: float | None = option(parsers.factor, "Z-Image: caps the guided norm at this many times")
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


Options = TypeVar("Options")


def label(name: str) -> str:
    return "--" + name.replace("_", "-")


def option_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def parse_value(name: str, parse: Parser, value: Any) -> Any:
    try:
        return parse(value)
    except ValueError as accepted:
        raise InputError(f"{name} ({label(name)}) is {parsers.shown(value)}; it must be {accepted}") from None


def parse_options(options: Options, given: Mapping[str, Any]) -> Options:
    """`options` with the given values, each checked. None leaves an option as it is."""
    known = {field.name: field.metadata["parse"] for field in dataclasses.fields(options)}  # type: ignore[arg-type]
    for name in given:
        if name not in known:
            refuse(name, given[name], list(known))
    changes = {n: parse_value(n, known[n], v) for n, v in given.items() if n in known and v is not None}
    return dataclasses.replace(options, **changes)  # type: ignore[type-var]


def refuse(name: str, value: Any, known: list[str]) -> None:
    """Raise for an option that has no effect here, unless its value asks for what ditfuse does anyway."""
    if name in UNSUPPORTED:
        harmless, reason = UNSUPPORTED[name]
        if value is None or any(parsers.means(value, word) for word in harmless):
            return
        accepted = f" (only {' or '.join(harmless)} is accepted)" if harmless else ""
        raise InputError(f"{name} ({label(name)}) is not supported: {reason}{accepted}")
    for kind, home in ((EngineOptions, "ditfuse.load"), (SamplingOptions, "generate")):
        if name in option_names(kind):
            raise InputError(f"{name} is an option of {home}(...)")
    raise InputError(f"there is no option {name}{suggestion(name, known)}")
