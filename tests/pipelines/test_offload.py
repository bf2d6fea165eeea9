"""Wherever the weights wait, the result has the same bits."""

import os
import pickle
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ditfuse
from ditfuse import InputError
from ditfuse.io.weights import Weight
from ditfuse.pipelines import open_pipeline
from ditfuse.runtime import devices, memory, placement
from ditfuse.runtime.options import EngineOptions, updated
from support.checkpoints import TINY_DIT, save_wan
from support.families import DISTINCT, FAMILIES, guided_request
from support.loras import save_lora
from support.single_files import respelled
from support.systems import LONGLIVE, MOVA

QUICK = {"height": 16, "width": 32, "num_frames": 1, "num_inference_steps": 2}


@pytest.mark.slow
def test_every_family_in_every_mode_on_a_device_that_refuses_strays(tiny, tmp_path):
    jobs = []
    for name in DISTINCT:
        lora = save_lora(tiny(name), tmp_path / f"{name}.safetensors")
        request = {**guided_request(name), "height": 32, "width": 32, "num_inference_steps": 2 + (name == "wan2.2-t2v")}
        jobs.append((tiny(name), {"lora_path": lora}, request | {"num_frames": 5 if "ti2v" in name else 1}))
    jobs.append((tiny("mova"), {}, {**MOVA, "height": 16, "width": 16, "num_frames": 5, "guidance_scale": 1}))
    causal = {"transformer_path": tiny("longlive") / "longlive.pt", "kv_cache_quant": "nvfp4"}
    jobs.append((tiny("longlive"), causal, {**LONGLIVE, "width": 32, "shot_durations": [1, 1]}))
    jobs.append((tiny("ming"), {}, {"height": 16, "width": 16, "num_inference_steps": 2}))
    script = Path(__file__).with_name("offload_on_a_stand_in.py")
    environment = {**os.environ, "PYTHONPATH": str(script.parents[1]), "OMP_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, script], input=pickle.dumps(jobs), capture_output=True, env=environment)
    assert result.stdout.endswith(b"all equal\n"), (result.stdout + result.stderr).decode()


@pytest.mark.parametrize("name", FAMILIES)
def test_every_tensor_has_a_unit_and_leaves_with_it(tiny, name):
    pipeline = ditfuse.load(tiny(name), dit_cpu_offload=False)
    assert not any(t.is_meta for c in pipeline.components for t in c.module.state_dict().values())
    pipeline.close()
    assert all(t.is_meta for c in pipeline.components for t in c.module.state_dict().values())


@pytest.fixture(scope="module")
def unlike_blocks(tmp_path_factory):
    """Four blocks: in fp32, fp8, bf16, and one whose own layers are mixed."""
    folder = save_wan(tmp_path_factory.mktemp("deep"), {**TINY_DIT, "num_layers": 4})
    stored = respelled(ditfuse.load(folder, dit_precision="fp32").dit.load())
    for key in (key for key, tensor in stored.items() if tensor.ndim == 2):
        if key.startswith(("blocks.1.", "blocks.3.self_attn.k")):
            stored[key] = stored[key].to(torch.float8_e4m3fn)
        elif key.startswith("blocks.2."):
            stored[key] = stored[key].bfloat16()
    save_file(stored, folder / "mixed.safetensors")
    return {"model_path": folder, "transformer_path": folder / "mixed.safetensors"}


def test_unlike_blocks_with_slow_copies_and_errors(unlike_blocks, monkeypatch):
    expected = ditfuse.load(**unlike_blocks).generate("cat", **QUICK).latents
    pipeline, fill, faults = ditfuse.load(**unlike_blocks, dit_layerwise_offload=True), placement.Unit.fill, []

    def slow_fill(unit, buffer):
        buffer.fill_(255)
        time.sleep(0.005)
        if faults and unit is pipeline.dit._units[-1]:
            raise faults.pop()
        return fill(unit, buffer)

    monkeypatch.setattr(placement.Unit, "fill", slow_fill)
    assert torch.equal(pipeline.generate("cat", **QUICK).latents, expected)
    hook = pipeline.dit.module.blocks[2].ffn.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pipeline.generate("cat", **QUICK)
    hook.remove()
    faults.append(OSError("the disk went away"))
    with pytest.raises(OSError, match="went away"):
        pipeline.generate("cat", **QUICK)
    assert all(parameter.is_meta for parameter in pipeline.dit.module.parameters())
    assert torch.equal(pipeline.generate("cat", **QUICK).latents, expected)


def test_one_block_is_lent_at_a_time_from_two_aligned_buffers(unlike_blocks):
    pipeline, lent, buffers = ditfuse.load(**unlike_blocks, dit_layerwise_offload=True), set(), set()
    blocks = pipeline.dit.module.blocks

    def look(ffn, *_):
        lent.add(sum(not block.modulation.is_meta for block in blocks))
        buffers.add(ffn.up.weight.untyped_storage().data_ptr())
        assert all(parameter.data_ptr() % 64 == 0 for parameter in ffn.parameters())

    for block in blocks:
        block.ffn.register_forward_hook(look)
    pipeline.generate("cat", **QUICK)
    assert (lent, len(buffers)) == ({1}, 2)


@pytest.mark.parametrize("offload", ["dit_layerwise_offload", "dit_cpu_offload"])
def test_two_experts_with_a_lora_set_before_or_after(tiny, tmp_path, offload):
    folder, options = tiny("wan2.2-t2v"), {**QUICK, "num_inference_steps": 3}
    lora, resident = save_lora(folder, tmp_path / "lora.safetensors"), ditfuse.load(folder, dit_cpu_offload=False)
    plain = resident.generate("cat", **options).latents
    resident.set_lora(lora)
    adapted, pipeline = (
        resident.generate("cat", **options).latents,
        ditfuse.load(folder, lora_path=lora, **{offload: True}),
    )
    for expected, then in ((adapted, lora), (adapted, None), (plain, lora), (adapted, None)):
        assert torch.equal(pipeline.generate("cat", **options).latents, expected)
        pipeline.set_lora(then)
    assert not torch.equal(plain, adapted)


@pytest.mark.parametrize("name", ["wan2.1-i2v", "flux.1-dev", "z-image"])
@pytest.mark.parametrize("mode", ["whole", "layerwise"])
def test_encoders_are_gone_before_sampling(tiny, name, mode):
    options, pipeline, present = guided_request(name), ditfuse.load(tiny(name)), []
    expected, encoders = pipeline.generate("cat", **options), [c for c in pipeline.components if "encoder" in c.role]
    for encoder in encoders:
        encoder.release()
        encoder.placement = encoder.placement._replace(mode=mode)

    def look(*_):
        present.extend(not p.is_meta for encoder in encoders for p in encoder.module.parameters())

    assert np.array_equal(pipeline.generate("cat", on_step=look, **options).frames, expected.frames)
    assert present and not any(present)


GIB = 2**30
# The bytes of the rest, the vocabulary and each block, as Wan2.1 1.3B has them.
REAL_SIZES = {"transformer": (GIB // 10, 0, [GIB // 11] * 30), "vae": (GIB // 2, 0, [])}
REAL_SIZES["text_encoder"] = (0, 2 * GIB, [GIB // 3] * 24)


def planned(folder, monkeypatch, free, host=64 * GIB, **flags):
    pipeline = open_pipeline(folder, engine := updated(EngineOptions(), flags))
    monkeypatch.setattr(type(pipeline.dit), "sizes", property(lambda component: REAL_SIZES[component.name]))
    monkeypatch.setattr(devices, "free_device_bytes", lambda _: free)
    monkeypatch.setattr(devices, "free_host_bytes", lambda: host)
    for component in pipeline.components:
        component.device = torch.device("cuda", 0)
    line = memory.plan(pipeline.components, engine, {"dit": 3 * GIB // 2, "vae": 7 * GIB}, certain=True)
    return line, [component.placement for component in pipeline.components]


@pytest.mark.parametrize(
    ("free", "flags", "modes"),
    [
        (80, {}, "resident resident whole"),
        (80, {"text_encoder_cpu_offload": False}, "resident resident resident"),
        (11, {}, "resident resident layerwise"),
        (9, {}, "whole resident whole"),
        (80, {"max_memory": "9GiB"}, "whole resident whole"),
        (3, {}, "layerwise resident layerwise"),
        (80, {"dit_layerwise_offload": True, "vae_cpu_offload": True}, "layerwise whole whole"),
    ],
)
def test_the_plan_offloads_no_more_than_it_must(tiny_wan, monkeypatch, free, flags, modes):
    assert " ".join(place.mode for place in planned(tiny_wan, monkeypatch, free * GIB, **flags)[1]) == modes


def test_short_ram_goes_to_the_dit_and_the_rest_streams_from_disk(tiny_wan, monkeypatch):
    line, (dit, _, encoder) = planned(tiny_wan, monkeypatch, 3 * GIB, host=8 * GIB)
    assert (dit.pinned, encoder.in_host_memory) == (True, False)
    assert line == (
        "3.0 GiB on cuda:0: transformer 2.8 GiB layer by layer from RAM, vae 512.0 MiB resident, "
        "text_encoder 10.0 GiB layer by layer from disk"
    )


def test_if_nothing_fits_it_is_said_before_loading(tiny_wan, monkeypatch):
    monkeypatch.setattr(Weight, "read_into", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(InputError, match=r"nothing fits: .* 1\.0 KiB is what --max-memory allows"):
        ditfuse.load(tiny_wan, max_memory="1KiB")
    with pytest.raises(InputError, match=r"the dit stage needs 3\.6 GiB, and 3\.0 GiB is what cuda:0 has free"):
        planned(tiny_wan, monkeypatch, 3 * GIB, dit_layerwise_offload=False)


@pytest.mark.parametrize(("given", "meant"), [("12GB", 12e9), ("1.5 GiB", 1.5 * GIB), (24, 24 * GIB), (10**6, 10**6)])
def test_amounts_of_memory(given, meant):
    assert updated(EngineOptions(), {"max_memory": given}).max_memory == meant
