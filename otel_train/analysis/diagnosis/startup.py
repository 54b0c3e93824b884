"""Names the largest stage of a long start-up, and the rank that is at work in one that is still going on."""

from collections.abc import Iterator
from dataclasses import replace

from otel_train import names
from otel_train.analysis.diagnosis.finding import Finding, duration, of_the_job
from otel_train.analysis.model.job import STARTUP
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.model.startup import StageTime, of_ranks, stages_of
from otel_train.analysis.model.step_history import StepHistory
from otel_train.passive import LIBRARIES
from otel_train.record.blame import DOING, find_hang, is_waiting, open_part, still_at_work, who_works

_MIN_SHARE = 0.2  # Of the job.
_LONG_FUNCTION = 2.0  # Seconds, in a function of the user's.
_LONG_STAGE = 3.0
_LONG_START = 60.0  # Seconds, in all. Every job starts Python and imports its libraries.
_ORDINARY = (names.LAUNCHER, names.BEFORE_TRACING, names.IMPORTS)
_USUAL_CALLS = set(LIBRARIES) - {"datasets"}  # Preparing data is the job's own choice.
_FRESH = 5.0  # Seconds since a sign of progress, up to which a rank is said to be at work.

_ON_IMPORTS = "Imports are slow from a network disk, or without compiled bytecode. Use a local environment."
_ON_LINKS = "No rank was late, so check the network between the nodes, and the interface that NCCL or gloo has chosen."
_ADVICE = {
    names.LAUNCHER: f"It imports torch, and waits for the other nodes' launchers. {_ON_IMPORTS}",
    names.BEFORE_TRACING: f"That is all that ran before the first import of a training library. {_ON_IMPORTS}",
    names.IMPORTS: _ON_IMPORTS,
    names.RENDEZVOUS: _ON_LINKS,
    names.FIRST_COLLECTIVE: _ON_LINKS,
    names.DOWNLOAD: "Download ahead of the job, and keep HF_HOME on a disk that outlasts it.",
    names.LOAD_MODEL: "Keep the weights on a local disk, as safetensors and in the dtype that you train in.",
    names.LOAD_CHECKPOINT: "Read it from a local disk, or let each rank read only its own shard.",
    names.PREPARE_DATA: "Give datasets.map batched=True or num_proc, or prepare the data beforehand and save it.",
}
_ON_LENGTHS = "It reads every row to find its length. Give it a column of lengths, or do not group by length."
_ON_A_FUNCTION = "Do it once, ahead of the job, and keep the result."


def find(run: RecordedRun) -> Iterator[tuple[Finding, float]]:
    """Yield a finding at most, with the seconds of the job that it stands for."""
    if (finding := _under_way(run)) is not None:
        yield finding, 0.0
    elif run.steps and run.job.has_start and run.job.seconds[STARTUP] >= _MIN_SHARE * run.job.wall_seconds:
        yield from _largest_stage(run)


def _under_way(run: RecordedRun) -> Finding | None:
    states = [state for state in run.states if state.alive]
    working = still_at_work(states)
    if working is None or not working.is_starting or working.idle_seconds > _FRESH or find_hang(states):
        return None
    part = open_part(working.open)
    stage = part.target if part and part.phase == names.STARTUP and part.target else names.OTHER_STAGE
    history = next((one for one in run.launch.histories if one.state is working), None)
    so_far = next((one for one in (stages_of(history) if history else ()) if one.stage == stage), None)
    if so_far is not None and so_far.cause is not None and stage != names.OTHER_STAGE:
        working = replace(working, code=so_far.cause.code)  # Its samples say more than its last position does.
    if stage == names.OTHER_STAGE and not any(map(is_waiting, states)):
        return None
    summary = f"The job is not hung. {who_works(working, states)}"
    advice = _ADVICE.get(stage, "The other ranks' devices are idle meanwhile.")
    return Finding("startup", summary, advice, rank=working.rank, phase=names.STARTUP, target=stage, code=working.code)


