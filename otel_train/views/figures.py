"""Figures and table rows in words, shared by the terminal and the HTML report. A blank is unknown."""

import heapq
import os
from collections.abc import Iterator

from otel_train import names
from otel_train.analysis.diagnosis.checks.stops import LaunchEnding
from otel_train.analysis.diagnosis.finding import FAULTS, Finding, count, duration
from otel_train.analysis.report import PhaseRow, Rates, Report
from otel_train.record.blame import place
from otel_train.record.breakdown import Part
from otel_train.views import device, memory, rewards
from otel_train.views.ledger import ACCOUNTS
from otel_train.views.tables import Table, amount, percent, teraflops

_MAX_ROWS = 40
_MAX_FUNCTIONS = 8
_MAX_TRAININGS = 12
_LEAST_STAGE = 0.01  # Of a start-up.
_STOPPED = {
    "crash": "crashed",
    "killed": "was killed",
    "hang": "hung",
    "interrupted": "was ended while it was stuck",
    "keyboard": "was interrupted from the keyboard",
}


def headline(report: Report) -> str:
    device = f" on {report.device_name or report.device_type}" if report.device_type else ""
    timing = f", {' and '.join(report.timing)} timing" if report.timing else ""
    running = ", still running" if report.live else ""
    launches = f" in {report.launches} launches" if report.launches > 1 else ""
    ranks = count(len(report.roles), "role") if report.roles else count(report.ranks, "rank")
    stages = f" in {len(report.pipeline_stages)} pipeline stages" if report.pipeline_stages else ""
    name = f"{report.run_name}, " if report.run_name else ""
    return f"{name}{count(report.steps, 'step')}{launches}, {ranks}{stages}{device}{timing}{running}"


def job_lines(report: Report) -> Iterator[str]:
    job = report.job
    if job.goodput is not None:
        since = "" if "startup" in job.seconds else " from its first step"
        launches = f", in {job.launches} launches" if job.launches > 1 else ""
        shares = sorted(job.seconds.items(), key=lambda item: (item[0] != "useful", -item[1]))
        parts = [
            f"{ACCOUNTS.get(key, key)} {duration(seconds)} ({seconds / job.wall_seconds:.0%})"
            for key, seconds in shares
            if key == "useful" or seconds >= 0.005 * job.wall_seconds
        ]
        yield f"The job's {duration(job.wall_seconds)}{since}{launches}: {', '.join(parts)}."
    if others := [run for run in job.runs if run != report.run_id]:
        yield f"It includes the run{'s' if len(others) > 1 else ''} {', '.join(others[-_MAX_TRAININGS:])}."
    if len(job.endings) > 1:
        yield " ".join(f"{_name_of(ending, job.endings)} {_in_words(ending)}." for ending in job.endings)
    elif job.endings and job.endings[0].how == "keyboard":  # Any other ending has a finding, or needs no word.
        yield f"It {_in_words(job.endings[0])}."
    yield from device.lines(report)
    yield from rewards.model_lines(report)


def _name_of(ending: LaunchEnding, endings: list[LaunchEnding]) -> str:
    if endings[-1].number == 1:
        return f"Restart {ending.restart}" if ending.restart else "The first start"
    return f"Restart {ending.restart} of launch {ending.number}" if ending.restart else f"Launch {ending.number}"


def _in_words(ending: LaunchEnding) -> str:
    at_step = "" if ending.step is None else f" at step {ending.step}"
    if ending.how in _STOPPED:
        where = f" {place(ending.step, Part(ending.phase, ending.target))}" if ending.phase else at_step
        stuck = f", after {duration(ending.stuck_seconds)} there" if ending.stuck_seconds else ""
        return f"{_STOPPED[ending.how]}{where}{stuck}"
    if ending.how == "unknown":
        return "left no record of its end" + ("" if ending.step is None else f", after step {ending.step}")
    return f"{'finished' if ending.how == 'finished' else 'is running'}{at_step}"


def all_clear(report: Report) -> str | None:
    """Return the sentence for a run with no fault, which lists only what was checked. Otherwise return None.

    A job of several ranks that could not be compared gets none, and a note that says why.
    """
    if not report.steps or any(finding.kind in FAULTS or finding.stuck_seconds for finding in report.findings):
        return None
    if report.ranks > 1 and not report.stragglers_checked and len(report.pipeline_stages) < report.ranks:
        return None
    is_late = any(finding.rank is not None and finding.seconds for finding in report.findings)
    checked = "No straggler, hang" if report.stragglers_checked and not is_late else "No hang"
    if any(ending.how == "unknown" for ending in report.job.endings):
        return f"{checked} or error. The record does not say how it ended, so a kill would not show."
    return f"{checked} or crash{' so far' if report.live else ''}."


