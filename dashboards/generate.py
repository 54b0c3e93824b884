"""Writes the JSON files beside this one: `make dashboards`."""

import json
import re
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


STEP, PHASE = "step_duration_seconds", "phase_duration_seconds"
CHOSEN = ('train_role=~"$role"', 'train_pipeline_stage=~"$stage"', 'train_rank=~"$rank"')
PROCESS = "train_role, train_pipeline_stage, train_rank"
PEERS = "train_role, train_pipeline_stage"
WHO = "{{train_role}} {{train_rank}}"


def series(metric: str, chosen: tuple[str, ...] = CHOSEN, **labels: str) -> str:
    matchers = ['train_run_id="$run"', *chosen, *(f'train_{k}="{v}"' for k, v in labels.items())]
    return f"train_{metric}{{{', '.join(matchers)}}}"


def rate(metric: str, by: str = "", **labels: str) -> str:
    return f"sum{f' by ({by}) ' if by else ''}(rate({series(metric, **labels)}[$window]))"


def of_the_job(metric: str, **labels: str) -> str:
    """From the processes that lead its steps, whichever are chosen: an actor counts no steps of its own."""
    return f"avg(rate({series(metric, (), **labels)}[$window]))"


def ratio(above: str, below: str) -> str:
    """Where no step ended in the window, there is a gap rather than NaN."""
    return f"{above} / ({below} > 0)"


def per_step(total: str) -> str:
    """Of the steps that have detail, each of which has an unexplained rest."""
    return f"{total} / on () group_left () ({of_the_job(f'{PHASE}_count', phase='unexplained')} > 0)"


def per_second(total: str) -> str:
    """Of step time. A plain rate would spread a short run's over the whole window."""
    return f"{per_step(total)} / on () group_left () ({ratio(of_the_job(f'{STEP}_sum'), of_the_job(f'{STEP}_count'))})"


def on_one_process(total: str) -> str:
    return f"{per_step(total)} / on () group_left () count({series('rank_time_seconds_total', kind='own')})"


def latency(kind: str, of: str, by: str = "", **labels: str) -> str:
    """The exact gauge. The histogram stands in until there is one, and brings its exemplars along."""
    grouping = f" by ({by}) " if by else ""
    gauges = series(f"{of}_latency_seconds", kind=kind, **labels)
    exact = f"max{grouping}({gauges})" if (kind, of) == ("p95", "phase") else f"quantile{grouping}(0.5, {gauges})"
    buckets = rate(f"{of}_duration_seconds_bucket", ", ".join(filter(None, ("le", by))), **labels)
    return f"{exact} or histogram_quantile({0.5 if kind == 'median' else 0.95}, {buckets}) >= 0"


def mean_time(by: str, **labels: str) -> str:
    return ratio(rate(f"{PHASE}_sum", by, **labels), rate(f"{PHASE}_count", by, **labels))


def rank_time(kind: str) -> str:
    return per_step(rate("rank_time_seconds_total", PROCESS, kind=kind))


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
    return panel(reduced(stat.Panel()), title, about, unit, {title: expression}, width=4, height=4)


def run_name() -> Any:
    queries = {"{{train_run_name}}": f"max by (train_run_name) ({series('run_info')})"}
    builder = reduced(stat.Panel()).text_mode(kinds.BigValueTextMode.NAME)
    return panel(builder, "Run name", "The trainer's run_name, if it has one.", "short", queries, width=4, height=4)


def bars(title: str, about: str, unit: str, expression: str, legend: str = WHO) -> Any:
    """They show the present, or else the last hour, so that a run which has just ended still has them."""
    builder = reduced(bargauge.Panel()).orientation(kinds.VizOrientation.HORIZONTAL).min(0)
    builder.display_name(re.sub(r"\{\{(\w+)\}\}", r"${__field.labels.\1}", legend))  # A lone bar has none otherwise.
    either = f"({expression}) or ({expression.replace('$window', '1h')})"
    return panel(builder, title, about, unit, {legend: f"sort_desc(topk({WORST}, {either}))"}, instant=True)


TRAINED = per_second(rate("tokens_total", kind="real"))
MFU = f"avg({series('mfu')})"
GOODPUT = f"avg({series('goodput')})"
ABOUT_GOODPUT = "The share of this launch's wall clock, start-up included, that has gone to steps' own work."
ABOUT_HOST_BOUND = "At most this share of the latest steps had the device waiting for the host. Empty on a CPU."
ABOUT_NVML = "Empty without nvidia-ml-py."
# A run's id may be any name, so the runs are ordered by when each was first seen.
RUNS = f"sort_desc(min by (train_run_id) (min_over_time(timestamp(train_{STEP}_count)[$__range:15s])))"
RECENT = "Of the last minute's steps, and at least 20."
CLICK = "Each dot is a step: click one to open its trace in Jaeger."


