"""What a rank holds under --tp-size. Loading sends nothing, so one process can play each rank in turn."""

import gguf
import pytest
import torch
from quantized_files import KINDS, save_quantized

import ditfuse
from ditfuse import InputError
from ditfuse.io import stored
from ditfuse.io.cut import Cut
from ditfuse.io.tensors import read_headers
from ditfuse.io.weight import Weight
from ditfuse.models.splits import Columns, Heads, outputs
from ditfuse.runtime.activations import activation_bytes, certain_dit_bytes
from ditfuse.runtime.component import Component, Placement
from ditfuse.runtime.distributed import tensor
from ditfuse.runtime.distributed.degrees import Degrees
from ditfuse.runtime.distributed.sequence import Axis
from support.checkpoints import TINY_DIT, save_wan
from support.counting import Counted
from support.inside import dit_of
from support.loras import save_every_method, saved
from support.real_configs import REAL
from support.released_sizes import released_folder, without_files
from support.single_files import finish_gguf

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    """On three ranks its heads end at columns 48 and 72, inside blocks of 32 and of 16."""
    sizes = {"num_attention_heads": 4, "attention_head_dim": 24, "ffn_dim": 160, "num_layers": 1}
    return save_wan(tmp_path_factory.mktemp("wide"), TINY_DIT | sizes)


def on_rank(whole, rank, ranks):
    whole.spec.model = whole.spec.build()
    part = Component(whole.spec, CPU)
    part.split(Axis(None, ranks, rank))
    part.configure(whole.quantization, whole.deltas, Placement())
    return part


def assert_ranks_hold_the_whole(whole, ranks):
    """8-bit values and their scales are the same bits. Floats may differ by the order of a LoRA's sums."""
    model = whole.load()
    parts = [on_rank(whole, rank, ranks).load() for rank in range(ranks)]
    layers = {name: layer for name, layer in model.named_modules() if "blocks" in name and hasattr(layer, "operand")}
    assert len(layers) >= 7
    for name, layer in layers.items():
        owner, _, own_name = name.rpartition(".")
        splits = [part.get_submodule(owner).splits[own_name] for part in parts]
        if splits[0].axis == 1 and whole.spec.gathers(whole.quantization):
            splits = [outputs(Columns(part.get_submodule(name).out_features)) for part in parts]
        expected, held = layer.operand(), [part.get_submodule(name).operand() for part in parts]
        if isinstance(expected, torch.Tensor):
            torch.testing.assert_close(joined(held, splits), expected, rtol=0, atol=2e-6, msg=name)
            continue
        assert torch.equal(joined([each.values.float() for each in held], splits), expected.values.float()), name
        scales = [each.scales for each in held]
        for each in scales if splits[0].axis == 1 else [joined(scales, splits)]:
            assert torch.equal(each, expected.scales), name


def joined(tensors, splits):
    """Every rank's share of the first part, then of the second, and so on."""
    axis = splits[0].axis
    parts = [t.split([part.width for part in split.parts], axis) for t, split in zip(tensors, splits, strict=True)]
    return torch.cat([share for shares in zip(*parts, strict=True) for share in shares], axis)


