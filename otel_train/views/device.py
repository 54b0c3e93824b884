"""The report's words and tables on the device, the modules and the collectives."""

from collections.abc import Iterator

from otel_train import names
from otel_train.analysis.diagnosis.explainers import throttling
from otel_train.analysis.diagnosis.finding import duration, size
from otel_train.analysis.report import Report
from otel_train.views.tables import Table, amount, percent

_MAX_MODULES = 10
_MAX_COLLECTIVES = 8
_LEAST_MODULE_SHARE = 0.005
_LEAST_NAMED = 0.03  # Of a step.


def lines(report: Report) -> Iterator[str]:
    """Yield the sentences on the device that go near the top."""
    device = report.device
    if (share := device.host_bound_share) is not None:
        largest = [one for one in device.host_bound_phases[:3] if one.share >= _LEAST_NAMED]
        where = ", ".join(f"{names.span_name(one.phase, one.target)} {one.share:.0%}" for one in largest)
        at_most = f"at most {share:.0%}" if share >= 0.01 else "under 1%"
        line = f"The device waits for the host for {at_most} of a step{f' ({where})' if where else ''}."
        if any(one.phase == names.GENERATE for one in largest):
            line += " In generation the true figure may be far lower."
        yield line
    readings = [] if device.utilization is None else [f"{device.utilization:.0%} utilisation"]
    readings += [] if device.power_watts is None else [f"{device.power_watts:,.0f} W"]
    if reasons := [reason for reason, often in device.throttled.items() if often >= 0.1]:
        readings.append(f"throttling by {throttling.in_words(reasons)}")
    if readings:
        yield f"NVML shows {', '.join(readings)}."


def tables(report: Report) -> Iterator[Table]:
    if report.modules:
        yield _module_table(report)
    if report.collectives:
        rows = [
            [
                one.name,
                amount(one.calls),
                "" if one.bytes is None else size(one.bytes),
                "" if one.seconds is None else duration(one.seconds),
                "" if one.bus_bytes_per_second is None else f"{size(one.bus_bytes_per_second)}/s",
            ]
            for one in report.collectives[:_MAX_COLLECTIVES]
        ]
        header = ["collective", "calls", "bytes", "waited", "bus bandwidth"]
        yield Table(
            "Collectives in a step, on the rank that waits least", header, rows, key="collectives"
        ).without_empty_columns()


def class_in_words(name: str, inside: str | None) -> str:
    return name if inside in (None, names.OUTSIDE_MODULES) else f"{name}, in {inside}"


def _module_table(report: Report) -> Table:
    shown = [one for one in report.modules[:_MAX_MODULES] if one.share >= _LEAST_MODULE_SHARE] or report.modules[:1]
    rows = [
        [
            class_in_words(one.name, one.inside),
            percent(one.share),
            amount(one.calls) if one.calls else "",
            *(duration(s) if s else "" for s in (one.forward_seconds, one.backward_seconds, one.recompute_seconds)),
        ]
        for one in shown
    ]
    header = ["class", "share", "calls", "forward", "backward", "recomputed"]
    title = "Inside the model: each class's self time in a step"
    return Table(title, header, rows, [one.share for one in shown], "modules").without_empty_columns()


def facts(report: Report) -> Iterator[str]:
    if seconds := sum(one.recompute_seconds for one in report.modules):
        totals = [one.forward_seconds + one.backward_seconds + one.recompute_seconds for one in report.modules]
        share = seconds * sum(one.share for one in report.modules) / sum(totals)
        yield (
            f"Gradient checkpointing costs {duration(seconds)} ({share:.0%}) a step, for the forward passes that it "
            "runs again. Turn it off if the activations fit in memory."
        )
