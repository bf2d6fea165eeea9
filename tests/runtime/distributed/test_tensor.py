"""--tp-size equals one rank: for every family, with every kind of weight, and beside every other split."""

import pickle
import re
import subprocess
from pathlib import Path

import pytest
import torch
from quantized_files import save_quantized

import ditfuse
from ditfuse import InputError
from ditfuse.options import EngineOptions
from ditfuse.runtime.distributed import degrees
from support import ming
from support.families import DISTINCT, MASKED, guided_request, picture
from support.loras import save_every_method
from support.ranks import torchrun
from support.systems import LONGLIVE, MOVA

TWO = {"tp_size": 2}
ONE_TOKEN = {"height": 16, "width": 16, "num_frames": 1, "num_inference_steps": 2}
INT8_IN_BF16 = {"exact": {}, "dit_precision": "bf16", "quantization": "int8"}
ROUGH = {"step_cache": 0.6, "num_inference_steps": 8, "height": 80, "width": 112, "sparsity": 0.5}


class Cases(dict):
    def __init__(self, tiny, folder):
        self.tiny, self.folder = tiny, folder

    def add(self, label, name, split, request=None, loras=(None,), exact=None, compiled_on=None, **engine):
        """With `exact`, an engine that rounds less, the case is held to the size of one rank's error from that."""
        usual = {"mova": MOVA, "longlive": LONGLIVE, "ming": ming.REQUEST}
        request = (usual[name] if name in usual else guided_request(name)) | (request or {})
        if name == "longlive":
            engine["transformer_path"] = self.tiny(name) / "longlive.pt"
        self[f"{name}: {label}"] = {
            "model": self.tiny(name),
            "split": split,
            "engine": engine,
            "request": request,
            "loras": loras,
            "exact": exact,
            "compiled_on": compiled_on,
        }

    def lora(self, name):
        return save_every_method(self.tiny(name), self.folder / f"{name}.safetensors")

    def file(self, name, kind):
        return save_quantized(self.tiny(name), kind, self.folder / kind)


def on_two(cases):
    """The tiny models have 3 heads, so the first rank has two and the second one."""
    for name in (*DISTINCT, "mova", "ming", "longlive"):
        cases.add("plain", name, TWO)
    cases.add("masked", "qwen-image-edit-2511", TWO, MASKED)
    cases.add("relative", "longlive", TWO, {"use_relative_rope": True, "image_path": picture()})
    cases.add("4-bit cache", "longlive", TWO, kv_cache_quant="nvfp4")
    wan, flux = "wan2.1-t2v", "flux.2-klein"
    cases.add("LoRA", wan, TWO, loras=(None, cases.lora(wan), None))
    cases.add("streamed LoRA", "flux.1-dev", TWO | {"dit_layerwise_offload": True}, loras=[cases.lora("flux.1-dev")])
    cases.add("fp8", "z-image", TWO | {"dit_cpu_offload": True}, loras=[cases.lora("z-image")], quantization="fp8")
    cases.add("GGUF", flux, TWO, loras=(None, cases.lora(flux)), transformer_path=cases.file(flux, "gguf"))
    cases.add("int8", wan, TWO, loras=(None, cases.lora(wan)), quantization="int8")
    cases.add("int8", flux, TWO, quantization="int8")
    cases.add("int8 file", flux, TWO, loras=[cases.lora(flux)], transformer_path=cases.file(flux, "int8"))
    cases.add("int8 attention", "qwen-image", TWO, {"attention_precision": "int8"}, exact={})
    cases.add("bf16", wan, TWO, exact={}, dit_precision="bf16")
    # FLUX.2's last layer rotates 64 columns together, across both ranks' heads and into the feed-forward half.
    cases.add("int8 in bf16", flux, TWO, **INT8_IN_BF16)
    cases.add("rough", wan, TWO, ROUGH | {"sparse_attention": "topk"})


