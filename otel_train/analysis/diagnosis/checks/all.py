"""Runs every check."""

from otel_train.analysis.diagnosis.checks import headroom, leaks, learning, stops
from otel_train.analysis.diagnosis.finding import Finding
from otel_train.analysis.model.run import RecordedRun


def find(run: RecordedRun) -> list[Finding]:
    """Return the findings about why the job stopped, about steps that teach nothing, and about memory."""
    ended = stops.with_causes(run)[1]
    stopped, leaking = leaks.find(run, ended)
    return [*stopped, *learning.find(run), *leaking, *headroom.find(run, ended)]
