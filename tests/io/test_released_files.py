"""Every released folder and single file opens at its real size. All networks are offloaded, so no weight is read."""

import json
import os
import re
import shutil
import warnings

import gguf
import pytest
from PIL import Image

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.io.stored import Stored
from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from ditfuse.pipelines.qwen_image_edit import PREAMBLE_TOKENS
from support import released
from support.checkpoints import edit_json
from support.single_files import hub_cache

pytestmark = [pytest.mark.reference, pytest.mark.slow]

OFFLOADED = {
    "device": "cpu",
    "dit_layerwise_offload": True,
    **{f"{kind}_cpu_offload": True for kind in ("text_encoder", "image_encoder", "vae")},
}
SAME_NAME = (
    *("Wan2.1-T2V-1.3B", "Wan2.1-T2V-14B", "Wan2.1-I2V-14B-480P", "Wan2.1-I2V-14B-720P", "Wan2.1-FLF2V-14B-720P"),
    *("Wan2.2-T2V-A14B", "Wan2.2-I2V-A14B", "Wan2.2-TI2V-5B"),
    *("Qwen-Image", "Z-Image", "Z-Image-Turbo", "FLUX.1-dev", "FLUX.1-schnell", "FLUX.2-dev"),
)
MODEL_IDS = {
    **{name: name for name in SAME_NAME},
    "FastWan2.2-TI2V-5B-FullAttn": "Wan2.2-TI2V-5B",
    "Qwen-Image-2512": "Qwen-Image",
    "FLUX.2-klein-4B": "FLUX.2-klein",
    "FLUX.2-klein-9B": "FLUX.2-klein",
    "FLUX.2-klein-base-9B": "FLUX.2-klein-base",
}
REFUSED = "FastWan2.1-T2V-1.3B"

T2V_14B = "Wan2.1-T2V-14B or Wan2.2-T2V-A14B"
I2V_14B = "Wan2.1-I2V-14B-480P or Wan2.1-I2V-14B-720P"
Z_IMAGE = "Z-Image or Z-Image-Turbo"
KLEIN = "FLUX.2-klein or FLUX.2-klein-base"
# Each one's repository, and the choices that its tensors leave.
TRANSFORMERS = {
    "wan2.1_t2v_1.3B_fp16": ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", None),
    "wan2.1_i2v_14B_fp8_e4m3fn": ("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", I2V_14B),
    "wan2.1-i2v-14b-480p-Q8_0": ("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", I2V_14B),
    "wan2.1_flf2v_720p_14B_fp16": ("Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers", None),
    "wan2.2_ti2v_5B_fp16": ("Wan-AI/Wan2.2-TI2V-5B-Diffusers", None),
    "wan2.2_t2v_high_noise_14B_int8_convrot": ("Wan-AI/Wan2.2-T2V-A14B-Diffusers", T2V_14B),
    "wan2.2_t2v_low_noise_14B_fp8_scaled": ("Wan-AI/Wan2.2-T2V-A14B-Diffusers", T2V_14B),
    "Wan2.2-I2V-A14B-HighNoise-Q4_K_M": ("Wan-AI/Wan2.2-I2V-A14B-Diffusers", None),
    "qwen_image_fp8_e4m3fn": ("Qwen/Qwen-Image", None),
    "qwen_image_fp8mixed_comfy_quant": ("Qwen/Qwen-Image", None),
    "qwen_image_int8_convrot": ("Qwen/Qwen-Image", None),
    "qwen-image-Q3_K_M": ("Qwen/Qwen-Image", None),
    "z_image_turbo_bf16": ("Tongyi-MAI/Z-Image-Turbo", Z_IMAGE),
    "z_image_turbo_fp8_scaled_KJ": ("Tongyi-MAI/Z-Image-Turbo", Z_IMAGE),
    "z_image_turbo-Q5_K_M": ("Tongyi-MAI/Z-Image-Turbo", Z_IMAGE),
    "flux1-dev": ("black-forest-labs/FLUX.1-dev", None),
    "flux1-dev-Q4_K_S": ("black-forest-labs/FLUX.1-dev", None),
    "flux1-dev-fp8_all_in_one": ("black-forest-labs/FLUX.1-dev", None),
    "flux_dev_fp8_scaled": ("black-forest-labs/FLUX.1-dev", None),
    "flux2_dev_fp8mixed": ("black-forest-labs/FLUX.2-dev", None),
    "flux-2-klein-4b-fp8": ("black-forest-labs/FLUX.2-klein-4B", KLEIN),
    "flux-2-klein-4b-Q4_0_orig_shape": ("black-forest-labs/FLUX.2-klein-4B", KLEIN),
    "flux-2-klein-9b": ("black-forest-labs/FLUX.2-klein-9B", KLEIN),
}
OTHER_PARTS = (
    *("ae", "flux2-vae", "qwen_image_vae", "wan_2.1_vae", "wan2.2_vae"),
    *("umt5_xxl_fp8_e4m3fn_scaled", "t5xxl_fp16", "clip_l", "qwen_3_4b", "qwen_2.5_vl_7b_fp8_scaled"),
)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return released.stand_ins(tmp_path_factory.mktemp("released"))