def on_three(cases):
    three = {"tp_size": 3}
    for name in (*DISTINCT, "flux.1-kontext", "longlive"):
        cases.add("plain", name, three)
    for name in (*DISTINCT, "longlive"):
        cases.add("int8", name, three, quantization="int8")
    cases.add("fp8 file", "flux.1-dev", three, transformer_path=cases.file("flux.1-dev", "fp8"))
    # Tracing is most of this test's time, so each is traced on one rank: the first, which has the biases, or another.
    cases.add("compiled", "wan2.1-i2v", three, compiled_on=0)
    cases.add("compiled int8", "wan2.1-t2v", three, compiled_on=2, quantization="int8")
    cases.add("compiled int8 in bf16", "flux.2-klein", three, compiled_on=1, **INT8_IN_BF16)
    cases.add("nothing left to shard", "z-image", three | {"use_fsdp_inference": True})


def on_four(cases):
    wan = "wan2.1-t2v"
    others = {
        "cfg": {"enable_cfg_parallel": True},
        "ulysses": {"ulysses_degree": 2},  # One pair of ranks has a single head between them.
        "ring": {"ring_degree": 2},
    }
    for label, other in others.items():
        for name in ("wan2.1-i2v", "flux.1-dev", "z-image", "mova"):
            cases.add(label, name, TWO | other)
        cases.add(f"{label}, one token", wan, TWO | other, ONE_TOKEN | {"guidance_scale": 1})
        cases.add(f"{label}, rough", "qwen-image", TWO | other, ROUGH | {"sparse_attention": "tile"})
    four = TWO | {"num_gpus": 4}
    cases.add("second expert unguided", "wan2.2-t2v", four, {"guidance_scale_2": 1})
    cases.add("ulysses", "longlive", four)
    cases.add("ulysses, 4-bit cache", "longlive", four, kv_cache_quant="nvfp4")
    cases.add("ulysses, int8", wan, TWO | others["ulysses"], quantization="int8")
    # Here Ulysses interleaves text and image keys, and so sums them in another order.
    cases.add("ulysses, int8", "flux.2-klein", TWO | others["ulysses"], exact={}, quantization="int8")
    cases.add("cfg, int8", "mova", TWO | others["cfg"], quantization="int8")
    replicas = {"num_outputs_per_prompt": 2, "num_inference_steps": 8, "step_cache": 0.4}
    cases.add("replicas", wan, TWO | {"dp_size": 2}, replicas)
    sharded = four | {"use_fsdp_inference": True}
    loras = None, cases.lora(wan)
    cases.add("whole shares", wan, four)
    cases.add("sharded", wan, sharded, loras=loras)
    cases.add("sharded replicas", wan, sharded | {"dp_size": 2}, replicas, loras=loras, quantization="fp8")
    cases.add("two copies", "flux.1-dev", sharded | {"hsdp_replicate_dim": 2})


def run_on_ranks(add_cases, world, tiny, folder):
    add_cases(cases := Cases(tiny, folder))
    (folder / "cases").write_bytes(pickle.dumps(dict(cases)))
    torchrun(world, Path(__file__).with_name("tensor_on_ranks.py"), folder)
    ranks = [pickle.loads((folder / f"rank{rank}").read_bytes()) for rank in range(world)]
    for number, name in enumerate(cases):
        result = ranks[number % world][name]
        latents, expected = result["latents"], result["expected"]
        assert all(torch.equal(rank[name]["latents"], latents) for rank in ranks), name
        print(f"{name}: {(latents - expected).abs().max():.1e} from one rank")
        if "exact" in result:  # A last bit's difference can tip a rounding, and that one tips more.
            ours, one_ranks = ((each - result["exact"]).norm() for each in (latents, expected))
            print(f"    {ours / one_ranks:.2f} of its error, {(latents - expected).norm() / one_ranks:.2f} of it apart")
            assert 0.75 < ours / one_ranks < 1.25, name
        else:
            assert (latents - expected).abs().max() < 1e-4, name
    return ranks


