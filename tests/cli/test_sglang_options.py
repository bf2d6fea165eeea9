"""SGLang Diffusion's options, from the words of a command, a config or keywords to ours. No model runs here."""

import importlib.util
import json
import shlex
from pathlib import Path

import pytest

from ditfuse import DitfuseWarning, InputError
from ditfuse.cli.arguments import parse_command, read_generation, read_service
from ditfuse.cli.flags import COMMANDS
from ditfuse.options import EngineOptions, SamplingOptions, accepted, engine_options, from_client, label, sglang
from ditfuse.options.fields import parsers_of
from ditfuse.options.suggestions import suggestion
from ditfuse.options.unsupported import IGNORED, UNSUPPORTED, is_listed

OURS = parsers_of(*COMMANDS["generate"].sections)
LAYERWISE = "layerwise-offload"


@pytest.fixture(autouse=True)
def _in_an_empty_folder_with_no_libraries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if "att" in name else find(name))


def generation(flags):
    return read_generation(parse_command(["generate", "--model-path=demo", "--prompt=cat", *shlex.split(flags)])[1])


def service(flags):
    return read_service(parse_command(["serve", *shlex.split(flags)])[1])


MAPPED = [
    ("--tp 2 --sp_size=2", {"tp_size": 2, "sp_degree": 2}, ""),
    ("--backend sglang --mode manual", {"backend": "ditfuse", "performance_mode": "auto"}, ""),
    ("--cfg-parallel-size 2", {"enable_cfg_parallel": True}, ""),
    ("--cfg-parallel-size 1", {"enable_cfg_parallel": False}, ""),
    ("--cfg-parallel-size 4", {"enable_cfg_parallel": True}, "taken as 2"),
    ("--kv-gather-degree 2", {"sp_degree": 2}, "taken as --sp-degree"),
    ("--base-gpu-id 3", {"device": "cuda:3"}, ""),
    ("--transformer-weights-path a.gguf", {"transformer_path": "a.gguf"}, ""),
    ("--component-paths.vae a --text-encoder-2-weights-path b", {"vae_path": "a", "text_encoder_2_path": "b"}, ""),
    ("--component-precisions.vae fp16", {"vae_precision": "fp16"}, ""),
    ("--component-precisions.transformer fp32", {"dit_precision": "fp32"}, "every network of that kind"),
    ("--component-quantizations.text-encoder fp8", {"text_encoder_quantization": "fp8"}, "every network"),
    ("--vae-config.use-tiling", {"vae_tiling": True}, ""),
    ("--lora-path a/b/ --lora-weight-name c.safetensors", {"lora_path": ("a/b/c.safetensors",)}, ""),
    ("--enable-cache-dit", {"step_cache": 0.1}, "own step cache, as --step-cache 0.1"),
    ("--enable-cache-dit --step-cache 0.3", {"step_cache": 0.3}, "as --step-cache 0.3"),
    ("--enable-cache-dit false", {"step_cache": 0}, ""),
    ("--quality lossless", {}, ""),
    ("--quality exact", {}, "with ditfuse's rounding"),
    ("--quality high", {}, "asked for by name"),
    ("--warmup", {"warmup": True}, ""),
    ("--warmup-mode server", {"warmup": True}, ""),
    ("--warmup-mode off --warmup-steps 2", {"warmup": False, "warmup_steps": 2}, ""),
    ("--warmup-mode off --warmup-resolutions 64x32 16X16", {"warmup_resolutions": ((64, 32), (16, 16))}, ""),
    (
        "--component-residency dit=resident,vae=snapshot_offload text-encoder=layerwise-offload",
        {"component_residency": {"dit": "resident", "vae": "component-offload", "text_encoder": LAYERWISE}},
        "",
    ),
    (
        "--cpu-offload-components dit vae --layerwise-offload-modules default --component-residency vae=resident",
        {
            "component_residency": {
                "dit": "component-offload",
                "vae": "resident",
                "text_encoder": LAYERWISE,
                "image_encoder": LAYERWISE,
            }
        },
        "",
    ),
    ("--cpu-offload-components none", {"component_residency": {"all": "resident"}}, ""),
    ("--diffusers-attention-backend native", {"attention_backend": "sdpa"}, ""),
    ("--attention-backend fa", {"attention_backend": "auto"}, "flash_attn, which is not installed"),
    ("--attention-backend flash", {"attention_backend": "flash"}, ""),
    ("--attention-backend xformers", {"attention_backend": "auto"}, "another exact one"),
    ("--attention-backend sage_attn", {"attention_backend": "auto", "attention_precision": "int8"}, "own int8"),
    ("--attention-backend sliding_tile_attn", {"attention_backend": "auto", "sparse_attention": "tile"}, "changes"),
    (
        "--component-attention-backends.transformer torch_sdpa --attention-backend triton",
        {"attention_backend": "sdpa", "text_encoder_attention_backend": "triton"},
        "",
    ),
    (
        "--component-attention-backends text_encoder=torch_sdpa,transformer=cpu",
        {"attention_backend": "cpu", "text_encoder_attention_backend": "sdpa"},
        "",
    ),
    (
        "--attention-backend sliding_tile_attn --component-attention-backends.transformer torch_sdpa",
        {"attention_backend": "sdpa", "text_encoder_attention_backend": "auto"},
        "",
    ),
    (
        "--attention-backend sage_attn --component-attention-backends.transformer torch_sdpa",
        {"attention_backend": "sdpa", "text_encoder_attention_backend": "auto"},
        "an exact backend",
    ),
    (
        "--component-residency dit=resident --layerwise-offload-components transformer text_encoder_2 "
        "--cpu-offload-components text_encoder_2 audio_vae",
        {"component_residency": {"dit": "resident", "text_encoder_2": LAYERWISE, "audio_vae": "component-offload"}},
        "",
    ),
    ("--enable-cfg-parallel --cfg-parallel-size 1", {"enable_cfg_parallel": True}, ""),
    ("--lora-path a --lora-weight-name b --lora-path c --lora-weight-name d", {"lora_path": ("a/b", "c/d")}, ""),
    ("--component-attention-backends.vae cudnn", {}, "not chosen separately"),
    ("--dit-offload-prefetch-size 0.1", {}, "--dit-offload-prefetch-size has no effect"),
    ("--port 3000", {}, "an option of `ditfuse serve`"),
]


