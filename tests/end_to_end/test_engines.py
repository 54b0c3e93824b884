"""The real vLLM and DeepSpeed, in the environment that `make test-all` builds for them."""

import json
import urllib.request

import pytest

from tests.support import oracle, servers, spans, tiny
from tests.support.launchers import ENGINES_ON_CPU, by_deepspeed, engine, launcher
from tests.support.processes import cli, faults, free_port, report, run, started, until

pytestmark = pytest.mark.slow

SHAPE = {"hidden_size": 128}  # vLLM needs heads of 32 or more.
UPDATE = ["forward", "backward", "clip", "optimizer AdamW"]


def job(folder, name, **variables):
    tiny.saved(folder / "model", **SHAPE)
    run(
        [engine("python"), "-m", "tests.jobs.with_vllm", name],
        folder,
        OTEL_TRAIN=1,
        MASTER_PORT=free_port(),
        **ENGINES_ON_CPU,
        **variables,
    )
    (only,) = (folder / "otel-train-runs").iterdir()
    return spans.read(only)


@pytest.mark.real_clock  # vLLM's own timestamps must lie within our span.
def test_vllm_alone(tmp_path):
    found = job(tmp_path, "alone")
    assert [(span.name, span.parent_id) for span in found] == [
        (name, "") for name in ("generate vllm", "generate vllm", "sleep vllm", "wake vllm")
    ]
    prompts, lengths, reasons = zip(*json.loads((tmp_path / "seen.json").read_text()), strict=True)
    generate, chat = found[:2]
    assert (generate["gen_ai.usage.input_tokens"], generate["gen_ai.usage.output_tokens"]) == (3 * 8, sum(lengths))
    assert (generate["train.completion.min_tokens"], generate["train.completion.max_tokens"]) == (
        min(lengths),
        max(lengths),
    )
    assert generate["train.completion.truncated_share"] == reasons.count("length") / 6
    assert generate["train.flops"] == pytest.approx(oracle.generation(tiny.model(**SHAPE), prompts, lengths), rel=0.002)
    assert (
        0
        < sum(generate[f"train.generate.{stage}_seconds"] for stage in ("queue", "prefill", "decode"))
        < generate.seconds
    )
    assert generate["train.memory.bytes_per_second"] > 0
    assert chat["gen_ai.usage.input_tokens"] == 3 * 2
    assert "generate vllm" in cli("report", tmp_path / "otel-train-runs")


def check_grpo(folder, steps):
    assert [step.outline[:9] for step in steps] == [
        ["data", "weight_sync", "generate vllm", "reward seen_lengths", "advantages", *UPDATE]
    ] * 2
    seen = list(map(int, (folder / "seen.jsonl").read_text().split()))
    assert [step.one("generate vllm")["gen_ai.usage.output_tokens"] for step in steps] == seen
    assert steps[1].one("weight_sync")["train.weight_sync.bytes"] == 4 * tiny.model(**SHAPE).num_parameters()


def test_trl_with_vllm_colocated(tmp_path):
    steps = job(tmp_path, "colocated", OTEL_TRAIN_PEAK_TFLOPS=1).steps()
    check_grpo(tmp_path, steps)
    assert steps[1].one("generate vllm")["train.mfu"] > 0


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    tiny.saved(folder / "model", **SHAPE)
    with servers.Endpoint() as endpoint:
        command = [
            engine("vllm"),
            "serve",
            "model",
            "--host=127.0.0.1",
            f"--port={port}",
            "--enforce-eager",
            "--dtype=float32",
        ]
        command += ["--max-model-len=128", "--gpu-memory-utilization=0.1", "--logprobs-mode=processed_logprobs"]
        command.append(f"--otlp-traces-endpoint={endpoint.url}/v1/traces")
        settings = {
            "VLLM_SERVER_DEV_MODE": 1,
            "OTEL_TRAIN": 1,
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
            "OTEL_BSP_SCHEDULE_DELAY": 200,
        }
        with started(command, folder, TEST_CLOCK="real", **ENGINES_ON_CPU, **settings) as process:
            url = f"http://127.0.0.1:{port}"
            until(lambda: process.poll() is not None or urllib.request.urlopen(f"{url}/health"))
            assert process.poll() is None, process.log.read_text()[-4000:]
            yield url, endpoint, folder / "otel-train-runs"


