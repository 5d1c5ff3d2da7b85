"""OpenTelemetry traces: a span for each request, with spans for its tokenising, queue and runs."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .errors import ServeError

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

Headers = Iterable[tuple[Any, Any]]

_TRACES_PATH = "/v1/traces"
_NO_SPAN = nullcontext()
# It is not the global one, which libraries would use for spans that hold a request's text.
_tracer: "Tracer | None" = None


def require_exporter() -> None:
    try:
        find_spec("opentelemetry.exporter.otlp.proto.http.trace_exporter")
    except ImportError:
        raise ServeError(
            "--otlp-endpoint needs OpenTelemetry's exporter; run: pip install 'serrate[otel]'"
        ) from None


@contextmanager
def exporting(endpoint: str | None) -> Iterator[None]:
    """Spans are made only inside this, and the last are sent as it ends."""
    global _tracer
    if endpoint is None:
        yield
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    # The user's OTEL_SERVICE_NAME wins.
    resource = Resource.create({"service.name": "serrate"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    url = endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
    _tracer = provider.get_tracer("serrate")
    try:
        yield
    finally:
        _tracer = None
        provider.shutdown()


def span(name: str, **options: Any) -> "AbstractContextManager[Span | None]":
    if _tracer is None:
        return _NO_SPAN
    # An error's message may quote the request.
    return _tracer.start_as_current_span(
        name, record_exception=False, set_status_on_exception=False, **options
    )


def request_span(headers: Headers) -> "AbstractContextManager[Span | None]":
    """It continues the client's trace, if the headers name one."""
    if _tracer is None:
        return _NO_SPAN
    from opentelemetry.propagate import extract
    from opentelemetry.trace import SpanKind

    carrier = {_text(name): _text(value) for name, value in headers}
    return span("request", context=extract(carrier), kind=SpanKind.SERVER)


def end_request(request: "Span", model: str, status: int) -> None:
    from opentelemetry.trace import StatusCode

    request.set_attributes({"serrate.model": model, "http.response.status_code": status})
    if status >= 500:
        request.set_status(StatusCode.ERROR)


def record_run(queued_ns: int, waited: float, computed: float) -> None:
    """The engine may be in another process, so these spans are made afterwards, from its times."""
    if _tracer is not None:
        started = queued_ns + int(waited * 1e9)
        _tracer.start_span("queue", start_time=queued_ns).end(started)
        _tracer.start_span("compute", start_time=started).end(started + int(computed * 1e9))


def _text(value: str | bytes) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else value
