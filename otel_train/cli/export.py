"""`otel-train export`: writes a run in the format that the file's suffix names."""

from pathlib import Path

import click

from otel_train.analysis.model.run import RecordedRun
from otel_train.analysis.reading.files import Files
from otel_train.analysis.reading.opening import Choice, files_of_job
from otel_train.cli import runs
from otel_train.record import layout
from otel_train.text import printable
from otel_train.views.exports import BY_SUFFIX, OpenRun


def check_target(target: Path) -> None:
    if target.suffix.lower() not in BY_SUFFIX:
        raise click.UsageError(f"{target} must end in .csv (steps), .json (Perfetto) or .folded (stacks).")
    if not target.parent.is_dir():
        raise click.UsageError(f"There is no folder {target.parent}.")


def export_run(target: Path, files: Files, choice: Choice) -> None:
    """Write the run to `target`, with the job's other launches unless some steps are chosen.

    If that fails, any file that was there is left as it was.
    """
    record = [*files.spans, *(folder / layout.MANIFEST for folder in files.folders)]
    if target.resolve() in map(Path.resolve, record):
        raise click.UsageError(f"{target} is part of the record. Choose another name.")
    run, draft = runs.read(files, choice), target.with_name(f".{target.name}.part")
    of_job = files_of_job(run, files) if choice == Choice() else [files]
    job = [OpenRun(run if one is files else runs.read(one, choice), one) for one in of_job]
    _refuse_other_runs(run, files, {one.run.id for one in job})
    try:
        with draft.open("w", encoding="utf-8", newline="") as out:
            BY_SUFFIX[target.suffix.lower()](job, out)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    for note in dict.fromkeys(note for one in job for note in one.run.notes):
        click.echo(printable(note), err=True)
    which = f", with the job's runs {', '.join(one.run.id for one in job)}" if len(job) > 1 else ""
    if left_out := {attempt.process.run for attempt in run.job.attempts} - {one.run.id for one in job}:
        which = f". The chosen steps are of run {run.id}, without the job's {', '.join(sorted(left_out))}"
    click.echo(printable(f"Wrote {target}{which}"))


def _refuse_other_runs(run: RecordedRun, files: Files, written: set[str]) -> None:
    """Raise an error if several paths were given, and a run in them would be left out though none was chosen."""
    given = len(files.folders) + sum(path.parent not in files.folders for path in files.spans)
    if given > 1 and files.run_id is None and (others := [one for one in run.beside if one not in written]):
        raise click.UsageError(f"{run.id} and {', '.join(others)} are separate runs. Export each to a file of its own.")
