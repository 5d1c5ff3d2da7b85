"""Splits an engine's graph into its programs.

A packed graph has what runs before the tokens are packed, on them, and after. One that generates
has a decoder, and may have an encoder.
"""

from dataclasses import dataclass

from ..analysis.host_tensors import host_tensors
from ..format.config import EngineConfig, Limits, Range
from ..format.dims import size_of
from ..format.generation import GenerationConfig
from ..format.markers import OFFSETS, PICKED, RUNTIME_DOMAIN, TOKENS
from ..graph.edit import Editor, graph_from_nodes, set_input
from ..graph.ir import Graph, Node, Tensor
from ..graph.walk import ancestors, free_inputs, is_constant, names, producer, unique

# The name of the program that does the work: the packed core, the decoder, or the whole graph.
MAIN = "main"
ENCODER = "encoder"
_USUAL_SEQUENCES = 64

# A graph, with the ranges of its dimensions.
Part = tuple[Graph, dict[str, Range]]


@dataclass
class Parts:
    before: Graph
    # Its inputs are the offsets, then the packed form of each tensor in `packed`.
    core: Graph
    after: Graph
    packed: list[str]
    # The padded form of each of the core's outputs.
    unpacked: list[str]
    # Whether a span begins at its row's first position, even if that is padding.
    from_start: bool
    # The bool [batch, length] tensor that the spans come from.
    keep: str | None
    batch: str
    length: str

    def core_ranges(self, limits: Limits) -> dict[str, Range]:
        def at(end: str) -> tuple[int, int]:
            sizes = {name: getattr(span, end) for name, span in limits.dims.items()}
            return size_of(self.batch, sizes), size_of(self.length, sizes)

        (batch, length), (usual_batch, usual_length) = at("max"), at("opt")
        tokens = min(batch * length, limits.max_num_tokens or batch * length)
        return {
            TOKENS.name: Range(1, min(usual_batch * usual_length, tokens), tokens),
            OFFSETS.name: Range(2, usual_batch + 1, batch + 1),
        }


def parts_from_graph(graph: Graph) -> Parts | None:
    """None if the graph has no packed core."""
    spans = next(iter(_nodes(graph, "Spans")), None)
    if spans is None:
        return None
    packs, unpacks, editor = _nodes(graph, "Pack"), _nodes(graph, "Unpack"), Editor(graph)
    for node in packs:
        if is_constant(source := node.inputs[0]):
            set_input(node, 0, editor.add("Identity", [source], source.dtype, source.shape))
    results = [node.inputs[0] for node in unpacks]
    core_inputs = [spans.outputs[0], *(node.outputs[0] for node in packs)]
    core = graph_from_nodes(ancestors(results, _is_edge), core_inputs, results, graph)

    late = [t for t in graph.outputs if any(n.domain == RUNTIME_DOMAIN for n in ancestors([t]))]
    early = [tensor for tensor in graph.outputs if tensor.name not in names(late)]
    wanted = [*spans.inputs, *(node.inputs[0] for node in packs), *early]
    first = ancestors(wanted)
    ready = {tensor.name for node in first for tensor in node.outputs} - host_tensors(graph)
    last = ancestors(late, lambda tensor: _is_edge(tensor) or tensor.name in ready)
    wanted += [tensor for tensor in free_inputs(last) if tensor.name in ready]
    handed_on = unique(tensor for tensor in wanted if producer(tensor) is not None)
    return Parts(
        before=graph_from_nodes(first, free_inputs(first), handed_on, graph),
        core=core,
        after=graph_from_nodes(last, free_inputs(last), late, graph),
        packed=names(node.inputs[0] for node in packs),
        unpacked=names(node.outputs[0] for node in unpacks),
        from_start=spans.attrs["mode"] == "from_start",
        keep=spans.inputs[0].name if spans.inputs else None,
        batch=spans.attrs["batch"],
        length=spans.attrs["length"],
    )


def generation_parts(graph: Graph, config: GenerationConfig) -> dict[str, Part]:
    """By name, in running order."""
    (logits, *written), most = graph.outputs, config.max_batch_size
    usual = min(most, _USUAL_SEQUENCES)

    def part(outputs: list[Tensor], tokens: int) -> Part:
        nodes = ancestors(outputs)
        ranges = {
            TOKENS.name: Range(1, usual, tokens),
            OFFSETS.name: Range(2, usual + 1, most + 1),
            PICKED.name: Range(1, usual, most),
        }
        return graph_from_nodes(nodes, free_inputs(nodes), outputs, graph), ranges

    parts = {ENCODER: part(written, config.encoder_tokens)} if written else {}
    return parts | {MAIN: part([logits], config.decoder_tokens)}


def main_part(graph: Graph, config: EngineConfig) -> Part:
    """What a backend compiles."""
    if config.generation is not None:
        return generation_parts(graph, config.generation)[MAIN]
    parts, limits = parts_from_graph(graph), config.limits
    return (graph, limits.dims) if parts is None else (parts.core, parts.core_ranges(limits))


def _nodes(graph: Graph, op: str) -> list[Node]:
    return [node for node in graph.nodes if (node.domain, node.op) == (RUNTIME_DOMAIN, op)]


def _is_edge(tensor: Tensor) -> bool:
    return tensor.inputs[0].domain == RUNTIME_DOMAIN
