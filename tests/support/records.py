"""Writes runs that never happened, as a Collector's file, using only the documented names."""

import json
import random

NO_SPAN = ""  # The name of a phase that takes its time and leaves no span.


def value(item):
    if isinstance(item, list):
        return {"arrayValue": {"values": list(map(value, item))}}
    kind = {str: "stringValue", float: "doubleValue", bool: "boolValue", int: "intValue"}[type(item)]
    return {kind: str(item) if type(item) is int else item}


def pairs(attributes):
    return [{"key": key, "value": value(item)} for key, item in attributes.items()]


def usual(step, rank):
    return {"data": 0.01, "reward judge": 0.04, "forward": 0.1, "backward": 0.2, "optimizer AdamW": 0.02}


def plus(extra):
    """`extra(step, rank)` gives the seconds to add to some phases."""

    def phases(step, rank):
        base, more = usual(step, rank), extra(step, rank) or {}
        return {name: base.get(name, 0) + more.get(name, 0) for name in base | more}

    return phases


def requests(
    phases=usual,
    *,
    ranks=2,
    steps=12,
    first=1,
    attributes=None,
    noise=0.02,
    run_id="made-up",
    start=1.8e9,
    seed=0,
    resource=lambda rank: {},
    device="cuda",
):
    """One request for each rank's step. A step ends in a wait for the rank that took longest."""
    chance, now = random.Random(seed), int(start * 1e9)

    def span(name, parent, begin, seconds, step, more=None):
        phase, _, target = name.partition(" ")
        given = {"train.phase": phase, "train.step": step, "train.device.type": device}
        given["train.timing"] = "host" if device == "cpu" else "events"
        return {
            "traceId": trace,
            "spanId": f"{chance.getrandbits(64):016x}",
            "parentSpanId": parent,
            "name": name,
            "kind": 1,
            "startTimeUnixNano": str(begin),
            "endTimeUnixNano": str(begin + int(seconds * 1e9)),
            "attributes": pairs(given | ({"train.target": target} if target else {}) | (more or {})),
        }

    for step in range(first, steps + 1):
        trace = f"{chance.getrandbits(128):032x}"
        times = [{name: s * chance.gauss(1, noise) for name, s in phases(step, rank).items()} for rank in range(ranks)]
        longest = max(sum(own.values()) for own in times)
        root = span("step", "", now, longest, step)
        for rank, own in enumerate(times):
            given = (attributes(step, rank) if attributes else None) or {}
            spans, at = [span(f"rank {rank}", root["spanId"], now, longest, step, given.get("rank"))], now
            for name, seconds in [*own.items(), ("wait gradients", longest - sum(own.values()))]:
                if name != NO_SPAN:
                    spans.append(span(name, spans[0]["spanId"], at, seconds, step, given.get(name)))
                at += int(seconds * 1e9)
            process = pairs({"train.run.id": run_id, "train.rank": rank, "train.world_size": ranks} | resource(rank))
            yield {
                "resourceSpans": [
                    {"resource": {"attributes": process}, "scopeSpans": [{"spans": spans + [root] * (rank == 0)}]}
                ]
            }
        now += int(longest * 1e9)


def write(path, *arguments, **options):
    with open(path, "w") as file:
        file.writelines(json.dumps(request) + "\n" for request in requests(*arguments, **options))
    return path
