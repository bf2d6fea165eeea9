"""A tiny random pipeline of each family, saved by diffusers in the released layout, and diffusers' results from it."""

import json
import string
from typing import Any, NamedTuple

import diffusers
import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from . import editing
from .checkpoints import TINY_DIT, letter_tokenizer, randomized, wan_parts

CHAT = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content if m.content is string else m.content[0].text }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}{% if enable_thinking is false %}<no thought>{% endif %}"
)
LANGUAGE = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
CLIP = {"hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 3, "num_attention_heads": 2}
JOINT = {"num_attention_heads": 3, "attention_head_dim": 16, "num_layers": 2}
ANY = {"negative_prompt": "blurry", "guidance_scale": 4.0}


def character_tokenizer():
    vocabulary = {piece: number for number, piece in enumerate(["<pad>", "<unk>", *string.printable])}
    model = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="<pad>", chat_template=CHAT)


def picture(width=80, height=48):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def wan_21_i2v(**dit):
    clip = transformers.CLIPVisionConfig(**CLIP, image_size=28, patch_size=14, projection_dim=8)
    size = {"size": {"height": 28, "width": 28}, "do_center_crop": False}
    return diffusers.WanImageToVideoPipeline(
        **wan_parts({**TINY_DIT, "in_channels": 36, "image_dim": 12, "added_kv_proj_dim": 60, **dit}),
        image_encoder=randomized(transformers.CLIPVisionModelWithProjection(clip)),
        image_processor=transformers.CLIPImageProcessor(**size),
    )


def wan_22(kind, in_channels, boundary_ratio):
    dit = {**TINY_DIT, "in_channels": in_channels}
    second = randomized(diffusers.WanTransformer3DModel(**dit))
    return kind(**wan_parts(dit), transformer_2=second, boundary_ratio=boundary_ratio)


def wan_22_ti2v(**sizes):
    statistics = {"latents_mean": torch.randn(48).tolist(), "latents_std": (torch.rand(48) + 0.5).tolist()}
    patched = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    vae = {"decoder_base_dim": 8, "z_dim": 48, **statistics, **patched}
    parts = wan_parts({**TINY_DIT, "in_channels": 48, "out_channels": 48, **sizes}, vae=vae)
    return diffusers.WanPipeline(**parts, expand_timesteps=True)


def shifting(**changes):
    return diffusers.FlowMatchEulerDiscreteScheduler(**{"shift": 3.0, "use_dynamic_shifting": True, **changes})


def picture_vae(kind=diffusers.AutoencoderKL, **sizes):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    if kind is diffusers.AutoencoderKL:
        sizes |= {
            "scaling_factor": 0.3611,
            "shift_factor": 0.1159,
            "use_quant_conv": False,
            "use_post_quant_conv": False,
        }
    return randomized(kind(**blocks, block_out_channels=[4, 8, 8, 8], norm_num_groups=2, layers_per_block=1, **sizes))


def qwen3(layers):
    config = transformers.Qwen3Config(vocab_size=128, head_dim=8, num_hidden_layers=layers, **LANGUAGE)
    return randomized(transformers.Qwen3ForCausalLM(config))


def qwen_image(**switches):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    text = {**LANGUAGE, "vocab_size": 128, "num_hidden_layers": 2, "rope_parameters": rope}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    tokens = {}
    if switches:  # An editor's tower has a windowed block and a full one.
        vision |= {"depth": 2, "hidden_size": 16, "fullatt_block_indexes": [1], "window_size": 56}
        tokens = {"vision_start_token_id": 102, "image_token_id": 103, "vision_end_token_id": 104}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**text, "bos_token_id": 0, "eos_token_id": 0}, vision_config=vision, **tokens
    )
    dit = diffusers.QwenImageTransformer2DModel(**JOINT, joint_attention_dim=16, axes_dims_rope=(4, 6, 6), **switches)
    return diffusers.QwenImagePipeline(
        shifting(shift=1.0, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02),
        randomized(diffusers.AutoencoderKLQwenImage(base_dim=4, num_res_blocks=1)),
        randomized(transformers.Qwen2_5_VLForConditionalGeneration(config)),
        character_tokenizer(),
        randomized(dit),
    )


