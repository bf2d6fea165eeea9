import html
import io
import json
import os
import re
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from safetensors import safe_open

from ditfuse import InputError, Output, RunError
from ditfuse.io import media
from ditfuse.io.destination import automatic_path

COLOURS = np.array([[230, 20, 20], [20, 230, 20], [20, 20, 230], [230, 230, 20], [128, 128, 128]], np.uint8)
SETTINGS = {"prompt": '猫 <b>&"quoted"\n$(text)', "seed": 0}
RECORD = {"format_version": 1, **SETTINGS}


def clip(frames=5, fps=16, **extra):
    pixels = np.tile(COLOURS[np.arange(frames) % 5, None, None], (1, 24, 40, 1))
    return Output(pixels, fps, latents=torch.randn(1, 4, 2, 3, 5), settings=SETTINGS, **extra)


def test_the_same_frames_give_the_same_mp4(tmp_path):
    random, files = np.random.default_rng(0), set()
    output = Output(random.integers(90, 160, (9, 48, 80, 3), np.uint8), 24)
    for _ in range(12):
        [random.random(size) for size in random.integers(10, 20000, 50)]  # Leaves other bytes in the freed memory.
        files.add(output.save(tmp_path / "clip.mp4").read_bytes())
    assert len(files) == 1


def test_mp4_is_h264_with_the_exact_size_frames_and_colours(tmp_path):
    output = clip()
    with av.open(str(output.save(tmp_path / "new folder/clip.MP4"))) as container:
        (stream,) = container.streams
        assert (stream.codec_context.name, stream.pix_fmt, stream.profile, stream.average_rate) == (
            "h264",
            "yuv420p",
            "High",
            16,
        )
        assert (stream.codec_context.colorspace, container.duration) == (1, 312_500)
        assert json.loads(container.metadata["comment"]) == RECORD
        frames = np.stack([f.to_ndarray(format="rgb24", src_colorspace="ITU709") for f in container.decode(stream)])
    assert frames.shape == (5, 24, 40, 3)
    assert np.abs(frames.astype(int) - output.frames).max() <= 5


@pytest.mark.parametrize("seconds", [0.9, 1.3])
def test_mp4_sound_is_aac_and_ends_with_the_picture(tmp_path, seconds):
    audio = np.zeros((2, int(48000 * seconds)), np.float32)
    audio[:, 24000:24048] = 0.9
    with av.open(str(clip(25, 24, audio=audio, sample_rate=48000).save(tmp_path / "clip.mp4"))) as container:
        sound = container.streams.audio[0]
        assert (sound.codec_context.name, container.streams.video[0].frames) == ("aac", 25)
        assert float(sound.duration * sound.time_base) == pytest.approx(25 / 24, abs=1 / 24)
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(sound)])
    assert samples.argmax() / 48000 == pytest.approx(0.5, abs=1 / 24)


@pytest.mark.parametrize(("suffix", "quality"), [(".gif", None), (".webp", 100)])
def test_animations_keep_their_frames_and_length(tmp_path, suffix, quality):
    output, frames, milliseconds = clip(16), [], 0
    with Image.open(output.save(tmp_path / f"clip{suffix}", quality=quality)) as image:
        text = (
            image.info["comment"]
            if suffix == ".gif"
            else html.unescape(re.search("{.*}", image.info["xmp"].decode())[0])
        )
        for frame in ImageSequence.Iterator(image):
            frames.append(np.array(frame.convert("RGB")))
            milliseconds += frame.info["duration"]
    assert (json.loads(text), milliseconds) == (RECORD, 1000)
    assert np.abs(np.stack(frames).astype(int) - output.frames).max() <= (0 if suffix == ".gif" else 5)


@pytest.mark.parametrize(("suffix", "key", "error"), [(".png", "ditfuse", 0), (".jpg", "comment", 3)])
def test_pictures(tmp_path, suffix, key, error):
    output = clip(1)
    with Image.open(output.save(tmp_path / f"still{suffix}")) as image:
        assert json.loads(image.info[key]) == RECORD
        assert np.abs(np.array(image).astype(int) - output.frames[0]).max() <= error


