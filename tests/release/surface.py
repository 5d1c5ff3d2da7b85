"""Describes the public surface of the installed Serrate, through public things alone.

With a release installed, this writes the record that `test_api.py` holds later releases to:

    PYTHONPATH=tests python -m release.surface tests/release/api/COMMIT.json
"""

import argparse
import ast
import dataclasses
import inspect
import io
import json
import os
import sys
from contextlib import redirect_stdout, suppress
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

import torch
from prometheus_client.parser import text_string_to_metric_families
from release.fixtures import FIRST, cases_of
from support.servers.serving import json_request, serving

import serrate.plugins
from serrate.engine_builder import load_engine

# Public, though no `__init__.py` exports them.
DOCUMENTED = {
    "serrate.engine_builder.config": [
        *("CheckRecord", "EngineConfig", "Limits", "OutputError", "Padding", "Platform", "Range"),
        *("TensorInfo", "TextConfig", "ValueRule"),
    ],
    "serrate.engine_builder.options": ["BuildOptions"],
    "serrate.plugins.adapters.tensorrt": [
        *("Operand", "create_plugin", "register_plugins", "take_plugin_error"),
    ],
    "serrate.server.replicas": ["build"],
}
SERVED = [FIRST / name for name in ("jagged", "embedder", "reranker")]
UNLISTED_ROUTES = ["GET /docs", "GET /openapi.json", "POST /v1/rerank", "POST /v2/rerank"]


def exported_names():
    """By module: `__all__`, and whatever else an `__init__.py` imports from its own package."""
    names = dict(DOCUMENTED)
    for top in ("serrate.plugins", "serrate.engine_builder", "serrate.server"):
        root = Path(import_module(top).__file__).parent
        for path in root.rglob("__init__.py"):
            module = ".".join([top, *path.parent.relative_to(root).parts])
            imports = [n for n in ast.parse(path.read_bytes()).body if getattr(n, "level", 0)]
            found = {alias.asname or alias.name for node in imports for alias in node.names}
            names[module] = sorted(found.union(getattr(import_module(module), "__all__", ())))
    return {module: names[module] for module in sorted(names) if names[module]}


def signature_of(function):
    """As Python source, without annotations. A default that is a function is written `...`."""
    fields = dataclasses.fields(function) if dataclasses.is_dataclass(function) else ()
    factories = {f.name: f.default_factory for f in fields if callable(f.default_factory)}

    def bare(parameter):
        default = factories.get(parameter.name, lambda: parameter.default)()
        default = ... if inspect.isfunction(default) else default
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature(list(map(bare, parameters))))


def members_of(instance):
    """A method's signature, or "attribute"."""
    special = ("__call__", "__enter__", "__exit__")
    names = [name for name in dir(instance) if name in special or not name.startswith("_")]
    methods = [name for name in names if inspect.isfunction(getattr(type(instance), name, None))]
    fields = getattr(instance, "__dataclass_fields__", ())
    return {
        name: signature_of(getattr(instance, name))
        if name in methods and name not in fields
        else "attribute"
        for name in names
    }


def description_of(value):
    if inspect.isclass(value) and issubclass(value, BaseException):
        return {"caught_as": [base.__name__ for base in value.__mro__[1:-2]]}
    # Only `load_engine` makes an Engine, so its constructor is private.
    if value is serrate.engine_builder.Engine or not callable(value):
        return {}
    return {"signature": signature_of(value)}


def instances():
    """An object of each public class, by a name for it. Instance attributes show only on these."""
    from serrate.engine_builder.options import BuildOptions
    from serrate.engine_builder.torchscript import SavedModule
    from serrate.plugins.adapters.tensorrt import Operand

    engine = load_engine(FIRST / "embedder", "cpu")
    config = engine.config
    found = {
        "Engine": engine,
        "Engine.config": config,
        "Engine.config.check": config.check,
        "Engine.config.check.errors[name]": config.check.errors["sentence_embedding"],
        "Engine.config.inputs[0]": config.inputs[0],
        "Engine.config.limits": config.limits,
        "Engine.config.limits.dims[name]": next(iter(config.limits.dims.values())),
        "Engine.config.padding": config.padding,
        "Engine.config.text": config.text,
        "Engine.config.value_rules[0]": config.value_rules[0],
        "BuildOptions": BuildOptions(),
        "OPS[name]": serrate.plugins.OPS["jagged_attention"],
        "Operand": Operand(torch.float16, 2),
    }
    if hasattr(torch.jit, "script"):
        samples = cases_of(FIRST / "ops")[0].inputs
        found["SavedModule"] = SavedModule(FIRST / "ops.pt", BuildOptions(samples=samples))
    return found


def schemas_of(name):
    packet = getattr(torch.ops.tensorrt_llm, name)
    return [str(getattr(packet, overload)._schema) for overload in packet.overloads()]


def plugins():
    """By op: the namespace, version and fields by which TensorRT finds and fills its plugin."""
    return {
        name: {
            "id": [creator.plugin_namespace, creator.name, creator.plugin_version],
            "fields": [field.name for field in creator.field_names],
        }
        for name, creator in sorted(serrate.plugins.register_plugins().items())
    }


