"""Prompts to ids, on tiny tokenizers that have the released ones' traps. The ids are worked out by hand."""

import io
import json
import shutil
import string
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers
from tokenizers import models, normalizers, pre_tokenizers, processors

import ditfuse
from ditfuse import DitfuseWarning, InputError
from ditfuse.io.checkpoint import Checkpoint
from ditfuse.options import EngineOptions
from ditfuse.pipelines import open_pipeline
from ditfuse.pipelines.flux import SYSTEM_MESSAGE
from ditfuse.pipelines.tokenizing import chat, load_tokenizer, tokenize
from support.backends import unavailable
from support.checkpoints import edit_json
from support.inside import encode

pytestmark = pytest.mark.filterwarnings("error::ditfuse.DitfuseWarning")

# Ġ is a byte-level vocabulary's space, and Ċ its line break.
MISTRAL = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>", "Ġ", "Ċ", *string.printable[:94]]
MISTRAL_CHAT = "{{ bos_token }}{% for m in messages %}[INST]{{ m.content[0].text }}[/INST]{% endfor %}"
UMT5 = ["<pad>", "</s>", "<s>", "<unk>", "▁", "a", "b", "f", "i"]
CLIP = ["!", "a", "c", "t", "a</w>", "t</w>", "!</w>", "ca", "cat</w>", "<|startoftext|>", "<|endoftext|>"]
QWEN = ["a", "c", "t", "1", "Ġ", "Ċ", "Ġc", "Ġca", "Ġcat", "11"]


def ids_of(vocabulary, pieces):
    return tuple(map(vocabulary.index, pieces))


def numbered(vocabulary):
    return {piece: number for number, piece in enumerate(vocabulary)}


def write(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder


def save_mistral(folder):
    """A byte-level BPE whose config names a class for SentencePiece's."""
    backend = tokenizers.Tokenizer(models.BPE(numbered(MISTRAL), []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens(MISTRAL[:6])
    config = {"tokenizer_class": "LlamaTokenizerFast", "add_bos_token": True, "bos_token": "<s>", "pad_token": "<pad>"}
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": config, "chat_template.jinja": MISTRAL_CHAT}
    return write(folder, files)


def save_umt5(folder):
    """<unk> is not where T5Tokenizer expects it."""
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in UMT5], unk_id=3))
    backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    backend.add_special_tokens(UMT5[:4])
    config = {"tokenizer_class": "T5Tokenizer", "extra_ids": 0, "pad_token": "<pad>", "unk_token": "<unk>"}
    return write(folder, {"tokenizer.json": backend.to_str(), "tokenizer_config.json": config})


def save_clip(folder):
    config = {"tokenizer_class": "CLIPTokenizer", "pad_token": "<|endoftext|>"}
    merges = "#version: 0.2\nc a\nca t</w>\n"
    return write(folder, {"vocab.json": numbered(CLIP), "merges.txt": merges, "tokenizer_config.json": config})


def save_qwen(folder):
    """Its special tokens are only in the config."""
    listed = {n: {"content": token, "special": True} for n, token in ((10, "<|endoftext|>"), (11, "<|im_end|>"))}
    config = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": listed, "unk_token": None}
    merges = "#version: 0.2\nĠ c\nĠc a\nĠca t\n1 1\n"
    return write(folder, {"vocab.json": numbered(QWEN), "merges.txt": merges, "tokenizer_config.json": config})


def load(folder, **options):
    return load_tokenizer(Checkpoint(folder.parent), folder.name, **options)


def padded(tokenizer, text, limit):
    return tokenize(tokenizer, text, limit, None, padding="max_length")


