"""One forward pass of the Wan transformer at the real widths, against diffusers' with the same weights."""

import pytest
import torch
from diffusers import WanTransformer3DModel

from ditfuse.io import weights
from ditfuse.models.wan import WanDiT
from ditfuse.pipelines.wan import build_dit, padded_text
from ditfuse.runtime.component import use_fast_linears
from support.checkpoints import WAN_1_3B, WAN_14B, randomized

# Blocks are alike, so a few stand for all. 832 x 480 has 1,560 tokens a latent frame.
CASES = {
    "1.3b-bf16": ({**WAN_1_3B, "num_layers": 2}, 3, torch.bfloat16),
    "1.3b-fp32": ({**WAN_1_3B, "num_layers": 2}, 1, torch.float32),
    "14b-bf16": ({**WAN_14B, "num_layers": 1}, 1, torch.bfloat16),
}


@pytest.mark.parametrize("case", CASES)
def test_wan_step(race, device, tmp_path, case):
    sizes, latent_frames, dtype = CASES[case]
    randomized(WanTransformer3DModel(**sizes)).save_pretrained(tmp_path)
    theirs = WanTransformer3DModel.from_pretrained(tmp_path, torch_dtype=dtype).to(device)
    with torch.device("meta"):
        ours = build_dit(dict(theirs.config))
    weights.fill(ours, weights.read_headers(tmp_path.glob("*.safetensors")), device, dtype, WanDiT.fp32_names)
    use_fast_linears(ours)
    with device:
        latents, timestep = torch.randn(1, 16, latent_frames, 60, 104), torch.tensor([700])
        states = torch.randn(1, 100, 4096).to(dtype)
    text, rotation = padded_text(states), ours.rotation(latents.shape, device)
    padded = torch.nn.functional.pad(states, (0, 0, 0, 412))

    def diffusers_step():
        nonlocal expected
        expected = theirs(latents.to(dtype), timestep, padded).sample.float()

    expected = None
    result, ratios = race(lambda: ours(latents, timestep, text, rotation), {"diffusers": diffusers_step}, rounds=5)
    assert (result - expected).norm() < (1e-5 if dtype == torch.float32 else 2e-2) * expected.norm()
    assert ratios["diffusers"] > 1
