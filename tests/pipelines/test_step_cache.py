import diffusers
import pytest
import torch

import ditfuse
from ditfuse import DitfuseWarning
from ditfuse.runtime.step_cache import StepCache
from support import ming
from support.families import DISTINCT, guided_request, run_diffusers
from support.loras import save_lora
from support.systems import LONGLIVE, MOVA

LONG = {**guided_request("wan2.1-t2v"), "num_inference_steps": 12, "seed": 7}


def full_passes(pipeline):
    """A list that gets the component's name whenever a DiT's last block runs."""
    ran = []
    for component in (c for c in pipeline.components if c.role == "expert" or c is pipeline.dit):
        block = list(component._blocks.values())[-1]
        block.register_forward_hook(lambda *_, name=component.name: ran.append(name))
    return ran


def test_it_is_diffusers_first_block_cache_until_the_last_step(tiny_wan):
    request, steps = {**LONG, "guidance_scale": 1.0}, []
    config = diffusers.FirstBlockCacheConfig(threshold=0.6)
    expected, _ = run_diffusers(tiny_wan, "cat", edit=lambda p: p.transformer.enable_cache(config), **request)
    pipeline = ditfuse.load(tiny_wan, dit_precision="fp32")
    ran = full_passes(pipeline)
    pipeline.generate("cat", step_cache=0.6, on_step=lambda *given: steps.append(given[2].cpu()), **request)
    assert 3 < len(ran) < 11
    torch.testing.assert_close(steps[1:-1], expected[:-1], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [*DISTINCT, "mova", "ming"])
def test_every_family_skips_all_but_each_experts_first_step_and_the_last(tiny, name):
    request = ({"mova": MOVA, "ming": ming.REQUEST}.get(name) or guided_request(name)) | {"num_inference_steps": 6}
    pipeline = ditfuse.load(tiny(name), dit_precision="fp32")
    exact, ran = pipeline.generate("cat", **request), full_passes(pipeline)
    assert torch.equal(pipeline.generate("cat", step_cache=1e-9, **request).latents, exact.latents)
    ran.clear()
    cached = pipeline.generate("cat", step_cache=100, **request)
    assert len(ran) == 2 * (len(set(ran)) + 1)
    assert 0 < (cached.latents - exact.latents).norm() < exact.latents.norm()
    assert cached.settings["step_cache"] == 100 and "step_cache" not in exact.settings


def test_longlive_still_stores_every_layers_keys(tiny):
    pipeline = ditfuse.load(tiny("longlive"), transformer_path=tiny("longlive") / "longlive.pt")
    request, ran = {**LONGLIVE, "num_inference_steps": 4}, full_passes(pipeline)
    pipeline.generate("cat", **request)
    blocks = (len(ran) + 1) // 5  # Four steps each, and a clean pass between one and the next.
    ran.clear()
    pipeline.generate("cat", step_cache=100, **request)
    assert blocks > 1 and len(ran) == 3 * blocks - 1


def test_nothing_outlives_a_sample(tiny, tmp_path):
    folder, request = tiny("wan2.2-t2v"), {**LONG, "step_cache": 0.6}
    lora = save_lora(folder, tmp_path / "lora.safetensors")
    expected = ditfuse.load(folder, lora_path=lora).generate("cat", **request)
    pipeline = ditfuse.load(folder, dit_layerwise_offload=True)
    exact = pipeline.generate("cat", **LONG)
    with pytest.raises(ZeroDivisionError):
        pipeline.generate("dog", on_step=lambda done, *_: 1 / (done - 5), **request)
    assert torch.equal(pipeline.generate("cat", **LONG).latents, exact.latents)
    pipeline.set_lora(lora)
    second = pipeline.generate_many(["cat"], **{**request, "seed": 6}, num_outputs_per_prompt=2)[1]
    assert torch.equal(second.latents, expected.latents)


def test_each_expert_lets_go_after_its_last_step(tiny, monkeypatch):
    caches, begin = {}, StepCache.begin_step
    monkeypatch.setattr(StepCache, "begin_step", lambda self, may_skip: begin(caches.setdefault(self, self), may_skip))
    holding = []
    ditfuse.load(tiny("wan2.2-t2v")).generate(
        "cat", step_cache=0.6, on_step=lambda *_: holding.append(sum(bool(cache._rest) for cache in caches)), **LONG
    )
    assert (len(caches), max(holding), holding[-1]) == (2, 1, 0)


def test_teacache_selects_it_and_a_request_overrides_the_pipeline(tiny_wan):
    pipeline = ditfuse.load(tiny_wan, enable_teacache=True)
    with pytest.warns(DitfuseWarning, match="selects ditfuse's own step cache, as --step-cache 0.1 does"):
        assert pipeline.check(["cat"]).options.step_cache == 0.1
    for given, expected in (({"step_cache": 0.3}, 0.3), ({"step_cache": 0}, None), ({"enable_teacache": False}, None)):
        assert pipeline.check(["cat"], **given).options.step_cache == expected
