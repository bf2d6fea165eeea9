"""Large random checkpoints, and the command line's peak memory on them."""

import json
import subprocess
import sys

import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import save_file

from support.checkpoints import TINY_DIT, save_wan


def write_shards(module, folder, stem, dtype=torch.float32, shard_bytes=2e9):
    """Random values for a module on the meta device. Drawing gigabytes is slow, so one draw is repeated."""
    for stale in folder.glob("*.safetensors*"):
        stale.unlink()
    weight_map, shard, parameters = {}, {}, dict(module.named_parameters())
    pattern = torch.empty(2**20 + 7).uniform_(-0.02, 0.02).to(dtype)
    for name, parameter in parameters.items():
        shard[name] = (
            pattern.repeat(parameter.numel() // len(pattern) + 1)[: parameter.numel()].view(parameter.shape).clone()
        )
        if sum(t.nbytes for t in shard.values()) > shard_bytes or len(weight_map) + len(shard) == len(parameters):
            file = f"{stem}-{len(weight_map):05}.safetensors"
            save_file(shard, folder / file)
            weight_map |= dict.fromkeys(shard, file)
            shard.clear()
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_zeros(module, file):
    """An fp32 file that is one hole, and so takes no disk. Memory does not depend on the values."""
    header, end = {}, 0
    for name, parameter in module.named_parameters():
        start, end = end, end + 4 * parameter.numel()
        header[name] = {"dtype": "F32", "shape": list(parameter.shape), "data_offsets": [start, end]}
    encoded = json.dumps(header).encode()
    with file.open("wb") as opened:
        opened.write(len(encoded).to_bytes(8, "little") + encoded)
        opened.truncate(8 + len(encoded) + end)


def save_large_wan(folder, sizes, dtype, text_dim=TINY_DIT["text_dim"]):
    """A large transformer between a tiny text encoder and VAE. Returns its bytes."""
    save_wan(folder)
    with torch.device("meta"):
        transformer = WanTransformer3DModel(**sizes, text_dim=text_dim)
    transformer.save_config(folder / "transformer")
    write_shards(transformer, folder / "transformer", "diffusion_pytorch_model", dtype)
    return sum(file.stat().st_size for file in folder.glob("transformer/*.safetensors"))


def generated(model, flags, folder, env=None):
    """What --perf-dump-path reports for one run of the command line."""
    command = [sys.executable, "-m", "ditfuse", "generate", "--model-path", model, *map(str, flags.split())]
    subprocess.run([*command, "--perf-dump-path", "perf.json", "--log-level", "error"], cwd=folder, env=env, check=True)
    return json.loads((folder / "perf.json").read_text())
