"""Bad requests and bad flags."""

import json
import socket
import subprocess
import sys

import openai
import pytest
from PIL import Image

from ditfuse.cli import main
from ditfuse.cli.arguments import parse_command, read_service
from ditfuse.options import EngineOptions, SamplingOptions, option_names
from ditfuse.serve import guard, listening
from ditfuse.serve.options import ServeOptions
from serve.harness import CLIP, PROMPT, QUICK, answer, data_uri, encoded
from support.families import picture

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
VIDEOS, IMAGES, LORA = "/v1/videos", "/v1/images/generations", "/v1/set_lora"
EDITS = "/v1/images/edits"


@pytest.mark.parametrize(
    ("route", "fields", "param", "words"),
    [
        (VIDEOS, {"prompt": None}, "prompt", "required"),
        (VIDEOS, {"prompt": " "}, "prompt", "not blank"),
        (VIDEOS, {"prompt": ["a"]}, "prompt", "text"),
        (VIDEOS, {"prompt": "\ud800"}, "prompt", "UTF-8"),
        (VIDEOS, {"prompt": "a" * 16_001}, "prompt", "limit is 16,000"),
        (VIDEOS, {"negative_prompt": "a" * 16_001}, "negative_prompt", "limit is 16,000"),
        (VIDEOS, {"size": "big"}, "size", "WIDTHxHEIGHT"),
        (VIDEOS, {"size": "70x64"}, "width", "nearest: 64 or 80"),
        (VIDEOS, {"size": "4096x2048"}, "size", "limit is 4,194,304"),
        (VIDEOS, {"size": "64x64", "width": 80}, "size", "disagree"),
        (VIDEOS, {"num_frames": 6}, "num_frames", "nearest: 5 or 9"),
        (VIDEOS, {"num_frames": 245}, "num_frames", "limit is 241"),
        (VIDEOS, {"seconds": 60}, "seconds", "961 frames"),
        (VIDEOS, {"seconds": float("nan")}, "seconds", "a number"),
        (VIDEOS, {"seconds": 1, "num_frames": 5}, "seconds", "either"),
        (VIDEOS, {"seed": -2}, "seed", "from -1"),
        (VIDEOS, {"seed": {"a": 1}}, "seed", "whole number"),
        (VIDEOS, {"n": 2}, "n", "from 1 to 1"),
        (VIDEOS, {"sead": 1}, "sead", "did you mean seed"),
        (VIDEOS, {"\ud800": 1}, "\ud800", "no field"),
        (VIDEOS, {"true_cfg_scale": 2}, "true_cfg_scale", "not supported by demo"),
        (VIDEOS, {"enable_upscaling": True}, "enable_upscaling", "not supported"),
        (VIDEOS, {"step_cache": -1}, "step_cache", "a number from 0 to 100"),
        (VIDEOS, {"enhance_prompt": True}, "enhance_prompt", "no field"),
        (IMAGES, {"num_outputs_per_prompt": 11}, "n", "from 1 to 10"),
        (IMAGES, {"n": 11}, "n", "from 1 to 10"),
        (IMAGES, {"num_frames": 5}, "num_frames", "no field"),
        (IMAGES, {"output_format": "../x"}, "output_format", "png, jpeg, webp"),
        (IMAGES, {"output_compression": 101}, "output_compression", "from 0 to 100"),
        (IMAGES, {"background": "transparent"}, "background", "auto, opaque"),
        (IMAGES, {"partial_images": 2}, "partial_images", "from 0 to 0"),
        (IMAGES, {"image": "data:image/png;base64,AAAA"}, "image", "/v1/images/edits"),
        (IMAGES, {"diffusers_kwargs": {"a": 1}}, "diffusers_kwargs", "no field"),
        (IMAGES, {"strength": 0.5}, "strength", "not supported by demo"),
        (IMAGES, {"reference_area": 2048**2 + 1}, "reference_area", "limit is 4,194,304"),
        (VIDEOS, {"sparsity": 0.5}, "sparsity", "sparsity needs sparse_attention"),
        (VIDEOS, {"sigmas": [1, 0.5], "num_inference_steps": 3}, "sigmas", "and num_inference_steps 3"),
        (VIDEOS, {"shot_prompts": ["a"]}, "shot_prompts", "not supported by demo"),
        (VIDEOS, {"input_reference": "data:image/png,text"}, "input_reference", "not a valid data: URI"),
        (VIDEOS, {"input_reference": "data:image/png;base64,\xe9"}, "input_reference", "not a valid data: URI"),
        (VIDEOS, {"last_frame": "data:image/png;base64,AAAA"}, "last_frame", "not a PNG"),
        (VIDEOS, {"lora": 3}, "lora", "a name, or a list"),
        (VIDEOS, {"lora": ["ink"] * 9}, "lora", "up to 8"),
        (VIDEOS, {"lora": [{"strength": 1}]}, "lora", "needs a name"),
        (VIDEOS, {"lora": ["ink", {"name": "ink", "strength": "x"}]}, "lora", "lora[1].strength is 'x'"),
        (VIDEOS, {"lora": {"name": "ink", "weight": 1}}, "lora", "no field lora[0].weight"),
        (VIDEOS, {"lora": {"name": "ink", "\ud800": 1}}, "lora", "lora[0]"),
        (VIDEOS, {"lora": {"name": "ink", "strength": 1, "scale": 2}}, "lora", "either"),
        (VIDEOS, {"lora": {"name": "ink", "path": "chalk"}}, "lora", "two LoRAs"),
        (EDITS, {}, "image", "required"),
        (EDITS, {"image": []}, "image", "required"),
        ("/v1/merge_lora_weights", {"prompt": None, "target": "critic"}, "target", "one of all"),
        (IMAGES, {"stream": True}, "stream", "false"),
        (LORA, {"prompt": None}, "lora_path", "must name"),
        (LORA, {"prompt": None, "lora_path": "ink", "strength": [1, 2]}, "strength", "2 values for 1"),
        (LORA, {"prompt": None, "lora_path": "ink", "target": "vae"}, None, "all, transformer"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_field_is_named_and_nothing_is_stored(api, route, fields, param, words):
    before, reply = api.folders(), api.call("POST", route, {"prompt": PROMPT, **fields})
    assert (reply.status, reply.error["type"], reply.error["param"]) == (400, "invalid_request_error", param)
    assert words in reply.error["message"] and "--" not in reply.error["message"]
    assert api.folders() == before


def test_fields_that_ask_for_what_happens_anyway_pass(api):
    harmless = {"enable_teacache": False, "generator_device": "cpu", "quality": "auto", "output_path": None, "n": 1}
    harmless |= {"tp_size": 1, "cfg_parallel_size": "1", "performance_mode": "manual", "backend": "auto"}
    harmless |= {"warmup": False, "warmup_mode": "off", "enhance_prompt": False, "profile": False, "width": 64}
    assert api.content(api.create({**CLIP, **harmless}))


@pytest.mark.parametrize(
    ("method", "path", "body", "kind", "status"),
    [
        ("POST", VIDEOS, b'{"prompt": ', "application/json", 400),
        ("POST", VIDEOS, b"[" * 100_000, "application/json", 400),
        ("POST", VIDEOS, b"[1]", "application/json", 400),
        ("POST", VIDEOS, b'{"prompt": "\xff"}', "application/json", 400),
        ("POST", VIDEOS, b'{"prompt": "a", "prompt": "b"}', "application/json", 400),
        ("POST", VIDEOS, b'{"prompt": "a"}', "text/plain", 415),
        ("POST", VIDEOS, b"rubbish", "multipart/form-data", 400),
        ("POST", VIDEOS, b"rubbish", "multipart/form-data; boundary=x", 400),
        ("GET", VIDEOS + "?limit=0", None, None, 400),
        ("GET", VIDEOS + "?after=gone", None, None, 404),
        ("GET", VIDEOS + "/..%2F.lock/content", None, None, 404),
        ("DELETE", VIDEOS + "/..", None, None, 404),
        ("GET", "/docs", None, None, 404),
        ("PUT", VIDEOS, None, None, 405),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_malformed_request_gets_an_error_of_the_same_shape(api, method, path, body, kind, status):
    reply = api.call(method, path, body, {"Content-Type": kind})
    assert (reply.status, reply.error["type"]) == (status, "invalid_request_error")


def test_a_large_body_is_refused_whether_or_not_it_is_declared(api):
    form = {"Content-Type": "multipart/form-data; boundary=x", "Content-Length": str(2 * 2**20 + 1)}
    declared = api.call("POST", VIDEOS, None, form)  # None of it is ever sent.
    assert declared.status == 413 and "2 MiB" in declared.error["message"]
    assert api.call("POST", VIDEOS, iter([b" " * 2**16] * 17)).status == 413
    # Only an image may take the text past 1 MiB.
    image = "data:image/png;base64," + "A" * 2**20
    assert "not a PNG" in api.call("POST", VIDEOS, {**CLIP, "input_reference": image}).error["message"]
    assert "not a PNG" in api.form(VIDEOS, [*CLIP.items(), ("input_reference", image)]).error["message"]
    assert api.form(VIDEOS, [*CLIP.items(), ("sigmas", "1," * 2**19)]).status == 413


@pytest.mark.parametrize(
    ("parts", "param", "words"),
    [
        ([("prompt", "b")], "prompt", "given twice"),
        ([("seed[]", 1)], "seed", "whole number"),
        ([("seed", b"1")], "seed", "whole number"),
        ([("input_reference[file_id]", "a")], "input_reference", "opens no path"),
        ([("lora[][name]", "ink"), ("lora[][name]", "chalk"), ("lora[][strength]", 2)], "lora", "as JSON text"),
        ([("lora[]", "ink"), ("lora[][name]", "chalk")], "lora", "as JSON text"),
        ([("a[b][c]", 1)], "a[b][c]", "no field"),
    ],
)
def test_a_form_that_could_be_misread_is_refused(api, parts, param, words):
    error = api.form(VIDEOS, [*CLIP.items(), *parts]).error
    assert error["param"] == param and words in error["message"]


def test_a_body_that_stalls_is_given_up(host, monkeypatch):
    monkeypatch.setattr(guard, "BODY_SECONDS", 0.05)
    assert answer(host().send("POST", VIDEOS, b"{", {"Content-Length": "100"})).status == 408


@pytest.mark.parametrize(
    ("upload", "words"),
    [
        (lambda: b"text", "not a PNG, JPEG or WebP"),
        (lambda: encoded(picture(), "TIFF"), "not a PNG, JPEG or WebP"),
        (lambda: encoded(picture())[:2000], "cut off or damaged"),
        (lambda: encoded(Image.new("1", (6000, 5000))), "30,000,000 pixels"),
        (lambda: encoded(picture()), "not supported by demo"),
    ],
)
def test_a_bad_upload_is_named(api, upload, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        api.client().videos.create(prompt=PROMPT, input_reference=("a.png", upload()))
    assert refusal.value.param == "input_reference"


def test_steps_are_limited_however_they_are_asked_for(host):
    api = host(max_steps=2)
    for fields in ({"num_inference_steps": 3}, {"dmd_denoising_steps": [900, 600, 300]}, {}):
        assert api.call("POST", VIDEOS, {"prompt": PROMPT, **fields}).error["code"] == "limit_exceeded"
    assert api.call("POST", LORA, {"lora_path": "ink"}).error["code"] == "no_lora_dir"
    assert api.call("GET", "/").status == 404


def test_no_field_reaches_a_path_or_an_address(api, shelf, tmp_path):
    names = [name for kind in (SamplingOptions, EngineOptions) for name in option_names(kind) if name.endswith("_path")]
    with socket.create_server(("127.0.0.1", 0)) as bait:
        address = f"http://127.0.0.1:{bait.getsockname()[1]}/a.png"
        for name in (*names, "output_path", "reference_url", "video_url", "input_reference"):
            for value in (address, str(tmp_path / "made.safetensors"), {"image_url": address}):
                reply = api.call("POST", VIDEOS, {**CLIP, name: value})
                assert reply.status == 400 and "opens no path or URL" in reply.error["message"], name
        for value in (
            address,
            str(shelf),
            {"image_url": address},
            {"file_id": "a"},
            [address],
            [{"image_url": address}],
        ):
            for route, name in (
                (EDITS, "image"),
                (EDITS, "images"),
                (EDITS, "mask"),
                (EDITS, "url"),
                (VIDEOS, "last_frame"),
            ):
                upload = {"image": data_uri(picture())} if name in ("mask", "url") else {}
                reply = api.call("POST", route, {**QUICK, **upload, name: value})
                assert reply.status == 400 and "opens no path or URL" in reply.error["message"], name
        private = shelf.parent / "private.safetensors"
        for name in (str(private), "../private.safetensors", "../offered/ink", "owner/name", "*", ".", address):
            assert api.call("POST", LORA, {"lora_path": name}).error["code"] == "lora_not_found"
            for lora in (name, {"name": "ink", "path": name}):
                assert api.call("POST", VIDEOS, {**CLIP, "lora": lora}).error["code"] == "lora_not_found"
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
    assert not list(tmp_path.iterdir())


def test_the_key_guards_all_but_health_and_the_page(api):
    name = api.create(CLIP)
    reads = ["/metrics", "/v1/models", "/v1/list_loras", VIDEOS, f"{VIDEOS}/{name}/content", "/v1/images", "/other"]
    reads += ["/models", "/model_info", "/server_info", "/openapi.json", "/v1/jobs"]
    guarded = [*(("GET", path) for path in reads), *(("POST", path) for path in (VIDEOS, IMAGES, EDITS, LORA))]
    for wrong in (None, "Bearer sesam", "Basic sesame", "Bearer s\xe9same"):
        headers = {"Authorization": wrong}
        for method, path in (*guarded, ("DELETE", f"{VIDEOS}/{name}")):
            assert api.call(method, path, headers=headers).error["code"] == "invalid_api_key"
        for path in ("/health", "/health_generate", "/liveness", "/", "/page.js", "/page.css"):
            assert api.call("GET", path, headers=headers).status == 200
    with pytest.raises(openai.AuthenticationError):
        api.client("wrong").models.list()
    assert api.content(name) and "sesame" not in api.log.read_text()


def test_other_sites_are_refused(host):
    api = host(webui=True)
    rebound = {"Host": f"site.example:{api.port}", "Origin": f"http://site.example:{api.port}"}
    foreign = [{"Origin": origin} for origin in ("http://site.example", "null", "http://127.0.0.1:1")]
    for headers in (*foreign, {"Sec-Fetch-Site": "cross-site"}, {"Sec-Fetch-Site": "same-site"}, rebound):
        for method in ("GET", "POST", "OPTIONS"):
            reply = api.call(method, VIDEOS, CLIP, headers)
            assert reply.status == 403 and "Access-Control-Allow-Origin" not in reply.headers
    assert api.listed() == []
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}
    assert [api.call("GET", path, headers=link).status for path in ("/", VIDEOS)] == [200, 403]
    for name in ("localhost", "[::1]"):
        own = {"Host": f"{name}:{api.port}", "Origin": f"http://{name}:{api.port}", "Sec-Fetch-Site": "same-origin"}
        assert api.call("POST", IMAGES, QUICK, own).status == 200


def test_local_names_and_those_that_the_operator_lists_need_no_key(host):
    api = host(allowed_hosts=["GPU.lan"])
    ours = ["host.docker.internal", "host.containers.internal", "localhost.", "app.localhost", "gpu.lan", "GPU.LAN."]
    others = ["docker.internal", "localhost.site.example", "notlocalhost", "a.gpu.lan"]
    replies = [api.call("GET", VIDEOS, headers={"Host": f"{name}:{api.port}"}) for name in (*ours, *others)]
    assert [reply.status for reply in replies] == [200] * len(ours) + [403] * len(others)
    assert "--allowed-hosts" in replies[-1].error["message"]


def test_with_a_key_any_name_will_do(api):
    assert api.call("GET", VIDEOS, headers={"Host": "gpu.example", "Origin": "https://gpu.example"}).status == 200


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--host 0.0.0.0", "--allow-unauthenticated"),
        ("--port 70000", "from 0 to 65535"),
        ("--port {taken}", "already in use"),
        ("--api-key=", "no spaces"),
        ("--lora-dir {folder}/absent", "not a folder"),
        ("--seed 3", "belongs to each request"),
        ("--port 0 --webui-port {taken}", "--webui-port"),
        ("--allowed-hosts http://gpu.lan", "no scheme or port"),
        ("--default-seed=-2", "from -1"),
        ("--flow-shift 0", "from 0.01"),
        ("--model-path demo --port 0 --output-path {folder} --embedded-cfg-scale 3", "not supported by demo"),
        ("--max-queue 2", "did you mean --max-queue-size"),
    ],
)
def test_bad_flags_exit_with_2(flags, words, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("DITFUSE_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        given = flags.format(taken=taken.getsockname()[1], folder=tmp_path).split()
        assert main(["serve", "--model-path", str(tmp_path / "no-model"), *given]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("permission", [{"api_key": "k"}, {"allow_unauthenticated": True}])
def test_a_key_or_the_flag_allows_other_addresses(permission, monkeypatch):
    asked, create = [], socket.create_server
    monkeypatch.setattr(socket, "create_server", lambda place, family: asked.append(place) or create(("127.0.0.1", 0)))
    listening.listen(ServeOptions(host="0.0.0.0", **permission)).close()
    assert asked == [("0.0.0.0", 30000)]


def test_flags_override_the_config_file(tmp_path):
    (config := tmp_path / "server.json").write_text(json.dumps({"model-path": "demo", "max_steps": 5, "num_gpus": 2}))
    model, engine, options, *_ = read_service(parse_command(["serve", "--config", str(config), "--max-steps", "7"])[1])
    assert (model, engine.num_gpus, options.max_steps, options.host, options.port) == ("demo", 2, 7, "127.0.0.1", 30000)


def test_help_needs_neither_torch_nor_the_extra():
    code = "import sys; sys.modules.update(torch=None, fastapi=None); from ditfuse.cli import main; sys.exit(main())"
    shown, refused = (
        subprocess.run([sys.executable, "-c", code, "serve", flag], capture_output=True, text=True)
        for flag in ("--help", "--model-path=demo")
    )
    assert shown.returncode == 0 and "--api-key" in shown.stdout
    assert refused.returncode == 2 and "ditfuse[serve]" in refused.stderr
