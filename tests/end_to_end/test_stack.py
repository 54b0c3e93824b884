"""The compose stack. No container runs here: the files are checked against one another and against real servers."""

import json
import math
import re
from urllib.parse import urlsplit

import pynvml
import pytest
import yaml

import otel_train
from dashboards.generate import generate
from tests.support import nvml, prometheus, servers, spans, tiny
from tests.support.launchers import launcher
from tests.support.processes import ROOT, cli, program, report, run

DEPLOY = ROOT / "deploy"
BOARDS = {path.name: json.loads(path.read_text()) for path in (ROOT / "dashboards").glob("*.json")}
PANELS = [panel for board in BOARDS.values() for panel in board["panels"]]
OF_A_DEVICE = {"Device waiting for the host", "Device utilisation", "Power across ranks", "Throttled ranks"}
OF_A_DEVICE |= {"Reserved memory across ranks", "Allocator retries"}
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]


def config(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def compose(*files, **variables):
    options = [part for name in ("compose.yaml", *files) for part in ("-f", name)]
    return json.loads(
        run([program("docker-compose"), *options, "config", "--format=json"], DEPLOY, **variables).stdout
    )["services"]


def test_images_are_pinned_ports_are_local_and_mounts_exist():
    services = compose("compose.token.yaml", OTLP_TOKEN="x")
    for name, service in services.items():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert service["restart"] == ("no" if name == "permissions" else "unless-stopped")
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}
        mounts = {v["target"]: v["source"] for v in service["volumes"] if v["type"] == "bind"}
        assert all((ROOT / source).exists() for source in mounts.values())
        assert {
            flag.partition("=")[2] for flag in service.get("command") or () if flag.startswith("--config")
        } <= mounts.keys()
    assert services["grafana"]["environment"]["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert services["grafana"]["environment"]["GF_PLUGINS_PREINSTALL_DISABLED"] == "true"


def test_the_otlp_ports_open_to_other_hosts_only_with_a_token():
    def opened(services):
        ports = [port for service in services.values() for port in service.get("ports", ())]
        return {port["target"] for port in ports if port["host_ip"] != "127.0.0.1"}

    assert opened(compose(OTLP_BIND="0.0.0.0", OTLP_TOKEN="x")) == set()
    guarded = compose("compose.token.yaml", OTLP_BIND="0.0.0.0", OTLP_TOKEN="x")
    assert (opened(guarded), len(guarded["collector"]["ports"])) == ({4317, 4318}, 2)
    assert "--config=/etc/otelcol/token.yaml" in guarded["collector"]["command"]
    command = [program("docker-compose"), "-f", "compose.yaml", "-f", "compose.token.yaml", "config"]
    refused = run(command, DEPLOY, check=False, OTLP_BIND="0.0.0.0", OTLP_TOKEN="")
    assert (refused.returncode, "set OTLP_TOKEN" in refused.stderr) == (1, True)


def test_services_find_one_another():
    services, collector, jaeger = config("compose.yaml")["services"], config("collector.yaml"), config("jaeger.yaml")
    (source,) = config("grafana/datasources.yaml")["datasources"]
    listening = {
        "jaeger": jaeger["receivers"]["otlp"]["protocols"]["http"]["endpoint"],
        "prometheus": services["prometheus"]["ports"][0],
    }
    for url in map(
        urlsplit, [source["url"], *(e["endpoint"] for e in collector["exporters"].values() if "endpoint" in e)]
    ):
        assert listening[url.hostname].endswith(f":{url.port}")
    for setup in (collector, jaeger):
        for pipeline in setup["service"]["pipelines"].values():
            assert all(set(names) <= setup[kind].keys() for kind, names in pipeline.items())
    published = [port.rpartition(":")[2] for port in services["collector"]["ports"]]
    assert published == [p["endpoint"].rpartition(":")[2] for p in collector["receivers"]["otlp"]["protocols"].values()]
    assert "records:/records" in services["collector"]["volumes"]
    assert collector["exporters"]["file"]["path"].startswith("/records/")
    assert (
        f":{urlsplit(source['jsonData']['exemplarTraceIdDestinations'][0]['url']).port}:"
        in services["jaeger"]["ports"][0]
    )
    assert (
        f"../dashboards:{config('grafana/dashboards.yaml')['providers'][0]['options']['path']}:ro"
        in services["grafana"]["volumes"]
    )
    assert set(re.findall(r'"type": "prometheus", "uid": "(\w+)"', json.dumps(BOARDS))) == {source["uid"]}


def test_the_committed_dashboards_are_the_generators_and_every_panel_is_described():
    assert {name: json.loads(text) for name, text in generate().items()} == BOARDS
    assert all(panel["description"] and panel["fieldConfig"]["defaults"]["unit"] for panel in PANELS)
    assert all('train_run_id="$run"' in query and "$rank" in query for query in QUERIES)


def test_a_lone_bar_has_its_name_and_the_links_are_in_sight():
    bars = {panel["title"]: panel["fieldConfig"]["defaults"] for panel in PANELS if panel["type"] == "bargauge"}
    assert all("${__field.labels." in defaults["displayName"] for defaults in bars.values())
    assert bars["Slowest ranks"]["displayName"] == "${__field.labels.train_role} ${__field.labels.train_rank}"
    assert not any("placement" in link for board in BOARDS.values() for link in board["links"])


def test_every_label_in_a_query_is_emitted_or_promoted():
    text = " ".join([*QUERIES, *(rule["expr"] for rule in config("alerts.yaml")["groups"][0]["rules"])])
    lists = re.findall(r"(?:by|on) \(([^)]*)\)", text)
    used = {*re.findall(r"(\w+)(?:=~|!=|=)\"", text), *re.findall(r"\w+", " ".join(lists))}
    known = [
        *prometheus.PROMOTED,
        "train.phase",
        "train.target",
        "train.kind",
        "train.run.name",
        "code.function.name",
        "le",
    ]
    assert used <= {label.replace(".", "_") for label in known}


def test_the_alert_rules():
    assert "SUCCESS" in run([program("promtool"), "test", "rules", "alerts.test.yaml"], ROOT / "tests/data").stdout


def test_the_stack_command_writes_the_same_files_and_overwrites_no_edit(tmp_path):
    cli("stack", tmp_path)
    written = {path.relative_to(tmp_path): path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert written == {
        path.relative_to(ROOT): path.read_bytes() for path in [*DEPLOY.rglob("*.yaml"), *ROOT.glob("dashboards/*.json")]
    }
    (tmp_path / "deploy/compose.yaml").write_text("mine")
    assert "nothing was written" in cli("stack", tmp_path, status=1)


def shown(ask, run_id, when):
    """Return what each panel's queries give, by the panel's title."""

    def values(query):
        query = re.sub(r"\$(rank|role|stage)", ".*", query.replace("$run", run_id).replace("$window", "1m"))
        return [(labels, value) for labels, value in ask(query, when) if math.isfinite(value)]

    return {panel["title"]: [values(target["expr"]) for target in panel["targets"]] for panel in PANELS}


def check_panels(folder, endpoint, now):
    """Check the panels of the demo's run against its report. Return what they show."""
    reported = report(folder / "otel-train-runs")
    with prometheus.holding(endpoint, folder) as ask:
        panels = shown(ask, reported["run_id"], now + 10)
        later = shown(ask, reported["run_id"], now + 600)
    empty = {title for title, queries in panels.items() if not any(queries)}
    assert empty == {"MFU", "MFU over time", "Weight sync", "Weight sync rate", *OF_A_DEVICE}
    assert later["Slowest ranks"][0]
    assert later["Top functions"][0]

    def figure(title, query=0, **labels):
        (value,) = (value for found, value in panels[title][query] if labels.items() <= found.items())
        return pytest.approx(value, rel=0.05)

    phases = {phase["target"] or phase["phase"]: phase for phase in reported["phases"]}
    assert figure("Step time") == reported["step_median_seconds"]
    assert figure("Step latency") == reported["step_p95_seconds"]
    assert figure("Generation latency", 1) == phases["transformers"]["median_seconds"]
    assert figure("Reward latency", train_target="judge") == phases["judge"]["p95_seconds"]
    assert figure("Goodput") == reported["job"]["goodput"]
    assert figure("Run name", train_run_name="demo") == 1
    assert panels["Tokens a second"][0][0][1] == pytest.approx(reported["rates"]["tokens_per_second"], rel=0.3)
    return panels


@pytest.mark.slow
def test_a_run_at_the_default_interval_fills_the_panels_with_the_reports_figures(tmp_path, endpoint, clock):
    def judge(completions, **_):
        clock.sleep(0.2)
        return list(range(len(completions)))

    policy = tiny.model()
    policy.model.register_forward_hook(lambda *_: clock.sleep(0.01))
    otel_train.instrument(dir=tmp_path / "otel-train-runs")
    tiny.grpo(tmp_path, [judge], policy, max_steps=12, run_name="demo").train()
    otel_train.uninstrument()
    check_panels(tmp_path, endpoint, clock.wall_nanoseconds() / 1e9)


@pytest.mark.slow
def test_two_ranks_feed_the_other_panels_and_a_slow_step_leads_to_its_trace(tmp_path, jaeger, clock):
    plan = [{"name": "job", "phase": "reward", "fault": 1.5, "at": [10], "steps": 20, "syncs": True}]
    with servers.Endpoint(forward=jaeger.take) as relay:
        settings = {"OTEL_EXPORTER_OTLP_ENDPOINT": relay.url, "OTEL_TRAIN_PEAK_TFLOPS": 1}
        run([*launcher(2), "-m", "tests.jobs.planted", json.dumps(plan)], tmp_path, **settings)
    with prometheus.holding(relay, tmp_path) as ask:
        panels = shown(ask, "job", clock.wall_nanoseconds() / 1e9 + 10)
    assert {title for title, queries in panels.items() if not any(queries)} == {"Run name", *OF_A_DEVICE}
    assert len(panels["Slowest ranks"][0]) == 2

    points = list(prometheus.points(relay))
    alerts = " ".join(rule["expr"] for rule in config("alerts.yaml")["groups"][0]["rules"])
    used = {re.sub("_(total|sum)$", "", name) for name in re.findall(r"(train_\w+)[{\[]", alerts)}
    assert used - {name for name, *_ in points} == {"train_device_allocation_retries"}  # A CPU has no allocator.

    exemplars = [e for name, *_, point in points if "step_duration" in name for e in point.get("exemplars", ())]
    slowest = max(exemplars, key=lambda exemplar: exemplar["asDouble"])
    recorded = spans.read(tmp_path / "otel-train-runs")
    assert slowest["traceId"] == recorded.steps()[9].trace_id
    served = jaeger.whole_trace(recorded, step=10)
    assert max(span["duration"] for span in served if span["operationName"] == "reward judge") >= 1.5e6


@pytest.mark.slow
def test_the_panels_of_a_device_and_the_newest_run_first(tmp_path, endpoint, clock, npu, monkeypatch):
    nvml.install(monkeypatch, npu, reasons=pynvml.nvmlClocksEventReasonHwThermalSlowdown)
    statistics = {"reserved_bytes": {"all": {"current": 700}}, "num_alloc_retries": 0}
    npu.memory_stats_as_nested_dict = lambda index: statistics
    for name in ("zebra", "aardvark", "mole"):
        otel_train.instrument(dir=tmp_path / "runs", run_id=name, device="npu", stacks_hz=0)
        for _ in range(30):
            with otel_train.step():
                with otel_train.span("forward"):
                    npu.launch(0.75)
                npu.synchronize()
                clock.sleep(0.25)
        otel_train.uninstrument()
    (picker,) = (one for one in BOARDS["overview.json"]["templating"]["list"] if one["name"] == "run")
    query = picker["query"].removeprefix("query_result").replace("$__range", "30m")
    with prometheus.holding(endpoint, tmp_path) as ask:
        now = clock.wall_nanoseconds() / 1e9 + 10
        panels, runs = shown(ask, "mole", now), [labels["train_run_id"] for labels, _ in ask(query, now)]
    assert runs == ["mole", "aardvark", "zebra"]
    figures = {title: panels[title][0][0][1] for title in OF_A_DEVICE}
    assert figures == {
        "Device waiting for the host": pytest.approx(0.25, abs=0.01),
        "Device utilisation": nvml.UTILIZATION / 100,
        "Power across ranks": nvml.MILLIWATTS / 1000,
        "Throttled ranks": 1,
        "Reserved memory across ranks": 700,
        "Allocator retries": 0,
    }
