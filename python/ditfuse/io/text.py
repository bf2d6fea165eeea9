"""Text files that people write: prompt lists, shot lists and configs."""

import contextlib
import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line

MAX_BYTES = 16 * 2**20
# Once YAML's aliases are followed.
MAX_CHARACTERS = 4 * MAX_BYTES
MAX_VALUES = 1_000_000
MAX_DEPTH = 8
YAML_SUFFIXES = (".yaml", ".yml")


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with any line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not {error.encoding.upper()} text; save the file as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is not UTF-8 text; save the file as UTF-8")
    # Files joined with `cat` have byte-order marks in the middle too, and DOS tools end a file with Ctrl-Z.
    return re.sub("\r\n?", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))


def read_prompts(path: Path) -> list[str]:
    """One prompt for each line that is not blank."""
    prompts = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not prompts:
        raise InputError(f"{path} has no prompts; write one on each line")
    return prompts


def read_mapping(path: Path, **hooks: Any) -> dict[str, Any]:
    """A JSON object. A repeated key is an error. `hooks` are json.loads's."""
    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=lambda pairs: _unique(pairs, path), **hooks)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise _syntax_error(path, "JSON", str(error), text, getattr(error, "pos", None)) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a mapping of names to values")
    return content


def read_options(path: Path, may_nest: Callable[[str], bool] = lambda key: False) -> dict[str, Any]:
    """Options from JSON, or from YAML if the name says so. Values stay as written, for the flags' parsers to read.

    Keys that `may_nest` may have a mapping. No parser knows what is in one, so it keeps its numbers and truth values.
    """
    if path.suffix.lower() not in YAML_SUFFIXES:
        # Only JSON takes 1e3 for a whole number.
        written = read_mapping(path, parse_int=str, parse_float=lambda text: text if "." in text else float(text))
        nested = [key for key in written if may_nest(key) and isinstance(written[key], dict)]
        typed = read_mapping(path) if nested else {}
        return written | {key: typed[key] for key in nested}
    import yaml

    text = read_text(path)
    try:
        # Only the syntax tree: YAML's own types would make 83 of 0123, and True of a prompt that is "yes".
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = f"{error.problem}: line {mark.line + 1}" if mark else first_line(error)  # type: ignore[union-attr]
        raise _syntax_error(path, "YAML", problem, text, mark and mark.index) from None
    if not isinstance(root, yaml.MappingNode):
        raise _syntax_error(path, "as options", "it must hold a mapping of names to values", text)
    characters = values = 0

    def scalar(node: Any) -> str | None:
        nonlocal characters, values
        if not isinstance(node, yaml.ScalarNode) or not node.tag.startswith("tag:yaml.org,2002:"):
            problem = "a value must be text, a number or a flat list of them; put quotes round text that has : { [ or !"
            raise InputError(f"{path}, line {node.start_mark.line + 1}: {problem}")
        characters += len(node.value)
        values += 1
        if characters > MAX_CHARACTERS or values > MAX_VALUES:
            raise InputError(f"{path} expands past the limit of {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters")
        return None if node.tag.endswith(":null") else node.value

    def inside_mapping(node: Any, depth: int) -> Any:
        nonlocal values
        values += 1
        is_within_limits = depth < MAX_DEPTH and values < MAX_VALUES
        if isinstance(node, yaml.MappingNode) and is_within_limits:
            return _unique(((str(scalar(key)), inside_mapping(item, depth + 1)) for key, item in node.value), path)
        if isinstance(node, yaml.SequenceNode) and is_within_limits:
            return [inside_mapping(item, depth + 1) for item in node.value]
        written = scalar(node)
        if written is not None and not node.style:  # It has no quotes.
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(written.lower() if node.tag.endswith(":bool") else written)
        return written

    def value(key: str, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode) and may_nest(key):
            return inside_mapping(node, 0)
        return list(map(scalar, node.value)) if isinstance(node, yaml.SequenceNode) else scalar(node)

    named = ((str(scalar(key)), node) for key, node in root.value)
    return _unique(((key, value(key, node)) for key, node in named), path)


def _syntax_error(path: Path, kind: str, problem: str, text: str, position: int | None = None) -> InputError:
    if not text.strip():
        return InputError(f"{path} is empty; it must hold a mapping of names to values")
    # Text copied from a web page has these, and no editor shows them.
    if pasted := re.search("(^ *|:)\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, pasted.end()) + 1
        problem += f" (line {line} has a no-break space; type a plain one)"
    elif position is not None:
        problem += f", at {text[position : position + 20]!r}"
    return InputError(f"{path} is not valid {kind}: {problem}")


def _unique(pairs: Iterable[tuple[str, Any]], path: Path) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise InputError(f"{path} sets {key!r} twice")
        mapping[key] = value
    return mapping
