"""Much of each batch is padding."""

from collections.abc import Iterator

from otel_train import names
from otel_train.analysis.diagnosis.advice import settings_of, with_switches
from otel_train.analysis.diagnosis.books import CHANGE_SHARE, Books
from otel_train.analysis.diagnosis.finding import Finding
from otel_train.analysis.diagnosis.price import Gain
from otel_train.analysis.model.run import RecordedRun
from otel_train.phases import TRAINING_PASSES

_SHARE = 0.25  # Of the positions.


def find(books: Books) -> Iterator[Finding]:
    run, work = books.run, books.run.work(names.FORWARD)
    share = work.padding / (work.padding + work.tokens) if work.padding else 0.0
    if share < _SHARE or not books.admits(
        entries := books.share_of(share, *books.parts_of(*TRAINING_PASSES)), CHANGE_SHARE
    ):
        return
    summary = (
        f"{share:.0%} of the positions in training batches are padding, which costs at most {books.in_words(entries)}."
    )
    remedy = with_switches(run, "padding", _remedy(run))
    yield books.finding("padding", entries, summary, remedy, gain=Gain.CEILING, phase=names.FORWARD, target=None)


def _remedy(run: RecordedRun) -> str:
    if run.work(names.GENERATE).calls:  # What it trains on is what it has just generated, which cannot be packed.
        return "Each batch is padded to its longest completion. Lower the completion limit."
    settings = settings_of(run)
    remedy = "Batch together samples of a like length."
    if settings.get("group_by_length") or settings.get("train_sampling_strategy") == "group_by_length":
        remedy = "They are grouped by length already. Use smaller micro-batches, and accumulate more of them."
    elif settings.get("packing") is False:  # That is SFT, in whose rows the trainer can find the lengths.
        remedy = with_switches(run, "grouping", remedy)
    return with_switches(run, "packing", remedy)
