"""The report's table and sentences on a device's memory."""

from collections.abc import Iterator

from otel_train.analysis.memory import MemoryFigures
from otel_train.analysis.report import Report
from otel_train.record.memory import KINDS
from otel_train.record.memory_words import KIND_NAMES, OUTSIDE, in_units
from otel_train.views.tables import Table, percent

_LEAST_SHARE = 0.0005


def tables(report: Report) -> Iterator[Table]:
    if (memory := report.memory) is None or not (whole := memory.limit_bytes or memory.allocated_bytes):
        return
    parts = sorted(((KIND_NAMES[kind], memory.by_kind[kind]) for kind in KINDS), key=lambda part: -part[1])
    parts += [("fragmented", memory.fragmented_bytes or 0), (OUTSIDE, memory.other_processes_bytes or 0)]
    free = max(whole - sum(size for _, size in parts), 0)
    shown = [(name, size) for name, size in parts if size >= _LEAST_SHARE * whole]
    rows = [
        [name, percent(size / whole), in_units(size)] for name, size in (*shown, *([("free", free)] if free else ()))
    ]
    yield Table(
        _title(memory, report, whole), ["held by", "share", "size"], rows, [size / whole for _, size in shown], "memory"
    )


def _title(memory: MemoryFigures, report: Report, whole: int) -> str:
    when = "at the error" if memory.at == "error" else f"at the peak of step {memory.step}, in {memory.phase}"
    rank = f", on rank {memory.rank}" if report.ranks > 1 else ""
    return f"{'Tensors on the host' if memory.on_host else 'Device memory'} {when}{rank}: {in_units(whole)}"


def facts(report: Report) -> Iterator[str]:
    memory = report.memory
    if memory is None or memory.highest_bytes is None:
        if report.peak_memory_bytes:
            whose = "host" if report.device_type == "cpu" else "device"
            yield f"Peak {whose} memory: {report.peak_memory_bytes / 2**30:,.2f} GiB."
        return
    headroom = "" if memory.headroom_bytes is None else f", which leaves {in_units(memory.headroom_bytes)}"
    yield f"The highest peak of device memory in a step is {in_units(memory.highest_bytes)}{headroom}."
    if memory.larger_batch and memory.larger_batch_bytes:
        needs = in_units(memory.larger_batch_bytes)
        yield f"A micro-batch of {memory.larger_batch:,} in place of {memory.batch:,} would need up to {needs}."
    if needed := memory.without_checkpointing_bytes:
        fits = needed <= 0.9 * (memory.highest_bytes + (memory.headroom_bytes or 0))
        verdict = "which fits" if fits else "which may not fit"
        yield f"Without gradient checkpointing, a step would need about {in_units(needed)}, {verdict}."