def command(name):
    return distribution("serrate").entry_points[name].load()


def flags_of(name):
    """By spelling. `sets` is the first spelling of all the flags that set the same option."""
    parse = argparse.ArgumentParser.parse_known_args
    with (
        mock.patch.object(
            argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=parse
        ) as spy,
        mock.patch.dict(os.environ),
        redirect_stdout(io.StringIO()),
        suppress(SystemExit),
    ):
        os.environ.pop("SERRATE_API_KEY", None)
        command(name)(["--help"])
    flags, first, positionals = {}, {}, 0
    for action in spy.call_args.args[0]._actions:
        positionals += not action.option_strings
        spellings = action.option_strings or [f"positional {positionals}"]
        default = action.default
        facts = {
            "sets": first.setdefault(action.dest, spellings[0]),
            "values": 1 if action.nargs is None else action.nargs,
            "default": action.type(default) if action.type and type(default) is str else default,
            "required": action.required,
        }
        if action.const is not None:
            facts["to"] = action.const
        if action.choices is not None:
            facts["choices"] = list(action.choices)
        if isinstance(action, argparse._AppendAction):
            facts["repeats"] = True
        if action.dest != "help":
            flags |= dict.fromkeys(spellings, facts)
    return flags


def field_paths(value, path=""):
    """Each leaf of a JSON document, as in `outputs[].shape[]: number`."""
    if isinstance(value, dict):
        return {p for key in value for p in field_paths(value[key], f"{path}.{key}".lstrip("."))}
    if isinstance(value, list):
        return {p for item in value for p in field_paths(item, f"{path}[]")}
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", type(None): "null"}
    return {f"{path}: {kinds[type(value)]}"}


def request_for(route):
    """A body with every field of the route."""
    text = {"truncate": True, "prompt_name": None}
    if route.endswith("/infer"):
        outputs = [{"name": "scores", "parameters": {"binary_data": False}}]
        parameters = {"binary_data_output": False, "timeout": 10**8, "priority": 1}
        inputs = cases_of(FIRST / "jagged")[0].inputs
        return json_request(inputs, id="a", outputs=outputs, parameters=parameters)
    if route.endswith("/embeddings"):
        more = {"encoding_format": "float", "dimensions": 4, "user": "a"}
        return {"model": "embedder", "input": ["a", "b"], **more, **text}
    if route.endswith("/rerank"):
        # The two forms of a request are spread over the three paths.
        listed = "texts" if route == "POST /rerank" else "documents"
        more = {"top_n": 1, "raw_scores": True, "return_documents": True, "return_text": True}
        return {"model": "reranker", "query": "a", listed: ["b", "c"], **more, **text}
    return None


def reply_to(server, route):
    method, path = route.split()
    path = path.format(name="embedder" if path.startswith("/v1") else "jagged", version=1)
    reply = server.http.request(method, path, json=request_for(route))
    kind = reply.headers["content-type"].partition(";")[0]
    has_fields = kind == "application/json" and path != "/openapi.json"
    fields = sorted(field_paths(reply.json())) if has_fields else []
    return {"status": reply.status_code, "type": kind, "fields": fields}


def metrics_of(server):
    server.run("jagged", cases_of(FIRST / "jagged")[0].inputs)
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {
        family.name: {"type": family.type, "labels": sorted(family.samples[0].labels)}
        for family in families
        if family.name.startswith("serrate_") and family.samples
        if not family.name.endswith("_created")
    }


def record():
    with serving(*SERVED, "--device", "cpu") as server:
        paths = server.http.get("/openapi.json").json()["paths"]
        listed = [f"{method.upper()} {path}" for path in paths for method in paths[path]]
        routes = {route: reply_to(server, route) for route in sorted(listed + UNLISTED_ROUTES)}
        metrics = metrics_of(server)
    return {
        "names": {
            module: {name: description_of(getattr(import_module(module), name)) for name in names}
            for module, names in exported_names().items()
        },
        "members": {name: members_of(each) for name, each in instances().items()},
        "ops": {name: schemas_of(name) for name in sorted(serrate.plugins.OPS)},
        "plugins": plugins(),
        "flags": {each.name: flags_of(each.name) for each in distribution("serrate").entry_points},
        "routes": routes,
        "metrics": metrics,
    }


def json_text(value, depth=3):
    """One line for each name, flag or schema."""
    if not (depth and value and isinstance(value, dict | list)):
        return json.dumps(value)
    is_dict = isinstance(value, dict)
    pairs = (
        [(f"{json.dumps(k)}: ", value[k]) for k in value] if is_dict else [("", v) for v in value]
    )
    body = ",\n".join(key + json_text(item, depth - 1) for key, item in pairs)
    return "[{"[is_dict] + "\n  " + body.replace("\n", "\n  ") + "\n" + "]}"[is_dict]


if __name__ == "__main__":
    document = json_text(record())
    with open(sys.argv[1], "x", encoding="utf-8") as file:
        print(document, file=file)
