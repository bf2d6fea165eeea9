"""The DiTs alone, with the default context, against diffusers' with the same weights."""

import pytest
import torch

import ditfuse
from ditfuse.models.context import Context
from ditfuse.models.mmdit import MMDiTCond
from support.families import load_diffusers
from support.inside import dit_of

TIMESTEP = torch.tensor([500.0])


def ours_and_theirs(folder):
    return dit_of(ditfuse.load(folder, dit_precision="fp32", device="cpu")).load(), load_diffusers(folder).transformer


@torch.no_grad()
def test_z_images_qk_norm_has_the_references_eps(tiny):
    """It tells only where queries and keys are tiny."""
    ours, theirs = ours_and_theirs(tiny("z-image"))
    for own, block in zip(ours.layers, theirs.layers, strict=True):
        for weight in (own.qkv.weight[: 2 * ours.width], block.attention.to_q.weight, block.attention.to_k.weight):
            weight *= 2e-3
    latents = torch.randn(1, 16, 6, 10)
    caption = torch.randn(1, 7, 16)
    expected = -theirs([latents.transpose(0, 1)], 1 - TIMESTEP / 1000, list(caption))[0][0].transpose(0, 1)
    torch.testing.assert_close(ours(latents, TIMESTEP, caption, Context()), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["qwen-image", "flux.1-schnell", "flux.2-klein"])
@torch.no_grad()
def test_an_mmdit_takes_images_to_refer_to(tiny, name):
    ours, theirs = ours_and_theirs(tiny(name))
    grids = [(3, 5), (4, 7), (2, 2)]
    patches = [torch.randn(1, ours.config.in_channels, *grid) for grid in grids]
    cond = MMDiTCond(torch.randn(1, 6, ours.config.joint_attention_dim), torch.randn(1, 12))
    arguments = {"img_shapes": [[(1, *grid) for grid in grids]]}
    if name != "qwen-image":
        # As diffusers' Kontext and FLUX.2 pipelines number them.
        axes, spacing = (3, 1) if name == "flux.1-schnell" else (4, 10)
        places = [
            (spacing * n, row, column, 0)[:axes] for n, g in enumerate(grids) for row, column in torch.ones(g).nonzero()
        ]
        arguments = {"img_ids": torch.tensor(places), "txt_ids": torch.tensor([(0, 0, 0, n)[:axes] for n in range(6)])}
        arguments |= {"pooled_projections": cond.pooled} if axes == 3 else {}
    tokens = torch.cat([image.flatten(2).mT for image in patches], 1)
    expected = theirs(tokens, encoder_hidden_states=cond.text, timestep=TIMESTEP / 1000, **arguments).sample[:, :15]
    latents, *references = (torch.pixel_shuffle(image, ours.patch) for image in patches)
    velocity = ours(latents, TIMESTEP, cond._replace(references=references), Context())
    torch.testing.assert_close(torch.pixel_unshuffle(velocity, ours.patch).flatten(2).mT, expected, rtol=0, atol=5e-5)
