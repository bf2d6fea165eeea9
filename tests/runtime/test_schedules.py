"""The timesteps that a transformer gets, and the options that choose them."""

import itertools
import json
import math
import re
import shlex
import shutil
import warnings
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.cli import main
from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from ditfuse.runtime.sampling import Denoiser
from support import ming, released
from support.checkpoints import edit_json
from support.families import FAMILIES, assert_parity, guided_request, run_diffusers
from support.systems import LONGLIVE, MOVA

DOC = Path(__file__).parents[2] / "docs/schedules.md"
SCHEDULER = "scheduler/scheduler_config.json"
SHIFT_5 = [1000, 937.5, 833.333, 625]
# The family, each step's timestep and transformer, and whether the solver is Euler. The numbers are what the authors'
# schedulers give: ModelTC's Qwen-Image-Lightning, Wan2.2-Lightning and LightX2V, and FastVideo.
RECIPES = {
    "Qwen-Image Lightning": ("qwen-image", [1000, 900, 750, 500], ["transformer"] * 4, True),
    "Wan2.2 Lightning": ("wan2.2-t2v", SHIFT_5, ["transformer"] * 2 + ["transformer_2"] * 2, True),
    "lightx2v": ("wan2.1-t2v", SHIFT_5, ["transformer"] * 4, True),
    "FastWan": ("wan2.2-ti2v", [1000, 757, 522], ["transformer"] * 3, False),
}
OWN_REQUESTS = {"mova": MOVA, "longlive": LONGLIVE, "ming": ming.REQUEST}


def opened(folder, **engine):
    return open_pipeline(folder, EngineOptions(device="cpu", **engine))


