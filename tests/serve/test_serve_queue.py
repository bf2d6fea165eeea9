"""Jobs that wait, fail, are cancelled or are abandoned, and what is kept of them."""

import errno
import itertools
import json
import os
import shutil
import weakref

import openai
import pytest
import torch

import ditfuse
from ditfuse.serve.generation import Generation
from ditfuse.serve.store import Store
from serve.harness import CLIP, DEADLINE, PROMPT, QUICK, answer, eventually, hosted

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
IMAGES = "/v1/images/generations"


def test_a_full_queue_says_when_to_retry_and_a_cancelled_job_frees_its_place(host, gate):
    api = host(max_queue_size=2)
    running = api.create(CLIP)
    gate.reached()
    waiting = [api.create(CLIP) for _ in range(2)]
    assert [(api.job(name)["status"], api.job(name)["progress"]) for name in (running, waiting[0])] == [
        ("in_progress", 32),
        ("queued", 0),
    ]
    for route, fields in (("/v1/videos", CLIP), (IMAGES, QUICK), ("/v1/unmerge_lora_weights", {})):
        reply = api.call("POST", route, fields)
        assert (reply.status, reply.error["code"]) == (429, "queue_full") and int(reply.headers["Retry-After"]) >= 1
    with pytest.raises(openai.RateLimitError):
        api.client().videos.create(prompt=PROMPT)
    assert (api.metric("ditfuse_jobs_waiting"), api.metric("ditfuse_http_responses_total", status="429")) == (2, 4)
    api.ok("DELETE", f"/v1/videos/{waiting[0]}")
    kept = [running, waiting[1], api.create(CLIP)]
    gate.open()
    assert len({api.content(name) for name in kept}) == 1
    assert api.listed() == kept and api.folders() == set(kept) and gate.steps == [0, 1, 2, 3] * 3


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """The picture from a pipeline that has made no other."""
    with ditfuse.load("demo", device="cpu") as pipeline:
        output = pipeline.generate(PROMPT, num_frames=1, num_inference_steps=3)
    assert output.frames.std() > 5
    return output.save(tmp_path_factory.mktemp("fresh") / "picture.png").read_bytes()


def out_of_memory(latents):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize("ending", ["deleted", "abandoned", "out of memory", "ZeroDivisionError"])
def test_a_job_that_ends_early_stops_at_once_frees_its_tensors_and_leaves_no_state(host, gate, fresh, ending):
    api, seen = host(), []
    connection = api.send("POST", IMAGES, {**QUICK, "size": "64x48", "num_inference_steps": 50})
    gate.reached()
    (name,) = api.listed("images")
    if ending == "deleted":
        api.ok("DELETE", f"/v1/images/{name}")
    if ending == "abandoned":
        connection.close()
        eventually(lambda: not api.listed("images"))
    trouble = {"out of memory": out_of_memory, "ZeroDivisionError": lambda _: 1 / 0}.get(ending)
    gate.open(lambda latents: (seen.append(weakref.ref(latents)), trouble and trouble(latents)))
    if ending != "abandoned":
        reply = answer(connection)
        assert reply.status == (500 if trouble else 409) and reply.headers["x-should-retry"] == "false"
    if trouble:
        assert ending in reply.error["message"] and api.job(name)["error"]["message"] == reply.error["message"]
    api.idle()
    eventually(lambda: seen[0]() is None)
    assert gate.steps == [0, 1, 2] and api.folders() == ({name} if trouble else set())
    assert api.content(api.ok("POST", IMAGES, QUICK)["id"]) == fresh


def test_clients_that_leave_the_queue_or_their_upload_leave_nothing(host, gate):
    api = host()
    running = api.create(CLIP)
    gate.reached()
    waiting = [api.send("POST", IMAGES, QUICK) for _ in range(5)]
    eventually(lambda: api.metric("ditfuse_jobs_waiting") == 5)
    for connection in (*waiting, api.send("POST", "/v1/videos", b'{"prompt": "a"}', {"Content-Length": "99"})):
        connection.close()
    eventually(lambda: api.metric("ditfuse_http_responses_total", status="499") == 6)
    assert api.metric("ditfuse_jobs_waiting") == 0 and api.folders() == {running}


def test_a_lora_waits_for_the_jobs_before_it(host, gate, shelf):
    api = host(lora_dir=shelf)
    before = [api.create(CLIP), api.create(CLIP)]
    gate.reached()
    change = api.send("POST", "/v1/set_lora", {"lora_nickname": "ink"})
    eventually(lambda: api.metric("ditfuse_jobs_waiting") == 2)
    after = api.create(CLIP)
    gate.open()
    status, contents = answer(change).status, [api.content(name) for name in (*before, after)]
    api.ok("POST", "/v1/unmerge_lora_weights")
    assert status == 200 and contents[0] == contents[1] != contents[2]


