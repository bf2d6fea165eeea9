import weakref

import diffusers
import pytest
import torch

import ditfuse
from ditfuse import DitfuseWarning
from ditfuse.runtime.distributed.mesh import Mesh
from ditfuse.runtime.offload import blocks_of
from ditfuse.runtime.step_cache import StepCache
from support import ming
from support.families import DISTINCT, assert_parity, guided_request, run_diffusers
from support.loras import save_lora
from support.systems import LONGLIVE, MOVA

LONG = {**guided_request("wan2.1-t2v"), "num_inference_steps": 12, "seed": 7}


def full_passes(pipeline):
    """A list that gets the component's name whenever a DiT's last block runs."""
    ran = []
    for spec in (spec for spec in pipeline.family.components if spec.role == "expert" or spec is pipeline.family.dit):
        _, block = list(blocks_of(spec.model))[-1]
        block.register_forward_hook(lambda *_, name=spec.name: ran.append(name))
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
    assert not torch.equal(cached.latents, exact.latents)
    assert cached.settings["step_cache"] == 100 and "step_cache" not in exact.settings


def reuse_first_residuals(dit, calls_a_step, steps):
    """On diffusers' model: at all steps but the first and the last, each branch gets its own residual of the first."""
    lists = ("blocks", "layers", "transformer_blocks", "single_transformer_blocks")
    blocks = [block for name in lists for block in getattr(dit, name, ())]
    firsts = []
    residuals = {}

    def image_of(output):
        return output if isinstance(output, torch.Tensor) else output[1]

    def after_the_last(block, inputs, output):
        step, branch = divmod(len(firsts) - 1, calls_a_step)
        image = image_of(output)[:, -firsts[-1].shape[1] :]
        if step in (0, steps - 1):
            residuals[branch] = image - firsts[-1]
        else:
            image.copy_(firsts[-1] + residuals[branch])

    blocks[0].register_forward_hook(lambda block, inputs, output: firsts.append(image_of(output).clone()))
    blocks[-1].register_forward_hook(after_the_last)


@pytest.mark.parametrize("name", [name for name in DISTINCT if name != "wan2.2-t2v"])
def test_a_skipped_step_gives_each_branch_its_own_residual(tiny, name):
    def edit(pipeline):
        reuse_first_residuals(pipeline.transformer, 1 if name == "z-image" else 2, 4)

    assert_parity(tiny(name), "cat", {"step_cache": 100}, edit, **guided_request(name) | {"num_inference_steps": 4})


@pytest.mark.parametrize(("growths", "skips"), [((1.05, 1.05), True), ((1.05, 1.5), False), ((1.5, 1.05), False)])
def test_every_stream_must_agree_and_each_gets_its_own_residual(growths, skips):
    cache = StepCache(0.1, Mesh())
    for step, added in enumerate(((1.0, 1.0), growths)):
        streams = [torch.zeros(3), torch.zeros(2)]
        cache.begin_step(may_skip=True)
        for block in cache.run_blocks(0, ["first", "second"], streams):
            for stream, amount in zip(streams, added if block == "first" else (10 + step, 20 + step), strict=True):
                stream += amount
    expected = [growths[0] + 11 - skips, growths[1] + 21 - skips]
    assert [float(stream[0]) for stream in streams] == pytest.approx(expected)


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


def test_one_experts_cache_is_gone_before_the_next_is_loaded(tiny, monkeypatch):
    caches = weakref.WeakSet()
    begin = StepCache.begin_step
    monkeypatch.setattr(StepCache, "begin_step", lambda self, may_skip: (caches.add(self), begin(self, may_skip)))
    pipeline = ditfuse.load(tiny("wan2.2-t2v"))
    alive = {}
    for name in ("transformer_2", "vae"):
        load = pipeline.weights[name].load

        def counting(name=name, load=load):
            alive[name] = len(caches) if name == "vae" else alive.get(name, len(caches))
            return load()

        monkeypatch.setattr(pipeline.weights[name], "load", counting)
    pipeline.generate("cat", step_cache=0.6, **LONG)
    assert alive == {"transformer_2": 0, "vae": 0}


def test_teacache_selects_it_and_a_request_overrides_the_pipeline(tiny_wan):
    pipeline = ditfuse.load(tiny_wan, enable_teacache=True)
    with pytest.warns(DitfuseWarning, match="selects ditfuse's own step cache, as --step-cache 0.1 does"):
        assert pipeline.check(["cat"]).options.step_cache == 0.1
    for given, expected in (({"step_cache": 0.3}, 0.3), ({"step_cache": 0}, None), ({"enable_teacache": False}, None)):
        assert pipeline.check(["cat"], **given).options.step_cache == expected
