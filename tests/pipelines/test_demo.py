import random

import pytest
import torch

import ditfuse
from clips import LABELS, draw_clip
from ditfuse.io.checkpoint import DEMO
from score import generate_all, mistakes, read_clip
from support.families import run_diffusers


@pytest.fixture(scope="module")
def demo():
    return ditfuse.load("demo")


def as_frames(clip):
    return ((clip + 1) * 127.5).round().to(torch.uint8).permute(1, 2, 3, 0).numpy()


def test_the_scorer_reads_true_clips_and_rejects_others():
    rng = random.Random(0)
    clips = [as_frames(draw_clip(label, rng)) for label in LABELS]
    assert not mistakes(clips)
    assert len(mistakes([clip[::-1] for clip in clips])) == 48
    still, noise = clips[0][[0] * 17], as_frames(torch.rand(3, 17, 64, 64) * 2 - 1)
    assert [read_clip(frames) for frames in (still, noise, 0 * still)] == [None] * 3


@pytest.mark.slow
def test_nine_in_ten_clips_show_their_prompt(demo):
    wrong = mistakes(generate_all(demo, seed=0))
    assert len(wrong) <= 0.1 * len(LABELS), wrong


def test_unknown_words_get_a_note(demo, recwarn):
    demo.generate("A red circle moving left.", num_inference_steps=1)
    assert not [caught for caught in recwarn if caught.category is ditfuse.DitfuseWarning]
    with pytest.warns(ditfuse.DitfuseWarning, match="knows only these words: a red, green"):
        demo.generate("A curious raccoon", num_inference_steps=1)


def test_it_is_a_small_ordinary_wan_checkpoint():
    assert sum(file.stat().st_size for file in DEMO.rglob("*.*")) <= 6_000_000
    options = {"height": 64, "width": 64, "num_frames": 17, "num_inference_steps": 8, "guidance_scale": 2.0, "seed": 3}
    _, expected = run_diffusers(DEMO, "a blue square moving up", **options)
    ours = ditfuse.load("demo", dit_precision="fp32").generate("a blue square moving up", **options)
    assert abs(ours.frames - expected).max() <= 1
