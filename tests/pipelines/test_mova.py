import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import ditfuse
from ditfuse import InputError
from ditfuse.cli import main
from ditfuse.models.context import Context
from ditfuse.models.mova import Bridge, BridgeConfig, MovaCond, MovaDiT
from ditfuse.models.vae.dac import DacConfig, DacDecoder
from ditfuse.options import EngineOptions
from ditfuse.pipelines import mova, open_pipeline
from ditfuse.pipelines.wan import padded_text
from support.checkpoints import edit_json
from support.reference import cases
from support.systems import MOVA


def assert_near(ours, reference, limit):
    assert (torch.as_tensor(ours).cpu() - reference).norm() < limit * reference.norm()


def opened(case):
    record = json.loads(case.read_text())
    return (
        ditfuse.load(case.parent / "checkpoint", dit_precision="fp32"),
        record,
        load_file(case.with_suffix(".safetensors")),
    )


@cases("mova")
def test_the_authors_forward_passes(case):
    pipeline, record, stored = opened(case)
    for name, forward in record.get("forwards", {}).items():
        nets = [pipeline.weights[part].load() for part in (forward["expert"], "audio_dit", "dual_tower_bridge")]
        z, a, *times = (
            stored[f"{name}_{part}"].to(pipeline.device)
            for part in ("video_in", "audio_in", "timestep", "audio_timestep")
        )
        cond = MovaCond(padded_text(stored[forward["context"]].to(z.device)), forward["video_fps"] / 4)
        with pipeline._runner.working("testing"):
            results = MovaDiT(*nets).velocities((z, a), times, cond, Context())
        for ours, stream in zip(results, ("video", "audio"), strict=True):
            assert_near(ours, stored[f"{name}_{stream}_out"], 2e-5)


@cases("mova")
def test_the_authors_whole_run(case):
    (pipeline, record, stored), steps = opened(case), []
    names = {"video_fps": "fps", "cfg_scale": "guidance_scale", "shift": "flow_shift"}
    options = {names.get(name, name): value for name, value in record["settings"].items()}
    assert options.pop("max_sequence_length") == 512
    image = Image.fromarray(stored.get("source_image_u8", stored["image_u8"]).numpy())
    output = pipeline.generate(image_path=image, on_step=lambda *step: steps.append(step[2]), **options)
    for ours, reference in zip(steps, (stored["video_noise"], *stored["video_latents_steps"]), strict=True):
        assert_near(ours, reference, 4e-5)
    samples = record["derived"]["audio_samples_nominal"]
    assert (output.audio.shape, output.sample_rate) == ((1, samples), record["derived"]["sample_rate"])
    assert_near(output.audio, stored["waveform"][0, :, :samples], 1e-4)
    assert np.abs(output.frames.astype(int) - stored["frames_u8"].numpy()).max() <= 1


@pytest.mark.parametrize("extra", [[], ["--dit-layerwise-offload"], ["--kernel-backend", "torch"]])
def test_one_command_makes_a_video_whose_sound_ends_with_it(tiny, tmp_path, extra):
    MOVA["image_path"].save(tmp_path / "person.png")
    flags = [
        f"--{name.replace('_', '-')}={value}" for name, value in {**MOVA, "image_path": tmp_path / "person.png"}.items()
    ]
    command = [
        "generate",
        "--model-path",
        str(tiny("mova")),
        "--prompt",
        "A man speaks…",
        "--dit-precision=fp32",
        *flags,
    ]
    assert main([*command, *extra, "--output-file-path", str(tmp_path / "x.safetensors")]) == 0
    stored, expected = (
        load_file(tmp_path / "x.safetensors"),
        ditfuse.load(tiny("mova"), dit_precision="fp32").generate("A man speaks…", **MOVA),
    )
    limit = 1e-4 if "torch" in extra else 0
    assert (stored["latents"] - expected.latents).abs().max() <= limit and expected.audio.std() > 0.001
    assert np.abs(stored["audio"].numpy() - expected.audio).max() <= limit
    if not extra:
        assert (
            main([*command[:3], "--latents-path", str(tmp_path / "x.safetensors"), "--output-path", str(tmp_path)]) == 0
        )
        with av.open(str(next(tmp_path.glob("*.mp4")))) as file:
            picture, sound = (float(s.duration * s.time_base) for s in (file.streams.video[0], file.streams.audio[0]))
            assert file.streams.video[0].frames == 9 and picture == 9 / 24 and abs(sound - picture) < 1 / 24


def test_each_stream_hears_from_the_other_and_experts_take_turns(tiny):
    pipeline = ditfuse.load(tiny("mova"), dit_precision="fp32")
    base = pipeline.generate("cat", **MOVA)
    assert not np.array_equal(
        pipeline.generate("cat", **{**MOVA, "image_path": Image.new("RGB", (80, 48))}).audio, base.audio
    )
    assert not torch.equal(pipeline.generate("cat", fps=16, **MOVA).latents, base.latents)
    assert not torch.equal(pipeline.generate("cat", boundary_ratio=0, **MOVA).latents, base.latents)


def test_the_schedule():
    config = {"shift": 5.0, "sigma_min": 0.0, "extra_one_step": True}
    six = mova.SnappedEuler(config, 6, None)
    assert (six.timesteps[-1].item(), six.sigmas[-2].item()) == pytest.approx((500, 0.5006), abs=1e-4)
    assert [(mova.SnappedEuler(config, steps, None).timesteps >= 900).sum() for steps in (50, 14)] == [18, 6]


def test_the_released_sizes():
    with torch.device("meta"):
        audio = {"dim": 1536, "num_heads": 12, "num_layers": 30, "ffn_dim": 8960, "in_dim": 128, "out_dim": 128}
        networks = mova.build_tower({**audio, "patch_size": [1]}), Bridge(BridgeConfig()), DacDecoder(DacConfig())
    counts = [round(sum(parameter.numel() for parameter in network.parameters()) / 1e9, 2) for network in networks]
    assert counts[:2] == [1.42, 2.66] and networks[2].config.hop == 960


def test_what_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="MOVA-720p makes a video from an image"):
        ditfuse.load(tiny("mova")).generate("cat")
    folder = shutil.copytree(tiny("mova"), tmp_path / "mova")
    edit_json(folder / "scheduler/scheduler_config.json", reverse_sigmas=True)
    with pytest.raises(InputError, match="reverse_sigmas is True"):
        open_pipeline(folder, EngineOptions()).check(["cat"], **MOVA)
    edit_json(folder / "dual_tower_bridge/config.json", interaction_strategy="shallow_focus")
    with pytest.raises(InputError, match="interaction_strategy is shallow_focus"):
        open_pipeline(folder, EngineOptions())
