"""Wan from a first frame and a last."""

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import ditfuse
from ditfuse import InputError
from support.checkpoints import edit_json
from support.families import ANY, FROM_IMAGE, assert_parity, guided_request, picture, wan_21_i2v
from support.single_files import respelled

LAST = picture(160, 96).transpose(Image.Transpose.ROTATE_180)
BOTH = {**FROM_IMAGE, **ANY, "last_image_path": LAST}


@pytest.fixture(scope="module")
def flf2v(tmp_path_factory):
    folder = tmp_path_factory.mktemp("flf2v")
    torch.manual_seed(0)
    wan_21_i2v(pos_embed_seq_len=10).save_pretrained(folder)
    edit_json(folder / "scheduler/scheduler_config.json", flow_shift=16.0)
    return folder


def test_flf2v_equals_diffusers(flf2v):
    output, _ = assert_parity(flf2v, "cat", **BOTH)
    assert (output.settings["model_id"], output.settings["flow_shift"]) == ("Wan2.1-FLF2V-14B-720P", 16)
    assert isinstance(output.settings["last_image_path"], str)


@pytest.mark.parametrize("frames", [5, 13])
def test_wan_22_equals_diffusers(tiny, frames):
    assert_parity(
        tiny("wan2.2-i2v"), "cat", **guided_request("wan2.2-i2v") | {"num_frames": frames}, last_image_path=LAST
    )


def test_its_file_in_the_authors_names_runs_over_the_i2v_folder(tiny, flf2v, tmp_path):
    pipeline = ditfuse.load(flf2v, dit_precision="fp32", device="cpu")
    tensors = respelled(pipeline.family.dit.model)
    assert "img_emb.emb_pos" in tensors
    save_file(tensors, tmp_path / "flf2v.safetensors")
    other = ditfuse.load(tiny("wan2.1-i2v"), transformer_path=tmp_path / "flf2v.safetensors", dit_precision="fp32")
    assert other.defaults.negative_prompt.startswith("镜头切换\N{FULLWIDTH COMMA}色调艳丽")
    with pytest.raises(InputError, match="has no image_encoder"):
        ditfuse.load(tiny("wan2.1-t2v"), transformer_path=tmp_path / "flf2v.safetensors")
    assert other.check(["cat"], **BOTH).options.flow_shift == 16
    assert other.generate("cat", **BOTH).frames.shape == (9, 48, 80, 3)


def test_tiles_see_their_own_part_of_the_last_frame(tiny):
    vae = ditfuse.load(tiny("wan2.2-i2v"), dit_precision="fp32", device="cpu").family.vae.model
    first, last = torch.rand(2, 3, 16, 448)
    with torch.no_grad():
        tiled = vae.encode(first, 5, True, last)
        right = vae.encode(first[..., 192:], 5, False, last[..., 192:])
    torch.testing.assert_close(tiled[..., 32:], right[..., 8:])


def test_refusals(tiny, flf2v):
    for folder, changes, message in (
        (flf2v, {"last_image_path": None}, "needs the last frame too"),
        (flf2v, {"image_path": None}, "give one as image_path"),
        (flf2v, {"image_path": [LAST, LAST]}, "names 2 images"),
        (flf2v, {"num_frames": 1}, "more than one frame"),
        (tiny("wan2.1-i2v"), {}, "last_image_path .* is not supported"),
        (tiny("wan2.2-ti2v"), {}, "last_image_path .* is not supported"),
    ):
        with pytest.raises(InputError, match=message):
            ditfuse.load(folder).check(["cat"], **BOTH | changes)
