"""Servers on 127.0.0.1: an OTLP endpoint that can misbehave, and the real Jaeger behind it."""

import base64
import contextlib
import gzip
import json
import struct
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import grpc
from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2_grpc as metrics_rpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as traces
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as traces_rpc

from tests.support import spans
from tests.support.processes import free_port, program, started, until


def as_json(message):
    """Return the message as OTLP/JSON, which is protobuf's own JSON with the ids in hex."""

    def fix(value, key=""):
        if isinstance(value, dict):
            return {name: fix(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [fix(item) for item in value]
        return base64.b64decode(value).hex() if key in ("traceId", "spanId", "parentSpanId") else value

    return fix(MessageToDict(message, use_integers_for_enums=True))


def get(url):
    with urllib.request.urlopen(url) as response:
        return json.load(response)


class Answer(NamedTuple):
    status: int = 200
    body: bytes = b""
    kind: str = "application/x-protobuf"
    headers: tuple = ()
    drips: bool = False


class Endpoint(contextlib.AbstractContextManager):
    """Takes OTLP over HTTP and gRPC. Over HTTP it answers with `status`, after `delay` seconds.

    A `script(request, context)` may answer in its place: over HTTP with an Answer, and over gRPC with a message or by
    aborting the context. Where it returns None, the request is taken.
    """

    def __init__(self, status=200, delay=0, port=0, forward=None):
        self.status, self.delay, self.forward = status, delay, forward
        self.requests, self.metrics, self.sizes, self.headers = [], [], [], []
        self.script = lambda request, context: None
        self._closing = threading.Event()
        endpoint = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
                endpoint.headers.append(self.headers)
                status = endpoint.status if self.path in ("/v1/traces", "/v1/metrics") else 404
                if endpoint._closing.wait(endpoint.delay):
                    return
                answer = Answer(status)
                if status == 200 and self.path == "/v1/traces":
                    answer = endpoint.take_spans(traces.ExportTraceServiceRequest.FromString(body))
                elif status == 200:
                    answer = endpoint.take_metrics(metrics.ExportMetricsServiceRequest.FromString(body))
                self.answer(answer if isinstance(answer, Answer) else Answer(body=answer.SerializeToString()))

            def answer(self, answer):
                with contextlib.suppress(OSError):
                    self.send_response(answer.status)
                    for name, value in (("Content-Type", answer.kind), ("Content-Length", len(answer.body))):
                        self.send_header(name, str(value))
                    for name, value in answer.headers:
                        self.send_header(name, value)
                    self.end_headers()
                    for piece in [bytes([byte]) for byte in answer.body] if answer.drips else [answer.body]:
                        self.wfile.write(piece)
                        if answer.drips and endpoint._closing.wait(0.2):
                            return

            def log_message(self, *_):
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        self.port = self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self._grpc = None
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()

    def over_grpc(self):
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        traces_rpc.add_TraceServiceServicer_to_server(type("Traces", (), {"Export": self.take_spans}), self._grpc)
        metrics_rpc.add_MetricsServiceServicer_to_server(type("Metrics", (), {"Export": self.take_metrics}), self._grpc)
        port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        return f"http://127.0.0.1:{port}"

    def take_spans(self, request, context=None):
        if (answer := self.script(request, context)) is not None:
            return answer
        self.sizes.append(request.ByteSize())
        self.requests.append(taken := as_json(request))
        if self.forward:
            self.forward(taken)
        return traces.ExportTraceServiceResponse()

    def take_metrics(self, request, context=None):
        if (answer := self.script(request, context)) is not None:
            return answer
        self.metrics.append(as_json(request))
        return metrics.ExportMetricsServiceResponse()

    @property
    def spans(self):
        return spans.parse(list(self.requests))

    def __exit__(self, *_):
        self._closing.set()
        self._http.shutdown()
        self._http.server_close()
        if self._grpc:
            self._grpc.stop(0)


# Jaeger 1.31, the newest that can be installed without Docker, predates OTLP. It takes Thrift's binary protocol.
BOOL, DOUBLE, I32, I64, STRING, STRUCT, LIST = 2, 4, 8, 10, 11, 12, 15


def _struct(*fields):
    """Encode a Thrift struct, each of whose fields is given as (number, type, value)."""
    encoded = b""
    for number, kind, value in fields:
        if kind == STRING:
            value = struct.pack(">i", len(value.encode())) + value.encode()
        elif kind == LIST:
            value = struct.pack(">bi", STRUCT, len(value)) + b"".join(value)
        elif kind != STRUCT:
            value = struct.pack({BOOL: ">?", DOUBLE: ">d", I32: ">i", I64: ">Q"}[kind], value)
        encoded += struct.pack(">bh", kind, number) + value
    return encoded + b"\0"


def _tags(attributes):
    forms = {float: (1, 4, DOUBLE), bool: (2, 5, BOOL), int: (3, 6, I64), str: (0, 3, STRING)}
    values = {key: json.dumps(value) if isinstance(value, list) else value for key, value in attributes.items()}
    return [_struct((1, STRING, k), (2, I32, forms[type(v)][0]), (*forms[type(v)][1:], v)) for k, v in values.items()]


def _thrift(span):
    ids = span.trace_id[16:], span.trace_id[:16], span.span_id, span.parent_id or "0"
    return _struct(
        *((number, I64, int(text, 16)) for number, text in enumerate(ids, 1)),
        (5, STRING, span.name),
        (7, I32, 1),
        (8, I64, span.start // 1000),
        (9, I64, span.end // 1000 - span.start // 1000),
        (10, LIST, _tags(span.attributes | ({"error": True} if span.failed else {}))),
    )


class Jaeger:
    def __init__(self, url, collector):
        self.url, self._collector = url, collector

    def take(self, request):
        for entry in request["resourceSpans"]:
            parsed = spans.parse([{"resourceSpans": [entry]}])
            batch = [*parsed, *parsed.startup]
            resource = dict(batch[0].resource)
            process = _struct((1, STRING, resource.pop("service.name")), (2, LIST, _tags(resource)))
            body = _struct((1, STRUCT, process), (2, LIST, list(map(_thrift, batch))))
            post = urllib.request.Request(
                f"{self._collector}/api/traces", body, {"Content-Type": "application/x-thrift"}
            )
            urllib.request.urlopen(post).close()

    def whole_trace(self, recorded, step):
        """Jaeger stores spans some time after it has taken them. Wait until it has as many as were recorded."""
        trace_id = recorded.steps()[step - 1].trace_id
        expected = sum(span.trace_id == trace_id for span in recorded)

        def whole():
            served = get(f"{self.url}/api/traces/{trace_id}")["data"][0]["spans"]
            return len(served) >= expected and served

        return until(whole)


@contextlib.contextmanager
def jaeger(folder):
    listeners = [
        *("admin.http.", "http-server.", "query.grpc-server.", "query.http-server."),
        *("collector.grpc-server.", "collector.http-server."),
        *(f"processor.{kind}.server-" for kind in ("jaeger-binary", "jaeger-compact", "zipkin-compact")),
    ]
    at = {name: f"127.0.0.1:{free_port()}" for name in listeners}
    at["reporter.grpc."] = at["collector.grpc-server."]
    command = [program("jaeger-all-in-one"), *(f"--{name}host-port={address}" for name, address in at.items())]
    with started([*command, "--collector.queue-size=200000"], folder, "jaeger.log", JAEGER_DISABLED="true"):
        server = Jaeger(f"http://{at['query.http-server.']}", f"http://{at['collector.http-server.']}")
        until(lambda: get(f"{server.url}/api/services"))
        yield server
