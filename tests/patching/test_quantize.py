import copy
import io
import re

import accelerate
import diffusers
import peft
import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import build, distance

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.ops import _attend, _linear
from ditfuse.patching._quantized_linear import QuantizedLinear
from support import formulas


def paths(entries):
    return {entry.path for entry in entries}


@pytest.mark.parametrize("make", tiny_models.FAMILIES)
def test_each_layer_multiplies_its_rounded_input_by_its_rounded_weight(make):
    model, run = build(make)
    exact, original = run(model), copy.deepcopy(model)
    report = ditfuse.quantize(model, "int8")
    linear = {path for path, module in original.named_modules() if type(module) is torch.nn.Linear}
    assert paths(report.quantized) | paths(report.skipped) == linear
    in_blocks = {path for path in linear if re.match(r"\w*(blocks|layers|refiner)\.\d", path)}
    assert paths(report.quantized) == {path for path in in_blocks if not re.search(r"norm|_mod\.|adaLN", path)}

    def check(layer, inputs, result, twin):
        expected = formulas.through_int8(inputs[0]) @ formulas.through_int8(twin.weight).T
        expected += 0 if twin.bias is None else twin.bias
        # A value at a tie may be rounded the other way, which changes its row.
        assert distance(result, expected) < 2e-3 and (result - expected).abs().median() < 1e-6 * expected.std()

    for path in paths(report.quantized):
        twin = original.get_submodule(path)
        model.get_submodule(path).register_forward_hook(lambda *seen, twin=twin: check(*seen, twin))
    assert 0 < distance(run(model), exact) < 0.05


@pytest.mark.parametrize("method", ["int8", "fp8"])
def test_a_state_dict_round_trips_and_casting_changes_no_weight(tmp_path, method):
    (model, run), (other, _) = build(tiny_models.wan), build(tiny_models.wan)
    plain = copy.deepcopy(model.state_dict())
    ditfuse.quantize(model, method)
    ditfuse.quantize(other, method)
    expected = run(model)
    assert not torch.equal(run(other), expected)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    saved = load_file(tmp_path / "model.safetensors")
    assert saved["blocks.0.attn1.to_q.qformat"].tolist() == [1, ["int8", "fp8"].index(method)]
    with torch.device("meta"):
        empty = type(model).from_config(model.config)
    ditfuse.quantize(empty, method)
    empty.load_state_dict(saved, assign=True)
    empty.rope = model.rope
    other.load_state_dict(plain)
    torch.save(model, pickled := io.BytesIO())
    twins = empty, other, copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
    assert all(torch.equal(run(twin), expected) for twin in twins)
    layer = torch.nn.Module.to(model, torch.bfloat16).blocks[0].attn1.to_q
    assert torch.equal(layer.qscale, saved["blocks.0.attn1.to_q.qscale"]) and layer.weight.dtype == torch.bfloat16
    assert distance(run(model, torch.bfloat16), expected) < 0.05


def test_a_state_dict_of_another_method_or_version_is_refused():
    (model, _), (other, _) = build(tiny_models.wan), build(tiny_models.wan)
    ditfuse.quantize(model, "int8")
    ditfuse.quantize(other, "fp8")
    with pytest.raises(InputError, match="was not saved in fp8"):
        other.load_state_dict(model.state_dict())
    with pytest.raises(InputError, match="a version other than 1"):
        model.load_state_dict({**model.state_dict(), "blocks.1.ffn.net.2.qformat": torch.tensor([2, 0])})
    assert {entry.detail for entry in ditfuse.quantize(model, "fp8").skipped} >= {"it is in int8 already"}


