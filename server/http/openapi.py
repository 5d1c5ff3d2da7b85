"""What `/docs` says about the routes, whose bodies FastAPI does not see and cannot describe."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel

from ...engine_builder.format.config import EngineConfig
from ..core.metadata import MODEL_VERSION, Signature
from ..core.repository import Repository
from ..core.tensors import DTYPES
from .protocol import JSON_LENGTH_HEADER

MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
# Health probes cannot keep a secret, so they need no API key.
KEYLESS_PATHS = ("/v2/health/live", "/v2/health/ready", "/health", "/ping")
# A browser cannot edit an example with many more values.
_MAX_EXAMPLE_VALUES = 20_000

_TEXT = {"type": "string"}


def _object(required: list[str], **properties: Any) -> dict[str, Any]:
    return {"type": "object", "required": required, "properties": properties}


def _list(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _json(schema: dict[str, Any], **more: Any) -> dict[str, Any]:
    return {"application/json": {"schema": schema, **more}}


_TENSOR = _object(
    ["name", "datatype", "shape"],
    name=_TEXT,
    datatype={"type": "string", "enum": list(DTYPES)},
    shape=_list({"type": "integer", "minimum": 0}),
    data=_list({}) | {"description": "Row-major values, flat or nested. Absent if binary."},
    parameters=_object([], binary_data_size={"type": "integer", "minimum": 0}),
)
_REQUEST = _object(
    ["inputs"],
    id=_TEXT,
    parameters=_object(
        [],
        binary_data_output={"type": "boolean"},
        timeout={"type": "integer", "minimum": 0, "description": "In microseconds."},
    ),
    inputs=_list(_TENSOR),
    outputs=_list(
        _object(["name"], name=_TEXT, parameters=_object([], binary_data={"type": "boolean"}))
    ),
)
_REPLY = _object(
    ["model_name", "model_version", "outputs"],
    model_name=_TEXT,
    model_version=_TEXT,
    id=_TEXT,
    outputs=_list(_TENSOR),
)
_BINARY = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}

ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "default": {"description": "An error", "content": _json(_object(["error"], error=_TEXT))}
}
# OpenAI's errors are objects, where those of the other routes are text.
OPENAI_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    "default": {"description": "An error", "content": _json({})}
}


def request_body(*kinds: type[BaseModel]) -> dict[str, Any]:
    """A body of any of these kinds."""
    schemas = [kind.model_json_schema() for kind in kinds]
    bodies = [_inlined(each, each.pop("$defs", {})) for each in schemas]
    body = bodies[0] if len(bodies) == 1 else {"anyOf": bodies}
    return {"requestBody": {"required": True, "content": _json(body)}}


def _inlined(part: Any, definitions: dict[str, Any]) -> Any:
    """pydantic's references start at its own schema, but would be read from the whole document."""
    if isinstance(part, list):
        return [_inlined(each, definitions) for each in part]
    if not isinstance(part, dict):
        return part
    if "$ref" in part:
        part = definitions[part["$ref"].rpartition("/")[2]]
    return {key: _inlined(value, definitions) for key, value in part.items()}


def schema(app: FastAPI, repository: Repository) -> dict[str, Any]:
    """This is not cached, because the examples depend on the models that are loaded now."""
    document = get_openapi(
        title=app.title, version=app.version, summary=app.summary, routes=app.routes
    )
    drawn = {name: _example(s.config, s.signature) for name, s in dict(repository.loaded).items()}
    examples = {name: {"value": value} for name, value in drawn.items() if value}
    infer = {f"{prefix}/infer": {"post": _infer_operation(examples)} for prefix in MODEL_PATHS}
    document["paths"] = infer | document["paths"]
    names = list(dict.fromkeys([*examples, *repository.folders]))
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["parameters"] = [
                {"name": key, "in": "path", "required": True, "schema": _TEXT}
                | {"examples": {value: {"value": value} for value in values}}
                for key, values in (("name", names), ("version", [MODEL_VERSION]))
                if f"{{{key}}}" in path
            ] + operation.get("parameters", [])
            if repository.settings.api_key is not None and path not in KEYLESS_PATHS:
                operation["security"] = [{"key": []}]
    if repository.settings.api_key is not None:
        document["components"] = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return document


def _infer_operation(examples: dict[str, Any]) -> dict[str, Any]:
    length = {
        "name": JSON_LENGTH_HEADER,
        "in": "header",
        "description": "The length of the JSON in bytes, when binary tensors follow it.",
        "schema": {"type": "integer", "minimum": 0},
    }
    reply = {"description": "The outputs", "content": _json(_REPLY) | _BINARY}
    return {
        "summary": "Infer",
        "parameters": [length],
        "requestBody": {"required": True, "content": _json(_REQUEST, examples=examples) | _BINARY},
        "responses": {"200": reply, **ERROR_RESPONSES},
    }


def _example(config: EngineConfig, signature: Signature) -> dict[str, Any] | None:
    # This imports PyTorch, which the server must not wait for before it listens.
    from ...engine_builder.batching.draw import example_inputs

    if config.generation or (arrays := example_inputs(config, _MAX_EXAMPLE_VALUES)) is None:
        return None
    return {
        "inputs": [
            {"name": name, "datatype": signature.inputs[name].datatype}
            | {"shape": list(array.shape), "data": array.reshape(-1).tolist()}
            for name, array in arrays.items()
        ]
    }
