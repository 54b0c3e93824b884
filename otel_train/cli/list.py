"""`otel-train list`: one line for each run."""

from collections.abc import Sequence
from pathlib import Path

import click
from rich.progress import track

from otel_train.analysis.diagnosis.finding import count, size
from otel_train.analysis.listing import Entry, Listing
from otel_train.analysis.reading.archives import Unpacked, is_archive
from otel_train.analysis.reading.opening import runs_of
from otel_train.analysis.reading.run_folders import runs_in
from otel_train.text import printable
from otel_train.views import listing, text

MOST_READ = 25  # If more runs than this are new, reading them all would keep the user waiting for the list.


def entries_of(paths: Sequence[Path], *, reads_all: bool) -> list[Entry]:
    """Return the runs' entries, oldest first. Read those that are over and have not been read yet."""
    archives = {path: Unpacked(path) for path in paths if is_archive(path)}
    runs = runs_of([archives[path].folder if path in archives else path for path in paths])
    listings = {folder: Listing(folder) for folder in {run.path.parent for run in runs}}
    entries = {run: listings[run.path.parent].entry(run) for run in runs}
    unread = [run for run, entry in entries.items() if not entry.is_read and (reads_all or entry.ending != "running")]
    to_read = unread if reads_all or len(unread) <= MOST_READ else []
    try:
        out = text.console(stderr=True)
        for run in track(to_read, "Reading", console=out, transient=True, disable=not (to_read and out.is_terminal)):
            entries[run] = listings[run.path.parent].read(run)
    finally:  # Ctrl-C does not lose what has been read.
        for folder in (folder for folder, kept in listings.items() if kept.has_news):
            listings[folder].save(runs_in(folder))
    for path, unpacked in archives.items():
        for run in (run for run in runs if run.path.parent == unpacked.folder):
            entries[run].path = str(path)
    return sorted(entries.values(), key=lambda entry: (entry.started, entry.run_id))


def print_entries(entries: list[Entry]) -> None:
    click.echo("\n".join(listing.lines(entries)))
    click.echo(f"\n{count(len(entries), 'run')}, {size(sum(entry.bytes for entry in entries))}.")
    if unread := sum(not entry.is_read for entry in entries):
        click.echo(f"The spans of {count(unread, 'run')} were not read. `otel-train list --read` reads them.")
    for entry in (entry for entry in entries if entry.error):
        click.echo(printable(f"{entry.run_id}: {entry.error}"))
