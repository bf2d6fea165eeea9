"""The options that are given when a pipeline is loaded."""

from dataclasses import dataclass
from typing import Any

from .fields import option, option_names
from .parsers import boolean, byte_count, choice, keywords, nonblank, number, resolution, several
from .residency import residency

_precision = choice("bf16", "fp16", "fp32", bfloat16="bf16", float16="fp16", float32="fp32")
_quantization = choice("off", "fp8", "int8", false="off", none="off", convrot_int8="int8")
_count = number(1, 4096, whole=True)
_KERNELS = ("auto", "cuda", "hip", "triton", "cpu", "torch")
_ATTENTION_ONLY = ("hopper", "sdpa", "cudnn", "flash", "aiter", "sage")
_SGLANG_ATTENTION = {"torch_sdpa": "sdpa", "torch_cudnn_sdpa": "cudnn", "fa": "flash", "sage_attn": "sage"}
attention = choice(*_KERNELS, *_ATTENTION_ONLY, **_SGLANG_ATTENTION)


class _Usual(int):
    """A default, which can be told from the same number when that is given."""


@dataclass(frozen=True)
class FileOptions:
    """Files that replace or change a part of the model"""

    transformer_path: str | None = option(nonblank, "a .safetensors, .gguf or .pt file, or a folder")
    transformer_2_path: str | None = option(nonblank, "the same, for the low-noise expert")
    vae_path: str | None = option(nonblank, "the same, for the VAE")
    text_encoder_path: str | None = option(nonblank, "the same, for the text encoder (FLUX.1: CLIP)")
    text_encoder_2_path: str | None = option(nonblank, "the same, for FLUX.1's T5")
    image_encoder_path: str | None = option(nonblank, "the same, for Wan2.1's CLIP or Qwen's vision tower")
    tokenizer_path: str | None = option(nonblank, "Ming: a folder or Hub id, if the model's folder has no tokenizer")
    lora_path: tuple[str, ...] | None = option(
        several(nonblank), "LoRA, DoRA, LoKr or LoHa files, here or on the Hub (owner/name/file)"
    )
    lora_scale: tuple[float, ...] | None = option(several(number(-100, 100)), "default 1; one for all, or for each")
    lora_target: tuple[str, ...] | None = option(
        several(nonblank), "all (default), transformer, transformer_2, text_encoder or text_encoder_2"
    )
    lora_alpha: tuple[float | None, ...] | None = option(
        several(lambda alpha: alpha if alpha is None else number(0, 1e6)(alpha)),
        "for layers with no alpha tensor, in place of a file's metadata",
    )


@dataclass(frozen=True)
class MemoryOptions:
    """Memory (by default, planned from what is free)"""

    performance_mode: str | None = option(
        choice("auto", "speed", "memory", manual="auto"), "auto (default); speed offloads only if it must; memory, all"
    )
    component_residency: dict[str, str] | None = option(
        residency, "NETWORK=MODE, as in dit=resident, vae=component-offload or text_encoder=layerwise-offload"
    )
    max_memory: int | None = option(byte_count, "plan for this much on each device, such as 12GB")
    dit_cpu_offload: bool | None = option(boolean, "keep the DiT off the device except while it samples")
    dit_layerwise_offload: bool | None = option(boolean, "keep only two of its blocks on the device")
    text_encoder_cpu_offload: bool | None = option(boolean, "keep it off the device (default: if it is over 1 GiB)")
    image_encoder_cpu_offload: bool | None = option(boolean, "the same")
    vae_cpu_offload: bool | None = option(boolean, "keep the VAE off the device except while it runs")
    pin_cpu_memory: bool = option(boolean, "pin offloaded weights, for faster copies (default true)", True)
    vae_tiling: bool = option(boolean, "decode in tiles: less memory, slightly different pixels", False)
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
    tp_size: int | None = option(_count, "ranks that each hold some heads and feed-forward columns")
    dp_size: int | None = option(_count, "replicas, which take different outputs")
    use_fsdp_inference: bool = option(boolean, "spread the DiT's weights over the ranks", False)
    hsdp_replicate_dim: int | None = option(_count, "copies of those weights")
    hsdp_shard_dim: int | None = option(_count, "ranks that hold each copy")
    dist_timeout: float = option(number(1, 10**6), "seconds to wait for another rank (default 3600)", 3600)
    master_port: int | None = option(number(1, 65535, whole=True), "on loopback (default: a free one)")


@dataclass(frozen=True)
class ModelOptions:
    """Model and kernels"""

    backend: str = option(
        choice("auto", "ditfuse", "diffusers", sglang="ditfuse"),
        "whose pipeline runs: ditfuse, diffusers, or auto (default): ours where we have one",
        "auto",
    )
    revision: str | None = option(nonblank, "branch, tag or commit of a Hub model")
    model_id: str | None = option(nonblank, "whose defaults to use (default: told from the checkpoint)")
    device: str | None = option(lambda value: nonblank(str(value)), "cpu, cuda or cuda:N (default: a GPU if present)")
    dit_precision: str = option(_precision, "bf16 (default), fp16, or fp32, which the other parts then follow", "bf16")
    vae_precision: str = option(_precision, "fp32 (default), bf16 or fp16", "fp32")
    vae_decode_precision: str | None = option(_precision, "the same, for its decoder alone")
    text_encoder_precisions: tuple[str, ...] | None = option(
        several(_precision), "bf16 (default), fp16 or fp32; one for all text encoders, or one for each"
    )
    image_encoder_precision: str = option(_precision, "fp32 (default), bf16 or fp16", "fp32")
    text_encoder_quantization: str | None = option(_quantization, "int8, fp8 or off (default)")
    quantization_ignored_layers: tuple[str, ...] | None = option(
        several(nonblank), "parts of the names of layers that are never multiplied in 8 bits"
    )
    max_sequence_length: int = option(number(1, 512, whole=True), "FLUX.1: T5's tokens, padded (512)", _Usual(512))
    kernel_backend: str | None = option(choice(*_KERNELS), "auto (default), cuda, hip, triton, cpu or torch")
    attention_backend: str | None = option(
        attention, "for attention alone: those, or hopper, sdpa, cudnn, flash, aiter, or sage (lossy)"
    )
    text_encoder_attention_backend: str | None = option(attention, "Ming: the same, for its thinker")
    enable_torch_compile: bool = option(boolean, "torch.compile each block of the DiT", False)
    enable_breakable_cuda_graph: bool | None = option(boolean, "replay steps as a CUDA graph (default false)")

    @property
    def given_sequence_length(self) -> int | None:
        return None if isinstance(self.max_sequence_length, _Usual) else self.max_sequence_length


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
class WarmupOptions:
    """Warm-up (any of these turns it on; results are the same)"""

    warmup: bool | None = option(boolean, "first run a step and a decoding that are thrown away (default false)")
    warmup_steps: int | None = option(number(1, 1000, whole=True), "default 1")
    warmup_resolutions: tuple[tuple[int, int], ...] | None = option(several(resolution), "such as 832x480")
    warmup_num_frames: int | None = option(number(1, 10**7, whole=True), "default: the request's, or the model's")
    warmup_sampling_params: dict[str, Any] | None = option(keywords, "any other sampling options, as JSON")

    @property
    def warms_up(self) -> bool:
        asked = any(getattr(self, name) for name in option_names(WarmupOptions))
        return asked and self.warmup is not False


@dataclass(frozen=True)
class EngineOptions(WarmupOptions, ApproximateOptions, ParallelOptions, MemoryOptions, FileOptions, ModelOptions):
    """Those that are given when a pipeline is loaded."""
