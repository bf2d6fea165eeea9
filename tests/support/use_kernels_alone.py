"""A user's script, for an environment that has only ditfuse, torch and numpy. Its last line is torch's version."""

import contextlib
import importlib.util
import io

import torch
import torch.nn.functional as F
from torch.testing import assert_close

import ditfuse
from ditfuse.cli import main
from ditfuse.nn.functional import flash_attn_varlen_func


def use_ops():
    x, scale = torch.randn(1, 5, 64), torch.randn(64)
    for _ in range(2):  # The second launch is cached.
        assert_close(ditfuse.ops.norm_modulate(x, scale, backend="cpu"), F.layer_norm(x, [64], eps=1e-6) * (1 + scale))
    q, mask = torch.randn(1, 5, 2, 8), torch.randn(5, 5)
    expected = F.scaled_dot_product_attention(*[q.transpose(1, 2)] * 3, mask).transpose(1, 2)
    assert_close(ditfuse.ops.attention(q, q, q, mask=mask), expected)
    bounds = torch.tensor([0, 1, 5])
    assert_close(flash_attn_varlen_func(q[0], q[0], q[0], bounds, bounds, 4, 4)[0], q[0, 0])


@torch.no_grad()
def use_layers():
    x = torch.randn(1, 5, 256)
    assert_close(ditfuse.nn.RMSNorm(256)(x), torch.nn.RMSNorm(256)(x))
    assert ditfuse.nn.Attention(256)(x).shape == ditfuse.nn.AdaLayerNormZero(256)(x, emb=x[:, 0])[0].shape
    block = torch.nn.Sequential(torch.nn.LayerNorm(256), torch.nn.Linear(256, 64), torch.nn.Linear(64, 256))
    model = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([block])})
    expected = block(x)
    assert "LayerNorm" in str(ditfuse.patch(model))
    assert_close(block(x), expected)
    ditfuse.quantize(model, "int8")
    assert 1e-3 < (block(x) - expected).norm() / expected.norm() < 0.03


def use_commands():
    small = ["--device", "cpu", "--tokens", "16", "--models", "wan-1.3b"]
    assert main(["doctor", "--device", "cpu"]) == 0
    assert main(["bench", *small, "--ops", "norm_modulate", "--rounds", "1", "--torch-compile", "false"]) == 0
    assert main(["tune", *small, "--ops", "attention"]) == 0
    for command in ([], ["generate"], ["serve"], ["doctor"], ["bench"], ["tune"]):
        with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
            main([*command, "--help"])
        assert shown.getvalue().startswith("usage: ditfuse")


def ask_for_more():
    for command in ("generate", "serve"):
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            assert main([command, "--model-path", "demo"]) == 2
        (line,) = shown.getvalue().splitlines()
        assert f"ditfuse {command} needs" in line and "pip install accelerate av diffusers" in line
        assert ("ditfuse[serve]" in line) == (command == "serve")
    attempts = (
        lambda: ditfuse.load("demo"),
        lambda: ditfuse.Pipeline,
        lambda: ditfuse.Output,
        lambda: ditfuse.nn.AdaLayerNormSingle(8),
        lambda: ditfuse.nn.AdaLayerNormZero(8, 10),
    )
    for attempt in attempts:
        try:
            attempt()
        except ImportError as error:
            assert "pip install" in str(error) and "diffusers" in str(error)
        else:
            raise AssertionError("it ran without its packages")


if __name__ == "__main__":
    assert not any(map(importlib.util.find_spec, ("diffusers", "psutil", "yaml", "PIL", "tqdm", "safetensors")))
    torch.manual_seed(0)
    use_ops()
    use_layers()
    use_commands()
    ask_for_more()
    print(torch.__version__)
