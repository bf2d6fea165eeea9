"""Servers on loopback, as a real process or in a thread, and a plain client for them."""

import base64
import contextlib
import http.client
import io
import json
import os
import queue
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import av
import numpy as np
import openai
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from ditfuse.options import parse_options
from ditfuse.serve.listening import listen_all, url
from ditfuse.serve.options import ServeOptions
from ditfuse.serve.server import Server
from ditfuse.serve.store import Store

DEADLINE = 180
PROMPT = "a red circle moving left"
# At smaller sizes the demo draws a blank, which would equal any other.
QUICK = {"prompt": PROMPT, "size": "64x64", "num_inference_steps": 3}
CLIP = {**QUICK, "num_frames": 5}
ENDLESS = {"prompt": PROMPT, "size": "128x128", "num_inference_steps": 1000}


def eventually(condition):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def encoded(picture, kind="PNG"):
    picture.save(file := io.BytesIO(), kind)
    return file.getvalue()


def data_uri(picture):
    return "data:image/png;base64," + base64.b64encode(encoded(picture)).decode()


def frames(video):
    with av.open(io.BytesIO(video)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def pixels(data):
    """Of a picture's file, or of its base64."""
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(data) if isinstance(data, str) else data)))


def drawn(api, **fields):
    reply = api.ok("POST", "/v1/images/generations", {**QUICK, "response_format": "b64_json", **fields})
    return pixels(reply["data"][0]["b64_json"])


class Reply(NamedTuple):
    status: int
    headers: Any
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def error(self):
        assert self.json["error"].keys() == {"message", "type", "param", "code"}
        return self.json["error"]


class Api:
    def __init__(self, address, folder, key=None):
        self.url, self.folder, self.key, self.port = address, folder, key, int(address.rpartition(":")[2])

    def client(self, key=None):
        direct = openai.DefaultHttpxClient(trust_env=False)
        options = {"api_key": key or self.key or "none", "max_retries": 0, "timeout": DEADLINE, "http_client": direct}
        return openai.OpenAI(base_url=f"{self.url}/v1", **options)

    def send(self, method, path, body=None, headers=None):
        """Returns the open connection, with the reply unread. A header that is None is left out."""
        usual = {"Content-Type": "application/json", "Authorization": self.key and f"Bearer {self.key}"}
        headers = {name: value for name, value in (usual | (headers or {})).items() if value is not None}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        return connection

    def call(self, *request, **options):
        return answer(self.send(*request, **options))

    def form(self, path, parts, headers=None):
        """Posts (name, value) pairs as multipart/form-data. Bytes go as a file."""
        body = b""
        for name, value in parts:
            naming = f'name="{name}"' + '; filename="upload"' * isinstance(value, bytes)
            body += f"--edge\r\nContent-Disposition: form-data; {naming}\r\n\r\n".encode()
            body += (value if isinstance(value, bytes) else str(value).encode()) + b"\r\n"
        kind = {"Content-Type": "multipart/form-data; boundary=edge"}
        return self.call("POST", path, body + b"--edge--\r\n", kind | (headers or {}))

    def ok(self, *request):
        reply = self.call(*request)
        assert reply.status == 200, reply.body
        return reply.json

    def create(self, fields):
        return self.ok("POST", "/v1/videos", fields)["id"]

    def job(self, name):
        return self.ok("GET", f"/v1/{name.partition('_')[0]}s/{name}")

    def ended(self, name):
        return eventually(lambda: (job := self.job(name))["completed_at"] and job)

    def content(self, name):
        job = self.ended(name)
        assert job["status"] == "completed", job["error"]
        return self.call("GET", job["url"].removeprefix(self.url)).body

    def listed(self, kind="videos"):
        return [job["id"] for job in self.ok("GET", f"/v1/{kind}?limit=100&order=asc")["data"]]

    def folders(self):
        return {path.name for path in self.folder.iterdir() if path.is_dir()}

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("GET", "/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def idle(self):
        eventually(lambda: self.metric("ditfuse_jobs_waiting") == 0 and self.metric("ditfuse_jobs_running") == 0)


def answer(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read())


@contextlib.contextmanager
def spawned(folder, *flags, model="demo", key=None, **variables):
    """`ditfuse serve`, with its `process` and its `log`."""
    code = "import sys; from ditfuse.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "serve", "--model-path", model, "--device", "cpu", "--port", 0]
    command += ["--output-path", folder, *flags]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "DITFUSE_API_KEY": key or "", **variables}
    log = folder.with_suffix(".log")
    with log.open("w") as errors:
        process = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, stderr=errors, env=environment)
    try:
        address = ThreadPoolExecutor(1).submit(process.stdout.readline).result(DEADLINE).decode().strip()
        assert address, log.read_text()
        api = Api(address, folder, key)
        api.process, api.log = process, log
        yield api
    finally:
        process.kill()
        process.communicate()


@contextlib.contextmanager
def hosted(pipeline, folder, **given):
    """The same server in a thread, which starts at once and whose pipeline a test can watch."""
    options = parse_options(ServeOptions(), {"port": 0, "output_path": folder, **given})
    with (
        contextlib.closing(Store(folder, options.max_disk, options.max_stored_jobs)) as store,
        contextlib.ExitStack() as leaving,
        ThreadPoolExecutor(1) as pool,
    ):
        listeners = [leaving.enter_context(listener) for listener in listen_all(options)]
        if not pipeline.loras:  # The last job's stay merged, and other tests share the pipeline.
            leaving.callback(lambda: pipeline.loras and pipeline.remove_lora())
        server, api = Server(pipeline, options, store, *listeners), Api(url(listeners[0]), folder, options.api_key)
        api.running, api.stop = pool.submit(server.run), server.worker.stop
        try:
            assert api.ok("GET", "/health") == {"status": "ok"}
            yield api
        finally:
            api.stop()
            getattr(pipeline.run, "open", lambda: None)()


class Gate:
    """Stands in front of a pipeline's `run`, and holds each job at its second step."""

    def __init__(self, run):
        self._run, self._passes, self._opened = run, queue.SimpleQueue(), False
        self._arrivals, self.steps = threading.Semaphore(0), []

    def __call__(self, request, on_progress):
        def held(done, total, latents):
            self.steps.append(done)
            if done == 2 and not self._opened:
                self._arrivals.release()
                self._passes.get(timeout=DEADLINE)(latents)

        return self._run(request, held, on_progress)

    def reached(self):
        assert self._arrivals.acquire(timeout=DEADLINE)

    def open(self, then=lambda latents: None):
        """The job that is held calls `then`, and later ones are not held."""
        self._opened = True
        self._passes.put(then)
