"""Describes an engine folder without loading it, so no GPU or TensorRT is needed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..backends import onnxruntime
from ..backends.pytorch.operators.table import function_from_node
from ..backends.segments import segments_from_graph
from ..backends.tensorrt.manifest import read_manifest
from ..errors import BuildError, EngineError
from ..format import folder
from ..format.config import EngineConfig
from ..format.versions import installed_versions
from ..graph.files import read_graph
from ..graph.plugin_nodes import op_of
from ..graph.walk import Graph, Node, contents, present
from ..report import report_lines
from ..runtime.parts import parts_from_graph


def summary_of(path: Path) -> Iterator[str]:
    config = folder.read_config(path)
    folder.verify_files(path, config)
    try:
        graph = read_graph(path / folder.GRAPH)
    except BuildError as error:
        raise EngineError(f"cannot read {str(path)!r}: {error}") from error
    megabytes = sum(size for size, _ in config.files.values()) / 1e6
    yield f"{path}: {config.backend}, {config.precision}, {megabytes:,.1f} MB"
    yield from (f"  {line}" for line in report_lines(config))
    yield f"plugins: {_counted(Counter(config.plugins).most_common()) or 'none'}"
    yield "segments, in running order:"
    for title, part, is_main in _parts(graph):
        in_plans = is_main and config.backend == "tensorrt"
        lines = list(_plans(part, path) if in_plans else _segments(part, config))
        if title and lines:
            yield f"  {title}:"
        yield from (f"  {'  ' * bool(title)}{line}" for line in lines)
    yield "versions:"
    yield f"  engine format: {config.format_version}"
    if config.tensorrt:
        yield f"  plans: {config.tensorrt}"
    yield f"  built with: {_counted(config.versions.items()) or 'not recorded'}"
    yield f"  installed: {_counted(installed_versions().items())}"


def _parts(graph: Graph) -> list[tuple[str, Graph, bool]]:
    """Each with its title, and whether it is the one that TensorRT compiles."""
    if (parts := parts_from_graph(graph)) is None:
        return [("", graph, True)]
    return [
        ("before packing", parts.before, False),
        ("on packed tokens", parts.core, True),
        ("after unpacking", parts.after, False),
    ]


def _segments(graph: Graph, config: EngineConfig) -> Iterator[str]:
    def torch_kind(node: Node) -> str:
        if op_of(node):
            return "plugin"
        known = function_from_node(node, graph.opset, onnxruntime.CPU) is not None
        return "torch" if known else "onnxruntime, as a fallback on the CPU"

    kind_of = onnxruntime.kind_of if config.backend == "onnxruntime" else torch_kind
    for segment in segments_from_graph(graph, kind_of):
        nodes = segment.graph.nodes
        yield f"{segment.kind}: {nodes[-1].op if segment.kind == 'plugin' else contents(nodes)}"


def _plans(graph: Graph, path: Path) -> Iterator[str]:
    by_output = {present(node.outputs)[0].name: node for node in graph.nodes}
    for step in read_manifest(path):
        nodes = [by_output[name] for name in step.nodes]
        if step.kind == "plan":
            inside = f", with {', '.join(step.plugins)} inside" if step.plugins else ""
            yield f"tensorrt: {step.file}, {step.size:,} bytes{inside}"
        else:
            yield f"{step.kind}: {nodes[-1].op if step.kind == 'plugin' else contents(nodes)}"


def _counted(pairs: Iterable[tuple[str, object]]) -> str:
    return ", ".join(f"{name} {value}" for name, value in pairs)
