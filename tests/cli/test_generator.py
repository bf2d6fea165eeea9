"""ditfuse.DiffGenerator gives what `load` gives, and writes what the command line writes."""

import json
import os
import types
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ditfuse
from ditfuse import DiffGenerator, DitfuseWarning, InputError
from ditfuse.cli import main
from support.editing import photo
from support.loras import save_lora
from support.systems import LONGLIVE, MOVA

SMALL = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 2}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def generator(tiny_wan):
    with DiffGenerator.from_pretrained(model_path=tiny_wan, num_gpus=1, output_path="made", **SMALL) as generator:
        yield generator


def test_a_result_has_its_file_and_on_request_its_frames(generator):
    expected = generator.pipeline.generate("cat", **SMALL)
    result = generator.generate(sampling_params_kwargs={"prompt": "cat", "return_frames": True, "save_output": True})
    assert np.array_equal(result.samples, expected.frames) and np.array_equal(result.frames[3], expected.frames[3])
    assert (result.prompt, result.size, result.prompt_index, result.audio) == ("cat", (32, 48, 5), 0, None)
    assert 0 < sum(result.metrics["steps"]) < result.metrics["total_duration_ms"] < 1000 * result.generation_time
    assert len(result.metrics["steps"]) == 2 and result.peak_memory_mb > 100
    with av.open(result.output_file_path) as video:
        assert len(list(video.decode(video=0))) == 5
    assert os.listdir("made") == [Path(result.output_file_path).name]
    unsaved = generator.generate({"prompt": "cat", "save_output": False, "perf_dump_path": "perf.json"})
    assert unsaved.output_file_path is None and torch.equal(unsaved.output.latents, expected.latents)
    assert len(json.loads(Path("perf.json").read_text())["outputs"][0]["step_seconds"]) == 2


def test_several_outputs_come_as_a_list_and_are_named_as_by_the_command(generator):
    results = generator.generate({"prompt": ["cat", "dog"], "num_outputs": 2, "output_file_name": "x.safetensors"})
    assert [(r.prompt_index, r.prompt, r.output_file_path, r.frames, r.size) for r in results] == [
        (number, prompt, f"made/x_{number}.safetensors", None, (32, 48, 5))
        for number, prompt in enumerate(["cat", "cat", "dog", "dog"])
    ]
    expected = generator.pipeline.generate("dog", seed=43, **SMALL)
    assert np.array_equal(load_file(results[3].output_file_path)["frames"], expected.frames)


@pytest.mark.parametrize(("seed", "seeds"), [([9, 3], [9, 3, 9, 3]), ([9, 3, 0, 7], [9, 3, 0, 7])])
def test_a_list_of_seeds_is_for_each_prompt_or_for_all(generator, seed, seeds):
    results = generator.generate({"prompt": ["cat", "dog"], "num_outputs": 2, "seed": seed, "save_output": False})
    for result, prompt, own in zip(results, ["cat", "cat", "dog", "dog"], seeds, strict=True):
        assert result.output.seed == result.output.settings["seed"] == own
        assert np.array_equal(result.samples, generator.pipeline.generate(prompt, seed=own, **SMALL).frames)


@pytest.mark.parametrize(("seed", "seeds"), [("9", [9, 10, 9, 10]), ("9 3", [9, 3, 9, 3]), ("9 3 0 7", [9, 3, 0, 7])])
def test_as_many_images_as_prompts_go_one_to_each_with_its_own_size(tiny, seed, seeds):
    photo(64, 32).save("cat.png")
    photo(32, 64, seed=2).save("dog.png")
    flags = f"--prompt cat dog --image-path cat.png dog.png --seed {seed} --num-outputs 2 --width 32 --num-frames 5"
    flags += " --num-inference-steps 2 --output-file-path x.safetensors --warmup-resolutions 32x32"
    assert main(["generate", "--model-path", str(tiny("wan2.1-i2v")), *flags.split()]) == 0
    with ditfuse.load(tiny("wan2.1-i2v")) as pipeline:
        for number, (prompt, height) in enumerate([("cat", 16)] * 2 + [("dog", 64)] * 2):
            request = {**SMALL, "width": 32, "height": height, "image_path": f"{prompt}.png", "seed": seeds[number]}
            assert np.array_equal(
                load_file(f"x_{number}.safetensors")["frames"], pipeline.generate(prompt, **request).frames
            )


