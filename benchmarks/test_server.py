"""A real server on loopback: under load, beside `generate`, and while it is busy.

pytest benchmarks/test_server.py -s
"""

import base64
import collections
import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

import ditfuse
from serve.harness import CLIP, ENDLESS, PROMPT, QUICK, encoded, eventually, frames, pixels, spawned
from support import families
from support.editing import blot, photo
from support.loras import save_lora

VIDEOS, IMAGES = "/v1/videos", "/v1/images/generations"
EDITS = "/v1/images/edits"
MALFORMED = [
    b'{"prompt": ',
    {**QUICK, "size": "70x64"},
    {**QUICK, "num_frames": 4001},
    {**QUICK, "prompt": "a" * 20_000},
    {**QUICK, "output_path": "elsewhere"},
]
# The server's own LoRA is chalk.
LORAS = [None, None, ["ink"], [{"name": "ink", "strength": 0.5}, {"name": "chalk", "strength": 2}], []]
FIRST, SECOND, MASK = (encoded(picture) for picture in (photo(131, 77), photo(67, 150, seed=2), blot(131, 77)))
UPLOADS = {
    "edit": [("image[]", FIRST), ("image[]", SECOND), ("reference_area", 64 * 64)],
    "masked edit": [("image", FIRST), ("mask", MASK), ("strength", 0.8), ("reference_area", 64 * 64)],
}
# No model both edits and makes videos.
MIXES = {"demo": ["video", "image"] * 4, "flux.2-klein-base": ["edit", "image", "masked edit", "edit"] * 2}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with spawned(tmp_path_factory.mktemp("server") / "jobs", "--max-steps", 1000) as api:
        yield api
        assert "Traceback" not in api.log.read_text()


@pytest.fixture(params=MIXES)
def loaded(request, tmp_path):
    """A server with a short queue and LoRAs, and the kinds of job that it gets."""
    if (model := request.param) == "demo":
        with ditfuse.load("demo", device="cpu") as pipeline:
            folder = pipeline.family.checkpoint.folder
    else:
        model = folder = families.save(model, tmp_path / "model")
    (shelf := tmp_path / "loras").mkdir()
    for name in ("ink", "chalk"):
        save_lora(folder, shelf / f"{name}.safetensors")
    flags = ["--max-steps", 1000, "--max-queue-size", 12, "--max-stored-jobs", 100, "--lora-dir", shelf]
    with spawned(tmp_path / "jobs", *flags, model=model) as api:
        api.ok("POST", "/v1/set_lora", {"lora_path": "chalk"})
        yield api, MIXES[request.param]
        assert "Traceback" not in api.log.read_text()


def milliseconds(seconds):
    return f"median {statistics.median(seconds) * 1e3:.1f} ms, worst {max(seconds) * 1e3:.1f} ms"


