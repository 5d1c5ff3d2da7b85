"""The device's side of generation. Nothing here waits for the device but `PendingReport.read`."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from ...backends.program import Program, Step, Tensors
from ...format.generation import GenerationConfig
from ..decoding import Report, Sampler, Variant
from .batch import TOKEN_COLUMNS, Batch, source_columns
from .cache import KVCache
from .request import Request
from .steps import VARIANT, StepRunner

Values = Mapping[str, torch.Tensor]


class PendingReport(NamedTuple):
    """The sampler's report of a step, on its way to the host."""

    values: torch.Tensor
    arrived: torch.Event | None

    def read(self) -> Report:
        if self.arrived is not None:
            self.arrived.synchronize()
        return Report(self.values.numpy())


class Model:
    def __init__(
        self,
        decoder: Program,
        encoder: Program | None,
        cache: KVCache,
        sampler: Sampler,
        config: GenerationConfig,
        device: torch.device,
    ) -> None:
        self.cache, self.device, self._sampler = cache, device, sampler
        state, spare = _State(cache, sampler, config.vocab_size, device), cache.spare_lane
        columns = [name for name in Batch().columns if encoder or not name.startswith("cross_")]
        look_up = _named_step("look up", columns, decoder.inputs, state.decoder_inputs)
        (logits,), picks = decoder.outputs, ["picked_lanes", "picked_lengths", VARIANT]
        choose = Step("choose", [logits, *picks], ["report"], state.choose)
        program = Program(
            [look_up, *decoder.steps, choose], [*columns, VARIANT], ["report", logits]
        )
        most = {"tokens": config.decoder_tokens, "sequences": config.max_batch_size}
        self.decoder = StepRunner(program, most, spare, device, decodes=True)
        self.encoder = None
        if encoder is not None:
            columns, most = [*TOKEN_COLUMNS, "offsets"], most | {"tokens": config.encoder_tokens}
            look_up = _named_step("look up", columns, encoder.inputs, state.encoder_inputs)
            program = Program([look_up, *encoder.steps], [*columns, VARIANT], [])
            self.encoder = StepRunner(program, most, spare, device, decodes=False)

    def start(self, requests: Sequence[Request]) -> None:
        """Readies requests that have their pages, and encodes their sources."""
        for request in requests:
            request.variant = self._sampler.variant(request.search)
        self.cache.write_tables(requests)
        self._sampler.add((request.search, request.lanes) for request in requests)
        if self.encoder is not None:
            self.encoder(source_columns(requests))

    def step(self, batch: Batch) -> PendingReport:
        report, _ = self.decoder(batch.columns, batch.variant)
        if not report.is_cuda:
            return PendingReport(report, None)
        report, arrived = report.to("cpu", non_blocking=True), torch.Event(self.device)
        arrived.record(torch.accelerator.current_stream(self.device.index))
        return PendingReport(report, arrived)


class _State:
    """What steps read and write. Inside `Model`, it would be part of a reference cycle."""

    def __init__(
        self, cache: KVCache, sampler: Sampler, vocab_size: int, device: torch.device
    ) -> None:
        self._cache, self._sampler = cache, sampler
        # What each entry of `Batch.tokens` stands for: the token that each lane was last given, and
        # then the vocabulary, to be indexed from the end.
        chosen = torch.zeros(cache.spare_lane + 1, dtype=torch.int64, device=device)
        self._tokens = torch.cat([chosen, torch.arange(vocab_size, device=device).flip(0)])

    def encoder_inputs(self, given: Values) -> Values:
        slots = self._cache.source_table[given["token_lanes"], given["positions"]]
        named = {f"encoder_{name}": value for name, value in {**given, "slots": slots}.items()}
        return named | self._cache.layers

    def decoder_inputs(self, given: Values) -> Values:
        cache = self._cache
        found = {
            "tokens": self._tokens[given["tokens"]],
            "slots": cache.table[given["token_lanes"], given["positions"]],
            "page_table": cache.table.index_select(0, given["lanes"]),
        }
        if "cross_lanes" in given:
            found["cross_page_table"] = cache.source_table.index_select(0, given["cross_lanes"])
        return {**given, **found, **cache.layers}

    def choose(self, *tensors: torch.Tensor) -> Tensors:
        logits, lanes, lengths, variant = tensors
        step = self._sampler.step(logits, lanes, lengths, Variant._make(variant.tolist()))
        self._tokens.index_copy_(0, lanes, step.tokens)
        if step.parents is not None:
            self._cache.follow_parents(lanes, step.parents, lengths)
        return [step.report]


def _named_step(
    label: str, inputs: Sequence[str], outputs: Sequence[str], compute: Callable[[Values], Values]
) -> Step:
    def run(*tensors: torch.Tensor) -> Tensors:
        values = compute(dict(zip(inputs, tensors, strict=True)))
        return [values[name] for name in outputs]

    return Step(label, inputs, outputs, run)