def test_an_editor_says_when_its_references_are_paired_and_else_shares_them(tiny):
    images = [photo(64, 64, seed) for seed in range(3)]
    request = {"width": 32, "height": 32, "num_inference_steps": 2}
    with DiffGenerator.from_pretrained(tiny("flux.2-klein"), save_output=False, **request) as generator:
        with pytest.warns(DitfuseWarning, match="each prompt gets its own image"):
            _, paired = generator.generate({"prompt": ["cat", "dog"], "image_path": images[:2]})
        _, shared = generator.generate({"prompt": ["cat", "dog"], "image_path": images})
        assert (paired.prompt_index, paired.prompt) == (1, "dog")
        for result, seen in ((paired, images[1]), (shared, images)):
            assert np.array_equal(result.samples, generator.pipeline.generate("dog", image_path=seen, **request).frames)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "give either --prompt"),
        ({"prompt": []}, "empty list"),
        ({"prompt": "cat", "sead": 1, "enable_upscaling": True}, "(?s)2 problems.*enable_upscaling.*did you mean seed"),
        ({"prompt": "cat", "seed": [1, 5]}, "lists 2; with --num-outputs-per-prompt 1, a list needs 1$"),
        ({"prompt": ["cat", "dog"], "seed": [1, 5, 9], "num_outputs": 2}, "a list needs 2 or 4"),
        ({"prompt": "cat", "seed": [1, -5], "num_outputs": 2}, "from 0 to"),
        ({"prompt": "cat", "seed": []}, "from 0 to"),
        ({"prompt": "cat", "tp_size": 2}, "an option of ditfuse.load"),
        ({"prompt": "cat", "output_file_name": "a.avi"}, "cannot tell the format"),
    ],
)
def test_bad_input_writes_nothing(generator, given, message):
    with pytest.raises(InputError, match=message):
        generator.generate(given)
    assert not os.listdir()


def test_sglangs_keywords_reach_a_request(generator):
    with pytest.warns(DitfuseWarning, match="own step cache"):
        result = generator.generate({"prompt": "cat", "enable_cache_dit": True, "save_output": False})
        output = generator.pipeline.generate("cat", enable_cache_dit=True, quality="lossless", **SMALL)
    assert result.output.settings["step_cache"] == output.settings["step_cache"] == 0.1


def test_sound_shots_and_shutting_down(tiny):
    with DiffGenerator.from_server_args(types.SimpleNamespace(model_path=tiny("mova"))) as generator:
        result = generator.generate({"prompt": "cat", **MOVA, "return_file_paths_only": False})
        assert np.array_equal(result.audio, generator.pipeline.generate("cat", **MOVA).audio)
    with pytest.raises(InputError, match="closed"):
        generator.generate({"prompt": "cat", **MOVA})
    generator = DiffGenerator.from_pretrained(tiny("longlive"), model_id="longlive")
    result = generator.generate({**LONGLIVE, "shot_durations": None, "chunks_per_shot": 2})
    assert result.size == (32, 96, 29)
    with pytest.raises(InputError, match="local_mode"):
        DiffGenerator.from_pretrained(tiny("longlive"), local_mode=False)


def test_loras_by_nickname_and_by_expert(tiny, tmp_path):
    folder = tiny("wan2.2-t2v")
    ink, chalk = (str(save_lora(folder, tmp_path / name, prefix="")) for name in ("i.safetensors", "ch.safetensors"))
    request = {**SMALL, "num_inference_steps": 4, "flow_shift": 3}
    generator = DiffGenerator.from_pretrained(folder, lora_path=ink, lora_nickname="ink", **request)
    plain = ditfuse.load(folder)
    seen = set()

    def holds(*arguments):
        plain.set_lora(*arguments)
        latents = generator.generate({"prompt": "cat", "save_output": False}).output.latents
        seen.add(latents.sum().item())
        return torch.equal(latents, plain.generate("cat", **request).latents)

    def active():
        return {name: (on["nicknames"], on["strengths"]) for name, (on,) in generator.list_loras()["active"].items()}

    assert holds(ink)
    generator.set_lora("chalk", chalk, target="transformer_2", strength=0.5)
    assert holds([ink, chalk], [1, 0.5], ["transformer", "transformer_2"])
    assert active() == {"transformer": (["ink"], [1]), "transformer_2": (["chalk"], [0.5])}
    generator.unmerge_lora_weights("transformer")
    assert holds(chalk, 0.5, "transformer_2") and list(active()) == ["transformer_2"]
    generator.unmerge_lora_weights()
    assert holds(None) and active() == {}
    generator.merge_lora_weights("transformer", strength=2)
    assert holds(ink, 2, "transformer")
    generator.set_lora(["ink", "chalk"], strength=[1, -1], lora_alpha=[None, None])
    assert holds([ink, chalk], [1, -1]) and len(seen) == 6
    before = generator.list_loras()
    assert before["loaded_adapters"] == [{"nickname": "ink", "path": ink}, {"nickname": "chalk", "path": chalk}]
    for arguments in (["oil"], ["oil", "./absent.safetensors"], ["ink", None, "critic"], [["a", "b"], [ink]]):
        with pytest.raises(InputError):
            generator.set_lora(*arguments)
    with pytest.raises(InputError, match="target must be one of all, transformer, transformer_2"):
        generator.unmerge_lora_weights("critic")
    assert generator.list_loras() == before and holds([ink, chalk], [1, -1])
