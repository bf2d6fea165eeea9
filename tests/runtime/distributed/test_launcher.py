"""Ranks that ditfuse starts itself: what survives, and how they end."""

import os
import shutil
import signal
import time

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file

import ditfuse
from ditfuse import DitfuseWarning, InputError, RunError
from ditfuse.runtime.distributed.launcher import Launcher
from ditfuse.runtime.output import whole_outputs
from support.commands import denoising
from support.loras import save_lora
from support.ranks import torchrun
from support.systems import LONGLIVE

QUICK = {"height": 32, "width": 48, "num_frames": 9, "num_inference_steps": 2}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]


def assert_gone(processes):
    deadline = time.monotonic() + 20
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_pipeline_outlives_refusals_and_stops_but_not_a_rank(tiny, tmp_path):
    folder = tiny("wan2.1-t2v")
    alone, lora = ditfuse.load(folder, dit_precision="fp32"), save_lora(folder, tmp_path / "lora.safetensors")
    pipeline = ditfuse.load(folder, dit_precision="fp32", device="cpu", num_gpus=2)
    ranks, steps = [psutil.Process(process.pid) for process in pipeline._launcher.processes], []
    listening = [c for p in (psutil.Process(), *ranks) for c in p.net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    first = pipeline.generate("cat", on_step=lambda done, total, latents: steps.append((done, total)), **QUICK)
    assert steps == [(0, 2), (1, 2), (2, 2)] and "transformer" in pipeline.memory_plan
    torch.testing.assert_close(first.latents, alone.generate("cat", **QUICK).latents, rtol=0, atol=1e-4)

    with pytest.raises(ZeroDivisionError):
        pipeline.generate("cat", on_step=lambda done, *_: 1 / (1 - done), **QUICK)
    with pytest.raises(RuntimeError, match="StopIteration"):  # It must not pass for the end of the outputs.
        pipeline.generate("cat", on_step=lambda *_: next(iter(())), **QUICK)
    next(stream := pipeline.stream("cat", **QUICK))
    assert np.array_equal(pipeline.generate("cat", **QUICK).frames, first.frames)
    assert np.array_equal(next(stream).frames, first.frames[1:5])
    stream.close()
    with pytest.raises(InputError, match="one request at a time"):
        pipeline.generate("cat", on_step=lambda *step: pipeline.decode(step[2]), **QUICK)
    with pytest.raises(InputError, match="does not exist"):
        pipeline.set_lora(tmp_path / "absent.safetensors")
    with pytest.warns(DitfuseWarning, match="reads only the first 512"):
        pipeline.generate("a long tale " * 60, **QUICK)
    for each in (pipeline, alone):
        each.set_lora(lora, 0.5)
    torch.testing.assert_close(*(p.generate("cat", **QUICK).latents for p in (pipeline, alone)), rtol=0, atol=1e-4)
    pipeline.remove_lora()
    assert np.array_equal(pipeline.generate("cat", **QUICK).frames, first.frames)

    with pytest.raises(RunError, match="rank 1 was ended by SIGKILL"):
        pipeline.generate("cat", on_step=lambda done, *_: done == 1 and ranks[1].kill(), **QUICK)
    assert not pipeline.alive
    assert_gone(ranks)
    with pytest.raises(RunError, match="the ranks have ended"):
        pipeline.generate("cat", **QUICK)


@pytest.mark.slow
def test_a_rank_that_has_stopped_is_an_error_after_the_timeout(tiny_wan):
    pipeline = ditfuse.load(tiny_wan, device="cpu", num_gpus=2, dist_timeout=20)
    ranks = [psutil.Process(process.pid) for process in pipeline._launcher.processes]
    pipeline._launcher._timeout = 1  # The ranks needed longer to find each other.
    ranks[1].suspend()
    with pytest.raises(RunError, match="rank 1 stopped answering; --dist-timeout is 1 seconds"):
        pipeline.remove_lora()
    assert not pipeline.alive
    assert_gone(ranks)


@pytest.mark.slow
def test_progress_is_sent_without_latents_and_can_stop_the_ranks(tiny_wan, monkeypatch):
    received = []
    receive = Launcher._receive
    monkeypatch.setattr(Launcher, "_receive", lambda *args: received.append(receive(*args)) or received[-1])
    with ditfuse.load(tiny_wan, device="cpu", dp_size=2) as pipeline:
        request = pipeline.check(["cat", "dog"], **QUICK)
        steps = []
        outputs = whole_outputs(pipeline.run(request, on_progress=lambda *step: steps.append(step)))
        assert steps == [(0, 2), (1, 2), (2, 2)] and [len(output.frames) for output in outputs] == [9, 9]
        assert {kind for _, kind, _ in received} == {"done", "plan", "progress"}
        with pytest.raises(ZeroDivisionError):
            list(pipeline.run(pipeline.check(["cat"], **QUICK | {"num_inference_steps": 1000}), None, lambda *_: 1 / 0))
        assert np.array_equal(pipeline.generate("dog", **QUICK).frames, outputs[1].frames)


@pytest.mark.slow
def test_a_stream_on_ranks_takes_a_new_prompt_and_reports_a_fault(tiny, tmp_path):
    folder, chunks = shutil.copytree(tiny("longlive"), tmp_path / "model"), []
    engine = {"transformer_path": folder / "longlive.pt", "dit_precision": "fp32", "device": "cpu"}
    options = {name: value for name, value in LONGLIVE.items() if not name.startswith("shot_")}
    expected = ditfuse.load(folder, **engine).generate("x", block_prompts=["cat", "dog"], **options).latents
    with ditfuse.load(folder, **engine, num_gpus=2, text_encoder_cpu_offload=True) as pipeline:
        for chunk in pipeline.stream("cat", num_frames=13, **options):
            chunks.append(chunk.latents)
            pipeline.set_prompt("dog")
        torch.testing.assert_close(torch.cat(chunks, 2), expected, rtol=0, atol=1e-4)
        (folder / "text_encoder/model.safetensors").unlink()
        with pytest.raises(RunError, match="can no longer be read"):
            pipeline.generate("owl", **options)  # A prompt that is not remembered.
        assert not pipeline.alive
        ranks = [psutil.Process(process.pid) for process in pipeline._launcher.processes]
    assert_gone(ranks)


@pytest.mark.slow
@pytest.mark.parametrize(("sent", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)], ids=["ctrl-c", "killed"])
def test_no_rank_and_no_file_is_left(tiny_wan, tmp_path, sent, code):
    flags = [*FLAGS, "--num-inference-steps=1000", "--num-gpus=2", "--device=cpu", "--prompt=cat"]
    with denoising(tmp_path, "--model-path", tiny_wan, *flags) as (process, err):
        ranks = psutil.Process(process.pid).children()
        process.send_signal(sent)
        assert_gone(ranks)
        err += process.stderr.read()
    assert (process.returncode, len(ranks), os.listdir(tmp_path)) == (code, 2, [])
    assert b"2 ranks: cfg 2" in err and b"Traceback" not in err


@pytest.mark.slow
def test_the_same_command_under_torchrun(tiny_wan, tmp_path):
    flags = [*FLAGS, "--prompt=cat", "--num-outputs=3", "--dp=2", "--device=cpu", "--output-file-name=x.safetensors"]
    result = torchrun(2, "-m", "ditfuse", "generate", "--model-path", tiny_wan, *flags, "--profile", cwd=tmp_path)
    assert result.stdout.split() == [f"outputs/x_{number}.safetensors" for number in range(3)]
    assert sorted(path.name[-10:] for path in tmp_path.glob("outputs/trace*")) == ["rank0.json", "rank1.json"]
    expected = ditfuse.load(tiny_wan).generate("cat", seed=43, **QUICK).latents
    assert (load_file(tmp_path / "outputs/x_1.safetensors")["latents"] - expected).norm() < 0.01 * expected.norm()