def _largest_stage(run: RecordedRun) -> Iterator[tuple[Finding, float]]:
    job = run.job
    total, launches = job.seconds[STARTUP], len(job.attempts)
    is_long = total >= _LONG_START * launches
    summary = f"{of_the_job(total, job.wall_seconds)} went by before a first step"
    summary += f", over {launches} starts" if launches > 1 else ""
    ranks = [rank for attempt in run.launch.attempts for rank in of_ranks(run.launch.histories, attempt)]
    # Waiting is another rank's doing, unless all ranks are known and even the last to arrive has waited.
    has_all = len(ranks) == run.launch.world_size * len(run.launch.attempts)
    candidates = [
        (history, one)
        for history, stages in ranks
        for one in stages
        if _stands_out(one, job.wall_seconds / launches, is_long=is_long)
        and (one.stage not in names.WAITING_STAGES or (has_all and _least(one, ranks) >= one.seconds / 2))
    ]
    if not candidates:
        if is_long:
            yield Finding("startup", f"{summary}.", "Train for longer in each launch, or prepare more ahead."), total
        return
    history, largest = max(candidates, key=lambda pair: pair[1].seconds)
    others = [stages for other, stages in ranks if other.process != history.process]
    is_alone = bool(others) and all(_seconds_like(largest, stages) < largest.seconds / 2 for stages in others)
    rank = history.process.rank if is_alone else None
    # The total is of all the job's starts, so the stage's figure must be too.
    starts = [of_ranks(one.histories, attempt) for _, one in run.job_launches for attempt in one.attempts]
    saved = sum(max((_seconds_like(largest, stages) for _, stages in start), default=0.0) for start in starts)
    saved = min(saved, total) if launches > 1 else largest.seconds
    summary += f", with {duration(saved)}{'' if rank is None else f' on rank {rank}'} {_in_words(largest)}."
    if is_alone and all(_waiting(stages) >= largest.seconds / 2 for stages in others):
        summary += " The other ranks only waited for it."
    code = largest.cause.code if largest.cause else None
    phase, target = (None, None) if largest.stage == names.OTHER_STAGE else (names.STARTUP, largest.stage)
    finding = Finding("startup", summary, _advice(largest), rank=rank, phase=phase, target=target, code=code)
    yield finding, min(saved, total)


def _stands_out(one: StageTime, wall_seconds: float, *, is_long: bool) -> bool:
    """Return whether the stage is worth a finding. The bar is lowest for what the user has written."""
    if one.stage == names.WAIT or (one.stage == names.OTHER_STAGE and one.cause is None):
        return False
    if is_long or one.stage in _ORDINARY:
        return is_long and one.seconds >= 0.1 * wall_seconds
    cause = one.cause
    is_own = cause is not None and cause.is_users and cause.call.partition(".")[0] not in _USUAL_CALLS
    is_usual = cause is not None and not is_own and (cause.is_users or cause.package in ("ray", "torch"))
    if is_usual and one.stage == names.OTHER_STAGE:
        return False  # Every job builds its model, and starts what it runs on.
    least, share = (_LONG_FUNCTION, 0.1) if is_own else (_LONG_STAGE, _MIN_SHARE)
    return one.seconds >= max(least, share * wall_seconds)


def _seconds_like(one: StageTime, stages: list[StageTime]) -> float:
    """Return the seconds that the same stage, or the same function outside any, has taken in another start-up."""

    def key(time: StageTime) -> object:
        return time.cause.key if time.stage == names.OTHER_STAGE and time.cause else time.stage

    return sum(other.seconds for other in stages if key(other) == key(one))


def _least(one: StageTime, ranks: list[tuple[StepHistory, list[StageTime]]]) -> float:
    return min(_seconds_like(one, stages) for _, stages in ranks)


def _waiting(stages: list[StageTime]) -> float:
    return sum(one.seconds for one in stages if one.stage in names.WAITING_STAGES)


def _in_words(one: StageTime) -> str:
    if one.stage not in DOING:
        return f"in {one.cause or one.stage}"
    is_named = one.cause is not None and one.cause.call.rpartition(".")[2] == one.call.rpartition(".")[2]
    call = f" with `{one.call}`" if one.call and not is_named else ""
    return f"spent {DOING[one.stage]}{call}{f', in {one.cause}' if one.cause else ''}"


def _advice(one: StageTime) -> str:
    frames = (frame for stack in (one.cause.stacks if one.cause else ()) for frame in stack.frames)
    if any("LengthGroupedSampler" in frame.function for frame in frames):
        return _ON_LENGTHS
    return _ADVICE.get(one.stage, _ON_A_FUNCTION)