def timesteps(pipeline, **given):
    """And the notes."""
    if "image_path" in pipeline.family.own_options and pipeline.defaults.num_frames > 1:
        given["image_path"] = MOVA["image_path"]
        given["height"], given["width"] = pipeline.defaults.height, pipeline.defaults.width
    if "last_image_path" in pipeline.family.own_options:
        given["last_image_path"] = MOVA["image_path"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options = pipeline.check(["cat"], **given).options
    notes = [str(note.message) for note in caught if note.category is DitfuseWarning]
    return pipeline.family.scheduler(options).timesteps.tolist(), notes


def shifted(sigmas, shift):
    return [1000 * shift * sigma / (1 + (shift - 1) * sigma) for sigma in sigmas]


def loaded(tiny, name):
    engine = {"transformer_path": tiny(name) / "longlive.pt"} if name == "longlive" else {}
    request = OWN_REQUESTS.get(name) or guided_request(name)
    return ditfuse.load(tiny(name), dit_precision="fp32", device="cpu", **engine), request


@pytest.fixture
def passes(monkeypatch):
    """Each prediction's timestep, stage, latents and velocity."""
    seen, velocity = [], Denoiser.velocity

    def watched(self, latents, step, may_skip):
        result = velocity(self, latents, step, may_skip)
        seen.append((float(self._timesteps[step]), self.stage, latents["visual"], result["visual"]))
        return result

    monkeypatch.setattr(Denoiser, "velocity", watched)
    return seen


@pytest.mark.parametrize("title", RECIPES)
def test_a_documented_recipe_gives_the_authors_steps(tiny, tmp_path, passes, title):
    name, expected, transformers, is_euler = RECIPES[title]
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    if title == "Wan2.2 Lightning":
        edit_json(folder / "model_index.json", boundary_ratio=0.875)
    if title == "FastWan":
        edit_json(folder / "model_index.json", _class_name="WanDMDPipeline")
    layer, width = ("transformer_blocks.0.attn.to_q", 48) if name == "qwen-image" else ("blocks.0.self_attn.q", 60)
    lora = {f"{layer}.lora_down.weight": torch.randn(2, width), f"{layer}.lora_up.weight": torch.randn(width, 2) / 9}
    save_file(lora, tmp_path / "lora.safetensors")

    command = re.search(rf"### {title}\n.*?```sh\nditfuse (.*?)```", DOC.read_text(), re.DOTALL)[1]
    command = re.sub(r"\S*\{high,low\}\S*", "high.safetensors low.safetensors", command.replace("\\\n", ""))
    words = [str(tmp_path / "lora.safetensors") if w.endswith(".safetensors") else w for w in shlex.split(command)]
    words[words.index("--model-path") + 1] = str(folder)
    size = ["--height", "32", "--width", "32", "--num-frames", "1"]
    assert main([*words, *size, "--device", "cpu", "--no-save-output"]) == 0

    assert [timestep for timestep, *_ in passes] == pytest.approx(expected, abs=1e-3)
    assert [(stage.components[0].name, stage.guidance) for _, stage, *_ in passes] == [(t, None) for t in transformers]
    for (now, _, latents, velocity), (then, _, following, _) in itertools.pairwise(passes):
        assert torch.allclose(following, latents + (then - now) / 1000 * velocity, atol=1e-5) == is_euler


@pytest.mark.parametrize(
    ("name", "model_id", "own", "shift"),
    [
        ("wan2.1-t2v", None, 3, 3),
        ("wan2.1-t2v", "Wan2.1-T2V-14B", 3, 5),
        ("wan2.1-t2v", "Wan2.1-T2V-14B", 8, 8),
        ("wan2.1-i2v", None, 3, 3),
        ("wan2.1-i2v", None, 16, 16),
        ("wan2.1-i2v", "Wan2.1-I2V-14B-720P", 3, 5),
        ("wan2.1-i2v", "Wan2.1-I2V-14B-480P", 5, 3),
        ("wan2.2-t2v", None, 3, 12),
        ("wan2.2-t2v", None, 5, 5),
        ("wan2.2-i2v", None, 3, 5),
        ("wan2.2-i2v", None, 7, 7),
    ],
)
def test_wan_has_its_authors_shift_unless_the_folder_has_its_own(tiny, tmp_path, name, model_id, own, shift):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    edit_json(folder / SCHEDULER, flow_shift=own)
    pipeline, sigmas = opened(folder, model_id=model_id), [1, 0.5005]
    steps, notes = timesteps(pipeline, num_inference_steps=2)
    assert steps[1] == int(shifted(sigmas, shift)[1])
    assert [f"--flow-shift {own} gives" in note for note in notes] == [True] * (own != shift)
    assert timesteps(pipeline, num_inference_steps=2, flow_shift=own) == ([999, int(shifted(sigmas, own)[1])], [])
    assert timesteps(pipeline, dmd_denoising_steps=[900, 400]) == ([900, 400], [])


@pytest.mark.parametrize(("name", "other"), [("flux.1-dev", "flux.1-schnell"), ("z-image", "z-image-turbo")])
@pytest.mark.parametrize("way", [1, -1])
def test_the_schedule_follows_the_variant(tiny, name, other, way):
    name, other = (name, other)[::way]
    file = tiny(name) / "transformer/diffusion_pytorch_model.safetensors"
    model_id = None if name.startswith("flux") else FAMILIES[name].model_id  # Z-Image's tensors are alike.
    expected, no_notes = timesteps(opened(tiny(name)))
    steps, notes = timesteps(opened(tiny(other), transformer_path=str(file), model_id=model_id))
    assert steps == expected
    assert not no_notes and "its authors' shift" in notes[0]
    assert steps != timesteps(opened(tiny(other)), num_inference_steps=len(steps))[0]


@pytest.mark.reference
@pytest.mark.slow
def test_released_folders_have_their_authors_shifts(tmp_path):
    stand_ins = released.stand_ins(tmp_path)
    shifts = {name: stand_ins.item("pipelines", name).get("authors_shift") for name in stand_ins.names("pipelines")}
    high_noise_steps = {"Wan2.2-T2V-A14B": 26, "Wan2.2-I2V-A14B": 15}
    assert all(shifts[name] for name in high_noise_steps)
    for name in filter(shifts.get, shifts):
        pipeline = opened(stand_ins.pipeline(name))
        steps, _ = timesteps(pipeline)
        authors = shifted([0.999 * (1 - step / len(steps)) for step in range(len(steps))], shifts[name])
        assert steps == pytest.approx(authors, abs=8), name
        if name in high_noise_steps:
            assert sum(step >= 1000 * pipeline.defaults.boundary_ratio for step in steps) == high_noise_steps[name]


@pytest.mark.parametrize("name", ["wan2.1-t2v", "qwen-image", "z-image", "flux.1-dev", "mova", "longlive", "ming"])
def test_every_family_follows_the_solver_and_the_sigmas(tiny, passes, name):
    pipeline, request = loaded(tiny, name)
    request = {**request, "num_inference_steps": None, "sigmas": "0.9, 0.6, 0.3", "flow_shift": 2}
    results = []
    for solver, tolerance in (("euler", 1e-3), ("lcm", 1e-3), ("unipc", 1), (None, 1)):
        passes.clear()
        output = pipeline.generate("cat", scheduler=solver, **request)
        assert [timestep for timestep, *_ in passes[:3]] == pytest.approx(shifted([0.9, 0.6, 0.3], 2), abs=tolerance)
        recorded = [output.settings.get(key) for key in ("scheduler", "sigmas", "flow_shift", "num_inference_steps")]
        assert recorded == [solver, (0.9, 0.6, 0.3), 2, 3]
        results.append(output.latents)
    own = 2 if name in ("wan2.1-t2v", "longlive") else 0
    assert [torch.equal(results[3], other) for other in results[:3]] == [number == own for number in range(3)]


@pytest.mark.parametrize("name", ["wan2.1-t2v", "qwen-image", "z-image", "flux.2-dev", "mova", "longlive", "ming"])
def test_another_solver_keeps_the_shift(tiny, name):
    pipeline = opened(tiny(name), model_id="longlive" if name == "longlive" else None)
    own, _ = timesteps(pipeline, sigmas=[1, 0.75, 0.5, 0.25])
    for solver in ("euler", "unipc", "lcm"):
        if (name, solver) != ("ming", "euler"):  # That one ends at 0.
            assert timesteps(pipeline, scheduler=solver, num_inference_steps=4)[0] == pytest.approx(own, abs=2.01)
    assert abs(own[2] - 500) > 40, "it must have a shift to keep"


@pytest.mark.parametrize("name", ["qwen-image", "z-image", "flux.1-dev", "flux.2-klein"])
def test_sigmas_mean_what_they_do_in_diffusers(tiny, name):
    assert_parity(tiny(name), "cat", sigmas=[1.0, 0.8, 0.3], **guided_request(name))


def test_unipc_on_a_picture_model_equals_diffusers(tiny):
    def use_unipc(pipeline):
        flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
        pipeline.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipeline.scheduler.config, **flow)
        set_timesteps = pipeline.scheduler.set_timesteps
        pipeline.scheduler.set_timesteps = lambda sigmas, **rest: set_timesteps(sigmas=np.array(sigmas), **rest)

    request = {**guided_request("qwen-image"), "num_inference_steps": 4}
    expected, _ = run_diffusers(tiny("qwen-image"), "cat", 7, edit=use_unipc, **request)
    output = loaded(tiny, "qwen-image")[0].generate("cat", seed=7, scheduler="unipc", **request)
    torch.testing.assert_close(output.latents, expected[-1], rtol=0, atol=1e-4)


