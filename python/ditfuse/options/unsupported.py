"""Options that SGLang Diffusion has, and that have no effect here: refused by name."""

# reason: "name name=value ...", where a value is one that asks for what ditfuse does anyway.
_BY_REASON = {
    "layers are not split; see --sp-degree, --enable-cfg-parallel and --use-fsdp-inference": """
        tp_size=1 pp_size=1 cfg_parallel_size=1""",
    "the encoders and the VAE run on one rank": "vae_sp=false encoder_parallel",
    "to span machines, start the same command with torchrun": "nnodes=1",
    "see --max-memory and the --*-offload flags; one block is fetched ahead": """
        dit_offload_prefetch_size=0|1 component_residency layerwise_offload_components dit_layerwise_resident_layers
        performance_mode=auto|manual""",
    "a LoRA is known by its path, which may end in a file's name, and is merged": """
        lora_nickname=default lora_merge_mode=auto|merge lora_weight_name""",
    "give each shot's length with --shot-durations": "chunks_per_shot=0",
    "guidance follows the reference pipeline": "guidance_rescale=0 cfg_gate_step",
    "the approximations are step_cache (--step-cache), sparse_attention (--sparse-attention) and 8 bits": """
        quality=lossless cache_dit_config enable_cache_dit=false cache_dit_params enable_spectrum=false
        mask_strategy_file_path vae_decoder=full""",
    "--enable-torch-compile always compiles block by block": "regional_compile=false|true",
    "there is no warm-up pass": "warmup=false warmup_mode=off warmup_steps warmup_resolutions",
    "choose with --attention-backend": """
        attention_backend_config diffusers_attention_backend component_attention_backends
        enable_attention_backend_autotune=false""",
    "every model runs on ditfuse's own code": "backend=auto trust_remote_code=false pipeline_config_path",
    "set precision with --dit-precision and --vae-precision": "disable_autocast=true vae_decode_precision",
    "noise is drawn on the CPU, so that a seed means the same on every device": "generator_device=cpu",
    "the frame count is never changed for you": "adjust_frames=false num_frames_round_down=false",
    "frames are not post-processed": "enable_frame_interpolation=false enable_upscaling=false",
    "save as .safetensors, or read Output.frames in Python": "return_frames=false",
    "it is a server's option": "host port scheduler_port webui=false webui_port api_key batching_max_size=1",
}

UNSUPPORTED: dict[str, tuple[list[str], str]] = {
    name: (values.split("|") if values else [], reason)
    for reason, entries in _BY_REASON.items()
    for name, _, values in (entry.partition("=") for entry in entries.split())
}
