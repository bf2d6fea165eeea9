"""Our VAEs against diffusers', whole and in tiles."""

import numpy as np
import pytest
import torch

import ditfuse
from ditfuse.models.vae import image
from support.families import load_diffusers
from support.inside import vae_of


def ours_and_theirs(folder):
    return vae_of(ditfuse.load(folder, device="cpu")).load(), load_diffusers(folder).vae


def statistics(vae):
    return torch.tensor([vae.config.latents_mean, vae.config.latents_std])[..., None, None, None]


@pytest.mark.parametrize(("name", "shape"), [("wan2.1-t2v", (16, 2, 6, 70)), ("wan2.2-ti2v", (48, 2, 19, 3))])
def test_tiles_that_do_not_divide_the_latents(tiny, name, shape):
    latents = torch.randn(1, *shape)
    whole, tiled = (ditfuse.load(tiny(name), vae_tiling=tiling).decode(latents).frames for tiling in (False, True))
    assert tiled.shape == whole.shape and not np.array_equal(tiled, whole)
    # A random VAE's attention sees less in a tile. A tile that was out of place would be no nearer than chance.
    distance, chance = (np.abs(whole.astype(int) - other).mean() for other in (tiled, np.roll(whole, (16, 16), (1, 2))))
    assert distance < chance / 4


@pytest.mark.parametrize("name", ["wan2.1-t2v", "wan2.2-ti2v"])
@torch.no_grad()
def test_the_wan_vae(tiny, name):
    ours, theirs = ours_and_theirs(tiny(name))
    mean, std = statistics(theirs)
    latents = torch.randn(1, ours.channels, 4, 3, 5)
    pixels = torch.cat(list(ours.decode((latents[0] - mean) / std, None, tiled=False)), 1)
    torch.testing.assert_close(pixels.clamp(-1, 1), theirs.decode(latents).sample[0], rtol=0, atol=5e-5)
    clip = torch.zeros(1, 3, 9, 32, 48)
    clip[:, :, 0].uniform_(-1, 1)
    expected = (theirs.encode(clip).latent_dist.mode()[0] - mean) / std
    torch.testing.assert_close(ours.encode(clip[0, :, 0], 9, tiled=False), expected, rtol=0, atol=5e-5)


@pytest.mark.parametrize(("name", "channels"), [("z-image", 16), ("flux.2-dev", 4)])
@torch.no_grad()
def test_the_image_vae(tiny, name, channels):
    ours, theirs = ours_and_theirs(tiny(name))
    pixels = torch.rand(1, 3, 32, 48) * 2 - 1
    encoded = ours.unscale(ours.encode(pixels[0], 1, tiled=False).transpose(0, 1))
    torch.testing.assert_close(encoded, theirs.encode(pixels).latent_dist.mode(), rtol=0, atol=5e-5)
    latents = torch.randn(1, channels, 5, 9)
    for vae in (ours, theirs):
        vae.decoder.conv_in.bias += 30  # A mean far from 0, which a variance made of raw sums would not survive.
    expected = theirs.decode(latents).sample.transpose(0, 1)
    torch.testing.assert_close(image.decode(ours, latents), expected, rtol=0, atol=1e-4)
    rounded = image.decode(ours.bfloat16(), latents.bfloat16())
    their_error = (theirs.bfloat16().decode(latents.bfloat16()).sample.transpose(0, 1) - expected).norm()
    assert (rounded - expected).norm() < 1.5 * their_error


@pytest.fixture
def local_vae(tiny, monkeypatch):
    """Each latent stands for its own 8 x 8 pixels, plus the tile's next offset if there are any."""
    vae = vae_of(ditfuse.load(tiny("z-image"))).load()
    vae.offsets = iter(())

    def decode_tile(latents, history):
        yield latents[:3].repeat_interleave(8, 2).repeat_interleave(8, 3) + next(vae.offsets, 0)

    def encode_tile(pixels, frames, last):
        yield torch.nn.functional.avg_pool2d(pixels, 8)[:, None].repeat(2, 1, 1, 1)

    monkeypatch.setattr(vae, "decode_tile", decode_tile)
    monkeypatch.setattr(vae, "encode_tile", encode_tile)
    return vae


def test_tiles_of_a_vae_that_looks_at_no_neighbours_change_nothing(local_vae):
    latents = torch.randn(16, 1, 70, 131)
    whole, tiled = (next(local_vae.decode(latents, None, tiling)) for tiling in (False, True))
    torch.testing.assert_close(tiled, whole, rtol=0, atol=1e-5)
    torch.testing.assert_close(local_vae.encode(whole[:, 0], 1, tiled=True), latents[:3], rtol=0, atol=1e-5)


def test_tiles_that_disagree_are_faded_into_each_other(local_vae):
    """Two tiles of 512 pixels, one all 0 and one all 1, overlap by 128."""
    local_vae.offsets = iter((0.0, 1.0))
    row = next(local_vae.decode(torch.zeros(16, 1, 4, 112), None, tiled=True))[0, 0, 16]
    torch.testing.assert_close(row, ((torch.arange(896) - 384 + 0.5) / 128).clamp(0, 1), rtol=0, atol=1e-6)


@torch.no_grad()
def test_an_image_in_tiles_is_near_the_whole(tiny):
    vae = vae_of(ditfuse.load(tiny("wan2.1-t2v"))).load()
    pixels = torch.rand(3, 48, 560) * 2 - 1
    whole, tiled = (vae.encode(pixels, 5, tiling) for tiling in (False, True))
    assert 0 < (tiled - whole).norm() < (whole.roll(2, 3) - whole).norm() / 4


@pytest.mark.parametrize("tiled", [False, True])
@torch.no_grad()
def test_latents_may_come_in_parts(tiny, tiled):
    vae = vae_of(ditfuse.load(tiny("wan2.2-ti2v"))).load()
    latents = torch.randn(48, 3, 2, 18)
    histories = {}
    parts = [*vae.decode(latents[:, :2], histories, tiled), *vae.decode(latents[:, 2:], histories, tiled)]
    assert torch.equal(torch.cat(parts, 1), torch.cat(list(vae.decode(latents, None, tiled)), 1))
