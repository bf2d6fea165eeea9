"""What people do to a model keeps working when it is patched, in either order."""

import collections
import contextlib
import copy
import functools
import inspect
import io

import diffusers
import pytest
import torch
import wan_stand_ins
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from diffusers import hooks
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor, FluxIPAdapterAttnProcessor
from peft import LoraConfig
from tiny_models import (
    FAMILIES,
    MOSTLY_SLOW,
    build,
    check_fused,
    distance,
    flux,
    flux2,
    flux_double,
    originals_run,
    qwen_image,
    wan,
    z_image,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

import ditfuse
from support.checkpoints import SMALL, randomized

both_orders = pytest.mark.parametrize("patch_first", [True, False], ids=["patched before", "patched after"])


def with_and_without(make, change, patch_first):
    """Two copies of a model that have had the same change: one patched, one not."""
    plain, run = build(make)
    patched = copy.deepcopy(plain)
    if patch_first:
        ditfuse.patch(patched)
    for model in (plain, patched):
        torch.manual_seed(1)
        change(model)
    if not patch_first:
        ditfuse.patch(patched)
    return patched, plain, run


def add_lora(model):
    linears = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    model.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=linears, init_lora_weights=False))


@both_orders
@pytest.mark.parametrize("make", MOSTLY_SLOW)
def test_lora(make, patch_first):
    patched, plain, run = with_and_without(make, add_lora, patch_first)
    expected = run(plain)
    check_fused(run, patched, expected)
    patched.disable_adapters()
    assert distance(run(patched), expected) > 0.01
    patched.enable_adapters()
    patched.fuse_lora()
    patched.unload_lora()
    check_fused(run, patched, expected)


@both_orders
def test_a_pipeline_with_a_lora_file_offload_and_a_saved_copy(tiny_wan, tmp_path, patch_first):
    def generate(pipeline):
        pipeline.set_progress_bar_config(disable=True)
        options = {**SMALL, "num_inference_steps": 1, "max_sequence_length": 8, "output_type": "latent"}
        return pipeline("a cat", generator=torch.Generator().manual_seed(0), **options).frames

    plain, patched = (diffusers.WanPipeline.from_pretrained(tiny_wan) for _ in range(2))
    without_lora, layer = generate(plain), "transformer.blocks.0.attn1.to_q"
    lora = {f"{layer}.lora_A.weight": torch.randn(2, 60), f"{layer}.lora_B.weight": torch.randn(60, 2)}
    if patch_first:
        ditfuse.patch(patched)
    for pipeline in (plain, patched):
        pipeline.load_lora_weights(dict(lora))
        pipeline.enable_model_cpu_offload(device="cpu")
    if not patch_first:
        assert "transformer.blocks.0" in [entry.path for entry in ditfuse.patch(patched).fused]
    expected = generate(plain)
    assert distance(expected, without_lora) > 0.01
    check_fused(generate, patched, expected)
    for name, pipeline in (("plain", plain), ("patched", patched)):
        pipeline.unload_lora_weights()
        pipeline.transformer.save_pretrained(tmp_path / name)
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    ditfuse.unpatch(patched)
    assert torch.equal(generate(patched), without_lora)


@both_orders
@pytest.mark.parametrize("make", MOSTLY_SLOW)
def test_sequential_offload(make, patch_first):
    patched, plain, run = with_and_without(make, lambda model: cpu_offload(model, "cpu"), patch_first)
    assert all(parameter.is_meta for parameter in patched.parameters())
    with originals_run() as names:
        assert distance(run(patched), run(plain)) < 5e-6
    assert not any("Attention" in name for name in names) and "WanTransformerBlock" not in names
    ditfuse.unpatch(patched)
    assert torch.equal(run(patched), run(plain))


