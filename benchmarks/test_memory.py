"""Peak memory. The run with Wan2.1 1.3B's real sizes needs `-m slow`."""

import re
import shutil
import statistics
import weakref

import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import UMT5Config, UMT5EncoderModel

from ditfuse.models.wan import WanDiT
from ditfuse.pipelines.wan import build_dit, padded_text
from ditfuse.runtime.decoding import Decoder
from large_files import generated, save_large_wan, write_zeros
from support.checkpoints import TINY_DIT, UMT5_XXL, WAN_1_3B, save_wan
from support.systems import save_longlive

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
def test_device_memory_counted_at_the_default_size(report):
    with torch.device("meta"), LiveBytes() as counter:
        dit, vae = build_dit(WAN_1_3B), AutoencoderKLWan()
        for name, parameter in list(dit.named_parameters()):
            if not re.search(WanDiT.fp32_names, name):
                owner, _, attribute = name.rpartition(".")
                setattr(dit.get_submodule(owner), attribute, torch.nn.Parameter(parameter.bfloat16()))
        del parameter
        counter.peak, latents = 0, torch.empty(1, 16, 21, 60, 104)
        texts, layout = (
            [padded_text(torch.empty(1, 512, 4096, dtype=torch.bfloat16)) for _ in range(2)],
            dit.layout(latents.shape, "meta"),
        )
        for text in texts:
            dit(latents, torch.empty(1), text, layout)
        denoising = counter.peak
        del texts, text
        for _ in Decoder(tiled=False)._pixels(vae, latents, (0, 0), True):
            pass
    parked = counter.peak - sum(parameter.nbytes for parameter in dit.parameters())
    report(
        f"{denoising / GIB:.1f} GiB denoising, {counter.peak / GIB:.1f} decoding, {parked / GIB:.1f} without the DiT"
    )
    assert max(denoising, parked) < 12e9 - 2 * GIB


@pytest.fixture
def real_size(tmp_path):
    folder = save_wan(tmp_path / "wan")
    with torch.device("meta"):
        networks = {"transformer": WanTransformer3DModel(**WAN_1_3B), "vae": AutoencoderKLWan()}
        text_encoder = UMT5EncoderModel(UMT5Config(**UMT5_XXL))
    for name, module in networks.items():
        module.save_config(folder / name)
        write_zeros(module, folder / name / "diffusion_pytorch_model.safetensors")
    text_encoder.config.save_pretrained(folder / "text_encoder")
    write_zeros(text_encoder, folder / "text_encoder/model.safetensors")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.slow
def test_host_memory_measured_with_real_size_weights(real_size, tmp_path, report):
    # Five frames reach the VAE's largest step. The full 81 would take a CPU half an hour for each pass of the DiT.
    run = generated(real_size, "--prompt raccoon --num-frames 5 --num-inference-steps 1 --guidance-scale 1", tmp_path)
    peaks = run["peak_memory_mib"]
    report(f"{peaks} MiB; {run['seconds']}; {run['outputs'][0]['seconds']}")
    assert peaks["host"] < 20 * 1024 and peaks.get("device", 0) * 2**20 < 12e9


def test_a_checkpoint_streamed_from_disk(tmp_path, report):
    size = save_large_wan(tmp_path / "wan", {**WAN_1_3B, "num_layers": 68}, torch.bfloat16)
    flags = (
        "--prompt cat --height 128 --width 128 --num-frames 5 --num-inference-steps 2 --guidance-scale 1 --device cpu"
    )
    try:
        streamed, resident = (
            generated(tmp_path / "wan", f"{flags} --output-file-path {name}.safetensors {more}", tmp_path)
            for name, more in (("streamed", "--max-memory 1GB"), ("resident", ""))
        )
    finally:
        shutil.rmtree(tmp_path / "wan")
    for name, run in (("streamed", streamed), ("resident", resident)):
        peak, steps = run["peak_memory_mib"]["host"], run["outputs"][0]["step_seconds"]
        report(f"{size / 1e9:.2f} GB {name}: peak {peak} MiB, steps {steps}")
    assert torch.equal(*(load_file(tmp_path / f"{name}.safetensors")["latents"] for name in ("streamed", "resident")))
    assert size > 6e9 and streamed["peak_memory_mib"]["host"] * 2**20 < size / 3


def test_ten_times_the_frames(tmp_path, report):
    """One token a latent frame's worth of DiT, so that the decoding and the writing are what is measured."""
    model = save_wan(tmp_path / "wan", {**TINY_DIT, "patch_size": (1, 12, 16)})
    flags = "--prompt cat --height 96 --width 128 --num-inference-steps 1 --num-frames"
    short, long = (generated(model, f"{flags} {frames}", tmp_path)["peak_memory_mib"]["host"] for frames in (81, 813))
    report(f"{short} MiB for 81 frames, {long} MiB for 813; those frames are {813 * 96 * 128 * 12 >> 20} MiB in fp32")
    assert long < 1.1 * short


def test_longlive_at_ten_times_the_usual_length(tmp_path, report):
    """The released blocks and cache, on the tiny model. The usual length is 128 latent frames."""
    model = save_longlive(tmp_path / "longlive")
    flags = f"--transformer-path {model}/longlive.pt --prompt cat --height 64 --width 96 --num-frames"
    usual, long = (generated(model, f"{flags} {4 * frames - 3}", tmp_path) for frames in (128, 1280))
    peaks, steps = [run["peak_memory_mib"]["host"] for run in (usual, long)], long["outputs"][0]["step_seconds"]
    # A block's first step includes the clean pass and the decoding of the block before.
    blocks = [sum(steps[start : start + 4]) for start in range(0, len(steps), 4)]
    early, late = statistics.median(blocks[4:24]), statistics.median(blocks[-20:])
    report(f"{peaks} MiB; a block takes {early * 1e3:.0f} ms early on and {late * 1e3:.0f} ms past frame 1,120")
    assert peaks[1] < 1.05 * peaks[0] and late < 1.2 * early
