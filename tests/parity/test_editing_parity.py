"""Image to image, inpainting and references against diffusers' pipelines, at every step."""

import pytest
import torch

import ditfuse
from support import editing, families
from support.editing import blot, photo
from support.families import EDITS, FAMILIES, assert_parity, guided_request, run_diffusers

PROMPT = "Give the raccoon a hat"
STEPS = {"num_inference_steps": 5}
# Z-Image's pipelines cannot scale the image, and the editors' take their size from it.
OWN_SIZE = {"image_path": photo(80, 48)}
AT_AREA = {"image_path": photo(131, 77), "reference_area": 96 * 96, "width": 128, "height": 64}
REDRAWN = {
    "qwen-image": {"image_path": photo(131, 77)},
    "z-image": OWN_SIZE,
    "flux.1-dev": {"image_path": photo(131, 77)},
    "flux.2-klein-base": {"image_path": [photo(91, 67), photo(67, 150, seed=2)], "height": 64},
    "qwen-image-edit": AT_AREA,
    "flux.1-kontext": AT_AREA,
}


def first_image(options):
    return options["image_path"][0] if isinstance(options["image_path"], list) else options["image_path"]


@pytest.mark.parametrize("name", REDRAWN)
def test_image_to_image(tiny, name):
    _, steps = assert_parity(tiny(name), PROMPT, **guided_request(name) | REDRAWN[name] | STEPS, strength=0.5)
    assert len(steps) == 1 + 3


@pytest.mark.filterwarnings("ignore:the image is redrawn")
@pytest.mark.parametrize("name", REDRAWN)
def test_inpainting_at_the_usual_strength(tiny, name):
    options = guided_request(name) | REDRAWN[name] | STEPS
    assert_parity(tiny(name), PROMPT, **options, mask_path=blot(*first_image(options).size))


@pytest.mark.parametrize("name", ["flux.2-dev", "flux.2-klein-base"])
def test_flux_2_references(tiny, name):
    assert_parity(tiny(name), PROMPT, **guided_request(name), image_path=EDITS["image_path"])


def test_kontext_without_an_image(tiny):
    assert_parity(tiny("flux.1-kontext"), PROMPT, **families.PICTURE, guidance_scale=2.5)


def test_the_comparison_would_notice_an_image_placed_as_text(tiny, monkeypatch):
    name = "qwen-image-edit-2509"
    ours = ditfuse.load(tiny(name), dit_precision="fp32").generate(PROMPT, seed=7, **guided_request(name))
    monkeypatch.setattr(editing, "with_image_positions", lambda encoder: None)
    steps, _ = run_diffusers(tiny(name), PROMPT, 7, **guided_request(name))
    if torch.allclose(steps[-1], ours.latents, rtol=0, atol=1e-4):
        pytest.skip("these releases of diffusers and transformers give an image its rows and columns")
    assert (steps[-1] - ours.latents).abs().max() > 1e-3


def channels_first(pipeline):
    """On a CPU, torch's group norm of a channels-last megapixel is 50 times further from float64 than ours."""
    pipeline.vae.encoder.conv_in.register_forward_hook(lambda _, inputs, output: output.contiguous())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen-image-edit", {"image_path": photo(131, 77)}),
        ("qwen-image-edit-2511", {"image_path": EDITS["image_path"]}),
        ("flux.1-kontext", {"image_path": photo(77, 131)}),
        ("flux.2-klein", {"image_path": photo(1501, 903)}),
        ("flux.2-klein", {"image_path": photo(1501, 903), "mask_path": blot(1501, 903), "width": 1312, "height": 784}),
    ],
    ids=["edit", "2511", "kontext", "klein", "klein-masked"],
)
def test_references_of_a_megapixel(tiny, name, options):
    request = {**families.PICTURE, "num_inference_steps": 2, "guidance_scale": 1.0, **options}
    output, _ = assert_parity(tiny(name), PROMPT, edit=channels_first, **request)
    assert output.settings["model_id"] == FAMILIES[name].model_id
