"""The commands and their arguments. What each does is in a file of its own."""

import contextlib
import io
import math
import re
import sys
from pathlib import Path
from typing import Any

import click
import msgspec

from otel_train import settings
from otel_train.analysis import compare as comparing
from otel_train.analysis import profile as profiling
from otel_train.analysis import report as reporting
from otel_train.analysis.reading.files import latest
from otel_train.analysis.reading.opening import Choice, files_of, named_by
from otel_train.analysis.reading.parse import RecordError
from otel_train.analysis.reading.profiles import is_profile
from otel_train.cli import runs
from otel_train.text import printable
from otel_train.version import __version__
from otel_train.views import text
from otel_train.views.comparison import print_comparison

_PATH = click.Path(path_type=Path)
_RUN_ID = click.option("--run", "run_id", metavar="RUN", help="Which run, where the paths hold several.")
_TRAINING = click.option(
    "--training", type=int, metavar="N", help="Which training, where there are several.  [default: the last]"
)
_FROM = click.option("--from", "first", type=int, metavar="STEP", help="Leave out the steps before this one.")
_TO = click.option("--to", "last", type=int, metavar="STEP", help="Leave out the steps after this one.")
_JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class _UnreadableError(click.ClickException):
    exit_code = 2  # 1 is for a check that failed.


class _Commands(click.Group):
    """Turns a run that cannot be read into a message, and keeps the names in any message as text."""

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # A name may hold what its encoding lacks.
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (RecordError, OSError) as error:
            raise _UnreadableError(printable(str(error))) from None
        except click.ClickException as error:
            if printable(error.message) == error.message:
                raise
            kind = click.ClickException if error.exit_code == 1 else _UnreadableError
            raise kind(printable(error.format_message())) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Where does a training step's time go? Run with OTEL_TRAIN=1, then `otel-train report`."""


def _print_json(value: object) -> None:
    """Print the value as JSON, with every character that a terminal acts on escaped. JSON itself escapes only 32."""
    encoded = msgspec.json.format(msgspec.json.encode(value, enc_hook=lambda number: number.item())).decode()
    click.echo(re.sub(r"[^\n -~]", lambda found: _as_json(found[0]), encoded).encode())


def _as_json(character: str) -> str:
    return character if printable(character) == character else f"\\u{ord(character):04x}"


@main.command()
@click.argument("paths", nargs=-1, type=_PATH)
@_RUN_ID
@_JSON
@click.option("--html", type=_PATH, is_flag=False, flag_value="report.html", metavar="[FILE]", help="Write one page.")
@click.option("--step", "steps", type=int, multiple=True, help="Put this step's timeline in the page too.")
@_TRAINING
@_FROM
@_TO
def report(paths: tuple[Path, ...], as_json: bool, html: Path | None, steps: tuple[int, ...], **chosen: Any) -> None:
    """Say where the time goes, and who is slow, stuck or dead.

    A path is a run's name, the start of its id, its folder, or a .tar.gz or .zip of that. It may also be a Collector's
    file, or a Chrome trace from torch.profiler. The default is the newest run, live or finished.
    """
    if html is not None and (html.is_dir() or html.suffix not in (".html", ".htm")):
        if html.exists():
            raise click.UsageError(f"--html would overwrite {html}. To report on it, put it before --html.")
        if named_by(html):
            raise click.UsageError(f"{html} is a run, and --html takes a file. Try `otel-train report {html} --html`.")
    if steps and html is None:
        click.echo("--step is for the page, so add --html. --from and --to choose the report's steps.", err=True)
    if any(map(is_profile, paths)):
        _report_on_profile(paths, as_json, html, has_choices=bool(steps) or any(v is not None for v in chosen.values()))
        return
    files = files_of(paths, chosen.pop("run_id"))
    choice = Choice(**chosen, every_step=False)
    files = files if steps else choice.needs(files)
    run = runs.read(files, choice)
    result = reporting.build(run)
    if html is not None:
        from otel_train.views.page.render import render

        if absent := set(steps) - {step.number for step in run.steps}:
            raise RecordError(f"Run {run.id} has no step {min(absent)}.")
        html.write_text(render(run, result, files, steps), encoding="utf-8")
        click.echo(f"Wrote {html}", err=as_json)
    if as_json:
        _print_json(result)
    elif html is None:
        text.print_report(result, text.console())


def _report_on_profile(paths: tuple[Path, ...], as_json: bool, html: Path | None, *, has_choices: bool) -> None:
    if len(paths) > 1 or has_choices:
        raise click.UsageError("A Chrome trace is read alone and whole. Give one, and choose no run or steps.")
    result = profiling.build(paths[0])
    if html is not None:
        from otel_train.views.page.render import render_profile

        html.write_text(render_profile(result), encoding="utf-8")
        click.echo(f"Wrote {html}", err=as_json)
    if as_json:
        _print_json(result)
    elif html is None:
        text.print_profile(result, text.console(), f"Profile {paths[0].name}")


@main.command("list")
@click.argument("paths", nargs=-1, type=_PATH)
@click.option("--read", "reads_all", is_flag=True, help="Read the findings of every run, however long that takes.")
@_JSON
def list_(paths: tuple[Path, ...], reads_all: bool, as_json: bool) -> None:
    """List the runs, with how each ended and its first finding.

    A path is a folder or an archive of runs, a name, or the start of an id. The default is OTEL_TRAIN_DIR.
    """
    from otel_train.cli.list import entries_of, print_entries

    entries = entries_of(paths, reads_all=reads_all)
    if as_json:
        _print_json(entries)
    elif entries:
        print_entries(entries)
    else:
        click.echo(printable(f"No run is recorded in {', '.join(map(str, paths)) or settings.load().dir}."))


