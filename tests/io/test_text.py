import pytest

from ditfuse import InputError
from ditfuse.io.text import read_mapping, read_options, read_prompts

PROMPTS = ["a cat", "一只猫 in a café", "a cat"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_prompt_files_as_editors_save_them(tmp_path, encoding, newline):
    lines = [PROMPTS[0], "", f"  {PROMPTS[1]}\t", " \xa0", PROMPTS[2]]
    (tmp_path / "p.txt").write_bytes(newline.join(lines).encode(encoding))
    assert read_prompts(tmp_path / "p.txt") == PROMPTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_marked_files_that_were_joined_or_end_in_ctrl_z(tmp_path, encoding):
    (tmp_path / "p.txt").write_bytes("\ufeff一只猫\n\ufeffa dog\n\x1a".encode(encoding))
    assert read_prompts(tmp_path / "p.txt") == ["一只猫", "a dog"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "has no prompts"),
        (b"\xef\xbb\xbf\r\n", "has no prompts"),
        ("one\ncafé".encode("cp1252"), "line 2: not UTF-8"),
        (b"\xef\xbb\xbfa\n\xe9", "line 2: not UTF-8"),
        (b"one\0two", "NUL bytes"),
        (b"\0\0\0\x18ftypisom", "save the file as UTF-8"),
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
        ("c.json", "\n", "is empty"),
        ("c.yaml", "", "is empty"),
        ("c.json", '// mine\n{"seed": 1}', "line 1 .* at '// mine"),
        ("c.yaml", "```yaml\nseed: 1\n```", "line 1, at '```yaml"),
        ("c.yaml", "seed:\xa01\nfps: 2", "line 1 has a no-break space"),
        ("c.yaml", "# mine\nseed:\xa01", "line 2 has a no-break space"),
        ("c.yaml", "seed: 1\nprompt: {cat}", "line 2: .* put quotes"),
        ("c.yaml", "prompt: !include a.txt", "line 1: .* put quotes"),
        ("c.yaml", "prompt: &a [*a]", "flat list"),
        ("c.yaml", 'prompt: "\\UFFFFFFFF"', "not valid YAML"),
        pytest.param("c.yaml", "- " * 5000, "not valid YAML", id="deep YAML"),
        pytest.param("c.json", "[" * 500_000, "not valid JSON", id="deep JSON"),
        pytest.param("c.yaml", f"a: [&a {'x' * 90_000}{', *a' * 800}]", "expands past the limit", id="long aliases"),
    ],
)
def test_unreadable_configs(tmp_path, name, text, message):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_options(tmp_path / name)


def test_a_checkpoints_json_keeps_its_types(tmp_path):
    (tmp_path / "config.json").write_text('{"layers": 2, "eps": 1.0e-6, "rope": {"axes": [1, 2]}}')
    assert read_mapping(tmp_path / "config.json") == {"layers": 2, "eps": 1e-6, "rope": {"axes": [1, 2]}}
    (tmp_path / "config.json").write_text(f'{{"layers": {"9" * 5000}}}')
    with pytest.raises(InputError, match="not valid JSON"):
        read_mapping(tmp_path / "config.json")
