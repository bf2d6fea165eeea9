"""Tiny random pipelines that only diffusers has, saved by it in the released layouts."""

import json
import string
from pathlib import Path
from typing import NamedTuple

import diffusers
import numpy as np
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from .checkpoints import letter_tokenizer, randomized
from .families import CHAT, CLIP, JOINT, LANGUAGE, character_tokenizer, picture_vae, shifting

T5 = {"d_model": 24, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "feed_forward_proj": "gated-gelu"}
MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
VISION_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]


def t5(vocabulary):
    return randomized(transformers.T5EncoderModel(transformers.T5Config(vocab_size=vocabulary, **T5)))


def statistics(channels):
    return {"latents_mean": torch.randn(channels).tolist(), "latents_std": (torch.rand(channels) + 0.5).tolist()}


def clip(kind=transformers.CLIPTextModelWithProjection):
    """An encoder and its tokenizer."""
    letters = [*string.ascii_lowercase, *(letter + "</w>" for letter in string.ascii_lowercase)]
    vocabulary = {piece: number for number, piece in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    config = transformers.CLIPTextConfig(**CLIP, vocab_size=54, bos_token_id=0, eos_token_id=2, projection_dim=8)
    return randomized(kind(config)), transformers.CLIPTokenizer(vocabulary, [], model_max_length=77)


def sdxl():
    (first, tokenizer), (second, _) = clip(transformers.CLIPTextModel), clip()
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        cross_attention_dim=2 * CLIP["hidden_size"],
        addition_embed_type="text_time",
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=32,
    )
    parts = first, second, tokenizer, tokenizer, unet, diffusers.EulerDiscreteScheduler(steps_offset=1)
    return diffusers.StableDiffusionXLPipeline(picture_vae(latent_channels=4), *parts)


def flux_fill():
    sizes = {"in_channels": 384, "out_channels": 64, "num_single_layers": 1, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"joint_attention_dim": 24, "pooled_projection_dim": CLIP["hidden_size"], "guidance_embeds": True}
    parts = *clip(transformers.CLIPTextModel), t5(128), letter_tokenizer()
    dit = randomized(diffusers.FluxTransformer2DModel(**JOINT, **sizes))
    return diffusers.FluxFillPipeline(shifting(), picture_vae(latent_channels=16), *parts, dit)


def cogvideox():
    sizes = {"in_channels": 4, "out_channels": 4, "time_embed_dim": 4, "text_embed_dim": 24}
    dit = diffusers.CogVideoXTransformer3DModel(**JOINT, **sizes, sample_width=4, sample_height=4, sample_frames=9)
    vae = diffusers.AutoencoderKLCogVideoX(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    return diffusers.CogVideoXPipeline(letter_tokenizer(), t5(128), vae, dit, diffusers.CogVideoXDDIMScheduler())


def sd3():
    parts = {"text_encoder_3": t5(128), "tokenizer_3": letter_tokenizer()}
    for ending in ("", "_2"):
        parts[f"text_encoder{ending}"], parts[f"tokenizer{ending}"] = clip()
    widths = {"joint_attention_dim": 24, "caption_projection_dim": 48, "pooled_projection_dim": 16}
    dit = diffusers.SD3Transformer2DModel(**JOINT, **widths, sample_size=8, pos_embed_max_size=16, qk_norm="rms_norm")
    scheduler = shifting(use_dynamic_shifting=False)
    return diffusers.StableDiffusion3Pipeline(randomized(dit), scheduler, picture_vae(latent_channels=16), **parts)


def chroma():
    sizes = {"num_single_layers": 2, "joint_attention_dim": 24, "axes_dims_rope": (4, 6, 6)}
    dit = diffusers.ChromaTransformer2DModel(**JOINT, **sizes, approximator_hidden_dim=32, approximator_layers=1)
    parts = picture_vae(latent_channels=16), t5(128), letter_tokenizer(), randomized(dit)
    return diffusers.ChromaPipeline(shifting(use_dynamic_shifting=False), *parts)


class Qwen3VLProcessor(transformers.Qwen3VLProcessor):
    """Without its part for videos, which needs torchvision. It saves the files of a released one."""

    __module__ = "transformers"

    def check_argument_for_proper_class(self, name, part):
        pass

    def save_pretrained(self, folder):
        self.tokenizer.save_pretrained(folder)
        self.image_processor.save_pretrained(folder)
        Path(folder, "chat_template.jinja").write_text(self.chat_template)
        videos = {"video_processor_type": "Qwen3VLVideoProcessor"}
        Path(folder, "video_preprocessor_config.json").write_text(json.dumps(videos))


def qwen3_vl(layers):
    pieces = ["<pad>", "<unk>", *VISION_TOKENS, *string.printable]
    model = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, [], unk_token="<unk>"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, pad_token="<pad>", extra_special_tokens=VISION_TOKENS
    )
    size = {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}
    pictures = transformers.Qwen2VLImageProcessor(patch_size=16, size=size)
    text = {**LANGUAGE, "vocab_size": 128, "head_dim": 8, "num_hidden_layers": layers, "rope_parameters": MROPE}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    ids = {"image_token_id": 2, "video_token_id": 3, "vision_start_token_id": 4, "vision_end_token_id": 5}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **ids)
    processor = Qwen3VLProcessor(pictures, tokenizer, None, chat_template=CHAT)
    return randomized(transformers.Qwen3VLForConditionalGeneration(config)), processor


