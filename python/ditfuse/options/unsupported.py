"""SGLang Diffusion's options that ditfuse has no counterpart of.

Each table is {reason: "name name=value|value ..."}. Those values ask for what ditfuse does anyway, and pass in silence.
"""

import fnmatch
from typing import Any

from ..errors import InputError
from . import parsers
from .fields import label

# They only tune speed or memory, or what is logged: accepted with a note.
_IGNORED = {
    "the ranks share the work by guidance, tokens and heads; see --sp-degree and --tp-size": """
        pp_size=1 enable_sequence_shard=true""",
    "the encoders and the VAE run on one rank": """
        vae_sp=false encoder_parallel vae_config.use_parallel_tiling=false vae_config.use_parallel_decode=false
        vae_config.parallel_decode_mode *.parallel_folding=false *.parallel_folding_mode""",
    "choose GPUs with --device or CUDA_VISIBLE_DEVICES, and CPUs with numactl": "gpu_ids numa_node",
    "NCCL follows its own environment variables": "enable_nccl_nvls=false",
    "one block is fetched ahead, and a network's blocks all stay or all stream": """
        dit_offload_prefetch_size=0|1 dit_layerwise_resident_layers=0 dit_layerwise_residency_policy
        dit_layerwise_residency_lifetime layerwise_prefetch_size layerwise_resident_layers layerwise_residency_policy
        layerwise_residency_lifetime""",
    "weights are read a block at a time, straight to their place": """
        direct_gpu_weight_loading=false component_direct_gpu_weight_loading.*=false vae_config.load_encoder=true
        vae_config.load_decoder=true dit_config.prefix""",
    "the VAE decodes one latent frame at a time, and --vae-tiling chooses its own tiles": """
        vae_slicing=true vae_config.tile_sample_* vae_config.blend_num_frames vae_config.use_temporal_tiling=false""",
    "a LoRA is merged unless the weights are packed; --lora-dir offers others to a server's clients": """
        lora_merge_mode=auto|merge max_device_loras""",
    "a LoRA is known by its file's name": "lora_nickname=default",
    "--enable-torch-compile always compiles block by block, in torch's default mode": """
        regional_compile=false|true offload_during_compile=false dit_config.torch_compile_mode=default""",
    "a CUDA graph is captured for each output, at its own sizes": "bcg_text_buckets bcg_extra_warmup_sampling_params",
    "`ditfuse tune` times the backends once, ahead of any request": "enable_attention_backend_autotune=false",
    "ditfuse's backends take no settings, and its sparse attention has --sparsity": "attention_backend_config",
    "--dit-precision and --vae-precision alone set the arithmetic": """
        disable_autocast=true allow_cudnn_tf32=true allow_bf16_reduced_precision_reduction=true
        enable_vae_conv3d_winograd=false""",
    "the step cache has one setting, --step-cache": "cache_dit_params teacache_params",
    "recent prompts' encodings are always kept": """
        disable_conditioning_cache=false conditioning_cache_max_size_mb enable_cache_report=false""",
    "requests run one at a time, in order": """
        batching_mode batching_max_size=1 batching_delay_ms batching_config enable_batching_metrics=false
        allow_dynamic_batching=false async_output_save=false sleep_on_idle=true|false""",
    "it is an option of `ditfuse serve`": "host port api_key webui=false webui_port served_model_name",
    "there is no scheduler process": "scheduler_port scheduler_rpc_timeout",
    "a port that is taken is always an error": "strict_ports=true",
    "a server always has /metrics": "enable_metrics=true",
    "a server stops after the step that it is in": "http_graceful_shutdown_timeout",
    "requests are limited by --max-steps, --max-pixels and --max-frames": "request_time_limit=0|off",
    "a request can never name a path or a URL, and its uploads stay with its job": """
        input_save_path allowed_local_media_paths allow_local_media_files=false no_allow_local_media_files=true
        allowed_media_domains allow_private_media_hosts=false media_url_max_file_size_mb media_url_timeout
        allow_request_lora_paths=false""",
    "see --log-level, --profile and --perf-dump-path": """
        debug=false suppress_logs=false enable_layerwise_nvtx_marker=false enable_trace=false otlp_traces_endpoint
        otlp_service_name log_requests=false log_requests_level log_requests_format log_requests_target
        uvicorn_access_log_exclude_prefixes request_id""",
    "a video's encoding follows --output-quality": "x264_preset",
    "code from a checkpoint is never run": "trust_remote_code=false",
    "frames come from Python's Output, or from a .safetensors output": """
        return_frames=false return_file_paths_only=true""",
}

