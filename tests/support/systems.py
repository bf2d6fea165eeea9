"""Tiny random MOVA and LongLive checkpoints, in the released layouts."""

import json
import shutil

import torch
from diffusers import WanPipeline
from safetensors.torch import save_file

from ditfuse.models.mova import Bridge, BridgeConfig
from ditfuse.models.vae.dac import DacConfig, DacDecoder
from ditfuse.pipelines import mova, wan

from .checkpoints import TINY_DIT, randomized, wan_parts
from .families import picture, wan_22_ti2v
from .single_files import respelled

MOVA = {"height": 48, "width": 80, "num_frames": 9, "num_inference_steps": 3, "image_path": picture()}
# Five blocks of two latent frames, through a cache that holds three.
LONGLIVE = {"height": 32, "width": 96, "num_inference_steps": 2, "num_frame_per_block": 2, "local_attn_size": 6}
LONGLIVE |= {"sink_size": 2, "shot_prompts": ["a cat", "a dog"], "shot_durations": [2, 3]}


def _weights(module):
    for name, parameter in randomized(module).named_parameters():
        if name.endswith(("_weight", "alpha")):
            parameter.data.uniform_(0.5, 1.5)
    return respelled(module)


def save_mova(folder):
    torch.manual_seed(0)
    WanPipeline(**wan_parts()).save_pretrained(folder)
    shutil.rmtree(folder / "transformer")
    (folder / "vae").rename(folder / "video_vae")
    tower = {"ffn_dim": 40, "freq_dim": 32, "text_dim": TINY_DIT["text_dim"]}
    video = {**tower, "dim": 48, "num_heads": 3, "num_layers": 3, "in_dim": 36, "out_dim": 16, "patch_size": [1, 2, 2]}
    audio = {**tower, "dim": 32, "num_heads": 2, "num_layers": 2, "in_dim": 8, "out_dim": 8, "patch_size": [1]}
    bridge = {"visual_layers": 3, "audio_layers": 2, "visual_hidden_dim": 48, "audio_hidden_dim": 32, "head_dim": 16}
    for name, config, build in (
        ("video_dit", video, mova.build_tower),
        ("video_dit_2", video, mova.build_tower),
        ("audio_dit", audio, mova.build_tower),
        ("dual_tower_bridge", bridge, lambda config: Bridge(BridgeConfig.read(config))),
        ("audio_vae", {"latent_dim": 8, "decoder_dim": 32}, lambda config: DacDecoder(DacConfig.read(config))),
    ):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
        stored = _weights(build(config))
        if name == "audio_vae":  # Quiet enough that tanh does not flatten it.
            stored = {key: t / 4 if key.endswith("weight") else t for key, t in stored.items()}
        save_file(stored, folder / name / "diffusion_pytorch_model.safetensors")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "MOVA", "boundary_ratio": 0.9}))
    schedule = {"shift": 5.0, "sigma_min": 0.0, "extra_one_step": True}
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(schedule))
    return folder


def save_longlive(folder, head_size=16, text_dim=24):
    """The base folder, with LongLive's file in it as longlive.pt."""
    torch.manual_seed(0)
    base = wan_22_ti2v(attention_head_dim=head_size, text_dim=text_dim)
    base.save_pretrained(folder)
    stored = _weights(wan.build_dit(dict(base.transformer.config)))
    content = {"generator": {"model." + key: t.bfloat16() for key, t in stored.items()}, "merged_lora": True}
    torch.save(content, folder / "longlive.pt")
    return folder
