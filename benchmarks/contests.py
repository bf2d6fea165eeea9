"""The work that the speed goals are about, for us and for diffusers, on the same random weights at real widths.

Each contest gives its contenders by name: "ours", "eager" and "compiled". All return the same tensor.
"""

import copy
import functools
from unittest import mock

import diffusers
import torch
import transformers

import ditfuse
from ditfuse import ops
from ditfuse.ops import _linear
from ditfuse.pipelines import encoders
from ditfuse.runtime.decoding import to_levels
from support import families, inside
from support.checkpoints import WAN_1_3B, randomized, save_wan

PROMPT_TOKENS, NEGATIVE_TOKENS = 40, 126


def _sampling(pipeline, texts, **request):
    """A request's whole denoising stage, with whatever it computes once. `texts` are encoded already."""
    options = pipeline.check(["cat"], seed=0, **request).options
    encodings = dict(zip(("cat", options.negative_prompt), texts, strict=False))

    def sample():
        with ops.reusing_buffers():
            return inside.sampled(pipeline, inside.sampling(pipeline, options, encodings))

    return sample


def _eager_and_compiled(pipeline, shape, **request):
    for parameter in pipeline.transformer.parameters():
        parameter.data = parameter.data.clone()  # Out of the mapped file, and aligned like ours.
    pipeline.set_progress_bar_config(disable=True)
    noise, eager = torch.randn(shape, generator=torch.Generator().manual_seed(0)), pipeline.transformer

    def sample(transformer):
        pipeline.transformer = transformer
        return pipeline(**request, latents=noise.to(pipeline.device), output_type="latent")[0]

    return {"eager": functools.partial(sample, eager), "compiled": functools.partial(sample, torch.compile(eager))}


def _wan(folder, device, precision, layers, **engine):
    if not (folder / "model_index.json").exists():
        save_wan(folder, {**WAN_1_3B, "num_layers": layers})
    ours = ditfuse.load(folder, device=str(device), dit_precision=precision, **engine)
    torch.manual_seed(0)
    texts = [
        torch.randn(1, count, 4096).to(device, ours.family.dit.dtype) for count in (PROMPT_TOKENS, NEGATIVE_TOKENS)
    ]
    return ours, texts


def wan(folder, device, precision, layers, height, width, frames, **engine):
    ours, texts = _wan(folder, device, precision, layers, **engine)
    request = {"height": height, "width": width, "num_frames": frames, "num_inference_steps": 2, "guidance_scale": 3.0}
    theirs = diffusers.WanPipeline.from_pretrained(folder, torch_dtype=ours.family.dit.dtype).to(device)
    padded = [torch.nn.functional.pad(text, (0, 0, 0, 512 - text.shape[1])) for text in texts]
    shape = ours.family.latent_shapes(ours.check(["cat"], **request).options)["visual"]
    rivals = _eager_and_compiled(theirs, shape, prompt_embeds=padded[0], negative_prompt_embeds=padded[1], **request)
    sample = _sampling(ours, texts, **request)
    if device.type == "cpu" and precision == "fp32" and _linear._ONEDNN_LEADS:
        # This shows how much of the lead is only a better choice of library.
        rivals["ours on MKL"] = mock.patch.object(_linear, "_ONEDNN_LEADS", False)(sample)
    return {"ours": sample, **rivals}


def wan_approximately(folder, device, layers, frames, variants):
    """One unguided step, exactly and with each variant's options."""
    request, contenders = {"num_frames": frames, "num_inference_steps": 1, "guidance_scale": 1.0}, {}
    for name, options in {"exact": {}, **variants}.items():
        ours, (text, _) = _wan(folder, device, "bf16", layers, **options)
        contenders[name] = _sampling(ours, [text], **request)
    return contenders


def z_image(folder, device, precision, layers, refiner_layers, side):
    language = {**families.LANGUAGE, "hidden_size": 2560, "vocab_size": 128, "head_dim": 8, "num_hidden_layers": 2}
    diffusers.ZImagePipeline(
        families.shifting(shift=3.0, use_dynamic_shifting=False),
        families.picture_vae(latent_channels=16),
        transformers.Qwen3Model(transformers.Qwen3Config(**language)),
        families.character_tokenizer(),
        randomized(diffusers.ZImageTransformer2DModel(n_layers=layers, n_refiner_layers=refiner_layers)),
    ).save_pretrained(folder)
    ours = ditfuse.load(folder, device=str(device), dit_precision=precision)
    text = torch.randn(1, 32, 2560).to(device, ours.family.dit.dtype)
    request = {"height": side, "width": side, "num_inference_steps": 9, "guidance_scale": 0.0}
    theirs = diffusers.ZImagePipeline.from_pretrained(folder, torch_dtype=ours.family.dit.dtype).to(device)
    rivals = _eager_and_compiled(theirs, (1, 16, side // 8, side // 8), prompt_embeds=list(text), **request)
    return {"ours": _sampling(ours, [text], **request), **rivals}


def vae(folder, device, family, size):
    """In fp32, to levels of 255."""
    if family == "picture":
        blocks = {"up_block_types": ["UpDecoderBlock2D"] * 4, "down_block_types": ["DownEncoderBlock2D"] * 4}
        config = {**blocks, "block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16}
        theirs, ours = diffusers.AutoencoderKL(**config), encoders.image_vae(config)
    else:
        theirs = diffusers.AutoencoderKLWan() if family == "wan" else diffusers.AutoencoderKLQwenImage()
        ours = encoders.wan_vae({})
    ours.to(device).load_state_dict(randomized(theirs).to(device).state_dict())
    compiled, latents = copy.deepcopy(theirs), torch.randn(1, 16, *size, device=device)
    compiled.decoder.compile()
    clip = latents[0].view(16, -1, *size[-2:])
    if family == "picture":
        scaled = ours.scale(clip.transpose(0, 1)).transpose(0, 1)
    else:
        mean, std = ours._statistics(clip)
        scaled = (clip - mean) / std

    def levels(model):
        pixels = model.decode(latents).sample[0].clamp(-1, 1).movedim(0, -1).cpu()
        return (pixels.view(-1, *pixels.shape[-3:]) / 2 + 0.5) * 255

    return {
        "ours": lambda: torch.cat([torch.from_numpy(to_levels(pixels)) for pixels in ours.decode(scaled, None, False)]),
        "eager": functools.partial(levels, theirs),
        "compiled": functools.partial(levels, compiled),
    }


def attention(folder, device, dtype, heads, tokens, masked):
    """Against dense SDPA. With a mask, only the first queries, which see every key, can be compared."""
    q, k, v = torch.randn(1, tokens, 3, heads, 128, device=device).to(dtype).unbind(2)
    blocks = tokens // 128
    mask = torch.rand(1, heads, blocks, blocks, device=device).argsort(-1) < round((1 - masked) * blocks)
    mask[:, :, 0] = True
    sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, *(t.transpose(1, 2) for t in (q, k, v)))
    return {
        "ours": lambda: ops.attention(q, k, v, block_mask=mask if masked else None)[:, :128],
        "eager": lambda: sdpa().transpose(1, 2)[:, :128],
    }
