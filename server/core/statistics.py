"""What each model has done, for Prometheus and in the form of Triton's statistics."""

import logging
import math
import time
from collections.abc import Iterable, Mapping
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.exposition import choose_encoder

from .gauges import Gauges
from .metadata import MODEL_VERSION
from .statuses import SUCCESS

if TYPE_CHECKING:
    from ...engine_builder.runtime.generation.generator import Generator

logger = logging.getLogger("serrate")

_SECONDS_BUCKETS = tuple(step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5))
_STAGES = ("queue", "compute_input", "compute_infer", "compute_output")
_LOG_EVERY_SECONDS = 10


class Run(NamedTuple):
    """One call of the engine. Times are seconds, on `time.perf_counter`'s clock."""

    started: float
    merging: float
    computing: float
    splitting: float
    sequences: int
    tokens: int


class Recorder(Protocol):
    """What a transport tells a model's statistics, in whichever process they are kept."""

    def record_request(self, status: int, seconds: float) -> None: ...

    def record_non_finite(self, counts: Mapping[str, int]) -> None: ...


class Metrics:
    """One server's series. Their labels are model names and statuses, never a client's text."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        # All models share each metric, so only the first call registers it.
        self.family = cache(self._register)

    def page(self, accept: str) -> tuple[bytes, str]:
        """The text for Prometheus, in a form that its Accept header allows, and its media type."""
        encode, kind = choose_encoder(accept)
        return encode(self.registry), kind

    def series(self, model: str, kind: Any, name: str, text: str, **more: Any) -> Any:
        return self.family(kind, name, text, **more).labels(model)

    def seconds(self, model: str, name: str, text: str) -> Histogram:
        return self.series(model, Histogram, f"{name}_seconds", text, buckets=_SECONDS_BUCKETS)

    def _register(self, kind: Any, name: str, text: str, *labels: str, **more: Any) -> Any:
        return kind(f"serrate_{name}", text, ["model", *labels], registry=self.registry, **more)


class GenerationStatistics:
    def __init__(self, name: str, metrics: Metrics) -> None:
        series, seconds = partial(metrics.series, name), partial(metrics.seconds, name)
        # During a reload there are two.
        self.generators: set[Generator] = set()
        self.first_token = seconds("time_to_first_token", "From a prompt's queueing to a token.")
        self._between = seconds("time_between_tokens", "From one step's tokens to the next's.")
        self._tokens = series(Counter, "generated_tokens", "Tokens that requests were given.")
        for field, metric, text in (
            ("running", "running_requests", "Prompts that are being generated from."),
            ("pages_in_use", "kv_cache_pages_in_use", "Pages that running prompts hold."),
            ("pages", "kv_cache_pages", "Pages of the KV cache."),
        ):
            series(Gauge, metric, text).set_function(partial(self._usage, field))

    def record_step(self, gaps: Iterable[float], tokens: int) -> None:
        """Prompts that waited alike count as one, which spares the engines' process."""
        self._tokens.inc(tokens)
        for gap in gaps:
            self._between.observe(gap)

    def _usage(self, field: str) -> int:
        return sum(getattr(generator.usage(), field) for generator in [*self.generators])


class Statistics:
    """One model's figures, which outlive reloads. Only the event loop's thread may use it."""

    def __init__(self, name: str, metrics: Metrics, gauges: Gauges) -> None:
        series, seconds = partial(metrics.series, name), partial(metrics.seconds, name)

        def sizes(metric: str, text: str, powers: range) -> Histogram:
            return series(Histogram, metric, text, buckets=tuple(2**power for power in powers))

        self._name, self._metrics = name, metrics
        requests = metrics.family(Counter, "requests", "Inference requests, by status.", "status")
        self._requests = cache(lambda status: requests.labels(name, status))
        self._requests(SUCCESS)
        self._non_finite = series(Counter, "non_finite_replies", "Replies with NaN or infinity.")
        waiting = series(Gauge, "waiting_requests", "Requests in the queue.")
        waiting.set_function(lambda: gauges.waiting)
        self._request = seconds("request", "Time from a successful request's headers to its reply.")
        self._queue = seconds("queue", "Time that a request waited for a run.")
        self._compute = seconds("compute", "Time of one run of the engine.")
        self._batch_size = sizes("batch_size", "Sequences in one run.", range(13))
        self._tokens = sizes("batch_tokens", "Tokens or jagged rows in one run.", range(4, 21))
        # Each of Triton's statistics has a count and a total of seconds.
        kinds = ("success", "fail", *_STAGES, "cache_hit", "cache_miss")
        self._totals = {kind: [0, 0.0] for kind in kinds}
        self._sequences = self._runs = 0
        self._last_run, self._last_warning = 0.0, -math.inf

    @cached_property
    def generation(self) -> GenerationStatistics:
        """Only a model that generates has these series."""
        return GenerationStatistics(self._name, self._metrics)

    def record_request(self, status: int, seconds: float) -> None:
        self._requests(status).inc()
        self._add("success" if status == SUCCESS else "fail", seconds)
        if status == SUCCESS:
            self._request.observe(seconds)

    def record_stages(self, queued: float, run: Run) -> None:
        """As in Triton, every request of a batch is charged the whole batch's time."""
        waited = max(run.started - run.merging - queued, 0)
        self._queue.observe(waited)
        times = (waited, run.merging, run.computing, run.splitting)
        for stage, seconds in zip(_STAGES, times, strict=True):
            self._add(stage, seconds)

    def record_run(self, run: Run) -> None:
        self._compute.observe(run.computing)
        self._batch_size.observe(run.sequences)
        self._tokens.observe(run.tokens)
        self._sequences += run.sequences
        self._runs += 1
        self._last_run = time.time()

    def record_non_finite(self, counts: Mapping[str, int]) -> None:
        self._non_finite.inc()
        if time.monotonic() - self._last_warning >= _LOG_EVERY_SECONDS:
            self._last_warning = time.monotonic()
            logger.warning(
                "model %r gave values that are not finite, by output: %r; for the next %d s "
                "only /metrics counts such replies",
                *(self._name, dict(counts), _LOG_EVERY_SECONDS),
            )

    def for_triton(self) -> dict[str, Any]:
        return {
            "name": self._name,
            "version": MODEL_VERSION,
            "last_inference": int(self._last_run * 1e3),
            "inference_count": self._sequences,
            "execution_count": self._runs,
            "inference_stats": {
                kind: {"count": count, "ns": int(seconds * 1e9)}
                for kind, (count, seconds) in self._totals.items()
            },
        }

    def _add(self, kind: str, seconds: float) -> None:
        total = self._totals[kind]
        total[0] += 1
        total[1] += seconds