@both_orders
@pytest.mark.parametrize("level", ["block_level", "leaf_level"])
@pytest.mark.parametrize("make", [wan, flux])
def test_group_offload(make, level, patch_first, tmp_path):
    def offload(model):
        # To disk, so that a weight read at the wrong time is wrong, even with only a CPU.
        folder, cpu = str(tmp_path / str(id(model))), torch.device("cpu")
        model.enable_group_offload(cpu, cpu, level, num_blocks_per_group=1, offload_to_disk_path=folder)

    patched, plain, run = with_and_without(make, offload, patch_first)
    expected = run(plain)
    for _ in range(2):
        check_fused(run, patched, expected)
    ditfuse.unpatch(patched)
    assert torch.equal(run(patched), expected)


def test_removing_a_hook_keeps_the_patch():
    patched, plain, run = with_and_without(wan, lambda model: cpu_offload(model, "cpu"), patch_first=False)
    remove_hook_from_module(patched, recurse=True)
    check_fused(run, patched, run(plain))


CACHES = {
    "first block": lambda: hooks.FirstBlockCacheConfig(threshold=1e3),
    "attention": lambda: hooks.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=3, current_timestep_callback=lambda: 500
    ),
    "taylor": lambda: hooks.TaylorSeerCacheConfig(3, disable_cache_before_step=1, taylor_factors_dtype=torch.float32),
}


@both_orders
@pytest.mark.parametrize("cache", CACHES)
def test_caches(cache, patch_first):
    patched, plain, run = with_and_without(flux, lambda model: model.enable_cache(CACHES[cache]()), patch_first)

    def steps(model):
        with model.cache_context("cond"):
            return torch.cat([run(model, timestep=torch.tensor([t, t])) for t in (0.9, 0.7, 0.5, 0.3)])

    cached = steps(plain)
    check_fused(steps, patched, cached)
    for model in (plain, patched):
        model.disable_cache()
    assert distance(steps(plain), cached) > 1e-3
    check_fused(steps, patched, steps(plain))


def test_skip_layer_guidance_still_intercepts_attention():
    config = hooks.LayerSkipConfig([0], "transformer_blocks", False, skip_attention_scores=True, skip_ff=False)
    patched, plain, run = with_and_without(
        qwen_image, lambda model: hooks.apply_layer_skip(model, config), patch_first=True
    )
    check_fused(run, patched, run(plain), {"Attention"})


@pytest.mark.parametrize("make", [*MOSTLY_SLOW, wan_stand_ins.mova])
def test_forward_hooks_fire_and_what_they_keep_is_not_overwritten(make):
    plain, run = build(make)
    patched = copy.deepcopy(plain)
    ditfuse.patch(patched)
    # In groups, or the hooks on larger parts would leave little to be overwritten.
    groups = collections.defaultdict(list)
    for name, module in plain.named_modules():
        groups[isinstance(module, nn.Linear), "Norm" in type(module).__name__ and not module._modules].append(name)

    def kept_by(model, names):
        kept = {}
        with contextlib.ExitStack() as stack:
            for name in names:
                layer = model.get_submodule(name)
                stack.enter_context(layer.register_forward_hook(lambda _, *both, name=name: kept.update({name: both})))
            run(model)
        return {name: tensors for name, tensors in kept.items() if name}

    for names in groups.values():
        torch.testing.assert_close(kept_by(patched, names), kept_by(plain, names), rtol=1e-4, atol=1e-4)


def test_a_forward_that_someone_else_replaced_is_respected():
    model, run = build(wan)
    first, second = model.blocks
    first.forward = lambda x, *rest: x
    assert ditfuse.patch(model).skipped == (
        ("blocks.0", "WanTransformerBlock", "something else has replaced its forward"),
    )
    inner = second.forward
    assert list(inspect.signature(inner).parameters)[:2] == ["hidden_states", "encoder_hidden_states"]
    second.forward = wrapper = lambda *args: inner(*args)
    ditfuse.unpatch(model)
    result = run(model)
    assert second.forward is wrapper
    del second.forward
    assert torch.equal(result, run(model))