def overview() -> list[Any]:
    steps = heatmap.Panel().calculate(False).exemplars_color("magenta").y_axis(heatmap.YAxisConfig().unit("s"))
    steps.color(heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).exponent(0.5).scheme("Blues").steps(32))
    memory = {
        "{{train_kind}} on the host": f"max by (train_kind) ({series('host_memory_bytes')})",
        "on the device": f"max({series('device_memory_bytes', kind='allocated')})",
    }
    processes = f"count by (train_role) ({series('rank_time_seconds_total', kind='own')})"
    by_role = f"{per_step(rate('rank_time_seconds_total', 'train_role', kind='own'))} / {processes}"
    functions = per_step(
        f"avg by (train_phase, code_function_name) (rate({series('function_time_seconds_total')}[$window]))"
    )
    return [
        figure("Step time", f"The median. {RECENT}", "s", latency("median", "step")),
        figure("Tokens a second", "Real tokens trained on, by all chosen ranks.", "short", TRAINED),
        figure("MFU", "Of the latest step. Empty if the device's peak is unknown.", "percentunit", MFU),
        figure(
            "Since last progress",
            "On the rank that has been still for longest.",
            "s",
            f"max({series('progress_age_seconds')})",
        ),
        figure("Goodput", ABOUT_GOODPUT, "percentunit", GOODPUT),
        run_name(),
        lines(
            "Step latency", f"{RECENT} {CLICK}", "s", {k: latency(k, "step") for k in ("p95", "median")}, exemplars=True
        ),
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
            {"{{train_phase}}": on_one_process(rate(f"{PHASE}_sum", "train_phase"))},
            stacked=True,
        ),
        bars(
            "Top functions",
            "Sampled seconds in a step, on a process that runs the function.",
            "s",
            functions,
            "{{train_phase}}: {{code_function_name}}",
        ),
        lines("Device waiting for the host", ABOUT_HOST_BOUND, "percentunit", spread(series("device_host_bound"))),
        lines(
            "Device utilisation",
            f"The share of the time in which any kernel ran, however small. {ABOUT_NVML}",
            "percentunit",
            spread(series("device_utilization")),
        ),
        lines(
            "Time by role",
            "Work in a step, on one process. The rest is waiting.",
            "s",
            {"{{train_role}}": by_role},
            width=8,
        ),
        lines("Memory over time", "On the fullest rank, as its steps end.", "bytes", memory, width=8),
        lines("Goodput over time", ABOUT_GOODPUT, "percentunit", {"goodput": GOODPUT}, width=8),
        lines(
            "Tokens",
            "For each second of step time, over all chosen ranks.",
            "short",
            {"{{train_kind}}": per_second(rate("tokens_total", "train_kind"))},
            width=8,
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
            {"mean of the ranks": per_second(f"avg(rate({series('flops_total')}[$window]))")},
            width=8,
        ),
        lines(
            "Cost of tracing",
            "CPU time over step time.",
            "percentunit",
            {"overhead": ratio(rate("telemetry_overhead_seconds_total"), rate(f"{STEP}_sum"))},
        ),
        lines(
            "Dropped spans",
            "For each second, by cause.",
            "short",
            {"{{train_kind}}": rate("telemetry_dropped_total", "train_kind")},
        ),
    ]


