"""diffusers' blocks at their families' real widths. Each has a function that makes it, and one for its arguments."""

import torch
from diffusers.models.attention import JointTransformerBlock
from diffusers.models.transformers.cogvideox_transformer_3d import CogVideoXBlock
from diffusers.models.transformers.transformer_chroma import ChromaTransformerBlock
from diffusers.models.transformers.transformer_cosmos import CosmosTransformerBlock
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from diffusers.models.transformers.transformer_flux2 import Flux2SingleTransformerBlock, Flux2TransformerBlock
from diffusers.models.transformers.transformer_flux3 import Flux3ModeTransformerBlock
from diffusers.models.transformers.transformer_hunyuan_video15 import HunyuanVideo15TransformerBlock
from diffusers.models.transformers.transformer_krea2 import Krea2TransformerBlock
from diffusers.models.transformers.transformer_ltx2 import LTX2VideoTransformerBlock
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from diffusers.models.transformers.transformer_z_image import ZImageTransformerBlock


def turns(*shape, head=128):
    return torch.polar(torch.ones(*shape, head // 2), torch.randn(*shape, head // 2))


def cos_sin(*shape, head=128):
    return tuple(table.repeat_interleave(2, -1) for table in torch.view_as_real(turns(*shape, head=head)).unbind(-1))


def wan(width, hidden, per_token=False):
    def arguments(draw, image, text):
        time = draw(1, image, 6, width) if per_token else draw(1, 6, width)
        return draw(1, image, width), draw(1, text, width), time, cos_sin(1, image, 1)

    return lambda: WanTransformerBlock(width, hidden, width // 128, cross_attn_norm=True), arguments


def flux(block, width, *tables):
    def arguments(draw, image, text):
        streams = draw(1, image, width), draw(1, text, width)
        if block is Flux2SingleTransformerBlock:
            streams = draw(1, text + image, width), None
        return *streams, *(draw(1, count * width) for count in tables), cos_sin(text + image)

    return lambda: block(width, width // 128, 128), arguments


def qwen_arguments(draw, image, text):
    return draw(1, image, 3072), draw(1, text, 3072), None, draw(1, 3072), (turns(image), turns(text))


def z_arguments(draw, image, text):
    return draw(1, image + text, 3840), None, turns(1, image + text), draw(1, 256)


WITH_RECIPES = {
    "wan-1.3b": wan(1536, 8960),
    "wan-5b": wan(3072, 14336, per_token=True),
    "wan-14b": wan(5120, 13824),
    "qwen-image": (lambda: QwenImageTransformerBlock(3072, 24, 128), qwen_arguments),
    "z-image": (lambda: ZImageTransformerBlock(0, 3840, 30, 30, 1e-5, True), z_arguments),
    "flux1-double": flux(FluxTransformerBlock, 3072, 1),
    "flux1-single": flux(FluxSingleTransformerBlock, 3072, 1),
    "flux2-4b-double": flux(Flux2TransformerBlock, 3072, 6, 6),
    "flux2-4b-single": flux(Flux2SingleTransformerBlock, 3072, 3),
}


def sd3_arguments(draw, image, text):
    return draw(1, image, 2432), draw(1, text, 2432), draw(1, 2432)


def cogvideox_arguments(draw, image, text):
    return draw(1, image, 3072), draw(1, text, 3072), draw(1, 512), cos_sin(image, head=64)


def chroma_arguments(draw, image, text):
    return draw(1, image, 3072), draw(1, text, 3072), draw(1, 12, 3072), cos_sin(text + image)


def hunyuan_arguments(draw, image, text):
    return draw(1, image, 2048), draw(1, text, 2048), draw(1, 2048), torch.ones(1, text, dtype=bool), cos_sin(image)


def minimax_arguments(draw, image, text):
    rows = torch.arange(text + image) // text % 6
    return draw(1, text + image, 5376), draw(2, 2688), rows, cos_sin(text + image, head=96)


def krea_arguments(draw, image, text):
    return draw(1, text + image, 6144), draw(1, 1, 6 * 6144), cos_sin(text + image)


def flux3_arguments(draw, image, text):
    return draw(1, image, 3072), draw(1, image, 3 * 3072), cos_sin(image)


def cosmos_arguments(draw, image, text):
    return draw(1, image, 2048), draw(1, text, 1024), draw(1, 2048), draw(1, 3 * 2048), cos_sin(image)


def ltx2():
    video = {"dim": 4096, "num_attention_heads": 32, "attention_head_dim": 128, "cross_attention_dim": 4096}
    audio = {"audio_dim": 2048, "audio_num_attention_heads": 32, "audio_attention_head_dim": 64}
    return LTX2VideoTransformerBlock(**video, **audio, audio_cross_attention_dim=2048, rope_type="split")


def ltx2_arguments(draw, image, text):
    def rotation(tokens, head):
        return tuple(table.transpose(1, 2) for table in torch.randn(2, 1, tokens, 32, head // 2))

    audio = text // 4
    streams = draw(1, image, 4096), draw(1, audio, 2048), draw(1, text, 4096), draw(1, text, 2048)
    tables = (draw(1, 1, count * width) for count in (6, 4, 1) for width in (4096, 2048))
    rotations = rotation(image, 128), rotation(audio, 64), rotation(image, 64), rotation(audio, 64)
    return *streams, *tables, None, None, *rotations


TRACED = {
    "sd3.5-large": (lambda: JointTransformerBlock(2432, 38, 64, qk_norm="rms_norm"), sd3_arguments),
    "cogvideox-5b": (lambda: CogVideoXBlock(3072, 48, 64, 512, attention_bias=True), cogvideox_arguments),
    "chroma-double": (lambda: ChromaTransformerBlock(3072, 24, 128), chroma_arguments),
    "hunyuanvideo-1.5": (lambda: HunyuanVideo15TransformerBlock(16, 128, 4.0), hunyuan_arguments),
    "minimax-h3": (lambda: MiniMaxH3TransformerBlock(5376, 56, 128, 14336, 2688, 1e-5, 1e-5), minimax_arguments),
    "krea-2": (lambda: Krea2TransformerBlock(6144, 16384, 48, 12, 1e-5), krea_arguments),
    "flux3": (lambda: Flux3ModeTransformerBlock(3072, 24, 128), flux3_arguments),
    "cosmos-2b": (lambda: CosmosTransformerBlock(16, 128, 1024), cosmos_arguments),
    "ltx-2": (ltx2, ltx2_arguments),
}
BLOCKS = WITH_RECIPES | TRACED
