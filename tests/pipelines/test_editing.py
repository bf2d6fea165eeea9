"""What a user of --image-path, --strength and --mask-path sees, for pictures."""

import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.cli import main
from ditfuse.io import images
from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from ditfuse.runtime.activations import activation_bytes
from support.editing import blot, photo
from support.families import EDITS, FAMILIES, PICTURE, guided_request
from support.inside import dit_of, vae_of
from support.loras import save_lora

PHOTO = photo(80, 48)
MASK = blot(80, 48)
PLUS = "qwen-image-edit-2511"


def checked(folder, engine=None, **options):
    return open_pipeline(folder, EngineOptions(**engine or {})).check(["a hat"], **options)


def exact(folder, **engine):
    return ditfuse.load(folder, dit_precision="fp32", device="cpu", **engine)


@pytest.mark.parametrize(
    ("name", "sizes", "options", "expected"),
    [
        ("qwen-image-edit", [(4032, 3024)], {}, (1184, 896)),
        (PLUS, [(500, 500), (300, 600)], {}, (736, 1440)),
        (PLUS, [(500, 500), (300, 600)], {"width": 320}, (320, 640)),
        (PLUS, [(500, 500), (300, 600)], {"strength": 0.5}, (1024, 1024)),
        (PLUS, [(500, 500)], {"reference_area": 512 * 512}, (512, 512)),
        ("flux.1-kontext", [(1920, 1080)], {}, (1392, 752)),
        ("flux.2-klein", [(4032, 3024), (64, 64)], {}, (1168, 880)),
        ("flux.2-klein", [(650, 490)], {}, (640, 480)),
        ("qwen-image", [(1328, 1328)], {"strength": 0.5}, (1328, 1328)),
        ("z-image", [(4032, 3024)], {"strength": 0.5}, (1168, 880)),
        ("z-image", [(400, 200)], {"strength": 0.5, "width": 640}, (640, 320)),
    ],
)
def test_the_size_follows_the_image(tiny, name, sizes, options, expected):
    chosen = checked(tiny(name), image_path=[Image.new("RGB", size) for size in sizes], **options).options
    assert (chosen.width, chosen.height) == expected


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (PLUS, {}, "Qwen-Image-Edit-2511 edits an image"),
        (PLUS, {"image_path": ["absent.png"] * 11}, "names 11 images; Qwen-Image-Edit-2511 takes 10"),
        (PLUS, {"image_path": Image.new("RGB", (2, 900))}, "2 x 900; the limit is 50 to 1"),
        ("qwen-image-edit", {"image_path": [PHOTO] * 2}, "names 2 images; Qwen-Image-Edit takes 1"),
        ("flux.1-kontext", {"image_path": [PHOTO] * 2}, "names 2 images; FLUX.1-Kontext-dev takes 1"),
        ("flux.2-klein", {"image_path": []}, "image_path .* is an empty list"),
        ("z-image", {"strength": 0.5}, "strength .* needs an image"),
        ("z-image", {"mask_path": MASK}, "mask_path .* needs an image"),
        ("z-image", {"image_path": PHOTO, "strength": 0}, "leaves none of the 50 steps"),
        ("z-image", {"image_path": PHOTO, "strength": 1.5}, "from 0 to 1"),
        ("z-image", {"image_path": PHOTO, "reference_area": 4096}, "reference_area .* not supported by Z-Image"),
        ("z-image", {"image_path": PHOTO, "mask_path": blot(48, 80)}, "is 48 x 80, and the image is 80 x 48"),
        ("z-image", {"image_path": PHOTO, "mask_path": blot(80, 47)}, "is 80 x 47, and the image is 80 x 48"),
        ("z-image", {"image_path": PHOTO, "mask_path": Image.new("L", (80, 48), 1)}, "nothing would be redrawn"),
        ("z-image", {"image_path": PHOTO, "mask_path": "absent.png"}, "cannot read the image absent.png"),
        ("ming", {"image_path": PHOTO, "strength": 0.01}, "leaves none of the 30 steps"),
        ("wan2.1-i2v", {"image_path": PHOTO, "mask_path": MASK}, "mask_path .* not supported by Wan2.1-I2V"),
        ("wan2.1-i2v", {"image_path": PHOTO, "strength": 0.5}, "strength .* not supported by Wan2.1-I2V"),
    ],
)
def test_refusals(tiny, name, options, message):
    with pytest.raises(InputError, match=message):
        checked(tiny(name), **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("flux.1-dev", {}, "redrawn with --strength 0.6"),
        ("flux.1-dev", {"strength": 0.5, "width": 64, "height": 64}, "80 x 48, and is stretched to 64 x 64"),
        ("flux.1-kontext", {"image_path": photo(400, 100)}, "400 x 100, and is stretched to 1568 x 672"),
        (PLUS, {"image_path": [PHOTO] * 4}, "works best with up to 3 images"),
    ],
)
def test_notes(tiny, name, options, message):
    with pytest.warns(DitfuseWarning, match=message):
        checked(tiny(name), **{"image_path": PHOTO, **options})


