"""Opens a run as a report sees it: with the other launches of its job, and the steps that were asked for."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from otel_train import settings
from otel_train.analysis.model.job import chain
from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.model.step_history import StepHistory
from otel_train.analysis.reading import files as finding
from otel_train.analysis.reading import run_folders
from otel_train.analysis.reading.files import Files
from otel_train.analysis.reading.load import load
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.run_folders import RunFolder
from otel_train.analysis.reading.trainings import narrowed
from otel_train.record import layout, state


@dataclass(frozen=True)
class Choice:
    """The training and the step numbers that were asked for. None leaves a choice open."""

    training: int | None = None
    first: int | None = None
    last: int | None = None
    every_step: bool = True  # Otherwise the older steps of a long history may be thinned, unless numbers are chosen.

    def needs(self, files: Files) -> Files:
        """Return the files that must be read. With nothing chosen, a long run's latest spans will do."""
        return finding.latest(files) if (self.training, self.first, self.last) == (None, None, None) else files


def files_of(paths: Sequence[Path], wanted: str | None = None) -> Files:
    """Return the files at these paths, or of the newest run in OTEL_TRAIN_DIR.

    A path may also be a run's name there, its id, or the start of its id. So may `wanted`, among the paths' runs.
    """
    return finding.find([_located(path) for path in paths] or [_root()], wanted)


def runs_of(paths: Sequence[Path], *, is_strict: bool = False) -> list[RunFolder]:
    """Return the runs in these folders, or in OTEL_TRAIN_DIR, and those that the other paths stand for there.

    A name or the start of an id may stand for several runs, unless that `is_strict`.
    """
    found: list[RunFolder] = [] if paths else run_folders.runs_in(_root())
    for path in paths:
        runs = run_folders.runs_in(_located(path)) if is_strict else run_folders.runs_in(path) or named_by(path)
        if not runs and not path.is_dir():
            raise RecordError(f"{path} is no folder of runs, and no run in {_root()} goes by that.")
        found += runs
    return list({run.path.resolve(): run for run in found if run.is_ours}.values())


def named_by(path: Path) -> list[RunFolder]:
    """Return the runs in OTEL_TRAIN_DIR that have this path as their name, their id or the start of their id."""
    root = settings.load().dir
    return run_folders.matching_folders(str(path), run_folders.runs_in(root)) if root else []


def _root() -> Path:
    if (root := settings.load().dir) is None:
        raise RecordError("OTEL_TRAIN_DIR is off, so name a run folder or a Collector's file.")
    return root


def _located(path: Path) -> Path:
    """Return the path, or the folder of the run that it stands for.

    A trainer's output folder often has the run's name, so a folder with no run in it gives way.
    """
    root = settings.load().dir
    if root is None or (os.path.exists(path) and not path.is_dir()) or run_folders.runs_in(path):
        return path
    runs = run_folders.runs_in(root)
    if path.is_dir():
        runs = [run for run in runs if str(path) in (run.id, run.name)]
    if (run := run_folders.pick_folder(str(path), runs)) is not None:
        return run.path
    if runs and not os.path.exists(path) and not os.path.exists(root / path):
        raise RecordError(
            f"There is no {path}, and no run in {root} has that as its name or the start of its id. "
            "`otel-train list` shows them."
        )
    return path if os.path.exists(path) or not os.path.exists(root / path) else root / path


def open_run(files: Files, choice: Choice, advance: Callable[[int], None] = lambda size: None) -> RecordedRun:
    run = load(files, advance, thins=(choice.every_step, choice.first, choice.last) == (False, None, None))
    if files.folders and any(attempt.output for attempt in run.attempts):
        run.relatives += _relatives(run, files.folders[0])
    _choose(run, choice)
    return run


def _relatives(run: RecordedRun, folder: Path) -> list[RecordedRun]:
    """Return the other runs of the same job. Those beside this one are picked by their state files, and then read."""
    known = {run.id, *(other.id for other in run.relatives)}
    candidates = []
    for path in folder.absolute().parent.glob(f"*/rank-0.*{layout.STATE}"):
        with contextlib.suppress(OSError, ValueError):
            if (found := state.read(path)).output and found.process.run not in known:
                candidates.append(StepHistory(found.process, state=found, output=found.output))
    paths = [
        attempt.state.path
        for attempt in chain(run.attempts, candidates)
        if attempt.process.run not in known and attempt.state
    ]
    relatives = []
    for other in dict.fromkeys(path.parent for path in paths if path):
        try:
            theirs = finding.find([other])
            relatives.append(load(finding.latest(theirs), thins=True).as_relative())
        except RecordError as error:
            run.notes.append(f"Another launch of this job is left out: {error}")
    return relatives


def files_of_job(run: RecordedRun, files: Files) -> list[Files]:
    """Return the files of each run of the job, oldest first. Those of `run` itself are the ones that are given."""
    folders = {a.process.run: a.state.path.parent for a in run.job.attempts if a.state and a.state.path}
    return [
        files if one == run.id else finding.find([folders[one]]) if one in folders else replace(files, run_id=one)
        for one in dict.fromkeys([*(attempt.process.run for attempt in run.job.attempts), run.id])
    ]


def _choose(run: RecordedRun, choice: Choice) -> None:
    trainings = run.trainings
    if choice.training is not None:
        if not 1 <= choice.training <= len(trainings):
            raise RecordError(f"Run {run.id} has {len(trainings)} training(s), and so no training {choice.training}.")
        run.chosen = trainings[choice.training - 1]
        trainings = [run.chosen]
    if choice.first is None and choice.last is None:
        return
    first, last = (-(2**62) if choice.first is None else choice.first), (2**62 if choice.last is None else choice.last)
    for index, training in reversed(list(enumerate(run.trainings))):
        if any(training is one for one in trainings) and any(first <= step.number <= last for step in training.steps):
            run.chosen = run.trainings[index] = narrowed(training, lambda n: (n >= first) & (n <= last))
            return
    numbers = [step.number for training in trainings for step in training.steps]
    has = f"It has the spans of steps {min(numbers)} to {max(numbers)}." if numbers else "It has no steps."
    raise RecordError(f"No step of run {run.id} is in that range. {has}")
