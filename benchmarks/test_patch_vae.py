"""A patched diffusers VAE at each family's real width, against the same VAE unpatched."""

import copy

import diffusers
import pytest
import torch

import ditfuse
from support.checkpoints import randomized
from test_patch import distance, peak_bytes

FLUX = {"up_block_types": ["UpDecoderBlock2D"] * 4, "down_block_types": ["DownEncoderBlock2D"] * 4}
FLUX |= {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "latent_channels": 16}
WAN22 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True}
WAN22 |= {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}

# The class, its settings, and the latents' shape on a CPU and on a GPU.
VAES = {
    "wan2.1": (diffusers.AutoencoderKLWan, {}, (16, 3, 12, 20), (16, 5, 60, 104)),
    "wan2.2": (diffusers.AutoencoderKLWan, WAN22, (48, 2, 6, 10), (48, 5, 44, 80)),
    "qwen-image": (diffusers.AutoencoderKLQwenImage, {}, (16, 1, 32, 32), (16, 1, 128, 128)),
    "flux": (diffusers.AutoencoderKL, FLUX, (16, 32, 32), (16, 128, 128)),
}


def contenders(name, device):
    """Calls of the plain and the patched VAE, which share their weights and latents. Both run in fp32."""
    kind, settings, small, large = VAES[name]
    with torch.device("meta"):
        eager = kind(**settings)
    eager.encoder = torch.nn.Identity()
    randomized(eager.to_empty(device=device))
    patched = copy.deepcopy(eager, {id(parameter): parameter for parameter in eager.parameters()})
    assert [entry.path for entry in ditfuse.patch(patched).fused] == ["decoder"]
    latents = torch.randn(1, *(small if device.type == "cpu" else large), device=device)
    return [lambda vae=vae: vae.decode(latents).sample for vae in (eager, patched)]


@pytest.mark.parametrize("name", VAES)
def test_decoding(race, device, name):
    eager, patched = contenders(name, device)
    result, ratios = race(patched, {"eager": eager}, rounds=3, warmups=1)
    with torch.no_grad():
        assert distance(result, eager()) < (1e-5 if device.type == "cpu" else 5e-3)  # A GPU convolves in TF32.
    assert ratios["eager"] >= 1


@pytest.mark.parametrize("name", VAES)
def test_peak_memory(report, device, name):
    theirs, ours = (peak_bytes(call, device) for call in contenders(name, device))
    report(f"ours {ours / 2**20:.0f} MiB, eager {theirs / 2**20:.0f} MiB ({ours / theirs:.2f})")
    assert ours < theirs