def test_a_prompt_too_long_for_a_jpeg_comment_is_shortened(tmp_path):
    output = clip(1)
    output.settings = {"prompt": "😺" * 90_000, "negative_prompt": "😿" * 90_000, "seed": 3}
    with Image.open(output.save(tmp_path / "still.jpg")) as image:
        assert json.loads(image.info["comment"])["prompt"] == "😺" * 2000 + "…"


def test_safetensors_are_exact_and_versioned(tmp_path):
    output = clip(audio=np.random.default_rng(0).random((1, 9), np.float32), sample_rate=8000)
    with safe_open(output.save(tmp_path / "clip.safetensors"), "np") as stored:
        assert json.loads(stored.metadata()["ditfuse"]) == {**RECORD, "fps": 16, "sample_rate": 8000}
        for name in ("frames", "latents", "audio"):
            assert np.array_equal(stored.get_tensor(name), getattr(output, name))


@pytest.mark.parametrize("suffix", [".mp4", ".webp", ".jpg"])
def test_quality_has_an_effect(tmp_path, suffix):
    noise = Output(np.random.default_rng(0).integers(256, size=(1, 64, 64, 3), dtype=np.uint8), 16)
    low, high = (noise.save(tmp_path / f"{q}{suffix}", quality=q).stat().st_size for q in (0, 100))
    assert high > 1.5 * low


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("clip.avi", "end its name with one of"),
        ("clip.png", "holds one picture, not 5"),
        ("猫" * 100 + ".mp4", "255 bytes"),
    ],
)
def test_refusals_leave_nothing(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        clip().save(tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def fill_the_disk(output, total, file, *rest):
        file.write_text("half")
        raise OSError(28, "No space left on device")

    (tmp_path / "clip.mp4").write_text("old")
    monkeypatch.setattr(media, "_writing_mp4", fill_the_disk)
    with pytest.raises(RunError, match="No space left"):
        clip().save(tmp_path / "clip.mp4")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("prompt", "hint"),
    [
        ("门上写着“福”。", "门上写着-福"),
        ("猫" * 100, "猫" * 32),
        ("a" + "\U00020000" * 100, "a" + "\U00020000" * 23),
        ("cafe\u0301 नमस्ते", "café-नमस्ते"),
        ("../../a/b\uff0fc\\d", "a-b-c-d"),
        ("x" * 200, "x" * 48),
        ("-rf *", "rf"),
        ("CON", "CON"),
        ("a\u202eb\n\x1b[0m", "a-b-0m"),
        ("\u0301❤\ufe0f\u3164", "output"),
    ],
    ids=range(10),
)
def test_automatic_names_are_short_safe_and_new(tmp_path, monkeypatch, prompt, hint):
    monkeypatch.setattr(sys, "getfilesystemencoding", lambda: "utf-8")
    monkeypatch.setattr(sys, "stdout", io.StringIO())
    paths = {automatic_path(tmp_path, prompt, ".mp4") for _ in range(20)}
    assert len(paths) == 20
    assert all(path.parent == tmp_path and re.fullmatch(hint + r"_[\d-]{15}_\w{8}\.mp4", path.name) for path in paths)


@pytest.mark.parametrize(
    "locale",
    [{"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "utf-8"}, {"PYTHONUTF8": "1", "PYTHONIOENCODING": "ascii"}],
    ids=["file names", "stdout"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, file names do not follow the locale")
def test_automatic_names_can_be_made_and_printed_where_only_ascii_can(tmp_path, locale):
    script = (
        "import pathlib; from ditfuse.io.destination import automatic_path\n"
        f"path = automatic_path(pathlib.Path(), {'猫 café 24'!a}, '.png'); path.touch(); print(path)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | locale, text=True)
    assert printed.startswith("cafe-24_") and (tmp_path / printed.strip()).exists()
