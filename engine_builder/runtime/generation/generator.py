"""Takes requests from any thread, and runs the scheduler on a thread of its own."""

import logging
import math
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from numbers import Integral, Real
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from ...backends.program import Program
from ...batching.detokenizer import Detokenizer
from ...batching.outputs import RequestOutput
from ...batching.prompts import CheckedRequest, Prompt, RequestReader
from ...batching.resolved_params import DecodingLimits
from ...batching.sampling_params import SamplingParams
from ...batching.tokenizer import load_tokenizer
from ...errors import EngineError, InputError, SerrateError, first_line
from ...exact_arithmetic import exact_arithmetic, needs_exact_arithmetic
from ...format.catalog import Catalog
from ...format.dims import Sizes
from ...format.generation import GenerationConfig
from ...format.markers import CACHE
from ...graph.ir import Graph
from ..decoding import Sampler, start_search
from ..parts import ENCODER, MAIN
from ..runners.base import Runner, Values
from ..value_checks import ValueChecks
from .cache import PAGE_SIZE, KVCache, pages_for
from .model import Model
from .request import Listener, Request
from .scheduler import Scheduler

logger = logging.getLogger("serrate")


class Usage(NamedTuple):
    # Requests.
    waiting: int
    running: int
    pages_in_use: int
    pages: int


