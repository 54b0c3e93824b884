"""The memory of jobs that live: the account of a step's peak, the headroom, and what holds a leak."""

import json
import sys

import pytest

from tests.support import capped, spans
from tests.support.processes import cli, kinds, of_kind, report, run

pytestmark = pytest.mark.slow

# Each has the phase of its peak, and the kind that is largest there.
PEAKS = {
    "roomy": ("backward", "activations"),
    "roomy_checkpointing": ("backward", "activations"),
    "peak_in_loss": ("backward", "logits"),
    "peak_in_update": ("optimizer", "optimizer"),
    "tight": ("backward", "activations"),
}
HOLDERS = {
    "keeps_features": ("float32 tensors of 512 x 512", "`Statistics.features`"),
    "keeps_graph": ("of activations)", "`running_total` in leaking (memory.py)"),
    "keeps_records": ("float32 tensors of n x 512", "`replay` in leaking (memory.py)"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("simulated")


@pytest.fixture(scope="module")
def simulated(folder, capped_library):
    others = "keeps_nothing", "retries", "peak_in_fsdp", "whole_curriculum", "skips", "contrastive"
    return capped.results(folder, capped_library, [*PEAKS, *HOLDERS, *others])


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    return capped.results(tmp_path_factory.mktemp("cuda"), "cuda", [*PEAKS, "keeps_graph", "retries"])


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def results(request):
    return request.getfixturevalue(request.param)


def check_peak(result, phase, largest):
    memory, highest = result.memory, result.tries["untraced"]["truths"]["0"]["highest"]
    assert (memory["at"], memory["phase"]) == ("peak", phase)
    assert max(memory["by_kind"], key=memory["by_kind"].get) == largest
    assert sum(memory["by_kind"].values()) == memory["allocated_bytes"] == pytest.approx(highest, rel=0.02)
    assert memory["headroom_bytes"] == pytest.approx(memory["limit_bytes"] - highest, abs=0.02 * highest)
    for kind in ("weights", "optimizer"):
        assert memory["by_kind"][kind] == pytest.approx(result.truth[kind], abs=0.02 * highest)
    result.check_advice()


@pytest.mark.parametrize("name", PEAKS)
def test_the_account_of_a_steps_peak(results, name):
    check_peak(results[name], *PEAKS[name])


def test_the_same_under_fsdp(simulated):
    check_peak(simulated["peak_in_fsdp"], "backward", "activations")


@pytest.mark.parametrize(
    ("name", "change", "figure"),
    [
        ("roomy", "larger batch", "larger_batch_bytes"),
        ("roomy_checkpointing", "larger batch", "larger_batch_bytes"),
        ("roomy_checkpointing", "no checkpointing", "without_checkpointing_bytes"),
    ],
)
def test_what_more_would_need_is_never_too_little(results, name, change, figure):
    needed = results[name].tries[change]["truths"]["0"]["highest"]
    assert needed <= results[name].memory[figure] <= 1.3 * needed


def test_only_a_job_that_is_near_its_limit_is_warned(simulated):
    assert [name for name, result in simulated.items() if "memory" in kinds(result.report)] == ["tight", "skips"]
    assert "ran out of memory 4 times, and went on" in simulated["skips"].words
    assert "fragmented" not in simulated["skips"].words
    assert simulated["tight"].memory["larger_batch"] is None


def test_no_larger_batch_is_foretold_for_a_loss_that_compares_all_rows(simulated):
    memory = simulated["contrastive"].memory
    assert (memory["headroom_bytes"] > 0.9 * memory["limit_bytes"], memory["larger_batch"]) == (True, None)


def test_the_terminal_and_the_page_show_it(simulated, folder, tmp_path):
    runs = folder / "roomy/traced/otel-train-runs"
    text = cli("report", runs, "--html", tmp_path / "page.html") + cli("report", runs)
    for shown in (text, (tmp_path / "page.html").read_text()):
        assert "Device memory at the peak of step 2, in backward: 128.0 MiB" in shown
        assert "in place of 4 would need up to" in shown


def test_a_program_that_retries_goes_on_as_it_would_untraced(results):
    result = results["retries"]
    traced, untraced = result.truth, result.tries["untraced"]["truths"]["0"]
    assert (traced["returned"], traced["checksum"]) == (untraced["returned"], untraced["checksum"])
    assert (result.fits, "crash" in kinds(result.report), result.memory["at"]) == (True, False, "peak")
    assert result.memory["batch"] == traced["returned"]
    assert result.logs[0].count("ran out of memory") == 1


@pytest.mark.parametrize("name", HOLDERS)
def test_a_leak_names_what_holds_it(simulated, folder, name):
    (leak,) = of_kind(simulated[name].report, "leak")
    assert [words for words in HOLDERS[name] if words not in leak["summary"]] == []
    assert simulated[name].memory["larger_batch"] is None
    assert "secret" not in "".join(spans.lines(folder / name / "traced/otel-train-runs"))


def test_the_same_on_any_device(results):
    assert "`running_total`" in of_kind(results["keeps_graph"].report, "leak")[0]["summary"]


def test_no_growth_brings_no_search(simulated, folder):
    assert "leak" not in kinds(simulated["keeps_nothing"].report) + kinds(simulated["whole_curriculum"].report)
    steps = spans.read(folder / "keeps_nothing/traced/otel-train-runs").steps()
    found = [json.loads(step["train.memory.growth"]) for step in steps if "train.memory.growth" in step]
    assert [growth for growth in found if not growth["is_host"]] == []


ON_THE_HOST = """
import sys, numpy, torch
from tests.jobs import sleep
kept, how = [], sys.argv[1]
# Each is too large for the C library to take from memory that was freed earlier.
MAKE = {"tensors": lambda: torch.ones(9, 2**20), "arrays": lambda: numpy.ones((9, 2**19))}
MAKE["bytes"] = lambda: b"1" * (9 << 22)
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 120 if how == "worker" else 20
    def __getitem__(self, index):
        if how == "worker":
            kept.append(numpy.ones(1_500_000))
        return torch.ones(4)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters())
for row in torch.utils.data.DataLoader(Rows(), num_workers=how == "worker"):
    model(row).sum().backward()
    optimizer.step()
    sleep(0.02 if how == "worker" else 0.1)
    if how == "by a name from the data":
        globals().setdefault("_".join(["patient", "smith"]), []).append(MAKE["tensors"]())
    elif how in MAKE:
        kept.append(MAKE[how]())
"""


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("tensors", ["float32 tensors of 9 x 1,048,576", "held by `kept` in job.py"]),
        ("arrays", ["float64 arrays of 9 x 524,288", "held by `kept` in job.py"]),
        ("by a name from the data", ["held by a global variable in job.py"]),
        ("bytes", ["explain little of it"]),
        ("worker", ["DataLoader workers"]),
        ("nothing", None),
    ],
)
def test_a_leak_on_the_host(tmp_path, how, words):
    (tmp_path / "job.py").write_text(ON_THE_HOST)
    run([sys.executable, "job.py", how], tmp_path, OTEL_TRAIN=1)
    leaks = of_kind(report(tmp_path / "otel-train-runs"), "leak")
    assert [[part for part in words if part not in leak["summary"]] for leak in leaks] == ([[]] if words else [])
