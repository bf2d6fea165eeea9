"""Each released pipeline's ids for awkward prompts, against its tokenizer's files used as its authors use them."""

import functools
import html
import itertools
import json
import re
import unicodedata
import warnings

import ftfy
import pytest
import regex
import tokenizers

from ditfuse import DitfuseWarning
from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from support import released

pytestmark = [pytest.mark.reference, pytest.mark.slow]

PROMPTS = [
    "A raccoon's photo of 1024 cats, 4K.",
    "",
    " ",
    "  two  spaces\u00a0and\ta tab ",
    "\nfirst line\r\n\r\nsecond line\n",
    "一只猫在写“你好”。고양이とねこ",
    "🦝 and 👩\u200d👩\u200d👧🇯🇵",
    "cafe\u0301 \ufb01sh \uff21\uff22 &amp;amp; cafÃ©",
    "a </s> <pad><unk> <s> <extra_id_0> <|endoftext|> <|im_end|> [INST] [IMG] {0} {{ 1 }}",
    "a long tale of 猫 " * 300,
]
QWEN_SYSTEM = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, "
    "spatial relationships of the objects and background:<|im_end|>\n"
)
QWEN_USER = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
MISTRAL = (
    "<s>[SYSTEM_PROMPT]You are an AI that reasons about image descriptions. You give structured responses focusing on "
    "object relationships, object\nattribution and actions without speculation.[/SYSTEM_PROMPT][INST]{}[/INST]"
)
# One for each way to read a prompt.
DISTINCT = ["Wan2.1-T2V-1.3B", "FLUX.1-dev", "Qwen-Image", "Z-Image-Turbo", "FLUX.2-dev", "FLUX.2-klein-4B"]


class Authors:
    def __init__(self, stand_ins):
        self._folder = stand_ins.tokenizer
        self._backend = functools.cache(
            lambda name: tokenizers.Tokenizer.from_file(str(self._folder(name) / "tokenizer.json"))
        )

    def tokens(self, pipeline, prompt):
        if "Wan" in pipeline:
            cleaned = re.sub(r"\s+", " ", html.unescape(html.unescape(ftfy.fix_text(prompt)))).strip()
            return self._encoded("umt5", cleaned)
        if pipeline.startswith("FLUX.1"):
            return self._clip(prompt), self._encoded("t5", prompt, pad="<pad>")
        if pipeline.startswith("Qwen-Image"):
            # Its folder has no tokenizer.json. Qwen3's has the same vocabulary and rules.
            return self._encoded("qwen3", QWEN_SYSTEM + QWEN_USER.format(prompt), limit=34 + 512)
        if pipeline.startswith("Z-Image"):
            return self._encoded("qwen3", QWEN_USER.format(prompt))
        if pipeline == "FLUX.2-dev":
            text = MISTRAL.format(prompt.replace("[IMG]", ""))
            return self._encoded("mistral", text, pad="<pad>", side="left", add_special_tokens=False)
        assert pipeline.startswith("FLUX.2-klein")
        return self._encoded("qwen3", QWEN_USER.format(prompt) + "<think>\n\n</think>\n\n", pad="<|endoftext|>")

    def _encoded(self, name, text, limit=512, pad=None, side="right", **options):
        backend = self._backend(name)
        backend.enable_truncation(limit)
        backend.no_padding()
        if pad:
            backend.enable_padding(direction=side, pad_id=backend.token_to_id(pad), length=limit)
        encoding = backend.encode(text, **options)
        return tuple(encoding.ids), tuple(encoding.attention_mask)

    @functools.cached_property
    def _clip_tables(self):
        vocabulary = json.loads((self._folder("clip") / "vocab.json").read_bytes())
        merges = (self._folder("clip") / "merges.txt").read_text(encoding="utf-8").splitlines()[1:]
        return vocabulary, {tuple(line.split()): rank for rank, line in enumerate(merges)}

    def _clip(self, prompt):
        """Its folder has no tokenizer.json either, so this is its BPE, spelled out."""
        vocabulary, ranks = self._clip_tables
        as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        words = r"<\|endoftext\|>|'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"
        pieces = []
        for word in regex.findall(words, unicodedata.normalize("NFC", prompt).lower()):
            *start, last = as_bytes.pre_tokenize_str(word)[0][0]
            parts = [word] if word == "<|endoftext|>" else [*start, last + "</w>"]
            while merges := [(ranks[pair], n) for n, pair in enumerate(itertools.pairwise(parts)) if pair in ranks]:
                _, n = min(merges)
                parts[n : n + 2] = [parts[n] + parts[n + 1]]
            pieces += parts
        ids = (49406, *(vocabulary[piece] for piece in pieces[:75]), 49407)
        return ids + (49407,) * (77 - len(ids)), (1,) * len(ids) + (0,) * (77 - len(ids))


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    return released.stand_ins(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def authors(stand_ins):
    return Authors(stand_ins)


def assert_the_authors_ids(stand_ins, authors, name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DitfuseWarning)
        family = open_pipeline(stand_ins.pipeline(name), EngineOptions()).family
        for prompt in PROMPTS:
            assert family.tokenize(prompt) == authors.tokens(name, prompt), (name, prompt[:80])


@pytest.mark.parametrize("name", DISTINCT)
def test_each_family(stand_ins, authors, name):
    assert_the_authors_ids(stand_ins, authors, name)


def test_the_other_pipelines(stand_ins, authors):
    names = [name for name in stand_ins.names("pipelines") if name not in DISTINCT]
    claimed = [name for name in names if stand_ins.item("pipelines", name).get("claimed", True)]
    assert claimed
    for name in claimed:
        assert_the_authors_ids(stand_ins, authors, name)
