"""How a real server ends: by signal, by crash, and when a rank fails."""

import signal

import psutil
import pytest

from serve.harness import CLIP, DEADLINE, ENDLESS, QUICK, answer, eventually, hosted, spawned

# Python runs this as each process starts. The second rank raises at step 2 of a job of 7.
FAULT = """
import os

if os.environ.get("RANK") == "1":
    from ditfuse.runtime.trace import Trace

    def on_step(self, done, total):
        if (done, total) == (2, 7):
            raise ValueError("a fault")

    Trace.on_step = on_step
"""


def under_way(api):
    steps, name = api.metric("ditfuse_steps_total"), api.create(ENDLESS)
    eventually(lambda: api.metric("ditfuse_steps_total") > steps)
    return name


@pytest.mark.parametrize(("ending", "code"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)], ids=["SIGTERM", "SIGKILL"])
def test_results_outlast_the_process_and_jobs_cut_off_show_as_failed(demo, tmp_path, ending, code):
    with spawned(tmp_path / "jobs", "--max-steps", 1000) as api:
        content = api.content(done := api.create(CLIP))
        cut = [under_way(api), api.create(CLIP)]
        api.process.send_signal(ending)
        assert api.process.wait(DEADLINE) == code and "Traceback" not in api.log.read_text()
    with hosted(demo, api.folder) as api:
        assert api.listed() == [done, *cut] and api.content(done) == content
        for name in cut:
            assert (api.job(name)["status"], api.job(name)["error"]["code"]) == ("failed", "server_stopped")
            assert [file.name for file in (api.folder / name).iterdir()] == ["job.json"]


def test_a_pipeline_that_dies_while_idle_ends_the_server(host, demo, monkeypatch):
    api = host()
    monkeypatch.setattr("ditfuse.serve.server.LAST_WORDS_SECONDS", 0)
    monkeypatch.setattr(type(demo), "alive", False)
    assert "cannot go on" in str(api.running.exception(DEADLINE))


@pytest.mark.slow
def test_ranks_outlive_a_failure_and_a_cancel_but_a_death_ends_the_server(demo, shelf, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULT)
    flags = ["--num-gpus", 2, "--max-steps", 1000, "--lora-dir", shelf]
    with spawned(tmp_path / "jobs", *flags, PYTHONPATH=str(tmp_path)) as api:
        first = api.content(api.create(CLIP))
        failed = api.ended(api.create({**CLIP, "num_inference_steps": 7}))
        assert "rank 1" in failed["error"]["message"] and "a fault" in failed["error"]["message"]
        api.ok("DELETE", f"/v1/videos/{under_way(api)}")
        api.ok("POST", "/v1/set_lora", {"lora_path": "ink"})
        inked = api.content(api.create(CLIP))
        assert inked != first and api.content(api.create({**CLIP, "lora": []})) == first
        api.ok("POST", "/v1/unmerge_lora_weights")
        assert api.content(api.create({**CLIP, "lora": "ink"})) == inked
        assert api.ended(api.create({**CLIP, "lora": "torn"}))["error"]["param"] == "lora"
        assert api.content(api.create(CLIP)) == first

        doomed, waiter = under_way(api), api.send("POST", "/v1/images/generations", QUICK)
        eventually(lambda: api.metric("ditfuse_jobs_waiting") == 1)
        ranks = {child.environ()["RANK"]: child for child in psutil.Process(api.process.pid).children()}
        ranks["1"].kill()
        reason, reply = "rank 1 was ended by SIGKILL", answer(waiter)
        assert reply.status == 503 and reason in reply.error["message"]
        assert api.process.wait(DEADLINE) == 1 and reason in api.log.read_text().splitlines()[-1]
        assert not ranks["0"].is_running()
    with hosted(demo, api.folder) as api:
        assert api.job(doomed)["status"] == "failed" and reason in api.job(doomed)["error"]["message"]
