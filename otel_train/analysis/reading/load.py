"""Builds a run from a record in one pass, holding only the spans of steps that are still incomplete."""

import contextlib
import gc
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

from otel_train import names
from otel_train.analysis.model import memory, remote_calls
from otel_train.analysis.model.run import Call, Devices, Facts, JobStep, Launch, Profile, Recompile, RecordedRun
from otel_train.analysis.model.step_history import OutsideSpan, StepHistory, first_with_spans, read_histories
from otel_train.analysis.model.unwinding import Unwinding
from otel_train.analysis.reading.files import Files
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.processes import Processes, read_states
from otel_train.analysis.reading.trainings import trainings_of
from otel_train.phases import NON_TRAINING
from otel_train.record import layout, without_detail
from otel_train.record.breakdown import Breakdown, Part, break_down, is_evaluation, part_of
from otel_train.record.history import START
from otel_train.record.process import Process
from otel_train.record.spans import Attributes, SpanData
from otel_train.record.summary import RankStep, Work, summarise
from otel_train.record.thinning import OlderSteps

_MAX_HELD_SPANS = 200_000
_MAX_UNCOUNTED = 2000  # Steps held whose rank span does not say how many spans they have.
_HISTORY_ROWS = 100_000  # Over all the processes, where a long history may be thinned.
_FEWEST_ROWS = 4000  # For one.
_MAX_CALLS = 2000  # Kept of each span that has attributes of the user's.
_NOT_THE_USERS = ("train.", "gen_ai.", "code.", "thread.", "error.")
_NOTABLE = frozenset((names.REMOTE, names.RECOMPILE_REASON, names.PARAMETERS, names.FLOPS_UNKNOWN))
_OF_RANK = frozenset(
    {names.PARAMETERS, names.FROZEN_PARAMETERS, names.TRAINED_PARAMETERS, names.MODEL_NAME, names.RUN_NAME}
    | {names.MISSING, names.UNUSED, names.OUTPUT_DIGEST, names.FLOPS_UNKNOWN}
)


def load(files: Files, advance: Callable[[int], None] = lambda size: None, *, thins: bool = False) -> RecordedRun:
    """Return the run in these files. If they hold several, it is the one asked for or else the one that ended last.

    With `thins`, a long history is cut down to a bounded number of rows.
    """
    builders: dict[str, _Builder] = {}
    processes = Processes(read_states(files).states)
    with collector_paused():
        for resource, spans in files.batches(advance):
            for process, span in zip(processes.of_spans(resource, spans), spans, strict=True):
                if process.run not in builders:
                    builders[process.run] = _Builder(process.run, thins=thins)
                builders[process.run].add(resource, process, span)
        chosen = _choose(builders, files)
        run = chosen.finish(files)
        for other in builders.values():
            if other is not chosen and other.outputs & chosen.outputs:
                run.relatives.append(other.finish(Files()).as_relative())
        return run


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would walk the growing result again and again and find nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _choose(builders: dict[str, "_Builder"], files: Files) -> "_Builder":
    run_id = files.run_id
    if not builders and files.folders and (files.folders[0] / layout.MANIFEST).exists():
        return _Builder(files.folders[0].name)  # It is in its first step, or died there.
    if not builders:
        raise RecordError(
            " ".join([f"No span in {', '.join(map(str, files.spans))} is from otel_train.", *files.notes])
        )
    if run_id and run_id not in builders:
        raise RecordError(f"There is no run {run_id} here. The runs: {', '.join(builders)}.")
    chosen = builders[run_id] if run_id else max(builders.values(), key=lambda builder: builder.latest)
    chosen.run.beside = [name for name, builder in builders.items() if builder is not chosen]
    if chosen.run.beside and not run_id:
        others = ", ".join(chosen.run.beside)
        chosen.run.notes.append(f"This is the newest of several runs. Choose another with --run: {others}.")
    return chosen


class _Held:
    """The spans so far of one rank's step."""

    __slots__ = ("expected", "process", "rank", "spans", "trace_id")

    def __init__(self, trace_id: int, process: Process) -> None:
        self.trace_id, self.process = trace_id, process
        self.expected: int | None = None  # How many there are, if the rank span has come and says so.
        self.rank: SpanData | None = None
        self.spans: dict[int, SpanData] = {}


def _under(root: SpanData, held: _Held) -> list[SpanData]:
    """Return the spans under a role span, without any that outlived an earlier one."""
    return [span for span in held.spans.values() if span.end > root.start]


