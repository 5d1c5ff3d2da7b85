"""Decides from an engine's graph which requests may share a run, and whether one may be cut.

A trial at small sizes cannot see a threshold, so it can only take away what this allows.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, get_args

from ...batching.merge import Merger
from ...format.config import Condition, EngineConfig, Merging
from ...format.dims import parse_dim, symbol
from ...format.layout import BatchLayout
from ...format.markers import OFFSETS, TOKENS
from ...graph.edit import copy_with_dims
from ...graph.ir import Graph
from .bounds import Bounds
from .lengths import Lengths
from .requests import Requests

# A proof that stops at one of these is tried again, assuming more of the inputs' values. They are
# lookups, or need a real token in each row.
_RETRIED = ("ArgMax", "Gather", "ReduceMax", "Softmax", "Sub")


class Proof(NamedTuple):
    merging: Merging
    # Why it is not "any_length". Empty where the engine has no padded length.
    reason: str = ""
    # Whether a node was found that mixes sequences, so that cutting would change an answer too.
    mixes: bool = False
    condition: Condition | None = None


def prove_merging(graph: Graph, config: EngineConfig) -> Proof:
    """`graph` is the engine's own, with its shapes."""
    if obstacle := Merger(config, pad=False).obstacle:
        return Proof("never", obstacle, mixes=True)
    proofs = [_prove(graph, config, None)]
    if not proofs[0].mixes and proofs[0].reason.startswith(_RETRIED):
        proofs += [_prove(graph, config, condition) for condition in _conditions(config)]
    return max(proofs, key=lambda proof: get_args(Merging).index(proof.merging))


def _conditions(config: EngineConfig) -> Iterator[Condition]:
    """What masks, lengths and positions hold in all but odd requests, the weakest first."""
    layout, padding = BatchLayout.of(config), config.padding
    ids = {rule.tensor for rule in config.value_rules if rule.kind == "index"}
    for info in config.inputs:
        shape, is_padding = layout.shapes[info.name], padding and padding.input == info.name
        if len(shape) == 2:
            yield Condition(info.name, first_not=padding.value if padding and is_padding else 0)
            # Features or token ids would never meet it, and so never merge at all.
            if "mask" in info.name.lower() or not ("float" in info.dtype or info.name in ids):
                yield Condition(info.name, (0, 1), first_not=0)
        elif len(shape) == 1 and "int" in info.dtype:
            for dim in (dim for dim, role in layout.roles.items() if role == "length"):
                yield from (Condition(info.name, ends) for ends in ((0, f"{dim} - 1"), (1, dim)))


def _prove(graph: Graph, config: EngineConfig, assumed: Condition | None) -> Proof:
    layout, padding = BatchLayout.of(config), config.padding
    # Requests merge only if all their inputs count the same number of sequences.
    count, same = layout.one_count()
    graph = copy_with_dims(graph, same | {OFFSETS: symbol(count) + 1})
    bounds = Bounds(graph, config.value_rules, assumed)
    public = len(config.outputs)
    if stop := Requests(graph, layout, bounds, count).first_stop(graph.outputs[:public]):
        return Proof("never", stop.reason, stop.mixes)
    if padding is None or (length := layout.padded_dim) is None:
        return Proof("same_length", condition=assumed)
    for node in graph.nodes:
        if node.op == "Spans":
            batch, width = (parse_dim(node.attrs[key]) for key in ("batch", "length"))
            graph = copy_with_dims(graph, {TOKENS: (batch * width).xreplace(same)})
    if stop := Lengths(graph, bounds, padding, length).first_stop(graph.outputs[:public]):
        return Proof("same_length", stop.reason, condition=assumed)
    return Proof("any_length", condition=assumed)


def with_proof(graph: Graph, config: EngineConfig) -> EngineConfig:
    """The config, allowing only what both its check and the proof do, with a note of why."""
    if config.generation is not None:
        # Its graph was shown to take each sequence alone as it was made.
        return config
    record, proof = config.check, prove_merging(graph, config)
    batchable = record.batchable and proof.merging != "never"
    record = replace(
        record,
        batchable=batchable,
        batchable_across_lengths=record.batchable_across_lengths and proof.merging == "any_length",
        cuttable=(record.cuttable or record.batchable) and not proof.mixes,
        merging_condition=proof.condition,
    )
    notes = [note for note in config.notes if not note.startswith("merging: ")]
    return replace(config, check=record, notes=[*notes, *_notes(config, proof)])


def _notes(config: EngineConfig, proof: Proof) -> list[str]:
    record = config.check
    checked, reason = record.status == "passed", proof.reason
    if proof.merging != "never" and record.status == "off":
        reason = "the check was skipped (--no-check)"
    elif proof.merging != "never" and checked and not record.batchable:
        counts = map(BatchLayout.of(config).count_sequences, record.sizes)
        reason = "the check's requests did not give the same answers alone and merged"
        if all((count or 0) < 2 for count in counts):
            reason = (
                "the check ran no batch of two sequences; allow one, and put one in any --samples"
            )
    elif proof.merging != "never":
        if (
            not reason
            and checked
            and proof.merging == "any_length"
            and not record.batchable_across_lengths
        ):
            reason = "the check's requests did not give the same answers padded"
        return [f"merging: only at equal lengths, because {reason}"] if reason else []
    return [f"merging: off, because {reason}"]
