"""Timing modules by class. Each planted delay is on the manual clock, or is a kernel of the simulated device."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from otel_train.clock import clock
from otel_train.counting import graph
from tests.support import tiny
from tests.support.launchers import launcher
from tests.support.processes import cli, report, run


class OnTheCpu:
    """Has the handles of a device, and spends the time on the host."""

    kind = tensors = "cpu"

    def synchronize(self):
        pass

    def compute(self, result, seconds):
        clock.sleep(seconds)
        if result.grad_fn is not None:
            result.grad_fn.register_prehook(lambda gradients: clock.sleep(2 * seconds))
        return result


@pytest.fixture(params=["cpu", "npu"])
def device(request, npu):
    if request.param == "cpu":
        yield OnTheCpu()
    else:
        with npu.with_autograd_thread():
            yield npu


@pytest.fixture
def error():
    """Return by how many seconds a time may be off."""
    return 0.001


class Part(nn.Module):
    seconds = 0.0

    def __init__(self, device):
        super().__init__()
        self.weight, self.compute = nn.Parameter(torch.ones(4)), device.compute

    def forward(self, x):
        return self.compute((x * self.weight).tanh(), self.seconds)


class Light(Part):
    seconds = 0.01


class Heavy(Part):
    seconds = 0.02


class Layer(nn.Module):
    def __init__(self, device, reentrant=None):
        super().__init__()
        self.parts, self.reentrant = nn.Sequential(Heavy(device), Light(device), nn.Tanh()), reentrant

    def forward(self, x):
        return self.parts(x) if self.reentrant is None else checkpoint(self.parts, x, use_reentrant=self.reentrant)


def train(model, steps=6, batches=1, loss_of=torch.sum, learns_input=True):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    ones = torch.ones(2, 4, device=next(model.parameters()).device, requires_grad=learns_input)
    for _ in range(steps):
        for _ in range(batches):
            loss_of(model(ones)).backward()
        optimizer.step()
        optimizer.zero_grad()


def finish(traced):
    traced()
    return report(traced.folder)


def times_of(result, name):
    (row,) = (row for row in result["modules"] if row["name"] == name)
    return row["forward_seconds"], row["backward_seconds"], row["recompute_seconds"]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_each_class_has_its_forward_its_backward_and_its_recomputation(traced, device, error, reentrant):
    traced.start(device=device.kind, stacks_hz=0)
    train(nn.Sequential(Layer(device, reentrant), Layer(device, reentrant)).to(device.tensors))
    device.synchronize()
    result, again = finish(traced), reentrant is not None
    assert times_of(result, "Heavy") == pytest.approx((0.04, 0.08, 0.04 * again), abs=error)
    assert times_of(result, "Light") == pytest.approx((0.02, 0.04, 0.02 * again), abs=error)
    assert [(row["inside"], row["calls"]) for row in result["modules"][:2]] == [("Layer", 2)] * 2
    assert sum(row["share"] for row in result["modules"]) == pytest.approx(1, abs=50 * error)
    assert ("Gradient checkpointing costs" in cli("report", traced.folder)) == again


def test_only_an_occasional_step_is_timed_and_nothing_is_left_on_the_model(traced):
    model = nn.Sequential(Layer(OnTheCpu()), nn.Linear(4, 4))
    before = [{name: copy.copy(value) for name, value in vars(module).items()} for module in model.modules()]
    untraced = copy.deepcopy(model)
    train(model, steps=40)
    numbers = [rank["train.step"] for rank in traced().steps() if "train.modules" in rank]
    assert 3 <= len(numbers) <= 6
    assert numbers[0] <= 4
    assert [vars(module).keys() for module in model.modules()] == [fields.keys() for fields in before]
    assert not any(
        hooks for module in model.modules() for name, hooks in vars(module).items() if name.endswith("hooks")
    )
    train(untraced, steps=40)
    assert all(map(torch.equal, model.parameters(), untraced.parameters()))


def test_a_retained_graph_keeps_none_of_our_hooks(traced):
    model, kept = nn.Sequential(Layer(OnTheCpu())), []
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(6):
        kept.append(loss := model(torch.ones(2, 4)).sum())
        loss.backward(retain_graph=True)
        optimizer.step()
    assert any("train.modules" in rank for rank in traced().steps())
    assert [len(loss.grad_fn.register_prehook(print).hooks_dict_ref()) for loss in kept] == [1] * 6


def test_timing_that_costs_more_than_the_budget_allows_becomes_rare_and_is_booked_as_tracing(traced, monkeypatch):
    walk = graph.nodes_behind

    def slow_walk(*arguments):
        clock.sleep(0.15 * (sys._getframe(1).f_code.co_name == "_hook_nodes"))
        return walk(*arguments)

    monkeypatch.setattr(graph, "nodes_behind", slow_walk)
    traced.start(stacks_hz=0)
    train(nn.Sequential(Layer(OnTheCpu())), steps=60)
    (timed,) = (rank for rank in traced().steps() if "train.modules" in rank)
    result = report(traced.folder)
    assert result["job"]["seconds"]["tracing"] == pytest.approx(0.15, abs=0.005)
    assert timed["train.overhead.seconds"] == pytest.approx(0.15, abs=0.005)
    assert (result["findings"], times_of(result, "Heavy")[1]) == ([], pytest.approx(0.04, abs=0.001))


def test_the_first_micro_batches_stand_for_a_step_with_many(traced):
    model = nn.Sequential(Heavy(OnTheCpu()), *(nn.Identity() for _ in range(300)))
    train(model, steps=12, batches=8)
    assert times_of(finish(traced), "Heavy") == pytest.approx((0.16, 0.32, 0), rel=0.05)


def test_a_model_keeps_its_backward_when_another_has_used_up_the_marks(traced):
    generator = Heavy(OnTheCpu())
    critic = nn.Sequential(Light(OnTheCpu()), *(nn.Identity() for _ in range(1100)))
    optimizer = torch.optim.SGD([*generator.parameters(), *critic.parameters()])
    for _ in range(6):
        fake = generator(torch.ones(4))
        critic(fake.detach()).sum().backward()
        critic(fake).sum().backward()
        optimizer.step()
    result = finish(traced)
    assert times_of(result, "Heavy") == pytest.approx((0.02, 0.04, 0), rel=0.25)
    assert times_of(result, "Light") == pytest.approx((0.02, 0.04, 0), rel=0.25)


def test_several_backward_passes_through_one_call_are_no_slow_backward(traced):
    traced.start(stacks_hz=0)
    model = nn.Sequential(Layer(OnTheCpu()))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(6):
        for loss in model(torch.ones(5, 4)):
            loss.sum().backward(retain_graph=True)
        optimizer.step()
    result = finish(traced)
    assert (times_of(result, "Heavy"), result["findings"]) == (pytest.approx((0.02, 0.2, 0), abs=0.001), [])


def test_a_frozen_class_whose_work_is_not_known_is_not_called_slow(traced):
    class Backbone(Heavy):
        groups = (4, 4)

    traced.start(stacks_hz=0)
    train(nn.Sequential(nn.Identity(), Backbone(OnTheCpu()).requires_grad_(False), nn.Linear(4, 4)), learns_input=False)
    result = finish(traced)
    assert (result["modules"][0]["name"], result["findings"]) == ("Backbone", [])


def test_a_loop_that_takes_its_own_gradients_is_told_why_there_is_no_table(traced):
    model = Heavy(OnTheCpu())
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(6):
        (model.weight.grad,) = torch.autograd.grad(model(torch.ones(4)).sum(), model.weight)
        optimizer.step()
    result = finish(traced)
    assert result["modules"] == []
    assert any("torch.autograd.grad" in note for note in result["notes"])


class Unrolled(nn.Module):
    def __init__(self, cell, times):
        super().__init__()
        self.first, self.cell, self.times = nn.Linear(4, 4), cell, times

    def forward(self, x):
        x = self.first(x)
        for _ in range(self.times):
            x = self.cell(x)
        return x


@pytest.mark.parametrize(
    ("cell", "times", "why"),
    [(nn.Identity(), 7000, "many thousands of times"), (torch.neg, 31_000, "most of them from `Unrolled`")],
)
def test_past_its_limits_it_says_why_there_is_no_table(traced, cell, times, why):
    train(Unrolled(cell, times), steps=5)
    result = finish(traced)
    assert result["modules"] == []
    assert any(note.startswith("Modules were not timed") and why in note for note in result["notes"])


@pytest.mark.parametrize("timing", ["sync", "host"])
def test_without_events_it_says_why_there_is_no_table(traced, npu, timing):
    traced.start(device="npu", timing=timing)
    train(nn.Sequential(Layer(npu)))
    result = finish(traced)
    assert result["modules"] == []
    assert (
        f"Modules were not timed: that takes the device's events, and this run's timing is `{timing}`."
        in result["notes"]
    )


def test_an_error_in_a_module_passes_untouched_and_later_steps_are_timed(traced):
    class Flaky(Part):
        fails = False

        def forward(self, x):
            if self.fails:
                raise KeyError
            return super().forward(x)

    model = nn.Sequential(Heavy(OnTheCpu()), flaky := Flaky(OnTheCpu()))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(30):
        flaky.fails = True
        with pytest.raises(KeyError):
            model(torch.ones(4))
        flaky.fails = False
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    assert times_of(finish(traced), "Heavy") == pytest.approx((0.04, 0.04, 0), abs=0.001)


class SlowToUndo(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        clock.sleep(0.2)
        return gradient


def test_a_slow_backward_is_traced_to_an_autograd_function(traced):
    class Wrapped(Light):
        def forward(self, x):
            return SlowToUndo.apply(super().forward(x))

    traced.start(stacks_hz=0)
    train(nn.Sequential(Heavy(OnTheCpu()), Wrapped(OnTheCpu())))
    (finding,) = finish(traced)["findings"]
    assert (finding["kind"], finding["target"], finding["phase"]) == ("slow_module", "Wrapped", "backward")
    assert "mostly in its `SlowToUndo`" in finding["summary"]


def regulariser(output):
    penalty = output.square()
    penalty.grad_fn.register_prehook(lambda gradients: clock.sleep(0.2))
    return penalty.sum()


follows_functions = pytest.mark.skipif(sys.version_info < (3, 11), reason="it would keep the program's tensors alive")


@follows_functions
def test_a_backends_own_python_is_not_taken_for_a_function_of_the_programs(traced, npu):
    def heavy_loss(output):
        return npu.compute(output.square(), 0.1).sum()

    traced.start(device="npu", stacks_hz=0)
    with npu.with_autograd_thread():
        train(nn.Sequential(Layer(npu)), steps=24, loss_of=heavy_loss)
    npu.synchronize()
    assert not [row["name"] for row in finish(traced)["modules"] if "Event" in row["name"]]


@follows_functions
@pytest.mark.parametrize("is_slow", [True, False])
def test_functions_outside_the_model_are_followed_only_once_their_nodes_are_seen_to_be_slow(traced, is_slow):
    listeners = []

    def loss_of(output):
        listeners.append(sys.getprofile())
        return output.sum() + (regulariser(output) if is_slow else 0)

    traced.start(stacks_hz=0)
    train(nn.Sequential(Layer(OnTheCpu())), steps=24, loss_of=loss_of)
    assert (any(listeners), sys.getprofile()) == (is_slow, None)
    found = [(finding["kind"], finding["target"]) for finding in finish(traced)["findings"]]
    assert found == [("slow_module", "regulariser")] * is_slow


@pytest.mark.parametrize("how", ["whole", "by block", "autograd too"])
def test_it_causes_no_graph_break_and_no_recompile(traced, how):
    def graphs_and_breaks():
        torch._dynamo.reset()
        (counters := torch._dynamo.utils.counters).clear()
        model = nn.Sequential(*(Unrolled(nn.ReLU(inplace=True), 1) for _ in range(2)))
        for block in model if how == "by block" else ():
            block.compile(backend="aot_eager")
        model = model if how == "by block" else torch.compile(model, backend="aot_eager")
        with (
            torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
            if how == "autograd too"
            else torch.enable_grad()
        ):
            train(model, steps=9)
        return (
            counters["stats"]["unique_graphs"],
            counters["compiled_autograd"]["captures"],
            dict(counters["graph_break"]),
        )

    with_tracing, result = graphs_and_breaks(), finish(traced)
    assert with_tracing == graphs_and_breaks()
    words = "backward is compiled as a whole" if how == "autograd too" else "Compiled code is timed as a whole"
    assert any(words in note for note in result["notes"])


def test_a_trainer_with_checkpointing_on_by_default_has_its_classes(traced, tmp_path):
    policy = tiny.model()
    policy.model.layers[0].mlp.register_forward_pre_hook(lambda *_: clock.sleep(0.05))
    tiny.sft(tmp_path, policy, max_steps=6, gradient_checkpointing=True).train()
    result = finish(traced)
    assert times_of(result, "LlamaMLP") == pytest.approx((0.05, 0, 0.05), abs=0.001)
    assert "Gradient checkpointing costs 5" in cli("report", traced.folder)


def test_the_page_has_the_table(traced, tmp_path):
    train(nn.Sequential(Layer(OnTheCpu())))
    traced()
    cli("report", traced.folder, "--html", tmp_path / "page.html")
    assert ">Heavy, in Layer</td>" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_under_ddp_and_fsdp2_with_their_collectives(tmp_path):
    run([*launcher(2), "-m", "tests.jobs.parallel_modules"], tmp_path)
    results = {name: report(tmp_path / "otel-train-runs" / name) for name in ("ddp", "fsdp", "by_hand")}
    for name in ("ddp", "fsdp"):
        assert times_of(results[name], "Slow") == pytest.approx((0.04, 0.08, 0.04), abs=0.003)
    collectives = {name: {row["name"]: row for row in result["collectives"]} for name, result in results.items()}
    weights = 4 * (2 * 64 + 64 * 64 + 64)
    assert (collectives["ddp"]["gradients"]["bytes"], collectives["ddp"]["gradients"]["bus_bytes_per_second"]) == (
        weights,
        None,
    )
    assert (
        sum(row["bytes"] for name, row in collectives["fsdp"].items() if name.startswith("reduce_scatter")) == weights
    )

    # Each call takes 10 ms. With two ranks, nccl-tests has a factor of 1 for all-reduce, and a half for all-gather.
    by_hand = {
        name: [row[key] for key in ("calls", "bytes", "seconds", "bus_bytes_per_second")]
        for name, row in collectives["by_hand"].items()
    }
    assert by_hand["all_reduce"] == pytest.approx([20, 20 * 400, 0.2, 400 / 0.01], rel=0.01)
    assert by_hand["all_gather"] == pytest.approx([1, 800, 0.01, 400 / 0.01], rel=0.01)
    assert by_hand["broadcast"] == [1, 400, None, None]
    assert "Collectives in a step" in cli("report", tmp_path / "otel-train-runs/by_hand")
