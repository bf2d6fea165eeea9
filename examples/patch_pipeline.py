"""Speed up a diffusers pipeline with one call. This runs the small Wan checkpoint that comes with ditfuse."""

from importlib.resources import files

import torch
from diffusers import WanPipeline

import ditfuse

pipe = WanPipeline.from_pretrained(str(files("ditfuse") / "demo"))


def generate() -> torch.Tensor:
    sizes = {"height": 64, "width": 64, "num_frames": 5, "num_inference_steps": 2, "max_sequence_length": 32}
    return pipe("a red circle", generator=torch.Generator().manual_seed(7), output_type="pt", **sizes).frames


before = generate()
ditfuse.patch(pipe)
after = generate()
print(ditfuse.patch(pipe))  # A second call changes nothing, and reports what the run has found.
print(f"Largest change in a pixel, of 255: {255 * (after - before).abs().max():.3f}")
torch.testing.assert_close(after, before, rtol=0, atol=1 / 255)

ditfuse.unpatch(pipe)
assert torch.equal(generate(), before)