def _drop_ragged_start(launch: Launch) -> None:
    """Drop the steps whose spans only some ranks still have. The step history stands in for them.

    Ranks lose their oldest spans to the size cap at different moments.
    """
    cut = [history for history in launch.histories if history.summarised and not history.serves]
    if len(cut) < 2 or len({(history.process.process_group, history.process.restart) for history in cut}) > 1:
        return
    whole = [step for step in launch.steps if all(history.process in step.ranks for history in cut)]
    if not whole or len({history.process for history in launch.histories}) < len(launch.histories):
        return
    first = min(whole, key=lambda step: step.ranks[cut[0].process].start)
    starts = {process: rank.start for process, rank in first.ranks.items()}
    launch.steps = [s for s in launch.steps if all(rank.start >= starts.get(p, 0) for p, rank in s.ranks.items())]
    for history in (history for history in launch.histories if history.process in starts):
        history.summarised = int(history[START].searchsorted(starts[history.process] / 1e9 - 1e-5))


class _Builder:
    """Builds one run from its spans, which may come in any order."""

    def __init__(self, run_id: str, *, thins: bool = False) -> None:
        self._thins = thins
        self.run = RecordedRun(run_id)
        self.latest = 0
        self.outputs: set[str] = set()
        self._histories: dict[tuple[Process, int], StepHistory] = {}
        self._launches: dict[str, Launch] = {}
        self._steps: dict[int, JobStep] = {}
        self._held: dict[tuple[int, Process], _Held] = {}
        self._filling: _Held | None = None  # A step's spans mostly come together.
        self._uncounted: deque[_Held] = deque()
        self._held_spans = 0
        self._remote_calls: defaultdict[tuple[int, Process], dict[int, RankStep]] = defaultdict(dict)
        self._described: set[Process] = set()
        self._outside: set[int] = set()
        self._our_keys: set[str] = set()  # The attributes seen so far that are not the user's.
        self._ordinary_keys: set[str] = set()  # Those of them that say nothing of the run as a whole.

    def add(self, resource: Attributes, process: Process, span: SpanData) -> None:
        attributes, held = span.attributes, self._filling
        phase = attributes[names.PHASE]
        if phase == names.ROOT and not span.parent_id:
            return
        if span.error is not None and names.MEMORY_ACCOUNT in attributes:
            memory.note_error(self.run, process, span)
        if names.OF_STARTUP in attributes and phase == names.STARTUP:
            self._add_startup(process, span)
            return
        if phase == names.HANG and names.OPEN_SPANS in attributes:
            self._add_hang(process, span)
            return
        if names.STEP not in attributes:
            self._add_outside(process, span)
            self._describe(resource, process, span)
            return
        if held is None or held.trace_id != span.trace_id or held.process is not process:
            held = self._hold(span.trace_id, process)
        if held is None:
            return  # A draft, a copy, or a span that outlived its step.
        if names.CALL_COUNT in attributes and held.rank is not None:
            self._complete(held)  # A process's role spans come one after another, each before its children.
            held = self._held[span.trace_id, process] = _Held(span.trace_id, process)
        if phase == names.RANK_SPAN or names.CALL_COUNT in attributes:
            held.rank = held.rank or span
            held.expected = held.rank.attributes.get(names.SPAN_COUNT)
            self._describe(resource, process, span)
            if held.expected is None:
                self._hold_uncounted(held)
        elif span.span_id not in held.spans:
            held.spans[span.span_id] = span
            self._held_spans += 1
        if len(held.spans) == held.expected:
            self._complete(held)
        elif self._held_spans > _MAX_HELD_SPANS:
            for oldest in [held for held in self._held.values() if held.rank][: len(self._held) // 2]:
                self._complete(oldest)
            self._held_spans = 0

    def _hold(self, trace_id: int, process: Process) -> _Held | None:
        """Return where this process's spans of this step are gathered, or None if the step is complete."""
        held = self._held.get((trace_id, process))
        if held is None and not ((step := self._steps.get(trace_id)) and process in step.ranks):
            held = self._held[trace_id, process] = _Held(trace_id, process)
        self._filling = held
        return held

    def _hold_uncounted(self, held: _Held) -> None:
        self._uncounted.append(held)
        if len(self._uncounted) > _MAX_UNCOUNTED:
            oldest = self._uncounted.popleft()
            if self._held.get((oldest.trace_id, oldest.process)) is oldest:
                self._complete(oldest)

    def _launch_of(self, process: Process, time: int) -> Launch:
        if process.launch not in self._launches:
            self._launches[process.launch] = Launch(process.launch)
        launch = self._launches[process.launch]
        launch.began = min(launch.began, time)
        launch.world_size = max(launch.world_size, process.world_size)
        return launch

    def _describe(self, resource: Attributes, process: Process, span: SpanData) -> None:
        launch = self._launch_of(process, span.start)
        self.latest = max(self.latest, span.end)
        kind = span.attributes.get(names.DEVICE_TYPE)
        is_in_step = span.phase == names.RANK_SPAN or names.CALL_COUNT in span.attributes
        is_beside_a_device = bool(process.role) and kind == "cpu" and launch.device_type not in (None, "cpu")
        if (is_in_step and not is_beside_a_device) or launch.device_type is None:
            launch.device_type = kind
            launch.device_name = span.attributes.get(names.DEVICE_NAME) or resource.get(names.DEVICE_NAME)
            launch.stacks_off, launch.has_budget = resource.get(names.STACKS_OFF), names.BUDGET in resource
        if process not in self._described:
            self._described.add(process)
            versions = {key: str(v) for key, v in resource.items() if key.startswith(names.LIBRARY_PREFIX)}
            launch.libraries |= {key.removeprefix(names.LIBRARY_PREFIX): v for key, v in versions.items()}
        if type(limit := resource.get(names.HOST_MEMORY_LIMIT)) is int:
            launch.memory_limits[process.host] = limit
        if process.role and is_in_step:
            visible = str(resource.get(names.VISIBLE_DEVICES, ""))
            launch.devices[process] = Devices(str(kind or "cpu"), frozenset(visible.split(",") if visible else ()))

    def _add_startup(self, process: Process, span: SpanData) -> None:
        if span.parent_id:
            self.latest = max(self.latest, span.end)
            self._launch_of(process, span.end)
            self._history_of(process).note_startup(span)

    def _add_hang(self, process: Process, span: SpanData) -> None:
        opened = span.attributes[names.OPEN_SPANS]
        span.attributes = span.attributes | {names.OPEN_SPANS: list(map(str, opened)) if type(opened) is list else []}
        self.run.hangs.append((process, span))
        self.latest = max(self.latest, span.end)
        self._launch_of(process, span.start)
        self._history_of(process).note_hang(span.end / 1e9)

    def _add_outside(self, process: Process, span: SpanData) -> None:
        if span.phase == names.TAIL or span.span_id in self._outside:
            return
        self._outside.add(span.span_id)
        if names.STEPS_WITHOUT_DETAIL in span.attributes:
            self._history_of(process).blocks_without_detail.append(without_detail.columns_of(span))
        else:
            self.run.unwound_outside.setdefault((process, process.pid), Unwinding()).add(span)
            self.run.outside.setdefault(part_of(span), Work()).count(span)
            phase = names.EVAL if names.EVALUATION in span.attributes else span.phase
            if phase in NON_TRAINING and names.THREAD not in span.attributes:
                self._history_of(process).outside_spans.append(OutsideSpan(span.start / 1e9, span.end / 1e9, phase))

    def _history_of(self, process: Process) -> StepHistory:
        if (process, process.pid) not in self._histories:
            self._histories[process, process.pid] = StepHistory(process)
        return self._histories[process, process.pid]

    def _complete(self, held: _Held) -> None:
        key, self._filling = (held.trace_id, held.process), None
        del self._held[key]
        self._held_spans -= len(held.spans)
        if (span := held.rank) is None:
            return
        breakdown = break_down(span, held.spans.values() if span.phase == names.RANK_SPAN else _under(span, held))
        summary = summarise(held.process, span, breakdown)
        launch = self._launches[held.process.launch]
        if span.trace_id not in self._steps:
            self._steps[span.trace_id] = JobStep(summary.number, span.trace_id)
            launch.steps.append(self._steps[span.trace_id])
        if summary.remote_calls is None:
            self._steps[span.trace_id].ranks[held.process] = summary
        else:
            self._remote_calls[key].setdefault(span.span_id, summary)
        if span.error is not None:
            unwinding = Unwinding.of_step(summary.number, span, held.spans.values())
            self.run.unwound_steps[held.process, held.process.pid] = unwinding
        self._note(launch, summary, span, breakdown)
        self._note_start(held.process, span.attributes)

    def _note_start(self, process: Process, rank: Attributes) -> None:
        if names.STARTUP_STACKS in rank:
            self._history_of(process).startup_stacks = str(rank[names.STARTUP_STACKS])
        if names.OUTPUT_DIGEST in rank:
            self._history_of(process).output = output = str(rank[names.OUTPUT_DIGEST])
            self.outputs.add(output)

    def _note(self, launch: Launch, step: RankStep, rank: SpanData, breakdown: Breakdown) -> None:
        """Keep what a step tells of the run as a whole."""
        job_step = self._steps[rank.trace_id]
        for span, part in breakdown.booked:
            given = span.attributes
            if span.error is None and self._ordinary_keys.issuperset(given):
                continue
            if not self._our_keys.issuperset(given):
                self._keep_call(launch, span, part)
            if span.error is None and _NOTABLE.isdisjoint(given):
                continue
            facts = job_step.facts = job_step.facts or Facts()
            if names.REMOTE in given:
                facts.remote.add(part)
            if reason := given.get(names.RECOMPILE_REASON):
                function = part_of(span).target
                facts.recompiles.append(Recompile(step.number, step.process, function, str(reason), span.seconds))
            if is_evaluation(span, part):
                continue
            if span.error is not None:
                self.run.errors[part_of(span)] += 1
            if parameters := span.number(names.PARAMETERS):
                facts.parameters[part] = int(parameters)
            if span.phase == names.FORWARD and names.DTYPE in given:
                facts.dtypes.add(str(given[names.DTYPE]))
            if names.FLOPS_UNKNOWN in given:
                facts.uncountable.add(str(given[names.FLOPS_UNKNOWN]))
        if not _OF_RANK.isdisjoint(rank.attributes):
            facts = job_step.facts = job_step.facts or Facts()
            about = _OF_RANK.intersection(rank.attributes)
            if names.PARAMETERS not in facts.about:  # The first rank's settings stand for all.
                about |= {key for key in rank.attributes if key.startswith(names.CONFIG_PREFIX)}
            facts.about |= {key: rank.attributes[key] for key in sorted(about)}
            if not facts.uncountable and (reason := rank.attributes.get(names.FLOPS_UNKNOWN)):
                facts.uncountable.add(str(reason))
        if path := rank.attributes.get(names.PROFILE_PATH):
            operators = rank.attributes.get(names.PROFILE_OPERATORS, [])
            self.run.profiles.append(Profile(step.number, step.process, str(path), operators))
        self.run.dropped += int(rank.number(names.DROPPED_SPANS) or 0)
        launch.timings.add(str(rank.attributes.get(names.TIMING, "host")))

    def _keep_call(self, launch: Launch, span: SpanData, part: Part) -> None:
        own = {key: value for key, value in span.attributes.items() if not key.startswith(_NOT_THE_USERS)}
        self._our_keys.update(span.attributes.keys() - own.keys())
        self._ordinary_keys = self._our_keys - _NOTABLE
        if own:
            calls = launch.calls.setdefault(part, {}).setdefault(span.name, deque(maxlen=_MAX_CALLS))
            calls.append(Call(span.seconds, own, span.trace_id))

    def finish(self, files: Files) -> RecordedRun:
        for held in list(self._held.values()):
            self._complete(held)
        self._join_remote_calls()
        run, found = self.run, read_states(files, self.run.id)
        run.states, run.losses, run.stuck_on_the_dead = found.states, found.losses, found.stuck_on_the_dead
        run.profiles = list(map(files.with_its_file, run.profiles))
        run.notes = files.notes + run.notes + found.notes
        for state in run.states:
            state.process = replace(state.process, run=run.id)
            self._launch_of(state.process, state.progress_time)
        run.launches = sorted(self._launches.values(), key=lambda launch: launch.began)
        self._lay_out_histories(files)
        for launch in run.launches:
            _drop_ragged_start(launch)
        run.trainings = [training for launch in run.launches for training in trainings_of(launch)]
        return run

    def _join_remote_calls(self) -> None:
        """Work in a step whose leader left no span, as when that was killed, cannot be placed."""
        for (trace_id, process), found in self._remote_calls.items():
            step = self._steps[trace_id]
            if step.ranks:
                step.served[process] = remote_calls.joined(list(found.values()), next(iter(step.ranks.values())))
        for launch in self._launches.values():
            launch.steps = [step for step in launch.steps if step.ranks]

    def _lay_out_histories(self, files: Files) -> None:
        steps: defaultdict[tuple[Process, int], list[RankStep]] = defaultdict(list)
        for step in self._steps.values():
            for rank in step.everyone:
                steps[rank.process, rank.process.pid].append(rank)
        older: dict[tuple[Process, int], OlderSteps] = {}
        most_rows = max(_HISTORY_ROWS / max(len(files.histories), 1), _FEWEST_ROWS) if self._thins else math.inf
        for process, columns in read_histories(files.histories, self.run.notes.append):
            if process.run == self.run.id and process.launch in self._launches:
                if (key := (process, process.pid)) not in older:
                    known = self._history_of(process).blocks_without_detail
                    older[key] = OlderSteps(first_with_spans(steps[key]), known, most_rows)
                older[key].add(columns)
        for key in dict.fromkeys([*steps, *self._histories]):
            blocks = older[key].blocks if key in older else []
            self._history_of(key[0]).take(sorted(steps[key], key=lambda rank: rank.start), blocks)
        for state in self.run.states:
            history = self._history_of(state.process)
            history.state, history.output = state, state.output or history.output
        for history in self._histories.values():
            history.outside_spans.sort()
        for history in sorted(self._histories.values(), key=lambda history: history.began):
            self._launches[history.process.launch].histories.append(history)