MASKS = {
    "keys, bool": lambda: torch.rand(2, 1, 1, 11) < 0.7,
    "keys, additive": lambda: torch.randn(1, 1, 1, 11),
    "no keys": lambda: torch.tensor([True, False]).view(2, 1, 1, 1).expand(2, 1, 1, 11),
    "queries and keys": lambda: torch.rand(11, 11) < 0.7,
    "heads": lambda: torch.randn(2, 2, 11, 11),
}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_masks(mask):
    model, run = build(flux_double)
    masked = {"joint_attention_kwargs": {"attention_mask": MASKS[mask]()}}
    expected = run(model, **masked)
    assert distance(expected, run(model)) > 1e-3
    ditfuse.patch(model)
    check_fused(run, model, expected, **masked)


def test_qwen_ignores_padded_text():
    model, run = build(qwen_image)
    ditfuse.patch(model)
    text = torch.randn(2, 5, 12)
    expected = run(model, encoder_hidden_states=text)
    text[1, 2:] = 9
    check_fused(run, model, expected, encoder_hidden_states=text)


@functools.cache
def halving(processor):
    class Halving(processor):
        def __call__(self, attn, hidden_states, *args, **kwargs):
            return super().__call__(attn, hidden_states / 2, *args, **kwargs)

    Halving.__call__.__signature__ = inspect.signature(processor.__call__)
    return Halving


@both_orders
@pytest.mark.parametrize("make", MOSTLY_SLOW)
def test_custom_attention_processors(make, patch_first):
    def attentions(model):
        return [module for module in model.modules() if hasattr(module, "processor")]

    def customise(model):
        for attn in attentions(model):
            attn.set_processor(halving(type(attn.processor))())

    patched, plain, run = with_and_without(make, customise, patch_first)
    check_fused(run, patched, run(plain))
    assert any("QK-norm + RoPE, attention" in entry.detail for entry in ditfuse.patch(patched).fused)
    for attn in attentions(patched) + attentions(plain):
        attn.set_processor(type(attn.processor).__base__())
    check_fused(run, patched, run(plain))


@pytest.mark.slow
def test_an_ip_adapter():
    def adapt(model):
        for block in model.transformer_blocks:
            block.attn.set_processor(randomized(FluxIPAdapterAttnProcessor(32, 12)))

    patched, plain, run = with_and_without(flux_double, adapt, patch_first=False)
    extra = {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(2, 4, 12)]}}
    check_fused(run, patched, run(plain, **extra), **extra)


@pytest.mark.slow
def test_a_chosen_attention_kernel_is_used(monkeypatch):
    model, run = build(flux)
    ditfuse.patch(model)
    expected, sdpa, calls = run(model), nn.functional.scaled_dot_product_attention, []
    with monkeypatch.context() as context:
        context.setattr(nn.functional, "scaled_dot_product_attention", lambda **k: calls.append(k) or sdpa(**k))
        check_fused(run, model, expected)
    assert len(calls) == 4
    monkeypatch.setattr(FluxAttnProcessor, "_attention_backend", "_native_math")
    monkeypatch.setattr(ditfuse.ops, "attention", None)
    check_fused(run, model, expected)


def test_to():
    model, run = build(wan)
    ditfuse.patch(model)
    for dtype in (torch.float64, torch.bfloat16, torch.float32):
        plain = copy.deepcopy(nn.Module.to(model, dtype))
        ditfuse.unpatch(plain)
        assert distance(run(model, dtype), run(plain, dtype)) < (2e-2 if dtype == torch.bfloat16 else 1e-6)
    state = model.state_dict()
    model.to("meta").to_empty(device="cpu").load_state_dict(state)
    model.rope = plain.rope
    check_fused(run, model, run(plain))


def test_a_deep_copy_is_patched_and_has_its_own_weights():
    model, run = build(flux)
    before = run(model)
    ditfuse.patch(model)
    twin = randomized(copy.deepcopy(model))
    with originals_run() as names:
        result = run(twin)
    check_fused(run, model, before)
    assert not names and ditfuse.patch(twin) == ditfuse.patch(model)
    ditfuse.unpatch(twin)
    assert 0 < distance(result, run(twin)) < 5e-6
    check_fused(run, model, before)


