"""Fills the page in. Jinja escapes every name, and the page's scripts treat none as markup."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup

from otel_train.analysis.diagnosis.finding import FAULTS, duration
from otel_train.analysis.model.run import JobStep, RecordedRun
from otel_train.analysis.profile import ProfileReport
from otel_train.analysis.reading.files import Files
from otel_train.analysis.report import Report
from otel_train.analysis.timeline import timelines
from otel_train.views import figures, ledger
from otel_train.views import profile as profile_words
from otel_train.views.page import evidence, flame
from otel_train.views.page.colours import colour_of
from otel_train.views.page.columns import chart_of
from otel_train.views.page.heat import heat_map
from otel_train.views.page.plots import plots
from otel_train.views.page.points import points_of
from otel_train.views.page.steps import Steps, in_order_of_interest, typical
from otel_train.views.tables import Table

_FIRST_TABLES = ("startup", "modules", "memory")  # They follow the ledger and the findings, and the others come last.


def _with_code(text: str) -> Markup:
    """Return the text as markup, with what is between backticks set as code."""
    pieces = re.split(r"`([^`\n]+)`", text)
    return Markup().join(Markup("<code>{}</code>").format(p) if index % 2 else p for index, p in enumerate(pieces))


def _asset(name: str) -> Markup:
    return Markup(resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _template(name: str) -> jinja2.Template:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    pages.filters.update(duration=duration, colour=colour_of, with_code=_with_code)
    pages.globals.update(faults=FAULTS, price=figures.price, words=profile_words, asset=_asset)
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return pages.get_template(name)


def render_profile(profile: ProfileReport) -> str:
    return _template("profile.html").render(profile=profile, name=os.path.basename(profile.path))


def render(run: RecordedRun, report: Report, files: Files, wanted: Sequence[int] = ()) -> str:
    """Return the page. It is sure to have timelines of the `wanted` steps, and opens on the first of them."""
    points, chart = points_of(run), chart_of(run)
    showing = [evidence.step_that_shows(run, finding) for finding in report.findings]
    needed = [*_numbered(run, wanted), *typical(run), *filter(None, showing)]
    linked = [*(column.slowest for column in chart.columns), *(point.step for point in points if point.step)]
    blamed = {finding.rank for finding in report.findings}
    steps = Steps(run, timelines(run, files, needed, in_order_of_interest(run, linked), blamed))

    tables, course = _tables_by_key(report), plots(run, points, report.findings, steps)
    flames = [*flame.of_roles(run), *flame.of_findings(run, evidence.with_own_stacks(run, report.findings))]
    heat_maps = {evidence.ranks_id(run, view.role): heat for view in run.views if (heat := heat_map(view, report))}
    places = {*tables, *heat_maps, *(one["id"] for one in (course["charts"] if course else ()))}
    return _template("report.html").render(
        report=report,
        headline=figures.headline(report),
        job_lines=list(figures.job_lines(report)),
        all_clear=figures.all_clear(report),
        ledger=tables.pop("ledger", []),
        ledger_lines=ledger.largest(report.ledger),
        first_tables=[table for key in _FIRST_TABLES for table in tables.pop(key, [])],
        phase_tables=tables.pop("phases", []),
        other_tables=[table for group in tables.values() for table in group],
        facts=list(figures.facts(report)),
        course=course,
        chart=chart,
        heat_maps=heat_maps,
        flames=flames,
        steps=steps,
        first_step=steps.id_of(needed[0]) if needed else None,
        links=evidence.Evidence(run, report, showing, steps, flames, places).links,
    )


def _numbered(run: RecordedRun, numbers: Sequence[int]) -> list[JobStep]:
    """Return the step with each number: the measured training's, or else the run's last."""
    steps = {step.number: step for step in (*run.steps, *run.measured.steps)}
    return [steps[number] for number in numbers]


def _tables_by_key(report: Report) -> dict[str, list[Table]]:
    tables = defaultdict(list)
    for table in (
        *([ledger.table(report.ledger)] if report.ledger else []),
        *([figures.training_table(report)] if len(report.trainings) > 1 else []),
        *figures.phase_tables(report),
        *figures.other_tables(report),
    ):
        tables[table.key].append(table)
    return dict(tables)
