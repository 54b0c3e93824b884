"""Real trainers and loops on a CUDA device."""

import sys
from pathlib import Path

import pytest
import torch

from otel_train import step
from tests.support import oracle, spans, tiny
from tests.support.processes import report, run

pytestmark = pytest.mark.gpu

ON_CUDA = {"use_cpu": False, "bf16": True}
UPDATE = ["forward", "backward", "clip", "optimizer AdamW"]


class Net(torch.nn.Module):
    """It takes tokens, and unlike Transformers' models never waits for the device."""

    def __init__(self, width=64):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(16, width), torch.nn.Linear(width, 16)

    def forward(self, input_ids, attention_mask=None):
        return self.head(self.embedding(input_ids))


def loop(model, optimizer, steps):
    ids = torch.full((4, 8), 3, device="cuda")
    mask = torch.ones_like(ids).tril(4)
    for _ in range(steps):
        model(input_ids=ids, attention_mask=mask).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()


def ready_for_capture():
    """Return a model and its optimizer after three steps on a side stream, which capturing a graph requires."""
    model = Net().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        loop(model, optimizer, 3)
    side.synchronize()
    return model, optimizer


def test_grpo_has_device_times_and_exact_counts(traced, tmp_path):
    seen = {}

    def look(prompts, completion_ids, **_):
        seen.update(prompts=tiny.tokenizer()(prompts)["input_ids"], completions=completion_ids)
        return tiny.length(completion_ids)

    traced.start(peak_tflops=100, peak_gb_per_second=1000)
    tiny.grpo(tmp_path, [look], per_device_train_batch_size=8, max_completion_length=32, **ON_CUDA).train()
    peak = torch.cuda.max_memory_allocated()
    rank, prompts, completions = traced().steps()[-1], seen["prompts"], seen["completions"]
    assert rank.outline[:8] == ["data", "generate transformers", "reward look", "advantages", *UPDATE]
    assert {(s["train.device.type"], s["train.timing"]) for s in rank.children if s.name != "gc"} == {
        ("cuda", "events")
    }
    assert (rank.resource["train.device.name"], rank["train.memory.peak_bytes"]) == (torch.cuda.get_device_name(), peak)
    generate, forward, backward = map(rank.one, ("generate transformers", "forward", "backward"))
    lengths = list(map(len, completions))
    assert generate["gen_ai.usage.output_tokens"] == sum(lengths)
    assert generate["train.flops"] == pytest.approx(oracle.generation(tiny.model(), prompts, lengths), rel=0.001)
    assert generate["train.memory.bytes_per_second"] > 0
    assert rank.one("reward look")["train.reward.mean"] == pytest.approx(sum(lengths) / 8)
    assert forward["train.tokens.real"] == sum(map(len, prompts)) + sum(lengths)
    expected = oracle.scoring(tiny.model(), prompts, completions)
    assert (forward["train.flops"], backward["train.flops"]) == pytest.approx(expected, rel=0.01)
    assert forward["train.mfu"] == pytest.approx(forward["train.flops"] / forward.seconds / 100e12)
    assert forward["train.compute.dtype"] == "bfloat16"


def test_training_is_unchanged(traced, tmp_path):
    def train():
        trainer = tiny.grpo(tmp_path, max_steps=4, learning_rate=0.01, **ON_CUDA)
        trainer.train()
        return [*trainer.model.parameters(), torch.cuda.get_rng_state()]

    with_tracing = train()
    assert len(traced().steps()) == 4
    assert all(map(torch.equal, with_tracing, train()))


def test_a_traced_loop_never_waits_for_the_device(traced):
    model = Net().cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    loop(model, optimizer, 2)  # Loading a kernel waits for the device.
    torch.cuda.set_sync_debug_mode("error")
    try:
        loop(model, optimizer, 8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    steps = traced().steps()
    assert [rank.outline for rank in steps] == [UPDATE] * 10
    assert {(rank["train.timing"], rank["train.tokens.real"]) for rank in steps} == {("events", 5 + 6 + 7 + 8)}


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_a_step(traced, fused):
    model, scaler = torch.nn.Linear(4, 4).cuda(), torch.amp.GradScaler(init_scale=2)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for value in (1, float("inf"), 1):
        with torch.autocast("cuda", torch.float16):
            loss = model(torch.full((2, 4), value, dtype=torch.float32, device="cuda")).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    found = [rank.one("optimizer AdamW") for rank in traced().steps()]
    assert [span.attributes.get("train.optimizer.skipped", False) for span in found] == [False, True, False]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_compiles_once_and_keeps_its_graphs(traced, mode):
    torch._dynamo.reset()
    (counters := torch._dynamo.utils.counters).clear()
    model = torch.compile(Net().cuda(), mode=mode, fullgraph=True)
    loop(model, torch.optim.AdamW(model.parameters()), 6)
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)
    steps = traced().steps()
    assert [rank.outline for rank in steps] == [UPDATE] * 6
    assert "compile forward" in steps[0].one("forward").outline
    assert {(rank.one("backward")["train.timing"], rank["train.tokens.real"]) for rank in steps} == {("events", 26)}


def test_a_whole_step_is_captured_as_a_graph_and_its_replays_are_timed(traced):
    model, optimizer = ready_for_capture()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loop(model, optimizer, 1)
    for _ in range(3):
        with step():
            graph.replay()
    assert optimizer.state[model.head.weight]["step"].item() == 3 + 3
    assert [rank["train.timing"] for rank in traced().steps()[-3:]] == ["events"] * 3


def test_a_profile_has_the_kernels_under_our_phases(traced):
    traced.start(profile_steps=[3])
    model = Net(width=4096).cuda()
    loop(model, torch.optim.AdamW(model.parameters()), 5)
    events = spans.profile_events(traced().steps()[2])
    assert {"forward", "clip"} <= {event["name"] for event in events if event.get("cat") == "gpu_user_annotation"}
    on_device = sum(event["dur"] for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset"))
    (profile,) = report(traced.folder)["profiles"]
    assert profile["operators"][0]["name"].startswith("aten::"), profile
    assert 0.3 < sum(row["seconds"] for row in profile["operators"]) / (on_device / 1e6) < 1.05


@pytest.mark.parametrize(
    ("options", "words"), [([], "events timing"), (["--ranks=2", "--fault=slow-reward"], "2 ranks")]
)
def test_the_demo_downloads_nothing(tmp_path, monkeypatch, options, words):
    monkeypatch.delenv("USE_HUB_KERNELS")
    command = [Path(sys.executable).with_name("otel-train"), "demo", *options]
    assert words in (output := run(command, tmp_path, HF_HUB_OFFLINE=1).stdout), output
