"""Options that SGLang Diffusion has, or that ditfuse reserves, and that have no effect here: refused by name."""

# reason: "name name=value ...", where a value is one that asks for what ditfuse does anyway.
_BY_REASON = {
    "ditfuse runs on one device": """
        num_gpus=1 tp_size=1 sp_degree=1 ulysses_degree=1 ring_degree=1 dp_size=1 dp=1 data_parallel_size=1 pp_size=1
        cfg_parallel_size=1 enable_cfg_parallel=false use_fsdp_inference=false hsdp_replicate_dim=1 hsdp_shard_dim=1
        dist_timeout vae_sp=false encoder_parallel nnodes=1 master_port""",
    "only the text encoder can be offloaded": """
        dit_cpu_offload=false dit_layerwise_offload=false image_encoder_cpu_offload=false vae_cpu_offload=false
        dit_offload_prefetch_size pin_cpu_memory=false component_residency layerwise_offload_components
        dit_layerwise_resident_layers max_memory performance_mode=auto|manual""",
    "LoRA files are not read": "lora_path lora_nickname lora_scale lora_merge_mode lora_alpha lora_weight_name",
    "Wan2.1 text to video has no use for it": """
        image_path image_encoder_precision guidance_scale_2 boundary_ratio embedded_cfg_scale true_cfg_scale
        dmd_denoising_steps kv_cache_quant=off""",
    "guidance follows the reference pipeline": "guidance_rescale=0 cfg_normalization=0|false cfg_gate_step",
    "ditfuse keeps the model's maths and precision, and may only round differently": """
        quality=lossless enable_teacache=false cache_dit_config enable_cache_dit=false cache_dit_params
        enable_spectrum=false step_cache sparse_attention mask_strategy_file_path quantization
        quantization_ignored_layers vae_decoder=full""",
    "the model runs eagerly, with no warm-up pass": """
        enable_torch_compile=false regional_compile=false enable_breakable_cuda_graph=false warmup=false
        warmup_mode=off warmup_steps warmup_resolutions""",
    "choose with --attention-backend": """
        attention_backend_config diffusers_attention_backend component_attention_backends
        enable_attention_backend_autotune=false""",
    "every component comes from --model-path, and runs on ditfuse's code": """
        backend=auto trust_remote_code=false pipeline_config_path vae_path transformer_path""",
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