@pytest.mark.parametrize("model", ["longlive", "demo"])
def test_progress_rises_evenly_over_blocks_and_over_outputs(host, load, tiny, model, monkeypatch):
    seen, count = [], Generation._count_step
    monkeypatch.setattr(Generation, "_count_step", lambda task, n: (count(task, n), seen.append(task.job.progress)))
    if model == "demo":
        host().ok("POST", IMAGES, {**QUICK, "n": 2})
    else:
        pipeline = load(model, transformer_path=tiny(model) / "longlive.pt")
        api = host(pipeline)
        assert api.content(api.create({**QUICK, "size": "32x32", "num_frames": 61}))
    assert seen == pytest.approx([95 * step / 6 for step in range(1, 7)], abs=0.6)


def test_stopping_tells_those_who_wait_and_results_outlast_it(demo, gate, tmp_path):
    with hosted(demo, tmp_path) as api:
        done = api.create({**CLIP, "num_inference_steps": 1})
        content, record, cut = api.content(done), api.job(done), api.create(CLIP)
        gate.reached()
        waiter = api.send("POST", IMAGES, QUICK)
        eventually(lambda: api.metric("ditfuse_jobs_waiting") == 1)
        api.stop()
        assert api.call("GET", "/health").status == api.call("POST", "/v1/videos", CLIP).status == 503
        gate.open()
        assert answer(waiter).error["code"] == "server_stopped" and api.running.result(DEADLINE) is None
    with hosted(demo, tmp_path) as api:
        assert api.content(done) == content and api.job(done) | {"url": 0} == record | {"url": 0}
        assert (api.job(cut)["status"], api.job(cut)["error"]["code"]) == ("failed", "server_stopped")


def stored_bytes(api):
    return sum(file.stat().st_size for file in api.folder.glob("*/*"))


def test_the_oldest_results_make_way_and_one_too_large_displaces_none(demo, tmp_path):
    with hosted(demo, tmp_path, max_stored_jobs=3) as api:
        made = [api.ended(api.create(CLIP))["id"] for _ in range(4)]
        assert api.listed() == made[1:] and api.metric("ditfuse_stored_bytes") == stored_bytes(api)
        quota = stored_bytes(api) * 9 // 10
    with hosted(demo, tmp_path, max_disk=f"{quota}B") as api:
        assert api.listed() == made[2:]
        made.append(api.ended(api.create(CLIP))["id"])
        large = api.call("POST", IMAGES, {**QUICK, "n": 8, "num_inference_steps": 1})
        assert large.error["code"] == "quota_exceeded"
        assert api.listed() == made[3:] and stored_bytes(api) <= quota


def test_a_job_records_its_solver_and_sigmas(host):
    api = host()
    job = api.ended(api.create({**CLIP, "num_inference_steps": 2, "scheduler": "euler", "sigmas": "1,0.5"}))
    assert (job["status"], job["scheduler"], job["sigmas"]) == ("completed", "euler", [1, 0.5])


def test_a_cancelled_job_displaces_no_result(host, gate):
    api = host(max_stored_jobs=1)
    kept = api.ended(api.create({**CLIP, "num_inference_steps": 1}))["id"]
    running = api.create(CLIP)
    gate.reached()
    for name in (api.create(CLIP), running):
        api.ok("DELETE", f"/v1/videos/{name}")
    gate.open()
    api.idle()
    assert api.listed() == [kept] and api.folders() == {kept}


def test_lists_filter_by_status_and_a_cancel_can_spare_a_result(host, gate):
    api = host()
    done = api.ok("POST", IMAGES, {**QUICK, "num_inference_steps": 1})["id"]
    running, waiting = api.create(CLIP), api.create(CLIP)
    gate.reached()
    for query, names in {
        "jobs": [waiting, running, done],
        "jobs?status=completed&status=in_progress": [running, done],
        f"jobs?status=completed&after={waiting}": [done],
        "videos?status=queued": [waiting],
        "images?status=queued": [],
    }.items():
        assert [job["id"] for job in api.ok("GET", f"/v1/{query}")["data"]] == names
    assert api.call("GET", "/v1/jobs?status=done").error["param"] == "status"
    assert api.call("DELETE", f"/v1/images/{done}?keep_completed=true").error["code"] == "already_completed"
    for name in (waiting, running):
        api.ok("DELETE", f"/v1/videos/{name}?keep_completed=true")
    gate.open()
    api.idle()
    assert api.content(done) and api.folders() == {done}