def test_500_requests_from_16_clients(loaded):
    """There are more clients than places in the queue, so some are told to come back."""
    api, mix = loaded
    server, kinds = psutil.Process(api.process.pid), [*mix, "malformed", "dropped"]
    resident, turned_away = [], []

    def accepted(send):
        while (reply := send()).status == 429:
            turned_away.append(reply)
            time.sleep(int(reply.headers["Retry-After"]))
        assert reply.status == 200, reply.body
        return reply.json

    def made(kind, variant):
        """The variants have one seed but for the second, so only their LoRAs tell them apart."""
        own = {"seed": int(variant == 1), "lora": LORAS[variant]}
        if kind in UPLOADS:
            parts = [*QUICK.items(), *UPLOADS[kind], ("seed", own["seed"])]
            parts += [] if own["lora"] is None else [("lora", json.dumps(own["lora"]))]
            return base64.b64decode(accepted(lambda: api.form(EDITS, parts))["data"][0]["b64_json"])
        if kind == "image":
            reply = accepted(lambda: api.call("POST", IMAGES, {**QUICK, **own, "response_format": "b64_json"}))
            return base64.b64decode(reply["data"][0]["b64_json"])
        name = accepted(lambda: api.call("POST", VIDEOS, CLIP | own))["id"]
        while not api.job(name)["completed_at"]:
            time.sleep(0.25)
        return api.content(name)

    def drop(number):
        if number % 2:
            api.send("POST", VIDEOS, json.dumps(CLIP)[:20], {"Content-Length": "200"}).close()
            return
        connection = api.send("POST", IMAGES, {**QUICK, "num_inference_steps": 1000, "lora": "ink"})
        time.sleep(random.Random(number).uniform(0.05, 2))  # It may be waiting by then, or running.
        connection.close()

    def one(number):
        kind, variant = kinds[number % 10], (number + number // 10) % 5  # Neighbours differ in their LoRAs.
        if kind == "malformed":
            assert api.call("POST", VIDEOS if "video" in mix else IMAGES, MALFORMED[variant]).status == 400
        elif kind == "dropped":
            drop(number // 10)
        else:
            assert made(kind, variant) == expected[kind, variant]
        resident.append(server.memory_info().rss / 2**20)
        return kind

    expected = {(kind, variant): made(kind, variant) for kind in dict.fromkeys(mix) for variant in range(5)}
    # By their pixels, since a file also carries its settings.
    seen = {(frames if kind == "video" else pixels)(data).tobytes() for (kind, _), data in expected.items()}
    assert len(seen) == len(expected)
    completed, files = api.metric("ditfuse_jobs_total", outcome="completed"), server.num_fds()
    started = time.perf_counter()
    with ThreadPoolExecutor(16) as clients:
        counts = collections.Counter(clients.map(one, range(500)))
    seconds = time.perf_counter() - started
    api.idle()
    fifths = [statistics.median(resident[start : start + 100]) for start in range(0, 500, 100)]
    print(f"\n{dict(counts)} in {seconds:.0f} s; {len(turned_away)} replies of 429")
    print(f"{api.metric('ditfuse_jobs_total', outcome='cancelled'):.0f} abandoned jobs cancelled")
    print("resident MiB, median of each 100 requests:", ", ".join(f"{size:.1f}" for size in fifths))
    assert api.metric("ditfuse_jobs_total", outcome="completed") - completed == 400
    assert api.metric("ditfuse_jobs_total", outcome="failed") == 0
    assert len(api.folders()) == api.metric("ditfuse_stored_jobs") == 100 and not list(api.folder.glob("*/*.part"))
    eventually(lambda: server.num_fds() <= files)
    assert fifths[-1] - fifths[1] < 10


@pytest.mark.parametrize("kind", ["image", "video"])
def test_time_added_to_generate(api, kind, tmp_path, request):
    """From the request to the result's last byte, with the demo's defaults. Each contender runs in turn."""
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.set_num_threads(1)  # As the server has.
    options, file = ({"num_frames": 1}, "own.png") if kind == "image" else ({}, "own.mp4")

    def served():
        if kind == "image":
            return api.ok("POST", IMAGES, {"prompt": PROMPT, "response_format": "b64_json"})
        name = api.create({"prompt": PROMPT})
        # Polling would add half of its interval, or else slow the job. The log says when to ask.
        while name not in log.readline():
            time.sleep(0.001)
        job = api.job(name)
        assert api.call("GET", f"{VIDEOS}/{name}/content").status == 200
        return job

    rows = []
    with ditfuse.load("demo", device="cpu") as pipeline, api.log.open() as log:
        for _ in range(3 + 30):
            started = time.perf_counter()
            output = pipeline.generate(PROMPT, **options)
            generated = time.perf_counter()
            output.save(tmp_path / file)
            saved = time.perf_counter()
            inside = served()["inference_time_s"]
            rows.append((generated - started, saved - generated, time.perf_counter() - saved, inside))
    rows = rows[3:]
    generate, save, whole, _ = (statistics.median(column) * 1e3 for column in zip(*rows, strict=True))
    added = statistics.median(whole - generate for generate, _, whole, _ in rows) * 1e3
    around = statistics.median(whole - inside for *_, whole, inside in rows) * 1e3
    print(f"\n{kind}: generate {generate:.1f} ms, save {save:.1f} ms, served {whole:.1f} ms")
    print(f"served less generate, by pairs: {added:.1f} ms; served less the server's own run and save: {around:.1f} ms")
    # Two processes differ in speed by more than the goal, so it is held against the parts that the server adds.
    assert around + save < 20


def test_health_during_jobs(api):
    """Whole jobs, so that encoding text, decoding and saving are covered as well as the steps."""
    names, seconds = [api.create({**ENDLESS, "num_inference_steps": 20}) for _ in range(5)], []
    while not api.job(names[-1])["completed_at"]:
        started = time.perf_counter()
        assert api.call("GET", "/health").status == 200
        seconds.append(time.perf_counter() - started)
        time.sleep(0.01)
    print(f"\n/health, {len(seconds)} times: {milliseconds(seconds)}")
    assert len(seconds) > 20 and max(seconds) < 0.1