def test_sigmas_as_people_write_them(tiny):
    pipeline, expected = opened(tiny("z-image")), shifted([1, 0.5], 6)
    for sigmas in ("1,0.5", "[1.0, 0.5]", ["1", ".5"], ["1,", "0.5"], np.array([1, 0.5]), torch.tensor([1, 0.5])):
        assert timesteps(pipeline, sigmas=sigmas) == (pytest.approx(expected), [])
    steps, notes = timesteps(pipeline, sigmas=[1, 0.5, 0])
    assert steps == pytest.approx(expected) and "--flow-shift 1" in notes[0]
    assert timesteps(pipeline, sigmas=[1, 0.5, 0], flow_shift=1, num_inference_steps=2) == ([1000, 500], [])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"sigmas": [0.5, 1]}, "falling noise levels"),
        ({"sigmas": [1, 1]}, "falling noise levels"),
        ({"sigmas": [0]}, "falling noise levels"),
        ({"sigmas": []}, "falling noise levels"),
        ({"sigmas": [1000, 750]}, "from 0 to 1"),
        ({"sigmas": [math.nan]}, "from 0 to 1"),
        ({"sigmas": [1, 0.5], "num_inference_steps": 3}, "lists 2 steps"),
        ({"scheduler": "ddim"}, "one of euler, unipc, lcm"),
        ({"scheduler": "euler", "dmd_denoising_steps": [900]}, "give no --scheduler"),
        ({"sigmas": [1], "dmd_denoising_steps": [900]}, "give no --sigmas"),
    ],
)
def test_refusals(tiny_wan, given, message):
    with pytest.raises(InputError, match=message):
        opened(tiny_wan).check(["cat"], **given)


def test_a_scheduler_that_diffusers_lacks_can_be_replaced(own_wan):
    edit_json(own_wan / SCHEDULER, _class_name="FlowUniPCMultistepScheduler")
    with pytest.raises(InputError, match="choose a --scheduler"):
        timesteps(opened(own_wan))
    assert timesteps(opened(own_wan), scheduler="euler", num_inference_steps=2)[0] == [1000, 750]


