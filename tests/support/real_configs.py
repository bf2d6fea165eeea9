"""The released transformers' sizes, as arguments of diffusers' classes."""

from typing import Any, NamedTuple

import diffusers

from ditfuse.models.flux import Flux2Config, Flux2DiT, FluxConfig, FluxDiT
from ditfuse.models.qwen_image import QwenImageConfig, QwenImageDiT
from ditfuse.pipelines import wan, z_image

from .checkpoints import WAN_1_3B, WAN_14B


class Real(NamedTuple):
    theirs: Any
    build: Any
    sizes: dict
    billions: float


WAN = diffusers.WanTransformer3DModel, wan.build_dit
FLUX = diffusers.FluxTransformer2DModel, lambda config: FluxDiT(FluxConfig.read(config))
FLUX2 = diffusers.Flux2Transformer2DModel, lambda config: Flux2DiT(Flux2Config.read(config))
QWEN = diffusers.QwenImageTransformer2DModel, lambda config: QwenImageDiT(QwenImageConfig.read(config))
TI2V = {"num_attention_heads": 24, "ffn_dim": 14336, "num_layers": 30, "in_channels": 48, "out_channels": 48}
KLEIN_4B = {"num_attention_heads": 24, "num_layers": 5, "num_single_layers": 20, "joint_attention_dim": 7680}
KLEIN_9B = {"num_attention_heads": 32, "num_layers": 8, "num_single_layers": 24, "joint_attention_dim": 12288}
REAL = {
    "wan-1.3b": Real(*WAN, WAN_1_3B, 1.4),
    "wan-14b": Real(*WAN, WAN_14B, 14.3),
    "wan2.1-i2v": Real(*WAN, {**WAN_14B, "in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}, 16.4),
    "wan2.2-i2v": Real(*WAN, {**WAN_14B, "in_channels": 36}, 14.3),
    "wan2.2-ti2v": Real(*WAN, TI2V, 5.0),
    "qwen-image": Real(*QWEN, {}, 20.4),
    "qwen-image-edit-2511": Real(*QWEN, {"zero_cond_t": True}, 20.4),
    "z-image": Real(diffusers.ZImageTransformer2DModel, z_image.build_dit, {"axes_lens": [1536, 512, 512]}, 6.2),
    "flux.1-dev": Real(*FLUX, {"guidance_embeds": True}, 11.9),
    "flux.1-schnell": Real(*FLUX, {}, 11.9),
    "flux.2-dev": Real(*FLUX2, {}, 32.2),
    "flux.2-klein-4b": Real(*FLUX2, {**KLEIN_4B, "guidance_embeds": False}, 3.9),
    "flux.2-klein-9b": Real(*FLUX2, {**KLEIN_9B, "guidance_embeds": False}, 9.1),
}
