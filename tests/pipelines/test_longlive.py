import dataclasses
import functools
import json
import os
import signal

import av
import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file

import ditfuse
from ditfuse import DitfuseWarning, InputError, ops
from ditfuse.cli import main
from ditfuse.models import nvfp4
from ditfuse.models.context import Context
from ditfuse.models.kv_cache import KVCache, Window
from ditfuse.offline import progress
from ditfuse.pipelines.wan import padded_text
from support import inside
from support.families import picture
from support.inside import dit_of
from support.plain_longlive import fake_quantised, rollout
from support.reference import cases
from support.single_files import respelled
from support.systems import LONGLIVE, save_longlive

CUT = "The scene transitions. "
PLAIN = {name: value for name, value in LONGLIVE.items() if not name.startswith("shot_")}


def loaded(folder, **engine):
    return ditfuse.load(folder, **{"transformer_path": folder / "longlive.pt", "dit_precision": "fp32", **engine})


@pytest.fixture(scope="module")
def pipeline(tiny):
    return loaded(tiny("longlive"))


def sampled(pipeline, options, texts, negative=None, image=None, seed=0, noise=None):
    """The latents, from text that is already encoded."""
    options = dataclasses.replace(options, seed=seed)
    sampler = inside.sampling(pipeline, options, {**texts, options.negative_prompt: negative}, image)
    sampler.noise = noise or sampler.noise
    return inside.sampled(pipeline, sampler)


def as_diffusers(pipeline):
    model = WanTransformer3DModel.from_pretrained(pipeline.family.checkpoint.folder / "transformer")
    model.load_state_dict(respelled(dit_of(pipeline).load(), spelling=0))
    return model


def for_case(case, tmp_path):
    record, config = json.loads(case.read_text()), json.loads((case.parent / "checkpoint/config.json").read_text())
    base = save_longlive(tmp_path, config["head_dim"], config["text_dim"])
    engine = {"model_id": "longlive", "kv_cache_quant": record["settings"].pop("kv_quant"), "device": "cpu"}
    stored = load_file(case.with_suffix(".safetensors"))
    return loaded(base, transformer_path=case.parent / record["checkpoint"], **engine), record, stored


@cases("longlive")
def test_the_authors_video(case, tmp_path):
    pipeline, record, stored = for_case(case, tmp_path)
    names = {"sampling_steps": "num_inference_steps", "timestep_shift": "flow_shift", "inference_t_scale": "t_scale"}
    given = {names.get(name, name): value for name, value in record["settings"].items() if value is not None}
    assert (given.pop("rope_method", "linear"), given.pop("original_seq_len", None)) == ("linear", None)
    given |= {"height": 16 * record["latent_height"], "width": 16 * record["latent_width"]}
    # A label may stand for several embeddings, so each block's is made its own.
    labels = [f"{label}#{number}" for number, label in enumerate(record["prompts"])]
    image = stored["image_latent"].view(-1, 1, *stored["noise"].shape[2:]) if "image_latent" in stored else None
    given |= {"block_prompts": labels, "num_frames": 4 * record["num_frames"] - 3}
    options = pipeline.check(["x"], image_path=None if image is None else picture(), **given).options
    for sample, (noise, expected) in enumerate(zip(stored["noise"], stored["latents"], strict=True)):
        frames, embeds = (
            iter(noise),
            stored["prompt_embeds"].view(-1, len(labels), 1, *stored["prompt_embeds"].shape[-2:]),
        )

        def draw(shape, frames=frames):
            return torch.stack([next(frames) for _ in range(shape[1])])[None]

        negative = (
            stored["negative_prompt_embeds"].view(-1, 1, *embeds.shape[-2:])[0]
            if pipeline.family.is_guided(options)
            else None
        )
        first = None if image is None else image[[sample % len(image)]].transpose(1, 2)
        ours = sampled(
            pipeline, options, dict(zip(labels, embeds[sample % len(embeds)], strict=True)), negative, first, noise=draw
        )
        error = ours[0].transpose(0, 1) - expected
        if "suggested_float32_max_abs_error" in record and pipeline.family.engine.kv_cache_quant == "off":
            assert error.abs().max() <= record["suggested_float32_max_abs_error"]
        else:  # A rounding that flips grows along the video.
            assert error.norm() <= record.get("suggested_float32_relative_error", 5e-3) * expected.norm()


