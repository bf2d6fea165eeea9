import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import av
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse.bench.recording import OPS
from ditfuse.cli import main
from ditfuse.offline import progress
from ditfuse.ops._rope import ROPE
from ditfuse.runtime import component
from support.commands import denoising
from support.families import picture

QUICK = ["--height", "32", "--width", "32", "--num-frames", "5", "--num-inference-steps", "2"]


@pytest.fixture
def run(tiny_wan, tmp_path, monkeypatch, capsys):
    """Runs `ditfuse generate` in an empty folder, and returns (exit code, printed paths, stderr)."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")

    def generate(*flags, model=tiny_wan, base=QUICK):
        capsys.readouterr()
        code = main(["generate", "--model-path", str(model), *base, *map(str, flags)])
        captured = capsys.readouterr()
        return code, [Path(line) for line in captured.out.splitlines()], captured.err

    return generate


def settings_of(path):
    with safe_open(path, "pt") as stored:
        return json.loads(stored.metadata()["ditfuse"])


def test_the_headline_command_writes_a_playable_video(run):
    code, (path,), err = run("--prompt", "A curious raccoon", "--save-output")
    assert (code, path.parent, path.name.split("_")[0]) == (0, Path("outputs"), "A-curious-raccoon")
    with av.open(str(path)) as container:
        assert [(frame.width, frame.height) for frame in container.decode(video=0)] == [(32, 32)] * 5
    assert all(words in err for words in ("2/2", "text encoder", "denoising", "decoding", "peak memory"))


def test_flags_give_what_keywords_give(run, tiny_wan):
    options = {"seed": 0, "guidance_scale": 2.5, "negative_prompt": "dog", "flow_shift": 7, "fps": 12}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    run("--prompt", "cat", *flags, "--dit-precision", "fp32", "--output-file-path", "a/b.safetensors")
    size = {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}
    expected = ditfuse.load(tiny_wan, dit_precision="fp32").generate("cat", **size, **options)
    assert torch.equal(load_file("a/b.safetensors")["latents"], expected.latents)
    assert settings_of("a/b.safetensors").items() >= {**options, **size, "prompt": "cat"}.items()


def test_a_prompt_file_gives_one_output_for_each_line_and_seed(run):
    Path("p.txt").write_bytes("\ufeffcat\r\n\r\n猫/猫\r\ncat".encode())
    _, paths, _ = run("--prompt-file-path", "p.txt", "--num-outputs", 2, "--output-file-name", "x.safetensors")
    assert paths == [Path(f"outputs/x_{number}.safetensors") for number in range(6)]
    expected = [(prompt, seed) for prompt in ("cat", "猫/猫", "cat") for seed in (42, 43)]
    assert [(s["prompt"], s["seed"]) for s in map(settings_of, paths)] == expected
    _, paths, _ = run("--prompt-path", "p.txt", "--num-frames", 1, "--output-path", "stills")
    assert sorted(paths) == sorted(Path("stills").glob("*.png")) and len(paths) == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.json", '\ufeff{"prompt": "cat", "guidance-scale": "1e0", "seed": 5, "fps": 9.0, "flow_shift": null}'),
        ("c.yaml", "prompt: cat\r\nguidance_scale: 1e0\r\nseed: 5\r\nfps: 9\r\nnum_gpus: 1\r\n"),
    ],
)
def test_flags_override_a_config(run, name, text):
    Path(name).write_text(text, encoding="utf-8")
    run("--config", name, "--seed", 6, "--output-file-path", "x.safetensors")
    assert settings_of("x.safetensors").items() >= {"prompt": "cat", "guidance_scale": 1, "seed": 6, "fps": 9}.items()


@pytest.mark.parametrize("flags", [["--no-save-output"], ["--save-output", "false"], ["--save-output=False"]])
def test_saving_can_be_turned_off(run, flags):
    assert run("--prompt", "cat", *flags, "--log-level", "warning") == (0, [], "")
    assert not os.listdir()


def test_sglang_flags_that_ask_for_what_we_do_are_accepted(run):
    flags = "--num-gpus 1 --dit-cpu-offload false --guidance-rescale 0.0 --attention-backend torch_sdpa --vae-tiling"
    assert run("--prompt", "cat", *flags.split(), "--text-encoder-cpu-offload")[0] == 0


def test_approximations_are_recorded(run):
    flags = "--enable-teacache", "--sparse-attention", "topk", "--sparsity", 0.5, "--quantization", "fp8"
    run("--prompt", "cat", "--perf-dump-path", "perf.json", *flags)
    settings = json.loads(Path("perf.json").read_text())["outputs"][0]["settings"]
    expected = {"step_cache": 0.1, "sparse_attention": "topk", "sparsity": 0.5, "quantization": "fp8"}
    assert expected.items() <= settings.items()


def test_perf_dump_and_profile(run):
    run("--prompt", "cat", "--perf-dump-path", "perf.json", "--profile", "--num-profiled-timesteps", 1)
    perf = json.loads(Path("perf.json").read_text())
    (output,) = perf["outputs"]
    assert (perf["format_version"], list(output["seconds"])) == (1, ["text_encoder", "denoising", "decoding", "saving"])
    assert len(output["step_seconds"]) == 2 and 0 < sum(output["step_seconds"]) <= output["seconds"]["denoising"]
    assert perf["peak_memory_mib"]["host"] > 100

    def traced(folder):
        events = json.loads(next(Path(folder).glob("trace_*.json")).read_text())["traceEvents"]
        return [event["name"] for event in events if event.get("cat") in ("cpu_op", "user_annotation")]

    layers = branches = 2
    assert traced("outputs").count("ditfuse::qk_norm_rope") == layers * branches
    run("--prompt", "cat", "--profile", "--profile-all-stages", "--output-path", "whole")
    assert {"text_encoder", "denoising", "decoding"} <= set(traced("whole"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-frames 16", "nearest: 13 or 17"),
        ("--height 1e3", "a whole number from 1 to 8192"),
        ("--seed -1", "nearest: 0"),
        ("--guidance-scale inf", "from 0 to 100"),
        ("--720p", "--720p sets --height, which is already set"),
        ("--save-output maybe", "true or false"),
        ("--hieght 32", "did you mean --height"),
        ("--seed 1 stray", "put quotes"),
        ("--seed", "--seed needs a value"),
        ("--nnodes 2", "--nnodes) is not supported"),
        ("--enable-upscaling", "--enable-upscaling) is not supported"),
        ("--dense-steps 2", "(--dense-steps) needs sparse_attention"),
        ("--quantization int4", "one of off, fp8"),
        ("--prompt-file-path p.txt", "either --prompt or --prompt-file-path"),
        ("--config absent.json", "cannot read absent.json"),
        ("--config typo.json", "there is no option sead (did you mean seed?)"),
        ("--output-file-path x.avi", "cannot tell the format"),
        ("--output-file-path .", "cannot tell the format"),
        ("--output-file-path x.png", "holds one picture"),
        ("--output-file-path typo.json/x.mp4", "typo.json is not a folder"),
        ("--output-file-path folder.mp4", "it is a folder"),
        ("--output-path /proc/nowhere", "cannot write /proc/nowhere"),
        ("--perf-dump-path x.mp4 --output-file-path ./x.mp4", "each have their own file"),
        ("--perf-dump-path folder.mp4", "it is a folder"),
        ("--output-file-name ../x", "a name, not a path"),
        ("--output-file-path x.gif --output-quality high", "no quality setting"),
        ("--output-file-path x.mp4 --no-save-output", "saving is turned off"),
        ("--profile-all-stages", "need --profile"),
        ("--model-path ./absent", "./absent does not exist"),
        ("--model-path .", "is not a pipeline"),
    ],
)
def test_bad_input_exits_2_before_weights_load(run, monkeypatch, flags, message):
    monkeypatch.setattr(component, "read_headers", lambda *args: pytest.fail("weights were opened"))
    Path("typo.json").write_text('{"sead": 1}')
    Path("folder.mp4").mkdir()
    code, paths, err = run("--prompt", "cat", *flags.split())
    assert (code, paths, err.count("\n")) == (2, [], 1)
    assert message in err
    assert sorted(os.listdir()) == ["folder.mp4", "typo.json"]


def test_a_missing_encoder_fails_before_sampling(run, monkeypatch):
    monkeypatch.setattr(av, "codecs_available", {"mpeg4"})
    code, _, err = run("--prompt", "cat")
    assert code == 2 and "no H.264 encoder" in err and "denoising" not in err


def test_a_nan_weight_exits_1_and_writes_nothing(run, own_wan):
    shard = next(file for file in own_wan.glob("transformer/*.safetensors") if "proj_out.bias" in load_file(file))
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    tensors["proj_out.bias"][0] = torch.nan
    save_file(tensors, shard)
    code, paths, err = run("--prompt", "cat", model=own_wan)
    assert (code, paths, os.listdir()) == (1, [], [])
    assert "at step 1 of 2" in err


def test_ctrl_c_ends_cleanly(tiny_wan, tmp_path):
    flags = ["--model-path", tiny_wan, "--prompt", "cat", *QUICK[:6], "--num-inference-steps", "1000"]
    with denoising(tmp_path, *flags) as (process, err):
        process.send_signal(signal.SIGINT)
        err += process.stderr.read()
    assert (process.returncode, os.listdir(tmp_path)) == (130, [])
    assert b"Traceback" not in err


@pytest.mark.parametrize("flags", ["--help", "generate --help", "generate --model-path demo --prompt x --seed x"])
def test_help_and_flag_errors_need_no_torch(flags):
    command = [sys.executable, "-X", "importtime", "-m", "ditfuse", *flags.split()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "usage: ditfuse" in result.stdout or "ditfuse: error: seed" in result.stderr
    assert "torch" not in result.stderr


def test_doctor_names_each_ops_backend_and_catches_a_wrong_one(capsys, monkeypatch):
    assert main(["doctor", "--device", "cpu"]) == 0
    report = capsys.readouterr().out
    assert "cpu kernels: built with" in report
    assert report.count(": cpu (first usable of cpu, torch)") == 9
    assert "int8_product: cpu (first" in report and "int8_attention: cpu (first" in report
    assert "attention: cpu (first usable of cpu, sdpa, torch)" in report
    wrong = ROPE.backends["cpu"]._replace(run=lambda call: call.q_out.copy_(call.q))
    monkeypatch.setitem(ROPE.backends, "cpu", wrong)
    assert main(["doctor", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("cpu     WRONG") == 3
    monkeypatch.setitem(ROPE.backends, "cpu", wrong._replace(needs_self_check=True))  # as every GPU kernel is
    monkeypatch.setattr(ROPE, "_verdicts", {})
    assert main(["doctor", "--device", "cpu"]) == 1
    assert capsys.readouterr().out.count("cpu     WRONG: on a small input") == 3


@pytest.mark.parametrize("name", ["int8_product", "quantize_heads", "int8_attention", "dequantize"])
def test_doctor_catches_a_wrong_kernel_for_eight_bits(monkeypatch, name):
    right = OPS[name].backends["cpu"]
    wrong = right._replace(run=lambda call: (right.run(call), call.out[:, 0].zero_()), repeater=None)
    monkeypatch.setitem(OPS[name].backends, "cpu", wrong)
    monkeypatch.setattr(OPS[name], "_launches", {})
    assert main(["doctor", "--device", "cpu"]) == 1


@pytest.mark.parametrize("fault", ["closed", "broken"])
def test_a_stderr_that_cannot_be_written_costs_no_video(tiny_wan, tmp_path, fault):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ditfuse", "generate", "--model-path", tiny_wan, *QUICK, "--prompt", "long " * 200]
    closing = (lambda: os.close(2)) if fault == "closed" else None
    result = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=writer, preexec_fn=closing, text=True)
    os.close(writer)
    assert result.returncode == 0
    with av.open(str(tmp_path / result.stdout.strip())) as container:
        assert len(list(container.decode(video=0))) == 5


@pytest.mark.parametrize("written", [None, b'{"traceEvents": [{"name": "cut'])
def test_a_trace_that_cannot_be_written_costs_no_video(run, monkeypatch, written):
    def export(profiler, path):
        if written is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        Path(path).write_bytes(written)

    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", export)
    code, paths, err = run("--prompt", "cat", "--profile")
    assert code == 0 and list(Path("outputs").iterdir()) == paths and "the trace is not kept" in err


def test_a_hundred_million_outputs_begin_at_once(run, monkeypatch):
    Path("prompts.txt").write_text("".join(f"cat {number}\n" for number in range(100_000)))
    monkeypatch.setattr(progress.Progress, "finish_output", lambda self: signal.default_int_handler(0, None))
    code, paths, _ = run("--prompt-path", "prompts.txt", "--num-outputs", 1000, "--output-file-name", "x")
    assert (code, paths) == (130, [Path("outputs/x_0.mp4")])


def test_more_images_than_the_model_takes(run, tiny, tmp_path):
    picture().save(tmp_path / "a.png")
    code, _, err = run("--prompt", "cat", "--image-path", *[tmp_path / "a.png"] * 2, model=tiny("wan2.1-i2v"))
    assert code == 2 and "names 2 images; Wan2.1-I2V-14B-480P takes 1" in err
