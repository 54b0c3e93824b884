"""`otel-train push`: delivers a run from its local record."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from otel_train.analysis.reading.files import Files
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.processes import Processes
from otel_train.cli.runs import progress_bar
from otel_train.clock import clock
from otel_train.export.chunks import chunks
from otel_train.export.otlp import variables
from otel_train.export.otlp.channel import Channel, deliver
from otel_train.export.otlp.replies import Reply
from otel_train.export.otlp.request import Request
from otel_train.record.spans import Batch
from otel_train.text import printable

_MOST_WAITS = 5  # For one request, when the server says how long to wait.
_PATIENCE = 60.0  # Seconds, for those waits together.
_MOST_REFUSALS = 3  # In a row. One may be for what that request held.


class Bookmark:
    """The spans that one endpoint has answered for, kept beside the record until a push has got to the end."""

    def __init__(self, files: Files, address: str) -> None:
        source = files.folders[0] / "run" if files.folders else files.spans[0]
        source = files.unpacked[0].archive if files.unpacked else source
        run = files.run_id or (files.folders[0].name if files.unpacked and files.folders else None)
        digest = hashlib.blake2b(os.fsencode(f"{source.name} {run} {address}"), digest_size=6).hexdigest()
        self.path: Path = source.with_name(f".pushed-{digest}")
        self.done: set[int] = set()
        self.rejected = 0
        self.is_saved = True
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, TypeError):  # It was cut off as it was written.
                    self._take(*msgspec.json.decode(line))

    def _take(self, span_ids: list[int], rejected: int) -> None:
        self.done.update(span_ids)
        self.rejected += rejected

    def add(self, span_ids: list[int], rejected: int) -> None:
        self._take(span_ids, rejected)
        try:
            with self.path.open("ab") as file:
                file.write(b"\n" + msgspec.json.encode([span_ids, rejected]))
        except OSError:
            self.is_saved = False

    def remove(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


def push_run(files: Files) -> None:
    if variables.endpoint() is None:
        raise RecordError("Set OTEL_EXPORTER_OTLP_ENDPOINT to where the run should go, such as http://localhost:4318.")
    channel = Channel(variables.TRACES)
    if channel.mistake is not None:
        raise click.ClickException(f"Nothing was sent: {channel.mistake}.")
    bookmark = Bookmark(files, str(channel.address))
    if earlier := len(bookmark.done):
        click.echo(f"Going on from an earlier push, which got through {earlier:,} spans.", err=True)

    refusal, rejection = _send_all(_requests(files, bookmark), channel, bookmark)
    for note in files.notes:
        click.echo(printable(note), err=True)
    taken = len(bookmark.done) - bookmark.rejected
    if refusal is not None:
        again = "goes on from there" if bookmark.is_saved else f"will repeat them, as {bookmark.path} cannot be written"
        raise click.ClickException(
            f"{channel.address} took {taken:,} spans, and not the rest ({refusal.cause}). Another push {again}. "
            "`otel-train doctor` checks the endpoint."
        )
    bookmark.remove()
    if bookmark.rejected:
        reason = f" ({rejection.reason})" if rejection and rejection.reason else ""
        raise click.ClickException(
            f"{channel.address} took {taken:,} spans, and rejected {bookmark.rejected:,}{reason}."
        )
    if not taken:
        raise RecordError(f"There is no span of {f'run {files.run_id}' if files.run_id else 'ours'} to send.")
    click.echo(f"Sent {taken - earlier:,} spans to {channel.address}.")


def _requests(files: Files, bookmark: Bookmark) -> Iterator[Request]:
    processes, run_id = Processes([]), files.run_id
    with progress_bar("Sending", files) as advance:
        for resource, spans in files.batches(advance):
            made_by = zip(processes.of_spans(resource, spans), spans, strict=True)
            # A draft and its final span have one id.
            new = [
                span for process, span in made_by if run_id in (None, process.run) and span.span_id not in bookmark.done
            ]
            for batch, _ in chunks(Batch(resource, new)):
                yield Request([batch])


def _send_all(requests: Iterator[Request], channel: Channel, bookmark: Bookmark) -> tuple[Reply | None, Reply | None]:
    """Send the requests. Return the last reply that refused one, and the last that rejected a part of one."""
    refusal = rejection = None
    refused_in_a_row = 0
    for request in requests:
        for part, reply in deliver(request, lambda part: _send(part, channel)):
            if reply.problem is not None and reply.rejected is None:
                refusal, refused_in_a_row = reply, refused_in_a_row + 1
                if reply.may_retry or refused_in_a_row == _MOST_REFUSALS:
                    return refusal, rejection
            else:
                bookmark.add(part.span_ids, reply.lost_of(len(part)))
                rejection, refused_in_a_row = reply if reply.rejected else rejection, 0
    return refusal, rejection


def _send(request: Request, channel: Channel) -> Reply:
    deadline = clock.seconds() + _PATIENCE
    reply = channel.send_in_time(request)
    for _ in range(_MOST_WAITS):
        if not reply.wait or clock.seconds() + reply.wait > deadline:
            break
        click.echo(f"The server asks for a pause of {reply.wait:.0f} s ({reply.problem}).", err=True)
        clock.sleep(reply.wait)
        reply = channel.send_in_time(request)
    return reply