def test_the_model_cards_two_scales_are_taken(tiny):
    assert checked(tiny(PLUS), image_path=PHOTO, guidance_scale=1, true_cfg_scale=3).options.guidance_scale == 3


def test_a_release_that_the_transformer_is_not_is_refused(tiny):
    with pytest.raises(InputError, match="zero_cond_t, which marks 2511's transformer, is false"):
        checked(tiny("qwen-image-edit-2509"), {"model_id": "Qwen-Image-Edit-2511"})


def test_an_editors_transformer_in_its_bases_folder_gets_a_note(tiny):
    with pytest.warns(DitfuseWarning, match="is run as Qwen-Image, which takes no references"):
        checked(tiny("qwen-image"), {"transformer_path": str(tiny(PLUS))})


@pytest.mark.parametrize("name", ["qwen-image-edit", "flux.1-kontext", "flux.2-klein"])
def test_a_folder_that_an_inpainting_pipeline_saved_is_native(tiny, tmp_path, name):
    index = shutil.copytree(tiny(name), tmp_path / name) / "model_index.json"
    index.write_text(index.read_text().replace('Pipeline"', 'InpaintPipeline"'))
    assert open_pipeline(index.parent, EngineOptions(backend="ditfuse")).family.model_id == FAMILIES[name].model_id


def _with_alpha(colour, alpha):
    image = colour.convert("RGB")
    image.putalpha(alpha)
    return image


def _turned(mask):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return mask.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