def test_a_full_disk_fails_the_job_and_not_the_server(host, gate, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    api = host()
    name = api.create(CLIP)
    gate.reached()
    with monkeypatch.context() as full:
        full.setattr(os, "fsync", no_space)
        gate.open()
        assert "No space left" in api.ended(name)["error"]["message"]
        assert "No space left" in api.call("POST", "/v1/videos", CLIP).error["message"]
    assert api.folders() == {name} and api.content(api.create(CLIP))


def test_a_folder_is_left_alone_where_it_cannot_be_understood(tmp_path):
    torn, newer = (tmp_path / f"video_{digit * 32}" / "job.json" for digit in "01")
    for file, text in ((torn, "{"), (tmp_path / "video_mine" / "0.mp4", "mine")):
        file.parent.mkdir()
        file.write_text(text)
    with pytest.warns(ditfuse.DitfuseWarning, match="left alone"):
        store = Store(tmp_path, 1, 1)
    with pytest.raises(ditfuse.InputError, match="another server"):
        Store(tmp_path, 1, 1)
    store.close()
    assert store.jobs() == [] and len(list(tmp_path.glob("*/*"))) == 2
    torn.parent.rename(newer.parent)
    newer.write_text(json.dumps({"format_version": 3}))
    with pytest.raises(ditfuse.InputError, match="format version 3"):
        Store(tmp_path, 1, 1)
    assert newer.exists()


def test_jobs_of_version_1_are_shown_whole_however_they_ended(demo, tmp_path):
    settings = {"width": 64, "height": 32, "num_frames": 1, "fps": 16, "seed": 7, "dmd_denoising_steps": [1000, 500]}
    shared = {"model": "old", "prompt": "rain", "notes": ["cut short"], "progress": 40, "inference_time_s": None}
    record = {"format_version": 1, **shared, "settings": settings, "format": "webp", "outputs": 2, "created": 5.5}
    failure = {"code": "job_failed", "message": "out of memory"}
    endings = [("completed", 6.5, None), ("failed", 6.5, failure), ("queued", None, None)]
    names = [f"image_{number:032x}" for number in range(3)]
    for name, (status, ended, error) in zip(names, endings, strict=True):
        (tmp_path / name).mkdir()
        own = {"id": name, "status": status, "ended": ended, "error": error}
        (tmp_path / name / "job.json").write_text(json.dumps(record | own))
    with hosted(demo, tmp_path) as api:
        completed, failed, cut_off = jobs = list(map(api.job, names))
    derived = {"size": "64x32", "n": 2, "created_at": 5, "output_format": "webp", "inputs": None, "server_settings": {}}
    assert all((shared | settings | derived).items() <= job.items() for job in jobs)
    assert (completed["status"], completed["completed_at"], failed["error"]) == ("completed", 6, failure)
    assert cut_off["error"]["code"] == "server_stopped"


DAMAGED_FIELDS = [
    {"settings": {}},
    {"settings": None},
    {"settings": {"width": 8, "height": 8, "num_frames": 5, "fps": 0}},
    {"settings": {"width": 8, "height": 8, "num_frames": 5, "fps": 1, "seed": float("nan")}},
    {"created": float("inf")},
    {"ended": "yesterday"},
    {"ended": None},
    {"status": "lost"},
    {"status": "failed", "error": "why"},
    {"error": {}},
    {"outputs": "many"},
    {"format": "mp4/../../x"},
    {"notes": 3},
    {"inputs": []},
    {"format_version": "2"},
    {"format_version": None},
]


def test_a_damaged_job_costs_only_itself(demo, tmp_path):
    with hosted(demo, tmp_path) as api:
        content = api.content(whole := api.create(CLIP))
    record = json.loads((tmp_path / whole / "job.json").read_text())
    numbers = itertools.count()

    def copy(without=None):
        name = f"video_{next(numbers):032x}"
        return shutil.copytree(tmp_path / whole, tmp_path / name, ignore=lambda *_: [without])

    for text in ("[]", "null", "[" * 100_000, *(json.dumps(record | fields) for fields in DAMAGED_FIELDS)):
        (copy() / "job.json").write_text(text)
    (copy("job.json") / "job.json").symlink_to("gone")
    os.mkfifo(copy("job.json") / "job.json")
    (tmp_path / f"image_{'a' * 32}").write_text("a file")
    (tmp_path / f"image_{'b' * 32}").symlink_to("gone")
    unreadable = set(tmp_path.glob("*_*")) - {tmp_path / whole}
    linked, overriding, lost, hollow = copy(), copy(), copy("0.mp4"), copy("0.mp4")
    (linked / "extra").symlink_to("gone")
    (overriding / "job.json").write_text(json.dumps(record | {"settings": record["settings"] | {"id": 1, "url": 2}}))
    (lost / "0.mp4").symlink_to("0.mp4")
    (hollow / "0.mp4").mkdir()
    with pytest.warns(ditfuse.DitfuseWarning, match="left alone") as warned:
        Store(tmp_path, 2**30, 100).close()
    assert len(warned) == len(unreadable) and unreadable <= set(tmp_path.iterdir())
    with pytest.warns(ditfuse.DitfuseWarning), hosted(demo, tmp_path) as api:
        assert set(api.listed()) == {whole, linked.name, overriding.name, lost.name, hollow.name}
        assert all(api.content(name) == content for name in (whole, linked.name, overriding.name))
        for folder in (lost, hollow):
            assert api.call("GET", f"/v1/videos/{folder.name}/content").error["code"] == "not_found"
            assert api.ok("DELETE", f"/v1/videos/{folder.name}") and not folder.exists()
