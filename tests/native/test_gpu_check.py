"""The script for a borrowed card loses nothing when a command fails or hangs. `--rehearse` takes its real steps."""

import json
import sys
import tarfile
import time

import pytest

import gpu_check


@pytest.fixture
def check(tmp_path):
    def make(device="a card"):
        (tmp_path / "out").mkdir(exist_ok=True)
        made = gpu_check.Check(tmp_path / "work", tmp_path / "out", device, rehearse=True)
        made.deadline = time.monotonic() + 100
        return made

    return make


def archived(tmp_path):
    with tarfile.open(tmp_path / "out/gpu_check.tar.gz") as archive:
        return {member.name[2:]: archive.extractfile(member).read().decode() for member in archive if member.isfile()}


def test_a_failure_is_shown_although_a_later_test_kills_the_run(check, tmp_path, capfd):
    (tmp_path / "test_it.py").write_text(
        "import os\ndef test_wrong():\n    assert 1 + 1 == 3\ndef test_fault():\n    os.kill(os.getpid(), 9)\n"
    )
    assert not check().run("tests", [*gpu_check.PYTEST[:-1], tmp_path / "test_it.py"], 60)
    for text in (capfd.readouterr().out, archived(tmp_path)["tests.log"]):
        assert "::test_wrong" in text and "assert (1 + 1) == 3" in text


def test_steps_that_run_apart_share_one_archive(check, tmp_path):
    assert check().run("first", [sys.executable, "-c", "print('done')"], 60)
    late = check()
    late.deadline = time.monotonic() + 0.2
    assert not late.run("second", [sys.executable, "-c", "import time; time.sleep(1000)"], 1000)
    files = archived(tmp_path)
    outcomes = {name: step["outcome"] for name, step in json.loads(files["gpu_check.json"])["steps"].items()}
    assert (outcomes, files["first.log"]) == ({"first": "passed", "second": "ran out of time"}, "done\n")
    check("another card").save()
    assert list(archived(tmp_path)) == ["gpu_check.json"]


def test_the_build_is_kept_until_its_inputs_change(check, monkeypatch):
    commands = []
    monkeypatch.setattr(gpu_check.Check, "run", lambda self, name, command, seconds: not commands.append(command))
    for device in ("a card", "a card", "another card"):
        gpu_check.build(check(device))
    assert ["build_ext" in command for command in commands] == [True, False, True]
