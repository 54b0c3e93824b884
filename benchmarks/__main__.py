"""Runs each benchmark in a process of its own. `make bench ARGS="spans steps"` picks some."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Discard(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


# The collector lives here, so that its CPU time is not the benchmark's.
collector = ThreadingHTTPServer(("127.0.0.1", 0), Discard)
threading.Thread(target=collector.serve_forever, daemon=True).start()
environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
environment |= {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "OMP_NUM_THREADS": "1"}
environment |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
everything = ("spans", "off", "steps", "device", "counting", "stacks", "memory", "report", "listing", "profiles")
for name in sys.argv[1:] or everything:
    result = subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}"], env=environment, stderr=subprocess.PIPE, text=True
    )
    if result.returncode:
        sys.exit(result.stderr)