@cases("longlive")
def test_the_authors_single_pass_with_and_without_their_lora(case, tmp_path):
    pipeline, record, stored = for_case(case, tmp_path)
    assert pipeline.family.dit.model.width == json.loads((case.parent / "checkpoint/config.json").read_text())["dim"]
    for name, lora in (("velocity", None), ("velocity_lora", case.parent / "checkpoint/generator_lora.safetensors")):
        if f"forward.{name}" in stored:
            pipeline.set_lora(lora)
            x, dit = stored["forward.input"].transpose(1, 2), dit_of(pipeline).load()
            ours = dit(
                x,
                stored["forward.timestep"].unique(),
                padded_text(stored["forward.prompt_embeds"]),
                Context(),
            )
            error = ours.transpose(1, 2) - stored[f"forward.{name}"]
            assert error.abs().max() <= record["suggested_float32_max_abs_error"]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"guidance_scale": 2.5, "t_scale": 0.5, "multi_shot_rope_offset": 3},
        {"image_path": picture(), "multi_shot_sink": False},
        {"independent_first_frame": True, "sink_size": 1},
        {"use_relative_rope": True, "t_scale": 2, "local_attn_size": 7},
        {"shot_clean_recache": True, "local_attn_size": 8},
        {"sink_size": 3, "local_attn_size": 5},
        {"sink_size": 0, "local_attn_size": -1, "num_inference_steps": 3},
        {"kv_cache_quant": "nvfp4", "guidance_scale": 2},
    ],
    ids=lambda changes: "-".join(changes) or "released",
)
def test_against_a_literal_cache_on_diffusers_model(tiny, changes):
    changes = dict(changes)
    pipeline = loaded(
        tiny("longlive"), kv_cache_quant=(quantise := bool(changes.pop("kv_cache_quant", None))), device="cpu"
    )
    labels = ["a", "b", CUT + "c", "c", "c", CUT + "d", "d"]
    options, texts = pipeline.check(["x"], **{**PLAIN, **changes}, block_prompts=labels).options, {}
    for label in labels:
        texts[label] = torch.nn.functional.pad(torch.randn(1, 9, 24), (0, 0, 0, 503))
    negative = torch.randn(1, 512, 24) if "guidance_scale" in changes else None
    image = torch.randn(1, 48, 1, 2, 6) if "image_path" in changes else None
    ours = sampled(pipeline, options, texts, negative, image, seed=5)
    model = as_diffusers(pipeline)
    noise = torch.randn(1, ours.shape[2], 48, 2, 6, generator=torch.Generator().manual_seed(5)).transpose(1, 2)
    script = [texts[label] for label in labels], [label.startswith(CUT) for label in labels]
    expected = rollout(model, noise, *script, options, negative, image, quantise)
    if quantise:
        unquantised = rollout(model, noise, *script, options, negative, image)
        assert (ours - expected).norm() < 0.1 * (unquantised - expected).norm()
    else:
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)


def test_what_each_block_sees_at_the_released_settings():
    window, holder, seen = Window(32, 8), {}, []
    for block in range(10):
        window.admit(8)
        holder |= dict.fromkeys(window.block, block)
        seen.append("".join(str(holder[slot]) for slot in window.order[::8]))
        if block in (4, 8):
            window.pin_block()
    assert seen[3:] == ["0123", "0234", "0345", "0456", "0467", "0478", "0789"]


def test_nvfp4():
    x = torch.randn(1, 5, 3, 32) * torch.rand(1, 5, 3, 1) ** 4
    x[0, 0, 0, :16], x[0, 1, 0] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * 2) * 8, 0
    scale = nvfp4.matrix_scale(x.abs().max())
    codes, scales = nvfp4.quantize(x, scale)
    assert codes.nbytes + scales.nbytes == x.numel() * 9 / 16
    assert torch.equal(nvfp4.dequantize(codes, scales, scale, nvfp4.byte_values(x.device)), fake_quantised(x))


