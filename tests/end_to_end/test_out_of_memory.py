"""Jobs that run out of a device's memory, and then run again as their reports advise."""

import json
import sys

import pytest

from tests.support import capped, spans
from tests.support.capped import MIB
from tests.support.launchers import ENGINES_ON_CPU, engine
from tests.support.processes import cli, kinds, python, report, run

pytestmark = pytest.mark.slow

# Each has its phase, what set the step apart, and the kinds that its job has planted as most of the memory.
ON_ANY_DEVICE = {
    "large_batch": ("forward", "first_step", "activations"),
    "large_vocabulary": ("backward", "first_step", "logits"),
    "long_sample": ("forward", "larger_batch", "activations"),
    "adam_state": ("optimizer", "first_update", "weights gradients optimizer"),
    "keeps_outputs": ("eval", "evaluation", "other"),
    "adam_temporaries": ("optimizer", "first_update", "weights gradients optimizer"),
    "second_step": ("forward", "second_step", "activations optimizer"),
    "evaluation": ("eval", "evaluation", "logits optimizer weights"),
    "rollout": ("generate", "rollout", "kv_cache"),
    "images": ("forward", "first_step", "activations"),
    "eager_attention": ("forward", "first_step", "activations"),
    "autocast": ("forward", "first_step", "activations"),
    "accumulation": ("forward", "first_step", "activations"),
    "lora": ("forward", "first_step", "activations"),
    "checkpointing": ("backward", "first_step", "activations"),
    "reentrant": ("backward", "first_step", "activations"),
    "leaked_features": ("backward", "growth", "other"),
    "leaked_graph": ("backward", "growth", "activations"),
}
SIMULATED = dict.fromkeys(("no_observer", "fragmented", "shared_device", "ddp", "fsdp"), ON_ANY_DEVICE["large_batch"])
SIMULATED["no_observer_in_backward"] = ON_ANY_DEVICE["checkpointing"]
SIMULATED |= {
    "latest_output": ("eval", "evaluation", "logits"),
    "curriculum": ("backward", None, "logits"),
    "teacher": ("logprobs", None, "other"),
    "perceptual_loss": ("forward", "first_step", "activations"),
    "gradient_penalty": ("backward", "first_step", "activations"),
    "preferences": ("forward", "first_step", "activations logits"),
}
UNFORESEEABLE = ("teacher_at_once", "two_views", "unrolled")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("simulated")


@pytest.fixture(scope="module")
def simulated(folder, capped_library):
    return capped.results(folder, capped_library, [*ON_ANY_DEVICE, *SIMULATED, *UNFORESEEABLE])


@pytest.fixture(scope="module")
def cuda(tmp_path_factory):
    return capped.results(tmp_path_factory.mktemp("cuda"), "cuda", ON_ANY_DEVICE)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def results(request):
    return request.getfixturevalue(request.param)


def check(result, phase, difference, planted):
    memory, truth = result.memory, result.truth
    assert (result.fits, kinds(result.report)[0], memory["at"]) == (False, "crash", "error")
    assert (memory["phase"], memory["difference"]) == (phase, difference)
    assert sum(memory["by_kind"].values()) == memory["allocated_bytes"] == pytest.approx(truth["allocated"], rel=0.05)
    misplaced = sum(abs(memory["by_kind"][kind] - truth[kind]) for kind in ("weights", "gradients", "optimizer"))
    assert misplaced <= 0.1 * memory["allocated_bytes"]
    assert result.share(*planted.split()) > 0.5
    assert "otel-train: warning" not in "".join(result.logs)
    result.check_advice()


@pytest.mark.parametrize("name", ON_ANY_DEVICE)
def test_the_account_is_right_and_the_advice_fits(results, name):
    check(results[name], *ON_ANY_DEVICE[name])


@pytest.mark.parametrize("name", SIMULATED)
def test_the_same_on_other_devices_on_two_ranks_and_in_other_loops(simulated, name):
    check(simulated[name], *SIMULATED[name])


@pytest.mark.parametrize("name", UNFORESEEABLE)
def test_a_first_step_that_has_more_to_do_than_its_model_shows_gets_no_guess(simulated, name):
    assert (simulated[name].memory["batch_that_fits"], simulated[name].memory["remedies"]) == (None, [])
    assert "We cannot tell what batch would fit" in simulated[name].words


@pytest.mark.parametrize(
    ("name", "remedy", "has_batch"),
    [
        ("large_batch", "checkpointing", True),
        ("large_vocabulary", "fused_loss", True),
        ("adam_state", "smaller_optimizer", False),
        ("adam_temporaries", "fused_optimizer", False),
        ("keeps_outputs", "stop_keeping", False),
        ("leaked_graph", "stop_keeping", False),
    ],
)
def test_the_remedy_is_the_one_for_the_cause(results, name, remedy, has_batch):
    memory = results[name].memory
    assert (remedy in memory["remedies"], memory["batch_that_fits"] is not None) == (True, has_batch)


def test_the_figures_that_follow_from_the_shapes(simulated):
    assert simulated["large_batch"].share("activations") > 0.9
    assert simulated["large_vocabulary"].memory["by_kind"]["logits"] == 2 * 4 * 128 * 32000 * 4
    assert "checkpointing" not in simulated["large_vocabulary"].words
    assert simulated["adam_state"].memory["needed_bytes"] == pytest.approx(5 * 32 * MIB, rel=0.01)
    assert "No batch size cures this" in simulated["adam_state"].words
    assert "at step 12, on a batch of 4 x 900 tokens (usually 4 x " in simulated["long_sample"].words
    assert "length" in simulated["long_sample"].tries
    assert "of 4 x 64 x 32 x 32" in simulated["keeps_outputs"].words
    assert "held by `all_scores` in validate (memory.py)" in simulated["keeps_outputs"].words
    assert "held by `Statistics.features`" in simulated["leaked_features"].words


