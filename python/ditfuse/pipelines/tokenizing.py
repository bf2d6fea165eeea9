"""From a prompt to the token ids that a text encoder reads."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import tokenizers
import torch
import transformers
from torch import Tensor

from ..errors import InputError, first_line, note
from ..io.checkpoint import Checkpoint
from ..io.tokenizer_files import read_tokenizer


class Tokenizer:
    """Nothing in it changes once it is made, so threads can share it."""

    def __init__(self, folder: Path, chats: bool, pads: str) -> None:
        self.folder = folder
        self.padding_side = pads
        self.backend, special_tokens, template = read_tokenizer(folder)
        if chats and not template:
            raise InputError(f"the tokenizer in {folder} has no chat template")
        ids = {role: self.backend.token_to_id(token) for role, token in special_tokens.items()}
        self.pad_token_id = ids.get("pad_token")
        self.unk_token_id = ids.get("unk_token")
        # It only renders the template, so it needs no vocabulary.
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        self._renderer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=empty, chat_template=template, **special_tokens
        )

    def apply_chat_template(self, messages: list[Any], tokenize: Literal[False] = False, **variables: Any) -> str:
        try:
            return self._renderer.apply_chat_template(messages, tokenize=tokenize, **variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InputError(f"the chat template in {self.folder} cannot be used: {first_line(error)}") from None


def load_tokenizer(
    checkpoint: Checkpoint, name: str = "tokenizer", chats: bool = False, pads: str = "right"
) -> Tokenizer:
    """`pads` is the side that the model's authors pad on, whatever the folder says."""
    return Tokenizer(checkpoint.whole_folder(name), chats, pads)


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    mask: tuple[int, ...]

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        return {
            "input_ids": torch.tensor([self.ids], device=device),
            "attention_mask": torch.tensor([self.mask], device=device),
        }


def tokenize(
    tokenizer: Tokenizer,
    text: str,
    limit: int,
    reader: str | None,
    padding: Literal["max_length"] | None = None,
    add_special_tokens: bool = True,
) -> Tokens:
    """At most `limit` tokens. The text loses its end, but not the special tokens that are put around it.

    With a `reader` to name, a note says if any were cut.
    """
    backend = tokenizer.backend
    encoding = backend.encode(text, add_special_tokens=False)
    added = backend.num_special_tokens_to_add(is_pair=False) if add_special_tokens else 0
    if reader and (count := len(encoding) + added) > limit:
        note(f"a prompt has {count} tokens; {reader} reads only the first {limit}")
    encoding.truncate(limit - added)
    encoding = backend.post_process(encoding, add_special_tokens=add_special_tokens)
    if padding:
        if tokenizer.pad_token_id is None:
            raise InputError(f"the tokenizer in {tokenizer.folder} needs a pad_token that is in its vocabulary")
        encoding.pad(limit, direction=tokenizer.padding_side, pad_id=tokenizer.pad_token_id)
    return Tokens(tuple(encoding.ids), tuple(encoding.attention_mask))


def chat(tokenizer: Tokenizer, prompt: str, thinking: bool) -> str:
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=thinking)
