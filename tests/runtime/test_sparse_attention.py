import itertools
import math

import pytest
import torch

import ditfuse
from ditfuse import InputError
from ditfuse.models.context import Grid, TokenSequence
from ditfuse.runtime.sparse_attention import SparseAttention, tile_order
from support.families import DISTINCT, assert_parity, guided_request
from support.systems import MOVA

CPU = torch.device("cpu")


def attended(sparse, q, k):
    """[queries, keys]: with one channel of v for each key, the output shows who attends to whom."""
    count = q.shape[1]
    q, k = (torch.nn.functional.pad(t, (0, count - t.shape[3])) for t in (q, k))
    return sparse(q, k, torch.eye(count)[None, :, None])[0, :, 0] > 0


@pytest.mark.parametrize("shape", [(21, 30, 52), (1, 64, 64), (5, 7, 11)])
def test_blocks_are_compact_tiles(shape):
    places = torch.ones(shape).nonzero()
    order = tile_order(places, 128)
    assert order.sort().values.tolist() == list(range(len(places)))
    longest = max(int((tile.amax(0) - tile.amin(0)).max()) + 1 for tile in places[order].split(128))
    assert longest <= (16 if shape[0] == 1 else 10)


def test_a_tile_sees_the_box_round_it_and_all_of_the_text():
    tokens, zeros = TokenSequence(5, 256, grid=Grid(1, (1, 16, 16))), torch.zeros(1, 261, 1, 1)
    seen = attended(SparseAttention(tokens, "tile", 1 - 9 / 16, CPU), zeros, zeros)
    assert seen[:5].all() and seen[:, :5].all()
    image = seen[5:, 5:].view(16, 16, 16, 16)
    for (row, column), (top, left) in (((5, 9), (0, 4)), ((0, 0), (0, 0)), ((15, 15), (4, 4))):
        box = torch.zeros(16, 16, dtype=torch.bool)
        box[top : top + 12, left : left + 12] = True
        assert torch.equal(image[row, column], box)


def test_topk_finds_the_tile_that_matches_however_far():
    (q, k), tiles = torch.zeros(2, 1, 144, 1, 1), tile_order(torch.ones(1, 12, 12).nonzero(), 16).split(16)
    q[:, tiles[0]], k[:, tiles[-1]] = 1, 1
    seen = attended(SparseAttention(TokenSequence(144, grid=Grid(0, (1, 12, 12))), "topk", 7 / 9, CPU), q, k)
    assert seen[tiles[0][3]].nonzero().flatten().tolist() == sorted([*tiles[0].tolist(), *tiles[-1].tolist()])
    assert (seen.sum(1) == 32).all()


@pytest.mark.parametrize(("name", "kind"), list(zip([*DISTINCT, "mova"], ["tile", "topk"] * 5, strict=False)))
def test_every_family(tiny, name, kind):
    request = (MOVA if name == "mova" else guided_request(name)) | {"height": 96, "width": 160 + 64 * ("ti2v" in name)}
    pipeline = ditfuse.load(tiny(name), dit_precision="fp32", sparse_attention=kind, sparsity=0.6)
    exact = pipeline.generate("cat", **request, sparse_attention="off").latents
    torch.testing.assert_close(pipeline.generate("cat", **request, sparsity=0).latents, exact, rtol=0, atol=1e-4)
    assert (pipeline.generate("cat", **request).latents - exact).abs().max() > 1e-2