def price(finding: Finding) -> str:
    """Return the sentence on what a fix would gain, or nothing where that is unknown or too small to show."""
    is_ceiling = finding.max_speedup is not None or finding.max_step_speedup is not None
    of_job = finding.max_speedup if is_ceiling else finding.speedup
    of_step = finding.max_step_speedup if is_ceiling else finding.step_speedup
    at_most = "at most " if is_ceiling else ""
    job, step = (
        f"{at_most}{times:.{2 if times < 1.5 else 1}f}" if times and times >= 1.005 else ""
        for times in (of_job, of_step)
    )
    if job and step not in ("", job):
        return f"Without it, steps would run {step} times as fast, and the whole job {job}."
    return f"Without it, {'the job' if job else 'steps'} would run {job or step} times as fast." if job or step else ""


def training_table(report: Report) -> Table:
    entries = report.trainings
    rows = [
        [
            f"{entry.number}{' (shown)' if entry.shown else ''}",
            f"{entry.first_step} to {entry.last_step}",
            duration(entry.step_median_seconds) if entry.step_median_seconds else "",
        ]
        for entry in entries
        if entry.shown or entry.number > len(entries) - _MAX_TRAININGS
    ]
    return Table(
        f"{count(len(entries), 'training')}: choose one with --training", ["training", "steps", "median"], rows
    )


def _rates(rates: Rates) -> list[str]:
    return [amount(rates.tokens_per_second), teraflops(rates.flops_per_second), percent(rates.mfu)]


def phase_tables(report: Report) -> Iterator[Table]:
    """Yield a table of phases for each role, except one that does next to nothing."""
    if not report.roles:
        yield from [_whole_step_table(report)] if report.phases else []
    for role in report.roles:
        if role.idle_share < 0.99 and (phases := [phase for phase in report.phases if phase.role == role.name]):
            title = f"Where a step goes in role {role.name}, on one process"
            title += f" of {role.processes:,}" if role.processes > 1 else ""
            yield _phase_table(title, phases, least=0.002).without_empty_columns()


def _phase_table(title: str, phases: list[PhaseRow], least: float = 0.0) -> Table:
    least = max(least, sorted((phase.share for phase in phases), reverse=True)[:_MAX_ROWS][-1])
    shown = [phase for phase in phases if phase.share >= least or phase.phase == names.UNEXPLAINED]
    rows = [
        [
            ("  " if phase.inside else "") + names.span_name(phase.phase, phase.target),
            percent(phase.share),
            duration(phase.median_seconds),
            duration(phase.p95_seconds),
            amount(phase.tokens),
            *_rates(phase.rates),
        ]
        for phase in shown
    ]
    if left := len(phases) - len(rows):
        rows.append([f"({left} smaller: see --json)", *[""] * 7])
    header = ["phase", "share", "median", "p95", "tokens", "tokens/s", "TFLOP/s", "MFU"]
    return Table(title, header, rows, [0.0 if phase.inside else phase.share for phase in shown], "phases")


def _whole_step_table(report: Report) -> Table:
    times = (duration(seconds or 0) for seconds in (report.step_median_seconds, report.step_p95_seconds))
    left_out = len(report.warm_up_steps) if report.measured_steps < report.steps else 0
    title = f"Where a step goes, on one rank ({count(report.measured_steps, 'step')}"
    if report.cycle_steps > 1:
        title += f" in cycles of {report.cycle_steps}"
    if report.launches > 1:
        title += " of one launch)"
    elif len(report.trainings) > 1:
        title += " of one training)"
    else:
        title += f", after {left_out} of warm-up)" if left_out else ")"
    table = _phase_table(title, report.phases)
    table.rows.append(["whole step", "100%", *times, "", *_rates(report.rates)])
    return table.without_empty_columns()


def _function_table(report: Report) -> Table:
    largest = heapq.nlargest(_MAX_FUNCTIONS, report.functions, key=lambda function: function.share)
    rows = []
    for function in (function for function in report.functions if function in largest):
        line = f":{function.code.line}" if function.is_one_line else ""
        code = f"{function.code.function} ({os.path.basename(function.code.file)}{line})"
        name = f"{names.span_name(function.phase, function.target)}: {code}"
        library = f"{deep.function} ({os.path.basename(deep.file)})" if (deep := function.library) else ""
        rows.append(
            [
                " > ".join(filter(None, (name, function.call, library))),
                percent(function.share),
                duration(function.seconds),
                duration(function.total_seconds),
            ]
        )
    return Table(
        "Top functions, from sampled stacks",
        ["phase: function > call", "share", "a step", "in all"],
        rows,
        key="functions",
    )


