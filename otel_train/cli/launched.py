"""Finds the run that `watch` is to follow, which may be yet to begin."""

from pathlib import Path

from rich.console import Console

from otel_train import settings
from otel_train.analysis.reading import run_folders
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.run_folders import RunFolder
from otel_train.clock import clock
from otel_train.views import text

START_PATIENCE = 60.0  # Seconds, for a job that has been launched to leave its first file.
_TICK = 0.5
_LOOKS_A_SECOND = 200  # At runs' folders, so that waiting among many stays cheap.


class Candidates:
    """The runs that the arguments could mean, some of which may be yet to begin."""

    def __init__(self, path: Path | None, wanted: str | None) -> None:
        root = settings.load().dir
        if path is not None and path.is_file():
            raise RecordError(f"{path} is a file, and watching needs a run's folder. `otel-train report` reads files.")
        if path is None and root is None:
            raise RecordError("OTEL_TRAIN_DIR is off, so name the folder in which the job records.")
        self._path, self._root, self.wanted = path, root, wanted
        self._name = wanted or str(path or "")
        self.place = path or root
        self._since, self._began = clock.wall_nanoseconds() / 1e9, clock.seconds()

    @property
    def is_past_patience(self) -> bool:
        return clock.seconds() - self._began > START_PATIENCE

    def now(self) -> tuple[list[RunFolder], bool]:
        """Return them, and whether the arguments give one run's own folder."""
        found, wanted = run_folders.runs_in(self._path) if self._path else [], self.wanted
        if not found and self._root is not None:
            found, wanted = run_folders.runs_in(self._root), str(self._path) if self._path else wanted
        if exact := [run for run in found if run.path == self._path]:
            return exact, True
        return found if wanted is None else run_folders.matching_folders(wanted, found), False

    def current(self, found: list[RunFolder]) -> RunFolder | None:
        """Return the one that began last, of those that are running or have run since we began to look."""
        return max((r for r in found if r.is_live or r.last_alive > self._since), key=lambda r: r.began, default=None)

    def refuse_several(self, runs: list[RunFolder]) -> None:
        """Raise an error that lists these runs, if several go by the name or the start of an id that was given."""
        run_folders.pick(self._name, run_folders.names_of(runs))

    def newer_than(self, folder: Path) -> Path | None:
        """Return a run that was launched after this one, if that has shown itself soon after we began to look.

        A job takes a while to import its libraries, and until then an older one may be the only one that is running.
        """
        if self.is_past_patience:
            return None
        run = self.current(self.now()[0])
        return run.path if run and run.path != folder and run.began > RunFolder(folder).began else None


def wait_for_run(candidates: Candidates, out: Console) -> Path:
    """Return the folder of the run to follow. Where all are over, that is the last one's once we give up waiting."""
    is_first = True
    while True:
        found, is_exact = candidates.now()
        candidates.refuse_several([run for run in found if run.is_live])
        if (run := found[0] if is_exact else candidates.current(found)) is not None:
            return run.path
        last = max(found, key=lambda run: run.last_alive).path if found else None
        if last and not out.is_terminal and candidates.is_past_patience:
            candidates.refuse_several(found)
            out.print(text.plain("No job has started, so this is the report of the last one."))
            return last
        if is_first:
            which = f"run {candidates.wanted}" if candidates.wanted else "a run"
            hint = f"Ctrl-C shows the last one, {last.name}." if last else "Start one with OTEL_TRAIN=1."
            out.print(text.plain(f"Waiting for {which} in {candidates.place}. {hint}"))
        is_first = False
        try:
            clock.sleep(_TICK + len(found) / _LOOKS_A_SECOND)
        except KeyboardInterrupt:
            if last is None:
                raise
            return last