@pytest.mark.slow
def test_two_ranks_equal_one(tiny, tmp_path):
    ranks = run_on_ranks(on_two, 2, tiny, tmp_path)
    before, adapted, after = ranks[0]["wan2.1-t2v: LoRA"]["latents"]
    assert torch.equal(before, after) and (adapted - before).abs().max() > 0.1
    whole = ditfuse.load(tiny("qwen-image"), dit_precision="fp32").weights["transformer"].sizes(None)
    results = [rank["qwen-image: plain"] for rank in ranks]
    for result in results:
        planned = 1024 * float(re.search(r"transformer ([\d.]+) KiB", result["plan"])[1])
        assert result["held"] <= planned < whole.rest + 0.62 * sum(whole.blocks)
    assert sum(result["held"] for result in results) <= 2 * whole.rest + sum(whole.blocks)


@pytest.mark.slow
def test_three_ranks_equal_one(tiny, tmp_path):
    run_on_ranks(on_three, 3, tiny, tmp_path)


@pytest.mark.slow
def test_beside_every_other_split(tiny, tmp_path):
    for rank in run_on_ranks(on_four, 4, tiny, tmp_path):
        assert rank["wan2.1-t2v: sharded"]["held"] < 0.8 * rank["wan2.1-t2v: whole shares"]["held"]


@pytest.mark.slow
def test_under_our_launcher(tiny, tmp_path):
    folder, request = tiny("wan2.1-t2v"), guided_request("wan2.1-t2v")
    lora = save_every_method(folder, tmp_path / "lora.safetensors")
    engine = {"dit_precision": "fp32", "device": "cpu", "lora_path": lora}
    alone = ditfuse.load(folder, **engine)
    with ditfuse.load(folder, **engine, tp_size=2) as pipeline:
        for changes in ({}, {"quantization": "fp8"}, {"quantization": "int8"}, {}):
            latents = [each.generate("cat", **request, **changes).latents for each in (pipeline, alone)]
            torch.testing.assert_close(*latents, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "heads", "guided", "expected"),
    [
        ({"tp_size": 2}, 24, True, "2 ranks: tp 2"),
        ({"tp_size": 2, "num_gpus": 2}, 24, True, "2 ranks: tp 2"),
        ({"tp_size": 1, "num_gpus": 2}, 24, True, "2 ranks: cfg 2"),
        ({"tp_size": 2, "num_gpus": 8}, 24, True, "8 ranks: cfg 2 x ulysses 2 x tp 2"),
        ({"tp_size": 2, "num_gpus": 4}, 30, False, "4 ranks: ring 2 x tp 2"),
        ({"tp_size": 4, "dp_size": 2, "sp_degree": 3}, 24, True, "24 ranks: dp 2 x ulysses 3 x tp 4"),
    ],
)
def test_what_is_left_open_is_chosen(flags, heads, guided, expected):
    assert str(degrees.choose(EngineOptions(**flags), None, heads, guided)) == expected


def test_a_size_of_one_starts_no_ranks():
    assert not degrees.asks_for_ranks(EngineOptions(tp_size=1))


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("wan2.1-t2v", {"tp_size": 4}, "transformer has only 3 heads to share out; give 3 or less"),
        ("mova", {"tp_size": 3}, "audio_dit has only 2 heads"),
        ("wan2.1-t2v", {"tp_size": 2, "num_gpus": 3}, "do not make 3 ranks: --num-gpus must be --dp-size x --tp-size"),
        ("wan2.1-t2v", {"tp_size": 2, "num_gpus": 1}, "do not make 1 ranks"),
        ("wan2.1-t2v", TWO | {"num_gpus": 4, "use_fsdp_inference": True, "hsdp_shard_dim": 4}, "over --tp-size, 2"),
    ],
)
def test_impossible_sizes_are_refused_before_any_rank_starts(tiny, monkeypatch, name, flags, message):
    folder = tiny(name)
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("a rank was started"))
    with pytest.raises(InputError, match=message):
        ditfuse.load(folder, device="cpu", **flags)
