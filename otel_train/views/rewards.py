"""The report's table of reward functions, and its sentence on the model."""

from collections.abc import Iterator

from otel_train.analysis.report import Report
from otel_train.views.tables import Table, amount

_MAX_ROWS = 20


def tables(report: Report) -> Iterator[Table]:
    if not report.rewards:
        return
    rows = [
        [reward.name, *map(_number, (reward.weight, reward.mean, reward.std)), f"{reward.none_share:.0%}"]
        for reward in report.rewards[:_MAX_ROWS]
    ]
    title = f"Rewards, of {_completions(report)}" if report.completions else "Rewards"
    yield Table(title, ["function", "weight", "mean", "std", "no score"], rows, key="rewards").without_empty_columns()


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def _completions(report: Report) -> str:
    made = report.completions
    assert made is not None
    return (
        f"{made.count:,} completions with a mean of {made.mean_tokens:,.1f} tokens, {made.truncated_share:.0%} cut off"
    )


def model_lines(report: Report) -> Iterator[str]:
    if (model := report.model) is None:
        return
    if not model.parameters or not model.trained_parameters:
        yield f"It trains {model.name}."
    elif model.trained_parameters == model.parameters:
        yield f"It trains all {amount(model.parameters)} weights of {model.name}."
    else:
        yield f"It trains {amount(model.trained_parameters)} of the {amount(model.parameters)} weights of {model.name}."
