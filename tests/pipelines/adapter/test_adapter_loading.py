"""What is loaded, from where, and what never is."""

import json
import shutil

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.options import engine_options
from ditfuse.pipelines import open_pipeline
from support.checkpoints import edit_json
from support.foreign import assert_same, plainly
from support.hub import as_variant, serving

STEPS = {"num_inference_steps": 2}
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def test_it_is_chosen_with_a_note_unless_ditfuse_is_asked_for(saved):
    folder = saved("sd3").folder
    with pytest.warns(DitfuseWarning, match=r"no StableDiffusion3Pipeline of its own.*--backend diffusers"):
        open_pipeline(folder, engine_options({"dit_precision": "fp32"}))
    for backend in ("ditfuse", "sglang"):
        with pytest.raises(InputError, match=r"is a StableDiffusion3Pipeline; ditfuse runs Wan.* --backend diffusers"):
            ditfuse.load(folder, backend=backend)


def index(**changes):
    return lambda folder: edit_json(folder / "model_index.json", **changes)


def pickled(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "transformer/diffusion_pytorch_model.bin")
    (folder / WEIGHTS).unlink()


def pickled_behind_an_index(folder):
    pickled(folder)
    shards = {"weight_map": {"proj_out.bias": "diffusion_pytorch_model.bin"}}
    (folder / f"{WEIGHTS}.index.json").write_text(json.dumps(shards))