@pytest.mark.parametrize(("flags", "meant", "note"), MAPPED, ids=[case[0][:50] for case in MAPPED])
def test_a_flag_changes_what_it_should_and_nothing_else(flags, meant, note):
    _, engine, _, notes = generation(flags)
    assert engine == EngineOptions(**meant)
    assert [note in each for each in notes] == [True] * bool(note)


@pytest.mark.filterwarnings("ignore::ditfuse.DitfuseWarning")
def test_keywords_configs_and_a_server_read_them_alike():
    for flags, meant, _ in MAPPED[:-1]:
        keywords = parse_command(["generate", *shlex.split(flags)])[1]
        Path("c.json").write_text(json.dumps(keywords))
        engines = engine_options(keywords), generation("--config c.json").engine, service(f"demo {flags}").engine
        assert engines == (EngineOptions(**meant),) * 3, flags


def test_an_installed_library_is_used(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: name in ("flash_attn_interface", "sageattention"))
    assert generation("--attention-backend fa3")[1::2] == (EngineOptions(attention_backend="flash"), [])
    assert generation("--attention-backend sage_attn")[1::2] == (EngineOptions(attention_backend="sage"), [])


def test_every_flag_without_a_counterpart_is_noted_or_refused_by_name():
    assert not any(map(is_listed, OURS))
    for table in (IGNORED, UNSUPPORTED):
        for pattern, (harmless, _) in table.items():
            flag = label(pattern.replace("*", "x"))
            assert all(generation(f"{flag} {value}")[1::2] == (EngineOptions(), []) for value in harmless), flag
            if table is IGNORED:
                _, engine, _, (note,) = generation(f"{flag} 77")
                assert engine == EngineOptions() and note.startswith(f"{flag} has no effect")
            else:
                with pytest.raises(InputError, match=rf"\({flag}\) is not supported"):
                    generation(f"{flag} 77")


