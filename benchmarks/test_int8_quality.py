"""What 8 bits cost on trained models from the Hub. None is a DiT, since no released one can be had for tests.

The text is Python's language reference, and the photographs are scikit-image's: pip install scikit-image
"""

import collections
import copy
import statistics
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers

import ditfuse
from ditfuse import ops
from ditfuse.ops import _int8_attention

DINO, T5, SMOL = "facebook/dinov2-small", "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = " ".join(" ".join(topics[name] for name in ("execmodel", "objects", "naming", "exceptions", "types")).split())
SDPA = F.scaled_dot_product_attention

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def model_and_inputs(name, windows=1):
    if name == DINO:
        data = pytest.importorskip("skimage.data")
        photographs = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
        pixels = torch.stack(
            [F.interpolate(torch.tensor(p).permute(2, 0, 1)[None] / 255, 224, mode="area")[0] for p in photographs]
        )
        mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return transformers.AutoModel.from_pretrained(name), {"pixel_values": (pixels - mean) / std}
    kind = transformers.T5EncoderModel if name == T5 else transformers.AutoModelForCausalLM
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return kind.from_pretrained(name, dtype=torch.float32), {"input_ids": ids[0, : 512 * windows].view(windows, 512)}


def error(result, exact):
    return float((result - exact).norm() / exact.norm())


def attended(q, k, v, options, **ours):
    """An SDPA call on our op. T5's bias for each pair of positions is left out, since the op takes none."""
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    result = ops.attention(q, k, v, scale=options.get("scale"), causal=bool(options.get("is_causal")), **ours)
    return result.transpose(1, 2)


@pytest.mark.parametrize("name", [DINO, T5, SMOL])
def test_each_layers_error(report, name):
    model, inputs = model_and_inputs(name)
    errors = collections.defaultdict(list)

    def compare_products(layer, arguments, exact):
        x, weight, bias = arguments[0], layer.weight, layer.bias
        errors["int8"].append(error(ops.linear(x, ops.Int8.of(weight), bias), exact))
        errors["unrotated"].append(error(ops.linear(x, ops.Int8.of(weight, 1), bias), exact))
        errors["fp8"].append(error(F.linear(ops.Fp8.of(x).widened(), ops.Fp8.of(weight).widened(), bias), exact))

    def compare_attention(q, k, v, **options):
        exact = attended(q, k, v, options)
        errors["attention"].append(error(attended(q, k, v, options, precision="int8-qk"), exact))
        with mock.patch.object(_int8_attention, "takes_fp8_values", lambda *_: True):
            errors["with fp8 values"].append(
                error(attended(q, k, v, options, precision="int8", backend="torch"), exact)
            )
        return SDPA(q, k, v, **options)

    for entry in ditfuse.quantize(copy.deepcopy(model)).quantized:
        model.get_submodule(entry.path).register_forward_hook(compare_products)
    with mock.patch.object(F, "scaled_dot_product_attention", compare_attention):
        model(**inputs)
    means = {kind: statistics.mean(values) for kind, values in errors.items()}
    report(", ".join(f"{kind} {100 * mean:.2f}%" for kind, mean in means.items()))
    # A fifth above what a simulation of the method in fp32 gives for these models.
    assert means["int8"] < 1.2 * 0.011 and means["attention"] < 1.2 * 0.011


@pytest.mark.parametrize("name", [DINO, SMOL])
def test_the_end_result(report, name):
    model, inputs = model_and_inputs(name, windows=8)

    def result_of(model, precision=None):
        def attend(q, k, v, **options):
            return attended(q, k, v, options, precision=precision)

        with mock.patch.object(F, "scaled_dot_product_attention", attend):
            return model(**inputs)[0] if name == DINO else model(**inputs, labels=inputs["input_ids"]).loss.exp()

    exact = result_of(model)
    ditfuse.quantize(model)
    results = {"int8": result_of(model), "with int8 attention": result_of(model, "int8-qk")}
    if name == SMOL:
        report(f"perplexity {exact:.2f}; " + ", ".join(f"{kind} {value:.2f}" for kind, value in results.items()))
        assert all(value < 1.03 * exact for value in results.values())
    else:
        cosines = {kind: F.cosine_similarity(features, exact, dim=-1) for kind, features in results.items()}
        report("; ".join(f"{kind}: cosine {c.mean():.4f}, lowest {c.min():.4f}" for kind, c in cosines.items()))
        assert all(c.mean() > 0.99 for c in cosines.values())
