"""What the VAEs' authors, and so ComfyUI, call the tensors of diffusers' classes."""

import re
from typing import Any

from .names import Spelling


def _rewriting(*rules: tuple[str, Any]) -> Spelling:
    def spell(name: str) -> list[str]:
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return [name]

    return spell


def wan(config: Any) -> Spelling:
    """Wan2.1's and Qwen-Image's number all the layers of a coder in one list. Wan2.2's has a list for each stage."""
    depth, positions = config.num_res_blocks, {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}

    def stage(found: re.Match[str]) -> str:
        way, number = found[1], int(found[2])
        layer = int(found[3]) if found[3] else depth + (way == "up")
        if config.is_residual:
            return f"{way}samples.{number}.{way}samples.{layer}"
        return f"upsamples.{number * (depth + 2) + layer}"

    return _rewriting(
        (r"\.(norm|conv)([12])\.", lambda m: f".residual.{positions[m[1] + m[2]]}."),
        (r"(up|down)_blocks\.(\d+)\.(?:resnets\.(\d+)|upsamplers\.0|upsampler|downsampler)", stage),
        (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
        ("down_blocks", "downsamples"),
        ("conv_shortcut", "shortcut"),
        ("conv_in|^quant_conv", "conv1"),
        ("^post_quant_conv", "conv2"),
        ("norm_out", "head.0"),
        ("conv_out", "head.2"),
    )


def latent_diffusion(config: Any) -> Spelling:
    """FLUX's, which Z-Image shares. Its decoder numbers the stages from the picture's end."""
    last = len(config.block_out_channels) - 1
    return _rewriting(
        (r"up_blocks\.(\d+)", lambda m: f"up.{last - int(m[1])}"),
        ("down_blocks", "down"),
        (r"mid_block\.resnets\.(\d)", lambda m: f"mid.block_{int(m[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        ("resnets", "block"),
        (r"samplers\.0", "sample"),
        (r"to_out\.0", "proj_out"),
        (r"to_([qkv])\.", r"\1."),
        ("group_norm", "norm"),
        ("conv_shortcut", "nin_shortcut"),
        ("conv_norm_out", "norm_out"),
        ("^quant_conv", "encoder.quant_conv"),
        ("^post_quant_conv", "decoder.post_quant_conv"),
    )
