"""What every registered op owes its users. A new op needs only an entry in `op_cases.CASES`."""

import subprocess
import sys

import onnx
import pytest
import torch
from support.kernels import op_worker
from support.op_cases.registry import CASES, MODELLED
from support.oracles.attention import assert_as_accurate, moved, widened

from serrate.engine_builder import build_engine, load_engine
from serrate.plugins import OPS

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore:# The axis name",
)
every_model = pytest.mark.parametrize("op", MODELLED, indirect=True)


@pytest.fixture(params=sorted(OPS))
def op(request):
    return OPS[request.param]


@pytest.fixture
def case(op):
    assert op.name in CASES, (
        f"add an example of {op.name} to CASES in tests/support/op_cases/registry.py"
    )
    return CASES[op.name]


def call(op, arguments):
    """The public op's results as a list, with the overwritten argument as an in-place op's."""
    results = getattr(torch.ops.tensorrt_llm, op.name)(*arguments)
    if op.mutates:
        return [arguments[op.positions[op.mutates]]]
    return list(results) if op.output_count > 1 else [results]


def assert_matches_reference(op, results, arguments):
    wide = arguments if op.keeps_types else widened(arguments)
    answers = zip(op.reference(*arguments), op.reference(*wide), strict=True)
    for result, (plain, exact) in zip(results, answers, strict=True):
        assert_as_accurate(result, plain, exact)


