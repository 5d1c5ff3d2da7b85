"""Describes an engine folder without loading it, so no GPU or TensorRT is needed."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..analysis.merging.proof import with_proof
from ..backends.base import Backend
from ..backends.registry import BACKENDS
from ..errors import BuildError, EngineError
from ..format import folder
from ..format.config import EngineConfig
from ..format.folder import installed_versions
from ..graph.files import read_graph
from ..graph.ir import Graph
from ..load import refuse_unknown
from ..report import report_lines
from ..runtime.parts import MAIN, generation_parts, parts_from_graph
from ..runtime.runners.joined import joined_graph, runs_joined


def summary_of(path: Path) -> Iterator[str]:
    config = folder.read_config(path)
    refuse_unknown(path, config)
    folder.verify_files(path, config)
    try:
        graph = read_graph(path / folder.GRAPH)
    except BuildError as error:
        raise EngineError(f"cannot read {str(path)!r}: {error}") from error
    config = with_proof(graph, config)
    megabytes = sum(size for size, _ in config.files.values()) / 1e6
    yield f"{path}: {config.backend}, {config.number_formats}, {megabytes:,.1f} MB"
    yield from (f"  {line}" for line in report_lines(config))
    yield f"plugins: {_counted(Counter(config.plugins).most_common()) or 'none'}"
    yield "segments, in running order:"
    for title, part, backend in _parts(graph, config):
        lines = list(backend.describe(part, path))
        if title and lines:
            yield f"  {title}:"
        yield from (f"  {'  ' * bool(title)}{line}" for line in lines)
    yield "versions:"
    yield f"  engine format: {config.format_version}"
    if config.tensorrt:
        yield f"  plans: {config.tensorrt}"
    yield f"  built with: {_counted(config.versions.items()) or 'not recorded'}"
    yield f"  installed: {_counted(installed_versions().items())}"


def _parts(graph: Graph, config: EngineConfig) -> list[tuple[str, Graph, Backend]]:
    """Each with its title and what runs it."""
    backend = BACKENDS[config.backend]
    if config.generation is not None:
        return [
            ("decoder", part, backend) if name == MAIN else (name, part, backend.around)
            for name, (part, _) in generation_parts(graph, config.generation).items()
        ]
    if (parts := parts_from_graph(graph)) is None:
        return [("", graph, backend)]
    if runs_joined(graph, parts, backend):
        return [("", joined_graph(graph, parts), backend)]
    return [
        ("before packing", parts.before, backend.around),
        ("on packed tokens", parts.core, backend),
        ("after unpacking", parts.after, backend.around),
    ]


def _counted(pairs: Iterable[tuple[str, object]]) -> str:
    return ", ".join(f"{name} {value}" for name, value in pairs)
