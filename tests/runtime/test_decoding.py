"""Decoding a frame at a time, in tiles, and out of memory."""

import shlex
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import DitfuseWarning, InputError, RunError
from ditfuse.cli import main
from ditfuse.models.vae import wan as wan_decoder
from ditfuse.runtime import decoding
from support.inside import dit_of

WIDE = {"height": 32, "width": 272, "num_frames": 9, "num_inference_steps": 1}


def out_of_memory(*_):
    raise torch.OutOfMemoryError("tried to allocate 9 GiB")


def test_the_command_line_holds_few_frames_at_any_length(tiny_wan, tmp_path, monkeypatch):
    levels, chunks, alive = decoding.to_levels, [], []

    def counted(pixels):
        alive.append(sum(chunk() is not None for chunk in chunks))
        chunks.append(weakref.ref(frames := levels(pixels)))
        return frames

    monkeypatch.setattr(decoding, "to_levels", counted)
    flags = "--prompt cat --height 16 --width 16 --num-frames 41 --num-inference-steps 1".split()  # noqa: SIM905
    assert main(["generate", "--model-path", str(tiny_wan), *flags, "--output-path", str(tmp_path)]) == 0
    assert len(alive) == 11 and max(alive) <= 3


def test_out_of_memory_costs_time_then_exactness(tiny_wan, monkeypatch):
    pipeline, calls = ditfuse.load(tiny_wan), []
    whole, decode = pipeline.generate("cat", **WIDE), wan_decoder.decode_frame
    with pytest.raises(RunError, match=r"out of memory while denoising.*9 GiB"):
        pipeline.generate("cat", on_step=out_of_memory, **WIDE)

    def fail_on_the_second_frame(*arguments):
        calls.append(dit_of(pipeline).module.proj_out.weight.is_meta)
        return (out_of_memory if len(calls) == 2 else decode)(*arguments)

    monkeypatch.setattr(wan_decoder, "decode_frame", fail_on_the_second_frame)
    assert np.array_equal(pipeline.generate("cat", **WIDE).frames, whole.frames)
    assert calls == [False, False, True, True, True]
    monkeypatch.setattr(wan_decoder, "decode_frame", lambda *a: (out_of_memory if a[1].shape[-1] > 32 else decode)(*a))
    with pytest.warns(DitfuseWarning, match="in tiles"):
        tiled = pipeline.generate("cat", **WIDE)
    assert tiled.frames.shape == whole.frames.shape and tiled.settings["vae_tiling"]
    assert torch.equal(tiled.latents, whole.latents)


def test_if_tiles_fail_too_the_latents_are_saved_with_a_command_that_works(tiny_wan, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    options = {**WIDE, "width": 32, "fps": 7}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with monkeypatch.context() as failing:
        failing.setattr(wan_decoder, "decode_frame", out_of_memory)
        assert main(["generate", "--model-path", str(tiny_wan), "--prompt", "cat", *flags]) == 1
        with pytest.raises(ditfuse.DecodingError, match=r"pipe\.decode") as caught, pytest.warns(DitfuseWarning):
            ditfuse.load(tiny_wan).generate("cat", **options)
    (saved,) = (tmp_path / "outputs").iterdir()
    command = shlex.split(capsys.readouterr().err.partition("decode them with:\n")[2].splitlines()[0])
    assert main([*command[1:], "--output-file-path", "again.safetensors"]) == 0
    pipeline = ditfuse.load(tiny_wan)
    expected, again = pipeline.generate("cat", **options).frames, pipeline.decode(saved)
    assert (again.fps, again.seed, again.settings["prompt"]) == (7, 42, "cat")
    for frames in (
        load_file("again.safetensors")["frames"],
        again.frames,
        pipeline.decode(caught.value.latents).frames,
    ):
        assert np.array_equal(frames, expected)


def test_latents_that_cannot_be_decoded(tiny_wan, tmp_path):
    pipeline = ditfuse.load(tiny_wan)
    with pytest.raises(InputError, match=r"are \[1, 4, 8, 8\]"):
        pipeline.decode(torch.ones(1, 4, 8, 8))
    for metadata, message in ((None, "that ditfuse saved"), ({"ditfuse": '{"format_version": 2}'}, "format version 2")):
        save_file({"latents": torch.ones(1)}, tmp_path / "x.safetensors", metadata)
        with pytest.raises(InputError, match=message):
            pipeline.decode(tmp_path / "x.safetensors")
