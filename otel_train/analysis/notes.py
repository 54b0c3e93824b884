"""What a report's reader must know about its figures: why one is absent, and what was lost."""

from collections.abc import Iterator
from itertools import islice, starmap
from statistics import median

from otel_train import names, supported
from otel_train.analysis.diagnosis.finding import count, duration
from otel_train.analysis.model.ledger import sees_waits
from otel_train.analysis.model.modules import why_not_timed
from otel_train.analysis.model.run import RecordedRun
from otel_train.phases import phase_named
from otel_train.record.blame import in_words, ranks_in_words
from otel_train.record.state import FAILED
from otel_train.record.summary import Work

_MAX_LAUNCHES = 8
_MAX_REASONS = 4
_COSTLY = 0.05
_LARGE = 0.15  # Of a step.
_THIN = 0.8  # Of a part, that its samples stand for.


def notes(run: RecordedRun, main: RecordedRun, total: Work, overhead: float | None) -> Iterator[str]:
    """Yield the report's notes. `main` is the view of the role that trains."""
    yield from run.notes
    yield from _launches(run)
    yield from _coverage(run)
    yield from _libraries(run)
    yield from _ranks(main)
    yield from _thin_samples(main)
    yield from _modules(main)
    yield from _absent_figures(main, total)
    yield from _cost(run, overhead)
    yield from _losses(run)


def _launches(run: RecordedRun) -> Iterator[str]:
    if len(run.launches) < 2:
        return
    number = next(number for number, launch in enumerate(run.launches, 1) if launch is run.launch)
    yield f"{len(run.launches)} launches share this run id. They are not pooled: the figures are of launch {number}."
    for number, launch in list(enumerate(run.launches, 1))[-_MAX_LAUNCHES:]:
        steady = [step for training in run.trainings if training.launch is launch for step in training.steady]
        pace = f", with a median of {duration(median(step.seconds for step in steady))}" if steady else ""
        yield f"Launch {number} ({launch.id}) has {count(len(launch.steps), 'step')}{pace}."


def _missing_ranks(run: RecordedRun) -> Iterator[str]:
    size = max((process.world_size for process in run.processes if process.group), default=run.launch.world_size)
    present = {process.rank for process in run.processes if process.rank < size}
    if run.role is not None and not any(process.group for process in run.processes):
        return  # The other ranks have other roles.
    if present and (missing := size - len(present)):
        first = islice((rank for rank in range(size) if rank not in present), 4)
        which = ranks_in_words(first) if missing <= 4 else f"{missing} ranks"
        yield f"There is no record of {which} of {size}. Figures cover the others."


def _coverage(run: RecordedRun) -> Iterator[str]:
    if why := run.launch.stacks_off:
        yield f"No stacks were sampled, so no function is named: {why}."
    if silent := [state for state in run.states if state.path and state.alive is None]:
        yield (
            f"It is not known what became of {ranks_in_words({state.rank for state in silent})}. This is a copy or "
            "another node's record, which shows no end and no recent heartbeat."
        )
    if not run.steps:
        yield "No step has ended in this run."
    elif run.steady and all(step.warm_up for step in run.steady):
        yield "There are only warm-up steps, so these figures are not typical."
    if summarised := sum(int(attempt.counts[: attempt.summarised].sum()) for attempt in run.measured.attempts):
        yield (
            f"The first {count(summarised, 'step')} are known from the history. They count towards the job's time, "
            "trends and slow steps, and not the tables."
        )
    if profiled := sum(step.profiled for step in run.steps):
        what = "The profiler" if run.profiles else "Counting operators, or the profiler,"
        yield f"{what} touched {count(profiled, 'step')}, which the statistics leave out."
    for part, errors in sorted(run.errors.items(), key=lambda item: item[0].name):
        if phase_named(part.phase).may_overlap:
            yield f"The {in_words(part)} raised {count(errors, 'time')}."
    has_failed = any(state.exit == FAILED for state in run.states) or any(step.failed for step in run.steps[-1:])
    if run.out_of_memory and not has_failed:
        yield "The program caught an out-of-memory error and went on. The span that failed has an account of it."


def _libraries(run: RecordedRun) -> Iterator[str]:
    if caveats := list(filter(None, starmap(supported.caveat, run.launch.libraries.items()))):
        yield " ".join(caveats)
    if missing := run.measured.facts.listed(names.MISSING):
        yield (
            f"This version of a library has no {', '.join(missing[:_MAX_REASONS])}, so a span is missing. Its time "
            "falls to the phase around it."
        )
    if unused := run.measured.facts.listed(names.UNUSED):
        yield (
            f"The trainer did not call {' or '.join(unused[:_MAX_REASONS])}, so some spans are missing. Their time "
            "falls to the phase around them."
        )