def plain_mask(q, k, kind, grid, start, size, sparsity):
    """[heads, queries, keys] for [1, heads, tokens, D], where the tokens of `grid` begin at `start`."""
    places = torch.ones(grid).nonzero()
    tiles = [start + tile for tile in tile_order(places, size).split(size)]
    assert len(tiles[-1]) == size, "this formula leaves out a tile that is shared with text"
    if kind == "topk":
        means = [torch.stack([x[0][:, tile].mean(1) for tile in tiles], 1) for x in (q, k)]
        scores = means[0] @ means[1].mT
    else:
        centres = torch.stack([places[tile - start].double().mean(0) for tile in tiles])
        offsets = (centres[:, None] - centres).abs()
        scores = (-offsets.amax(2) - 1e-3 * offsets.norm(dim=2)).repeat(q.shape[1], 1, 1)
    scores.diagonal(0, 1, 2).fill_(math.inf)
    chosen = scores.topk(math.ceil((1 - sparsity) * len(tiles))).indices
    mask = torch.ones(q.shape[1], q.shape[2], k.shape[2], dtype=torch.bool)
    for head, query, key in itertools.product(range(q.shape[1]), range(len(tiles)), range(len(tiles))):
        mask[head, tiles[query][:, None], tiles[key]] = key in chosen[head, query]
    return mask


@pytest.mark.parametrize("kind", ["tile", "topk"])
@pytest.mark.parametrize("name", ["wan2.2-t2v", "qwen-image", "z-image", "flux.1-dev"])
def test_it_is_diffusers_with_the_same_tiles_masked(tiny, monkeypatch, name, kind):
    grid = (3 if "wan" in name else 1, 8, 12)
    count = math.prod(grid)
    attend = torch.nn.functional.scaled_dot_product_attention

    def masked(query, key, value, attn_mask=None, **options):
        tokens = query.shape[2]
        if tokens >= count and tokens == key.shape[2] and query.shape[1] == 3:  # Only the DiTs have three heads.
            start = 0 if name == "z-image" else tokens - count
            masks = [plain_mask(q[None], k[None], kind, grid, start, 16, 0.5) for q, k in zip(query, key, strict=True)]
            attn_mask = torch.stack(masks) if attn_mask is None else torch.stack(masks) & attn_mask
        return attend(query, key, value, attn_mask, **options)

    def edit(pipeline):
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", masked)

    request = {**guided_request(name), "height": 128, "width": 192, "num_inference_steps": 2}
    assert_parity(tiny(name), "cat", {"sparse_attention": kind, "dense_steps": 0, "device": "cpu"}, edit, **request)


def test_the_first_steps_are_dense(tiny_wan):
    pipeline, request, runs = ditfuse.load(tiny_wan), {**guided_request("wan2.1-t2v"), "num_inference_steps": 10}, []
    for options in ({}, {"sparse_attention": "tile"}):
        runs.append([])
        output = pipeline.generate("cat", on_step=lambda *given: runs[-1].append(given[2]), **request, **options)
    assert [torch.equal(*pair) for pair in zip(*runs, strict=True)] == [True] * 3 + [False] * 8
    assert [output.settings[name] for name in ("sparse_attention", "sparsity", "dense_steps")] == ["tile", 0.5, 2]


@pytest.mark.parametrize("side", [16, 64])
def test_too_few_tokens_for_two_tiles(tiny, side):
    pipeline, request = ditfuse.load(tiny("qwen-image"), dit_precision="fp32"), {"height": side, "width": side}
    request |= {"num_inference_steps": 2}
    exact, sparse = (pipeline.generate("cat", **request, sparse_attention=kind).latents for kind in ("off", "topk"))
    torch.testing.assert_close(sparse, exact, rtol=0, atol=1e-4)


def test_what_cannot_work_is_refused(tiny, tiny_wan):
    with pytest.raises(InputError, match=r"--sparsity\) needs sparse_attention"):
        ditfuse.load(tiny_wan, sparsity=0.5)
    with pytest.raises(InputError, match="sdpa skips no blocks"):
        ditfuse.load(tiny_wan, attention_backend="sdpa").check(["cat"], sparse_attention="tile")
    with pytest.raises(InputError, match="not supported by LongLive"):
        ditfuse.load(tiny("longlive"), transformer_path=tiny("longlive") / "longlive.pt", sparse_attention="topk")
