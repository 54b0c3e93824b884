"""The official OTLP exporters, set up from the standard variables and kept away from the user's `random`."""

import importlib
import logging
import os
import random
import re
import sys
import threading
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from otel_train import names
from otel_train.export.request import shortcut
from otel_train.record.spans import Attributes
from otel_train.settings import otlp_option, otlp_protocol

TRACES, METRICS = "TRACES", "METRICS"
_CAUSE = re.compile(
    r"code: \d{3}|StatusCode\.\w+|[Cc]onnection (refused|reset|aborted)|timed out|CERTIFICATE\w+"
    r"|Name or service not known|Too Many Requests|Service Unavailable|Bad Gateway"
)
_jitter = random.Random()
_call = threading.local()


def endpoint(signal: str = TRACES) -> str | None:
    """None when the signal is not to be sent."""
    switched_off = os.environ.get(f"OTEL_{signal}_EXPORTER", "").strip().lower() == "none"
    return None if switched_off else otlp_option("ENDPOINT", signal)


def endpoint_in_words(signal: str = TRACES) -> str | None:
    url = endpoint(signal)
    return url and without_secrets(url)


def without_secrets(url: str) -> str:
    """Without the password or query that it may hold."""
    parts = urlsplit(url if "://" in url else f"//{url}")
    return f"{parts.scheme}://" * bool(parts.scheme) + parts.netloc.rpartition("@")[2] + parts.path


def exporter(signal: str, timeout: float | None = None) -> Any:
    transport = "grpc" if otlp_protocol(signal) == "grpc" else "http"
    kind, name = ("trace", "OTLPSpanExporter") if signal == TRACES else ("metric", "OTLPMetricExporter")
    module = vars(importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{kind}_exporter"))
    if "encode_spans" in module:
        module["encode_spans"] = shortcut(module["encode_spans"])
    keep_random_private()
    for logger in list(logging.root.manager.loggerDict):
        if logger.startswith("opentelemetry.exporter."):
            logging.getLogger(logger).addFilter(_listen)
    return module[name](timeout=timeout or _timeout(signal))


def export(exporter: Any, data: Any) -> str | None:
    """None if it was delivered, and otherwise why not."""
    _call.problem = "no answer"
    try:
        return None if exporter.export(data).name == "SUCCESS" else str(_call.problem)
    except Exception as error:
        cause = _CAUSE.search(str(error))
        return cause[0] if cause else type(error).__name__
    finally:
        del _call.problem


def _listen(record: logging.LogRecord) -> bool:
    """Takes what an exporter logs during our calls, which would reach the user's handlers at every retry."""
    if not hasattr(_call, "problem"):
        return True
    # Only the cause is kept: the whole text can hold the endpoint's password.
    if cause := _CAUSE.search(record.getMessage()):
        _call.problem = cause[0].replace("code:", "HTTP").removeprefix("StatusCode.")
    return False


def _timeout(signal: str) -> float:
    """The specification counts milliseconds, and Python's exporters seconds. Nobody means 2000 s or 5 ms."""
    try:
        given = float(otlp_option("TIMEOUT", signal) or 10)
    except ValueError:
        return 10
    return given / 1000 if given >= 100 else given


def keep_random_private() -> None:
    """The exporters draw their retry jitter from the global generator, which changes a seeded run's weights."""
    for name, module in list(sys.modules.items()):
        if name.startswith("opentelemetry.exporter.") and getattr(module, "random", None) is random:
            vars(module)["random"] = _jitter


def with_environment(resource: Attributes) -> Attributes:
    instance = f"{resource[names.RUN_ID]}/{resource[names.RANK]}/{resource[names.PROCESS_ID]}"
    defaults = {names.SERVICE_NAME: "otel-train", names.SERVICE_INSTANCE: instance}
    return {**defaults, **OTELResourceDetector().detect().attributes, **resource}


def launcher_links() -> list[tuple[int, int]]:
    """TRACEPARENT becomes a link. As a parent it would make one trace of a whole run, or silence all of it."""
    context = TraceContextTextMapPropagator().extract({"traceparent": os.environ.get("TRACEPARENT", "")})
    launcher = trace.get_current_span(context).get_span_context()
    return [(launcher.trace_id, launcher.span_id)] if launcher.is_valid else []
