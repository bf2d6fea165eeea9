"""What streaming Ming's thinker costs, on a scaled-up random checkpoint, and what opening the released one does.

Select with `-m slow`. Linux only. It writes 2.4 GiB to the temporary folder, and deletes it afterwards.
"""

import itertools
import json
import math
import shutil
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from ditfuse.runtime import device as devices
from support.ming import THINKER, save_ming, thinker_shards

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

MIB = 2**20
ROUTING = {"num_experts": 256, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8}
HEADS = {"head_dim": 128, "partial_rotary_factor": 0.5, "rope_theta": 2.4e6}
SCALED = {"hidden_size": 1024, "num_hidden_layers": 9, "intermediate_size": 1728, "moe_intermediate_size": 192}
SCALED |= {"num_attention_heads": 8, "num_key_value_heads": 1, "vocab_size": 8192, **ROUTING, **HEADS}
RELEASED = {"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 9216, "moe_intermediate_size": 1024}
RELEASED |= {"num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 157184, **ROUTING, **HEADS}
# getrusage's peak would include that of the process which started this one.
MEASURED = """
import pathlib, sys
from ditfuse.cli import main
assert main(sys.argv[1:]) == 0
for file, key in (("status", "VmHWM:"), ("io", "rchar:")):
    print(pathlib.Path("/proc/self", file).read_text().partition(key)[2].split()[0])
"""


@pytest.fixture
def folder(tmp_path):
    yield tmp_path / "ming"
    shutil.rmtree(tmp_path)


def measured(model, name, prompts, *flags):
    """One run of the command line: its peak and what it read in MiB, the encoders' seconds, and its first condition."""
    (model / "prompts.txt").write_text("\n".join(prompts), encoding="utf-8")
    fixed = "--device cpu --height 32 --width 32 --num-inference-steps 2 --prompt-path prompts.txt --model-path ."
    files = f"--perf-dump-path perf.json --save-condition-path {name}.safetensors --output-file-path out.png"
    command = [sys.executable, "-c", MEASURED, "generate", *fixed.split(), *files.split(), *flags]
    peak, read = map(int, subprocess.check_output(command, cwd=model).split()[-2:])
    seconds = json.loads((model / "perf.json").read_text())["outputs"][0]["seconds"]["text_encoder"]
    return peak / 1024, read / MIB, seconds, load_file(model / f"{name}.safetensors")["condition.0"].clone()


def test_streaming_stays_under_one_layer(folder, capsys):
    tiny, scaled = save_ming(folder / "tiny"), save_ming(folder / "scaled", **SCALED)
    layers = [2 * sum(map(math.prod, shapes.values())) / MIB for shapes in thinker_shards({**THINKER, **SCALED})]
    prompts, limit = [f'A bakery at night, with a sign that says "Open {n}"' for n in range(8)], "--max-memory=512MiB"
    runs = {
        "tiny checkpoint": measured(tiny, "tiny", prompts[:1]),
        "whole": measured(scaled, "whole", prompts[:1], "--text-encoder-cpu-offload=false"),
        "streamed": measured(scaled, "streamed", prompts[:1], limit),
        "streamed, 8 prompts": measured(scaled, "batch", prompts, limit),
    }
    with capsys.disabled():
        print(f"\nthe thinker has {sum(layers):.0f} MiB, and a layer {max(layers):.0f}")
        for name, (peak, read, seconds, _) in runs.items():
            print(f"{name:20} peak {peak:5.0f} MiB, read {read:5.0f} MiB, encoding {seconds:5.1f} s")
    (base, base_read, *_), whole, one, batch = runs.values()
    assert torch.equal(one[3], whole[3]) and torch.equal(batch[3], whole[3])
    assert max(one[0], batch[0]) - base < max(layers) and whole[0] - base > 0.9 * sum(layers)
    assert one[1] <= batch[1] < base_read + 1.02 * sum(layers)


def write_hollow(shapes, path):
    """A true header, and a hole that takes no disk in place of the values."""
    ends = [0, *itertools.accumulate(2 * math.prod(shape) for shape in shapes.values())]
    entries = zip(shapes.items(), itertools.pairwise(ends), strict=True)
    header = json.dumps({n: {"dtype": "BF16", "shape": s, "data_offsets": at} for (n, s), at in entries}).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + ends[-1])


def test_the_released_sizes_are_checked_and_planned_in_seconds(folder, monkeypatch, capsys):
    save_ming(folder, write_hollow, **RELEASED)
    monkeypatch.setattr(devices, "free_host_bytes", lambda: 8 * 2**30)
    started = time.process_time()
    with open_pipeline(folder, EngineOptions(device="cpu")) as pipeline:
        pipeline.prepare()
        seconds = time.process_time() - started
        rest, table, blocks, _ = pipeline.weights["thinker"].sizes(None)
    tensors = len(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"])
    with capsys.disabled():
        print(f"\n{tensors} tensors checked in {seconds:.1f} s of one core; {pipeline.memory_plan}")
        print(f"streaming holds {(rest + 2 * max(blocks)) / MIB:.0f} MiB of the thinker's weights")
    assert round((rest + table + sum(blocks)) / 2**30) == 191 and "GiB layer by layer from disk" in pipeline.memory_plan
    assert seconds < 15 and 2 * max(blocks) < 512 * MIB