def test_what_torch_has_not_allocated_is_beside_the_kinds(simulated):
    fragmented, shared = simulated["fragmented"].memory, simulated["shared_device"].memory
    assert (fragmented["fragmented_bytes"], fragmented["other_processes_bytes"]) == (20 * MIB, 0)
    assert (shared["fragmented_bytes"], shared["other_processes_bytes"]) == (0, 40 * MIB)
    assert ("expandable_segments" in fragmented["remedies"], "other_processes" in shared["remedies"]) == (True, True)
    assert "expandable_segments" not in simulated["large_batch"].words


def test_stderr_the_failed_span_and_a_collectors_file_say_the_same(simulated, folder, tmp_path):
    result, runs = simulated["large_batch"], folder / "large_batch/traced/otel-train-runs"
    (said,) = (line for line in result.logs[0].splitlines() if "ran out of memory" in line)
    assert said == f"otel-train: {result.words.replace('Rank 0', 'This process')}"
    account = json.loads(spans.read(runs).one("forward")["train.memory.account"])
    assert account["by_kind"] == result.memory["by_kind"]
    (tmp_path / "traces.jsonl").write_text("".join(spans.lines(runs)))
    assert report(tmp_path / "traces.jsonl")["memory"] == result.memory
    assert "Device memory at the error: 64.0 MiB" in cli("report", runs)


def test_under_zero_and_beside_vllm(tmp_path, capped_library):
    variables = {name: value for name, value in ENGINES_ON_CPU.items() if name != "VLLM_CPU_KVCACHE_SPACE"}
    variables["VLLM_ENABLE_V1_MULTIPROCESSING"] = 0
    found = capped.results(tmp_path, capped_library, ["zero_2", "zero_3", "vllm"], engine("python"), **variables)
    for name in ("zero_2", "zero_3"):
        check(found[name], "forward", "larger_batch", "activations")
    check(found["vllm"], "forward", "first_step", "kv_cache")
    assert found["vllm"].memory["by_kind"]["kv_cache"] == pytest.approx(64 * MIB, rel=0.01)
    assert "vllm_share" in found["vllm"].tries


ON_CAPPED = """
import sys, torch
from tests.support import capped
device = capped.Simulated(sys.argv[1], 32 * capped.MIB)
"""


def on_capped(code, folder, library):
    (folder / "job.py").write_text(ON_CAPPED + code)
    command = [sys.executable, "job.py", library]
    result = run(command, folder, check=False, OTEL_TRAIN=1, OTEL_TRAIN_DEVICE="npu")
    assert "OutOfMemoryError" in result.stderr
    return report(folder / "otel-train-runs")


def test_weights_that_do_not_fit_get_an_account_and_no_batch(tmp_path, capped_library):
    code = """
torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
layers = []
while True:
    layers.append(torch.nn.Linear(1024, 1024, bias=False))
"""
    result = on_capped(code, tmp_path, capped_library)
    assert result["memory"]["by_kind"]["weights"] == pytest.approx(30 * MIB, abs=2 * MIB)
    assert (result["memory"]["batch_that_fits"], "no help" in result["findings"][0]["advice"]) == (None, True)


def test_a_compiled_model_gets_an_account_and_no_guess(tmp_path, capped_library):
    code = """
model = torch.nn.Sequential(*(layer for _ in range(8) for layer in (torch.nn.Linear(256, 256), torch.nn.GELU())))
optimizer = torch.optim.SGD(model.parameters())
torch.compile(model, backend="aot_eager")(torch.ones(4096, 256)).sum().backward()
"""
    result = on_capped(code, tmp_path, capped_library)
    assert result["memory"]["by_kind"]["weights"] == pytest.approx(2 * MIB, rel=0.01)
    assert result["memory"]["by_kind"]["activations"] > 20 * MIB
    assert result["memory"]["batch_that_fits"] is None
    assert "We cannot tell what batch would fit" in result["findings"][0]["advice"]


def test_a_trainers_evaluation_that_keeps_its_logits_fills_the_host(tmp_path):
    code = """
import resource, psutil, torch, transformers
from tests.support import tiny
class Limit(transformers.TrainerCallback):
    def on_step_end(self, *_, **__):
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, -1))
rows = [{"input_ids": [2] * 64, "labels": [2] * 64}] * 1000
options = {"max_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 16}
arguments = transformers.TrainingArguments("output", **tiny.QUIET | options)
model = tiny.model(vocab_size=8192)
transformers.Trainer(model, arguments, None, rows, rows, compute_metrics=lambda _: {}, callbacks=[Limit]).train()
"""
    python(code, tmp_path, check=False, OTEL_TRAIN=1)
    result = report(tmp_path / "otel-train-runs")
    (crash,), memory = result["findings"][:1], result["memory"]
    assert (memory["on_host"], memory["batch_that_fits"], memory["remedies"]) == (True, None, ["stop_keeping"])
    assert memory["by_kind"]["logits"] > 0.9 * memory["allocated_bytes"]
    assert "preprocess_logits_for_metrics" in crash["advice"]
