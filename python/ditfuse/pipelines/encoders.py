"""Builders for the networks that come from transformers and diffusers."""

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from ..errors import InputError, first_line
from ..io.checkpoint import Checkpoint
from ..models.loading import LoadSpec
from ..models.vae.base import VAE
from ..models.vae.image import Flux2VAE, ImageVAE
from ..models.vae.tiny import Flux2TinyVAE, TinyVAE
from ..models.vae.wan import WanVAE
from ..runtime.component import Builder
from . import encoder_names as names

T5_WIDE = r"\.wo\."  # This layer's output passes fp16's largest value.
_LANGUAGE_MODELS = {"qwen2_5_vl": "Qwen2_5_VLTextModel", "qwen3": "Qwen3Model", "mistral3": "MistralModel"}


def _built(kind: Any, config: dict[str, Any]) -> Any:
    return kind(**{key: value for key, value in config.items() if key in inspect.signature(kind).parameters})


def wan_vae(config: dict[str, Any]) -> WanVAE:
    return WanVAE(_built(diffusers.AutoencoderKLWan, config))


def image_vae(config: dict[str, Any]) -> VAE:
    match config.get("_class_name"):
        case "AutoencoderKLFlux2":
            return Flux2VAE(_built(diffusers.AutoencoderKLFlux2, config))
        case "AutoencoderTiny":
            return TinyVAE(_built(diffusers.AutoencoderTiny, config))
        case "Flux2TinyAutoEncoder":
            inner = {"act_fn": "silu", **config, "latent_channels": config.get("latent_channels", 128) // 4}
            return Flux2TinyVAE(_built(diffusers.AutoencoderTiny, inner))
    return ImageVAE(_built(diffusers.AutoencoderKL, config))


def t5_encoder(config: dict[str, Any]) -> Any:
    name = "T5" if config.get("model_type") == "t5" else "UMT5"
    encoder = getattr(transformers, f"{name}EncoderModel")(getattr(transformers, f"{name}Config").from_dict(config))
    # Checkpoints store the table once, and not every transformers release ties it when the config says nothing.
    tied = {"encoder.embed_tokens": "shared"}
    encoder.load_spec = LoadSpec(names.T5, names.T5_DECODER, fp32_in_fp16=T5_WIDE, tied=tied)
    return encoder


def clip_text_encoder(config: dict[str, Any]) -> nn.Module:
    model = transformers.CLIPTextModel(transformers.CLIPTextConfig.from_dict(config))
    encoder = getattr(model, "text_model", model)
    encoder.load_spec = LoadSpec(unused=names.BESIDE_CLIP_TEXT)
    return encoder


def clip_image_encoder(config: dict[str, Any]) -> nn.Module:
    model = transformers.CLIPVisionModel(transformers.CLIPVisionConfig.from_dict(config))
    model.load_spec = LoadSpec(names.CLIP_VISION, names.BESIDE_CLIP_VISION)
    return model


def language_model(last_layer: int | None = None) -> Builder:
    """Only the text stack, and only as far as hidden state number `last_layer`, which may count from the end."""

    def build(config: dict[str, Any]) -> nn.Module:
        kind = str(config.get("model_type"))
        if kind not in _LANGUAGE_MODELS:
            raise ValueError(f"its model_type is {kind}, and not one of {', '.join(_LANGUAGE_MODELS)}")
        text = transformers.CONFIG_MAPPING[kind].from_dict(config).get_text_config()
        model = getattr(transformers, _LANGUAGE_MODELS[kind])(text)
        total = text.num_hidden_layers
        unused = names.BESIDE_THE_TEXT_STACK
        kept = total if last_layer is None else last_layer if last_layer > 0 else total + 1 + last_layer
        if not 0 < kept <= total:
            raise ValueError(f"it has {total} layers, too few for hidden state {last_layer}")
        if kept < total:
            model.layers = model.layers[:kept]
            model.norm = nn.Identity()
            unused += f"|{names.past_layer(kept, total)}"
        model.load_spec = LoadSpec(names.LANGUAGE_MODEL, unused)
        return model

    return build


def qwen_vision_tower(config: dict[str, Any]) -> nn.Module:
    from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

    model = Qwen2_5_VisionTransformerPretrainedModel(transformers.Qwen2_5_VLConfig.from_dict(config).vision_config)
    model.load_spec = LoadSpec(unused=names.BESIDE_THE_VISION_TOWER)
    return model


def hidden_states(model: Any, inputs: dict[str, Tensor], layers: Sequence[int] | None = None) -> Tensor:
    """A language model's last, or the numbered ones side by side."""
    padding = int(inputs["attention_mask"][0].argmax())

    def clear_left_padding(_: nn.Module, attended: tuple[Tensor]) -> None:
        """Those rows may attend to nothing. The authors' kernel gives them zeros, and cuDNN's may ignore the mask."""
        attended[0][:, :padding] = 0

    with contextlib.ExitStack() as hooks:
        for layer in model.layers if padding else ():
            hooks.enter_context(layer.self_attn.o_proj.register_forward_pre_hook(clear_left_padding))
        result = model(**inputs, use_cache=False, output_hidden_states=bool(layers))
    return torch.cat([result.hidden_states[layer] for layer in layers], -1) if layers else result.last_hidden_state


def load_image_processor(
    checkpoint: Checkpoint, part: str = "image_processor", name: str = "CLIPImageProcessor"
) -> Any:
    folder = checkpoint.whole_folder(part)
    # The Pillow one needs no torchvision, which does not install beside every torch.
    kind = getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
    try:
        return kind.from_dict(checkpoint.config(part, "preprocessor_config.json"))
    except (TypeError, ValueError) as error:
        raise InputError(f"the image processor in {folder} cannot be read: {first_line(error)}") from None
