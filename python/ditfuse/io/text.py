"""Text files that people write: prompt lists and configs."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from ..errors import InputError

MAX_BYTES = 16 * 2**20
# UTF-32 first: its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark, with any line ends. Other encodings are not guessed."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        text = data.decode(next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {error.encoding.upper()} text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    # Files joined with `cat` have marks in the middle too, and DOS tools end a file with Ctrl-Z.
    return re.sub("\r\n?", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))


def read_prompts(path: Path) -> list[str]:
    """One prompt for each line that is not blank."""
    prompts = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not prompts:
        raise InputError(f"{path} has no prompts; write one on each line")
    return prompts


def read_mapping(path: Path) -> dict[str, Any]:
    """A JSON object, or a YAML mapping if the name ends in .yaml or .yml. A repeated key is an error."""

    def unique(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
        mapping = {}
        for key, value in pairs:
            if str(key) in mapping:
                raise InputError(f"{path} sets {key!r} twice")
            mapping[str(key)] = value
        return mapping

    text = read_text(path)
    if path.suffix.lower() in (".yaml", ".yml"):
        import yaml

        class Loader(yaml.SafeLoader):
            pass

        Loader.add_constructor("tag:yaml.org,2002:map", lambda loader, node: unique(loader.construct_pairs(node, True)))
        try:
            content = yaml.load(text, Loader)
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:300]}") from None
    else:
        try:
            content = json.loads(text, object_pairs_hook=unique)
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a mapping of names to values")
    return content
