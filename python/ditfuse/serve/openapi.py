"""/openapi.json. The routes read their own bodies, which may be JSON or a form, so FastAPI is told of them here."""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from .guard import PROBES

_REFERENCE = "#/components/schemas/{model}"
PREFER = {"name": "Prefer", "in": "header", "schema": {"type": "string", "examples": ["respond-async"]}}


def taking(body: type[BaseModel], *headers: dict[str, Any]) -> dict[str, Any]:
    """A route's `openapi_extra`."""
    schema = {"schema": {"$ref": _REFERENCE.format(model=body.__name__)}}
    required = any(field.is_required() for field in body.model_fields.values())
    content = {"application/json": schema, "multipart/form-data": schema}
    return {"requestBody": {"required": required, "content": content}, "parameters": list(headers)}


def described(app: FastAPI, bodies: Sequence[type[BaseModel]], needs_key: bool) -> dict[str, Any]:
    document = app.openapi()
    _, schemas = models_json_schema([(body, "validation") for body in bodies], ref_template=_REFERENCE)
    components = {"schemas": document["components"]["schemas"] | schemas["$defs"]}
    if not needs_key:
        return document | {"components": components}
    for path in PROBES:
        document["paths"][path]["get"]["security"] = []
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document | {"components": components, "security": [{"key": []}]}
