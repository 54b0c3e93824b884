"""Writes the JSON files beside this one: `make dashboards`."""

import json
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import bargauge, common, dashboard, heatmap, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = kinds.DataSourceRef(type_val="prometheus", uid="prometheus")
# No panel draws a series for each rank: at most this many, or a distribution.
WORST = 8


def series(metric: str, **labels: str) -> str:
    matchers = ['train_run_id="$run"', 'train_rank=~"$rank"', *(f'train_{k}="{v}"' for k, v in labels.items())]
    return f"train_{metric}{{{', '.join(matchers)}}}"


def rate(metric: str, by: str = "", **labels: str) -> str:
    return f"sum{f' by ({by}) ' if by else ''}(rate({series(metric, **labels)}[$window]))"


def ratio(above: str, below: str, join: str = "") -> str:
    """Where no step ended in the window, there is a gap rather than NaN."""
    return f"{above} / {join}({below} > 0)"


def per_step(metric: str, by: str = "", **labels: str) -> str:
    return ratio(rate(metric, by, **labels), rate("step_duration_seconds_count"), "on () group_left () " * bool(by))


def quantile(q: float, metric: str, by: str = "", **labels: str) -> str:
    return f"histogram_quantile({q}, {rate(f'{metric}_bucket', ', '.join(filter(None, ('le', by))), **labels)}) >= 0"


def mean_time(by: str, **labels: str) -> str:
    return ratio(rate("phase_duration_seconds_sum", by, **labels), rate("phase_duration_seconds_count", by, **labels))


def rank_time(kind: str) -> str:
    return ratio(
        rate("rank_time_seconds_total", "train_rank", kind=kind), rate("step_duration_seconds_count", "train_rank")
    )


def spread(expression: str) -> dict[str, str]:
    return {"highest": f"max({expression})", "median": f"quantile(0.5, {expression})", "lowest": f"min({expression})"}


def panel(builder: Any, title: str, about: str, unit: str, queries: dict[str, str], **options: Any) -> Any:
    builder.title(title).description(about).unit(unit).datasource(SOURCE).span(options.pop("width", 12))
    builder.height(options.pop("height", 8))
    for index, (legend, expression) in enumerate(queries.items()):
        query = prometheus.Dataquery().expr(expression).legend_format(legend).ref_id(chr(ord("A") + index))
        query.instant() if options.get("instant") else query.range()
        query.exemplar(options.get("exemplars", False) and index == 0)
        builder.with_target(query.format(options.get("format", PromQueryFormat.TIME_SERIES)))
    return builder


def lines(title: str, about: str, unit: str, queries: dict[str, str], stacked: bool = False, **options: Any) -> Any:
    legend = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    builder = timeseries.Panel().min(0).legend(legend.display_mode(kinds.LegendDisplayMode.LIST))
    builder.tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.MULTI))
    if stacked:
        builder.stacking(common.StackingConfig().mode(kinds.StackingMode.NORMAL)).fill_opacity(70).line_width(0)
    return panel(builder, title, about, unit, queries, **options)


def reduced(builder: Any) -> Any:
    builder.color_scheme(dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("blue"))
    return builder.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))


def figure(title: str, about: str, unit: str, expression: str) -> Any:
    return panel(reduced(stat.Panel()), title, about, unit, {title: expression}, width=6, height=4)


def bars(title: str, about: str, unit: str, expression: str) -> Any:
    builder = reduced(bargauge.Panel()).orientation(kinds.VizOrientation.HORIZONTAL).min(0)
    queries = {"rank {{train_rank}}": f"sort_desc(topk({WORST}, {expression}))"}
    return panel(builder, title, about, unit, queries, instant=True)


STEP, PHASE = "step_duration_seconds", "phase_duration_seconds"
TRAINED = rate("tokens_total", kind="real")
MFU = f"avg({series('mfu')})"
CLICK = "Each dot is a step: click one to open its trace in Jaeger."


def overview() -> list[Any]:
    steps = heatmap.Panel().calculate(False).exemplars_color("magenta").y_axis(heatmap.YAxisConfig().unit("s"))
    steps.color(heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).exponent(0.5).scheme("Blues").steps(32))
    return [
        figure("Step time", "Median over the window.", "s", quantile(0.5, STEP)),
        figure("Tokens a second", "Real tokens trained on, by all chosen ranks.", "short", TRAINED),
        figure("MFU", "Of the latest step. Empty if the device's peak is unknown.", "percentunit", MFU),
        figure(
            "Since last progress",
            "On the rank that has been still for longest.",
            "s",
            f"max({series('progress_age_seconds')})",
        ),
        lines("Step latency", CLICK, "s", {f"p{n}": quantile(n / 100, STEP) for n in (99, 95, 50)}, exemplars=True),
        panel(
            steps,
            "Step latency distribution",
            f"Steps in each bucket, summed over the ranks. {CLICK}",
            "short",
            {"{{le}}": f"sum by (le) (increase({series(f'{STEP}_bucket')}[$window]))"},
            exemplars=True,
            format=PromQueryFormat.HEATMAP,
        ),
        lines(
            "Time by phase",
            "The mean step of a rank. Waiting for other ranks is a phase of its own.",
            "s",
            {"{{train_phase}}": per_step(f"{PHASE}_sum", "train_phase")},
            stacked=True,
        ),
        lines(
            "Tokens",
            "For each second, over all chosen ranks.",
            "short",
            {"{{train_kind}}": rate("tokens_total", "train_kind")},
        ),
        lines(
            "MFU over time",
            "Model FLOPs against the device's dense peak.",
            "percentunit",
            {"mean of the ranks": MFU},
            width=8,
        ),
        lines(
            "FLOP/s of a device",
            "Model FLOPs over step time.",
            "flops",
            {"mean of the ranks": ratio(rate("flops_total"), rate(f"{STEP}_sum"))},
            width=8,
        ),
        lines(
            "Cost of tracing",
            "CPU time over step time.",
            "percentunit",
            {"overhead": ratio(rate("telemetry_overhead_seconds_total"), rate(f"{STEP}_sum"))},
            width=4,
        ),
        lines(
            "Dropped spans",
            "For each second, by cause.",
            "short",
            {"{{train_kind}}": rate("telemetry_dropped_total", "train_kind")},
            width=4,
        ),
    ]


