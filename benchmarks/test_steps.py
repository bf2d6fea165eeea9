"""One pass of each family's transformer at its real widths, against diffusers' with the same weights.

Blocks of a kind are alike, so one of each stands for all. A CPU gets few tokens, and fp32 unless it has bf16
instructions: without them torch multiplies bf16 seven times slower, and the race would be no contest.
"""

import functools

import pytest
import torch

from ditfuse.io.checkpoint import Part
from ditfuse.models.context import Context
from ditfuse.models.mmdit import MMDiTCond
from ditfuse.ops._linear import multiplies_natively
from ditfuse.pipelines.wan import padded_text
from ditfuse.runtime.component import Component, ComponentSpec
from support.checkpoints import randomized
from support.real_configs import REAL

ONE_BLOCK = {"num_layers": 1, "num_single_layers": 1, "n_layers": 1, "n_refiner_layers": 1}


def wan(theirs, ours, dtype, rows, columns):
    config, pinned = ours.config, ours.config.in_channels == 48
    latents, states = torch.randn(1, config.in_channels, 2, 2 * rows, columns), torch.randn(1, 100, 4096).to(dtype)
    image = config.image_dim and torch.randn(1, 257, 1280).to(dtype)
    cond = padded_text(states, image=image, has_first_frame=pinned)
    ctx = Context()
    timestep = torch.tensor([700.0])
    each = timestep * ours.layout(latents, cond, ctx).timestep_index[None] if pinned else timestep
    padded = torch.nn.functional.pad(states, (0, 0, 0, 412))
    return lambda: ours(latents, timestep, cond, ctx), lambda: theirs(latents.to(dtype), each, padded, image).sample


def joint(theirs, ours, dtype, rows, columns, references=0):
    """Each reference is as large as the image."""
    kind, timestep = type(ours).__name__, torch.tensor([500.0])
    words = 64 + 192 * references if "Qwen" in kind else 512
    images = torch.randn(1 + references, 1, ours.config.in_channels, rows, columns)
    spread, *others = torch.pixel_shuffle(images, ours.patch)
    text = MMDiTCond(
        torch.randn(1, words, ours.config.joint_attention_dim).to(dtype),
        torch.randn(1, 768).to(dtype),
        torch.tensor([4.0]),
        others,
    )
    arguments = {
        "encoder_hidden_states": text.text,
        "timestep": timestep / 1000,
        "img_shapes": [[(1, rows, columns)] * len(images)],
    }
    if "Flux" in kind:
        axes = len(ours.config.axes_dims_rope)
        text_ids, image_ids = torch.zeros(words, axes), torch.zeros(len(images) * rows * columns, axes)
        text_ids[:, 3:] = torch.arange(words)[:, None]
        image_ids[:, :3] = torch.ones(len(images), rows, columns).nonzero()
        image_ids[:, 0] *= 10 if axes == 4 else 1
        del arguments["img_shapes"]
        arguments |= {"txt_ids": text_ids, "img_ids": image_ids, "guidance": text.guidance}
        arguments |= {"pooled_projections": text.pooled} if axes == 3 else {}
    tokens = torch.cat([image.flatten(2).mT for image in images], 1).to(dtype)
    ctx = Context()
    return (
        lambda: torch.pixel_unshuffle(ours(spread, timestep, text, ctx), ours.patch).flatten(2).mT,
        lambda: theirs(tokens, **arguments).sample[:, : rows * columns],
    )


def z_image(theirs, ours, dtype, rows, columns):
    latents, caption = torch.randn(1, 16, 2 * rows, 2 * columns), torch.randn(1, 64, 2560).to(dtype)
    ctx = Context()
    timestep = torch.tensor([500.0])
    return (
        lambda: ours(latents, timestep, caption, ctx),
        lambda: -theirs([latents.transpose(0, 1).to(dtype)], timestep / 1000, list(caption))[0][0].transpose(0, 1),
    )


# On a CPU: the image's rows and columns of tokens, and the rounds. A GPU gets 64 x 64.
CASES = {
    "wan-1.3b": (wan, 30, 52, 9),
    "wan-14b": (wan, 16, 26, 5),
    "wan2.1-i2v": (wan, 16, 26, 5),
    "wan2.2-ti2v": (wan, 22, 40, 5),
    "qwen-image": (joint, 32, 32, 5),
    "z-image": (z_image, 24, 24, 5),
    "flux.1-dev": (joint, 16, 16, 5),
    "flux.2-klein-4b": (joint, 16, 16, 5),
    "flux.2-dev": (joint, 8, 8, 3),
    # After the plus sign, how many references it has.
    "qwen-image+1": (joint, 24, 24, 9),
    "qwen-image+2": (joint, 20, 20, 9),
    "qwen-image-edit-2511+2": (joint, 20, 20, 9),
    "flux.1-dev+1": (joint, 16, 16, 9),
    "flux.2-klein-4b+2": (joint, 16, 16, 9),
    "flux.2-dev+2": (joint, 8, 8, 9),
}


@pytest.mark.parametrize("name", CASES)
def test_step(race, device, tmp_path, name):
    model, _, references = name.partition("+")
    (contenders, rows, columns, rounds), real = CASES[name], REAL[model]
    contenders = functools.partial(contenders, references=int(references)) if references else contenders
    dtype = torch.bfloat16 if device.type == "cuda" or multiplies_natively(torch.bfloat16) else torch.float32
    with torch.device("meta"):
        config = {key: value for key, value in real.theirs(**real.sizes).config.items() if key[0] != "_"}
    config |= {key: depth for key, depth in ONE_BLOCK.items() if key in config}
    randomized(real.theirs(**config)).save_pretrained(tmp_path)
    theirs = real.theirs.from_pretrained(tmp_path, torch_dtype=dtype).to(device)
    for parameter in theirs.parameters():
        parameter.data = parameter.data.clone()  # Out of the mapped file, and aligned like ours.
    files = Part(name, config, lambda: sorted(tmp_path.glob("*.safetensors")))
    ours = Component(ComponentSpec("transformer", "dit", files, real.build, dtype), device).load()
    for file in files.files():
        file.unlink()
    with device:
        our_step, their_step = contenders(theirs, ours, dtype, *((rows, columns) if device.type == "cpu" else (64, 64)))
    expected = []
    result, ratios = race(our_step, {"diffusers": lambda: expected.append(their_step().float())}, rounds, warmups=1)
    assert (result - expected[-1]).norm() < (1e-4 if dtype == torch.float32 else 3e-2) * expected[-1].norm()
    assert ratios["diffusers"] > 1