def test_keys_go_straight_to_their_slots_and_the_clean_pass_stops_early(pipeline, monkeypatch):
    targets, buffers, calls, kernel, buffer = set(), set(), [], ops.qk_norm_rope, KVCache.buffer

    def watched(*arguments, out, **options):
        targets.add(out[1].untyped_storage().data_ptr())
        return kernel(*arguments, out=out, **options)

    monkeypatch.setattr(ops, "qk_norm_rope", watched)
    monkeypatch.setattr(KVCache, "buffer", lambda *args: buffers.add((t := buffer(*args)).data_ptr()) or t)
    dit = dit_of(pipeline).load()
    watched_layers = (dit.blocks[0].ffn, dit.blocks[1].ffn, dit.proj_out)
    hooks = [layer.register_forward_hook(lambda *_, n=n: calls.append(n)) for n, layer in enumerate(watched_layers)]
    pipeline.generate("cat", **LONGLIVE)
    for hook in hooks:
        hook.remove()
    assert targets == buffers and len(buffers) == 2, "one buffer a layer, and none for guidance"
    assert [calls.count(n) for n in range(3)] == [5 * 2 + 4, 5 * 2, 5 * 2]


def test_a_stream_is_the_whole_video_and_takes_new_prompts(pipeline):
    whole, chunks = pipeline.generate("x", **LONGLIVE), []
    for chunk in pipeline.stream("a cat", **PLAIN, num_frames=37):
        chunks.append(chunk)
        if len(chunks) == 2:
            pipeline.set_prompt(CUT + "a dog")
    assert [len(chunk.frames) for chunk in chunks] == [5, 8, 8, 8, 8]
    assert np.array_equal(np.concatenate([chunk.frames for chunk in chunks]), whole.frames)
    assert np.array_equal(pipeline.decode(whole.latents).frames, whole.frames)
    shorter = pipeline.generate("a cat", **PLAIN, num_frames=9)
    assert np.array_equal(shorter.frames, whole.frames[:9]), "a length need not be whole blocks"


def test_past_1024_latent_frames(tiny):
    given = {"height": 32, "width": 32, "num_inference_steps": 1, "num_frame_per_block": 128, "local_attn_size": 256}
    pipeline, text = loaded(tiny("longlive"), device="cpu"), torch.randn(1, 512, 24)
    options = pipeline.check(["x"], **given, num_frames=4 * 1152 - 3, block_prompts=["a"]).options
    noise = torch.randn(1, 1152, 48, 2, 2, generator=torch.Generator().manual_seed(0)).transpose(1, 2)
    expected = rollout(as_diffusers(pipeline), noise, [text] * 9, [False] * 9, options)
    torch.testing.assert_close(sampled(pipeline, options, {"a": text}), expected, rtol=0, atol=1e-4)


def command(folder, *flags):
    plain = [f"--{name.replace('_', '-')}={value}" for name, value in PLAIN.items()]
    files = ["--model-path", folder, "--transformer-path", folder / "longlive.pt", "--dit-precision", "fp32"]
    return main(["generate", *map(str, (*files, *plain, *flags))])


@pytest.mark.parametrize(
    ("name", "content", "flags"),
    [
        ("shots.json", '{"shot_prompts": ["a cat", "a dog"], "shot_durations": [2, 3]}', ["--dit-layerwise-offload"]),
        ("blocks.txt", f"a cat\r\na cat\r\n\r\n{CUT}a dog\r\na dog", ["--num-frames=37", "--kernel-backend=torch"]),
    ],
)
def test_shots_from_a_file(tiny, pipeline, tmp_path, name, content, flags):
    (tmp_path / name).write_text(content, newline="")
    assert (
        command(
            tiny("longlive"), "--shots-path", tmp_path / name, *flags, "--output-file-path", tmp_path / "x.safetensors"
        )
        == 0
    )
    error = load_file(tmp_path / "x.safetensors")["latents"] - pipeline.generate("x", **LONGLIVE).latents
    assert error.abs().max() <= (1e-4 if "--kernel-backend=torch" in flags else 0)