def _palette(mask):
    image = Image.fromarray(np.asarray(mask) // 255)
    image.putpalette([9, 9, 9, 0, 0, 0])
    return image, {"transparency": 1}


HARD = MASK.point(lambda level: 255 * (level >= 128))
SAVED = {
    "one bit": (HARD.convert("1"), {}),
    "rgb": (HARD.convert("RGB"), {}),
    "opaque alpha": (HARD.convert("RGBA"), {}),
    "16 bits": (Image.fromarray(np.asarray(HARD).astype(np.uint16) * 257), {}),
    "a hole in the photo": (_with_alpha(PHOTO, ImageOps.invert(HARD)), {}),
    "grey with a hole": (Image.merge("LA", (Image.new("L", HARD.size), ImageOps.invert(HARD))), {}),
    "a transparent colour": _palette(HARD),
    "turned by a phone": _turned(HARD),
}


@pytest.mark.parametrize("way", SAVED)
def test_masks_as_people_save_them(tmp_path, way):
    image, keywords = SAVED[way]
    image.save(tmp_path / "mask.png", **keywords)
    assert images.load_mask(str(tmp_path / "mask.png"), HARD.size).tobytes() == HARD.tobytes()


def test_white_strokes_on_a_clear_layer_get_a_note():
    with pytest.warns(DitfuseWarning, match="the transparent part is redrawn, and the white is kept"):
        mask = images.load_mask(_with_alpha(Image.new("L", HARD.size, 255), HARD), HARD.size)
    assert mask.tobytes() == ImageOps.invert(HARD).tobytes()


def test_a_scaled_mask_fits():
    assert images.load_mask(blot(1024, 683), (4000, 2667)).size == (1024, 683)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("flux.2-dev", {}),
        (PLUS, {"reference_area": 64 * 64}),
        ("ming", {}),
        ("z-image", {"scheduler": "unipc"}),
        ("z-image", {"scheduler": "lcm"}),
        ("z-image", {"sigmas": [1, 0.8, 0.5, 0.3, 0.1]}),
    ],
)
def test_where_diffusers_has_no_pipeline_the_start_and_the_kept_part_are_right(tiny, name, options):
    pipeline = exact(tiny(name))
    family = pipeline.family
    options = {**PICTURE, "num_inference_steps": 5, "image_path": PHOTO, "strength": 0.6, "seed": 3, **options}
    left = Image.fromarray(np.repeat([[255] * 32 + [0] * 48], 48, 0).astype(np.uint8))
    steps = []
    pipeline.generate("a hat", mask_path=left, on_step=lambda *step: steps.append(step), **options)

    pixels = torch.from_numpy(np.array(PHOTO)).permute(2, 0, 1) / 127.5 - 1
    with torch.no_grad():
        mean, upper = (latents.transpose(0, 1) for latents in vae_of(pipeline).load().posterior(pixels, 1, False))
    generator = torch.Generator().manual_seed(3)
    source = mean + (upper - mean) * torch.randn(mean.shape, generator=generator) if family.samples_posterior else mean
    noise = torch.randn(mean.shape, generator=generator)
    sigmas = [*(family.scheduler(pipeline.check(["a"], **options).options).timesteps[2:] / 1000), 0]
    edge = 32 // family.vae.model.stride
    assert [step[:2] for step in steps] == [(0, 3), (1, 3), (2, 3), (3, 3)]
    for (done, _, latents), sigma in zip(steps, sigmas, strict=True):
        errors = (latents - ((1 - sigma) * source + sigma * noise)).abs()
        assert errors[..., edge:].max() < (5e-3 if "unipc" in options.values() else 1e-5)  # Its timesteps are whole.
        assert (errors[..., :edge].max() > 0.02) == (done > 0)


@pytest.mark.parametrize("scheduler", ["euler", "unipc", "lcm"])
def test_every_solver_starts_at_the_strengths_step(tiny, scheduler):
    pipeline = exact(tiny("z-image"))
    options = {"image_path": PHOTO, "scheduler": scheduler, "flow_shift": 1}
    late = pipeline.generate("a hat", sigmas=[0.9, 0.8, 0.6, 0.3], strength=0.5, **options)
    short = pipeline.generate("a hat", sigmas=[0.6, 0.3], strength=1, **options)
    torch.testing.assert_close(late.latents, short.latents, rtol=0, atol=1e-5)


def calls_of(module):
    calls = []
    module.register_forward_hook(lambda *_: calls.append(1))
    return calls


def test_work_on_the_references_is_done_once_and_never_for_other_images(tiny):
    pipeline = exact(tiny(PLUS))
    request = guided_request(PLUS)
    seen = calls_of(pipeline.weights["image_encoder"].load())
    encoded = calls_of(vae_of(pipeline).load().encoder)
    embedded = calls_of(dit_of(pipeline).load().image_embedding)
    first, _ = pipeline.generate_many(["a hat", "a scarf"], **request)
    assert (len(seen), len(encoded)) == (2, 2)
    assert len(embedded) == 2 * 2 * (3 + 1), "for each output and branch: every step, and the references"

    copies = [image.copy() for image in EDITS["image_path"]]
    assert torch.equal(pipeline.generate("a hat", **request | {"image_path": copies}).latents, first.latents)
    assert len(seen) == 2
    copies[1].paste("red", (0, 0, 20, 20))
    changed = pipeline.generate("a hat", **request | {"image_path": copies})
    assert torch.equal(changed.latents, exact(tiny(PLUS)).generate("a hat", **request | {"image_path": copies}).latents)


