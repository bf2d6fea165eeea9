"""Tiny autoencoders as --vae-path: TAEF1's kind against diffusers' pipelines, and fal's against its formula."""

import json

import diffusers
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import InputError
from ditfuse.pipelines.encoders import image_vae
from support.checkpoints import randomized
from support.editing import photo
from support.families import PICTURE, assert_parity
from support.inside import vae_of
from support.released_sizes import LiveBytes

WIDTHS = {"encoder_block_out_channels": [8] * 4, "decoder_block_out_channels": [8] * 4}
WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def taef1(tmp_path):
    torch.manual_seed(0)
    vae = randomized(diffusers.AutoencoderTiny(**WIDTHS, latent_channels=16, scaling_factor=0.8, shift_factor=0.1))
    vae.save_pretrained(tmp_path / "taef1")
    return tmp_path / "taef1"


@pytest.fixture
def fals(tmp_path):
    """Its folder, and the AutoencoderTiny inside it. The folder names code, which must not be run."""
    torch.manual_seed(0)
    inner = randomized(diffusers.AutoencoderTiny(**WIDTHS, latent_channels=32, act_fn="silu"))
    tensors = {f"tiny_vae.{name}": tensor for name, tensor in inner.state_dict().items()}
    shapes = {"extra_encoder": (128, 32, 4, 4), "extra_decoder": (128, 32, 4, 4)}
    for half, width in (("encoder", 128), ("decoder", 32)):
        shapes |= {f"residual_{half}.{layer}": (width, width, 3, 3) for layer in (0, 3)}
        shapes[f"residual_{half}.1"] = (width,)
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5
        tensors[f"{name}.bias"] = torch.randn(32 if name == "extra_decoder" else shape[0]) / 10
    (folder := tmp_path / "fal").mkdir()
    save_file(tensors, folder / WEIGHTS)
    config = {"_class_name": "Flux2TinyAutoEncoder", "auto_map": {"AutoModel": "own.Flux2TinyAutoEncoder"}, **WIDTHS}
    (folder / "config.json").write_text(json.dumps(config | {"latent_channels": 128, "scaling_factor": 0.13025}))
    (folder / "own.py").write_text("raise SystemExit")
    return folder, inner


@pytest.fixture
def flux_2(tiny, tmp_path):
    """With the released 128 channels. Its own VAE has 16, and so would not fit."""
    pipeline = diffusers.Flux2KleinPipeline.from_pretrained(tiny("flux.2-klein"))
    config = {**pipeline.transformer.config, "in_channels": 128, "_use_default_values": []}
    pipeline.transformer = randomized(type(pipeline.transformer).from_config(config))
    pipeline.save_pretrained(tmp_path / "flux")
    return tmp_path / "flux"


@pytest.mark.parametrize("options", [{}, {"image_path": photo(80, 48), "strength": 0.7}], ids=["text", "image"])
@pytest.mark.parametrize("name", ["flux.1-dev", "z-image-turbo"])
def test_taef1_is_as_in_diffusers(tiny, taef1, name, options):
    def replace_vae(pipeline):
        pipeline.vae = diffusers.AutoencoderTiny.from_pretrained(taef1)

    assert_parity(tiny(name), "a cat", {"vae_path": taef1}, replace_vae, **PICTURE, **options, guidance_scale=0.0)


@torch.no_grad()
def test_fals_takes_and_gives_flux_2s_tokens(flux_2, fals):
    folder, inner = fals
    tensors = load_file(folder / WEIGHTS)

    def layer(name):
        return tensors[f"{name}.weight"], tensors[f"{name}.bias"]

    def refined(x, name):
        y = F.group_norm(F.conv2d(x, *layer(f"{name}.0"), padding=1), 8, *layer(f"{name}.1"))
        return x + F.conv2d(F.silu(y), *layer(f"{name}.3"), padding=1)

    pipeline = ditfuse.load(flux_2, vae_path=folder, dit_precision="fp32")
    output = pipeline.generate("a cat", **PICTURE, image_path=photo(80, 48))
    doubled = F.conv_transpose2d(output.latents, *layer("extra_decoder"), stride=2, padding=1)
    pixels = inner.decode(refined(doubled, "residual_decoder")).sample
    expected = (pixels / 2 + 0.5).clamp(0, 1).mul(255).round().movedim(1, -1)
    assert expected.std() > 20 and (torch.from_numpy(output.frames) - expected).abs().max() <= 1

    image = torch.rand(1, 3, 48, 80) * 2 - 1
    halved = F.conv2d(inner.encode(image).latents, *layer("extra_encoder"), stride=2, padding=1)
    latents = vae_of(pipeline).load().encode(image[0], 1, tiled=False)
    torch.testing.assert_close(latents.transpose(0, 1), refined(halved, "residual_encoder"), rtol=0, atol=1e-4)


def test_one_that_does_not_fit_is_refused(tiny, flux_2, taef1):
    with pytest.raises(InputError, match="takes 128 latent channels, and would be given 16"):
        ditfuse.load(flux_2, vae_path=taef1)
    with pytest.raises(InputError, match=r"holds a tiny autoencoder .* this model's vae is a Wan or Qwen-Image VAE"):
        ditfuse.load(tiny("qwen-image"), vae_path=taef1).prepare()
    with pytest.raises(InputError, match=r"holds a tiny autoencoder \(.*as a folder with its config\.json"):
        ditfuse.load(tiny("flux.1-dev"), vae_path=taef1 / WEIGHTS).prepare()


@torch.no_grad()
@pytest.mark.parametrize("kind", ["AutoencoderTiny", "Flux2TinyAutoEncoder"])
def test_the_memory_estimates_are_a_little_above_the_counted_peaks(kind):
    with torch.device("meta"):
        vae = image_vae({"_class_name": kind})
        image = torch.empty(3, 1024, 1024)
        latents = torch.empty(vae.channels, 1, 1024 // vae.stride, 1024 // vae.stride)
    stages = {vae.encoding_values: vae.encode_tile(image, 1, None), vae.decoding_values: vae.decode_tile(latents, {})}
    for estimate, stage in stages.items():
        with LiveBytes() as counter:
            next(stage)
        assert counter.peak <= 4 * estimate(1024**2, 1) <= 1.5 * counter.peak