@pytest.fixture(autouse=True)
def _no_weight_is_read(monkeypatch):
    """Scales and descriptions are."""
    read_bytes = Stored.read_bytes

    def read_small(stored, target, skip=0):
        assert stored.nbytes < 2**17, f"{stored.shape} was read from {stored.file}"
        return read_bytes(stored, target, skip)

    monkeypatch.setattr(Stored, "read_bytes", read_small)


def written(stand_ins, name):
    """ComfyUI's descriptions of int8 layers are values, which the metadata has no place for."""
    item = stand_ins.item("files", name)
    path = stand_ins.file(name, item)
    if name.endswith("int8_convrot"):
        released.fill(path, ".comfy_quant", b'{"format":"int8_tensorwise","convrot":true}')
    return path, item


def opened(*folder, **engine):
    """Its model id, the files of its parts, and the notes."""
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", DitfuseWarning)
        with ditfuse.load(*folder, **OFFLOADED, **engine) as pipeline:
            files = {part.spec.name: str(part.weights[0].pieces[0].file) for part in pipeline.weights}
            return pipeline.model_id, files, "\n".join(str(note.message) for note in notes)


def test_every_item_is_listed_here(stand_ins):
    assert stand_ins.names("pipelines") == sorted([*MODEL_IDS, REFUSED])
    assert stand_ins.names("files") == sorted([*TRANSFORMERS, *OTHER_PARTS])


@pytest.mark.parametrize("name", MODEL_IDS)
def test_a_folder(stand_ins, name):
    assert opened(stand_ins.pipeline(name))[0] == MODEL_IDS[name]


def test_fine_tunes_have_their_own_defaults(stand_ins):
    with ditfuse.load(stand_ins.pipeline("FastWan2.2-TI2V-5B-FullAttn"), **OFFLOADED) as pipeline:
        assert pipeline.defaults.dmd_denoising_steps == (1000, 757, 522)
    assert opened(stand_ins.pipeline("Qwen-Image-2512"), model_id="Qwen-Image-2512")[0] == "Qwen-Image-2512"


@pytest.mark.parametrize(
    ("kind", "switches", "model_id"),
    [
        ("QwenImageEditPipeline", {}, "Qwen-Image-Edit"),
        ("QwenImageEditPlusPipeline", {}, "Qwen-Image-Edit-2509"),
        ("QwenImageEditPlusPipeline", {"zero_cond_t": True}, "Qwen-Image-Edit-2511"),
        ("FluxKontextPipeline", {}, "FLUX.1-Kontext-dev"),
    ],
)
def test_an_editors_folder(stand_ins, tmp_path, kind, switches, model_id):
    """It is its base's with another class, and for Qwen's a processor."""
    base = stand_ins.pipeline("FLUX.1-dev" if "Flux" in kind else "Qwen-Image")
    folder = shutil.copytree(base, tmp_path / "editor", copy_function=_copy_or_link)
    edit_json(folder / "model_index.json", _class_name=kind)
    edit_json(folder / "transformer/config.json", **switches)
    if "Qwen" in kind:
        shutil.copytree(folder / "tokenizer", folder / "processor")
        sizes = {"min_pixels": 3136, "max_pixels": 12845056, "patch_size": 14, "merge_size": 2}
        (folder / "processor/preprocessor_config.json").write_text(json.dumps(sizes))
    found, _, notes = opened(folder)
    assert (found, notes) == (model_id, "")
    if "Qwen" in kind:
        pipeline = open_pipeline(folder, EngineOptions())
        ((tokens, _),) = pipeline.family.tokenize_all(["x"], pipeline.check(["x"], image_path=Image.new("RGB", (9, 9))))
        read = pipeline.family.tokenizer.backend.decode(tokens.ids[PREAMBLE_TOKENS:], skip_special_tokens=False)
        label, count = ("Picture 1: ", 14 * 14) if "Plus" in kind else ("", 37 * 37)
        image = f"{label}<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>"
        assert read == f"{image}x<|im_end|>\n<|im_start|>assistant\n"


