"""Which backend each hot call of each family takes on each card, without a tuning table."""

import functools
from types import SimpleNamespace

import pytest
import torch

from ditfuse.bench.problems import candidates
from ditfuse.bench.recording import model_calls
from ditfuse.bench.shapes import MODELS
from ditfuse.ops import _gpu
from ditfuse.ops._attention import ATTENTION
from ditfuse.ops._int8_attention import INT8_ATTENTION, quantized_call
from ditfuse.ops._int8_product import INT8_PRODUCT
from support import libraries
from support.backends import HAS_TRITON, unavailable

CARDS = "      sm_75   sm_80   sm_89   sm_90   sm_100  sm_120  gfx942  gfx1100"
# With torch alone, and with our native kernels built.
ROUTES = """
rows           cuda    cuda    cuda    cuda    cuda    cuda    hip     hip
dense          sdpa    sdpa    sdpa    cudnn   cudnn   sdpa    sdpa    sdpa
ring           sdpa    sdpa    sdpa    cudnn   cudnn   sdpa    sdpa    sdpa
key_mask       sdpa    sdpa    sdpa    cudnn   cudnn   sdpa    sdpa    sdpa
fp32_bias      sdpa    cuda    cuda    triton  triton  cuda    hip     triton
kv_lens        sdpa    cuda    cuda    triton  triton  cuda    hip     triton
sparse         sdpa    cuda    cuda    triton  triton  cuda    hip     triton
vae            sdpa    sdpa    sdpa    sdpa    sdpa    sdpa    sdpa    sdpa
int8_product   blas    triton  triton  triton  triton  triton  triton  triton
int8_attention widened cuda    cuda    triton  triton  cuda    triton  triton
"""
# What changes with FlashAttention 2 to 4, AITER and SageAttention installed.
WITH_LIBRARIES = """
dense          sdpa    flash   flash   cudnn   cudnn   flash   aiter   aiter
ring           sdpa    flash   flash   cudnn   cudnn   flash   aiter   aiter
"""
# What changes without a GPU toolkit.
WITHOUT_NATIVE = """
rows           triton  triton  triton  triton  triton  triton  triton  triton
fp32_bias      sdpa    triton  triton  triton  triton  triton  triton  triton
kv_lens        sdpa    triton  triton  triton  triton  triton  triton  triton
sparse         sdpa    triton  triton  triton  triton  triton  triton  triton
int8_attention widened triton  triton  triton  triton  triton  triton  triton
"""
# The kinds of attention in each model's blocks, in their order. A ring, sparsity and patched models add the others.
FAMILIES = {
    **dict.fromkeys(("wan-1.3b", "wan-14b", "wan-5b", "longlive"), "dense fp32_bias"),
    "mova": "dense fp32_bias dense dense",
    **dict.fromkeys(("z-image", "qwen-image"), "dense"),
    **dict.fromkeys(("flux.1", "flux.2-klein-4b", "flux.2-klein-9b", "flux.2-dev"), "dense dense"),
}


@pytest.fixture(autouse=True)
def _needs_triton():
    if not HAS_TRITON:
        unavailable("Triton is not installed")


def routes(card, *tables):
    rows = [line.split() for table in tables for line in table.strip().splitlines()]
    return {kind: backends[CARDS.split().index(card)] for kind, *backends in rows}


def build_native(monkeypatch, card):
    module = SimpleNamespace(platform="hip" if card.startswith("gfx") else "cuda")
    matrix_cores = card not in ("sm_75", "gfx1100")
    kernels = _gpu.Kernels(module, matrix_cores, hopper=card == "sm_90", fp8_values=True)
    monkeypatch.setattr(_gpu, "kernels_for", lambda device: kernels)


@functools.cache
def hot_calls(name, dtype):
    """(kind, op, call)"""
    model = MODELS[name]
    calls = model_calls(model, model.tokens, dtype)[0]
    attention = [call for op, call in calls if op is ATTENTION]
    assert ["dense" if call.key_bias is None else "fp32_bias" for call in attention] == FAMILIES[name].split()
    int8_calls = model_calls(model, model.tokens, dtype, "int8")[0]
    products = [("int8_product", op, call) for op, call in int8_calls if op is INT8_PRODUCT]
    if dtype == torch.bfloat16:
        calls += model_calls(model, model.tokens, dtype, "fp8")[0]
        calls += [(op, call) for op, call in int8_calls if op is not INT8_PRODUCT]
    dense = attention[0]
    (_, queries, heads, _), keys, new = dense.q.shape, dense.k.shape[1], dense.q.new_empty
    pixels = new(1, 6240, 1, 384, dtype=torch.float32)
    others = {
        "ring": dense._replace(lse=new(1, heads, queries, dtype=torch.float32), return_lse=True),
        "key_mask": dense._replace(key_bias=new(1, keys)),
        "kv_lens": dense._replace(kv_lens=new(1, dtype=torch.int32)),
        "sparse": dense._replace(block_mask=new(1, heads, -(-queries // 128), -(-keys // 128), dtype=torch.bool)),
        "vae": dense._replace(q=pixels, k=pixels, v=pixels, out=pixels),
    }
    return [
        *(("rows", op, call) for op, call in calls if op is not ATTENTION),
        *zip(FAMILIES[name].split(), [ATTENTION] * len(attention), attention, strict=True),
        *((kind, ATTENTION, call) for kind, call in others.items()),
        *products,
        ("int8_attention", INT8_ATTENTION, quantized_call(dense, False, dense.q.device)[0]),
    ]


def test_every_model_is_in_the_table():
    assert FAMILIES.keys() == MODELS.keys()


@pytest.mark.parametrize("setup", ["torch alone", "libraries", "no toolkit"])
@pytest.mark.parametrize("card", CARDS.split())
def test_routes(monkeypatch, card, setup):
    libraries.install(monkeypatch, card, libraries.EXTRAS if setup == "libraries" else ())
    if setup != "no toolkit":
        build_native(monkeypatch, card)
    expected = routes(card, ROUTES, {"libraries": WITH_LIBRARIES, "no toolkit": WITHOUT_NATIVE}.get(setup, ""))
    for name in FAMILIES:
        for kind, op, call in hot_calls(name, torch.float16 if card == "sm_75" else torch.bfloat16):
            taken = next((backend for backend in op.order(call) if not op.refusal(backend, call)), "torch")
            assert taken == expected[kind], f"{name}, {kind}: {op.form(call)}"


def test_tune_races_every_exact_way_on_an_h100(monkeypatch):
    libraries.install(monkeypatch, "sm_90", libraries.EXTRAS)
    build_native(monkeypatch, "sm_90")
    ways = {kind: " ".join(candidates(op, call)) for kind, op, call in hot_calls("z-image", torch.bfloat16)}
    ours = "cuda/8-waves hopper hopper/2-stages hopper/no-turns hopper/2-stages-no-turns"
    tilings = "triton/128x128x2 triton/128x64x3"
    assert ways["dense"] == f"cudnn flash sdpa triton cuda {ours} flash/2 flash/3 flash/4 {tilings}"
    assert ways["sparse"] == f"triton cuda sdpa {ours} {tilings}"
    assert ways["rows"] == "cuda triton cuda/general triton/more-warps triton/fewer-warps"


def test_an_old_cudnn_is_passed_over(monkeypatch):
    libraries.install(monkeypatch, libraries.CARDS["sm_90"]._replace(cudnn=91002))
    dense = next(call for kind, _, call in hot_calls("z-image", torch.bfloat16) if kind == "dense")
    assert candidates(ATTENTION, dense)[0] == "sdpa"
