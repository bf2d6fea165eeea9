"""Every family and every split equal one rank, on sizes that do not divide."""

import itertools
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ditfuse
from ditfuse import InputError
from ditfuse.options import EngineOptions
from ditfuse.runtime.distributed import degrees
from support import ming
from support.checkpoints import TINY_DIT, save_wan
from support.families import ANY, DISTINCT, FAMILIES, MASKED, guided_request, picture
from support.inside import dit_of
from support.loras import save_every_method
from support.ranks import torchrun
from support.single_files import respelled
from support.systems import LONGLIVE, MOVA

# The tiny models have 3 heads, and 9, 15 or 45 tokens.
SPLITS = {
    2: [{"enable_cfg_parallel": True}, {"ulysses_degree": 2}, {"ring_degree": 2}],
    3: [{"ulysses_degree": 3}, {"ring_degree": 3}],
    4: [
        {"ulysses_degree": 2, "ring_degree": 2},
        {"ulysses_degree": 4},
        {"enable_cfg_parallel": True, "ring_degree": 2},
    ],
}
INT8 = {"quantization": "int8", "attention_precision": "int8"}
ONE_TOKEN = {"height": 16, "width": 16, "num_inference_steps": 2}


def cases_for(world, tiny, tmp_path):
    # Families take the splits in turn. Over the three worlds, each meets Ulysses or the ring at least twice.
    requests = {**{name: guided_request(name) for name in DISTINCT}, "mova": MOVA}
    turns = zip(requests.items(), itertools.cycle(SPLITS[world]), strict=False)
    cases = [(tiny(name), split, ["a cat"], request) for (name, request), split in turns]
    for split in SPLITS[world]:
        cases.append((tiny("wan2.1-t2v"), split, ["a cat"], {**ONE_TOKEN, "num_frames": 1, "guidance_scale": 1}))
        cases.append((tiny("qwen-image"), split, ["a cat"], ONE_TOKEN))
    if world == 2:  # The first image is redrawn inside a mask, and the second is only referred to.
        for split in (*SPLITS[2], {"dp_size": 2}):
            cases.append((tiny("qwen-image-edit-2511"), split, ["a hat", "a scarf"], ANY | MASKED))
        one_token = MASKED | {"image_path": [MASKED["image_path"][0], picture(16, 16)]}
        cases.append((tiny("flux.2-klein-base"), {"ulysses_degree": 2}, ["a hat"], one_token))
    cases.append((tiny("mova"), {"num_gpus": world, "use_fsdp_inference": True}, ["a cat"], MOVA))
    cases.append((tiny("ming"), {"num_gpus": world}, ["门上写着“福”"], ming.REQUEST))
    causal = {"transformer_path": tiny("longlive") / "longlive.pt", "num_gpus": world}
    for engine, changes in (
        ({}, {"sink_size": 3, "independent_first_frame": True}),
        ({"dit_layerwise_offload": True}, {"use_relative_rope": True, "image_path": picture()}),
        ({"enable_cfg_parallel": world != 3}, {"guidance_scale": 2}),
        ({"kv_cache_quant": "nvfp4"}, {}),
    ):
        cases.append((tiny("longlive"), causal | engine, ["a cat"], LONGLIVE | changes))
    # The second expert is not guided, so the ranks change their work midway.
    cases.append(
        (tiny("wan2.2-t2v"), {"num_gpus": world}, ["a"], {**guided_request("wan2.2-t2v"), "guidance_scale_2": 1})
    )
    # Approximations: all ranks skip the same steps and mask the same blocks.
    rough = {"step_cache": 0.6, "num_inference_steps": 8, "height": 80, "width": 112, "sparsity": 0.5}
    for split, name, kind in zip(
        SPLITS[world], ("wan2.2-t2v", "qwen-image", "z-image"), ("topk", "tile", "topk"), strict=False
    ):
        request = {**guided_request(name), **rough, "sparse_attention": kind, "quantization": "fp8"}
        cases.append((tiny(name), split, ["a cat"], request))
    # Replicas that share weights must all run a block that any of them needs.
    lora = save_every_method(tiny("wan2.1-t2v"), tmp_path / "wan.safetensors")
    engine = {"num_gpus": world, "dp_size": world, "use_fsdp_inference": True, "lora_path": lora}
    request = {**ONE_TOKEN, "num_frames": 1, "num_inference_steps": 12, "step_cache": 0.4, "quantization": "fp8"}
    cases.append((tiny("wan2.1-t2v"), engine, ["a cat"], {**request, "num_outputs_per_prompt": world}))
    stored = respelled(dit_of(ditfuse.load(tiny("z-image"), dit_precision="fp32")).load())
    stored = {key: t.to(torch.float8_e4m3fn) if "layers.1.attention." in key else t for key, t in stored.items()}
    save_file(stored, mixed := tmp_path / "mixed.safetensors")
    changed = {
        "lora_path": save_every_method(tiny("z-image"), tmp_path / "lora.safetensors"),
        "transformer_path": mixed,
    }
    replicas = {**changed, "num_gpus": world, "dp_size": 3 if world == 3 else 2}
    many = ["a", "a longer one"], {**FAMILIES["z-image"].request, "num_outputs_per_prompt": 2 if world == 3 else 1}
    cases.append((tiny("z-image"), {**replicas, "use_fsdp_inference": True, "quantization": "fp8"}, *many))
    cases.append((tiny("z-image"), {**replicas, "use_fsdp_inference": True, **INT8}, *many))
    cases.append((tiny("z-image"), replicas, *many))
    cases.append((tiny("z-image"), {**replicas, "dit_layerwise_offload": True}, *many))
    sharded = {"use_fsdp_inference": True, "hsdp_replicate_dim": 2 if world == 4 else 1}
    cases.append((tiny("z-image"), {**replicas, **sharded}, *many))
    return cases


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 3, 4])
def test_equal_to_one_rank(tiny, tmp_path, world):
    cases, alone = cases_for(world, tiny, tmp_path), {}
    (tmp_path / "cases").write_bytes(pickle.dumps(cases))
    wan = save_wan(tmp_path / "wan", {**TINY_DIT, "attention_head_dim": 32})
    (tmp_path / "ring").write_bytes(pickle.dumps((wan, guided_request("wan2.1-t2v"))))
    (tmp_path / "splits").write_bytes(pickle.dumps(SPLITS[world]))
    torchrun(world, Path(__file__).with_name("cases_on_ranks.py"), tmp_path)
    first, *others = (pickle.loads((tmp_path / f"rank{rank}").read_bytes()) for rank in range(world))
    for number, (model, engine, prompts, request) in enumerate(cases):
        files = {name: path for name, path in engine.items() if name.endswith(("_path", "_quant", *INT8))}
        if (key := repr((model, files, prompts, request))) not in alone:
            alone[key] = ditfuse.load(model, dit_precision="fp32", **files).generate_many(prompts, **request)
        for output, expected in zip(first[number][0], alone[key], strict=True):
            assert (output.latents - expected.latents).abs().max() < 1e-4, (model, engine)
            assert np.abs(output.frames.astype(int) - expected.frames).max() <= 1
            assert (output.seed, output.settings["prompt"]) == (expected.seed, expected.settings["prompt"])
        for results in others:
            assert np.array_equal(results[number][0][-1].frames, first[number][0][-1].frames)
            assert not results[number][1], "only the first rank may load an encoder"
    resident, streamed, sharded = others[0][-3:]
    for result in (streamed, sharded):
        assert all(torch.equal(a.latents, b.latents) for a, b in zip(resident[0], result[0], strict=True))
    assert resident[2] - sharded[2] > 0.25 * 2**20, "the blocks take 0.55 MiB, of which a rank holds half or less"