def _copy_or_link(source, target):
    return os.symlink(source, target) if source.endswith(".safetensors") else shutil.copy(source, target)


def test_trained_gates_are_refused_by_name(stand_ins):
    with pytest.raises(InputError, match="sparse-attention gates"):
        opened(stand_ins.pipeline(REFUSED))


@pytest.mark.parametrize("name", [*OTHER_PARTS, "wan2.1_flf2v_720p_14B_fp16", "wan2.2_t2v_low_noise_14B_fp8_scaled"])
def test_a_file_over_a_folder(stand_ins, name):
    path, item = written(stand_ins, name)
    model_id, files, _ = opened(stand_ins.pipeline(item["base"], (item["role"],)), **{f"{item['role']}_path": path})
    assert model_id == ("Wan2.1-FLF2V-14B-720P" if "flf2v" in name else MODEL_IDS[item["base"]])
    assert files[item["role"]] == path


def test_a_mistral_without_its_last_layers(stand_ins):
    whole = stand_ins.item("components", "mistral-small-24b")["tensors"]
    kept = {key: entry for key, entry in whole.items() if not re.search(r"layers\.3\d|model\.norm|lm_head", key)}
    tensors = {key.removeprefix("language_model."): entry for key, entry in kept.items()}
    path = stand_ins.file("mistral_3_small_flux2", {"tensors": tensors | {"tekken_model": ["U8", [19_000_000]]}})
    assert opened(stand_ins.pipeline("FLUX.2-dev"), text_encoder_path=path)[1]["text_encoder"] == path


@pytest.mark.parametrize(
    ("component", "architecture", "base"),
    [("umt5-xxl", "T5ENCODER", "Wan2.1-T2V-1.3B"), ("qwen3-8b", "QWEN3", "FLUX.2-klein-9B")],
)
def test_a_text_encoder_as_a_gguf(stand_ins, component, architecture, base):
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], 40), {}
    for key, (_, shape) in stand_ins.item("components", component)["tensors"].items():
        tensors[names.get_name(key, (".weight",))] = ["Q6_K" if len(shape) == 2 and shape[0] > 32 else "F32", shape]
    path = stand_ins.file(component, {"format": "gguf", "arch": architecture.lower(), "tensors": tensors})
    assert opened(stand_ins.pipeline(base), text_encoder_path=path)[1]["text_encoder"] == path


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_a_transformer_alone(stand_ins, tmp_path, monkeypatch, name):
    (path, _), (repository, choices) = written(stand_ins, name), TRANSFORMERS[name]
    base = re.sub("-[Dd]iffusers", "", repository.partition("/")[2])
    supplied = ("transformer", "vae", "text_encoder", "text_encoder_2") if "all_in_one" in name else ("transformer",)
    hub_cache(tmp_path, monkeypatch)(repository, stand_ins.pipeline(base, supplied))
    if choices:
        with pytest.raises(InputError, match=f" is {choices}, which have the same tensors"):
            opened(transformer_path=path)
    model_id, files, notes = opened(transformer_path=path, model_id=MODEL_IDS[base] if choices else None)
    assert model_id == MODEL_IDS[base] and f"; {repository} supplies" in notes
    assert {part for part, file in files.items() if file == path} == set(supplied)


@pytest.mark.parametrize(
    ("name", "base", "part", "message"),
    [
        ("t5xxl_fp16", "Wan2.1-T2V-1.3B", "text_encoder", "a T5 encoder of width 4096 .* a UMT5 encoder of width 4096"),
        ("clip_l", "FLUX.1-dev", "text_encoder_2", "a CLIP text encoder of width 768 .* a T5 encoder of width 4096"),
        ("qwen_3_4b", "FLUX.2-klein-9B", "text_encoder", "of width 2560; .* a Qwen3 language model of width 4096"),
        ("wan_2.1_vae", "Wan2.2-TI2V-5B", "vae", "of 16 latent channels; .* of 48 latent channels"),
    ],
)
def test_the_usual_mix_ups(stand_ins, name, base, part, message):
    with pytest.raises(InputError, match=message):
        opened(stand_ins.pipeline(base), **{f"{part}_path": written(stand_ins, name)[0]})
