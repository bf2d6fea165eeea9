"""Every released LoRA, at full size, on its model."""

import collections
import functools
import math
import re
import warnings

import pytest

import ditfuse
from support import released

pytestmark = [pytest.mark.reference, pytest.mark.slow]
OFFLOADED = dict.fromkeys(("dit_layerwise_offload", "text_encoder_cpu_offload", "vae_cpu_offload"), True)
# This file has each attention layer twice: fused, and split.
REPEATS = {"z_image_anime_z": r"attention_(qkv|out)\."}


def test_no_tensor_is_left_unused_but_those_that_the_model_has_no_place_for(tmp_path, subtests):
    stand_ins = released.stand_ins(tmp_path)

    @functools.lru_cache(1)
    def load(base):
        folder = stand_ins.pipeline(base)
        more = {"image_encoder_cpu_offload": True} if (folder / "image_encoder").exists() else {}
        return ditfuse.load(folder, device="cpu", **OFFLOADED, **more)

    items = {name: stand_ins.item("loras", name) for name in stand_ins.names("loras")}
    assert len(items) >= 37
    for name, item in sorted(items.items(), key=lambda pair: pair[1]["base"]):
        with subtests.test(name):
            check(load(item["base"]), stand_ins.file(name, item), item, item.get("may_leave") or REPEATS.get(name))


def check(pipeline, file, item, may_leave):
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        pipeline.set_lora(file)
    messages = [str(note.message) for note in notes if note.category is ditfuse.DitfuseWarning]
    allowed = {key for key in item["tensors"] if may_leave and re.search(may_leave, key)}
    assert len(messages) == bool(allowed), messages

    # What is held for the weights must be the file's other tensors, each once for a network.
    left = set()
    if allowed:
        count, named = re.fullmatch(r"(\d+) tensor.*?: (.+?)( and \d+ more)?", messages[0]).group(1, 2)
        left = allowed if int(count) == len(allowed) else set(named.split(", "))
        assert set(named.split(", ")) <= left <= allowed and len(left) == int(count)
    networks = [[t for own in c.deltas.values() for delta in own for t in delta.tensors] for c in pipeline.weights]
    held = [{tensor.data_ptr(): tensor.numel() for tensor in tensors} for tensors in networks]
    assert [len(each) for each in held] == [len(tensors) for tensors in networks]
    sizes = [math.prod(shape) for key, (_, shape) in item["tensors"].items() if key not in left and shape]
    assert sorted(collections.ChainMap(*held).values()) == sorted(sizes)
    pipeline.remove_lora()