@pytest.mark.parametrize("sent", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_ctrl_c_keeps_what_was_made(tiny, tmp_path, monkeypatch, capsys, request, sent):
    def interrupt(_, done, *rest):
        if done == 5:
            # Called and not sent, since a test runner may keep signals for itself.
            (signal.default_int_handler if sent == "SIGINT" else signal.getsignal(getattr(signal, sent)))(0, None)

    request.addfinalizer(functools.partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))
    monkeypatch.setattr(progress.Progress, "on_progress", interrupt)
    assert command(tiny("longlive"), "--prompt=cat", "--num-frames=1000001", "--output-path", tmp_path) == 130
    (name,) = os.listdir(tmp_path)
    assert capsys.readouterr().out.split() == [str(tmp_path / name)]
    with av.open(str(tmp_path / name)) as file:
        assert len(list(file.decode(video=0))) == 13


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_the_file_is_being_finished_waits_for_it(tiny, tmp_path, monkeypatch, capsys, request, sent):
    usual = signal.default_int_handler if sent == signal.SIGINT else signal.SIG_DFL
    request.addfinalizer(functools.partial(signal.signal, sent, signal.signal(sent, usual)))
    monkeypatch.setattr(os, "fsync", lambda _: signal.getsignal(sent)(sent, None))
    monkeypatch.setattr(signal, "raise_signal", lambda number: signal.getsignal(number)(number, None))
    assert command(tiny("longlive"), "--prompt=cat", "--num-frames=13", "--output-path", tmp_path) == 130
    (name,) = os.listdir(tmp_path)
    assert capsys.readouterr().out.split() == [str(tmp_path / name)]
    with av.open(str(tmp_path / name)) as file:
        assert len(list(file.decode(video=0))) == 13


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local_attn_size": 4}, "must be 8 or more"),
        ({"shot_clean_recache": True, "sink_size": 0}, "needs --multi-shot-sink"),
        ({"shot_prompts": ["a", "b"], "shot_durations": [1]}, "1 values for 2 shot"),
        ({"shot_prompts": ["a", "b", "c"], "num_frames": 61}, "3 shots do not fit in 2"),
        ({"block_prompts": ["a", "b", "c"], "num_frames": 61}, "prompts for 3 blocks"),
        ({"block_prompts": ["a"], "shots_path": "x.txt"}, "either --shots-path or --block-prompts"),
    ],
)
def test_bad_requests(pipeline, options, message):
    with pytest.raises(InputError, match=message):
        pipeline.check(["cat"], **options)


def test_files_and_splits_that_are_refused_or_doubted(tiny, pipeline, tmp_path):
    folder, packed = tiny("longlive"), {"model.blocks.0.ffn.0.quantized_weight_values": torch.ones(2, 2).byte()}
    obsolete = {"generator": {"model.x": torch.ones(1)}, "checkpoint_format": "longlive_generator_te_nvfp4"}
    for number, (content, message) in enumerate((({"generator": packed}, "packed NVFP4"), (obsolete, "obsolete"))):
        torch.save(content, file := tmp_path / f"{number}.pt")
        with pytest.raises(InputError, match=message):
            loaded(folder, transformer_path=file)
    with pytest.raises(InputError, match="use --ulysses-degree"):
        loaded(folder, ring_degree=2, device="cpu")
    with pytest.raises(InputError, match="cannot change midway"):
        ditfuse.load(folder).set_prompt("cat")
    pair = {"lora_A.weight": torch.ones(2, 48), "lora_B.weight": torch.ones(48, 2)}
    torch.save(
        {"generator_lora": {f"base_model.model.blocks.0.self_attn.q.{k}": t for k, t in pair.items()}},
        tmp_path / "lora.pt",
    )
    with pytest.warns(DitfuseWarning, match="counts twice"):
        loaded(folder, lora_path=tmp_path / "lora.pt")
