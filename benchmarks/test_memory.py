"""Peak memory. The run with Wan2.1 1.3B's real sizes needs `-m slow`."""

import shutil
import statistics

import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from safetensors.torch import load_file
from transformers import UMT5Config, UMT5EncoderModel

from large_files import generated, save_large_wan, write_zeros
from support.checkpoints import TINY_DIT, UMT5_XXL, WAN_1_3B, save_wan
from support.counting import Counted
from support.released_sizes import released_folder, without_files
from support.systems import save_longlive

GIB = 2**30


def test_device_memory_counted_at_the_default_size(tmp_path, monkeypatch, report):
    folder = released_folder("wan-1.3b", lambda _: save_wan(tmp_path / "tiny"), tmp_path / "wan")
    without_files(monkeypatch)
    counted = Counted("wan-1.3b", folder)
    for card in (8, 12):
        plan = counted.plan(int((card - 1.1) * GIB))
        peaks = counted.peaks(plan.tiled, plan.placements)
        report(f"{plan.description}; " + ", ".join(f"{stage} {peak / GIB:.1f} GiB" for stage, peak in peaks.items()))
        assert max(peaks.values()) < (card - 1.6) * GIB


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
