"""From starting Python to the end of the first denoising step, on a checkpoint of a few GB: ours and diffusers'."""

import os
import shutil
import statistics
import subprocess
import sys
import time

import pytest
import torch
from transformers import UMT5Config, UMT5EncoderModel

from large_files import save_large_wan, write_shards
from support.checkpoints import UMT5_XXL, WAN_1_3B

# It prints when its pipeline is loaded, when its first step ends, its peak memory, and a sum of the latents then.
SCRIPT = """
import os, pathlib, sys, time, torch
who, folder, side = sys.argv[1], sys.argv[2], int(sys.argv[3])
device = "cuda" if torch.cuda.is_available() else "cpu"
request = dict(negative_prompt="blurry", height=side, width=side, num_frames=1, num_inference_steps=2, guidance_scale=3)

def finish(latents):
    total = float(latents.float().abs().sum())
    peak = int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    print(loaded, time.time(), peak, total, flush=True)
    os._exit(0)

if who == "ours":
    import ditfuse
    pipe, loaded = ditfuse.load(folder), time.time()
    pipe.generate("a cat", seed=0, on_step=lambda done, total, latents: done and finish(latents), **request)
else:
    import diffusers
    pipe, loaded = diffusers.WanPipeline.from_pretrained(folder, torch_dtype=torch.bfloat16).to(device), time.time()
    generator = torch.Generator().manual_seed(0)
    pipe(prompt="a cat", generator=generator, callback_on_step_end=lambda *step: finish(step[3]["latents"]), **request)
"""


@pytest.fixture(scope="module", params=[torch.bfloat16, torch.float32], ids=["bf16 files", "fp32 files"])
def checkpoint(tmp_path_factory, request):
    """Wan 1.3B's transformer, and four layers of its text encoder."""
    folder = tmp_path_factory.mktemp("cold") / "wan"
    save_large_wan(folder, WAN_1_3B, request.param, UMT5_XXL["d_model"])
    with torch.device("meta"):
        encoder = UMT5EncoderModel(UMT5Config(**{**UMT5_XXL, "num_layers": 4, "vocab_size": 128}))
    encoder.config.save_pretrained(folder / "text_encoder")
    write_shards(encoder, folder / "text_encoder", "model", request.param)
    yield folder
    shutil.rmtree(folder)


def drop_from_page_cache(files):
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("source", ["disk", "page cache"])
def test_a_cold_start(checkpoint, report, source):
    """The request is tiny, 64 tokens, so that our faster step hides little of the loading."""
    files = list(checkpoint.rglob("*.safetensors"))
    runs = {"ours": [], "diffusers": []}
    for _ in range(3):
        for who, results in runs.items():
            if source == "disk":
                drop_from_page_cache(files)
            started = time.time()
            printed = subprocess.run([sys.executable, "-c", SCRIPT, who, checkpoint, "128"], capture_output=True)
            assert printed.returncode == 0, printed.stderr.decode()[-2000:]
            loaded, stepped, peak, total = map(float, printed.stdout.split())
            results.append((loaded - started, stepped - started, peak / 1e9, total))
    figures = {who: [*map(statistics.median, zip(*results, strict=True))] for who, results in runs.items()}
    listed = (f"{who}: loaded {f[0]:.1f} s, first step {f[1]:.1f} s, peak {f[2]:.2f} GB" for who, f in figures.items())
    report(f"{sum(file.stat().st_size for file in files) / 1e9:.2f} GB; {'; '.join(listed)}")
    assert figures["ours"][3] == pytest.approx(figures["diffusers"][3], rel=0.01)
    assert figures["ours"][1] <= figures["diffusers"][1]
