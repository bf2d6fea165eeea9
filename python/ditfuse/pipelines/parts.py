"""Builders for the networks that come from transformers and diffusers, and helpers for their tokenizers."""

import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor, nn

from ..errors import DitfuseWarning, InputError, first_line
from ..io import vae_names
from ..io.checkpoint import Checkpoint
from ..runtime.component import Builder


def _built(kind: Any, config: dict[str, Any]) -> Any:
    return kind(**{key: value for key, value in config.items() if key in inspect.signature(kind).parameters})


def wan_vae(config: dict[str, Any]) -> nn.Module:
    """Qwen-Image's is the same network."""
    vae = _built(diffusers.AutoencoderKLWan, config)
    vae.other_spellings = [vae_names.wan(vae.config)]
    return vae


def picture_vae(config: dict[str, Any]) -> nn.Module:
    flux2 = config.get("_class_name") == "AutoencoderKLFlux2"
    vae = _built(diffusers.AutoencoderKLFlux2 if flux2 else diffusers.AutoencoderKL, config)
    vae.other_spellings, vae.fp32_names = [vae_names.latent_diffusion(vae.config)], r"^bn\."
    return vae


def t5_encoder(config: dict[str, Any]) -> nn.Module:
    name = "T5" if config.get("model_type") == "t5" else "UMT5"
    encoder = getattr(transformers, f"{name}EncoderModel")(getattr(transformers, f"{name}Config").from_dict(config))
    # Checkpoints store this table once, and not every transformers release ties it when the config says nothing.
    encoder.shared_modules = {"encoder.embed_tokens": "shared"}
    encoder.fp32_names_in_fp16 = r"\.wo\."  # Its output passes fp16's largest value.
    return encoder


def clip_text_encoder(config: dict[str, Any]) -> nn.Module:
    model = transformers.CLIPTextModel(transformers.CLIPTextConfig.from_dict(config))
    encoder = getattr(model, "text_model", model)
    encoder.unused_names = "position_ids|text_projection"
    return encoder


def clip_image_encoder(config: dict[str, Any]) -> nn.Module:
    model = transformers.CLIPVisionModel(transformers.CLIPVisionConfig.from_dict(config))
    model.unused_names = "position_ids|visual_projection"
    return model


_LANGUAGE_MODELS = {"qwen2_5_vl": "Qwen2_5_VLTextModel", "qwen3": "Qwen3Model", "mistral3": "MistralModel"}


def language_model(last_layer: int | None = None) -> Builder:
    """Only the text stack, and only as far as hidden state number `last_layer`, which may count from the end."""

    def build(config: dict[str, Any]) -> nn.Module:
        kind = str(config.get("model_type"))
        if kind not in _LANGUAGE_MODELS:
            raise ValueError(f"its model_type is {kind}, and not one of {', '.join(_LANGUAGE_MODELS)}")
        text = transformers.CONFIG_MAPPING[kind].from_dict(config).get_text_config()
        model, total = getattr(transformers, _LANGUAGE_MODELS[kind])(text), text.num_hidden_layers
        model.unused_names = r"(^|\.)(lm_head|visual|vision_tower|multi_modal_projector)\."
        kept = total if last_layer is None else last_layer if last_layer > 0 else total + 1 + last_layer
        if not 0 < kept <= total:
            raise ValueError(f"it has {total} layers, too few for hidden state {last_layer}")
        if kept < total:
            model.layers, model.norm = model.layers[:kept], nn.Identity()
            model.unused_names += rf"|(^|\.)(norm\.weight|layers\.({'|'.join(map(str, range(kept, total)))})\.)"
        return model

    return build


def load_tokenizer(checkpoint: Checkpoint, name: str = "tokenizer", chats: bool = False) -> Any:
    folder = checkpoint.whole_folder(name)
    # With none of these, transformers makes an empty tokenizer, for which every prompt is the same.
    if not any((folder / file).is_file() for file in ("tokenizer.json", "spiece.model", "vocab.json")):
        raise InputError(f"{folder} has no tokenizer.json, spiece.model or vocab.json")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"the tokenizer in {folder} cannot be read: {first_line(error)}") from None
    if chats and not tokenizer.chat_template:
        raise InputError(f"the tokenizer in {folder} has no chat template")
    return tokenizer


def tokenized(
    tokenizer: Any, text: str, limit: int, device: torch.device, reader: str | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The ids and the attention mask, [1, at most `limit`]. With a `reader` to name, a note says if any were cut."""
    if reader and (count := len(tokenizer(text, verbose=False, **{**options, "padding": False}).input_ids)) > limit:
        warnings.warn(f"a prompt has {count} tokens; {reader} reads only the first {limit}", DitfuseWarning, 2)
    encoded = tokenizer(text, truncation=True, max_length=limit, return_tensors="pt", **options)
    return encoded.input_ids.to(device), encoded.attention_mask.to(device)


def chat(tokenizer: Any, prompt: str, thinking: bool) -> str:
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)


def hidden_states(model: Any, ids: Tensor, mask: Tensor, layers: Sequence[int] | None = None) -> Tensor:
    """The last, or the numbered ones side by side."""
    result = model(input_ids=ids, attention_mask=mask, use_cache=False, output_hidden_states=bool(layers))
    return torch.cat([result.hidden_states[layer] for layer in layers], -1) if layers else result.last_hidden_state


def channel_statistics(vae: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """A Wan VAE's mean and standard deviation, shaped to go with `like`."""
    shape = -1, *[1] * (like.ndim - 2)
    return like.new_tensor(vae.config.latents_mean).view(shape), like.new_tensor(vae.config.latents_std).view(shape)
