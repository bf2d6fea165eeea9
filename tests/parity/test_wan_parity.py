"""Our Wan pipeline against diffusers', from the same files."""

import functools
from types import SimpleNamespace

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanTransformer3DModel

import ditfuse
from ditfuse import ops
from ditfuse.models.context import Context
from ditfuse.models.vae import wan as wan_decoder
from ditfuse.ops._attention import ATTENTION
from ditfuse.pipelines.wan import padded_text
from ditfuse.pipelines.wan_defaults import NEGATIVE_PROMPT
from support import families
from support.checkpoints import SMALL, TINY_DIT, WAN_1_3B, save_wan
from support.inside import dit_of

PROMPT = "A curious  raccoon &amp; a cafÃ© 猫\n"


def assert_parity(folder, prompt=PROMPT, engine=None, **options):
    options = {**SMALL, "guidance_scale": 4.0, "negative_prompt": "blurry", **options}
    output, steps = families.assert_parity(folder, prompt, engine, **options)
    assert torch.equal(output.latents, steps[-1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"guidance_scale": 1.0, "negative_prompt": None},
        {"negative_prompt": ""},
        {"negative_prompt": NEGATIVE_PROMPT, "flow_shift": 8.0, "seed": 0},
        {"num_frames": 1, "height": 16, "width": 16, "num_inference_steps": 1},
        {"num_frames": 33, "height": 16, "width": 48, "num_inference_steps": 6},
    ],
    ids=["guided", "unguided", "empty negative", "shifted", "smallest", "long"],
)
def test_every_step_and_frame(tiny_wan, options):
    assert_parity(tiny_wan, **options)


@pytest.mark.parametrize("backend", ["torch", "triton", "cuda-emulated", "hip-emulated"], indirect=True)
def test_other_backends(tiny_wan, backend, monkeypatch):
    if backend == "triton":  # The interpreter would take minutes over the VAE's thousands of rows.
        plain = functools.partial(ops.norm_modulate, backend="torch")
        monkeypatch.setattr(wan_decoder, "ops", SimpleNamespace(linear=ops.linear, norm_modulate=plain))
    engine = {"kernel_backend": backend, "device": str(torch.get_default_device())}
    with torch.device("cpu"):
        assert_parity(tiny_wan, engine=engine, num_frames=5, width=16, num_inference_steps=2)


def test_a_backend_without_key_bias_gets_all_512_text_rows(tiny_wan, monkeypatch):
    dense_only = ATTENTION.backends["sdpa"]._replace(refusal=lambda call: None if call.key_bias is None else "no bias")
    monkeypatch.setitem(ATTENTION.backends, "sdpa", dense_only)
    assert_parity(tiny_wan, engine={"attention_backend": "torch_sdpa", "device": "cpu"}, num_frames=1)


def test_a_prompt_past_512_tokens_is_cut_as_the_reference_cuts_it(tiny_wan):
    with pytest.warns(ditfuse.DitfuseWarning, match="reads only the first 512"):
        assert_parity(tiny_wan, "a long tale " * 60, num_frames=1)


def test_unsharded_with_another_scheduler_and_block_layout(tmp_path):
    dit = {**TINY_DIT, "cross_attn_norm": False, "eps": 1e-2, "patch_size": (1, 2, 1)}
    assert_parity(save_wan(tmp_path, dit, FlowMatchEulerDiscreteScheduler(shift=2.0)), flow_shift=5.0)


def test_at_the_real_1_3b_widths(tmp_path):
    assert_parity(save_wan(tmp_path, {**WAN_1_3B, "num_layers": 2}), num_frames=5, num_inference_steps=2)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
@torch.no_grad()
def test_our_16_bit_dit_is_no_further_from_fp32_than_theirs(tiny_wan, precision, dtype):
    latents, timestep, states = torch.randn(1, 16, 3, 10, 14), torch.tensor([637]), torch.randn(1, 9, 24).to(dtype)
    padded = torch.nn.functional.pad(states, (0, 0, 0, 512 - 9))
    reference = WanTransformer3DModel.from_pretrained(tiny_wan / "transformer")
    exact = reference(latents, timestep, padded.float()).sample
    reference = WanTransformer3DModel.from_pretrained(tiny_wan / "transformer", torch_dtype=dtype)
    theirs = reference(latents.to(dtype), timestep, padded).sample
    dit = dit_of(ditfuse.load(tiny_wan, dit_precision=precision, device="cpu")).load()
    ours = dit(latents, timestep, padded_text(states), Context())
    assert 0 < (ours - exact).norm() <= (theirs - exact).norm()