# They would change the result, or leave out something that the user relies on.
_REFUSED = {
    "frames are not post-processed": """
        enable_frame_interpolation=false frame_interpolation_exp=1 frame_interpolation_scale=1
        frame_interpolation_model_path enable_upscaling=false upscaling_scale=4 upscaling_model_path""",
    "there are no 4-bit products; see --quantization, and the GGUF and NVFP4 files that --transformer-path reads": """
        enable_svdquant=false quantized_model_path quantization_precision quantization_rank
        quantization_act_unsigned=false quantization_overrides dit_config.quant_config""",
    "that network is not set on its own; see --transformer-path, --dit-precision, --quantization and their like": """
        component_paths.* component_weights_paths.* component_precisions.* component_quantizations.*
        component_quantization_ignored_layers.*""",
    "--kv-cache-quant nvfp4 has no settings": "kv_cache_quant_*",
    "the approximations are step_cache (--step-cache), sparse_attention (--sparse-attention) and 8 bits": """
        enable_spectrum=false spectrum_* w taylor_order history_size window_size flex_window cfg_gate_step=1
        progressive_mode=fullres progressive_levels=1 progressive_delta step_precision ulysses_comm_quantization
        skip_softmax_params mask_strategy_file_path moba_config_path""",
    "attention's backend is chosen at loading, with --attention-backend": "attention_backend_override",
    "the model's own VAE decodes": "vae_decoder=full default_vae_decoder=full light_decoder_path light_decoder_arch",
    "the checkpoint tells which pipeline and task it is; see --model-id and --config": """
        pipeline pipeline_class_name pipeline_config_path model_variant task_type data_type text_encoder_configs
        model_type=auto|diffusion no_override_protected_fields=false""",
    "choose the solver with --scheduler": "scheduler_class_override",
    "give the size with --width and --height": "resolution",
    "LongLive's cache is set by --sink-size and --local-attn-size": "realtime_causal_*",
    "prompts are used as they are written": """
        enable_prompt_rewrite=false pe_server_url prompt_enhancer_config srt_encoder_* system_prompt bot_task""",
    "on_step in Python sees every step's latents": """
        return_trajectory_latents=false return_trajectory_decoded=false rollout=false rollout_* preview_interval=0""",
    "to span machines, start the same command with torchrun": "nnodes=1 node_rank=0 dist_init_addr",
    "all stages run in one server": """
        disagg_role=monolithic disagg_* stage_* encoder_urls prompt_encoder_urls image_encoder_urls denoiser_urls
        decoder_urls encoder_tp denoiser_tp denoiser_sp denoiser_ulysses denoiser_ring decoder_sp""",
    "--api-key guards every route": "admin_api_key media_gateway_key_file",
    "give a server's clients a folder of LoRAs with --lora-dir": "lora_paths",
    "a request takes the LoRAs that set_lora has chosen": "lora",
    "nothing is started without being run": "dry_run=false",
    "it is for a model that ditfuse has no pipeline of; --backend diffusers takes --diffusers-kwargs": """
        minimax_h3_* task target conditions ltx2_two_stage_device_mode load_diffusion_decoder=false
        use_diffusion_decoder=false diffusion_decoder_* auto_duration=false auto_duration_* sound_duration
        enable_cfg_renorm=false cfg_renorm_min action action_* translation_speed rotation_speed_deg pitch_limit_deg
        streaming=false refiner_chunked=false domain_id domain_name raw_action_dim video_path audio_path
        pose_video_path num_clip sr_* flux3_* mxfp8=false reference_images reference_timeline i0_renoise_t sink_clean
        no_sink_clean""",
}

# Ours too, but SGLang's scripts give them at loading or with a request alike. These values pass in the wrong place.
_AS_IF_UNSET = """
    adjust_frames=false num_frames_round_down=false guidance_rescale=0 generator_device=cpu step_cache=0
    backend=auto performance_mode=auto|manual tp_size=1 enable_cfg_parallel=false warmup=false"""

Table = dict[str, tuple[list[str], str]]


def _by_name(by_reason: dict[str, str]) -> Table:
    return {
        name: (values.split("|") if values else [], reason)
        for reason, entries in by_reason.items()
        for name, _, values in (entry.partition("=") for entry in entries.split())
    }


IGNORED = _by_name(_IGNORED)
UNSUPPORTED = _by_name(_REFUSED)
_USUAL = _by_name({"": _AS_IF_UNSET})


def is_as_if_unset(name: str, value: Any) -> bool:
    return name in _USUAL and any(parsers.means(value, word) for word in _USUAL[name][0])


def _entry_for(name: str, table: Table) -> tuple[list[str], str] | None:
    return table.get(name) or next((table[pattern] for pattern in table if fnmatch.fnmatchcase(name, pattern)), None)


def is_listed(name: str) -> bool:
    return len(name) < 100 and bool(_entry_for(name, UNSUPPORTED) or _entry_for(name, IGNORED))


def remark_on(name: str, value: Any) -> list[str]:
    """The note, if any, for an option that is listed. Raises InputError if it is refused."""
    refusal = _entry_for(name, UNSUPPORTED)
    harmless, reason = refusal or _entry_for(name, IGNORED) or ([], "")
    if value is None or any(parsers.means(value, word) for word in harmless):
        return []
    if refusal:
        accepted = f" (only {' or '.join(harmless)} is accepted)" if harmless else ""
        raise InputError(f"{name} ({label(name)}) is not supported: {reason}{accepted}")
    return [f"{label(name)} has no effect here: {reason}"]
