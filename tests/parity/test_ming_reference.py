"""Every stage against what the authors' code computed."""

import json
import re

import numpy as np
import torch
from safetensors.torch import load_file

import ditfuse
from ditfuse.cli import main
from ditfuse.models.ming_thinker import QUERIES, positions
from ditfuse.pipelines.ming_text import TEMPLATE, glyph_ids, glyph_text
from support.inside import dit_of, encode
from support.reference import cases


def read(case):
    settings = json.loads(case.read_text(encoding="utf-8"))
    options = {name: settings[name] for name in ("height", "width", "guidance_scale", "seed")}
    return settings, {**options, "num_inference_steps": settings["steps"]}, load_file(case.with_suffix(".safetensors"))


def close(ours, theirs, scale=1):
    torch.testing.assert_close(ours, theirs, atol=1e-4 * scale, rtol=0)


def same_picture(frames, image):
    return np.abs(frames[0].astype(int) - image.numpy()).max() <= 1


def recorded(module, pick=lambda inputs, output: output):
    seen = []
    module.register_forward_hook(lambda _, inputs, output: seen.append(pick(inputs, output)))
    return seen


@cases("ming")
def test_text_rules(case):
    settings, _, theirs = read(case)
    assert TEMPLATE.format(settings["prompt"]) == settings["templated_text"]
    for example in [settings, *settings.get("glyph_text_examples", [])]:
        assert glyph_text(example["prompt"]) == (example["glyph_text"] or ""), example["prompt"]
    times, columns = positions(theirs["prompt_ids"].shape[1] + 1)
    assert [times, times, columns] == theirs["position_ids"][:, 0, :-1].tolist()
    if settings["glyph_text"]:
        ids = theirs["byt5_input_ids"]
        assert glyph_ids(settings["glyph_text"], ids.shape[1]) == ids[theirs["byt5_attention_mask"] == 1].tolist()


@cases("ming")
def test_every_stage(case):
    (settings, options, theirs), steps = read(case), []
    pipeline = ditfuse.load(case.parent / "checkpoint", dit_precision="fp32", device="cpu")
    encoders, prompt = pipeline.family.encoders, settings["prompt"]
    layers = encoders.thinker.model.layers
    states = {n: recorded(layer, lambda inputs, _: inputs[0][0].clone()) for n, layer in layers.items()}
    routes = {n: recorded(layer.routers[0]) for n, layer in layers.items() if hasattr(layer, "routers")}
    thought, connected = recorded(encoders.thinker.model), recorded(encoders.projections.model.proj_in)
    connector, byt5 = recorded(encoders.connector.model.norm), recorded(encoders.byt5.model)
    passes = recorded(dit_of(pipeline).module, lambda inputs, output: (inputs[2], -output))
    output = pipeline.generate(prompt, on_step=lambda _, __, latents: steps.append(latents.clone()), **options)

    # We leave out the closing token, which nothing can see.
    assert pipeline.family.tokenizer.ids(prompt) == theirs["input_ids"][0, : -QUERIES - 1].tolist()
    for number, (state,) in states.items():
        close(state, theirs[f"thinker_layer_{number}"][0, :-1])
    for number, ((route,),) in routes.items():
        assert torch.equal(route.experts.sort().values, theirs[f"router_experts_{number}"][0, :-1])
    close(thought[0][0], theirs["query_hidden"][0])
    close(connected[0], theirs["connector_input"])
    close(connector[0], theirs["connector_output"])
    if settings["glyph_text"]:
        close(byt5[0].last_hidden_state[0], theirs["byt5_encoder_output"][theirs["byt5_attention_mask"] == 1])
    close(encode(pipeline, prompt), theirs["condition_embeds"][0])
    captions, predictions = map(torch.cat, zip(*passes[: 1 + (settings["guidance_scale"] > 1)], strict=True))
    close(captions, theirs["dit_cap_feats"], scale=100)  # Its rows have a length of 1,000.
    close(predictions, theirs["dit_output_step0"])
    close(pipeline.family.scheduler(pipeline.check([prompt], **options).options).sigmas, theirs["sigmas"], scale=0.01)
    assert torch.equal(steps[0], theirs["initial_noise"])
    close(torch.cat(steps[1:]), theirs["latents_per_step"])
    close(output.latents, theirs["final_latents"])
    assert same_picture(output.frames, theirs["image"])


@cases("ming")
def test_the_command_line_streaming_a_folder_with_no_byt5(case, tmp_path, capsys):
    (settings, options, theirs), path = read(case), tmp_path / "out.safetensors"
    (folder := tmp_path / "ming").mkdir()
    for entry in (case.parent / "checkpoint").iterdir():
        if entry.name != "byt5":
            (folder / entry.name).symlink_to(entry)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--dit-precision=fp32", "--device=cpu", "--dit-layerwise-offload", "--text-encoder-cpu-offload"]
    flags += ["--max-memory=9MiB", f"--prompt={settings['prompt']}", f"--output-file-path={path}"]
    # A case that has glyphs, and no record of the same request without them, needs the whole folder.
    prefix = "no_glyph." if "no_glyph.image" in theirs else ""
    assert main(["generate", f"--model-path={folder if prefix else case.parent / 'checkpoint'}", *flags]) == 0
    assert re.search("thinker [^,]* layer by layer", capsys.readouterr().err)
    close(load_file(path)["latents"], theirs[prefix + "final_latents"])
    assert same_picture(load_file(path)["frames"].numpy(), theirs[prefix + "image"])