@pytest.mark.parametrize("name", [PLUS, "flux.1-kontext", "flux.2-klein-base", "z-image"])
def test_an_edit_takes_loras_offload_8_bits_and_the_step_cache(tiny, tmp_path, name):
    request = guided_request(name) | {"image_path": PHOTO, "mask_path": MASK, "strength": 1, "num_inference_steps": 6}
    engine = {"lora_path": save_lora(tiny(name), tmp_path / "style.safetensors")}
    offloaded = {f"{part}_cpu_offload": True for part in ("text_encoder", "image_encoder", "vae")}
    resident, streamed = (
        exact(tiny(name), **engine),
        exact(tiny(name), **engine, **offloaded, dit_layerwise_offload=True),
    )
    plain = resident.generate("a hat", **request).latents
    for change in (
        {"quantization": "int8"},
        {"quantization": "fp8"},
        {"attention_precision": "int8"},
        {"step_cache": 9},
    ):
        changed = resident.generate("a hat", **request, **change).latents
        assert torch.equal(streamed.generate("a hat", **request, **change).latents, changed)
        assert 0 < (changed - plain).norm() < 0.5 * plain.norm()
        assert torch.equal(changed[..., 0], plain[..., 0]), "the mask keeps the left edge"
    resident.remove_lora()
    assert not torch.equal(resident.generate("a hat", **request).latents, plain)


def test_a_lora_reaches_the_language_model_and_notes_the_vision_tower(tiny, tmp_path):
    layers = "language_model.layers.0.self_attn.q_proj", "visual.blocks.0.attn.proj"
    halves = {"A": torch.randn(2, 16), "B": torch.randn(16, 2)}
    lora = {f"text_encoder.model.{layer}.lora_{half}.weight": halves[half].clone() for layer in layers for half in "AB"}
    save_file(lora, tmp_path / "lora.safetensors")
    pipeline = ditfuse.load(tiny(PLUS))
    plain = pipeline.generate("a hat", **EDITS).latents
    with pytest.warns(DitfuseWarning, match=r"2 tensor\(s\) .* are unused: text_encoder.model.visual"):
        pipeline.set_lora(tmp_path / "lora.safetensors")
    assert (pipeline.generate("a hat", **EDITS).latents - plain).abs().max() > 0.05
    pipeline.remove_lora()
    assert torch.equal(pipeline.generate("a hat", **EDITS).latents, plain)