@pytest.mark.parametrize("lora_first", [False, True])
def test_a_lora_goes_on_top_and_cannot_be_merged(lora_first):
    model, run = build(tiny_models.wan)
    config = peft.LoraConfig(r=16, target_modules=["to_q", "to_v", "ffn.net.2"], init_lora_weights=False)
    exact = copy.deepcopy(model)
    before = run(exact)
    for each in (exact, model):
        if each is model and not lora_first:
            ditfuse.quantize(model)
        torch.manual_seed(1)
        each.add_adapter(copy.deepcopy(config))
    ditfuse.quantize(model)
    layer = model.blocks[0].attn1.to_q
    assert type(layer.base_layer) is QuantizedLinear and type(layer.lora_A["default"]) is torch.nn.Linear
    assert distance(run(model), run(exact)) < 0.2 * distance(before, run(exact))
    with torch.enable_grad():
        run(model).sum().backward()
    assert layer.lora_A["default"].weight.grad.abs().sum() > 0
    for safe in (False, True):
        with pytest.raises(InputError, match="leave a LoRA unmerged"):
            layer.merge(safe_merge=safe)


@pytest.mark.parametrize("make", tiny_models.MOSTLY_SLOW)
def test_it_goes_with_patch_in_either_order_and_with_int8_attention(make, monkeypatch):
    model, run = build(make)
    exact, other = run(model), copy.deepcopy(model)
    ditfuse.quantize(model)
    report = ditfuse.patch(model)
    assert ditfuse.patch(other).fused == report.fused
    ditfuse.quantize(other)
    assert torch.equal(run(model), rounded := run(other)) and 0 < distance(rounded, exact) < 0.05

    calls, int8_attention = [], _attend.int8_attention
    monkeypatch.setattr(_attend, "int8_attention", lambda *given: calls.append(1) or int8_attention(*given))
    report = ditfuse.patch(model, attention_precision="int8")
    assert 0 < distance(run(model), rounded) < 0.05
    assert len(calls) == sum("int8 attention" in entry.detail for entry in report.fused) > 0
    assert ditfuse.patch(model) == report
    ditfuse.patch(model, attention_precision="off")
    assert torch.equal(run(model), rounded)


def test_unpatch_undoes_int8_attention():
    model, run = build(tiny_models.flux)
    exact = run(model)
    ditfuse.patch(model, attention_precision="int8")
    ditfuse.unpatch(model)
    assert torch.equal(run(model), exact)
    with pytest.warns(DitfuseWarning, match="attention_precision has no effect"):
        ditfuse.patch(torch.nn.LayerNorm(8), attention_precision="int8")
    with pytest.raises(InputError, match="attention_precision is 'fp4'"):
        ditfuse.patch(model, attention_precision="fp4")


@pytest.mark.parametrize("feature", ["compile", "sequential offload", "offload first", "group offload", "autocast"])
def test_with_other_features(feature):
    import accelerate

    model, run = build(tiny_models.wan)
    twin = copy.deepcopy(model)
    ditfuse.quantize(twin)
    expected = run(twin)
    if feature == "offload first":
        exact = run(model)
        report = ditfuse.quantize(accelerate.cpu_offload(model, torch.device("cpu")))
        assert not report.quantized and "before offloading" in repr(report) and torch.equal(run(model), exact)
        return
    ditfuse.quantize(model)
    if feature == "compile":
        model.compile(fullgraph=True, backend="aot_eager")
    elif feature == "sequential offload":
        accelerate.cpu_offload(model, torch.device("cpu"))
    elif feature == "group offload":
        model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    with torch.autocast("cpu", enabled=feature == "autocast"):
        assert distance(run(model), expected) <= (0.05 if feature == "autocast" else 0)


def test_models_that_read_their_layers_weights():
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    t5 = transformers.T5EncoderModel(config).eval()
    layers = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), 2).eval()
    for model, run in ((t5, lambda: t5(torch.arange(9)[None])[0]), (layers, lambda x=torch.randn(1, 9, 32): layers(x))):  # noqa: B008
        exact = run()
        assert ditfuse.quantize(model).quantized
        assert 0 < distance(run(), exact) < 0.03


