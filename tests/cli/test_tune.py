import json
import subprocess
import sys
import warnings

import pytest
import torch

import ditfuse
from ditfuse import ops
from ditfuse.bench import racing
from ditfuse.bench.timing import Timing
from ditfuse.cli import main
from ditfuse.cli.measuring import TuneOptions
from ditfuse.cli.tune import tune
from ditfuse.errors import DitfuseWarning, RunError
from ditfuse.ops import _cards, _tables
from ditfuse.ops._attention import ATTENTION
from ditfuse.ops._tables import Measurement
from ditfuse.runtime import costs
from support import backends, emulation, libraries, tuning

pytestmark = pytest.mark.usefixtures("tuning_folder")
SMALL = {"device": "cpu", "models": "wan-1.3b", "tokens": 48}
FLAGS = [word for name, value in SMALL.items() for word in (f"--{name}", str(value))]


@pytest.fixture(autouse=True)
def _without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def stored(folder):
    (file,) = folder.iterdir()
    return json.loads(file.read_text())


def test_from_the_command_to_doctor(tuning_folder, capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    assert "tuning table: none" in capsys.readouterr().out
    assert main(["tune", *FLAGS, "--dtype", "fp32", "--ops", "linear,norm_modulate"]) == 0
    printed, table = capsys.readouterr().out, stored(tuning_folder)
    assert (table["format_version"], table["key"]["torch"]) == (1, torch.__version__)
    assert {race["form"]: set(race["seconds"]) for race in table["races"]} == {
        "linear float32 1536-to-4608 bias": {"blas", "onednn"},
        "linear float32 1536-to-1536 bias": {"blas", "onednn"},
        "linear float32 1536-to-8960 bias gelu": {"blas", "onednn", "onednn/gelu"},
        "linear float32 8960-to-1536 bias": {"blas", "onednn"},
    }
    assert printed.count("chosen") == 4
    assert main(["doctor", "--device", "cpu"]) == 0
    assert f"tuning table: {printed.splitlines()[-1]} (4 races)" in capsys.readouterr().out


def test_a_clear_challenger_wins_and_earlier_races_stay(tuning_folder, monkeypatch):
    tuning.write_table(_tables.Race("earlier", [1], {}, "cpu", {}))
    tune(TuneOptions(**SMALL, ops="attention", dtype="fp32"), tuning.make_our_attention_seem_slow)
    table = stored(tuning_folder)
    assert [race["winner"] for race in table["races"]] == ["cpu", "sdpa", "sdpa", "sdpa", "sdpa"]
    # The exact run that sparsity is held against is the tuned one.
    (sparse,) = (cost for cost in table["costs"] if "sparse" in cost["form"])
    assert sparse["seconds"]["exact"] == 1
    _tables.forget()
    monkeypatch.setitem(ATTENTION.backends, "cpu", ATTENTION.backends["cpu"]._replace(run=None))
    assert ops.attention(*torch.randn(3, 1, 60, 12, 128)).isfinite().all()


@pytest.mark.slow
def test_a_kernel_that_hangs_faults_or_is_wrong_is_only_struck_out(tuning_folder, capsys):
    options = TuneOptions(device="cpu", models="qwen-image", tokens=48, ops="norm_modulate", time_limit=2)
    assert tune(options, tuning.add_faulty_norms) == 0
    race, *to_int8 = races = stored(tuning_folder)["races"]
    assert all((each["winner"], list(each["seconds"])) == ("cpu", ["cpu"]) for each in races)
    assert {name: reason[:17] for name, reason in race["struck"].items()} == {
        "hangs": "it did not finish",
        "dies": "the process died ",
        "raises": "CUDA error: an il",
        "is wrong": "it differs from t",
        "writes nothing": "it differs from t",
    }
    assert all({"dies", "raises", "is wrong", "writes nothing"} <= each["struck"].keys() for each in to_int8)
    assert capsys.readouterr().out.count("struck out") == 5 + 4 * len(to_int8)


@pytest.mark.slow
@pytest.mark.parametrize("prepare", [tuning.run_out_of_memory, tuning.be_killed_for_memory])
def test_running_out_of_memory_strikes_nothing_out(tuning_folder, prepare):
    with pytest.raises(RunError, match="could not be run"):
        tune(TuneOptions(**SMALL | {"models": "longlive"}, ops="attention"), prepare)
    assert not tuning_folder.exists()


@pytest.mark.slow
def test_the_gpu_kernels_pass_tunes_check_in_the_emulator(tuning_folder):
    if reason := emulation.obstacle():
        backends.unavailable(reason)
    emulation.build("cuda")
    options = TuneOptions(**SMALL | {"tokens": 8}, ops="attention,attention_int8,norm_modulate,qk_norm_rope")
    tune(options, tuning.add_the_emulated_gpu)
    races = stored(tuning_folder)["races"]
    assert not any(race["struck"] for race in races)
    assert any("to-int8" in race["form"] and "cuda" in race["seconds"] for race in races)
    assert {"cuda", "cuda/general", "cuda/8-waves", "hopper/2-stages"} < {name for r in races for name in r["seconds"]}


def test_a_folder_that_cannot_be_written_costs_a_note(tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DITFUSE_CACHE_DIR", str(tmp_path / "file/cache"))
    assert main(["tune", *FLAGS, "--models", "longlive", "--ops", "attention"]) == 0
    printed = capsys.readouterr()
    assert printed.err.count("the results are not kept") == 1 and "chosen" in printed.out


@pytest.mark.parametrize(
    ("challenger", "wins"),
    [((7, 8, 9), True), ((8, 9, 9.9), False), ((2, 5, 10.5), False), ((10, 11, 12), False), ((20, 21, 22), False)],
)
def test_a_challenger_must_win_by_more_than_the_noise(challenger, wins):
    timings = {"incumbent": Timing(10, 11, 12), "challenger": Timing(*challenger)}
    assert racing.winner_of(timings) == ("challenger" if wins else "incumbent")


@pytest.mark.parametrize("incumbent", [[8, 8, *[0.3] * 31], [0.3, 0.3, *[8] * 31]], ids=["slow at first", "slow later"])
def test_a_noisy_moment_lets_no_slower_challenger_win_unraced(incumbent):
    clocks = {"incumbent": iter(incumbent).__next__, "challenger": lambda: 1.3}
    timings = racing._timed(clocks, lambda contender: contender(), lambda name: None, whole=False)
    assert racing.winner_of(timings) == "incumbent"


@pytest.mark.parametrize(("second", "winner"), [((7, 8, 9), "challenger"), ((9, 10, 11), "incumbent")])
def test_a_lead_must_hold_in_a_second_race(second, winner):
    first = {"incumbent": Timing(10, 11, 12), "challenger": Timing(7, 8, 9)}
    assert racing.winner_of(racing._confirmed(first, lambda names: {**first, "challenger": Timing(*second)})) == winner


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--models", "sd3"], "it must be one of wan-1.3b"),
        (["--ops", "softmax"], "it must be one of norm_modulate"),
        (["--tokens", "0"], "--tokens"),
        (["--device", "cuda:7"], "PyTorch sees only"),
        (["--model", "z-image"], "did you mean --models?"),
    ],
)
def test_bad_flags(flags, message, capsys, tuning_folder):
    assert main(["tune", *flags]) == 2
    assert message in capsys.readouterr().err and not tuning_folder.exists()


