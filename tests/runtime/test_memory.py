"""The memory plan: its estimates against peaks counted at the released sizes, and what it decides from them."""

import functools
import gc
import math

import numpy as np
import pytest
import torch

import ditfuse
from ditfuse import DitfuseWarning, InputError, io
from ditfuse.io.deltas import Delta, Dora, Hadamard, Kronecker, Product, Span
from ditfuse.io.stored import Stored
from ditfuse.io.weight import Weight
from ditfuse.options import EngineOptions, parse_options
from ditfuse.pipelines import open_pipeline
from ditfuse.runtime import device as devices
from ditfuse.runtime import memory, offload, quant
from ditfuse.runtime.component import Placement
from serve.harness import hosted
from support.counting import META, Counted
from support.families import guided_request, picture
from support.inside import dit_of
from support.loras import save_lora
from support.released_sizes import LiveBytes, released_folder, without_files

GIB = 2**30
RELEASED = (
    "wan-1.3b wan-14b wan2.1-i2v wan2.2-i2v wan2.2-ti2v longlive mova qwen-image z-image flux.1-dev flux.2-dev ming"
)
CARDS = (8, 12, 16, 24, 80)
CONTEXT = int(1.1 * GIB)  # What the driver and torch's context take of a card.
BOTH = frozenset(("vae", "vae_encoder"))
# At their default sizes, these need a larger card, and are told so.
TOO_SMALL = {"wan-14b": [8], "wan2.1-i2v": [8], "wan2.2-i2v": [8], "longlive": [8, 12, 16, 24], "mova": [8, 12, 16]}


@pytest.fixture
def released(tiny, tmp_path, monkeypatch):
    def make(name, flags=None, kind="BF16", **request):
        folder = released_folder(name, tiny, tmp_path / name)
        without_files(monkeypatch, kind)
        return Counted(name, folder, flags, **request)

    return make


def assert_estimates_hold(counted, tiled):
    estimates = counted.estimates(bool(tiled))
    for stage, peak in counted.peaks(tiled).items():
        assert peak <= estimates[stage], stage
        if stage != "text_encoder":  # Its estimate is under 0.5 GiB, and its peak a fraction of that.
            assert estimates[stage] <= 1.5 * peak, stage


@pytest.mark.parametrize("tiled", [frozenset(), pytest.param(BOTH, marks=pytest.mark.slow)], ids=["whole", "tiled"])
@pytest.mark.parametrize("name", RELEASED.split())
def test_each_stages_estimate_is_a_little_above_its_counted_peak(released, name, tiled):
    assert_estimates_hold(released(name), tiled)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("wan-1.3b", {"sparse_attention": "topk", "dense_steps": 0}),
        pytest.param("flux.2-dev", {"image_path": picture(1024, 1024)}, marks=pytest.mark.slow),
        ("wan-14b", {"sparse_attention": "tile", "dense_steps": 0}),
        ("wan-1.3b", {"num_frames": 1}),
        ("wan-1.3b", {"attention_precision": "int8"}),
        ("wan-1.3b", {"width": 1920, "height": 1088}),
        ("flux.1-dev", {"width": 2048, "height": 2048}),
    ],
)
def test_other_requests_estimates(released, name, options):
    assert_estimates_hold(released(name, **options), frozenset())


@pytest.mark.parametrize("name", ["wan-1.3b", "wan-14b", "qwen-image", "z-image", "flux.1-dev", "flux.2-dev"])
def test_in_int8_a_dit_has_little_over_half_its_bytes(released, name):
    dit = dit_of(released(name).pipeline)
    exact, rounded = (sizes.rest + sum(sizes.blocks) for sizes in map(dit.sizes, (None, "int8")))
    assert 0.5 < rounded / exact <= 0.55


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [*((name, "BF16") for name in RELEASED.split()), ("flux.2-dev", "F8_E4M3")])
def test_on_each_card_the_plan_fits_with_its_reserve_or_says_that_it_does_not(released, name, kind):
    counted = released(name, kind=kind)
    peaks = functools.cache(lambda tiled, placements: counted.peaks(tiled, dict(placements)))
    too_small = []
    for card in CARDS:
        free = card * GIB - CONTEXT
        try:
            plan = counted.plan(free)
        except InputError:
            plan = None
        if plan is None or any("may not fit" in message for message in plan.notes):
            too_small.append(card)
            continue
        for stage, peak in peaks(plan.tiled, tuple(plan.placements.items())).items():
            assert peak + memory.RESERVE <= free, (card, stage, plan.description)
        assert card < 80 or not plan.tiled
    assert too_small == TOO_SMALL.get(name, [])


