"""Reads OTLP/JSON with the standard library alone, so that no test depends on the reader under test."""

import getpass
import gzip
import json
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(eq=False)
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str
    start: int
    end: int
    attributes: dict
    resource: dict
    raw: dict = field(repr=False)
    children: list = field(default_factory=list, repr=False)
    parent: "Span | None" = field(default=None, repr=False)

    def __getitem__(self, key):
        return self.attributes[key]

    def __contains__(self, key):
        return key in self.attributes

    @property
    def seconds(self):
        return (self.end - self.start) / 1e9

    @property
    def failed(self):
        return self.raw.get("status", {}).get("code") == 2

    @property
    def outline(self):
        """Return the children's names, less the pauses that can fall anywhere."""
        return [child.name for child in self.children if child.name != "gc"]

    def find(self, name):
        """Return all the descendants that have this name."""
        return [found for child in self.children for found in [child] * (child.name == name) + child.find(name)]

    def one(self, name):
        (found,) = self.find(name)
        return found


class Spans(list):
    """The spans of the steps and of the work beside them. Those of the start-up's trace are in `startup`."""

    startup = ()

    def named(self, name):
        return [span for span in self if span.name == name]

    def one(self, name):
        (found,) = self.named(name)
        return found

    def steps(self, rank=0):
        return self.named(f"rank {rank}")


def _value(value):
    ((kind, content),) = value.items()
    if kind == "arrayValue":
        return [_value(item) for item in content.get("values", [])]
    return int(content) if kind == "intValue" else content


def attributes(owner):
    return {pair["key"]: _value(pair["value"]) for pair in owner.get("attributes", [])}


def parse(requests):
    spans = Spans()
    for request in requests:
        for entry in request["resourceSpans"]:
            resource = attributes(entry["resource"])
            for raw in (span for scope in entry["scopeSpans"] for span in scope["spans"]):
                ids = raw["traceId"], raw["spanId"], raw.get("parentSpanId", "")
                times = int(raw["startTimeUnixNano"]), int(raw["endTimeUnixNano"])
                spans.append(Span(raw["name"], *ids, *times, attributes(raw), resource, raw))
    spans.sort(key=lambda span: span.start)
    by_id = {span.span_id: span for span in spans}
    for span in spans:
        span.parent = by_id.get(span.parent_id)
        if span.parent:
            span.parent.children.append(span)
    others = Spans(span for span in spans if "train.startup" not in span)
    others.startup = Spans(span for span in spans if "train.startup" in span)
    return others


def lines(folder):
    for path in sorted(Path(folder).rglob("*.jsonl*")):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            yield from (line for line in file if line.endswith("\n"))


def read(folder):
    return parse(map(json.loads, lines(folder)))


def profile_events(step):
    path = Path(step["train.profile.path"].replace("<user>", getpass.getuser())).expanduser()
    return json.loads(path.read_text())["traceEvents"]
