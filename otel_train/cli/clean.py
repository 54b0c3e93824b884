"""`otel-train clean`: deletes the files that we wrote, of runs that are over."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import click

from otel_train.analysis.diagnosis.finding import count, size
from otel_train.analysis.listing import Listing
from otel_train.analysis.reading.files import check_format, find, latest
from otel_train.analysis.reading.opening import Choice, named_by, open_run, runs_of
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.run_folders import RunFolder, is_generated, runs_in
from otel_train.clock import clock
from otel_train.record import layout
from otel_train.text import printable
from otel_train.views import listing

_SILENCE = 86_400  # Seconds, after which a run whose end is not known is taken to be over.


def clean_runs(paths: Sequence[Path], *, keep: int, older_than: float | None, is_confirmed: bool) -> None:
    """Delete all but the `keep` newest runs, or list them. With `older_than`, only those that ended that long ago."""
    runs = sorted(runs_of(paths, is_strict=True), key=lambda run: (run.last_alive, run.id))
    if is_confirmed:
        _refuse_starts_of_chosen_ids(paths)
    now, chosen = clock.wall_nanoseconds() / 1e9, []
    for run in runs[: max(len(runs) - keep, 0)]:
        if older_than is None or now - run.last_alive > older_than:
            if reason := _reason_to_keep(run, now):
                click.echo(printable(f"Keeping {run.id}: {reason}."))
            else:
                chosen.append(run)
    for run, later in _continued_by(chosen, [run for run in runs if run not in chosen]).items():
        click.echo(printable(f"Keeping {run.id}: it is an earlier launch of {later.id}."))
        chosen.remove(run)
    if not chosen:
        click.echo("There is nothing to delete.")
        return
    listings = {folder: Listing(folder) for folder in {run.path.parent for run in chosen}}
    click.echo("\n".join(listing.lines([listings[run.path.parent].entry(run) for run in chosen], with_findings=False)))
    if not is_confirmed:
        click.echo(f"\nNothing was deleted. With --yes, that would be {_amount(chosen)}.")
        return
    click.echo()
    deleted = [run for run in chosen if _delete(run)]
    for folder, kept in listings.items():
        kept.save(runs_in(folder))
    click.echo(f"Deleted {_amount(deleted)}.")
    if len(deleted) < len(chosen):
        raise click.ClickException(f"{count(len(chosen) - len(deleted), 'run')} could not be deleted.")


def _refuse_starts_of_chosen_ids(paths: Sequence[Path]) -> None:
    """Raise an error if a path is only the start of an id that a user chose: `base` may be gone, and `base-2` not."""
    for path in (path for path in paths if not runs_in(path)):
        for run in named_by(path):
            if str(path) not in (run.id, run.name) and not is_generated(run.id):
                raise click.UsageError(f"No run is called {path}. To delete {run.id}, give that whole id.")


def _continued_by(chosen: list[RunFolder], kept: list[RunFolder]) -> dict[RunFolder, RunFolder]:
    """Return the chosen runs that are part of a kept run's job, each with that run."""
    by_id = {run.id: run for run in chosen}
    found: dict[RunFolder, RunFolder] = {}
    outputs = {state.output for run in chosen for state in run.states if state.output}
    for run in kept:
        if shared := outputs.intersection(state.output for state in run.states):
            outputs -= shared  # A job's launches follow one another, so the oldest that is kept is enough.
            with contextlib.suppress(RecordError, OSError):
                job = open_run(latest(find([run.path])), Choice(every_step=False)).job
                found |= {by_id[one.process.run]: run for one in job.attempts if one.process.run in by_id}
    return found


def _amount(runs: list[RunFolder]) -> str:
    return f"{count(len(runs), 'run')} and {size(sum(run.size for run in runs))}"


def _reason_to_keep(run: RunFolder, now: float) -> str | None:
    if run.path.is_symlink():
        return "it is a link to another folder"
    if run.is_live:
        return "it is running"
    try:
        check_format(run.path)
    except RecordError as error:
        return str(error).removesuffix(".")
    state_files = sum(name.endswith(layout.STATE) for name in run.own_files)
    is_known_to_be_over = 0 < state_files == sum(state.alive is False for state in run.states)
    last_sign = max(run.last_alive, *(file.st_mtime for file in run.own_files.values()), 0.0)
    return None if is_known_to_be_over or now - last_sign > _SILENCE else "it may still be running"


def _delete(run: RunFolder) -> bool:
    """Delete our files, and the folder if that leaves it empty. Return whether they are all gone."""
    if RunFolder(run.path).is_live:  # It has been launched again under the same id.
        click.echo(printable(f"Keeping {run.id}: it is running."))
        return False
    try:
        for name in sorted(run.own_files, key=lambda name: name == layout.MANIFEST):  # It stays a run until the last.
            (run.path / name).unlink(missing_ok=True)
    except OSError as error:
        click.echo(printable(f"Cannot delete {error.filename}: {error.strerror}."), err=True)
        return False
    for folder in (run.path / layout.PROFILES, run.path):
        with contextlib.suppress(OSError):
            folder.rmdir()
    if run.path.exists():
        click.echo(printable(f"{run.path} stays, for the files in it that are not ours."))
    return True
