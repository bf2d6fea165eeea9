"""A value in a config or a shot list means what the same text means after its flag."""

import dataclasses
import json
import os
from pathlib import Path

import pytest

import ditfuse
from ditfuse import InputError
from ditfuse.cli import main
from ditfuse.cli.arguments import parse_command, read_generation, read_service
from ditfuse.offline.job import JOB_OPTIONS
from ditfuse.options import EngineOptions, SamplingOptions, label, parse_options, parsers
from ditfuse.options.files import SourceOptions
from ditfuse.pipelines import shots
from ditfuse.serve.options import ServeOptions

DIGITS = "9" * 5000
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 10)
)
FIELDS = {
    field.name: field
    for group in (*JOB_OPTIONS, SourceOptions, EngineOptions, ServeOptions)
    for field in dataclasses.fields(group)
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def value_of(name, *flags):
    prompt = [] if name == "prompt" else ["--prompt=cat"]
    _, engine, job, _ = read_generation(parse_command(["generate", "--model-path=demo", *prompt, *flags])[1])
    sampling = parse_options(SamplingOptions(), job.sampling)
    return {**vars(job.output), **vars(sampling), **vars(engine), "prompt": job.prompts[0]}[name]


def from_file(file, text, name):
    Path(file).write_text(text)
    return value_of(name, "--config", file)


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("seed", "0123", 123),
        ("seed", "089", 89),
        ("seed", "1_000", 1000),
        ("seed", "0xFF", 255),
        ("seed", "9007199254740993.0", 2**53 + 1),
        ("seed", "1.5e+3", 1500),
        ("num_inference_steps", "010", 10),
        ("guidance_scale", "010", 10.0),
        ("guidance_scale", "1e0", 1.0),
        ("prompt", "yes", "yes"),
        ("prompt", "1.10", "1.10"),
        ("prompt", "12:30", "12:30"),
        ("negative_prompt", "No", "No"),
        ("negative_prompt", "=", "="),
        ("revision", "0123e45", "0123e45"),
        ("output_file_name", "2026-02-30", "2026-02-30"),
        ("output_file_name", "007", "007"),
        ("output_path", "./~draft", Path("~draft")),
        ("output_path", "~/clips", Path.home() / "clips"),
        ("vae_tiling", "On", True),
        ("quantization", "off", "off"),
        ("quantization", "no", "off"),
        ("kv_cache_quant", "yes", "nvfp4"),
        ("cfg_normalization", "yes", 1.0),
        ("max_memory", "012", 12 * 2**30),
        ("max_memory", "8_000_000_000", 8 * 10**9),
        ("max_memory", "8.0e+9", 8 * 10**9),
        ("dmd_denoising_steps", "1000,0757,522", (1000, 757, 522)),
        ("dmd_denoising_steps", "[1000, 0757, 522]", (1000, 757, 522)),
        ("sigmas", "1, .75, 0.5", (1, 0.75, 0.5)),
        ("sigmas", "[1, .75, 0.5]", (1, 0.75, 0.5)),
    ],
)
def test_yaml_means_what_the_flag_does(name, written, meant):
    assert from_file("c.yaml", f"{name}: {written}", name) == value_of(name, label(name), written) == meant


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("seed", "1e3", 1000),
        ("seed", "9007199254740993.0", 2**53 + 1),
        ("seed", '"0123"', 123),
        ("seed", "null", 42),
        ("prompt", "1.10", "1.10"),
        ("output_file_name", "7", "7"),
        ("max_memory", "1.2e10", 12 * 10**9),
        ("vae_tiling", "true", True),
        ("quantization", "false", "off"),
        ("sigmas", "[1, 0.75, 5e-1]", (1, 0.75, 0.5)),
    ],
)
def test_json(name, written, meant):
    assert from_file("c.json", f'{{"{name}": {written}}}', name) == meant


def test_yamls_null_quotes_tags_and_aliases():
    assert from_file("c.yaml", "seed:\nfps: ~\nwidth: null", "seed") == 42
    assert from_file("c.yaml", "prompt: 'null'", "prompt") == "null"
    assert from_file("c.yaml", "seed: !!int '010'", "seed") == 10
    assert from_file("c.yaml", "width: &side 064\nheight: *side", "height") == 64
    assert from_file("c.yaml", "prompt: >-\n  a\n  cat", "prompt") == "a cat"


