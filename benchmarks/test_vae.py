"""Decoding with the Wan VAEs at their real widths, in fp32, against diffusers with the same weights."""

import diffusers
import pytest
import torch

from ditfuse.pipelines import parts
from ditfuse.runtime.decoding import Decoder
from support.checkpoints import randomized

# diffusers' class, a CPU's latent frames, rows and columns, a GPU's, and the goal.
CASES = {
    "wan2.1": (diffusers.AutoencoderKLWan, (3, 12, 20), (21, 60, 104), 1.3),
    "qwen-image": (diffusers.AutoencoderKLQwenImage, (1, 32, 32), (1, 128, 128), 2.0),
}


@pytest.mark.parametrize("name", CASES)
def test_decode(race, device, name):
    kind, small, large, goal = CASES[name]
    theirs, ours, expected = randomized(kind()).to(device), parts.wan_vae({}).to(device), []
    ours.load_state_dict(theirs.state_dict())
    latents = torch.randn(1, 16, *(small if device.type == "cpu" else large), device=device)
    rival = {"diffusers": lambda: expected.append(theirs.decode(latents).sample[0].cpu())}
    chunks, ratios = race(lambda: list(Decoder(tiled=False).frames(ours, latents)), rival, rounds=3, warmups=1)
    levels = (expected[-1].permute(1, 2, 3, 0) / 2 + 0.5) * 255
    assert (torch.cat([*map(torch.from_numpy, chunks)]) - levels).abs().max() < 1.5
    assert ratios["diffusers"] >= goal