def test_of_a_pipeline_only_the_denoiser_is_converted(tiny_wan):
    pipeline = diffusers.WanPipeline.from_pretrained(tiny_wan)
    report = ditfuse.quantize(pipeline, ignored_layers=["attn2"])
    assert all(path.startswith("transformer.blocks.") and "attn2" not in path for path in paths(report.quantized))
    assert len(report.quantized) == 12 and "12 x Linear" in repr(report) and "it runs only once" in repr(report)
    for mistake, message in (({"method": "int4"}, "method is 'int4'"), ({"ignored_layers": "zzz"}, "has 'zzz'")):
        with pytest.raises(InputError, match=message):
            ditfuse.quantize(pipeline, **mistake)


@pytest.fixture
def products(monkeypatch):
    calls, product = [], _linear._int8_linear
    monkeypatch.setattr(_linear, "_int8_linear", lambda *arguments: calls.append(1) or product(*arguments))
    return calls


@pytest.mark.parametrize(
    "hook",
    [
        lambda model: accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True),
        lambda model: model.enable_layerwise_casting(torch.bfloat16, torch.float32),
    ],
    ids=["accelerate", "diffusers"],
)
def test_layers_beneath_hooks_multiply_in_int8(products, hook):
    model, run = build(tiny_models.wan)
    hook(model)
    exact = run(model)
    report = ditfuse.quantize(model)
    assert distance(run(model), exact) < 0.05 and len(products) == len(report.quantized) > 0


@pytest.mark.parametrize("kind", ["leaf_level", "block_level"])
def test_weights_that_a_group_has_offloaded_are_left(tmp_path, kind):
    model, run = build(tiny_models.wan)
    model.enable_group_offload(
        torch.device("cpu"), offload_type=kind, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path)
    )
    exact = run(model)
    report = ditfuse.quantize(model)
    assert not report.quantized and "quantise before offloading" in str(report) and torch.equal(run(model), exact)


def test_a_saved_model_is_refused_by_from_pretrained_and_loads_into_an_empty_one(tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4)
    model, ids = transformers.T5EncoderModel(config).eval().bfloat16(), torch.arange(9)[None]
    ditfuse.quantize(model)
    model.save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="mismatch"):
        transformers.T5EncoderModel.from_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        empty = transformers.T5EncoderModel(config).eval()
    ditfuse.quantize(empty)
    empty.load_state_dict(model.state_dict(), assign=True)
    with torch.no_grad():
        assert torch.equal(empty.to("cpu")(ids)[0], model(ids)[0])
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
        assert torch.equal(compiled(ids)[0], model(ids)[0])


def test_fluxs_own_lora_loader():
    model, run = build(tiny_models.flux)
    ditfuse.quantize(model)
    before, width = run(model), model.inner_dim
    prefix = "transformer.single_transformer_blocks.0.attn.to_v"
    lora = {f"{prefix}.lora_A.weight": torch.randn(4, width), f"{prefix}.lora_B.weight": torch.randn(width, 4)}
    diffusers.FluxPipeline(*[None] * 6, transformer=model).load_lora_weights(lora)
    assert distance(run(model), before) > 0.01


def test_a_weight_can_be_read_and_no_write_to_it_is_lost():
    model, _ = build(tiny_models.wan)
    layer = model.blocks[0].attn1.to_q
    expected = formulas.through_int8(layer.weight.detach()).float()
    ditfuse.quantize(model)
    torch.testing.assert_close(layer.weight.T[2:].reshape(-1) + 0, expected.T[2:].reshape(-1))
    assert torch.equal(torch.tensor(layer.weight.float().numpy()), torch.tensor(layer.weight.tolist()))
    for write in (
        lambda: layer.weight[:8].fill_(0),
        lambda: layer.weight.data[:8].add_(1),
        lambda: layer.weight.detach().T.chunk(2)[0].zero_(),
        lambda: setattr(layer, "weight", torch.nn.Parameter(expected)),
    ):
        with pytest.raises(InputError, match="cannot be changed"):
            write()


def test_int8_attention_says_when_another_kernel_takes_its_place():
    model, run = build(tiny_models.wan)
    ditfuse.patch(model, attention_precision="int8")
    with diffusers.attention_backend("_native_math"), pytest.warns(DitfuseWarning, match="has no effect here"):
        run(model)
