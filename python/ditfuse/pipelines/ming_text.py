"""What Ming's encoders read of a prompt: the thinker's tokens, and the bytes of the text that is to be drawn."""

import re
from typing import NamedTuple

from ..errors import InputError, note
from ..io.checkpoint import Checkpoint
from ..io.tokenizer_files import read_tokenizer_json
from ..models.ming_thinker import QUERIES, ThinkerConfig

# The chat template that comes with the tokenizer gives another string, which is not the one for pictures.
TEMPLATE = (
    "<role>SYSTEM</role>你是一个友好的AI助手。\n\ndetailed thinking off<|role_end|>"
    "<role>HUMAN</role>{}<|role_end|><role>ASSISTANT</role>"
)
PATCH = "<imagePatch>"
_QUOTES = (('"', '"'), ("\u2018", "\u2019"), ("\u201c", "\u201d"))


class MingTokens(NamedTuple):
    ids: tuple[int, ...]
    glyph_ids: tuple[int, ...]  # none if there is nothing to draw


class PromptTokenizer:
    def __init__(self, folder: Checkpoint, config: ThinkerConfig) -> None:
        folder.download("tokenizer.json")
        self._file = folder.folder / "tokenizer.json"
        self._config = config
        if not self._file.is_file():
            raise InputError(
                f"{folder.source} has no tokenizer.json; give --tokenizer-path a folder or Hub id that has it, "
                "such as inclusionAI/Ming-flash-omni-Preview"
            )
        # Its config names a class of the authors' own, whose code must not run. The file says everything.
        self._tokenizer = read_tokenizer_json(self._file)
        if self._encoded(PATCH) != [config.image_patch_token] or self._tokenizer.get_vocab_size() > config.vocab_size:
            raise InputError(
                f"{self._file} is not this model's tokenizer, which has at most {config.vocab_size} tokens, "
                f"with {PATCH} as number {config.image_patch_token}"
            )

    def _encoded(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def ids(self, prompt: str) -> list[int]:
        """Up to the token that opens the image. Nothing is ever cut off."""
        ids = self._encoded(TEMPLATE.format(prompt))
        config = self._config
        if config.image_patch_token in ids:
            raise InputError(f"a prompt contains {PATCH}, which Ming keeps for its own use")
        if len(ids) > (limit := config.max_position_embeddings - QUERIES - 2):
            raise InputError(f"a prompt has {len(ids)} tokens with its template; Ming reads at most {limit}")
        return [*ids, config.image_patch_token + 1]


def glyph_text(prompt: str) -> str:
    """What ByT5 reads, by the authors' rules, or "" if the prompt quotes nothing to draw."""
    pieces = prompt.split("'")
    weights = (sum(3 if "\u4e00" <= letter <= "\u9fff" else 1 for letter in span) for span in pieces[1::2])
    if len(pieces) % 2 and all(weight < 20 for weight in weights):
        prompt = '"'.join(pieces)
    spans = [span for left, right in _QUOTES for span in _enclosed(prompt, left, right)]
    unquoted = re.split('["\u2018\u201c]', prompt, maxsplit=1)[0]
    if len(spans) == 1 and re.search("remove|delete|erase", unquoted.lower()):
        return ""
    return f'Text "{spans[-1]}". ' if spans and spans[-1] else ""


def _enclosed(text: str, left: str, right: str) -> list[str]:
    # The closing mark is optional so that a line of opening marks is scanned once, and not once for each.
    return [span for span, closed in re.findall(f"{left}([^{right}\n]*)({right}?)", text) if closed]


def glyph_ids(text: str, limit: int) -> list[int]:
    """ByT5's: 1 ends a text, and bytes count from 3."""
    data = text.encode()
    if len(data) >= limit:
        note(f"the quoted text makes {len(data)} bytes; Ming's glyph encoder reads only the first {limit - 1}")
    return [*(byte + 3 for byte in data[: limit - 1]), 1]
