"""`otel-train doctor`: checks what stands between the variable and a trace."""

import os
import re
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata

from rich.console import Console
from rich.table import Table
from rich.text import Text

from otel_train import faults, names, settings, supported
from otel_train.clock import clock
from otel_train.export.otlp import variables
from otel_train.export.otlp.channel import Channel
from otel_train.export.otlp.request import Request
from otel_train.record.spans import Batch, SpanData
from otel_train.views.text import plain

OK, NOTE, PROBLEM = "ok", "note", "problem"
_STYLES = {OK: "green", NOTE: "yellow", PROBLEM: "bold red"}
# Any other OTEL_ variable may hold a secret, so only its name is shown.
_PUBLIC = re.compile(
    r"OTEL_(TRAIN\w*|SERVICE_NAME|SDK_DISABLED|TRACES_SAMPLER\w*|\w+_(PROTOCOL|COMPRESSION|TIMEOUT|EXPORTER|INSECURE|INTERVAL))"
)

Check = tuple[str, str]


def examine(out: Console) -> bool:
    healthy = True
    for title, checks in (
        ("Start-up hook", _hook),
        ("Libraries", _libraries),
        ("Devices", _devices),
        ("Settings", _settings),
        ("Endpoint", _endpoint),
    ):
        out.print(title, style="bold")
        grid = Table.grid(padding=(0, 1))
        grid.add_column(min_width=9)
        grid.add_column(overflow="fold")
        for verdict, message in checks():
            healthy &= verdict != PROBLEM
            grid.add_row(Text(f"  {verdict}", _STYLES[verdict]), plain(message))
        out.print(grid)
    return healthy


def _python(code: str, switch: str) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {settings.SWITCH: switch}
    return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=False)


def _hook() -> Iterator[Check]:
    probe = "import sys; sys.exit(not any(type(f).__module__ == '_otel_train_startup' for f in sys.meta_path))"
    if _python(probe, "1").returncode == 0:
        yield OK, f"Installed: OTEL_TRAIN=1 works for {sys.executable}."
        yield OK, "Set it before Python starts. In a notebook, run `%load_ext otel_train` instead."
    else:
        yield (
            PROBLEM,
            (
                "Python does not run otel_train.pth, as happens after `pip install --target` or with PYTHONPATH. "
                "Install into the environment, or call otel_train.instrument()."
            ),
        )


def _libraries() -> Iterator[Check]:
    for name in supported.TESTED:
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            yield NOTE if name == "torch" else OK, f"{name} is not installed."
            continue
        if caveat := supported.caveat(name, version):
            yield NOTE, f"{caveat} A hook point that has moved costs its span and a warning."
        else:
            yield OK, f"{name} {version}"


def _devices() -> Iterator[Check]:
    # Elsewhere, since naming a device initialises it, and a broken driver can take the process down.
    probe = _python("from otel_train.devices.device import describe_present; print(describe_present())", "0")
    if probe.returncode == 0:
        yield OK, probe.stdout.strip().splitlines()[-1]
    else:
        yield NOTE, f"torch cannot say: {(probe.stderr.strip().splitlines() or ['it crashed'])[-1]}"


def _shown(name: str, value: str) -> str:
    is_public = _PUBLIC.fullmatch(name)
    if name.endswith("_ENDPOINT") or (is_public and "://" in value):
        return settings.without_secrets(value)
    return value if is_public else "(hidden)"


def _settings() -> Iterator[Check]:
    known = [settings.SWITCH, *settings.VARIABLES.values()]
    for name, value in sorted(os.environ.items()):
        if value and (name in known if name.startswith(settings.SWITCH) else name.startswith("OTEL_")):
            yield OK, f"{name}={_shown(name, value)}"
    with faults.collected() as problems:
        chosen, on = settings.load(), settings.switched_on()
    yield from ((PROBLEM, problem) for problem in problems)
    if settings.sdk_disabled():
        yield PROBLEM, "OTEL_SDK_DISABLED=true switches tracing off."
    elif not on:
        yield NOTE, "Tracing is off in this shell. Set OTEL_TRAIN=1 for the run."
    if chosen.dir is None:
        yield NOTE, "No local record is kept."
        return
    folder = chosen.dir.absolute()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        yield OK, f"Runs are recorded in {folder}."
    else:
        yield (PROBLEM, f"Runs cannot be recorded in {folder}: {nearest} is no writable folder. Set OTEL_TRAIN_DIR.")


def _endpoint() -> Iterator[Check]:
    if (url := variables.endpoint()) is None:
        yield OK, "None is set, so nothing is sent. Set OTEL_EXPORTER_OTLP_ENDPOINT to use Jaeger or Grafana."
        return
    protocol = settings.otlp_protocol(variables.TRACES)
    now = clock.wall_nanoseconds()
    span = SpanData(int.from_bytes(os.urandom(16), "big"), 1, 0, "doctor", now, now + 1000, {})
    with faults.collected() as problems:
        channel = Channel(variables.TRACES, timeout=3)
    yield from ((PROBLEM, problem) for problem in problems)
    if channel.mistake is not None:
        yield PROBLEM, f"Nothing can be sent over {protocol}: {channel.mistake}."
        return
    reply = channel.send_in_time(Request([Batch({names.SERVICE_NAME: "otel-train-doctor"}, [span])]))
    if reply.problem is None:
        yield OK, f"{channel.address} accepted a test span over {protocol}."
    else:
        yield PROBLEM, f"{channel.address} did not accept a test span over {protocol} ({reply.cause})."
        yield NOTE, likely_mistake(url, protocol, reply.problem)


def likely_mistake(url: str, protocol: str, reason: str) -> str:
    scheme, _, address = settings.without_secrets(url).rpartition("://")
    port, path = address.partition("/")[0].rpartition(":")[2], address.rstrip("/")
    grpc = protocol == "grpc"
    as_given = bool(os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"))
    if port == "4317" and not grpc:
        return "Port 4317 is for gRPC. Use port 4318, or set OTEL_EXPORTER_OTLP_PROTOCOL=grpc."
    if port == "4318" and grpc:
        return "Port 4318 is for HTTP. Use port 4317, or set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf."
    if port in ("16686", "3000", "9090"):
        return f"Port {port} is a web interface. OTLP goes to port 4318."
    if not scheme:
        return "Start the endpoint with http:// or https://. Without a scheme, HTTP fails and gRPC expects TLS."
    if not grpc and as_given and not path.endswith("/v1/traces"):
        return "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT is used as given, so it must end in /v1/traces."
    if not grpc and not as_given and path.endswith("/v1/traces"):
        return "/v1/traces is added to OTEL_EXPORTER_OTLP_ENDPOINT, so leave it off."
    if re.search("401|403|UNAUTHENTICATED|PERMISSION", reason):
        return "It wants a token: set OTEL_EXPORTER_OTLP_HEADERS='Authorization=Bearer%20TOKEN'."
    if re.search("redirect|web page|not OTLP", reason):
        return "That is a web site or its login page. Give the address of the service's OTLP receiver."
    if "CERTIFICATE" in reason:
        return "Set OTEL_EXPORTER_OTLP_CERTIFICATE to the file of the authority that signed its certificate."
    if re.search("aborted|reset|BadStatusLine", reason) and not grpc:
        return "What listens there does not speak HTTP. If it is gRPC, set OTEL_EXPORTER_OTLP_PROTOCOL=grpc."
    return "Is the Collector running, and reachable from this machine? The stack listens on 127.0.0.1 by default."