@pytest.mark.filterwarnings("ignore:.*match no layer.* lora_te_model_layers_27")  # klein reads only 27 of them.
@pytest.mark.parametrize(
    ("precision", "kind", "quantizations"),
    [
        *[("fp32", kind, (None, "fp8", "int8") if kind in (None, "gguf") else (None,)) for kind in (None, *KINDS)],
        *[("bf16", kind, ("int8",)) for kind in (None, "int8", "gguf")],  # Only here is int8 cut by columns.
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["wan", "flux.2-klein"])
def test_the_ranks_weights_are_one_ranks(tiny, wan, tmp_path, name, precision, kind, quantizations):
    folder = wan if name == "wan" else tiny(name)
    file = kind and save_quantized(folder, kind, tmp_path / "dit")
    pipeline = ditfuse.load(folder, dit_precision=precision, device="cpu", transformer_path=file)
    whole = dit_of(pipeline)
    assert whole.spec.gathers("int8") == (precision == "fp32")
    for lora in (None, save_every_method(folder, tmp_path / "lora.safetensors")):
        pipeline.set_lora(lora)
        for quantization in quantizations:
            whole.configure(quantization, whole.deltas, Placement())
            assert_ranks_hold_the_whole(whole, 3)


@pytest.mark.parametrize("chunk", [8, 52, 2**20])
def test_columns_are_read_in_chunks_that_end_anywhere(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(stored, "_CHUNK_BYTES", chunk)
    values = torch.randn(9, 11).bfloat16()
    (piece,) = read_headers([saved({"a": values}, tmp_path / "a.safetensors")]).values()
    part = Weight(["a"], (9, 11), [piece]).part(Cut(1, (range(1, 3), range(6, 11))))
    expected = values[:, [1, 2, 6, 7, 8, 9, 10]]
    assert torch.equal(part.read_fp32(CPU), expected.float())
    assert torch.equal(part.pieces[0].rows(2, 5).read(), expected[2:7])


def test_a_rank_reads_no_rows_of_another(tiny, monkeypatch):
    whole = dit_of(ditfuse.load(tiny("flux.1-dev"), dit_precision="fp32", device="cpu"))
    part, read, read_bytes = on_rank(whole, 1, 3), [], stored.Stored.read_bytes
    monkeypatch.setattr(stored.Stored, "read_bytes", lambda *call: read.append(len(call[1])) or read_bytes(*call))
    weights = {weight.names[0]: weight for group in part.grouped(None) for weight in group}
    weights["single_blocks.0.qkv_up.weight"].read_fp32(CPU)
    assert sum(read) == 4 * 48 * 7 * 48 // 3
    assert "single_blocks.0.out_down.bias" not in weights


def test_blocks_that_run_on_across_rows_are_refused(tmp_path):
    writer, kind = gguf.GGUFWriter(file := tmp_path / "a.gguf", "dit"), gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("a", gguf.quantize(torch.randn(3, 64).numpy(), kind), raw_dtype=kind)
    writer.add_array("comfy.gguf.orig_shape.a", [4, 48])
    finish_gguf(writer)
    with pytest.raises(InputError, match="cannot be split by --tp-size, since its GGUF Q8_0 blocks run on across rows"):
        Weight(["a"], (4, 48), [read_headers([file])["a"]]).part(Cut(0, (range(1, 2),)))


@pytest.mark.parametrize(
    ("part", "ranks", "expected"),
    [
        (Heads(30, 128), 4, [1024, 1024, 896, 896]),
        (Columns(8960), 2, [4608, 4352]),
        (Columns(8960), 12, [768] * 8 + [704] * 4),
        (Columns(7), 2, [4, 3]),
    ],
)
def test_heads_stay_whole_and_columns_go_in_long_runs(part, ranks, expected):
    assert tensor._widths(part, ranks) == expected


@pytest.mark.parametrize("name", REAL)
def test_two_ranks_each_hold_little_over_half_of_a_released_model(name):
    with torch.device("meta"):
        model = REAL[name].build(REAL[name].sizes)
    cuts = tensor.own_cuts(model, Axis(None, 2, 0))
    tensors = model.state_dict()
    assert cuts.keys() - tensors.keys() <= {key for key in cuts if key.endswith(".bias")}
    held = sum((cuts[key].take(t) if key in cuts else t).numel() for key, t in tensors.items())
    assert 0.5 < held / sum(t.numel() for t in tensors.values()) < 0.53


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "quantization", "ranks"),
    [("wan-1.3b", "off", 2), ("qwen-image", "off", 4), ("z-image", "int8", 2), ("flux.1-dev", "int8", 8)],
)
def test_the_plan_knows_a_ranks_activations(tiny, tmp_path, monkeypatch, name, quantization, ranks):
    """Counted at the released sizes. A request is refused by the certain part, so that must not be too high."""
    folder = released_folder(name, tiny, tmp_path / name)
    without_files(monkeypatch)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_: None)  # The meta device has no values to sum.
    counted = Counted(name, folder, {"tp_size": ranks})
    counted.request = request = counted.pipeline.check(["cat"], quantization=quantization, num_inference_steps=2)
    counted.pipeline.weights.split(Axis(None, ranks, 0))
    certain = certain_dit_bytes(counted.family, request.options, counted.pipeline.degrees)
    one_ranks = activation_bytes(counted.family, request.options, request, Degrees(), False)["dit"]
    assert certain <= counted.peaks(frozenset())["dit"] <= counted.estimates(False)["dit"] < one_ranks


@pytest.mark.slow
@pytest.mark.parametrize(("name", "ranks"), [("wan-1.3b", 2), ("z-image", 8), ("flux.2-dev", 8)])
def test_the_plan_knows_what_a_rank_gathers(tiny, tmp_path, monkeypatch, name, ranks):
    folder = released_folder(name, tiny, tmp_path / name)
    without_files(monkeypatch)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda *_: None)
    counted = Counted(name, folder, {"tp_size": ranks, "dit_precision": "fp32"})
    counted.request = counted.pipeline.check(["cat"], quantization="int8", num_inference_steps=2)
    counted.pipeline.weights.split(Axis(None, ranks, 0))
    peak = counted.peaks(frozenset())["dit"]
    assert peak <= counted.estimates(False)["dit"] <= 1.5 * peak
