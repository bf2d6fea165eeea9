"""From a prompt to the token ids that a text encoder reads."""

from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from ..errors import InputError, first_line, note
from ..io.checkpoint import Checkpoint


def load_tokenizer(checkpoint: Checkpoint, name: str = "tokenizer", chats: bool = False, pads: str = "right") -> Any:
    folder = checkpoint.whole_folder(name)
    # With none of these, transformers makes an empty tokenizer, for which every prompt is the same.
    if not any((folder / file).is_file() for file in ("tokenizer.json", "spiece.model", "vocab.json")):
        raise InputError(f"{folder} has no tokenizer.json, spiece.model or vocab.json")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, padding_side=pads)
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise InputError(f"the tokenizer in {folder} cannot be read: {first_line(error)}") from None
    if chats and not tokenizer.chat_template:
        raise InputError(f"the tokenizer in {folder} has no chat template")
    return tokenizer


class Tokens(NamedTuple):
    ids: tuple[int, ...]
    mask: tuple[int, ...]

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        return {
            "input_ids": torch.tensor([self.ids], device=device),
            "attention_mask": torch.tensor([self.mask], device=device),
        }


def tokenize(tokenizer: Any, text: str, limit: int, reader: str | None, **options: Any) -> Tokens:
    """At most `limit` tokens. With a `reader` to name, a note says if any were cut."""
    if reader and (count := len(tokenizer(text, verbose=False, **{**options, "padding": False}).input_ids)) > limit:
        note(f"a prompt has {count} tokens; {reader} reads only the first {limit}")
    encoded = tokenizer(text, truncation=True, max_length=limit, **options)
    return Tokens(tuple(encoded.input_ids), tuple(encoded.attention_mask))


def chat(tokenizer: Any, prompt: str, thinking: bool) -> str:
    messages = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=thinking)