def test_a_pickled_model_loads_unpatched():
    model, run = build(wan)
    expected, file = run(model), io.BytesIO()
    ditfuse.patch(model)
    torch.save(model, file)
    assert b"ditfuse.patching" not in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(run(loaded), expected)
    assert ditfuse.patch(loaded) == ditfuse.patch(model)


def compile_blocks(make, **options):
    """The graphs that a model's blocks compile to, each on its own."""
    model, run = build(make)
    graphs = []
    ditfuse.patch(model, **options)
    expected = run(model)
    torch.compiler.reset()

    compiler = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph))
    for module in model.modules():
        if "Block" in type(module).__name__:
            module.compile(fullgraph=True, backend=compiler)
    # A last bit can move a value to the next of int8's steps.
    assert distance(run(model), expected) < (2e-3 if options else 5e-6)
    return graphs


@pytest.mark.parametrize("make", [*MOSTLY_SLOW, wan_stand_ins.original_22, wan_stand_ins.mova])
def test_blocks_compile_whole_and_share_their_graphs(make):
    graphs = compile_blocks(make)
    # One graph for each kind of block and layout of its inputs: Wan's first block and FLUX.1's later single blocks
    # get views, and Z-Image's refiners have other lengths.
    assert 0 < len(graphs) <= {wan: 2, flux: 3, flux2: 2, z_image: 3}.get(make, 1)
    assert all(("ditfuse.qk_norm_rope" in code) == (make not in FAMILIES) for code in graphs)


@pytest.mark.parametrize("make", MOSTLY_SLOW)
def test_compiled_blocks_keep_int8_attention(make):
    assert all(code.count("ditfuse.int8_attention") == 1 for code in compile_blocks(make, attention_precision="int8"))


def test_a_model_compiles_whole_and_follows_later_changes():
    model, run = build(wan)
    del model.blocks[1]
    expected, graphs = run(model), []
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    for change in (lambda model: None, ditfuse.patch, ditfuse.unpatch):
        change(compiled)
        assert distance(run(compiled), expected) < 5e-6
    assert ["ditfuse" in code for code in graphs[:2]] == [False, True]
    assert torch.equal(run(compiled), expected)


@pytest.mark.parametrize("trained", ["everything", "lora", "the input", "with checkpointing"])
@pytest.mark.parametrize("make", [wan, flux2])
def test_gradients_equal_the_originals(make, trained):
    def prepare(model):
        model.train().requires_grad_(trained in ("everything", "with checkpointing"))
        if trained == "lora":
            add_lora(model)
        if trained == "with checkpointing":
            model.enable_gradient_checkpointing()

    def gradients(model):
        with torch.enable_grad():
            leaves = [t for t in (x, *model.parameters()) if t.requires_grad]
            return torch.autograd.grad(run(model, hidden_states=x).square().sum(), leaves, materialize_grads=True)

    x = make()[1]["hidden_states"].requires_grad_(trained == "the input")
    patched, plain, run = with_and_without(make, prepare, patch_first=True)
    # A frozen branch that no gradient reaches is still fused, which moves the last bits.
    tolerance = 1e-4 if trained == "the input" else 0
    torch.testing.assert_close(gradients(patched), gradients(plain), rtol=tolerance, atol=tolerance)


def test_compiled_training():
    patched, plain, run = with_and_without(wan, lambda model: model.blocks.pop(1), patch_first=True)
    torch.compiler.reset()
    with torch.enable_grad():
        for model in (torch.compile(patched, fullgraph=True, backend="eager"), plain):
            run(model).square().sum().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (patched, plain)))


def test_a_frozen_model_is_fused_without_no_grad():
    model, run = build(flux)
    expected = run(model.requires_grad_(False))
    ditfuse.patch(model)
    with torch.enable_grad():
        check_fused(run, model, expected)
