"""Reads a tokenizer's folder.

Where there is a tokenizer.json, transformers does not see it. Its classes take only the vocabulary from that file and
apply rules of their own, which change between releases and need not be the model's.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import transformers

from ..errors import InputError, MissingPackageError, first_line

# What transformers' classes call them, where a folder does not say.
_USUAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_USUAL_PADS = ("<pad>", "<|endoftext|>")


class TokenizerFiles(NamedTuple):
    backend: tokenizers.Tokenizer  # It neither cuts nor pads.
    special_tokens: dict[str, str]  # by role, such as pad_token
    chat_template: Any  # its text, a list of named ones, or None


def read_tokenizer(folder: Path) -> TokenizerFiles:
    try:
        config = _json(folder / "tokenizer_config.json")
        backend = _backend(folder)
        _add_listed_tokens(backend, config)
        named = config | _json(folder / "special_tokens_map.json")
        return TokenizerFiles(backend, _special_tokens(backend, named), _chat_template(folder, config))
    except InputError:
        raise
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"the tokenizer in {folder} cannot be read: {first_line(error)}") from None


def read_tokenizer_json(file: Path) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise _unreadable(file, error) from None
    # A tokenizer that was saved after use has the settings of its last call.
    backend.no_truncation()
    backend.no_padding()
    is_byte_level = backend.token_to_id("Ġ") is not None
    if is_byte_level and backend.encode("a b").ids == backend.encode("ab").ids:
        raise InputError(
            f"{file} drops every space, as FLUX.2's does once transformers' LlamaTokenizer has saved it again; "
            "replace it with the released one"
        )
    return backend


def _unreadable(file: Path, error: Exception) -> InputError:
    return InputError(f"the tokenizer in {file.parent} cannot be read: {file.name}: {first_line(error)}")


def _json(file: Path) -> dict[str, Any]:
    try:
        return {**json.loads(file.read_bytes())} if file.is_file() else {}
    except (TypeError, ValueError) as error:
        raise _unreadable(file, error) from None


def _backend(folder: Path) -> tokenizers.Tokenizer:
    if (folder / "tokenizer.json").is_file():
        return read_tokenizer_json(folder / "tokenizer.json")
    if (folder / "vocab.json").is_file():
        return _from_vocab_and_merges(folder)
    if (folder / "spiece.model").is_file():
        return _from_sentencepiece(folder / "spiece.model")
    raise InputError(f"{folder} has no tokenizer.json, spiece.model or vocab.json")


def _from_vocab_and_merges(folder: Path) -> tokenizers.Tokenizer:
    """These do not say how text is split into words. The class that the config names does."""
    for name in ("merges.txt", "tokenizer_config.json"):
        if not (folder / name).is_file():
            raise InputError(f"{folder} has vocab.json but no {name}; add that, or the model's tokenizer.json")
    # Only to check them, since transformers 5.0 blames any damage on a missing protobuf.
    tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).backend_tokenizer


def _from_sentencepiece(file: Path) -> tokenizers.Tokenizer:
    """By the converter that made the released tokenizer.json files. T5Tokenizer assumes that <unk> is number 2."""
    try:
        import google.protobuf  # noqa: F401
        import sentencepiece
    except ImportError:
        raise MissingPackageError(
            f"{file.parent} has only spiece.model; add the model's tokenizer.json, "
            "or pip install sentencepiece protobuf"
        ) from None
    from transformers.convert_slow_tokenizer import T5Converter

    try:
        sentencepiece.SentencePieceProcessor(model_proto=file.read_bytes()).encode("")
    except RuntimeError as error:  # transformers would take it for a file of tiktoken's, and ask for that package.
        raise _unreadable(file, error) from None
    original = transformers.T5Tokenizer.from_pretrained(file.parent, add_prefix_space=True)
    backend = T5Converter(original).converted()
    backend.add_tokens(list(original.added_tokens_decoder.values()))
    return backend


def _add_listed_tokens(backend: tokenizers.Tokenizer, config: dict[str, Any]) -> None:
    """A config may be newer than the vocabulary beside it, and list more of the chat template's tokens."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens([tokenizers.AddedToken(**token) for _, token in listed if token["content"] not in known])


def _special_tokens(backend: tokenizers.Tokenizer, named: dict[str, Any]) -> dict[str, str]:
    pad = next((token for token in _USUAL_PADS if backend.token_to_id(token) is not None), None)
    tokens = {}
    for role, usual in {**_USUAL_TOKENS, "pad_token": pad}.items():
        token = named.get(role, usual)
        text = token.get("content") if isinstance(token, dict) else token
        if isinstance(text, str):
            tokens[role] = text
        elif token is not None:
            raise ValueError(f"its {role} is {token!r}, which is not text")
    return tokens


def _chat_template(folder: Path, config: dict[str, Any]) -> Any:
    """A processor's folder, such as FLUX.2 dev's, may keep it in chat_template.json."""
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text(encoding="utf-8-sig")
    return _json(folder / "chat_template.json").get("chat_template") or config.get("chat_template")