def _ranks(run: RecordedRun) -> Iterator[str]:
    yield from _missing_ranks(run)
    ranks = run.rank_steps
    if blind := sum(not rank.sees_waits for rank in ranks):
        which = "every step" if blind == len(ranks) else f"{count(blind, 'step')} with no device times"
        yield (
            f"The host's clock timed {which}. It books queued work and waiting to whichever phase blocks next, "
            "so stragglers, communication and slow phases were not checked there."
        )
    if hidden := sorted({in_words(part) for rank in ranks for part in rank.hidden_waits}):
        yield (
            f"Self time in {', '.join(hidden)} includes waiting, for collectives on another stream, so stragglers "
            "were not checked there."
        )
    elif len(run.processes) > 1 and not blind and not sees_waits(run) and run.steady:
        yield "The missing span may be a wait, so stragglers were not checked."


def _thin_samples(run: RecordedRun) -> Iterator[str]:
    """Yield a note for the large parts whose functions' times fall well short, for want of samples."""
    stack_profile = run.stack_profile
    large = [
        part for part, spent in stack_profile.spent.items() if spent >= _LARGE * run.step_seconds * stack_profile.steps
    ]
    thin = [
        part for part in large if stack_profile.coverage(part) < _THIN and any(stack_profile.seconds(part).values())
    ]
    if thin:
        covered = " and ".join(f"{stack_profile.coverage(part):.0%} of {in_words(part)}" for part in thin)
        yield f"Samples stand for only {covered}, so the functions there may have taken longer than is shown."


def _modules(run: RecordedRun) -> Iterator[str]:
    if not run.modules and (why := why_not_timed(run.rank_steps)):
        yield f"Modules were not timed: {why}."
    if compiled := list(dict.fromkeys(f"`{row.name}`" for row in run.modules if row.is_compiled)):
        yield f"Compiled code is timed as a whole, so no class is seen inside {', '.join(compiled[:_MAX_REASONS])}."


def _absent_figures(run: RecordedRun, total: Work) -> Iterator[str]:
    reasons = {reason for step in run.steady if step.facts for reason in step.facts.uncountable}
    if run.by_operators and total.has_flops:
        without = sum(any(map(run.skips_flops_of, step.ranks.values())) for step in run.steady)
        rest = f" The rates leave out {count(without, 'step')} of other shapes." if without else ""
        yield f"FLOPs are from the operators of an early step with the same shapes, so padding counts as work.{rest}"
    else:
        for reason in sorted(reasons)[:_MAX_REASONS]:
            yield f"Some FLOPs are absent: {reason}. Set train.flops on a span to give your own."
    if total.flops and total.uncounted and not reasons:
        yield "The whole step has no FLOP/s: some ranks' work could not be counted."
    if run.steady and not total.flops and not reasons:
        yield "There are no FLOPs: no model was seen. Set train.flops on a span to give your own."
    device = run.launch.device_name or run.launch.device_type or "this device"
    if total.without_peak:
        yield f"There is no MFU: the peak of {device} in this dtype is not known. Set OTEL_TRAIN_PEAK_TFLOPS."
    generated = run.work(names.GENERATE)
    if run.measured.facts.remote:
        yield "Generation ran on a server, so it has no MFU or bandwidth, and is not in the step's FLOP/s."
    elif generated.bytes and not generated.bytes_at_peak:
        yield f"The memory bandwidth of {device} is not known. Set OTEL_TRAIN_PEAK_GB_PER_SECOND."
    elif generated.flops and not generated.bytes:
        yield "There is no bandwidth: what decoding reads is not known for this model or batch."


def _cost(run: RecordedRun, overhead: float | None) -> Iterator[str]:
    if undetailed := run.measured.count_without_detail:
        steps = run.measured.step_count
        yield (
            f"{steps - undetailed:,} of {count(steps, 'step')} had detail, to keep within OTEL_TRAIN_BUDGET. All are "
            "counted and timed. Phases, rates and stacks are from those with detail."
        )
    elif overhead is not None and overhead > _COSTLY and not run.launch.has_budget and len(run.steady) >= 10:
        yield f"Tracing cost {overhead:.0%} of the step time. OTEL_TRAIN_BUDGET=2% keeps detail for only some steps."


def _losses(run: RecordedRun) -> Iterator[str]:
    if run.dropped:
        yield f"{count(run.dropped, 'span')} went over the limit for one step. Their time is their parents'."
    if lost := sum(losses.unrecorded for losses in run.losses):
        yield f"{count(lost, 'span')} could not be written to this record."
    if unwritten := sum(state.unwritten for state in run.states):
        yield f"The last steps were lost with the process, which ended with {count(unwritten, 'span')} still to write."
    if unsent := sum(losses.unsent for losses in run.losses):
        yield f"{count(unsent, 'span')} did not reach the OTLP endpoint. `otel-train push` delivers them."
    if points := sum(losses.unsent_points for losses in run.losses):
        yield f"{count(points, 'metric point')} did not reach the OTLP endpoint."
