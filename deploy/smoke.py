"""Starts the stack, sends the demo through it, and checks each service: `make smoke`. Needs Docker.

It is a compose project of its own, which it removes again, so stop your own stack first: the ports are the same.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

COMPOSE = ["docker", "compose", "-p", "otel-train-smoke", "-f", str(Path(__file__).with_name("compose.yaml"))]
COMMAND = str(Path(sys.executable).with_name("otel-train"))
METRIC = "train_step_duration_seconds_bucket"


def get(port: int, path: str) -> Any:
    with urllib.request.urlopen(f"http://127.0.0.1:{port}{path}", timeout=10) as response:
        return json.load(response)


def check(claim: str, probe: Callable[[], Any]) -> Any:
    problem: object = "it stayed empty"
    for _ in range(60):
        try:
            if result := probe():
                print(f"ok: {claim}")
                return result
        except OSError as error:
            problem = error
        time.sleep(2)
    sys.exit(f"failed: {claim} ({problem})")


def smoke(scratch: str) -> None:
    check("Grafana has the three dashboards", lambda: len(get(3000, "/api/search?tag=otel-train")) == 3)
    check("Prometheus has the alert rules", lambda: get(9090, "/api/v1/rules")["data"]["groups"])
    settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318", "OTEL_TRAIN_DIR": "off"}
    subprocess.run([COMMAND, "demo", "--ranks", "2"], env=os.environ | settings, check=True)
    proxied = f"/api/datasources/proxy/uid/prometheus/api/v1/query?query={METRIC}"
    check("Grafana reads the run's metrics", lambda: get(3000, proxied)["data"]["result"])
    series = check("they have exemplars", lambda: get(9090, f"/api/v1/query_exemplars?query={METRIC}")["data"])
    trace = series[0]["exemplars"][0]["labels"]["trace_id"]
    check("Jaeger serves an exemplar's trace", lambda: get(16686, f"/api/traces/{trace}")["data"])
    subprocess.run([*COMPOSE, "cp", "collector:/records/traces.jsonl", scratch], check=True)
    report = subprocess.run([COMMAND, "report", "--json", scratch], check=True, capture_output=True).stdout
    check("the report reads the Collector's file", lambda: json.loads(report)["ranks"] == 2)


if __name__ == "__main__":
    try:
        subprocess.run([*COMPOSE, "up", "-d"], check=True)
        with tempfile.TemporaryDirectory() as folder:
            smoke(folder)
    finally:
        subprocess.run([*COMPOSE, "down", "--volumes"], check=False)