def test_a_servers_config():
    Path("c.yaml").write_text("model_path: demo\nport: 030000\napi_key: 0123\nwebui: yes")
    options = read_service({"config": "c.yaml"}).options
    assert (options.port, options.api_key, options.webui) == (30000, "0123", True)


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("c.yaml", BOMB, "a value must be text, a number or a flat list"),
        ("c.yaml", "seed: 2026-02-30", "a whole number"),
        ("c.yaml", "seed: 1:30", "a whole number"),
        ("c.yaml", "seed: 1.5", "a whole number"),
        ("c.yaml", "seed: 1.0e+999999999", "a whole number"),
        ("c.yaml", "guidance_scale: .nan", "a number from 0 to 100"),
        ("c.yaml", f"seed: {DIGITS}", "a whole number"),
        ("c.yaml", f"seed: 0x{DIGITS}", "a whole number"),
        ("c.json", f'{{"seed": {DIGITS}}}', "a whole number"),
        ("c.json", f'{{"nnodes": {DIGITS}}}', "is not supported"),
        ("c.yaml", "output_path: ~no-such-user/x", "~user has a home folder"),
        ("c.yaml", "output_path: ~homeless/x", "~user has a home folder"),
        ("c.yaml", "lora_path: ~no-such-user/x", "does not exist"),
        ("c.yaml", "transformer_path: ~no-such-user/x", "does not exist"),
        ("c.yaml", "model_path: ~no-such-user/x", "does not exist"),
    ],
    ids=lambda value: value[:30],
)
def test_absurd_configs_exit_2(file, text, message, capsys, monkeypatch):
    expand = os.path.expanduser
    monkeypatch.setattr(os.path, "expanduser", lambda path: expand(str(path).replace("~homeless", "absent")))
    Path(file).write_text(text)
    model = [] if "model_path" in text else ["--model-path=demo"]
    assert main(["generate", *model, "--prompt=cat", "--config", file]) == 2
    err = capsys.readouterr().err
    assert message in err and len(err) < 400 and os.listdir() == [file]


def test_no_parser_takes_an_absurd_number():
    for name, field in FIELDS.items():
        for value in (DIGITS, f"-{DIGITS}.0", 10**5000, [10**5000]):
            try:
                parsed = field.metadata["parse"](value)
            except ValueError as accepted:
                assert len(str(accepted)) < 200, name
            else:
                assert isinstance(value, str) and value in str(parsed), name  # an option that takes text


def test_absurd_keywords_are_input_errors():
    nested = ["x"]
    for _ in range(30):
        nested = [nested] * 9
    pipeline = ditfuse.load("demo")
    for value in (10**5000, nested):
        for name in ("seed", "guidance_scale", "negative_prompt", "sigmas", "quantization", "nnodes"):
            with pytest.raises(InputError, match=name):
                pipeline.generate("cat", **{name: value})
    with pytest.raises(InputError, match="~user has a home folder"):
        pipeline.generate("cat", num_frames=1, num_inference_steps=1).save("~no-such-user/x.png")
    with pytest.raises(InputError, match="~no-such-user"):
        pipeline.decode("~no-such-user/x.safetensors")


def test_sglangs_harmless_values_in_yamls_spellings():
    assert from_file("c.yaml", "disable_autocast: yes\nguidance_rescale: 0.00\nwarmup_mode: off", "seed") == 42


def test_any_value_can_be_shown():
    nested = ["x"]
    for _ in range(30):
        nested = [nested] * 9
    assert parsers.shown(10**5000) == "a number of over 60 digits" and parsers.shown(["a", 1.5]) == "['a', 1.5]"
    assert len(parsers.shown(nested)) == len(parsers.shown(DIGITS)) == 60


def test_spellings_of_one_value():
    same = [("0.00", "0"), ("01", "1"), (1.0, "1"), ("On", "true"), (0, "false"), ("AUTO", "auto")]
    different = [("true", "1"), ("0.1", "0"), ("no", "true"), (10**5000, "1"), ("manual", "auto")]
    assert all(parsers.means(*pair) for pair in same) and not any(parsers.means(*pair) for pair in different)


def shots_in(file, text):
    Path(file).write_text(text)
    options = shots.resolve(SamplingOptions(shots_path=file), None)
    return options.shot_prompts, options.shot_durations


def test_a_shot_list_is_read_like_a_config():
    written = "shot_prompts: [&a yes, 1.10, 2026-02-30, *a]\nshot_durations: [010, 2.0, 08, 1]"
    assert shots_in("s.yaml", written) == (("yes", "1.10", "2026-02-30", "yes"), (10, 2, 8, 1))
    assert shots_in("s.json", json.dumps({"shot_prompts": [1984], "shot_durations": [3]})) == (("1984",), (3,))
    refused = {
        "s.yaml": (BOMB, "flat list"),
        "s.yml": (f"shot_prompts: [a]\nshot_durations: [{DIGITS}]", "a whole number from 1"),
        "s.json": (f'{{"shot_prompts": ["a"], "shot_durations": [{DIGITS}]}}', "a whole number from 1"),
    }
    for file, (text, message) in refused.items():
        with pytest.raises(InputError, match=message):
            shots_in(file, text)
    with pytest.raises(InputError, match="~user has a home folder"):
        shots.resolve(SamplingOptions(shots_path="~no-such-user/s.yaml"), None)