def test_the_cache_variable_yields_to_options_and_names_its_idle_companions(monkeypatch):
    monkeypatch.setenv(sglang.CACHE_VARIABLE, "True")
    monkeypatch.setenv("SGLANG_CACHE_DIT_RDT", "0.4")
    _, engine, _, (selected, idle) = service("--model-path demo")
    assert engine.step_cache == 0.1 and sglang.CACHE_VARIABLE in selected and "SGLANG_CACHE_DIT_RDT" in idle
    with pytest.warns(DitfuseWarning, match="step cache"):
        assert engine_options({}).step_cache == 0.1
    assert generation("--enable-cache-dit false")[1::2] == (EngineOptions(step_cache=0), [])
    assert read_generation({"model_path": "demo", "latents_path": "a.safetensors"}).job.latents_path
    monkeypatch.setenv(sglang.CACHE_VARIABLE, "false")
    assert generation("")[1::2] == (EngineOptions(), [])


def test_cache_dits_own_config():
    sections = "cache_config: {a: 1}\nparallelism_config: {b: 2}\nquantize_config: {quant_type: %s}"
    Path("c.yaml").write_text(sections % "float8_weight_only")
    _, engine, _, notes = generation("--cache-dit-config c.yaml")
    assert engine == EngineOptions(step_cache=0.1, quantization="fp8") and len(notes) == 3
    for text, message in ((sections % "svdq_int4", "only its float8 and int8"), ("[", "cannot read"), ("a: 1", "a in")):
        Path("c.yaml").write_text(text)
        with pytest.raises(InputError, match=message):
            generation("--cache-dit-config c.yaml")


@pytest.mark.parametrize("file", ["c.json", "c.yaml"])
def test_a_config_may_hold_mappings_whose_values_keep_their_types(file):
    extra = {"scale": 0.5, "count": 3, "on": True, "word": "7", "inner": {"list": [1, None]}}
    config = {"sp_size": 2, "precision": "fp16", "720p": True, "diffusers_kwargs": extra}
    config |= {"vae_config": {"load_decoder": True, "tile_sample_min_width": 256}, "component_paths": {"vae": "v"}}
    Path(file).write_text(json.dumps(config))
    _, engine, job, (note,) = generation(f"--config {file} --sp-degree 4 --height 64")
    assert engine == EngineOptions(sp_degree=4, dit_precision="fp16", vae_path="v")
    assert job.sampling == {"width": 1280, "height": "64", "diffusers_kwargs": extra}
    assert json.dumps(job.sampling["diffusers_kwargs"]) == json.dumps(extra)
    assert note.startswith("--vae-config.tile-sample-min-width has no effect")


def test_a_mapping_that_never_ends_is_refused():
    Path("c.yaml").write_text("diffusers_kwargs: &a {again: *a}")
    with pytest.raises(InputError, match="line 1"):
        generation("--config c.yaml")


def test_several_prompts_shots_and_subfolders():
    made = generation("--prompt 'a cat' 'a dog' --model-subfolder small --log-level debug")
    assert (made.model_path, made.job.prompts) == ("demo/small", ["a cat", "a dog"])
    assert "taken as info" in made.notes[0] and "2 prompts" in made.notes[1]
    assert generation("--shot-prompts a b --chunks-per-shot 3").job.sampling["shot_durations"] == [3, 3]


def test_a_server_takes_its_own_flags_and_no_requests():
    flags = "demo --model-type diffusion --adjust-frames false --webui-port 2333 --served-model-name x"
    model_path, _, options, notes = service(flags)
    assert (model_path, options.webui_port, options.served_model_name, notes) == ("demo", 2333, "x", [])
    with pytest.raises(InputError, match="--adjust-frames belongs to each request"):
        service("demo --adjust-frames true")


