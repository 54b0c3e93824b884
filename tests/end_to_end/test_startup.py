"""The start-up hook, in fresh interpreters."""

import sys
from pathlib import Path

import pytest

from tests.support import spans
from tests.support.processes import ROOT, missing, python, run

pytestmark = [pytest.mark.slow, pytest.mark.real_clock]

LOOP = """
import torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
for _ in range(2):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
LOADED = "import sys; print(sorted({m.split('.')[0] for m in sys.modules} & {'otel_train', 'opentelemetry', 'wrapt'}))"


def test_nothing_is_loaded_until_a_training_library_is(tmp_path):
    assert python(f"import json; {LOADED}", tmp_path, OTEL_TRAIN=1).stdout == "[]\n"


def test_with_the_variable_unset_even_our_api_loads_no_sdk(tmp_path):
    code = f"import torch, otel_train\nwith otel_train.span('x'): pass\n{LOADED}"
    assert python(code, tmp_path).stdout == "['otel_train']\n"


def test_the_variable_traces_an_unedited_script_and_a_bad_setting_is_one_warning(tmp_path):
    result = python(LOOP, tmp_path, OTEL_TRAIN="Yes", OTEL_TRAIN_TIMING="fast", warnings=1)
    assert "OTEL_TRAIN_TIMING" in result.warnings[0]
    assert "events, sync or host" in result.warnings[0]
    assert result.stdout == ""
    (folder,) = (tmp_path / "otel-train-runs").iterdir()
    assert result.stderr.splitlines()[1:] == [f"otel-train: tracing run {folder.name} to {folder}"]
    assert [step.outline for step in spans.read(folder).steps()] == [["forward", "backward", "optimizer SGD"]] * 2


@pytest.mark.parametrize(
    ("variables", "warnings"),
    [({"OTEL_TRAIN": "0"}, 0), ({"OTEL_TRAIN": "please"}, 1), ({"OTEL_TRAIN": "1", "OTEL_SDK_DISABLED": "true"}, 0)],
)
def test_other_values_leave_tracing_off(tmp_path, variables, warnings):
    code = "import torch, otel_train\nwith otel_train.step(): pass"
    python(code, tmp_path, warnings=warnings, **variables)
    assert list(tmp_path.iterdir()) == []


def test_a_process_that_never_trains_leaves_no_files_and_has_one_thread_of_ours(tmp_path):
    code = """
import threading, torch
for batch in torch.utils.data.DataLoader(torch.ones(4, 2)):
    torch.nn.Linear(2, 2)(batch)
assert [thread.name for thread in threading.enumerate()] == ["MainThread", "otel-train-startup"]
"""
    assert python(code, tmp_path, OTEL_TRAIN=1).stderr == ""
    assert list(tmp_path.iterdir()) == []


def test_a_program_may_fork_at_any_moment_while_its_start_is_sampled(tmp_path):
    code = """
import os, threading, otel_train
otel_train.instrument(stacks_hz=1000)
for _ in range(150):
    if not (child := os.fork()):
        import json, gc
        otel_train.uninstrument()
        os._exit(not gc.isenabled() or threading.active_count() != 1)
    assert os.waitpid(child, 0)[1] == 0
"""
    python(code, tmp_path)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "first",
    ["from trl import GRPOTrainer", "from transformers import Trainer", "import accelerate", "import lightning"],
)
def test_a_library_that_imports_torch_itself_is_patched_once_it_is_whole(tmp_path, first):
    code = f"{first}\nimport pathlib\nfrom tests.support import tiny\ntiny.grpo(pathlib.Path()).train()"
    python(code, tmp_path, OTEL_TRAIN=1)
    assert spans.read(tmp_path / "otel-train-runs").steps()[0].outline == [
        *("data", "generate transformers", "reward length", "advantages"),
        *("forward", "backward", "clip", "optimizer AdamW"),
    ]


def test_all_ways_of_switching_on_together_export_each_span_once(tmp_path, endpoint):
    """This loads the entry point just as `opentelemetry-instrument` does, after a distro has set a provider."""
    code = f"""
import sys
from importlib.metadata import entry_points
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
trace.set_tracer_provider(provider := TracerProvider())
provider.add_span_processor(export.BatchSpanProcessor(OTLPSpanExporter()))
entry_points(group="opentelemetry_instrumentor")["otel_train"].load()().instrument(skip_dep_check=True)
assert "torch" not in sys.modules
import torch, otel_train
otel_train.instrument()
{LOOP}"""
    python(code, tmp_path, OTEL_TRAIN=1, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url)
    assert sorted(s.name for s in endpoint.spans if s.name != "gc") == sorted(
        ["step", "rank 0", "forward", "backward", "optimizer SGD"] * 2
    )


def test_opentelemetry_instrument_itself_switches_tracing_on(tmp_path, endpoint):
    programs = ROOT / ".venv-oldest/bin"  # No release of the command accepts the newest SDK.
    if not (programs / "opentelemetry-instrument").exists():
        missing("opentelemetry-distro is not installed: run `make test-all`")
    variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint.url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    run([programs / "opentelemetry-instrument", programs / "python", "-c", LOOP], tmp_path, **variables)
    assert [step.outline for step in endpoint.spans.steps()] == [["forward", "backward", "optimizer SGD"]] * 2
    assert endpoint.spans[0].resource["telemetry.auto.version"] == "0.51b0"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_the_variable_the_demo_and_the_stack_work(tmp_path, source):
    if source == "wheel":
        run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        requirement = f"git+file://{ROOT}"
    run([sys.executable, "-m", "venv", "venv"], tmp_path)
    programs = tmp_path / "venv/bin"
    run([programs / "pip", "install", "--no-deps", requirement], tmp_path, PYTHONPATH="")
    # The libraries are borrowed from here. A path in a .pth file does not bring that folder's own hooks along.
    (site,) = tmp_path.glob("venv/lib/*/site-packages")
    (site / "libraries.pth").write_text(str(Path(pytest.__file__).parents[1]))

    where = run(
        [programs / "python", "-c", f"{LOOP}import otel_train; print(otel_train.__file__)"],
        tmp_path,
        PYTHONPATH="",
        OTEL_TRAIN=1,
    )
    assert where.stdout.startswith(str(site))
    assert len(spans.read(tmp_path / "otel-train-runs").steps()) == 2
    if source == "wheel":
        assert "reward judge" in run([programs / "otel-train", "demo"], tmp_path, PYTHONPATH="").stdout
    run([programs / "otel-train", "report", "--html"], tmp_path, PYTHONPATH="")
    run([programs / "otel-train", "stack", "stack"], tmp_path, PYTHONPATH="")
    assert (tmp_path / "stack/deploy/grafana/datasources.yaml").exists()