@pytest.mark.parametrize(
    ("flags", "heads", "guided", "expected"),
    [
        ({"num_gpus": 2}, 12, True, "2 ranks: cfg 2"),
        ({"num_gpus": 8}, 12, True, "8 ranks: cfg 2 x ulysses 4"),
        ({"num_gpus": 8, "enable_cfg_parallel": False}, 12, True, "8 ranks: ring 2 x ulysses 4"),
        ({"num_gpus": 4}, 30, False, "4 ranks: ring 2 x ulysses 2"),
        ({"num_gpus": 7}, 40, True, "7 ranks: ring 7"),
        ({"num_gpus": 4, "ulysses_degree": 4}, 30, True, "4 ranks: ulysses 4"),
        ({"num_gpus": 12, "dp_size": 2, "ring_degree": 3}, 24, False, "12 ranks: dp 2 x ring 3 x ulysses 2"),
        (
            {"sp_degree": 4, "ulysses_degree": 2, "enable_cfg_parallel": True},
            24,
            True,
            "8 ranks: ring 2 x cfg 2 x ulysses 2",
        ),
    ],
)
def test_what_is_left_open_is_chosen(flags, heads, guided, expected):
    assert str(degrees.choose(EngineOptions(**flags), None, heads, guided)) == expected


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"num_gpus": 3, "enable_cfg_parallel": True}, "do not make 3 ranks"),
        ({"num_gpus": 1, "ring_degree": 2}, "do not make 1 ranks"),
        ({"num_gpus": 6, "sp_degree": 2}, "do not make 6 ranks"),
        ({"sp_degree": 4, "ulysses_degree": 3}, "do not make 4 ranks"),
        ({"num_gpus": 999, "device": "auto"}, "999 ranks need as many GPUs"),
        ({"num_gpus": 4, "use_fsdp_inference": True, "hsdp_shard_dim": 3}, "must be the number of ranks, 4"),
        ({"num_gpus": 2, "hsdp_shard_dim": 2}, "need --use-fsdp-inference"),
        ({"ring_degree": 2, "attention_backend": "sage"}, "a ring needs the log-sum-exp, which sage does not give"),
    ],
)
def test_impossible_splits_are_refused_before_any_rank_starts(tiny_wan, monkeypatch, flags, message):
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a rank was started"))
    with pytest.raises(InputError, match=message):
        ditfuse.load(tiny_wan, **{"device": "cpu", **flags})
