"""8-bit products and attention against the fastest exact ways, at Wan 1.3B's widths."""

import copy
import functools

import diffusers
import pytest
import torch

import contests
import ditfuse
from ditfuse import ops
from ditfuse.ops import _linear
from support.checkpoints import WAN_1_3B, randomized

GPU = torch.cuda.is_available()
BF16 = torch.bfloat16
# Without bf16 instructions, diffusers is five times slower in bf16 than in fp32, which would flatter us.
PRECISION, DTYPE = ("bf16", BF16) if GPU or _linear.multiplies_natively(BF16) else ("fp32", torch.float32)
TOKENS = 32760 if GPU else 4680


def error(result, exact):
    return float((result.float() - exact.float()).norm() / exact.float().norm())


@pytest.mark.parametrize(("inputs", "outputs"), [(1536, 4608), (1536, 1536), (1536, 8960), (8960, 1536)])
def test_a_product_with_its_rotation(device, race, inputs, outputs):
    x, weight, bias = (
        torch.randn(shape, device=device).to(BF16) for shape in ((1, TOKENS, inputs), (outputs, inputs), (outputs,))
    )
    wide = [] if GPU else [t.float() for t in (x, weight, bias)]
    rivals = {
        f"{str(given[0].dtype)[6:]} {route}": functools.partial(ops.linear, *given, backend=route)
        for given in filter(None, ([x, weight, bias], wide))
        for route in _linear.routes(*given, False)
    }
    with ops.reusing_buffers():
        result, ratios = race(functools.partial(ops.linear, x, ops.Int8.of(weight), bias), rivals, 7)
    assert error(result, ops.linear(x, weight, bias)) < 0.015
    assert min(ratios.values()) >= 1.5


@pytest.mark.parametrize("dtype", [BF16] if GPU else [BF16, torch.float32], ids=str)
@pytest.mark.parametrize(("tokens", "heads"), [(32760, 12)] if GPU else [(4096, 6), (14040, 2)])
def test_attention(device, race, tokens, heads, dtype):
    attend = functools.partial(ops.attention, *torch.randn(1, tokens, 3, heads, 128, device=device).to(dtype).unbind(2))
    with ops.reusing_buffers():
        result, ratios = race(functools.partial(attend, precision="int8"), {"exact": attend}, 15)
    assert error(result, attend()) < (0.05 if GPU else 0.015)
    assert ratios["exact"] >= (1.25 if GPU else 1.2)


def test_guided_steps_of_wan(device, race, report, tmp_path):
    sizes = (30, 480, 832, 81) if GPU else (2, 480, 832, 9)
    exact = contests.wan(tmp_path, device, PRECISION, *sizes)
    ours = contests.wan(tmp_path, device, PRECISION, *sizes, quantization="int8", attention_precision="int8")["ours"]
    result, ratios = race(ours, {"exact": exact["ours"], "diffusers": exact["eager"]}, 3, 1)
    distance = error(result, exact["ours"]())
    report(f"relative error {distance:.3f}")
    assert distance < 0.1
    assert ratios["exact"] >= 1.3 and ratios["diffusers"] >= 2


@torch.no_grad()
def test_a_diffusers_model_after_patch_and_quantize(device, race):
    model = randomized(diffusers.WanTransformer3DModel(**{**WAN_1_3B, "num_layers": 30 if GPU else 2}))
    model = torch.nn.Module.to(model, device, DTYPE)
    latents, text = (
        torch.randn(shape, device=device).to(DTYPE) for shape in ((1, 16, TOKENS // 1560, 60, 104), (1, 512, 4096))
    )
    patched, both = copy.deepcopy(model), copy.deepcopy(model)
    ditfuse.patch(patched)
    ditfuse.patch(both, attention_precision="int8")
    ditfuse.quantize(both, "int8")

    def run(model):
        return model(latents, torch.tensor([700.0], device=device), text).sample

    result, ratios = race(lambda: run(both), {"itself": lambda: run(model), "patched": lambda: run(patched)}, 3, 1)
    assert error(result, run(model)) < 0.05
    assert ratios["itself"] >= (1.5 if GPU else 1.4)