def test_every_case_is_of_a_registered_op():
    assert sorted(CASES) == sorted(OPS)
    assert {called for name in MODELLED for called in (name, *CASES[name].also_calls)} == set(OPS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_eager_matches_reference_and_shape_rule(op, case, device, dtype):
    arguments = case.arguments(37, device, dtype)
    results = call(op, arguments)
    assert_matches_reference(op, results, case.arguments(37, "cpu", dtype))
    assert [(tuple(r.shape), r.dtype, r.device.type) for r in results] == [
        (tuple(spec.shape), spec.dtype, device) for spec in op.outputs(*arguments)
    ]


def test_opcheck(op, case, device):
    namespace = torch.ops.tensorrt_llm
    public = getattr(getattr(namespace, op.name), op.overload or "default")
    for overload in (public, getattr(namespace, f"_{op.name}").default):
        report = torch.library.opcheck(overload, tuple(case.arguments(9, device)))
        assert set(report.values()) == {"SUCCESS"}


RELOAD = """
import sys, pathlib, torch, serrate.plugins
for path in pathlib.Path(sys.argv[1]).glob("*.script"):
    model, inputs = torch.jit.load(path), torch.load(path.with_suffix(".inputs"))
    # The third call runs the graph as the profiling executor has optimised it.
    torch.save([model(**inputs) for _ in range(3)], path.with_suffix(".outputs"))
"""


@pytest.fixture(scope="module")
def reloaded(tmp_path_factory):
    """A folder of the outputs that one fresh process got from every saved model."""
    folder = tmp_path_factory.mktemp("torchscript")
    for name in MODELLED:
        case = CASES[name]
        for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
            torch.jit.save(torch.jit.script(case.model(device)), folder / f"{name}-{device}.script")
            torch.save(case.inputs(21, device), folder / f"{name}-{device}.inputs")
    subprocess.run([sys.executable, "-c", RELOAD, folder], check=True)
    return folder


@needs_torchscript
@every_model
def test_torchscript_reloads_in_a_fresh_process(op, case, device, reloaded):
    expected = case.model(device)(**case.inputs(21, device))
    torch.testing.assert_close(torch.load(reloaded / f"{op.name}-{device}.outputs"), [expected] * 3)


@needs_torchscript
@every_model
def test_tracing_keeps_sizes_dynamic(case):
    model = case.model()
    traced = torch.jit.trace(model, tuple(case.inputs(9).values()))
    inputs = case.inputs(22).values()
    torch.testing.assert_close(traced(*inputs), model(*inputs))


@every_model
def test_compiles_once_for_all_sizes(case, device):
    torch.compiler.reset()
    model = case.model(device)
    # Inductor's CPU code needs a C++ compiler. Tracing and functionalisation are the same.
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for size, stance in ((10, "default"), (23, "fail_on_recompile")):
        inputs = case.inputs(size, device)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(compiled(**inputs), model(**inputs))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return tmp_path_factory.mktemp("exports")


@pytest.fixture(params=["default", "traced", "scripted"])
def exported(request, op, case, exports):
    """The model's ONNX file, or None where the exporter must refuse an in-place op."""
    if request.param != "default" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript, and so no dynamo=False exporter")
    path = exports / f"{op.name}-{request.param}.onnx"
    options = {"dynamo": request.param == "default", "scripted": request.param == "scripted"}
    if op.mutates and not options["dynamo"]:
        with pytest.raises(RuntimeError, match=r"writes in place.*dynamo=True"):
            case.export(path, **options)
        return None
    return path if path.exists() else case.export(path, **options)


@every_model
def test_exports_as_one_node_or_refuses(op, case, exported):
    if exported is None:
        assert op.mutates
        return
    model = onnx.load(exported)
    onnx.checker.check_model(model)
    found = [node.op_type for node in model.graph.node if node.domain == "tensorrt_llm"]
    assert sorted(found) == sorted([op.name, *case.also_calls])


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
@every_model
def test_engine_matches_the_model_at_other_sizes(op, case, exported, backend, tmp_path):
    if exported is None:
        assert op.mutates
        return
    requests = [case.inputs(size, seed=size) for size in (1, 4, 50)]
    # The build's check runs the largest size, which by default takes seconds.
    largest = {
        name: [max(sizes) for sizes in zip(*(r[name].shape for r in requests), strict=True)]
        for name in case.dynamic_axes
    }
    path = build_engine(exported, tmp_path / "model.engine", backend=backend, max_shapes=largest)
    engine = load_engine(path)
    assert engine.config.plugins == dict.fromkeys([op.name, *case.also_calls], 1)
    model = case.model()
    for inputs in requests:
        torch.testing.assert_close(engine.run(inputs)["output"].cpu(), model(**inputs))
    engine.close()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_kernel_in_the_interpreter(op, case, interpreter, dtype):
    arguments = case.arguments(21, dtype=dtype)
    assert_matches_reference(op, interpreter.call(op_worker.launch, op.name, arguments), arguments)


def test_compiles_for_hopper_and_never_again_for_a_new_size(op, case, compiler):
    def kernels(size):
        arguments = case.arguments(size, dtype=torch.bfloat16)
        return set(compiler.call(op_worker.compile_kernels, op.name, arguments, 90))

    first = kernels(9)
    assert bool(first) == case.has_kernel
    for size in (1, 16, 300):
        assert kernels(size) <= first


@pytest.mark.parametrize(("capability", "kib"), [(86, 99), (89, 99), (100, 227)])
def test_compiles_for_other_gpus_and_fits_their_shared_memory(op, case, compiler, capability, kib):
    arguments = case.arguments(9, dtype=torch.bfloat16)
    shared = compiler.call(op_worker.compile_kernels, op.name, arguments, capability)
    assert bool(shared) == case.has_kernel and max(shared.values(), default=0) <= kib * 1024


@pytest.mark.gpu
def test_runs_on_the_current_stream(op, case):
    arguments, fresh = case.arguments(70, "cuda"), case.arguments(70, "cuda", seed=1)
    call(op, arguments)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during the wait, and read the old values.
        torch.cuda._sleep(100_000_000)
        overwrite(arguments, fresh)
        results = [result.cpu() for result in call(op, arguments)]
    assert_matches_reference(op, results, case.arguments(70, seed=1))


@pytest.mark.gpu
def test_cuda_graph_replays_with_new_data(op, case):
    arguments = case.arguments(70, "cuda", torch.bfloat16)
    call(op, arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(op, arguments)
    for seed in (1, 2):
        fresh = case.arguments(70, "cpu", torch.bfloat16, seed)
        overwrite(arguments, fresh)
        graph.replay()
        assert_matches_reference(op, results, fresh)


def overwrite(arguments, fresh):
    for old, new in zip(arguments, fresh, strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)
        elif isinstance(old, list):
            overwrite(old, new)


@pytest.mark.gpu
def test_preparing_changes_no_result(op, case):
    arguments = case.arguments(70, "cuda", torch.bfloat16)
    prepared = op.prepare(*arguments) if op.prepare else None
    torch.testing.assert_close(
        op.run(arguments, prepared=prepared), op.run(arguments), rtol=0, atol=0
    )


def test_tensors_on_two_devices_are_refused(op, case):
    arguments = case.arguments(9)
    places = [i for i, value in enumerate(arguments) if isinstance(value, torch.Tensor)]
    if len(places) == 1:
        assert op.validate(moved(arguments, "meta")).type == "meta"
        return
    arguments[places[-1]] = arguments[places[-1]].to("meta")
    with pytest.raises(ValueError, match=f"{op.parameters[places[-1]].name} is on meta"):
        call(op, arguments)
