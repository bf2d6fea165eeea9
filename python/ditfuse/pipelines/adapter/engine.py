"""Which engine options a diffusers pipeline can honour, and the precisions that follow from them."""

from typing import Any

from torch import nn

from ...errors import InputError, note
from ...options import EngineOptions, ParallelOptions, WarmupOptions, label, option_names
from ...runtime.distributed.mesh import launched
from .model import DiffusersModel

_HONOURED = """backend revision device dit_precision vae_precision vae_decode_precision image_encoder_precision
    text_encoder_precisions text_encoder_quantization quantization quantization_ignored_layers attention_precision
    max_sequence_length kernel_backend attention_backend lora_path lora_scale lora_target lora_alpha vae_tiling
    step_cache enable_teacache max_memory performance_mode component_residency pin_cpu_memory dit_cpu_offload
    dit_layerwise_offload text_encoder_cpu_offload image_encoder_cpu_offload vae_cpu_offload"""
_ONLY_SPEED = ("enable_torch_compile", "enable_breakable_cuda_graph", "text_encoder_attention_backend")
_OFF = (None, False, "off", "auto")


def check_options(engine: EngineOptions) -> None:
    """Those that no pipeline could honour."""
    usual = EngineOptions()
    changed = [name for name in option_names(engine) if getattr(engine, name) not in (getattr(usual, name), *_OFF)]
    idle = [name for name in changed if name in (*_ONLY_SPEED, *option_names(ParallelOptions))]
    taken = {*_HONOURED.split(), *option_names(WarmupOptions), *idle}
    if refused := [f"{name} ({label(name)})" for name in changed if name not in taken]:
        raise InputError(f"{', '.join(refused)} cannot be used with a pipeline that runs through diffusers")
    if (launched() or 1) > 1 and engine.num_gpus:
        raise InputError("a pipeline that runs through diffusers uses one device; start it without torchrun")
    if idle := [label(name) for name in idle if getattr(engine, name) != 1 or name in _ONLY_SPEED]:
        note(f"{', '.join(idle)}: no effect on a pipeline that runs through diffusers, uncompiled and on one device")


def check_model(model: DiffusersModel) -> None:
    engine = model.engine
    if engine.given_sequence_length and "max_sequence_length" not in model.arguments:
        raise InputError(f"max_sequence_length (--max-sequence-length) is not supported by {model.model_id}")
    if engine.vae_tiling and not hasattr(getattr(model.empty, "vae", None), "enable_tiling"):
        raise InputError(f"vae_tiling (--vae-tiling) is not supported by {model.model_id}'s VAE")
    networks = {name: part for name in model.usual_parts if isinstance(part := getattr(model.empty, name), nn.Module)}
    layers = [
        f"{name}.{path}"
        for name, network in networks.items()
        if quantization_of(engine, name)
        for path, layer in network.named_modules()
        if isinstance(layer, nn.Linear)
    ]
    for part in engine.quantization_ignored_layers or ():
        if not any(part in path for path in layers):
            raise InputError(f"--quantization-ignored-layers has {part!r}, which is in the name of no quantised layer")
    _check_precisions(model, networks)


def is_denoiser(name: str) -> bool:
    return "transformer" in name or name in ("unet", "prior", "decoder")


def quantization_of(engine: EngineOptions, name: str) -> str | None:
    method = engine.quantization if is_denoiser(name) else None
    if name.startswith("text_encoder"):
        method = engine.text_encoder_quantization
    return None if method == "off" else method


def precision_of(model: DiffusersModel, name: str) -> str:
    """Most pipelines hand one network's result to the next as it is. Those with Wan's VAE convert it."""
    engine = model.engine
    if name == "vae" and type(getattr(model.empty, "vae", None)).__name__ == "AutoencoderKLWan":
        return engine.vae_decode_precision or engine.vae_precision
    return engine.dit_precision


def _check_precisions(model: DiffusersModel, networks: dict[str, Any]) -> None:
    engine = model.engine
    asked = [("vae", "vae_precision"), ("vae", "vae_decode_precision"), ("image_encoder", "image_encoder_precision")]
    for part, name in [*asked, ("text_encoder", "text_encoder_precisions")]:
        value = getattr(engine, name)
        used = precision_of(model, part)
        if part not in networks or value is None or {used} == ({*value} if isinstance(value, tuple) else {value}):
            continue
        if value != getattr(EngineOptions, name):
            raise InputError(f"{name} ({label(name)}) must be {used}: {model.model_id} takes one precision for all")
        if not (part == "vae" and engine.vae_decode_precision):
            note(f"{model.model_id} takes one precision for all, so its {part} is loaded as {used}, and not {value}")
