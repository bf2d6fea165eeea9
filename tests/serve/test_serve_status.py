"""What a server tells of itself: SGLang's routes, its metrics and /openapi.json."""

import json
import re

import pytest
from fastapi.openapi.models import OpenAPI

import ditfuse
from ditfuse.options import SamplingOptions, option_names
from ditfuse.serve import replies, status_replies
from serve.harness import CLIP, QUICK, Api


def test_sglangs_routes_have_its_fields_and_show_no_path_or_key(host, load, tiny, tmp_path):
    api = host(load("z-image"), served_model_name="team/studio", api_key="sesame", lora_dir=tmp_path)
    paths = ("/models", "/model_info", "/v1/model_info", "/server_info", "/v1/models", "/openapi.json")
    found = {path: api.ok("GET", path) for path in paths}
    tasks = {"task_type": "TI2I", "supported_task_types": ["TI2I", "T2I", "I2I"]}
    summary = {**tasks, "num_gpus": 1, "dit_precision": "bf16", "vae_precision": "fp32"}
    names = {"pipeline_name": "ZImagePipeline", "pipeline_class": "ZImagePipeline", "model_path": "team/studio"}
    assert found["/models"] == summary | names
    abilities = {"is_generation": True, "model_type": "diffusion", "architectures": ["ZImagePipeline"]}
    abilities |= {"has_image_understanding": True, "output_types": ["IMAGE"], "is_image_gen": True}
    assert (abilities | tasks).items() <= found["/model_info"].items() and found["/v1/model_info"] == found[
        "/model_info"
    ]
    ranks = {"tp_size": 1, "dp_size": 1, "version": ditfuse.__version__}
    assert found["/server_info"] == {"model_path": "team/studio", "served_model_name": "team/studio", **ranks}
    card = api.client().models.retrieve("team/studio").to_dict()
    assert found["/v1/models"]["data"] == [card] and (summary | {"id": "team/studio"}).items() <= card.items()
    assert not any(str(secret) in json.dumps(found) for secret in ("sesame", tiny("z-image"), tmp_path))
    for name in ("team/studio", "Z-Image"):
        assert api.ok("POST", "/v1/images/generations", {**QUICK, "model": name})["model"] == "team/studio"


def test_only_liveness_still_says_yes_while_it_stops(host, gate):
    api = host()
    probes = ("/health", "/health_generate", "/liveness")
    assert [api.ok("GET", path) for path in probes] == [{"status": "ok"}] * 3 and gate.steps == []
    api.create(CLIP)
    gate.reached()
    api.stop()
    assert [api.call("GET", path).status for path in probes] == [503, 503, 200]


def test_head_gives_gets_headers_and_no_body(api):
    api.content(name := api.create(CLIP))
    connection = api.send("GET", "/health")
    connection.getresponse().read()
    for path in ("/health", "/", "/v1/models", f"/v1/videos/{name}/content"):
        connection.request("HEAD", path, headers={"Authorization": f"Bearer {api.key}"})
        head = connection.getresponse()  # A stray body would be taken for the next reply.
        assert (head.status, head.read()) == (200, b"")
        assert int(head.headers["Content-Length"]) == len(api.call("GET", path).body)
    connection.close()


def test_every_series_is_there_before_any_job(host):
    def series():
        lines = api.call("GET", "/metrics").body.decode().splitlines()
        return dict(line.rsplit(" ", 1) for line in lines if line.startswith("ditfuse"))

    api = host()
    before = series()
    assert before['ditfuse_jobs_total{kind="image",outcome="failed"}'] == "0.0"
    api.ok("POST", "/v1/images/generations", QUICK)
    api.ok("POST", "/v1/unmerge_lora_weights")
    api.ok("DELETE", f"/v1/videos/{api.create(CLIP)}")
    assert [api.call("POST", path).status for path in ("/v1/videos", "/other")] == [400, 404]
    api.idle()
    assert series().keys() == before.keys()


def test_the_webui_port_serves_the_page_and_the_same_jobs(api, host):
    assert host(webui_port=0).call("GET", "/").status == 200
    second = Api(re.search(r"also at (\S+)", api.log.read_text())[1], api.folder, api.key)
    assert second.call("GET", "/v1/models", headers={"Authorization": None}).status == 401
    assert second.port != api.port and b"<html" in second.call("GET", "/").body
    assert api.content(second.create(CLIP)) and api.listed() == second.listed()


@pytest.fixture(scope="module")
def document(api):
    return api.ok("GET", "/openapi.json")


def test_openapi_is_well_formed_and_whole(document):
    OpenAPI.model_validate(document)
    referred = set(re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document)))
    assert referred == document["components"]["schemas"].keys() and document["security"] == [{"key": []}]
    operations = [operation for methods in document["paths"].values() for operation in methods.values()]
    assert len({operation["operationId"] for operation in operations}) == len(operations)
    assert all("422" not in operation["responses"] and "default" in operation["responses"] for operation in operations)
    assert all("requestBody" in methods["post"] for methods in document["paths"].values() if "post" in methods)


def test_openapi_has_the_option_tables_types_and_bounds_and_no_field_for_a_file(document):
    schemas = document["components"]["schemas"]
    video, edit = (schemas[name]["properties"] for name in ("VideoRequest", "ImageEditRequest"))
    assert {"type": "integer", "minimum": 1, "maximum": 240, "description": "playback rate"}.items() <= video[
        "fps"
    ].items()
    assert video["scheduler"]["enum"] == ["euler", "unipc", "lcm"] and edit["n"]["maximum"] == 10
    assert schemas["ImageEditRequest"]["required"] == ["prompt", "image"] and "--" not in json.dumps(schemas)
    closed = [name for name in option_names(SamplingOptions) if name.endswith(("_path", "_kwargs"))]
    assert closed and not set(closed) & {*video, *edit, *schemas["ImageRequest"]["properties"]}


def test_openapi_has_this_servers_limits_and_says_what_needs_no_key(host):
    document = host(max_steps=7, max_frames=9, api_key="sesame").ok("GET", "/openapi.json")
    video = document["components"]["schemas"]["VideoRequest"]["properties"]
    assert [video[name]["maximum"] for name in ("num_inference_steps", "num_frames")] == [7, 9]
    paths = document["paths"]
    keyless = {path for path in paths if paths[path].get("get", {}).get("security") == []}
    assert keyless == {"/health", "/health_generate", "/liveness"}
    assert [header["name"] for header in paths["/v1/images/edits"]["post"]["parameters"]] == ["Prefer"]


def test_replies_have_the_shapes_that_openapi_gives(api):
    api.ended(api.create({**CLIP, "lora": "torn"}))
    replies.Pictures.model_validate(api.ok("POST", "/v1/images/generations", QUICK), strict=True)
    replies.JobList.model_validate(api.ok("GET", "/v1/jobs"), strict=True)
    replies.Error.model_validate(api.call("GET", "/other").json, strict=True)


def test_status_and_lora_replies_have_the_shapes_that_openapi_gives(host, shelf):
    api = host(lora_dir=shelf)
    paths = api.ok("GET", "/openapi.json")["paths"]
    calls = [("POST", "/v1/set_lora", {"lora_path": "ink"}), ("POST", "/v1/merge_lora_weights", {})]
    calls += [("GET", path, None) for path in paths if not re.search("metrics|videos|images|jobs", path)]
    for method, path, body in [*calls, ("POST", "/v1/unmerge_lora_weights", {})]:
        if operation := paths[path].get(method.lower()):
            name = operation["responses"]["200"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
            getattr(status_replies, name).model_validate(api.ok(method, path.format(name="demo"), body), strict=True)
