"""Compares a generator's logits with the source model's, teacher-forced, on the real steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, cycle, takewhile

import numpy as np
import torch

from ...batching.resolved_params import DecodingLimits, resolve_params
from ...batching.sampling_params import SamplingParams
from ...errors import CheckError
from ...exact_arithmetic import exact_arithmetic
from ...format.cases import Case, checked_tokens
from ...format.generation import GenerationConfig
from ...format.generation_defaults import GenerationDefaults
from ...format.markers import DECODER_IDS, IDS, LOGITS
from ..decoding import start_search
from .batch import Batch
from .cache import PAGE_SIZE
from .model import Model
from .request import Request

# How many tokens each step is given, over and over: parts of a prompt, and single tokens.
_CHUNKS = (5, 1, 1, 1, PAGE_SIZE + 7, 1, 1)


def forced_logits(
    model: Model, config: GenerationConfig, cases: Sequence[Case]
) -> list[tuple[Case, np.ndarray]]:
    """Each case, cut to the positions where a step ended, with the engine's logits there.

    The cases share their steps. No request may be running.
    """
    requests = [_request(case, config) for case in cases]
    ends = {request: [*_ends(len(request.search.prompt))] for request in requests}
    found: dict[Request, list[np.ndarray]] = {request: [] for request in requests}
    while waiting := [request for request in requests if not found[request]]:
        if not (running := [request for request in waiting if model.cache.reserve(request)]):
            raise CheckError(
                f"the check needs room for {waiting[0].slots} tokens but the KV cache has "
                f"{model.cache.page_count * PAGE_SIZE}; raise --kv-cache-size"
            )
        device = model.device
        with torch.cuda.device(device.index if device.type == "cuda" else -1), exact_arithmetic():
            for request, logits in _steps(model, {each: ends[each] for each in running}):
                found[request].append(logits[checked_tokens(config.vocab_size)])
        for request in running:
            model.cache.release(request)
    rows = (np.array(ends[request]) - 1 for request in requests)
    return [
        (replace(case, expected={LOGITS: case.expected[LOGITS][at]}), np.stack(found[request]))
        for case, request, at in zip(cases, requests, rows, strict=True)
    ]


def _request(case: Case, config: GenerationConfig) -> Request:
    source = case.inputs[IDS][0].tolist() if DECODER_IDS in case.inputs else []
    target = case.inputs.get(DECODER_IDS, case.inputs[IDS])[0].tolist()
    limits = DecodingLimits(config.vocab_size, config.max_seq_len, 1, 1)
    params = resolve_params(SamplingParams(max_tokens=1), GenerationDefaults(), limits, target)
    return Request(source, start_search(params, target))


def _ends(length: int) -> Iterator[int]:
    yield from takewhile(lambda end: end < length, accumulate(cycle(_CHUNKS)))
    yield length


def _steps(model: Model, ends: dict[Request, list[int]]) -> Iterator[tuple[Request, np.ndarray]]:
    for request in ends:
        model.start([request])
    targets = {request: request.search.prompt for request in ends}
    for step in range(max(map(len, ends.values()))):
        batch = Batch()
        for request in (request for request in ends if step < len(ends[request])):
            # The end of a prompt gets logits.
            request.search.prompt = targets[request][: ends[request][step]]
            batch.add_prompt(request, ends[request][step] - request.length)
        logits = model.decoder(batch.columns)[1].float().cpu().numpy()
        yield from zip(batch.choices, logits, strict=False)
