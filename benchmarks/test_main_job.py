"""Wan2.1 1.3B in its released layout, with a random DiT and VAE: tuned for, generated with, and raced whole.

The text encoder's weights are zeros, which cost the same time.
"""

import json
import subprocess
import sys

import av
import diffusers
import pytest
import torch

import ditfuse
from ditfuse.models.context import Context
from ditfuse.ops import _tables
from ditfuse.pipelines.wan import padded_text
from support import released

GPU = torch.cuda.is_available()
FRAMES = 81 if GPU else 9
DITFUSE = [sys.executable, "-m", "ditfuse"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    folder = released.stand_ins(root).pipeline("Wan2.1-T2V-1.3B")
    for part in ("transformer", "vae"):
        released.randomize(folder / part)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DITFUSE_CACHE_DIR", str(root / "tables"))
        subprocess.run([*DITFUSE, "tune", "--models", "wan-1.3b"], check=True)
        _tables.forget()
        yield folder
    _tables.forget()


def test_the_command_makes_a_playable_video(folder, tmp_path, report):
    fewer = [] if GPU else ["--num-frames", str(FRAMES), "--num-inference-steps", "2"]
    command = [*DITFUSE, "generate", "--model-path", folder, "--prompt", "A curious raccoon", "--save-output", *fewer]
    path = subprocess.check_output([*command, "--perf-dump-path", "times.json"], cwd=tmp_path, text=True).strip()
    with av.open(tmp_path / path) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    assert (len(frames), frames[0].shape) == (FRAMES, (480, 832, 3))
    assert frames[-1].std() > 5 and (frames[0] != frames[-1]).any()
    times = json.loads((tmp_path / "times.json").read_text())
    stages = {**times["seconds"], **times["outputs"][0]["seconds"]}
    report(
        ", ".join(f"{stage} {seconds:.1f} s" for stage, seconds in stages.items()) + f"; {times['peak_memory_mib']} MiB"
    )


@torch.no_grad()
def test_a_guided_step_against_diffusers(folder, device, race, report):
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(1, 16, (FRAMES + 3) // 4, 60, 104, generator=generator).to(device)
    prompts = [torch.randn(1, rows, 4096, generator=generator).to(device) for rows in (6, 126)]
    timestep = torch.tensor([700.0], device=device)

    def step_of_diffusers(dtype):
        model = diffusers.WanTransformer3DModel.from_pretrained(folder / "transformer", torch_dtype=dtype).to(device)
        texts = [torch.nn.functional.pad(states, (0, 0, 0, 512 - states.shape[1])).to(dtype) for states in prompts]
        return lambda: guided(*(model(latents.to(dtype), timestep, text)[0] for text in texts))

    def guided(positive, negative):
        return torch.lerp(negative.float(), positive.float(), 3.0)

    exact, theirs = step_of_diffusers(torch.float32)(), step_of_diffusers(torch.bfloat16)
    with ditfuse.load(folder, text_encoder_cpu_offload=True) as pipe:
        (model,) = pipe.weights.use(pipe.family.dit)
        branches = [(padded_text(states.bfloat16()), Context()) for states in prompts]

        def ours():
            with ditfuse.ops.reusing_buffers():
                return guided(*(model(latents, timestep, cond, ctx) for cond, ctx in branches))

        result, ratios = race(ours, {"diffusers": theirs}, rounds=3, warmups=int(GPU))
    errors = [float((step - exact).norm() / exact.norm()) for step in (result, theirs())]
    report("error against diffusers in fp32: ours {:.4f}, its own bf16's {:.4f}".format(*errors))
    assert errors[0] <= errors[1] and ratios["diffusers"] > 1