def test_a_value_that_asks_for_nothing_passes_in_the_wrong_place_too():
    at_loading = {"tp_size": 1, "cfg_parallel_size": 1, "warmup_mode": "off", "backend": "auto", "warmup_steps": None}
    with_request = {"guidance_rescale": 0.0, "adjust_frames": False, "generator_device": "cpu"}
    assert accepted(at_loading, SamplingOptions) == accepted(with_request, EngineOptions) == {}
    decoding = {"model_path": "demo", "latents_path": "a.safetensors", "enable_cache_dit": False, **with_request}
    assert read_generation(decoding).job.latents_path
    with pytest.raises(InputError, match="guidance_rescale is an option of generate"):
        engine_options({"guidance_rescale": 0.5})


def test_no_word_is_lost_or_taken_for_a_flag():
    job = generation("--prompt '--style=raw a cat' --profile '--negative-prompt=a dog'").job
    assert (job.prompts, job.sampling) == (["--style=raw a cat"], {"negative_prompt": "a dog"})
    with pytest.raises(InputError, match="'other' follows no flag"):
        service("other --model-path demo")


def test_the_platform_variable_yields_to_the_device(monkeypatch):
    monkeypatch.setenv(sglang.PLATFORM_VARIABLE, "cpu")
    assert [service(f"demo {flags}").engine.device for flags in ("", "--device cuda")] == ["cpu", "cuda"]


def test_a_client_can_name_no_file():
    fields = {"cache_dit_config": "c.yaml", "lora_weight_name": "a", "lora": "ink", "enable_cache_dit": False}
    assert from_client(fields, ["lora"]) == {**dict(list(fields.items())[:3]), "step_cache": 0}


def test_all_that_is_wrong_is_reported_at_once():
    Path("c.yaml").write_text("sead: 1\nvae_precision: fp7")
    with pytest.raises(InputError) as caught:
        generation("--hieght 3 --fps --seed x --enable-upscaling --quality best --step-cache -1 --config c.yaml")
    first, *lines = str(caught.value).splitlines()
    names = ["--hieght", "--fps", "--seed", "--enable-upscaling", "--quality", "--step-cache", "sead", "vae-precision"]
    assert first == "8 problems:" and all(sum(name in line for line in lines) == 1 for name in names)
    with pytest.raises(InputError, match=r"(?s)3 problems.*nnodes.*num_gpus.*tp_sise"):
        engine_options({"nnodes": 2, "num_gpus": 0, "tp_sise": 2})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--transformer-path a --component-paths.transformer", "needs a value"),
        ("--lora-weight-name a", "needs a --lora-path"),
        ("--chunks-per-shot 2", "needs shot_prompts"),
        ("--component-residency dit", "NAME=VALUE"),
        ("--component-residency dit=elsewhere", "one of resident"),
        ("--component-attention-backends transformer=sdpa,transformer_2=cpu", "share one backend"),
        ("--component-attention-backends.transfomer sdpa", "names no network"),
        ("--component-precisions text_encoder_2=fp32", "not supported: that network is not set on its own"),
        ("--component-quantization-ignored-layers.text_encoder a b", "not set on its own"),
        ("--transformer-weights-path a --transformer-path b", "weights-path sets --transformer-path, which is already"),
        ("--attention-backend sla_attn", "one of auto"),
        ("--warmup-resolutions 64", "WIDTHxHEIGHT"),
        ("--seed 1 cat", "follows no flag"),
        ("--prompt cat -n", "there is no flag -n"),
    ],
)
def test_refusals(flags, message):
    with pytest.raises(InputError, match=message):
        generation(flags)


def test_only_a_slip_gets_a_suggestion():
    flags = list(map(label, OURS))
    slips = {"--widht": "--width", "--numframes": "--num-frames", "--frames": "--num-frames", "--lora": "--lora-path"}
    assert all(suggestion(typed, flags) == f" (did you mean {meant}?)" for typed, meant in slips.items())
    others = "--ep-size --cp --min-memory --disable-cfg-parallel --text-encoder-3-path --audio-vae-path --lora-rank"
    assert [typed for typed in others.split() if suggestion(typed, flags)] == []
