"""Each layer against its namesake, with the same arguments and the same random state dict."""

import inspect

import pytest
import torch
from accelerate import cpu_offload
from diffusers.models import attention_processor, embeddings, normalization
from diffusers.models.transformers.transformer_flux import FluxAttention, FluxPosEmbed
from torch import randn

from ditfuse import InputError, nn, ops
from ditfuse.bench.recording import recorded_calls
from support import formulas
from support.checkpoints import randomized
from support.checks import angles, random


def check_like(theirs, ours, *args, **kwargs):
    """Results with the kernels, and then gradients."""
    ours.eval().load_state_dict(randomized(theirs).state_dict())
    with torch.no_grad():
        torch.testing.assert_close(ours(*args, **kwargs), theirs(*args, **kwargs), rtol=2e-5, atol=2e-5)
    if names := [name for name, _ in theirs.named_parameters()]:
        gradients = []
        for layer in (ours, theirs):
            results = layer(*args, **kwargs)
            loss = sum(t.sin().sum() for t in (results if isinstance(results, tuple) else [results]))
            gradients.append(torch.autograd.grad(loss, [layer.get_parameter(name) for name in names]))
        torch.testing.assert_close(*gradients, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("shape", [(3, 4), (5, 3, 4), (2, 5, 3, 4), (0, 3, 4)])
@pytest.mark.parametrize(
    ("home", "name", "args", "kwargs"),
    [
        (torch.nn, "LayerNorm", (4,), {}),
        (torch.nn, "LayerNorm", ((3, 4), 0.5), {"bias": False}),
        (torch.nn, "LayerNorm", (4,), {"elementwise_affine": False}),
        (torch.nn, "RMSNorm", (), {"normalized_shape": (3, 4), "eps": 0.5}),
        (normalization, "RMSNorm", (4, 0.5, True, True), {}),
        (normalization, "RMSNorm", (), {"dim": 4, "eps": 0.5, "elementwise_affine": False, "bias": True}),
    ],
)
def test_norms(home, name, args, kwargs, shape):
    check_like(getattr(home, name)(*args, **kwargs), getattr(nn, name)(*args, **kwargs), random(*shape))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_rms_norms_default_eps_is_torchs(dtype):
    x = random(2, 8, dtype=dtype) * torch.finfo(torch.promote_types(dtype, torch.float32)).eps ** 0.5
    with torch.no_grad():
        torch.testing.assert_close(nn.RMSNorm(8, dtype=dtype)(x), torch.nn.RMSNorm(8, dtype=dtype)(x))


@torch.no_grad()
def test_a_norm_modulates_in_the_same_call():
    norm, x, scale, shift = randomized(nn.RMSNorm(8, 0.1)), random(2, 3, 5, 8), random(2, 8), random(2, 8)
    expected = formulas.norm_modulate(x.flatten(1, 2), scale, shift, weight=norm.weight, eps=0.1, rms=True)
    torch.testing.assert_close(norm(x, scale, shift), expected.view(x.shape))


X, EMB, STEPS = random(2, 5, 12) * 0.01, random(2, 12), torch.tensor([3, 1])
SIZES = {"resolution": randn(2, 2), "aspect_ratio": randn(2, 1)}


@pytest.mark.parametrize(
    ("name", "args", "call"),
    [
        ("AdaLayerNorm", (12, 4), {"x": X, "timestep": STEPS[0]}),
        ("AdaLayerNorm", (6, None, 24, True, 0.1, 1), {"x": X, "temb": EMB[:, :6]}),
        ("AdaLayerNormZero", (12,), {"x": X, "emb": EMB}),
        ("AdaLayerNormZero", (12, 4, "fp32_layer_norm", False), {"x": X, "timestep": STEPS, "class_labels": STEPS}),
        ("AdaLayerNormZeroSingle", (12,), {"x": X, "emb": EMB}),
        ("AdaLayerNormSingle", (12,), {"timestep": STEPS}),
        ("AdaLayerNormSingle", (12, True), {"timestep": STEPS, "added_cond_kwargs": SIZES, "batch_size": 2}),
        ("AdaLayerNormContinuous", (12, 6), {"x": X, "conditioning_embedding": EMB[:, :6]}),
        ("AdaLayerNormContinuous", (12, 12, True, 0.1, False, "rms_norm"), {"x": X, "conditioning_embedding": EMB}),
    ],
)
def test_adaptive_norms(name, args, call):
    check_like(getattr(normalization, name)(*args), getattr(nn, name)(*args), **call)


@pytest.mark.parametrize("name", [name for name in nn.__all__ if name.startswith(("Ada", "Attention"))])
def test_constructors_are_diffusers(name):
    ours, theirs = getattr(nn, name), getattr(attention_processor if name == "Attention" else normalization, name)
    ours, theirs = ([(p.name, p.default) for p in inspect.signature(cls).parameters.values()] for cls in (ours, theirs))
    assert ours == theirs


HEADS = {"query_dim": 12, "heads": 3, "dim_head": 8}


@pytest.mark.parametrize(
    ("options", "inputs"),
    [
        ({}, (randn(2, 5, 12),)),
        ({"qk_norm": "rms_norm", "bias": True, "eps": 0.1}, (randn(2, 5, 12), None, randn(2, 5))),
        ({"qk_norm": "rms_norm", "elementwise_affine": False}, (randn(2, 5, 12), None, randn(2, 5, 5))),
        ({"qk_norm": "layer_norm", "out_dim": 16, "out_bias": False}, (randn(2, 5, 12),)),
        ({"qk_norm": "fp32_layer_norm", "dropout": 0.5}, (randn(2, 5, 12),)),
        ({"scale_qk": False, "upcast_softmax": True}, (randn(2, 5, 12),)),
        ({"cross_attention_dim": 6, "cross_attention_norm": "layer_norm"}, (randn(2, 5, 12), randn(2, 7, 6))),
        ({"cross_attention_dim": 6}, (randn(2, 5, 12), randn(2, 7, 6), torch.rand(2, 1, 7) < 0.7)),
        ({"norm_num_groups": 2, "residual_connection": True, "rescale_output_factor": 2}, (randn(2, 12, 3, 4),)),
    ],
)
def test_attention(options, inputs):
    check_like(attention_processor.Attention(**HEADS, **options), nn.Attention(**HEADS, **options), *inputs)


@torch.no_grad()
def test_joint_attention_with_rotation_is_fluxs():
    options = {**HEADS, "added_kv_proj_dim": 6, "context_pre_only": False, "bias": True}
    theirs, ours = randomized(FluxAttention(**options)), nn.Attention(**options, qk_norm="rms_norm")
    ours.load_state_dict(theirs.state_dict())
    attention_processor.Attention(**options, qk_norm="rms_norm").load_state_dict(ours.state_dict())
    x, text, ids = randn(2, 5, 12), randn(2, 3, 6), torch.randint(50, (8, 2))
    expected = theirs(x, text, image_rotary_emb=FluxPosEmbed(100, [2, 6])(ids))
    torch.testing.assert_close(ours(x, text, rotation=nn.RotaryEmbedding([2, 6], 100)(ids)), expected)


@torch.no_grad()
@pytest.mark.parametrize("qk_norm", ["rms_norm_across_heads", "layer_norm_across_heads"])
def test_causal_attention_with_fewer_key_heads(qk_norm):
    options = {**HEADS, "kv_heads": 1, "qk_norm": qk_norm}
    theirs, ours = randomized(attention_processor.Attention(**options)), nn.Attention(**options, is_causal=True)
    ours.load_state_dict(theirs.state_dict())
    x, rotation = randn(2, 5, 12), angles(5, 4)
    q, k, v = (
        t.unflatten(2, (-1, 8)) for t in (theirs.norm_q(theirs.to_q(x)), theirs.norm_k(theirs.to_k(x)), theirs.to_v(x))
    )
    q, k = (formulas.norm_rope(t, None, *rotation) for t in (q, k))
    expected = theirs.to_out[0](formulas.attention(q, k, v, causal=True)[0].flatten(2))
    torch.testing.assert_close(ours(x, rotation=rotation), expected)


@torch.no_grad()
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("qk_norm", ["rms_norm", "layer_norm", "fp32_layer_norm", "layer_norm_across_heads"])
def test_each_qk_norm_is_one_pass_with_the_rotation_and_can_be_offloaded(qk_norm, affine):
    layer = randomized(nn.Attention(**HEADS, qk_norm=qk_norm, elementwise_affine=affine))
    x, rotation = randn(2, 5, 12), angles(5, 4)
    assert [op.name for op, _ in recorded_calls(lambda: layer(x, rotation=rotation))] == ["qk_norm_rope", "attention"]
    expected = layer(x, rotation=rotation)
    torch.testing.assert_close(cpu_offload(layer, x.device)(x, rotation=rotation), expected)


def test_rotary_tables():
    far = torch.tensor([[0, 7], [5, 1_000_003]])
    exact = embeddings.get_1d_rotary_pos_embed(8, far.flatten(), 500.0, use_real=True, freqs_dtype=torch.float64)
    tables = nn.RotaryEmbedding(8, 500.0).bfloat16()(far)
    torch.testing.assert_close(tables, tuple(table[:, ::2].view(2, 2, 4) for table in exact), rtol=0, atol=1e-6)
    points = torch.cartesian_prod(torch.arange(2), torch.arange(3), torch.arange(4))
    expected = tuple(table[:, ::2] for table in FluxPosEmbed(10000, [4, 2, 6])(points))
    torch.testing.assert_close(nn.RotaryEmbedding((4, 2, 6)).grid(2, 3, 4), expected)
    torch.testing.assert_close(nn.RotaryEmbedding(8).grid(5), nn.RotaryEmbedding(8)(torch.arange(5)))


@torch.no_grad()
@pytest.mark.parametrize(("dim", "interleaved"), [(8, True), (24, False)])
def test_qk_layers(dim, interleaved):
    layer, plain = randomized(nn.QKNormRoPE(dim, 0.1, interleaved)), nn.QKNorm(dim, 0.1)
    plain.load_state_dict(layer.state_dict())
    qk, weights, rotation = random(2, 2, 5, 3, 8), (layer.norm_q.weight, layer.norm_k.weight), angles(5, 3)
    for results, tables in ((layer(*qk, *rotation), rotation), (plain(*qk), ())):
        for result, x, weight in zip(results, qk, weights, strict=True):
            torch.testing.assert_close(result, formulas.norm_rope(x, weight, *tables, eps=0.1, interleaved=interleaved))


@torch.no_grad()
def test_layers_compile_whole():
    ada, attention, rotary = (
        nn.AdaLayerNormZeroSingle(12),
        nn.Attention(**HEADS, qk_norm="rms_norm"),
        nn.RotaryEmbedding(8),
    )

    def block(x, mask):
        y, gate = ada(x, EMB)
        return ops.gated_residual(x, attention(y, None, mask, rotary.grid(5)), gate)

    mask = torch.rand(2, 5) < 0.7
    torch.testing.assert_close(torch.compile(block, fullgraph=True, backend="aot_eager")(X, mask), block(X, mask))


BAD = {
    r"the input has shape \[2, 5, 12\]; it must end in \[6\]": lambda: nn.LayerNorm(6, elementwise_affine=False)(X),
    "RMSNorm needs its size": nn.RMSNorm,
    "norm_type is 'group_norm'": lambda: nn.AdaLayerNormZero(4, norm_type="group_norm"),
    "pass emb=": lambda: nn.AdaLayerNormZeroSingle(12)(X),
    "each count must be even": lambda: nn.RotaryEmbedding((4, 3)),
    "theta is 0": lambda: nn.RotaryEmbedding(4, 0),
    "it must end in 2 axes": lambda: nn.RotaryEmbedding((4, 4))(torch.arange(5)),
    "the grid has 1 axes": lambda: nn.RotaryEmbedding((4, 4)).grid(5),
    "qk_norm is 'l2'": lambda: nn.Attention(8, qk_norm="l2"),
    "processor is": lambda: nn.Attention(8, processor=attention_processor.AttnProcessor()),
    "3 key heads divide": lambda: nn.Attention(8, kv_heads=3),
    "it needs context_pre_only": lambda: nn.Attention(8, added_kv_proj_dim=8),
    "joint attention needs": lambda: nn.Attention(12, added_kv_proj_dim=8, context_pre_only=True)(X),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_are_named(message):
    with pytest.raises(InputError, match=message):
        BAD[message]()