def test_tune_and_bench_need_nothing_heavier_than_torch():
    heavy = {"diffusers", "transformers", "safetensors", "av", "PIL"}
    code = f"import sys, ditfuse.cli.tune, ditfuse.cli.bench; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.fixture
def pipe(tiny_wan):
    with ditfuse.load(tiny_wan, device="cpu") as loaded:
        yield loaded


def notes_on(pipe, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", DitfuseWarning)
        pipe.check(["a"], **{"height": 64, "width": 64, "num_frames": 5, **options})
    return [str(note.message) for note in caught]


def test_an_approximation_that_is_slower_at_the_requested_size_gets_a_warning(pipe):
    assert not notes_on(pipe, sparse_attention="tile", quantization="fp8")
    form = lambda kind: costs.form_of(kind, pipe.family.dit.model.width, pipe.family.dit.dtype)  # noqa: E731
    tuning.write_table(
        Measurement(form("sparse"), [32], {"exact": 10, "half masked": 8, "reordering": 3}),
        Measurement(form("fp8"), [32], {"exact": 10, "approximate": 15}),
    )
    assert not notes_on(pipe)
    (note,) = notes_on(pipe, sparse_attention="tile")
    assert note.startswith("--sparse-attention at a sparsity of 0.5 is slower") and "1.10 times" in note
    assert not notes_on(pipe, sparse_attention="tile", sparsity=0.6)
    assert not notes_on(pipe, sparse_attention="tile", num_frames=13)
    (note,) = notes_on(pipe, quantization="fp8")
    assert note.startswith("--quantization fp8 is slower") and "1.50 times" in note


def test_generate_says_once_that_a_gpu_has_no_table(tiny_wan, monkeypatch, capsys):
    def notes():
        small = "--height", "32", "--width", "32", "--num-frames", "1", "--num-inference-steps", "1"
        flags = "--prompt", "a", "--num-outputs", "2", "--no-save-output", "--kernel-backend", "cpu", "--device", "cpu"
        assert main(["generate", "--model-path", str(tiny_wan), *small, *flags]) == 0
        return [line for line in capsys.readouterr().err.splitlines() if "note:" in line]

    assert not notes()
    libraries.install(monkeypatch, "sm_75")
    no_table, no_bf16 = notes()
    assert "has no tuning table; `ditfuse tune`" in no_table
    assert "Tesla T4 has no bf16 instructions" in no_bf16 and "--dit-precision fp16" in no_bf16
    monkeypatch.setattr(_cards, "card_of", lambda device: libraries.CARDS["sm_80"])
    tuning.write_table(_tables.Race("any", [1], {}, "cpu", {}))
    assert not notes()
