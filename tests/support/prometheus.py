"""The real Prometheus. Debian's has no OTLP receiver, so it scrapes what an Endpoint has received."""

import contextlib
import json
import urllib.parse
from itertools import accumulate

import yaml
from opentelemetry.exporter.prometheus._mapping import map_unit, sanitize_attribute, sanitize_full_name

from tests.support import spans
from tests.support.processes import ROOT, free_port, program, started, until
from tests.support.servers import get

PROMOTED = yaml.safe_load((ROOT / "deploy/prometheus.yaml").read_text())["otlp"]["promote_resource_attributes"]


def _sample(name, labels, value, exemplar=None):
    text = ",".join(f"{sanitize_attribute(key)}={json.dumps(str(item))}" for key, item in labels.items())
    return f"{name}{{{text}}} {value}" + (
        f' # {{trace_id="{exemplar["traceId"]}"}} {exemplar["asDouble"]}' if exemplar else ""
    )


def openmetrics(endpoint):
    """The newest value of each series. An exemplar stays until its bucket has a newer one."""
    samples, exemplars = {}, {}
    for entry in (entry for request in list(endpoint.metrics) for entry in request["resourceMetrics"]):
        resource = {key: value for key, value in spans.attributes(entry["resource"]).items() if key in PROMOTED}
        for metric in entry["scopeMetrics"][0]["metrics"]:
            name = "_".join(filter(None, (sanitize_full_name(metric["name"]), map_unit(metric.get("unit", "")))))
            (kind,) = metric.keys() & {"sum", "gauge", "histogram"}
            for point in metric[kind]["dataPoints"]:
                labels = resource | spans.attributes(point)
                key = name, str(labels)
                if kind != "histogram":
                    samples[key] = [_sample(name + "_total" * (kind == "sum"), labels, point["asDouble"])]
                    continue
                bounds = [*point["explicitBounds"], float("inf")]
                for exemplar in point.get("exemplars", ()):
                    exemplars[key, next(bound for bound in bounds if exemplar["asDouble"] <= bound)] = exemplar
                samples[key] = [
                    _sample(
                        f"{name}_bucket",
                        labels | {"le": str(bound).replace("inf", "+Inf")},
                        count,
                        exemplars.get((key, bound)),
                    )
                    for bound, count in zip(bounds, accumulate(map(int, point["bucketCounts"])), strict=True)
                ] + [_sample(f"{name}_{total}", labels, point[total]) for total in ("sum", "count")]
    return "".join(f"{line}\n" for lines in samples.values() for line in lines) + "# EOF\n"


@contextlib.contextmanager
def scraping(endpoint, folder):
    """Gives a function that calls the query API."""
    targets = [{"job_name": "relay", "static_configs": [{"targets": [f"127.0.0.1:{endpoint.port}"]}]}]
    (folder / "prometheus.yaml").write_text(
        yaml.safe_dump({"global": {"scrape_interval": "500ms"}, "scrape_configs": targets})
    )
    address = f"127.0.0.1:{free_port()}"
    command = [program("prometheus"), "--config.file=prometheus.yaml", f"--web.listen-address={address}"]

    def ask(path, **parameters):
        return get(f"http://{address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}")["data"]

    with started([*command, "--storage.tsdb.path=data", "--enable-feature=exemplar-storage"], folder, "prometheus.log"):
        until(lambda: ask("query", query="up == 1")["result"])
        yield ask
