"""Wherever the weights wait, the result has the same bits."""

import os
import pickle
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ditfuse
from ditfuse.io.stored import Stored
from ditfuse.runtime import offload
from ditfuse.runtime.component import Placement
from support.checkpoints import TINY_DIT, save_wan
from support.families import DISTINCT, FAMILIES, guided_request
from support.inside import dit_of, place_encoders
from support.loras import save_lora
from support.single_files import copied, respelled, same_weights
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
    assert not any(t.is_meta for c in pipeline.weights for t in c.module.state_dict().values())
    pipeline.close()
    assert all(t.is_meta for c in pipeline.weights for t in c.module.state_dict().values())


@pytest.fixture(scope="module")
def unlike_blocks(tmp_path_factory):
    """Four blocks: in fp32, fp8, bf16, and one whose own layers are mixed."""
    folder = save_wan(tmp_path_factory.mktemp("deep"), {**TINY_DIT, "num_layers": 4})
    stored = respelled(dit_of(ditfuse.load(folder, dit_precision="fp32")).load())
    for key in (key for key, tensor in stored.items() if tensor.ndim == 2):
        if key.startswith(("blocks.1.", "blocks.3.self_attn.k")):
            stored[key] = stored[key].to(torch.float8_e4m3fn)
        elif key.startswith("blocks.2."):
            stored[key] = stored[key].bfloat16()
    save_file(stored, folder / "mixed.safetensors")
    return {"model_path": folder, "transformer_path": folder / "mixed.safetensors"}


def test_unlike_blocks_with_slow_copies_and_errors(unlike_blocks, monkeypatch):
    expected = ditfuse.load(**unlike_blocks).generate("cat", **QUICK).latents
    pipeline, fill, faults = ditfuse.load(**unlike_blocks, dit_layerwise_offload=True), offload.WeightGroup.fill, []

    def slow_fill(unit, buffer):
        buffer.fill_(255)
        time.sleep(0.005)
        if faults and unit is dit_of(pipeline)._groups[-1]:
            raise faults.pop()
        return fill(unit, buffer)

    monkeypatch.setattr(offload.WeightGroup, "fill", slow_fill)
    assert torch.equal(pipeline.generate("cat", **QUICK).latents, expected)
    hook = dit_of(pipeline).module.blocks[2].ffn.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        pipeline.generate("cat", **QUICK)
    hook.remove()
    faults.append(OSError("the disk went away"))
    with pytest.raises(OSError, match="went away"):
        pipeline.generate("cat", **QUICK)
    assert all(parameter.is_meta for parameter in dit_of(pipeline).module.parameters())
    assert torch.equal(pipeline.generate("cat", **QUICK).latents, expected)


def test_one_block_is_lent_at_a_time_from_two_aligned_buffers(unlike_blocks):
    pipeline, lent, buffers = ditfuse.load(**unlike_blocks, dit_layerwise_offload=True), set(), set()
    blocks = dit_of(pipeline).module.blocks

    def look(ffn, *_):
        lent.add(sum(not block.modulation.is_meta for block in blocks))
        buffers.add(ffn.up.weight.untyped_storage().data_ptr())
        assert all(parameter.data_ptr() % 64 == 0 for parameter in ffn.parameters())

    for block in blocks:
        block.ffn.register_forward_hook(look)
    pipeline.generate("cat", **QUICK)
    assert (lent, len(buffers)) == ({1}, 2)


@pytest.mark.parametrize("flag", ["dit_layerwise_offload", "dit_cpu_offload"])
def test_two_experts_with_a_lora_set_before_or_after(tiny, tmp_path, flag):
    folder, options = tiny("wan2.2-t2v"), {**QUICK, "num_inference_steps": 3}
    lora, resident = save_lora(folder, tmp_path / "lora.safetensors"), ditfuse.load(folder, dit_cpu_offload=False)
    plain = resident.generate("cat", **options).latents
    resident.set_lora(lora)
    adapted, pipeline = (
        resident.generate("cat", **options).latents,
        ditfuse.load(folder, lora_path=lora, **{flag: True}),
    )
    for expected, then in ((adapted, lora), (adapted, None), (plain, lora), (adapted, None)):
        assert torch.equal(pipeline.generate("cat", **options).latents, expected)
        pipeline.set_lora(then)
    assert not torch.equal(plain, adapted)


@pytest.mark.parametrize("name", ["wan2.1-i2v", "flux.1-dev", "z-image"])
@pytest.mark.parametrize("mode", ["whole", "layerwise"])
def test_encoders_are_gone_before_sampling(tiny, monkeypatch, name, mode):
    options, present = guided_request(name), []
    expected = ditfuse.load(tiny(name)).generate("cat", **options)
    place_encoders(monkeypatch, mode)
    pipeline = ditfuse.load(tiny(name))
    encoders = [c for c in pipeline.weights if "encoder" in c.spec.role]
    assert {encoder.placement.mode for encoder in encoders} == {mode}

    def look(*_):
        present.extend(not p.is_meta for encoder in encoders for p in encoder.module.parameters())

    assert np.array_equal(pipeline.generate("cat", on_step=look, **options).frames, expected.frames)
    assert present and not any(present)


def test_an_encoder_is_copied_into_ram_only_when_it_runs_again(tiny_wan):
    """As on a GPU; the CPU's plan keeps no copy at all."""
    encoder = ditfuse.load(tiny_wan, text_encoder_cpu_offload=True).weights["text_encoder"]
    encoder.configure(None, encoder.deltas, Placement("whole", in_host_memory=True))
    encoder.stage()
    held = [encoder.host_bytes]
    for _ in range(2):
        encoder.load()
        encoder.offload()
        held.append(encoder.host_bytes)
    sizes = encoder.sizes(None)
    assert held == [0, 0, sizes.rest + sum(sizes.blocks)]


def test_on_the_cpu_an_offloaded_encoder_is_streamed_for_one_prompt_and_loaded_for_several(tiny_wan):
    pipeline = ditfuse.load(tiny_wan, text_encoder_cpu_offload=True, device="cpu")
    for prompts, mode in ((["cat"], "layerwise"), (["dog", "owl"], "whole")):
        pipeline.generate_many(prompts, **QUICK)
        assert pipeline.weights["text_encoder"].placement.mode == mode


def test_large_weights_are_read_on_several_threads(tiny_wan, monkeypatch):
    expected = copied(dit_of(ditfuse.load(tiny_wan)).load())
    threads = set()
    read_bytes = Stored.read_bytes
    monkeypatch.setattr(Stored, "read_bytes", lambda *args: threads.add(threading.get_ident()) or read_bytes(*args))
    monkeypatch.setattr("ditfuse.io.stored._CHUNK_BYTES", 256)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    same_weights(dit_of(ditfuse.load(tiny_wan)).load(), expected)
    assert len(threads) > 2