@pytest.mark.parametrize("name", [PLUS, "flux.2-klein"])
def test_in_tiles_every_image_is_encoded_as_its_corner_alone_would_be(tiny, name):
    pipeline = exact(tiny(name))
    vae = vae_of(pipeline).load()
    vae.tile_pixels = 64
    request = pipeline.check(["a"], image_path=[photo(128, 128)] * 2, reference_area=128 * 128, strength=0.5)
    pixels = torch.from_numpy(np.array(photo(128, 128))).permute(2, 0, 1) / 127.5 - 1
    with torch.no_grad():
        encoded = pipeline.family.encode_images(pipeline.weights, request, True)
        corner = vae.encode(pixels[:, :64, :64], 1, False).transpose(0, 1)
    alone = 48 // vae.stride  # The next tiles overlap the rest.
    for latents in (encoded.posterior[0], *encoded.references):
        assert latents.shape[2:] == (128 // vae.stride,) * 2
        torch.testing.assert_close(latents[..., :alone, :alone], corner[..., :alone, :alone], rtol=0, atol=1e-4)


def test_references_count_in_the_memory_plan(tiny):
    pipeline = open_pipeline(tiny("flux.2-dev"), EngineOptions())

    def estimate(**options):
        request = pipeline.check(["a hat"], **options)
        return activation_bytes(pipeline.family, request.options, request, pipeline.degrees, False)

    large = Image.new("RGB", (512, 512))
    edit = estimate(width=64, height=64, image_path=[large] * 3)
    family = pipeline.family
    for_the_references = family.dit_bytes(family.defaults, 3 * 32 * 32, 1) - family.dit_bytes(family.defaults, 0, 1)
    assert edit["dit"] - estimate(width=64, height=64)["dit"] >= for_the_references
    assert edit["vae_encoder"] == estimate(image_path=large)["vae_encoder"]


def test_an_image_token_in_the_prompt_is_only_text(tiny):
    pipeline = exact(tiny(PLUS))
    plain, odd = (pipeline.generate(prompt, **guided_request(PLUS)) for prompt in ("a {0}", "a <|image_pad|>"))
    assert odd.latents.isfinite().all() and not torch.equal(plain.latents, odd.latents)


def test_single_files_as_comfyui_has_them(tiny, tmp_path):
    """Its transformer has a mark in place of zero_cond_t, and the text encoder's file has the vision tower."""
    folder = tiny(PLUS)
    expected = exact(folder).generate("a hat", **guided_request(PLUS)).latents
    dit = load_file(folder / "transformer/diffusion_pytorch_model.safetensors")
    save_file(dit | {"__index_timestep_zero__": torch.tensor([])}, tmp_path / "dit.safetensors")
    base = shutil.copytree(tiny("qwen-image-edit-2509"), tmp_path / "base")
    encoder = shutil.move(base / "text_encoder/model.safetensors", tmp_path / "encoder.safetensors")
    files = {"transformer_path": tmp_path / "dit.safetensors", "text_encoder_path": encoder}
    output = exact(base, **files).generate("a hat", **guided_request(PLUS))
    assert output.settings["model_id"] == "Qwen-Image-Edit-2511"
    assert torch.equal(output.latents, expected)

    save_file({key: t for key, t in load_file(encoder).items() if "visual" not in key}, tmp_path / "blind.safetensors")
    with pytest.warns(DitfuseWarning, match="has no vision tower, so that is read from"):
        pipeline = exact(folder, text_encoder_path=tmp_path / "blind.safetensors")
    assert torch.equal(pipeline.generate("a hat", **guided_request(PLUS)).latents, expected)
    pipeline = exact(base, **files | {"text_encoder_path": tmp_path / "blind.safetensors"}, image_encoder_path=encoder)
    assert torch.equal(pipeline.generate("a hat", **guided_request(PLUS)).latents, expected)


def test_the_command_line_edits_turned_files_and_records_them(tiny, tmp_path):
    names = {"a.png": PHOTO, "b.png": photo(70, 90), "mask.png": MASK}
    for name, image in names.items():
        turned, keywords = _turned(image)
        turned.save(tmp_path / name, **keywords)
    a, b, mask = (str(tmp_path / name) for name in names)
    model = ["--model-path", str(tiny("flux.2-klein")), "--dit-precision", "fp32", "--prompt", "a hat"]
    inputs = ["--image-path", a, b, "--mask-path", mask, "--strength", "0.7"]
    assert main(["generate", *model, *inputs, "--output-file-path", str(tmp_path / "out.safetensors")]) == 0
    pipeline = exact(tiny("flux.2-klein"))
    saved = pipeline.decode(tmp_path / "out.safetensors")
    expected = pipeline.generate("a hat", image_path=[PHOTO, names["b.png"]], mask_path=MASK, strength=0.7)
    assert torch.equal(saved.latents, expected.latents)
    assert [saved.settings[name] for name in ("image_path", "mask_path", "strength")] == [[a, b], mask, 0.7]
