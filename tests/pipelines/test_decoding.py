"""Decoding a frame at a time, in tiles, and out of memory."""

import functools
import shlex
import weakref

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import DitfuseWarning, InputError, RunError
from ditfuse.cli import main
from ditfuse.models import picture_decoder, wan_decoder
from ditfuse.runtime import decoding

WIDE = {"height": 32, "width": 272, "num_frames": 9, "num_inference_steps": 1}


def out_of_memory(*_):
    raise torch.OutOfMemoryError("tried to allocate 9 GiB")


@pytest.mark.parametrize(("name", "shape"), [("wan2.1-t2v", (16, 2, 6, 70)), ("wan2.2-ti2v", (48, 2, 19, 3))])
def test_tiles_that_do_not_divide_the_latents(tiny, name, shape):
    latents = torch.randn(1, *shape)
    whole, tiled = (ditfuse.load(tiny(name), vae_tiling=tiling).decode(latents).frames for tiling in (False, True))
    assert tiled.shape == whole.shape and not np.array_equal(tiled, whole)
    # A random VAE's attention sees less in a tile. A tile that was out of place would be no nearer than chance.
    distance, chance = (np.abs(whole.astype(int) - other).mean() for other in (tiled, np.roll(whole, (16, 16), (1, 2))))
    assert distance < chance / 4


@pytest.mark.parametrize(("name", "channels"), [("wan2.1-t2v", 16), ("wan2.2-ti2v", 48)])
@torch.no_grad()
def test_our_wan_decoder_against_diffusers(tiny, name, channels):
    vae, latents, history = ditfuse.load(tiny(name), device="cpu").vae.load(), torch.randn(1, channels, 4, 3, 5), {}
    ours = torch.cat([wan_decoder.decode_frame(vae, latent, history) for latent in latents[0].unbind(1)], 1)
    torch.testing.assert_close(ours.clamp(-1, 1), vae.decode(latents).sample[0], rtol=0, atol=5e-5)


@pytest.mark.parametrize(("name", "channels"), [("z-image", 16), ("flux.2-dev", 4)])
@torch.no_grad()
def test_our_picture_decoder_against_diffusers(tiny, name, channels):
    vae, latents = ditfuse.load(tiny(name), device="cpu").vae.load(), torch.randn(1, channels, 5, 9)
    vae.decoder.conv_in.bias += 30  # A mean far from 0, which a variance made of raw sums would not survive.
    expected = vae.decode(latents).sample.transpose(0, 1)
    torch.testing.assert_close(picture_decoder.decode(vae, latents), expected, rtol=0, atol=1e-4)
    rounded = picture_decoder.decode(vae.bfloat16(), latents.bfloat16())
    their_error = (vae.decode(latents.bfloat16()).sample.transpose(0, 1) - expected).norm()
    assert (rounded - expected).norm() < 1.5 * their_error


def test_tiles_of_a_vae_that_looks_at_no_neighbours_change_nothing(tiny, monkeypatch):
    vae, latents = ditfuse.load(tiny("z-image")).vae.load(), torch.randn(1, 16, 70, 131)
    enlarged = functools.partial(torch.nn.functional.interpolate, scale_factor=8)
    monkeypatch.setattr(picture_decoder, "decode", lambda _, z: enlarged(z[:, :3] / 3).transpose(0, 1))
    whole, tiled = (next(decoding.Decoder(tiling).frames(vae, latents)).astype(int) for tiling in (False, True))
    assert np.abs(whole - tiled).max() <= 1 and (whole != tiled).mean() < 1e-3


@pytest.mark.parametrize("tiled", [False, True])
@torch.no_grad()
def test_latents_may_come_in_parts(tiny, tiled):
    vae, latents = ditfuse.load(tiny("wan2.2-ti2v")).vae.load(), torch.randn(1, 48, 3, 2, 18)
    whole, decoder = np.concatenate(list(decoding.Decoder(tiled).frames(vae, latents))), decoding.Decoder(tiled)
    parts = [*decoder.frames(vae, latents[:, :, :2], final=False), *decoder.frames(vae, latents[:, :, 2:])]
    assert np.array_equal(np.concatenate(parts), whole)


def test_the_command_line_holds_few_frames_at_any_length(tiny_wan, tmp_path, monkeypatch):
    levels, chunks, alive = decoding._levels, [], []

    def counted(pixels):
        alive.append(sum(chunk() is not None for chunk in chunks))
        chunks.append(weakref.ref(frames := levels(pixels)))
        return frames

    monkeypatch.setattr(decoding, "_levels", counted)
    flags = "--prompt cat --height 16 --width 16 --num-frames 41 --num-inference-steps 1".split()  # noqa: SIM905
    assert main(["generate", "--model-path", str(tiny_wan), *flags, "--output-path", str(tmp_path)]) == 0
    assert len(alive) == 11 and max(alive) <= 3


def test_out_of_memory_costs_time_then_exactness(tiny_wan, monkeypatch):
    pipeline, calls = ditfuse.load(tiny_wan), []
    whole, decode = pipeline.generate("cat", **WIDE), wan_decoder.decode_frame
    with pytest.raises(RunError, match=r"out of memory while denoising.*9 GiB"):
        pipeline.generate("cat", on_step=out_of_memory, **WIDE)

    def fail_on_the_second_frame(*arguments):
        calls.append(pipeline.dit.module.proj_out.weight.is_meta)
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
