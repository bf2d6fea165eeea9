"""A Hub on loopback, for the real huggingface_hub client. It speaks the routes, headers and errors that it reads."""

import contextlib
import hashlib
import http.server
import json
import os
import re
import socket
import threading
import urllib.parse
from pathlib import Path

from huggingface_hub import close_session, constants

MEMBER = "hf_member"  # may read every repository
STRANGER = "hf_stranger"  # is logged in, and has been granted nothing
CDN = "cdn.invalid"  # Large files are redirected to another host, which `serving` leads back to the mock.
_LARGE = (".safetensors", ".gguf", ".bin", ".pt")


class Hub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # (repository, commit) -> {path: bytes}
        self.refs = {}  # (repository, branch or tag) -> commit
        self.access = {}
        self.requests = []
        self.downloads = []  # (path, first byte)
        self.cuts = {}  # path -> how many bytes each of its next transfers gets
        self.outage = None  # a status for every answer, or "hang up"

    def publish(self, name, files, access="public", ref="main"):
        """`files` is a folder or {path: bytes}; `access` is public, gated or private. Returns the commit."""
        if isinstance(files, Path):
            files = {p.relative_to(files).as_posix(): p.read_bytes() for p in files.rglob("*") if p.is_file()}
        commit = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[name, commit] = {".gitattributes": b"*.safetensors filter=lfs\n", **files}
        self.refs[name, ref] = commit
        self.access[name] = access
        return commit

    @property
    def fetched(self):
        return {path for path, _ in self.downloads}


def _blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        hub.requests.append(path)
        if hub.outage == "hang up":
            return None
        if hub.outage:
            return self.refuse(hub.outage, None, "Internal Error - We're working hard to fix this")
        if signed := re.fullmatch("/signed/([^/]+/[^/]+)/([^/]+)/(.+)", path):
            return self.transfer(signed[3], hub.commits[signed[1], signed[2]][signed[3]], {})
        api = re.fullmatch("/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?", path)
        resolve = re.fullmatch("/([^/]+/[^/]+)/(resolve)/([^/]+)/(.+)", path)
        name, route, revision = (api or resolve).groups()[:3]
        if refusal := self.refusal(name, reads_file=route == "resolve"):
            return self.refuse(*refusal)
        commit = hub.refs.get((name, revision or "main"), revision)
        if (name, commit) not in hub.commits:
            return self.refuse(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        files = hub.commits[name, commit]
        if route == "resolve":
            return self.resolve(name, commit, resolve[4], files.get(resolve[4]))
        if route == "tree":
            entries = [{"type": "file", "path": p, "size": len(d), "oid": _blob_id(d)} for p, d in files.items()]
            return self.answer(200, json.dumps(entries).encode(), {})
        info = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
        return self.answer(200, json.dumps(info).encode(), {})

    do_HEAD = do_GET

    def refusal(self, name, reads_file):
        """Anyone may list a gated repository. A private one looks like one that does not exist."""
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        access = self.server.access.get(name)
        if token not in ("", MEMBER, STRANGER):
            return 401, None, "Invalid credentials in Authorization header"
        if access is None or (access == "private" and token != MEMBER):
            return (
                (404, "RepoNotFound", "Repository not found") if token else (401, None, "Invalid username or password.")
            )
        if access == "gated" and reads_file and token != MEMBER:
            why = " and you are not in the authorized list." if token else ". Please log in."
            return 403 if token else 401, "GatedRepo", f"Access to model {name} is restricted{why}"
        return None

    def resolve(self, name, commit, path, data):
        headers = {"X-Repo-Commit": commit}
        if data is None:
            return self.refuse(404, "EntryNotFound", "Entry not found", headers)
        if not path.endswith(_LARGE):
            return self.transfer(path, data, {**headers, "ETag": f'"{_blob_id(data)}"'})
        location = f"http://{CDN}:{self.server.server_port}/signed/{name}/{commit}/{urllib.parse.quote(path)}"
        linked = {"X-Linked-Etag": f'"{hashlib.sha256(data).hexdigest()}"', "X-Linked-Size": len(data)}
        return self.answer(302, b"", {**headers, **linked, "Location": location})

    def transfer(self, path, data, headers):
        start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
        if start:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        cut = None
        if self.command == "GET":
            self.server.downloads.append((path, start))
            cut = (self.server.cuts.get(path) or [None]).pop(0)
        self.answer(206 if start else 200, data[start:], {**headers, "Accept-Ranges": "bytes"}, cut)

    def refuse(self, status, code, message, headers=()):
        coded = {"X-Error-Code": code} if code else {}
        body = json.dumps({"error": message}).encode()
        self.answer(status, body, {**dict(headers), **coded, "X-Error-Message": message})

    def answer(self, status, body, headers, cut=None):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(home, monkeypatch):
    """Points this process's client at a new Hub, with no token and an empty cache, and lets it reach nothing else."""
    for name in list(os.environ):
        if re.match("HF_(?!HUB_OFFLINE)|HUGGING", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "*")
    connect = socket.create_connection
    strays = []

    def only_the_mock(address, *args, **options):
        if address not in (hub.server_address, (CDN, hub.server_port)):
            strays.append(address)
            raise OSError(f"a test tried to reach {address}")
        return connect(hub.server_address, *args, **options)

    monkeypatch.setattr(socket, "create_connection", only_the_mock)
    with Hub() as hub:
        settings = {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_STORED_TOKENS_PATH": str(home / "stored_tokens"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        close_session()  # A client that is already open has read the proxies.
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
            close_session()
    assert not strays


def as_variant(folder, variant, index_ending="safetensors.index.{}.json"):
    """Renames every network's weights as `save_pretrained(variant=...)` names them."""

    def renamed(name):
        return re.sub(r"(-\d+-of-\d+)?\.safetensors$", rf".{variant}\g<0>", name, count=1)

    for file in list(folder.rglob("*.safetensors")):
        file.rename(file.with_name(renamed(file.name)))
    for index in list(folder.rglob("*.safetensors.index.json")):
        content = json.loads(index.read_text())
        content["weight_map"] = {key: renamed(shard) for key, shard in content["weight_map"].items()}
        index.with_name(f"{index.name.partition('.')[0]}.{index_ending.format(variant)}").write_text(
            json.dumps(content)
        )
        index.unlink()
