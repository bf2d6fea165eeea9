import pytest

from ditfuse import InputError
from ditfuse.io.text import read_mapping, read_prompts

PROMPTS = ["a cat", "一只猫 in a café", "a cat"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_editors_save_them(tmp_path, encoding, newline):
    lines = [PROMPTS[0], "", f"  {PROMPTS[1]}\t", " \xa0", PROMPTS[2]]
    (tmp_path / "p.txt").write_bytes(newline.join(lines).encode(encoding))
    assert read_prompts(tmp_path / "p.txt") == PROMPTS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has no prompts"),
        (b"\xef\xbb\xbf\r\n", "has no prompts"),
        ("one\ncafé".encode("cp1252"), "line 2: not UTF-8"),
        ("one".encode("utf-16-le"), "NUL bytes"),
    ],
)
def test_unreadable_prompt_files(tmp_path, data, message):
    (tmp_path / "p.txt").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / "p.txt")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", '{"seed": 1,\n}', "not valid JSON.*line"),
        ("c.json", '{"seed": 1, "seed": 2}', "sets 'seed' twice"),
        ("c.yaml", "seed: 1\nseed: 2", "sets 'seed' twice"),
        ("c.yaml", "seed: [", "not valid YAML"),
        ("c.json", "[1]", "must hold a mapping"),
    ],
)
def test_unreadable_configs(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_mapping(tmp_path / name)
