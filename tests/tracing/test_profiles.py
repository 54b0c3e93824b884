import pytest
import torch

import otel_train
from otel_train import faults
from otel_train.devices import backends, profiler
from tests.support import spans, tiny
from tests.support.devices import Simulated
from tests.support.launchers import launcher
from tests.support.processes import cli, report, started, until


@pytest.mark.slow
def test_profiles_of_a_two_rank_run_by_the_setting_and_by_the_command(tmp_path):
    folder = tmp_path / "otel-train-runs"
    command = [*launcher(2), "-m", "tests.jobs.ddp", "steps=20", "pause_after=8"]
    with started(command, tmp_path, OTEL_TRAIN=1, OTEL_TRAIN_PROFILE_STEPS=3, OTEL_TRAIN_PROFILE_RANKS=0) as process:
        until((tmp_path / "paused").exists)
        assert "Rank 7 is not running" in cli("profile", folder, "--rank", "7", status=2)
        cli("profile", folder, "--rank", "1", "--steps", "2")
        (tmp_path / "resume").touch()
        assert process.wait() == 0
    found = spans.read(folder)
    chosen, (first, second) = ([step for step in found.steps(rank) if "train.profile.path" in step] for rank in (0, 1))
    assert ([step["train.step"] for step in chosen], second["train.step"] - first["train.step"]) == ([3], 1)
    for step in (*chosen, first, second):
        names = [event["name"] for event in spans.profile_events(step)]
        assert [names.count(name) for name in ("forward", "backward", "optimizer SGD")] == [1, 1, 1]

    result = report(folder)
    assert result["findings"] == []
    assert result["measured_steps"] == 20 - 1 - 3 - 4  # Warm-up, and each capture with a step on either side.
    assert result["profiles"][0]["operators"][0]["seconds"] > 0
    assert "aten::" in cli("report", folder)
    assert "not running" in cli("profile", folder, status=2)


@pytest.mark.parametrize("everything", [False, True])
def test_settings_for_evaluation_shapes_and_stacks(traced, tmp_path, everything):
    traced.start(profile_steps=[2], profile_eval=everything, profile_shapes=everything, profile_stacks=everything)
    tiny.sft(tmp_path, trainer={"eval_dataset": tiny.texts(2)}, eval_strategy="steps", eval_steps=2).train()
    found = spans.profile_events(traced().steps()[1])
    assert "backward" in {event["name"] for event in found}
    assert any(event["name"] == "eval" for event in found) == everything
    assert any("Input Dims" in event.get("args", ()) for event in found) == everything
    assert any(event.get("cat") == "python_function" for event in found) == everything


def test_a_slow_profiler_is_booked_as_tracings_cost(traced, tmp_path, monkeypatch, clock):
    export = torch.profiler.profile.export_chrome_trace
    monkeypatch.setattr(torch.profiler.profile, "export_chrome_trace", lambda *args: (clock.sleep(1), export(*args)))
    traced.start(profile_steps=[2])
    tiny.sft(tmp_path, max_steps=5).train()
    steps = traced().steps()
    assert spans.profile_events(steps[1])
    assert sum(step["train.overhead.seconds"] for step in steps) == pytest.approx(1, abs=0.1)
    assert report(traced.folder)["job"]["seconds"]["tracing"] == pytest.approx(1, abs=0.01)


def test_a_profile_on_cuda_says_once_what_it_may_cost_afterwards(traced, monkeypatch, capsys):
    monkeypatch.setattr(faults, "said", set())
    simulated, capture = Simulated(), profiler.Capture
    monkeypatch.setattr(backends, "module_of", lambda kind: simulated if kind == "cuda" else None)
    monkeypatch.setattr(profiler, "Capture", lambda kind, *options: capture("cpu", *options))
    for device, times in (("cpu", 0), ("cuda", 1)):
        traced.start(device=device, timing="host", profile_steps="2,5")
        for _ in range(6):
            with otel_train.step():
                pass
        assert capsys.readouterr().err.count("10 to 20%") == times


@pytest.mark.parametrize("first", ["theirs", "ours"])
def test_ours_stands_aside_for_the_users_profiler(traced, warnings, first):
    traced.start(profile_steps="1-3")
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        model(torch.ones(2, 2)).sum().backward()
        optimizer.step()

    if first == "ours":
        step()
    with torch.profiler.profile() as theirs:
        step()
        step()
    assert [row.count for row in theirs.key_averages() if row.key == "aten::linear"] == [2]
    assert not any("train.profile.path" in found for found in traced())
    assert "stands aside" in warnings()[0]