def _age(context: click.Context, option: click.Parameter, value: str | None) -> float | None:
    if value is None:
        return None
    if found := re.fullmatch(r"(\d+(?:\.\d+)?) ?(h|hours?|d|days?|w|weeks?)", value.strip().lower()):
        return float(found[1]) * 3600 * {"h": 1, "d": 24, "w": 7 * 24}[found[2][0]]
    raise click.BadParameter(f"{value!r} is no age in hours, days or weeks, such as 12h, 30d or 2w.")


@main.command()
@click.argument("paths", nargs=-1, type=_PATH)
@click.option("--keep", type=click.IntRange(0), default=0, metavar="N", help="Keep the newest N runs.")
@click.option("--older-than", metavar="30d", callback=_age, help="Keep the runs that ended more recently than this.")
@click.option("--yes", is_flag=True, help="Delete them. Without it, they are only listed.")
def clean(paths: tuple[Path, ...], keep: int, older_than: float | None, yes: bool) -> None:
    """Delete runs that are over, to free the disk.

    A path is a run or a folder of runs. The default is OTEL_TRAIN_DIR. A file that otel-train did not write stays.
    """
    from otel_train.cli.clean import clean_runs

    clean_runs(paths, keep=keep, older_than=older_than, is_confirmed=yes)


@main.command()
@click.argument("path", required=False, type=_PATH)
@_RUN_ID
def watch(path: Path | None, run_id: str | None) -> None:
    """Follow a job as it runs, and end with the report.

    With no job running, it waits for the next. PATH may be a run's name, the start of its id, or a folder.
    """
    from otel_train.cli.watch import watch_run

    watch_run(path, run_id)


@main.command()
@click.argument("file", type=click.Path(path_type=Path, dir_okay=False))
@click.argument("paths", nargs=-1, type=_PATH)
@_RUN_ID
@_TRAINING
@_FROM
@_TO
def export(file: Path, paths: tuple[Path, ...], **chosen: Any) -> None:
    """Write a run to a file for another tool.

    FILE is a .csv for its steps, a .json for Perfetto, or a .folded for speedscope.
    """
    from otel_train.cli.export import check_target, export_run

    check_target(file)
    export_run(file, files_of(paths, chosen.pop("run_id")), Choice(**chosen))


def _percentage(context: click.Context, option: click.Parameter, value: str | None) -> float | None:
    if value is None:
        return None
    with contextlib.suppress(ValueError):
        if 0 <= (percent := float(value.removesuffix("%"))) < math.inf:
            return percent / 100
    raise click.BadParameter(f"{value!r} is no percentage, such as 10%.")


@main.command()
@click.argument("a", type=_PATH)
@click.argument("b", type=_PATH)
@click.option(
    "--fail-above", metavar="10%", callback=_percentage, help="Exit 1 if B is this much slower, or crashed or hung."
)
@_JSON
def compare(a: Path, b: Path, fail_above: float | None, as_json: bool) -> None:
    """Compare run B with run A.

    It sets their settings, phases, ledgers, modules and memory side by side.
    """
    before, after = (runs.read(latest(files_of([path]))) for path in (a, b))
    stops = comparing.stops_of(after) if fail_above is not None else []
    if not stops or min(len(before.steady), len(after.steady)) >= comparing.MIN_STEPS:
        result = comparing.compare(before, after)
        if as_json:
            _print_json(result)
        else:
            print_comparison(result, text.console())
    if stops:
        raise click.ClickException(f"B crashed or hung: {stops[-1]}".replace("\n", " "))
    verdict = result.verdict
    if fail_above is not None and verdict.significant and (verdict.change or 0) > fail_above:
        raise click.ClickException(f"B is {verdict.change:.0%} slower, and the limit is {fail_above * 100:g}%.")


@main.command()
@click.option(
    "--model", metavar="NAME", help="Train this model from the Hugging Face Hub or a folder, and not a tiny one."
)
@click.option("--steps", type=click.IntRange(1), help="[default: 12, or 4 with --model]")
@click.option("--ranks", type=click.IntRange(1), default=1, show_default=True)
@click.option("--fault", type=click.Choice(["slow-reward"]), help="Plant this in the last rank.")
def demo(model: str | None, steps: int | None, ranks: int, fault: str | None) -> None:
    """Trace a real GRPO run of a tiny model, and report on it."""
    from otel_train.cli.demo import run_demo

    run_demo(model, steps or (4 if model else 12), ranks, fault)


@main.command()
@click.argument("paths", nargs=-1, type=_PATH)
@_RUN_ID
def push(paths: tuple[Path, ...], run_id: str | None) -> None:
    """Send a recorded run's spans to OTEL_EXPORTER_OTLP_ENDPOINT."""
    from otel_train.cli.push import push_run

    push_run(files_of(paths, run_id))


@main.command()
@click.argument("paths", nargs=-1, type=_PATH)
@click.option("--rank", "ranks", type=click.IntRange(0), multiple=True, default=[0], show_default=True)
@click.option("--steps", type=click.IntRange(1, 100), default=1, show_default=True, help="How many.")
def profile(paths: tuple[Path, ...], ranks: tuple[int, ...], steps: int) -> None:
    """Ask a running job for a device profile of its next steps."""
    from otel_train.cli.profile import request_profile

    request_profile(files_of(paths), ranks, steps)


@main.command()
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False))
def stack(folder: Path) -> None:
    """Write the compose stack, with its dashboards, to FOLDER."""
    from otel_train.cli.stack import write_stack

    write_stack(folder)


@main.command()
def doctor() -> None:
    """Check the installation, the settings and the endpoint."""
    from otel_train.cli.doctor import examine

    if not examine(text.console()):
        raise SystemExit(1)