def qwen_image_21():
    sizes = {"in_channels": 8, "out_channels": 8, "context_in_dim": 16, "axes_dims_rope": (4, 6, 6)}
    dit = diffusers.QwenImage21Transformer2DModel(**JOINT, **sizes)
    vae = diffusers.AutoencoderKLQwenImage21(base_dim=4, decoder_base_dim=4, z_dim=8, num_res_blocks=1, **statistics(8))
    return diffusers.QwenImage21Pipeline(shifting(), randomized(vae), *qwen3_vl(2), randomized(dit))


def hunyuan_video_15():
    text = {**LANGUAGE, "vocab_size": 128, "num_hidden_layers": 3, "bos_token_id": 0, "eos_token_id": 0}
    encoder = transformers.Qwen2_5_VLTextModel(transformers.Qwen2_5_VLTextConfig(**text, rope_parameters=MROPE))
    sizes = {"text_embed_dim": 16, "text_embed_2_dim": 24, "image_embed_dim": 12, "rope_axes_dim": (4, 6, 6)}
    sizes |= {"in_channels": 9, "out_channels": 4, "num_refiner_layers": 1, "target_size": 64, "task_type": "t2v"}
    vae = diffusers.AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(16,) * 5, layers_per_block=1)
    return diffusers.HunyuanVideo15Pipeline(
        randomized(encoder),
        character_tokenizer(),
        randomized(diffusers.HunyuanVideo15Transformer3DModel(**JOINT, **sizes)),
        randomized(vae),
        shifting(use_dynamic_shifting=False),
        t5(384),
        transformers.ByT5Tokenizer(),
        diffusers.ClassifierFreeGuidance(guidance_scale=6.0),
    )


