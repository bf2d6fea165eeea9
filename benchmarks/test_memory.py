"""Whether Wan2.1 1.3B fits a 12 GB card and 24 GiB of RAM, from a checkpoint of its size and random weights.

Select with `-m slow`: it writes 27 GiB to the temporary folder, and takes several minutes.
"""

import json
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import UMT5Config, UMT5EncoderModel

from ditfuse.models.wan import WanDiT
from ditfuse.pipelines.wan import build_dit, padded_text
from support.checkpoints import UMT5_XXL, WAN_1_3B, save_wan

GIB = 2**30


class LiveBytes(TorchDispatchMode):
    """Counts the bytes of all tensors alive at once. It cannot see a library's workspace, or fragmentation."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **kwargs or {})
        for storage in (t.untyped_storage() for t in tree_leaves(results) if isinstance(t, torch.Tensor)):
            if id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.alive.pop, id(storage))
        self.peak = max(self.peak, sum(self.alive.values()))
        return results


@torch.no_grad()
def test_device_memory_counted_at_the_default_size(capsys):
    with torch.device("meta"), LiveBytes() as counter:
        dit, vae = build_dit(WAN_1_3B), AutoencoderKLWan()
        for name, parameter in list(dit.named_parameters()):
            if not any(marker in name for marker in WanDiT.fp32_names):
                owner, _, attribute = name.rpartition(".")
                setattr(dit.get_submodule(owner), attribute, torch.nn.Parameter(parameter.bfloat16()))
        del parameter
        counter.peak, latents = 0, torch.empty(1, 16, 21, 60, 104)
        texts, rotation = (
            [padded_text(torch.empty(1, 512, 4096)) for _ in range(2)],
            dit.rotation(latents.shape, "meta"),
        )
        for text in texts:
            dit(latents, torch.empty(1), text, rotation)
        denoising = counter.peak
        vae.decode(latents)
    parked = counter.peak - sum(parameter.nbytes for parameter in dit.parameters())
    with capsys.disabled():
        print(f"\ncounted tensors: {denoising / GIB:.1f} GiB denoising, {counter.peak / GIB:.1f} GiB decoding")
        print(f"decoding with the DiT parked, as after running out of memory: {parked / GIB:.1f} GiB")
    assert max(denoising, parked) < 12e9 - 2 * GIB


def write_shards(module, folder, stem):
    """In fp32 and shards of about 5 GB, as released."""
    for stale in folder.glob("*.safetensors*"):
        stale.unlink()
    weight_map, shard, parameters = {}, {}, dict(module.named_parameters())
    for name, parameter in parameters.items():
        shard[name] = torch.empty(parameter.shape).uniform_(-0.02, 0.02)
        if sum(tensor.nbytes for tensor in shard.values()) > 4.5e9 or len(weight_map) + len(shard) == len(parameters):
            file = f"{stem}-{len(weight_map):05}.safetensors"
            save_file(shard, folder / file)
            weight_map |= dict.fromkeys(shard, file)
            shard.clear()
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture
def real_size(tmp_path):
    folder = save_wan(tmp_path / "wan")
    with torch.device("meta"):
        networks = {"transformer": WanTransformer3DModel(**WAN_1_3B), "vae": AutoencoderKLWan()}
        text_encoder = UMT5EncoderModel(UMT5Config(**UMT5_XXL))
    for name, module in networks.items():
        module.save_config(folder / name)
        write_shards(module, folder / name, "diffusion_pytorch_model")
    text_encoder.config.save_pretrained(folder / "text_encoder")
    write_shards(text_encoder, folder / "text_encoder", "model")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow
def test_host_memory_measured_with_real_size_weights(real_size, tmp_path, capsys):
    # Five frames reach the VAE's largest step. The full 81 would take a CPU half an hour for each pass of the DiT.
    flags = "--prompt raccoon --num-frames 5 --num-inference-steps 1 --guidance-scale 1 --perf-dump-path perf.json"
    with capsys.disabled():
        command = [sys.executable, "-m", "ditfuse", "generate", "--model-path", real_size, *flags.split()]
        subprocess.run(command, cwd=tmp_path, check=True)
    peaks = json.loads((tmp_path / "perf.json").read_text())["peak_memory_mib"]
    assert peaks["host"] < 20 * 1024 and peaks.get("device", 0) * 2**20 < 12e9