class Generator(Runner):
    """`Engine.generator`. Threads may share it, and their requests share steps."""

    def __init__(
        self,
        programs: dict[str, Program],
        graph: Graph,
        config: GenerationConfig,
        device: torch.device,
        folder: Path,
        kv_cache_size: int | None,
    ) -> None:
        self.programs = programs
        self.tokenizer = load_tokenizer(folder) if config.has_tokenizer else None
        catalog = Catalog.load(folder) if config.has_catalog else None
        sizes = (config.max_seq_len, config.max_beam_width, config.max_batch_size)
        limits = DecodingLimits(config.vocab_size, *sizes, catalog.longest_item if catalog else 0)
        sampler = Sampler(config.defaults, limits, config.max_batch_size, device, catalog)
        layers = [tensor for tensor in graph.inputs if tensor.name.startswith(CACHE)]
        cache = KVCache(layers, config, device, kv_cache_size)
        self.model = Model(programs[MAIN], programs.get(ENCODER), cache, sampler, config, device)
        runners = filter(None, (self.model.encoder, self.model.decoder))
        self.graph_caches = [runner.graphs for runner in runners if runner.graphs is not None]
        self.limits, self._read = limits, RequestReader(config, limits, self.tokenizer)
        self._detokenizer = self.tokenizer and Detokenizer(self.tokenizer)
        self._scheduler = Scheduler(self.model, config.max_num_tokens, device.type == "cuda")
        self._worker = ThreadPoolExecutor(1, "serrate-generation")
        # Reentrant, as a stream that is garbage-collected cancels its request, at any moment.
        self._lock = threading.RLock()
        self._arrived: list[Request] = []
        self._cancelled: SimpleQueue[Request] = SimpleQueue()
        self._is_active = self._is_closed = False

    def __call__(self, inputs: Values, sizes: Sizes, checks: ValueChecks) -> Values:
        raise InputError("this engine generates, and runs no single pass; call generate or stream")

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        decoder_prompt: Prompt | None = None,
    ) -> Request:
        """Tokenises and checks a request, on the caller's thread. Raises `InputError`."""
        params = SamplingParams() if params is None else params
        return self.prepare_checked(self._read(prompt, params, decoder_prompt))

    def prepare_checked(self, checked: CheckedRequest, with_text: bool = True) -> Request:
        """For a caller with its own `RequestReader`. Stop strings need the text in any case."""
        source, prompt, params = checked
        detokenizer = self._detokenizer if with_text or params.stop else None
        request = Request(source, start_search(params, prompt, detokenizer))
        if pages_for(request.slots) > (pages := self.model.cache.page_count):
            raise InputError(
                f"the request needs room for {request.slots} tokens but the KV cache has "
                f"{pages * PAGE_SIZE}; lower max_tokens, or raise --kv-cache-size"
            )
        return request

    def submit(
        self,
        requests: Iterable[Request],
        listener: Listener,
        stream: bool = False,
        interval: float = 0.0,
    ) -> None:
        """Queues prepared requests, and returns at once.

        `listener(request, outcome)` is called on the scheduler's thread, so it must not wait. Its
        last outcome for a request is a finished `RequestOutput`, or a `SerrateError`. With
        `stream`, each output holds what is new since the one before. Between its first and its
        last, a request then gets at most one in each `interval` seconds.
        """
        if not (isinstance(interval, Real) and 0 <= interval < math.inf):
            raise InputError(f"interval is {interval!r:.60}; give a number of seconds, 0 or more")
        requests = list(requests)
        with self._lock:
            if self._is_closed:
                raise EngineError("the engine is closed; load it again")
            if any(request.listener is not None for request in requests):
                raise InputError("a request can be submitted only once; prepare it again")
            for request in requests:
                request.listener, request.streams, request.interval = listener, stream, interval
            self._arrived += requests
            if not self._is_active:
                self._worker.submit(self._run)
                self._is_active = True

    def cancel(self, request: Request) -> None:
        """Frees its pages before the next step. Its listener may hear of the present one."""
        with self._lock:
            if self._is_active:
                self._cancelled.put(request)

    def usage(self) -> Usage:
        scheduler, cache = self._scheduler, self.model.cache
        waiting = len(self._arrived) + len(scheduler.waiting)
        return Usage(waiting, len(scheduler.running), cache.pages_in_use, cache.page_count)

    def close(self) -> None:
        """Refuses new requests, and waits for the others to finish."""
        with self._lock:
            self._is_closed = True
        self._worker.shutdown()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None,
        decoder_prompts: Prompt | Sequence[Prompt | None] | None,
    ) -> list[RequestOutput]:
        prompts = [prompts] if _is_one(prompts) else list(prompts)  # pyright: ignore
        all_params = _for_each("params", params, isinstance(params, SamplingParams), len(prompts))
        starts = _for_each(
            "decoder_prompts", decoder_prompts, _is_one(decoder_prompts), len(prompts)
        )
        requests = []
        for index, given in enumerate(zip(prompts, all_params, starts, strict=True)):
            try:
                requests.append(self.prepare(*given))  # pyright: ignore
            except InputError as error:
                raise InputError(f"prompt {index}: " * (len(prompts) > 1) + str(error)) from None
        outputs = dict(self._outcomes(requests, stream=False))
        return [outputs[request] for request in requests]

    def stream(self, request: Request) -> Iterator[RequestOutput]:
        return (output for _, output in self._outcomes([request], stream=True))

    def _outcomes(
        self, requests: list[Request], stream: bool
    ) -> Iterator[tuple[Request, RequestOutput]]:
        """If the reader leaves, or one request fails, the rest are cancelled."""
        outcomes: SimpleQueue[tuple[Request, RequestOutput | SerrateError]] = SimpleQueue()
        unfinished = set(requests)
        try:
            self.submit(requests, lambda *outcome: outcomes.put(outcome), stream)
            while unfinished:
                request, outcome = outcomes.get()
                if isinstance(outcome, SerrateError):
                    raise outcome
                if outcome.finished:
                    unfinished.remove(request)
                yield request, outcome
        finally:
            for request in unfinished:
                self.cancel(request)

    def _run(self) -> None:
        device = self.model.device
        with torch.cuda.device(device.index if device.type == "cuda" else -1), torch.no_grad():
            while self._take_arrivals():
                try:
                    with exact_arithmetic() if needs_exact_arithmetic() else nullcontext():
                        self._scheduler.step()
                except Exception as error:
                    logger.exception("a step of generation failed")
                    self._scheduler.fail_running(EngineError(f"a step failed: {first_line(error)}"))

    def _take_arrivals(self) -> bool:
        """Whether there is work. If not, the next `submit` starts the loop again."""
        with self._lock:
            arrived, self._arrived = self._arrived, []
            self._scheduler.waiting.update(dict.fromkeys(arrived))
            while not self._cancelled.empty():
                self._scheduler.remove(self._cancelled.get())
            self._is_active = self._scheduler.is_busy
            return self._is_active


def _is_one(prompts: Any) -> bool:
    """Whether it is one prompt, or what is neither that nor a list, for `prepare` to refuse."""
    if isinstance(prompts, str) or not hasattr(prompts, "__len__"):
        return True
    first = next(iter(prompts), None)
    return isinstance(first, Integral) or getattr(first, "ndim", None) == 0


def _for_each(name: str, given: Any, is_one: bool, count: int) -> list[Any]:
    if is_one or not hasattr(given, "__len__") or isinstance(given, dict):
        return [given] * count
    if len(given) != count:
        raise InputError(
            f"{name} has {len(given)} entries but there are {count} prompts; give one, or one each"
        )
    return list(given)
