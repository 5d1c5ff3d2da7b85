"""What each release made public is still there. Additions pass if old callers need not change."""

import ast
import json
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import onnx
import pytest
import torch
from release import surface
from support.servers.serving import serving
from support.tensorrt import needs_any

from serrate.engine_builder import build_engine, load_engine
from serrate.plugins import OPS

HERE = Path(__file__).parent
RELEASES = {path.stem: json.loads(path.read_bytes()) for path in sorted(HERE.glob("api/*.json"))}
TWO_AXES = """<ir_version: 10, opset_import: ["" : 18]>
g (float[batch, length] x) => (float[batch, length] y) { y = Neg(x) }"""


def each(section):
    entries = [
        pytest.param(key, value, id=f"{commit}-{key}")
        for commit, record in RELEASES.items()
        for key, value in record[section].items()
    ]
    assert entries
    return pytest.mark.parametrize(("key", "released"), entries)


def parameters_of(signature):
    """Name -> how it is passed, its position if it has one, and its default as source."""
    found = ast.parse(f"def f{signature}: pass").body[0].args
    ordered = [(a, "position") for a in found.posonlyargs] + [(a, "either") for a in found.args]
    defaults = [None] * (len(ordered) - len(found.defaults)) + found.defaults
    rows = [(a, kind, i, defaults[i]) for i, (a, kind) in enumerate(ordered)]
    rows += [(a, "name", None, d) for a, d in zip(found.kwonlyargs, found.kw_defaults, strict=True)]
    parameters = {a.arg: (kind, i, d and ast.unparse(d)) for a, kind, i, d in rows}
    if found.vararg:
        parameters["*"] = ("position", len(ordered), "()")
    if found.kwarg:
        parameters["**"] = ("name", None, "{}")
    return parameters


def parameters_of_schema(text):
    schema = torch._C.parse_schema(text)
    parameters = {
        argument.name: (
            (str(argument.real_type), argument.is_write),
            None if argument.kwarg_only else position,
            repr(argument.default_value) if argument.has_default_value() else None,
        )
        for position, argument in enumerate(schema.arguments)
    }
    return parameters | {"->": ([str(value.type) for value in schema.returns], None, None)}


def broken(old, new):
    """The parameters that changed or went, and the new ones that a caller must give."""
    # Its default is the newest format.
    changed = [name for name in old if new.get(name) != old[name] and name != "format_version"]
    return changed + [name for name in new if name not in old and new[name][-1] is None]


def assert_same_calls(name, old, new):
    assert not broken(parameters_of(old), parameters_of(new)), f"{name} was {old} but is {new}"


@pytest.mark.parametrize(
    ("new", "names"),
    [
        ("(a, b=1, d=0, *, e=0, c=2, **more)", []),
        ("(a, b=1, *, c=2, d)", ["d"]),
        ("(a, d=0, b=1, *, c=2)", ["b"]),
        ("(a, b=2, *, c=2)", ["b"]),
        ("(a, *, b=1, c=2)", ["b"]),
        ("(a, /, b=1)", ["a", "c"]),
        ("(x, b=1, *, c=2)", ["a", "x"]),
    ],
)
def test_only_optional_additions_keep_a_signature(new, names):
    assert broken(parameters_of("(a, b=1, *, c=2)"), parameters_of(new)) == names


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
@each("names")
def test_a_module_has_its_names(key, released):
    if key == "serrate.server.replicas" and not find_spec("ray"):
        pytest.skip("needs Ray")
    module = import_module(key)
    assert not [name for name in released if not hasattr(module, name)]
    for name, old in released.items():
        new = surface.description_of(getattr(module, name))
        assert set(old.get("caught_as", ())) <= set(new.get("caught_as", ())), name
        if "signature" in old:
            assert_same_calls(name, old["signature"], new["signature"])


@pytest.fixture(scope="module")
def instances():
    found = surface.instances()
    with found["Engine"]:
        yield found


@each("members")
def test_an_object_has_its_methods_and_attributes(key, released, instances):
    if key == "SavedModule" and not hasattr(torch.jit, "script"):
        pytest.skip("needs TorchScript")
    members = surface.members_of(instances[key])
    assert not released.keys() - members.keys()
    for name, old in released.items():
        if "attribute" in (old, members[name]):
            assert members[name] == old, name
        else:
            assert_same_calls(name, old, members[name])


@each("ops")
def test_an_op_has_its_schemas(key, released):
    assert key in OPS
    present = {text.partition("(")[0]: text for text in surface.schemas_of(key)}
    for text in released:
        name, old = text.partition("(")[0], parameters_of_schema(text)
        # TorchScript picks a tracing overload by its types, so that one's name may change.
        candidates = present.values() if ".traced_" in name else [present[name]]
        assert any(not broken(old, parameters_of_schema(new)) for new in candidates), text


@needs_any
@each("plugins")
def test_a_tensorrt_plugin_has_its_name_and_fields(key, released):
    plugin = surface.plugins()[key]
    assert plugin["id"] == released["id"] and set(released["fields"]) <= set(plugin["fields"])


@each("flags")
def test_a_command_has_its_flags(key, released):
    flags = surface.flags_of(key)
    assert not released.keys() - flags.keys()
    for spelling, old in released.items():
        new = flags[spelling]
        assert new["sets"] == flags[old["sets"]]["sets"], spelling
        for fact in ("values", "default", "to", "repeats"):
            assert new.get(fact) == old.get(fact), (spelling, fact)
        assert new["required"] <= old["required"], spelling
        if "choices" in new:
            assert "choices" in old and set(old["choices"]) <= set(new["choices"]), spelling
    assert not [name for name in flags.keys() - released.keys() if flags[name]["required"]]


@pytest.mark.parametrize("commit", RELEASES)
def test_build_engine_takes_every_option_and_keeps_its_default_limits(commit, tmp_path):
    signature = RELEASES[commit]["names"]["serrate.engine_builder.options"]["BuildOptions"]
    parameters = parameters_of(signature["signature"])
    options = {name: ast.literal_eval(default) for name, (*_, default) in parameters.items()}
    onnx.save(onnx.parser.parse_model(TWO_AXES), tmp_path / "model.onnx")
    path = build_engine(tmp_path / "model.onnx", **options | {"backend": "onnxruntime"})
    assert path == tmp_path / "model.engine"
    with load_engine(path) as engine:
        limits = engine.config.limits
    found = (limits.dims["batch"].max, limits.dims["length"].max, limits.max_num_tokens)
    assert found == (64, 4096, 16384)


@pytest.fixture(scope="module")
def server():
    with serving(*surface.SERVED, "--device", "cpu") as running:
        # Statistics and metrics have some fields only after a run.
        surface.reply_to(running, "POST /v2/models/{name}/infer")
        yield running


@each("routes")
def test_a_route_takes_its_fields_and_answers_in_its_form(key, released, server):
    reply = surface.reply_to(server, key)
    assert (reply["status"], reply["type"]) == (released["status"], released["type"])
    assert not set(released["fields"]) - set(reply["fields"])


@each("metrics")
def test_a_metric_has_its_type_and_labels(key, released, server):
    metric = surface.metrics_of(server)[key]
    assert metric["type"] == released["type"] and set(released["labels"]) <= set(metric["labels"])


def test_the_manual_lists_every_public_name():
    page = (HERE.parents[1] / "docs/api.md").read_text(encoding="utf-8")
    for record in RELEASES.values():
        names = [name for module, names in record["names"].items() for name in (module, *names)]
        assert not [name for name in names if f"`{name}`" not in page]