def with_tokenizer(model, save, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer"))
    save(copy / "tokenizer")
    return copy


def family_of(folder):
    return open_pipeline(folder, EngineOptions()).family


@pytest.fixture
def mistral(tmp_path):
    return save_mistral(tmp_path / "mistral")


@pytest.fixture
def umt5(tmp_path):
    return save_umt5(tmp_path / "umt5")


def test_flux_2_dev_keeps_its_spaces_and_pads_on_the_left(tiny, tmp_path):
    family = family_of(with_tokenizer(tiny("flux.2-dev"), save_mistral, tmp_path))
    system = SYSTEM_MESSAGE.replace(" ", "Ġ").replace("\n", "Ċ")
    start = ids_of(MISTRAL, ["<s>", "[INST]", *system, "[/INST]", "[INST]"])
    whole = start + ids_of(MISTRAL, [*"aĠĠcat", "[/INST]"])
    spare = 512 - len(whole)
    assert family.tokenize("a [IMG] cat") == ((5,) * spare + whole, (0,) * spare + (1,) * len(whole))
    with pytest.warns(DitfuseWarning, match=f"has {len(start) + 601} tokens; FLUX.2-dev reads only the first 512"):
        tokens = family.tokenize("a" * 500 + "b" * 100)
    assert tokens == (start + ids_of(MISTRAL, "a" * (512 - len(start))), (1,) * 512)


def test_klein_pads_on_the_right_whatever_its_folder_says(tiny, tmp_path):
    folder = shutil.copytree(tiny("flux.2-klein"), tmp_path / "model")
    edit_json(folder / "tokenizer/tokenizer_config.json", padding_side="left")
    text = ids_of(["<pad>", "<unk>", *string.printable], "<user>a cat<assistant><no thought>")
    spare = (0,) * (512 - len(text))
    assert family_of(folder).tokenize("a cat") == (text + spare, (1,) * len(text) + spare)


@torch.no_grad()
@pytest.mark.parametrize("masked", [-torch.inf, -65504.0], ids=["as the CPU masks", "as cuDNN once did"])
def test_left_padding_attends_to_nothing_and_leaves_the_prompts_rows_alone(tiny, monkeypatch, masked):
    """The DiT reads those rows too. In the authors' encoder they pass through the MLPs only."""
    folder = tiny("flux.2-dev")
    model = transformers.Mistral3ForConditionalGeneration.from_pretrained(folder / "text_encoder").model.language_model
    pipeline = ditfuse.load(folder, dit_precision="fp32", device="cpu")
    ids, mask = pipeline.family.tokenize("a cat")
    start = mask.index(1)
    pad = [model.embed_tokens.weight[ids[0]]]
    for layer in model.layers:
        pad.append(pad[-1] + layer.mlp(layer.post_attention_layernorm(pad[-1])))
    alone = model(torch.tensor([ids[start:]]), output_hidden_states=True).hidden_states
    expected = torch.cat([torch.cat([pad[n].expand(start, -1), alone[n][0]]) for n in (10, 20, 30)], 1)
    assert start > 100
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def attention(*qkv, attn_mask, **options):
        return sdpa(*qkv, attn_mask=torch.where(attn_mask, 0.0, masked), **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    torch.testing.assert_close(encode(pipeline, "a cat")[0], expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["wan2.1-t2v", "mova", "longlive"])
def test_umt5_gives_its_own_id_for_an_unknown_character(tiny, tmp_path, name):
    folder = with_tokenizer(tiny(name), save_umt5, tmp_path)
    engine = EngineOptions(transformer_path=str(folder / "longlive.pt") if name == "longlive" else None)
    tokens = open_pipeline(folder, engine).family.tokenize(" a\n\t🦝 &amp;#98; ")
    assert tokens.ids == ids_of(UMT5, ["▁", "a", "▁", "<unk>", "▁", "b", "</s>"])


def test_the_files_normalizer_and_special_tokens_are_used(umt5):
    tokenizer = load(umt5)
    assert padded(tokenizer, "\ufb01<s>", 7) == ((4, 7, 8, 2, 1, 0, 0), (1, 1, 1, 1, 1, 0, 0))
    assert padded(tokenizer, "", 3) == ((1, 0, 0), (1, 0, 0))
    assert tokenizer.unk_token_id == 3


@pytest.mark.parametrize("pads", ["left", "right"])
def test_a_text_loses_its_end_and_keeps_its_special_tokens(umt5, pads):
    tokenizer = load(umt5, pads=pads)
    assert tokenize(tokenizer, "abf", 5, "Wan", padding="max_length") == ((4, 5, 6, 7, 1), (1,) * 5)
    with pytest.warns(DitfuseWarning, match="a prompt has 6 tokens; Wan reads only the first 5"):
        assert tokenize(tokenizer, "abfi", 5, "Wan", padding="max_length") == ((4, 5, 6, 7, 1), (1,) * 5)
    assert tokenize(tokenizer, "abfi", 5, "Wan", add_special_tokens=False).ids == (4, 5, 6, 7, 8)


def test_stored_truncation_and_padding_are_ignored(umt5):
    backend = tokenizers.Tokenizer.from_file(str(umt5 / "tokenizer.json"))
    backend.enable_truncation(3, direction="left")
    backend.enable_padding(direction="left", pad_id=2, pad_token="<s>", length=20)
    backend.save(str(umt5 / "tokenizer.json"))
    edit_json(umt5 / "tokenizer_config.json", truncation_side="left", padding_side="left", model_max_length=2)
    tokenizer = load(umt5)
    assert tokenize(tokenizer, "abfi", 9, "Wan").ids == (4, 5, 6, 7, 8, 1)
    assert padded(tokenizer, "abfi", 7).ids == (4, 5, 6, 7, 8, 1, 0)
    assert padded(tokenizer, "abfi", 4).ids == (4, 5, 6, 1)


def test_mings_stored_truncation_and_padding_are_ignored(tiny, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(tiny("ming") / "tokenizer.json"))
    backend.enable_truncation(8)
    backend.enable_padding(length=300)
    backend.save(str(tmp_path / "tokenizer.json"))
    family = open_pipeline(tiny("ming"), EngineOptions(tokenizer_path=str(tmp_path))).family
    assert family.tokenizer.ids("a cat") == family_of(tiny("ming")).tokenizer.ids("a cat")


@pytest.mark.parametrize(
    ("files", "pad"),
    [
        ({"tokenizer_config.json": {"pad_token": "</s>"}}, 1),
        ({"tokenizer_config.json": {"pad_token": {"__type": "AddedToken", "content": "<s>"}}}, 2),
        ({"special_tokens_map.json": {"pad_token": {"content": "<unk>"}}}, 3),
        ({"tokenizer_config.json": {"tokenizer_class": "T5Tokenizer"}}, 0),
    ],
)
def test_the_pad_token_is_the_folders(umt5, files, pad):
    assert padded(load(write(umt5, files)), "a", 4).ids == (4, 5, 1, pad)


def test_a_pad_token_outside_the_vocabulary_is_refused_where_one_is_needed(umt5):
    edit_json(umt5 / "tokenizer_config.json", pad_token="[PAD]")
    assert tokenize(load(umt5), "a", 4, None).ids == (4, 5, 1)
    with pytest.raises(InputError, match="needs a pad_token that is in its vocabulary"):
        padded(load(umt5), "a", 4)


def test_tokens_that_only_the_config_lists_are_known(mistral):
    listed = {len(MISTRAL) + n: {"content": token} for n, token in ((1, "</think>"), (0, "<think>"))}
    edit_json(mistral / "tokenizer_config.json", added_tokens_decoder=listed)
    assert tokenize(load(mistral), "<think></think>", 9, None).ids == (1, len(MISTRAL), len(MISTRAL) + 1)


@pytest.mark.parametrize(("newline", "mark"), [("\n", ""), ("\r\n", ""), ("\r\n", "\ufeff")])
def test_files_as_windows_saves_them(mistral, newline, mark):
    write(mistral, {"chat_template.jinja": "a\n{{ messages[0].content }}\n"})
    for file in mistral.iterdir():
        file.write_text(mark + file.read_text(encoding="utf-8"), encoding="utf-8", newline=newline)
    tokenizer = load(mistral, chats=True)
    assert padded(tokenizer, chat(tokenizer, "b", False), 5).ids == ids_of(MISTRAL, ["<s>", *"aĊb", "<pad>"])


def test_clip_from_its_vocabulary_and_merges(tmp_path):
    tokenizer = load(save_clip(tmp_path / "clip"))
    assert padded(tokenizer, " A \n CAT! ", 7) == ((9, 4, 8, 6, 10, 10, 10), (1, 1, 1, 1, 1, 0, 0))
    assert padded(tokenizer, "a cat cat a", 4).ids == (9, 4, 8, 10)


def test_qwen_from_its_vocabulary_and_merges(tmp_path):
    tokenizer = load(save_qwen(tmp_path / "qwen"))
    assert padded(tokenizer, "a  cat11<|im_end|>\n", 8).ids == (0, 4, 8, 3, 3, 11, 5, 10)
    assert tokenizer.unk_token_id is None


def test_each_place_for_a_chat_template_in_their_order(mistral):
    def template(name):
        return name + " {{ bos_token }}{{ messages[0].content }} {{ add_generation_prompt }} {{ enable_thinking }}"

    edit_json(mistral / "tokenizer_config.json", chat_template=template("tokenizer_config.json"))
    write(mistral, {"chat_template.json": {"chat_template": template("chat_template.json")}})
    write(mistral, {"chat_template.jinja": template("chat_template.jinja")})
    for name in ("chat_template.jinja", "chat_template.json", "tokenizer_config.json"):
        assert chat(load(mistral, chats=True), "{{ 1 }}", thinking=False) == name + " <s>{{ 1 }} True False"
        (mistral / name).unlink()
    with pytest.raises(InputError, match="has no chat template"):
        load(mistral, chats=True)
    named = [{"name": name, "template": template(name)} for name in ("tool_use", "default")]
    write(mistral, {"tokenizer_config.json": {"chat_template": named}})
    assert chat(load(mistral, chats=True), "a", thinking=True) == "default <s>a True True"


@pytest.mark.parametrize("template", ["{% for m in messages %}", "{{ raise_exception('no') }}", "{{ messages + 1 }}"])
def test_a_broken_chat_template_is_named(mistral, template):
    write(mistral, {"chat_template.jinja": template})
    with pytest.raises(InputError, match=r"the chat template in .*mistral cannot be used: \w"):
        chat(load(mistral, chats=True), "a", thinking=False)


def test_a_file_that_transformers_has_ruined_is_refused(mistral):
    transformers.LlamaTokenizer(vocab=numbered(MISTRAL), merges=[]).save_pretrained(mistral)
    with pytest.raises(InputError, match="drops every space"):
        load(mistral)


@pytest.mark.parametrize(
    ("save", "name", "content", "message"),
    [
        (save_umt5, "tokenizer.json", None, "has no tokenizer.json, spiece.model or vocab.json"),
        (save_umt5, "tokenizer.json", "", "cannot be read: tokenizer.json: EOF"),
        (save_umt5, "tokenizer_config.json", "{", "cannot be read: tokenizer_config.json: Expecting"),
        (save_umt5, "tokenizer_config.json", "[]", "cannot be read: tokenizer_config.json"),
        (save_umt5, "tokenizer_config.json", {"pad_token": 0.5}, "cannot be read: .*pad_token"),
        (save_clip, "merges.txt", None, "has vocab.json but no merges.txt"),
        (save_clip, "merges.txt", "x y", "cannot be read: .*out of vocabulary"),
        (save_clip, "vocab.json", "{", "cannot be read: .*EOF"),
        (save_qwen, "tokenizer_config.json", None, "has vocab.json but no tokenizer_config.json"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(tmp_path, save, name, content, message):
    folder = save(tmp_path / "tokenizer")
    (folder / name).unlink() if content is None else write(folder, {name: content})
    with pytest.raises(InputError, match=message):
        load(folder)


@pytest.mark.parametrize("missing", ["sentencepiece", "google.protobuf"])
def test_spiece_model_alone_asks_for_the_packages_that_it_needs(umt5, monkeypatch, missing):
    (umt5 / "tokenizer.json").rename(umt5 / "spiece.model")
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(InputError, match=r"has only spiece\.model; .* pip install sentencepiece protobuf"):
        load(umt5)


def test_spiece_model_alone_gives_sentencepieces_ids(umt5):
    try:
        import google.protobuf  # noqa: F401
        import sentencepiece
    except ImportError:
        unavailable("sentencepiece and protobuf are not installed")
    model, places = io.BytesIO(), {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3}
    sentences = iter(["a fine cat", "a cat in a fir"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=model, vocab_size=14, hard_vocab_limit=False, minloglevel=2, **places
    )
    (umt5 / "tokenizer.json").unlink()
    (umt5 / "spiece.model").write_bytes(model.getvalue())
    text = "a  \ufb01ne\n🦝 cat "
    expected = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode(text, add_eos=True)
    assert expected.count(3) == 1
    assert list(tokenize(load(umt5), text, 99, None).ids) == expected
    for damaged in (b"", model.getvalue()[:100]):
        (umt5 / "spiece.model").write_bytes(damaged)
        with pytest.raises(InputError, match=r"cannot be read: spiece\.model"):
            load(umt5)


def test_threads_with_different_limits_share_a_tokenizer(mistral):
    write(mistral, {"chat_template.jinja": "{{ messages[0].content }}"})
    tokenizer, limits = load(mistral, chats=True, pads="left"), range(10, 90, 10)
    together = threading.Barrier(len(limits))

    def results(limit):
        together.wait()
        return {padded(tokenizer, chat(tokenizer, "a" * 44, False), limit).ids for _ in range(200)}

    whole = ids_of(MISTRAL, ["<s>", *"a" * 44])
    with ThreadPoolExecutor(len(limits)) as pool:
        assert list(pool.map(results, limits)) == [{(5,) * (limit - 45) + whole[:limit]} for limit in limits]