def ltx_2():
    text = {**LANGUAGE, "vocab_size": 128, "head_dim": 8, "num_hidden_layers": 2}
    vision = {**CLIP, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    gemma = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    connector = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "num_learnable_registers": 4}
    connectors = {f"{kind}_connector_{name}": size for kind in ("video", "audio") for name, size in connector.items()}
    sound = {"in_channels": 8, "out_channels": 8, "num_attention_heads": 3, "attention_head_dim": 16}
    sound = {f"audio_{name}": size for name, size in sound.items()} | {"audio_cross_attention_dim": 48}
    sizes = {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 48, "caption_channels": 16}
    vae = diffusers.AutoencoderKLLTX2Video(
        latent_channels=8,
        block_out_channels=(8, 16, 32, 64),
        decoder_block_out_channels=(8, 16, 32),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
        decoder_spatial_padding_mode="zeros",
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(base_channels=8, num_res_blocks=1, latent_channels=2, mel_bins=16)
    vocoder = diffusers.LTX2Vocoder(in_channels=32, hidden_channels=32, resnet_kernel_sizes=[3], resnet_dilations=[[1]])
    return diffusers.LTX2Pipeline(
        shifting(),
        randomized(vae),
        randomized(audio_vae),
        randomized(transformers.Gemma3ForConditionalGeneration(gemma)),
        character_tokenizer(),
        randomized(diffusers.LTX2TextConnectors(caption_channels=16, text_proj_in_factor=3, **connectors)),
        randomized(diffusers.LTX2VideoTransformer3DModel(**JOINT, **sizes, **sound, rope_type="split")),
        randomized(vocoder),
    )


def minimax_h3():
    encoder, processor = qwen3_vl(51)
    sizes = {"hidden_size": 40, "num_refiner_layers": 1, "ffn_dim": 56, "in_channels": 4, "audio_in_channels": 4}
    sizes |= {"text_dim": 16, "freq_dim": 16, "time_embed_hidden_dim": 32, "time_embed_dim": 16, "rope_freq_dim": 2}
    decoder = {"decoder_num_layers": 1, "decoder_num_attention_heads": 2, "decoder_attention_head_dim": 8}
    convolutions = {"block_out_channels": (4,) * 6, "layers_per_block": 1, "norm_num_groups": 2}
    vae = diffusers.AutoencoderKLMiniMaxH3(latent_channels=4, **convolutions, **decoder, **statistics(4))
    sound = {"encoder_dim": 2, "latent_dim": 16, "latent_channels": 4, "num_attention_heads": 2, "decoder_dim": 128}
    sound |= {"resblock_kernel_sizes": (3,), "resblock_dilation_sizes": ((1,),), **statistics(4)}
    pipe = diffusers.MiniMaxH3ModularPipeline()
    pipe.update_components(
        text_encoder=encoder,
        tokenizer=processor.tokenizer,
        processor=processor,
        vae=randomized(vae),
        audio_vae=randomized(diffusers.AutoencoderKLMiniMaxH3Audio(**sound)),
        scheduler=diffusers.MiniMaxH3Scheduler(shift=12.0),
        audio_scheduler=diffusers.MiniMaxH3Scheduler(shift=3.0),
        transformer=randomized(diffusers.MiniMaxH3Transformer3DModel(**JOINT, **sizes)),
        transformer_ref=randomized(diffusers.MiniMaxH3Transformer3DModel(**JOINT, **sizes)),
        canvas_short_edge=32,
        canvas_max_pixels=32 * 64,
        reference_image_short_edge=64,
    )
    return pipe


MAKERS = {
    "sd3": sd3,
    "sdxl": sdxl,
    "flux-fill": flux_fill,
    "cogvideox": cogvideox,
    "chroma": chroma,
    "qwen-image-2.1": qwen_image_21,
    "hunyuan-video-1.5": hunyuan_video_15,
    "ltx-2": ltx_2,
    "minimax-h3": minimax_h3,
}
SOUND = {"ltx-2": 24000, "minimax-h3": 32000}


class Plain(NamedTuple):
    frames: np.ndarray
    audio: np.ndarray | None


def plainly(pipe, prompt="a cat", seed=42, **arguments):
    """What diffusers makes by itself."""
    made = pipe(prompt=prompt, generator=torch.Generator().manual_seed(seed), output_type="pil", **arguments)
    pictures = made.get("images") or (made.get("frames") or made.get("videos"))[0]
    audio = made.get("audio")
    return Plain(np.stack(pictures), None if audio is None else audio[0].numpy())


def assert_same(frames, expected):
    """Our kernels round otherwise, which may move a few pixels by one level."""
    assert frames.shape == expected.shape and expected.std() > 10
    difference = np.abs(frames.astype(int) - expected)
    assert difference.max() <= 1 and difference.mean() < 0.01


def save_lora(pipe, file, seed):
    """For the queries and values of the transformer, with an alpha that only the file's metadata tells."""
    generator = torch.Generator().manual_seed(seed)
    layers = {}
    for path, layer in pipe.transformer.named_modules():
        if path.endswith((".to_q", ".to_v")):
            layers[f"{path}.lora_A.weight"] = torch.randn(2, layer.in_features, generator=generator) * 0.2
            layers[f"{path}.lora_B.weight"] = torch.randn(layer.out_features, 2, generator=generator) * 0.2
    config = {"r": 2, "lora_alpha": 6, "target_modules": ["to_q", "to_v"]}
    tensors = {f"transformer.{name}": tensor for name, tensor in layers.items()}
    metadata = json.dumps({f"transformer.{name}": value for name, value in config.items()})
    save_file(tensors, file, {"format": "pt", "lora_adapter_metadata": metadata})
    return file