def requests_under(endpoint, span):
    return [
        s for s in endpoint.spans.named("llm_request") if (s.trace_id, s.parent_id) == (span.trace_id, span.span_id)
    ]


def test_a_servers_own_spans_appear_under_our_generate(tmp_path, server):
    url, endpoint, its_runs = server
    found = job(tmp_path, "served", SERVER=url, OTEL_TRAIN_PEAK_TFLOPS=1)
    check_grpo(tmp_path, found.steps())
    *in_steps, chat = found.named("generate vllm")
    until(lambda: [len(requests_under(endpoint, span)) for span in (*in_steps, chat)] == [4, 4, 1])
    assert in_steps[0]["train.flops"] > 0
    assert not {"train.mfu", "train.memory.bytes_per_second"} & in_steps[0].attributes.keys()

    # The server runs the async engine, and is traced too.
    def generated(calls):
        return sum(call["gen_ai.usage.output_tokens"] for call in calls)

    until(lambda: len(spans.read(its_runs).named("generate vllm")) >= 5)
    assert generated(spans.read(its_runs).named("generate vllm")[:-1]) == generated(in_steps)


def test_async_grpos_child_process_is_linked_to_the_run(tmp_path, server):
    url, endpoint, _ = server
    found = job(tmp_path, "asynchronous", SERVER=url)
    steps, worker = found.steps(), found.one("rollout_worker")
    assert len(steps) == 3
    assert steps[1].outline == ["data", *UPDATE, "weight_sync", "log"]
    generate, reward = found.named("generate vllm")[0], found.named("reward unhurried")[0]
    tools = found.named("tool add")[0], found.named("tool fetch")[0]
    assert [tool.failed for tool in tools] == [False, True]
    for span in (generate, reward, *tools):
        assert span.resource["process.pid"] != worker.resource["process.pid"]
        assert span.resource["train.run.id"] == worker.resource["train.run.id"]
        assert span.resource["train.role"] == "rollout"
        assert span.raw["links"] == [{"traceId": worker.trace_id, "spanId": worker.span_id}]
    assert (reward["train.reward.count"], generate["gen_ai.usage.output_tokens"] > 0) == (2, True)
    until(lambda: requests_under(endpoint, generate))
    assert report(tmp_path / "otel-train-runs")["findings"] == []


def work(step):
    return [name for name in step.outline if not name.startswith("wait")]


@pytest.mark.parametrize("stage", [2, 3])
def test_deepspeed_alone_under_its_own_launcher(tmp_path, stage):
    by_deepspeed(tmp_path, stage)
    roots = spans.read(tmp_path / "otel-train-runs").named("step")
    assert [sorted(root.outline) for root in roots] == [["rank 0", "rank 1"]] * 5
    step = roots[2].one("rank 0")
    assert work(step) == ["forward", "backward"] * 2 + ["optimizer AdamW"]
    assert step["train.flops"] == pytest.approx(8 * sum(oracle.training(tiny.model(), [list(range(2, 10))])), rel=0.002)
    assert faults(report(tmp_path / "otel-train-runs")) == [("straggler", 1, "forward", None)]


def test_deepspeed_under_a_trainer(tmp_path):
    command = [*launcher(2, python=engine("python")), "-m", "tests.jobs.with_deepspeed", "trainer", 2]
    run(command, tmp_path, OTEL_TRAIN=1, **ENGINES_ON_CPU)
    steps = spans.read(tmp_path / "otel-train-runs").steps(rank=1)
    assert [step["train.step"] for step in steps] == [1, 2, 3, 4, 5]
    assert work(steps[2]) == ["data", *["forward", "backward"] * 2, "optimizer AdamW", "clip"]
    assert "optimizer AdamW" not in steps[2].one("optimizer AdamW").outline


def test_deepspeeds_pipeline_engine_has_steps_and_stages(tmp_path):
    command = [*launcher(2, python=engine("python")), "-m", "tests.jobs.with_deepspeed", "pipeline", 0]
    run(command, tmp_path, OTEL_TRAIN=1, **ENGINES_ON_CPU)
    steps = spans.read(tmp_path / "otel-train-runs").steps(rank=1)
    assert [(step["train.step"], step.resource["train.pipeline.stage"]) for step in steps] == [
        (n, 1) for n in (1, 2, 3, 4)
    ]
    assert work(steps[2]) == ["forward", "backward"] * 2 + ["optimizer AdamW"]