def delta_of(method, rows, columns):
    """On a DoRA, it is a LoHa, which takes the most room."""
    pair = Product(torch.ones(rows, 4), torch.ones(4, columns))
    kronecker = Kronecker(Product(torch.ones(16, 16)), Product(torch.ones(rows // 16, columns // 16)))
    matrix = {"lora": pair, "lokr": kronecker}.get(method, Hadamard(pair, pair))
    dora = {"dora": Dora(torch.ones(rows, 1, 1)), "dora by input": Dora(torch.ones(1, columns, 1))}.get(method)
    return Delta([Span(0, rows)], 1.0, matrix, dora)


@pytest.mark.parametrize(
    "method", [None, "lora", *(pytest.param(m, marks=pytest.mark.slow) for m in ("lokr", "dora", "dora by input"))]
)
@pytest.mark.parametrize("kind", ["BF16", "F8_E4M3", "GGUF Q4_K", "GGUF Q6_K", "I8", "quantised by us"])
def test_the_room_for_one_layer_of_flux_2(monkeypatch, kind, method):
    shape = 55296, 6144
    nbytes = math.prod(shape) // 256 * {"BF16": 512, "GGUF Q4_K": 144, "GGUF Q6_K": 210}.get(kind, 256)
    scale = torch.ones(shape[0], 1) if kind in ("F8_E4M3", "I8") else None
    held = {"BF16": Weight, "I8": quant.StoredInt8Weight, "quantised by us": quant.Fp8Weight}
    stored = Stored(None, shape, kind, nbytes=nbytes, scale=scale, group=256 * (kind == "I8"))
    weight = held.get(kind, quant.PackedWeight)(["w"], shape, [stored], torch.bfloat16)
    weight.deltas = [delta_of(method, *shape)] if method else []
    raw = torch.empty(weight.nbytes, dtype=torch.uint8, device=META)
    for module in (io.weight, quant):
        monkeypatch.setattr(module, "read_together", lambda pairs: None)
    with LiveBytes() as counter:
        weight.read_into(weight.view(raw), META) if kind in held else weight.operand(raw)
    assert counter.peak <= weight.scratch_bytes(bool(method)) <= 1.3 * counter.peak
    assert method or kind == "quantised by us" or counter.peak < 0.8 * GIB


def test_the_plan_counts_only_the_layers_that_change_and_the_adapters_that_stay_on_the_device(released):
    def entry(counted, name, layer):
        component = counted.pipeline.weights[name]
        delta = delta_of("lokr", *component.module.get_parameter(layer).shape)
        return memory._entry(component, None, {layer: [delta]}, torch.device("cuda"))

    counted = released("qwen-image", kind="F8_E4M3")
    assert entry(counted, "transformer", "double_blocks.0.image.out.weight").adapters == 4 * (16**2 + 192**2)
    encoder = entry(counted, "text_encoder", "layers.0.self_attn.q_proj.weight")
    assert encoder.adapters == 0 and 4 * 3584**2 < encoder.sizes.scratch < 0.2 * GIB  # Its vocabulary would take 2.


def modes(plan):
    return " ".join(placement.mode for placement in plan.placements.values())


@pytest.mark.parametrize(
    ("free", "flags", "expected"),
    [
        (80, {}, "resident resident whole"),
        (80, {"text_encoder_cpu_offload": False}, "resident resident resident"),
        (11.85, {}, "resident resident layerwise"),
        (10, {}, "whole resident whole"),
        (80, {"max_memory": "10GiB"}, "whole resident whole"),
        (3, {}, "layerwise resident layerwise"),
        (80, {"dit_layerwise_offload": True, "vae_cpu_offload": True}, "layerwise whole whole"),
    ],
)
def test_the_plan_offloads_no_more_than_it_must(released, free, flags, expected):
    assert modes(released("wan-1.3b", flags).plan(int(free * GIB))) == expected


def test_short_ram_goes_to_the_dit_and_the_rest_streams_from_disk(released):
    plan = released("wan-1.3b").plan(3 * GIB, host=8 * GIB)
    assert (plan.placements["transformer"].pinned, plan.placements["text_encoder"].in_host_memory) == (True, False)
    assert plan.description == (
        "3.0 GiB on cuda:0: transformer 2.7 GiB layer by layer from RAM, vae 484.1 MiB resident, "
        "text_encoder 10.6 GiB layer by layer from disk"
    )


def test_both_experts_are_pinned_in_80_gib_of_ram(released):
    placements = released("wan2.2-i2v").plan(24 * GIB - CONTEXT, host=76 * GIB).placements
    assert placements["transformer"].pinned and placements["transformer_2"].pinned


def test_pinned_memory_has_its_exact_size_and_is_unpinned_when_it_dies(monkeypatch):
    pinned = {}

    class Runtime:
        def cudaHostRegister(self, address, size, flags):
            pinned[address] = size
            return 0

        cudaHostUnregister = staticmethod(pinned.pop)

    monkeypatch.setattr(torch.cuda, "cudart", Runtime)
    monkeypatch.setattr(torch.cuda, "check_error", lambda code: None)
    buffer = offload.buffer_of(5 * 2**20 + 512, "cpu", pinned=True)
    view = buffer[9:]
    assert pinned == {buffer.data_ptr(): 5 * 2**20 + 512} and buffer.data_ptr() % 4096 == 0
    del buffer
    assert pinned
    del view
    gc.collect()
    assert not pinned


def test_if_nothing_fits_it_is_said_before_loading(tiny_wan, released, monkeypatch):
    monkeypatch.setattr(Stored, "read_bytes", lambda *_: pytest.fail("weights were read"))
    with pytest.raises(InputError, match=r"nothing fits: .* 1\.0 KiB is what --max-memory allows"):
        ditfuse.load(tiny_wan, max_memory="1KiB")
    with pytest.raises(InputError, match=r"the dit stage needs 3\.\d GiB, and 3\.0 GiB is what cuda:0 has free"):
        released("wan-1.3b", {"dit_layerwise_offload": False}).plan(3 * GIB)


def test_each_request_is_planned_for_its_own_size(tiny_wan, tmp_path):
    small = {"height": 16, "width": 16, "num_frames": 1, "num_inference_steps": 1, "guidance_scale": 1}
    large = {**small, "height": 128, "width": 128, "num_frames": 9}
    exact = ditfuse.load(tiny_wan, device="cpu")
    family = exact.family
    request = exact.check(["cat"], **large)
    needed = max(memory.activation_bytes(family, request.options, request, exact.degrees, False).values())
    pipeline = ditfuse.load(tiny_wan, device="cpu", max_memory=needed + sum(exact.weights["vae"].sizes(None)[:1]))
    for options, mode in ((small, "resident"), (large, "whole"), (small, "resident")):
        assert np.array_equal(pipeline.generate("cat", **options).frames, exact.generate("cat", **options).frames)
        assert dit_of(pipeline).placement.mode == mode and memory._WORDS[mode] in pipeline.memory_plan.split(",")[0]
    with hosted(pipeline, tmp_path / "jobs") as api:
        api.content(api.create({"prompt": "cat", **large}))
        assert dit_of(pipeline).placement.mode == "whole"
        refused = api.ended(api.create({"prompt": "cat", **large, "height": 2048, "width": 2048, "num_frames": 241}))
        assert "nothing fits" in refused["error"]["message"]


def test_decoding_that_would_not_fit_is_in_tiles_from_the_start(monkeypatch):
    pipeline = ditfuse.load("demo", device="cpu", max_memory="300MB")
    vae = pipeline.family.vae.model
    sides = set()

    def decode_tile(latents, history):
        sides.update(latents.shape[2:])
        return (torch.zeros(3, frames, *(side * vae.stride for side in latents.shape[2:])) for frames in (1, 4))

    monkeypatch.setattr(vae, "decode_tile", decode_tile)
    with pytest.warns(DitfuseWarning, match="decoded in tiles"):
        output = pipeline.decode(torch.randn(1, vae.channels, 2, 1024 // vae.stride, 1024 // vae.stride))
    assert max(sides) * vae.stride == 256 and output.settings["vae_tiling"]


def test_an_image_that_would_not_fit_is_encoded_in_tiles(tiny):
    request = {**guided_request("wan2.1-i2v"), "image_path": picture(768, 32), "height": 32, "width": 768}
    with pytest.warns(DitfuseWarning, match="image is encoded in tiles"):
        output = ditfuse.load(tiny("wan2.1-i2v"), device="cpu", max_memory="12MB").generate("cat", **request)
    whole = ditfuse.load(tiny("wan2.1-i2v"), device="cpu").generate("cat", **request)
    assert output.settings["image_tiling"] and 0 < (output.latents - whole.latents).norm() < 0.02 * whole.latents.norm()
    asked = ditfuse.load(tiny("wan2.1-i2v"), device="cpu", vae_tiling=True).generate("cat", **request)
    assert "image_tiling" not in asked.settings and torch.equal(asked.latents, whole.latents)


def test_a_copy_in_ram_outlasts_a_request_for_which_the_dit_is_resident(tiny_wan, monkeypatch):
    dit = dit_of(ditfuse.load(tiny_wan, device="cpu"))
    expected = {name: tensor.clone() for name, tensor in dit.load().state_dict().items()}
    offloaded = Placement("whole", in_host_memory=True)
    dit.configure(None, dit.deltas, offloaded)
    dit.stage()
    monkeypatch.setattr(Stored, "read_bytes", lambda *_: pytest.fail("weights were read"))
    for placement in (Placement(), offloaded, Placement()):
        dit.configure(None, dit.deltas, placement)
        torch.testing.assert_close(dit.load().state_dict(), expected, rtol=0, atol=0)


def test_decoding_alone_loads_no_dit_even_if_a_lora_is_named(tiny_wan, tmp_path):
    engine = parse_options(EngineOptions(), {"lora_path": save_lora(tiny_wan, tmp_path / "lora.safetensors")})
    pipeline = open_pipeline(tiny_wan, engine)
    pipeline.prepare(pipeline.check_latents(torch.zeros(1, pipeline.family.vae.model.channels, 1, 2, 2)))
    assert [component.spec.name for component in pipeline.weights if component.is_loaded] == ["vae"]


def test_steps_that_are_too_many_for_a_table_are_not_counted_as_one(tiny):
    pipeline = ditfuse.load(tiny("qwen-image"), device="cpu")
    options = (pipeline.check(["cat"], num_inference_steps=steps).options for steps in (2, 100, 1000))
    two, tabled, untabled = (pipeline.family.dit_bytes(each, 64, 1) for each in options)
    assert untabled <= two < tabled


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 900, "memory.stat": "anon 150\nfile 700\nshmem 50"}),
        (
            "0::/slurm/job_7/step_0",
            {
                "slurm/job_7/memory.max": 900,
                "slurm/job_7/memory.stat": "anon 200\nshmem 0",
                "slurm/job_7/step_0/memory.max": "max",
                "slurm/job_7/step_0/memory.stat": "anon 100\nshmem 0",
            },
        ),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7\n0::/",
            {
                "memory/slurm/memory.limit_in_bytes": 900,
                "memory/slurm/memory.stat": "rss 1\ntotal_rss 200\ntotal_cache 600",
                "memory/slurm/job_7/memory.limit_in_bytes": 2**63 - 4096,
                "memory/slurm/job_7/memory.stat": "total_rss 100",
            },
        ),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 900, "memory/memory.stat": "total_rss 200"}),
    ],
    ids=["v2", "v2 nested", "v1 nested", "v1 in a container"],
)
def test_a_control_groups_limit_is_honoured(tmp_path, monkeypatch, groups, files):
    for name, content in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": c for n, c in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(devices, "ROOT", tmp_path)
    assert devices.free_host_bytes() == 700
    with pytest.raises(InputError, match="the frames alone"):
        devices.check_fits_in_ram(901, "the frames", "")


@pytest.mark.parametrize(("given", "meant"), [("12GB", 12e9), ("1.5 GiB", 1.5 * GIB), (24, 24 * GIB), (10**6, 10**6)])
def test_amounts_of_memory(given, meant):
    assert parse_options(EngineOptions(), {"max_memory": given}).max_memory == meant