def rollouts() -> list[Any]:
    errors = series("errors_total", phase="reward")
    lengths = {
        kind: f"{how}({series('completion_length', kind=kind)})"
        for kind, how in (("max", "max"), ("median", "avg"), ("min", "min"))
    }
    return [
        lines(
            "Generation latency",
            f"In the steps that generate. {CLICK}",
            "s",
            {f"p{n}": quantile(n / 100, PHASE, phase="generate") for n in (95, 50)},
            exemplars=True,
        ),
        lines(
            "Latency per token",
            "Generation time over its longest completion, across ranks.",
            "s",
            spread(series("decode_token_latency_seconds")),
        ),
        lines(
            "Completion lengths",
            "Tokens in the latest batch. A maximum far above the median leaves slots idle.",
            "short",
            lengths,
        ),
        lines(
            "Decode bandwidth",
            "Weights and KV cache read in a second, across ranks. Empty for generation on a server.",
            "Bps",
            spread(series("decode_bandwidth_bytes_per_second")),
        ),
        lines(
            "Reward latency",
            f"p95 of each function. Async ones share the time in which they overlap. {CLICK}",
            "s",
            {"{{train_target}}": quantile(0.95, PHASE, "train_target", phase="reward")},
            exemplars=True,
        ),
        lines(
            "Reward errors",
            "Calls that raised, in the window.",
            "short",
            {"{{train_target}}": f"sum by (train_target) (increase({errors}[$window]))"},
        ),
        lines(
            "Weight sync",
            "Mean time to update vLLM. Empty without vLLM.",
            "s",
            {"time": mean_time("", phase="weight_sync")},
        ),
        lines(
            "Weight sync rate",
            "Bytes of weights over the time that sending them took.",
            "Bps",
            {"rate": ratio(rate("weight_sync_size_bytes_total"), rate(f"{PHASE}_sum", phase="weight_sync"))},
        ),
    ]


def ranks() -> list[Any]:
    own, wait = rank_time("own"), rank_time("wait")
    peak = f"max by (train_rank) ({series('device_memory_bytes', kind='peak')})"
    by_phase = ratio(
        rate(f"{PHASE}_sum", "train_rank, train_phase").replace('"$rank"', '"$rank", train_phase!="wait"'),
        rate(f"{STEP}_count", "train_rank"),
        "on (train_rank) group_left () ",
    )
    excess = f"topk({WORST}, ({by_phase}) - on (train_phase) group_left quantile by (train_phase) (0.25, {by_phase}))"
    return [
        lines(
            "Own time across ranks", "A step less its waiting. A gap above the median is a straggler.", "s", spread(own)
        ),
        lines(
            "Waiting across ranks", "For each step. The rank that waits least holds the others up.", "s", spread(wait)
        ),
        bars("Slowest ranks", f"The {WORST} with the most own time in a step.", "s", own),
        lines(
            "Where ranks fall behind",
            f"The {WORST} largest excesses of one rank's phase over the lower quartile of the ranks.",
            "s",
            {"rank {{train_rank}}: {{train_phase}}": excess},
        ),
        lines("Peak memory across ranks", "Of the device, since the program last reset it.", "bytes", spread(peak)),
        bars("Fullest ranks", f"The {WORST} with the highest peak of device memory.", "bytes", peak),
    ]


def board(title: str, about: str, panels: list[Any]) -> str:
    def picker(name: str, query: str) -> Any:
        variable = dashboard.QueryVariable(name).label(name.title()).datasource(SOURCE).query(query)
        return variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)

    count = f"train_{STEP}_count"
    run = picker("run", f"label_values({count}, train_run_id)").sort(models.VariableSort.ALPHABETICAL_DESC)
    rank = picker("rank", f'label_values({count}{{train_run_id="$run"}}, train_rank)')
    rank.multi(True).include_all(True).all_value(".*").sort(models.VariableSort.NUMERICAL_ASC)
    rank.current(models.VariableOption(text="All", value="$__all"))
    window = dashboard.CustomVariable("window").label("Window").values("1m,5m,15m,1h,3h")
    window.description("Choose one that holds a few steps.").current(models.VariableOption(text="1m", value="1m"))
    others = dashboard.DashboardLink("Dashboards").type(models.DashboardLinkType.DASHBOARDS).tags(["otel-train"])
    builder = (
        dashboard.Dashboard(f"Training: {title}")
        .uid(f"otel-train-{title.lower()}")
        .description(about)
        .tags(["otel-train"])
        .time("now-30m", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
    )
    for variable in (run, rank, window):
        builder.with_variable(variable)
    for number, each in enumerate(panels, 1):
        builder.with_panel(each.id(number))
    return json.dumps(builder.build(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


def generate() -> dict[str, str]:
    return {
        "overview.json": board("Overview", "Where a step's time goes, and how far it is from the peak.", overview()),
        "rollouts.json": board("Rollouts", "Generation, rewards and weight sync.", rollouts()),
        "ranks.json": board("Ranks", "Which rank the others wait for.", ranks()),
    }


if __name__ == "__main__":
    for name, text in generate().items():
        (Path(__file__).parent / name).write_text(text)