def rollouts() -> list[Any]:
    errors = series("errors_total", phase="reward")
    lengths = {
        kind: f"{how}({series('completion_length', kind=kind)})"
        for kind, how in (("max", "max"), ("median", "avg"), ("min", "min"))
    }

    def of_each_function(kind: str) -> dict[str, str]:
        return {"{{train_target}}": f"avg by (train_target) ({series('reward_score', kind=kind)})"}

    return [
        lines("Reward", "Each function's mean score in the latest batch.", "short", of_each_function("mean")),
        lines("Reward weight", "What each function's score is multiplied by.", "short", of_each_function("weight")),
        lines(
            "Reward spread",
            "The standard deviation of each function's scores on one rank. One that stays at 0 teaches nothing.",
            "short",
            of_each_function("std"),
        ),
        lines("No score", "The share of completions for which it gave None.", "percentunit", of_each_function("none")),
        lines(
            "Generation latency",
            f"In the steps that generate. {RECENT} {CLICK}",
            "s",
            {kind: latency(kind, "phase", phase="generate") for kind in ("p95", "median")},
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
            width=8,
        ),
        lines(
            "Truncation",
            "The share of the latest batch's completions that hit the limit.",
            "percentunit",
            {"truncated": f"avg({series('completion_truncated')})"},
            width=8,
        ),
        lines(
            "Decode bandwidth",
            "Weights and KV cache read in a second, across ranks. Empty for generation on a server.",
            "Bps",
            spread(series("decode_bandwidth_bytes_per_second")),
            width=8,
        ),
        lines(
            "Reward latency",
            f"p95 of each function. Async ones share the time in which they overlap. {CLICK}",
            "s",
            {"{{train_target}}": latency("p95", "phase", "train_target", phase="reward")},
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
    peak = f"max by ({PROCESS}) (last_over_time({series('device_memory_bytes', kind='peak')}[$window]))"
    retries = f"increase({series('device_allocation_retries_total')}[$window])"
    by_phase = per_step(
        rate(f"{PHASE}_sum", f"{PROCESS}, train_phase").replace('"$rank"', '"$rank", train_phase!="wait"')
    )
    usual = f"quantile by ({PEERS}, train_phase) (0.25, {by_phase})"
    excess = f"topk({WORST}, ({by_phase}) - on ({PEERS}, train_phase) group_left {usual})"
    return [
        lines(
            "Self time across ranks",
            "A step less its waiting. A gap above the median is a straggler.",
            "s",
            spread(own),
        ),
        lines(
            "Waiting across ranks", "For each step. The rank that waits least holds the others up.", "s", spread(wait)
        ),
        bars("Slowest ranks", f"The {WORST} with the most self time in a step.", "s", own),
        lines(
            "Where ranks fall behind",
            f"The {WORST} largest excesses of one rank's phase over the lower quartile of its peers.",
            "s",
            {WHO + ": {{train_phase}}": excess},
        ),
        lines("Peak memory across ranks", "Of the device, since the program last reset it.", "bytes", spread(peak)),
        bars("Fullest ranks", f"The {WORST} with the highest peak of device memory.", "bytes", peak),
        lines(
            "Reserved memory across ranks",
            "What torch's allocator holds of the device, its cache included. Near the limit is normal.",
            "bytes",
            spread(series("device_memory_bytes", kind="reserved"))
            | {"limit": f"min({series('device_memory_bytes', kind='limit')})"},
        ),
        lines(
            "Allocator retries",
            f"How often the cache was emptied to make room, on the {WORST} worst ranks. It comes before running out.",
            "short",
            {WHO: f"topk({WORST}, sum by ({PROCESS}) ({retries}))"},
        ),
        lines(
            "Power across ranks", f"What each device draws. {ABOUT_NVML}", "watt", spread(series("device_power_watts"))
        ),
        lines(
            "Throttled ranks",
            f"How many devices have their clock held down, by the reason. {ABOUT_NVML}",
            "short",
            {"{{train_kind}}": f"sum by (train_kind) ({series('device_throttled')})"},
        ),
    ]


def board(title: str, about: str, panels: list[Any]) -> str:
    def picker(name: str, query: str) -> Any:
        variable = dashboard.QueryVariable(name).label(name.title()).datasource(SOURCE).query(query)
        return variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)

    def among(name: str, label: str) -> Any:
        variable = picker(name, f'label_values(train_rank_time_seconds_total{{train_run_id="$run"}}, {label})')
        variable.multi(True).include_all(True).all_value(".*").sort(models.VariableSort.NUMERICAL_ASC)
        return variable.current(models.VariableOption(text="All", value="$__all"))

    run = picker("run", f"query_result({RUNS})").regex('/train_run_id="([^"]+)"/').sort(models.VariableSort.DISABLED)
    filters = among("role", "train_role"), among("stage", "train_pipeline_stage"), among("rank", "train_rank")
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
    for variable in (run, *filters, window):
        builder.with_variable(variable)
    for number, each in enumerate(panels, 1):
        builder.with_panel(each.id(number))
    built = builder.build()
    for link in built.links:
        link.placement = None  # The library's default hides the link in a menu.
    return json.dumps(built, cls=JSONEncoder, indent=2, sort_keys=True) + "\n"


def generate() -> dict[str, str]:
    return {
        "overview.json": board("Overview", "Where a step's time goes, and how far it is from the peak.", overview()),
        "rollouts.json": board("Rollouts", "Generation, rewards and weight sync.", rollouts()),
        "ranks.json": board("Ranks", "Which rank the others wait for.", ranks()),
    }


if __name__ == "__main__":
    for name, text in generate().items():
        (Path(__file__).parent / name).write_text(text)
