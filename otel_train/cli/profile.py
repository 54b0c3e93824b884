"""`otel-train profile`: leaves a request in the run folder, where the rank looks twice a second."""

from collections.abc import Sequence

import click

from otel_train.analysis.reading.files import Files
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.processes import read_states
from otel_train.record import layout
from otel_train.record.blame import ranks_in_words
from otel_train.record.state import RUNNING
from otel_train.text import printable


def request_profile(files: Files, ranks: Sequence[int], steps: int) -> None:
    states = read_states(files).states
    running = {s.rank: s.path for s in states if s.path and s.alive is not False and s.exit == RUNNING}
    if not running:
        raise RecordError("This run is not running. To profile the next, set OTEL_TRAIN_PROFILE_STEPS.")
    if absent := set(ranks) - running.keys():
        raise RecordError(f"Rank {min(absent)} is not running in this folder, which has {ranks_in_words(running)}.")
    for rank in ranks:
        draft = running[rank].with_suffix(".request-draft")
        draft.write_text(str(steps))
        draft.replace(running[rank].with_suffix(layout.PROFILE_REQUEST))
    folder = running[ranks[0]].parent / layout.PROFILES
    click.echo(
        f"Asked {ranks_in_words(set(ranks))} to profile {steps} step(s), after warming the profiler up.\n"
        f"They will appear in {printable(str(folder))}, and `otel-train report` will list them."
    )