def qwen_image_edit(kind, zero_cond_t=False):
    parts = qwen_image(zero_cond_t=zero_cond_t).components
    parts["tokenizer"].add_special_tokens({"extra_special_tokens": editing.VISION_TOKENS})
    processor = editing.qwen_processor(parts["tokenizer"])

    def save_as_released(folder, **_):
        processor.image_processor.save_pretrained(folder)
        processor.tokenizer.save_pretrained(folder)

    processor.save_pretrained = save_as_released
    return kind(**parts, processor=processor)


def z_image(shift):
    sizes = {"dim": 48, "n_layers": 2, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": 16}
    dit = randomized(diffusers.ZImageTransformer2DModel(**sizes, axes_dims=[4, 6, 6]))
    scheduler = shifting(shift=shift, use_dynamic_shifting=False)
    return diffusers.ZImagePipeline(scheduler, picture_vae(latent_channels=16), qwen3(3), character_tokenizer(), dit)


def flux_1(dev):
    letters = [*string.ascii_lowercase, *(letter + "</w>" for letter in string.ascii_lowercase)]
    vocabulary = {piece: number for number, piece in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    clip = transformers.CLIPTextConfig(**CLIP, vocab_size=54, bos_token_id=0, eos_token_id=2)
    tokenizer, sizes = letter_tokenizer(), {"d_model": 24, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    t5 = transformers.T5Config(vocab_size=len(tokenizer), feed_forward_proj="gated-gelu", **sizes)
    sizes = {
        "num_single_layers": 2,
        "joint_attention_dim": 24,
        "pooled_projection_dim": 12,
        "axes_dims_rope": (4, 6, 6),
    }
    return diffusers.FluxPipeline(
        shifting() if dev else shifting(shift=1.0, use_dynamic_shifting=False),
        picture_vae(latent_channels=16),
        randomized(transformers.CLIPTextModel(clip)),
        transformers.CLIPTokenizer(vocabulary, [], model_max_length=77),
        randomized(transformers.T5EncoderModel(t5)),
        tokenizer,
        randomized(diffusers.FluxTransformer2DModel(**JOINT, **sizes, guidance_embeds=dev)),
    )


def flux_2(**klein):
    vae = picture_vae(diffusers.AutoencoderKLFlux2, latent_channels=4)
    vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(0.5, 2)
    sizes = {"num_single_layers": 2, "joint_attention_dim": 48, "in_channels": 16, "axes_dims_rope": (4, 4, 4, 4)}
    dit = randomized(diffusers.Flux2Transformer2DModel(**JOINT, **sizes, guidance_embeds=not klein))
    if klein:
        return diffusers.Flux2KleinPipeline(shifting(), vae, qwen3(28), character_tokenizer(), dit, **klein)
    text = {"model_type": "mistral", "vocab_size": 128, "head_dim": 8, "num_hidden_layers": 31, **LANGUAGE}
    vision = {"model_type": "pixtral", **CLIP, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    encoder = transformers.Mistral3ForConditionalGeneration(
        transformers.Mistral3Config(text_config=text, vision_config=vision)
    )
    return diffusers.Flux2Pipeline(shifting(), vae, randomized(encoder), character_tokenizer(), dit)


class Family(NamedTuple):
    make: Any
    model_id: str
    guidance: dict  # what turns classifier-free guidance on, where it has any
    request: dict


# Every one has an odd number of tokens.
VIDEO = {"height": 48, "width": 80, "num_frames": 9, "num_inference_steps": 3}
FROM_IMAGE = {**VIDEO, "image_path": picture()}
PICTURE = {"height": 48, "width": 80, "num_inference_steps": 3}
# References of different sizes, none a multiple of anything. At their usual area they would have 4,096 tokens each.
EDIT = {**PICTURE, "image_path": editing.photo(131, 77), "reference_area": 96 * 96}
EDITS = {**EDIT, "image_path": [editing.photo(131, 77), editing.photo(67, 150, seed=2)]}
MASKED = {**EDITS, "mask_path": editing.blot(131, 77), "strength": 0.8}
TWO = {**ANY, "guidance_scale_2": 2.0}
# diffusers runs Wan2.2 with the folder's shift, and we do so only when asked.
FOLDERS_SHIFT = {"flow_shift": 3.0}
FAMILIES = {
    "wan2.1-t2v": Family(lambda: diffusers.WanPipeline(**wan_parts()), "Wan2.1-T2V-1.3B", ANY, VIDEO),
    "wan2.1-i2v": Family(wan_21_i2v, "Wan2.1-I2V-14B-480P", ANY, FROM_IMAGE),
    "wan2.2-t2v": Family(lambda: wan_22(diffusers.WanPipeline, 16, 0.8), "Wan2.2-T2V-A14B", TWO, VIDEO | FOLDERS_SHIFT),
    "wan2.2-i2v": Family(
        lambda: wan_22(diffusers.WanImageToVideoPipeline, 36, 0.9), "Wan2.2-I2V-A14B", TWO, FROM_IMAGE | FOLDERS_SHIFT
    ),
    "wan2.2-ti2v": Family(
        wan_22_ti2v, "Wan2.2-TI2V-5B", ANY, {**VIDEO, "height": 32, "width": 96, "image_path": picture(96, 32)}
    ),
    "qwen-image": Family(qwen_image, "Qwen-Image", ANY, PICTURE),
    "z-image": Family(lambda: z_image(6.0), "Z-Image", {**ANY, "cfg_normalization": 1.0}, PICTURE),
    "z-image-turbo": Family(lambda: z_image(3.0), "Z-Image-Turbo", {**ANY, "guidance_scale": 0.5}, PICTURE),
    "flux.1-dev": Family(lambda: flux_1(True), "FLUX.1-dev", {**ANY, "true_cfg_scale": 2.0}, PICTURE),
    "flux.1-schnell": Family(
        lambda: flux_1(False), "FLUX.1-schnell", {"negative_prompt": "x", "true_cfg_scale": 2}, PICTURE
    ),
    "flux.2-dev": Family(flux_2, "FLUX.2-dev", {"guidance_scale": 2.5}, PICTURE),
    "flux.2-klein": Family(lambda: flux_2(is_distilled=True), "FLUX.2-klein", {}, PICTURE),
    "flux.2-klein-base": Family(
        lambda: flux_2(is_distilled=False), "FLUX.2-klein-base", {"guidance_scale": 4.0}, PICTURE
    ),
    "qwen-image-edit": Family(lambda: qwen_image_edit(diffusers.QwenImageEditPipeline), "Qwen-Image-Edit", ANY, EDIT),
    "qwen-image-edit-2509": Family(
        lambda: qwen_image_edit(diffusers.QwenImageEditPlusPipeline), "Qwen-Image-Edit-2509", ANY, EDITS
    ),
    "qwen-image-edit-2511": Family(
        lambda: qwen_image_edit(diffusers.QwenImageEditPlusPipeline, True), "Qwen-Image-Edit-2511", ANY, EDITS
    ),
    "flux.1-kontext": Family(
        lambda: diffusers.FluxKontextPipeline(**flux_1(True).components),
        "FLUX.1-Kontext-dev",
        {**ANY, "true_cfg_scale": 2.0},
        EDIT,
    ),
}
# One for each path through the code.
DISTINCT = ["wan2.1-i2v", "wan2.2-t2v", "wan2.2-ti2v", "qwen-image", "z-image", "flux.1-dev", "flux.2-klein-base"]
DISTINCT += ["qwen-image-edit-2511"]


def save(name, folder):
    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.manual_seed(0)
        FAMILIES[name].make().save_pretrained(folder)
    return folder


def guided_request(name):
    return {**FAMILIES[name].request, **FAMILIES[name].guidance}


def class_of(folder):
    return json.loads((folder / "model_index.json").read_text())["_class_name"]


def load_diffusers(folder, with_image=False, name=None):
    name = name or ("WanImageToVideoPipeline" if with_image else class_of(folder))
    parts = {}
    if (folder / "processor").is_dir():
        parts["processor"] = editing.qwen_processor(transformers.AutoTokenizer.from_pretrained(folder / "processor"))
    pipeline = getattr(diffusers, name).from_pretrained(folder, **parts)
    if parts:
        editing.with_image_positions(pipeline.text_encoder)
    pipeline.set_progress_bar_config(disable=True)
    if name == "Flux2Pipeline":
        pipeline.tokenizer.padding_side = "left"  # The authors' side. diffusers takes whichever transformers gives it.
    return pipeline


def run_diffusers(folder, prompt, seed, flow_shift=None, image_path=None, boundary_ratio=None, edit=None, **options):
    """The latents after every step, in our layout, and the frames. The options are ours."""
    kind = class_of(folder)
    if image_path is not None:
        redrawing = {name: options.pop(name, None) for name in ("strength", "mask_path")}
        kind = "WanImageToVideoPipeline" if kind.startswith("Wan") else kind
        kind, arguments = editing.class_and_arguments(kind, image_path, **redrawing)
        options |= arguments
    pipeline, steps = load_diffusers(folder, name=kind), []
    options |= editing.keeping_its_size(pipeline, options)
    if flow_shift:
        changes = {"flow_shift": flow_shift} if "flow_shift" in pipeline.scheduler.config else {"shift": flow_shift}
        changes |= {"use_dynamic_shifting": False, "shift_terminal": None}
        pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config, **changes)
    if boundary_ratio is not None:
        pipeline.register_to_config(boundary_ratio=boundary_ratio)
    if "last_image_path" in options:
        options["last_image"] = options.pop("last_image_path")
    if kind.startswith("QwenImage"):
        options["true_cfg_scale"] = options.pop("guidance_scale")
    if edit:
        edit(pipeline)

    def record(pipeline, step, timestep, tensors):
        latents = tensors["latents"].float().clone()
        if latents.ndim == 3:
            latents = latents.mT.unflatten(2, (options["height"] // 16, -1))
            latents = latents if "Flux2" in kind else torch.pixel_shuffle(latents, 2)
        steps.append(latents)
        return {}

    generator = torch.Generator("cpu").manual_seed(seed)
    with editing.references_of(options.pop("reference_area", None), image_path):
        result = pipeline(prompt=prompt, generator=generator, callback_on_step_end=record, output_type="np", **options)
    result = result[0]
    return steps, ((result[0] if result.ndim == 5 else result) * 255).round()


def assert_parity(folder, prompt, engine=None, edit=None, **options):
    import ditfuse

    options, steps = {"seed": 7, **options}, []
    expected_steps, expected_frames = run_diffusers(folder, prompt, edit=edit, **options)
    with ditfuse.load(folder, dit_precision="fp32", **(engine or {})) as pipeline:
        output = pipeline.generate(prompt, on_step=lambda done, total, latents: steps.append(latents.cpu()), **options)
    torch.testing.assert_close(steps[1:], expected_steps, rtol=0, atol=1e-4)
    assert expected_frames.std() > 20, "the frames must not be flat"
    assert np.abs(output.frames - expected_frames).max() <= 1
    assert (output.frames != expected_frames).mean() < 0.01, "frames must be rounded, not truncated"
    return output, steps