def pickled_behind_a_second_index(folder):
    """The first is whole and harmless, and transformers never looks at it."""
    inside = folder / "text_encoder"
    torch.save(load_file(inside / "model.safetensors"), inside / "shard.bin")
    (inside / "model.safetensors").rename(inside / "shard.safetensors")
    for stem, shard in (("diffusion_pytorch_model", "shard.safetensors"), ("model", "shard.bin")):
        (inside / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": {"a": shard}}))


def without_a_tensor(file):
    return lambda folder: save_file(dict(list(load_file(folder / file).items())[1:]), folder / file, {"format": "pt"})


def encoder(**changes):
    return lambda folder: edit_json(folder / "text_encoder_3/config.json", **changes)


def add_code(folder):
    """In every place where diffusers or transformers would look. It leaves a mark if it runs."""
    for place in (folder, folder / "transformer", folder / "text_encoder_3", folder / "tokenizer_3"):
        (place / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')\nclass Custom: pass\n")


FAULTS = {
    "a pipeline of its own": (index(_class_name=["custom", "Custom"]), "code from a checkpoint is never run"),
    "a component of its own": (index(transformer=["custom", "Custom"]), "custom.Custom, which is no component"),
    "another library": (index(transformer=["peft", "PeftModel"]), "peft.PeftModel, which is no component"),
    "a pipeline as a component": (index(vae=["diffusers", "AutoPipelineForText2Image"]), "which is no component"),
    "kernels on the Hub": (encoder(attn_implementation="someone/kernels"), "would load someone/kernels"),
    "weights by name": (encoder(transformers_weights="adapter_model.bin"), "would load adapter_model.bin"),
    "a pickle": (pickled, "only safetensors are read"),
    "a pickle as a shard": (pickled_behind_an_index, "only safetensors are read"),
    "a pickle in a second index": (pickled_behind_a_second_index, "only safetensors are read"),
    "a cut file": (lambda f: (f / WEIGHTS).write_bytes(b"12345678"), "the transformer of .* cannot be loaded"),
    "a missing tensor": (without_a_tensor(WEIGHTS), "the transformer of .* lacks the tensors"),
    "an encoder's missing tensor": (without_a_tensor("text_encoder/model.safetensors"), "lacks the tensors"),
    "a missing folder": (lambda f: shutil.rmtree(f / "tokenizer_3"), "has no tokenizer_3 folder"),
    "another pipeline's parts": (index(_class_name="LTX2Pipeline"), "needs audio_vae, connectors, vocoder"),
    "sound alone": (index(_class_name="DDPMPipeline", unet=[None, None]), "makes no picture or video from a prompt"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_folder_is_refused_and_its_code_is_not_run(own_sd3, load, fault):
    damage, message = FAULTS[fault]
    add_code(own_sd3)
    damage(own_sd3)
    with pytest.raises(InputError, match=message):
        load(own_sd3)
    assert not (own_sd3 / "ran").exists()


def test_code_that_configs_offer_is_passed_over(own_sd3, saved, load, unpatched):
    add_code(own_sd3)
    index(text_encoder_3=["transformers", "AutoModel"], tokenizer_3=["transformers", "AutoTokenizer"])(own_sd3)
    encoder(auto_map={"AutoModel": "custom.Custom", "AutoConfig": "custom.Custom"})(own_sd3)
    edit_json(own_sd3 / "tokenizer_3/tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Custom"]})
    assert_same(load(own_sd3).generate("a cat", **STEPS).frames, plainly(saved("sd3").plain, **STEPS).frames)
    assert not (own_sd3 / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vae_path": "v.safetensors", "model_id": "x"}, r"model_id \(--model-id\), vae_path \(--vae-path\) cannot"),
        ({"kv_cache_quant": "nvfp4"}, "kv_cache_quant .* cannot be used"),
        ({"vae_precision": "bf16"}, r"\(--vae-precision\) must be fp32"),
        ({"text_encoder_precisions": "fp16"}, r"\(--text-encoder-precisions\) must be fp32"),
        ({"quantization": "int8", "quantization_ignored_layers": "nowhere"}, "has 'nowhere'"),
    ],
)
def test_engine_options_are_refused_by_name(saved, options, message):
    with pytest.raises(InputError, match=message):
        open_pipeline(saved("sd3").folder, engine_options({"dit_precision": "fp32", **options}))


def test_options_for_speed_are_noted_and_tiling_has_its_effect(saved, load, unpatched):
    with pytest.warns(DitfuseWarning, match="--enable-torch-compile, --num-gpus: no effect"):
        pipeline = load(saved("sd3").folder, num_gpus=4, enable_torch_compile=True, warmup=True, vae_tiling=True)
    assert pipeline.degrees.world == 1
    plain = diffusers.DiffusionPipeline.from_pretrained(saved("sd3").folder)
    plain.vae.enable_tiling()
    assert_same(pipeline.generate("a cat", **STEPS).frames, plainly(plain, **STEPS).frames)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving(tmp_path / "hf", monkeypatch) as served:
        yield served


def test_only_the_weights_that_are_used_come_from_the_hub_and_only_after_the_checks(own_sd3, saved, hub, unpatched):
    as_variant(own_sd3, "fp16")
    wanted = {file.relative_to(own_sd3).as_posix() for file in own_sd3.rglob("*.safetensors")}
    for name in ("sd3_medium.safetensors", "transformer/diffusion_pytorch_model.bin", "vae_old/model.safetensors"):
        (own_sd3 / name).parent.mkdir(exist_ok=True)
        (own_sd3 / name).write_bytes(b"large")
    hub.publish("someone/sd3", own_sd3)
    pipeline = open_pipeline("someone/sd3", engine_options({"backend": "diffusers", "dit_precision": "fp32"}))
    request = pipeline.check(["a cat"], **STEPS)
    assert not [name for name in hub.fetched if name.endswith((".safetensors", ".bin"))]
    pipeline.prepare(request)
    assert {name for name in hub.fetched if name.endswith((".safetensors", ".bin"))} == wanted
    assert_same(next(pipeline.run(request)).frames, plainly(saved("sd3").plain, **STEPS).frames)


@pytest.mark.slow
def test_a_modular_index_may_point_to_another_repository(saved, hub, load, unpatched):
    folder = saved("minimax-h3").folder
    hub.publish("someone/weights", folder)
    pointing = (folder / "modular_model_index.json").read_text().replace(str(folder), "someone/weights")
    hub.publish("someone/modular", {"modular_model_index.json": pointing.encode()})
    assert load("someone/modular").model_id == "MiniMaxH3"
    networks = {name.partition("/")[0] for name in hub.fetched if name.endswith(".safetensors")}
    assert networks == {"text_encoder", "transformer", "vae", "audio_vae"}