def _startup_table(report: Report) -> Table:
    total = sum(entry.seconds for entry in report.startup)
    shown = [entry for entry in report.startup if entry.seconds >= _LEAST_STAGE * total]
    rows = []
    for entry in shown:
        stage, code = entry.stage.replace("_", " "), entry.code
        place = f"{code.function} ({os.path.basename(code.file)}:{code.line})" if code else None
        name = stage if place is None else place if entry.stage == names.OTHER_STAGE else f"{stage}, in {place}"
        rows.append([name, percent(entry.seconds / total), duration(entry.seconds)])
    rank = f", on rank {report.startup[0].rank}, which waited least" if report.ranks > 1 else ""
    title = f"Before the first step: {duration(total)}{rank}"
    return Table(title, ["stage", "share", "time"], rows, [entry.seconds / total for entry in shown], "startup")


def other_tables(report: Report) -> Iterator[Table]:
    yield from rewards.tables(report)
    if report.pipeline_stages:
        rows = [
            [f"{s.stage}", f"{s.ranks:,}", duration(s.own_seconds), duration(s.wait_seconds)]
            for s in report.pipeline_stages
        ]
        yield Table("Pipeline stages, a step on one rank", ["stage", "ranks", "work", "wait"], rows, key="stages")
    yield from device.tables(report)
    yield from memory.tables(report)
    if report.functions:
        yield _function_table(report)
    if report.stages:
        yield Table(
            "RLHF summary, without evaluation (TFLOP/s of one device; samples and tokens of all)",
            ["stage", "latency", "TFLOP/s", "samples/s", "tokens/s"],
            [
                [
                    s.name,
                    duration(s.seconds),
                    teraflops(s.flops_per_second),
                    amount(s.samples_per_second),
                    amount(s.tokens_per_second),
                ]
                for s in report.stages
            ],
        )
    if report.startup:
        yield _startup_table(report)
    if report.outside_steps:
        yield Table(
            "Outside any step",
            ["phase", "calls", "total", "tokens", "tokens/s", "TFLOP/s", "MFU"],
            [
                [
                    names.span_name(o.phase, o.target),
                    f"{o.calls:,}",
                    duration(o.seconds),
                    amount(o.tokens),
                    *_rates(o.rates),
                ]
                for o in report.outside_steps[:12]
            ],
        ).without_empty_columns()
    for profile in report.profiles[-2:]:
        if profile.operators:
            rows = [[o.name, f"{o.calls:,}", duration(o.seconds)] for o in profile.operators[:8]]
            yield Table(
                f"Top operators of step {profile.step}, rank {profile.rank}", ["operator", "calls", "self time"], rows
            )


def facts(report: Report) -> Iterator[str]:
    if report.phases:
        yield "Shares are of the measured steps' time, evaluation and saving included, unless said to be of the job."
    if report.roles and report.step_median_seconds:
        yield f"The median of {count(report.measured_steps, 'step')} takes {duration(report.step_median_seconds)}."
    if (speedup := report.what_if.balanced_speedup or 1) >= 1.05:
        yield f"If all ranks took the same time over their work, steps would be {speedup:.2f} times as fast."
    yield from device.facts(report)
    for phase in report.phases:
        if (rates := phase.rates).seconds_per_token:
            read = f", reading {amount(rates.bytes_per_second / 1e9)} GB/s" if rates.bytes_per_second else ""
            use = f" ({rates.bandwidth_use:.0%} of the device's bandwidth)" if rates.bandwidth_use else ""
            yield f"Decoding: {duration(rates.seconds_per_token)} a token{read}{use}."
    if report.rates.samples_per_second:
        yield f"Samples a second, on one device: {amount(report.rates.samples_per_second)}."
    if report.parameters and not (report.model and list(report.parameters) == ["policy"]):
        yield f"Parameters: {', '.join(f'{name} {amount(size)}' for name, size in report.parameters.items())}."
    yield from memory.facts(report)
    for profile in report.profiles[-8:]:
        yield f"Profile of step {profile.step}, rank {profile.rank}, for Perfetto: {profile.path}"
    if report.overhead is not None:
        yield f"Tracing cost {report.overhead:.2%} of the step time, all threads counted."