@pytest.mark.parametrize("model_id", [None, "FastVideo/FastWan2.2-TI2V-5B-FullAttn-Diffusers"])
def test_fastwan_has_its_own_defaults(tiny, tmp_path, model_id):
    folder = shutil.copytree(tiny("wan2.2-ti2v"), tmp_path / "model")
    edit_json(folder / "model_index.json", _class_name="WanPipeline" if model_id else "WanDMDPipeline")
    pipeline = opened(folder, model_id=model_id)
    options = pipeline.check(["cat"], num_inference_steps=3).options
    assert (pipeline.model_id, options.num_frames, options.guidance_scale) == (
        "Fast" * bool(model_id) + "Wan2.2-TI2V-5B",
        121,
        1,
    )
    assert pipeline.check(["cat"], sigmas=[1, 0.5]).options.scheduler == "lcm"
    assert opened(folder, model_id="Wan2.2-TI2V-5B").defaults.dmd_denoising_steps is None
    assert timesteps(pipeline) == ([1000, 757, 522], [])
    assert timesteps(pipeline, scheduler="lcm", num_inference_steps=4, flow_shift=5)[0] == pytest.approx(SHIFT_5)
    with pytest.raises(InputError, match="replace this model's own with --scheduler lcm"):
        pipeline.check(["cat"], num_inference_steps=4)


@pytest.mark.parametrize("model_id", ["FastWan2.1-T2V-1.3B", "FastVideo/FastWan2.1-T2V-14B-480P-Diffusers"])
def test_fastwan_21_has_its_own_size(tiny_wan, model_id):
    usual = opened(tiny_wan, model_id=model_id).defaults
    assert (usual.width, usual.height, usual.num_frames, usual.dmd_denoising_steps) == (832, 480, 61, (1000, 757, 522))


def test_schedules_that_unipc_cannot_follow_are_refused(tiny):
    with pytest.raises(InputError, match="no schedule of 1 step"):
        timesteps(opened(tiny("qwen-image")), scheduler="unipc", num_inference_steps=1)
    for given in ({"sigmas": [1, 0.9999, 0.5], "flow_shift": 100}, {"sigmas": [1, 0.5, 1e-50]}):
        with pytest.raises(InputError, match="too close together"):
            timesteps(opened(tiny("wan2.1-t2v")), **given)
    assert len(timesteps(opened(tiny("wan2.1-t2v")), num_inference_steps=1000, flow_shift=100)[0]) == 1000


def test_sigmas_that_are_stretched_get_a_note(tiny):
    steps, notes = timesteps(opened(tiny("qwen-image")), sigmas=[1, 0.5])
    assert steps == pytest.approx([1000, 20]) and "stretches --sigmas to end at 0.02" in notes[0]
    assert timesteps(opened(tiny("qwen-image")), sigmas=[1, 0.5], flow_shift=1) == ([1000, 500], [])


def test_trained_gates_are_refused_by_name(tiny, tmp_path):
    tensors = load_file(tiny("wan2.1-t2v") / "transformer/diffusion_pytorch_model.safetensors")
    save_file(tensors | {"blocks.0.to_gate_compress.weight": torch.ones(60, 60)}, tmp_path / "fast.safetensors")
    with pytest.raises(InputError, match="sparse-attention gates"):
        ditfuse.load(tiny("wan2.1-t2v"), transformer_path=tmp_path / "fast.safetensors")


def test_qwen_image_2512_has_its_own_negative_prompt(tiny):
    assert opened(tiny("qwen-image")).defaults.negative_prompt == " "
    assert opened(tiny("qwen-image"), model_id="Qwen/Qwen-Image-2512").defaults.negative_prompt.startswith("低分辨率")


@pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")
def test_a_longlive_folder_equals_its_file(tiny, tmp_path):
    folder = shutil.copytree(tiny("longlive"), tmp_path / "model")
    weights = torch.load(folder / "longlive.pt")["generator"]
    save_file(weights, folder / "transformer/diffusion_pytorch_model.safetensors")
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "LongLive2Pipeline"}))
    edit_json(folder / "transformer/config.json", _class_name="LongLive2Transformer3DModel")
    output = ditfuse.load(folder, dit_precision="fp32", device="cpu").generate("cat", **LONGLIVE)
    assert torch.equal(output.latents, loaded(tiny, "longlive")[0].generate("cat", **LONGLIVE).latents)


def test_flux_pads_t5_to_the_length_asked_for(tiny):
    request = FAMILIES["flux.1-schnell"].request
    expected, _ = run_diffusers(tiny("flux.1-schnell"), "cat", 42, max_sequence_length=256, **request)
    output = ditfuse.load(tiny("flux.1-schnell"), dit_precision="fp32", max_sequence_length=256).generate(
        "cat", **request
    )
    torch.testing.assert_close(output.latents, expected[-1], rtol=0, atol=1e-4)
    with pytest.raises(InputError, match="max_sequence_length"):
        opened(tiny("z-image"), max_sequence_length=256)
