"""Loading a transformer of a few GB from the page cache: ours, diffusers', and reading the files into new memory."""

import shutil
import statistics
import subprocess
import sys

import pytest
import torch

from large_files import save_large_wan
from support.checkpoints import WAN_1_3B

# Each contender runs in a new process, so that its peak is its own. Summing shows that every value has arrived.
SCRIPT = """
import pathlib, sys, time, psutil, torch
from diffusers import WanTransformer3DModel
from ditfuse.pipelines import open_pipeline, wan
from ditfuse.runtime.options import EngineOptions
who, folder = sys.argv[1], pathlib.Path(sys.argv[2])
dit = open_pipeline(folder, EngineOptions(device="cpu")).dit
pathlib.Path("/proc/self/clear_refs").write_text("5")
before, started = psutil.Process().memory_info().rss, time.perf_counter()
if who == "ours":
    tensors = list(dit.load().parameters())
elif who == "diffusers":
    model = WanTransformer3DModel.from_pretrained(folder / "transformer", torch_dtype=torch.bfloat16)
    tensors = list(model.parameters())
else:
    tensors = []
    for file in folder.glob("transformer/*.safetensors"):
        tensors.append(torch.empty(file.stat().st_size // 2, dtype=torch.bfloat16))
        file.open("rb").readinto(tensors[-1].view(torch.uint8).numpy().data)
total = sum(float(t.detach().view(-1)[::1024].float().abs().sum()) for t in tensors)
seconds = time.perf_counter() - started
peak = int(pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
print(seconds, peak - before, sum(t.nbytes for t in tensors), total)
"""


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32], ids=["bf16 file", "fp32 file"])
def test_loading_as_bf16(tmp_path, report, stored):
    size, runs = save_large_wan(tmp_path / "wan", WAN_1_3B, stored), {"ours": [], "diffusers": [], "reading": []}
    try:
        for _ in range(2):
            for who, results in runs.items():
                printed = subprocess.run(
                    [sys.executable, "-c", SCRIPT, who, tmp_path / "wan"], capture_output=True, check=True
                )
                results.append([*map(float, printed.stdout.split())])
    finally:
        shutil.rmtree(tmp_path / "wan")
    figures = {who: [*map(statistics.fmean, zip(*results, strict=True))] for who, results in runs.items()}
    listed = "  ".join(
        f"{who} {seconds:.2f} s, peak {peak / 1e9:.2f} GB" for who, (seconds, peak, *_) in figures.items()
    )
    (seconds, peak, held, total), largest_tensor = figures["ours"], 8960 * 1536 * 4
    report(f"{size / 1e9:.2f} GB stored, {held / 1e9:.2f} GB held  {listed}")
    assert total == pytest.approx(figures["diffusers"][3], rel=0.05)
    assert peak < held + largest_tensor and seconds < 1.5 * figures["reading"][0]
