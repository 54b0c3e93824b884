"""Hand-written loops, with no edit."""

import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader

import otel_train
from otel_train.integrations import patching
from tests.support import spans, tiny
from tests.support.processes import python, report

PLAIN = ["forward", "backward", "optimizer SGD"]


def learner(kind=torch.optim.SGD):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    return model, kind(model.parameters(), lr=0.1)


def learn(model, optimizer=None, batch=None):
    nn.MSELoss()(model(torch.ones(2, 4) if batch is None else batch), torch.zeros(2, 1)).backward()
    if optimizer:
        optimizer.step()
        optimizer.zero_grad()


def loader(batches):
    return DataLoader(torch.ones(2 * batches, 4), batch_size=2)


def outlines(traced):
    return [step.outline for step in traced().steps()]


def test_accumulated_batches_share_a_step(traced):
    model, optimizer = learner()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for index, batch in enumerate(loader(4)):
        learn(model, batch=batch)
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
    one = ["data", "forward", "backward"] * 2 + ["clip", "optimizer SGD"]
    assert outlines(traced) == [one, [*one, "data"]]


@pytest.mark.parametrize("prepared", [False, True])
def test_a_users_sampler_is_not_asked_for_its_length(traced, prepared):
    class Batches:
        batch_size, drop_last, asked = 2, False, 0

        def __iter__(self):
            return iter([[0, 1]] * 2)

        def __len__(self):
            self.asked += 1
            return 2

    (model, optimizer), sampler = learner(), Batches()
    data = DataLoader(torch.ones(2, 4), batch_sampler=sampler)
    for batch in Accelerator(cpu=True).prepare(data) if prepared else data:
        learn(model, optimizer, batch)
    assert len(traced().steps()) == 2
    assert sampler.asked == 0


def test_a_deleted_models_weights_are_freed_while_its_step_is_open(traced):
    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters())
    sample = model.generate(torch.tensor([[2, 3]]), max_new_tokens=1)
    model(sample).logits.sum().backward()
    optimizer.step()
    weight = weakref.ref(model.lm_head.weight)
    weight().owner = model  # As sharding libraries' hooks point back.
    del model, optimizer
    gc.collect()
    assert weight() is None
    assert traced().one("rank 0")["train.flops"] > 0


def test_validation_stays_in_the_step_before_it_and_out_of_its_totals(traced):
    model = tiny.model().train()
    optimizer, data = torch.optim.SGD(model.parameters()), DataLoader(torch.ones(1, 5, dtype=torch.long))
    for _ in range(2):
        for batch in data:
            model.train()(batch, labels=batch).loss.backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            for batch in data:
                model(batch)
        model.train()
    steps = traced().steps()
    assert [step.outline for step in steps] == [["data", *PLAIN, "data", "data", "forward", "data"]] * 2
    assert [step["train.tokens.real"] for step in steps] == [5, 5]
    assert "eval" in [phase["phase"] for phase in report(traced.folder)["phases"]]


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_a_step(traced, fused):
    model, scaler = torch.nn.Linear(4, 4), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), fused=fused)
    for size in (1.0, float("inf"), 1.0):
        scaler.scale(model(torch.ones(4)).sum() * size).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    steps = traced().steps()
    assert [step.outline for step in steps] == [PLAIN] * 3
    assert ["train.optimizer.skipped" in step.one("optimizer SGD") for step in steps] == [False, True, False]


def test_generate_begins_a_step_and_is_one_span(traced):
    model = tiny.model()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        sample = model.eval().generate(torch.tensor([[2, 3]]), max_new_tokens=3)
        model.train()(sample, labels=sample).loss.backward()
        optimizer.step()
    steps = traced().steps()
    assert [step.outline for step in steps] == [["generate transformers", *PLAIN]] * 2
    assert steps[1].one("generate transformers").outline == []


def test_an_actor_and_a_critic_share_a_step(traced):
    actor, critic = learner(), learner(torch.optim.Adam)
    for _ in range(3):
        learn(*critic)
        learn(*actor)
    assert outlines(traced) == [["forward", "backward", "optimizer Adam", *PLAIN]] * 3


@pytest.mark.parametrize("made_together", [False, True])
def test_models_trained_one_after_another_have_their_own_steps(traced, made_together):
    first = learner()
    second = learner(torch.optim.Adam) if made_together else None
    for _ in range(3):
        learn(*first)
    second = second or learner(torch.optim.Adam)
    for _ in range(3):
        learn(*second)
    assert outlines(traced) == [PLAIN] * 3 + [["forward", "backward", "optimizer Adam"]] * 3


def test_a_closure_is_not_the_optimizers_time(traced):
    model, optimizer = learner()
    for _ in range(2):
        optimizer.step(lambda: learn(model))
    assert outlines(traced) == [PLAIN] * 2


def test_an_optimizer_that_runs_its_closure_twice_has_the_time_between_and_after(traced, clock):
    class Twice(torch.optim.SGD):
        def step(self, closure):
            for seconds in (1, 2):
                closure()
                clock.sleep(seconds)

    model, _ = learner()
    optimizer = Twice(model.parameters())
    for _ in range(2):
        optimizer.step(lambda: learn(model))
    for found in traced().steps():
        assert found.outline == ["forward", "backward", "optimizer Twice"] * 2
        assert [span.seconds for span in found.find("optimizer Twice")] == pytest.approx([1, 2], abs=0.001)


def test_an_optimizer_whose_step_takes_the_model_gets_the_model_and_a_span(traced, clock):
    class Descent(torch.optim.SGD):
        def step(self, given):
            assert given is model
            clock.sleep(1)

    model, _ = learner()
    optimizer = Descent(model.parameters())
    for _ in range(2):
        learn(model)
        optimizer.step(model)
    assert [found.one("optimizer Descent").seconds for found in traced().steps()] == pytest.approx([1, 1], abs=0.001)


def test_a_users_spans_join_the_step_that_they_begin(traced):
    model, optimizer = learner()
    for _ in range(3):
        with otel_train.span("iteration"):
            with otel_train.span("forward"):
                loss = model(torch.ones(4)).sum()
            loss.backward()
            optimizer.step()
        with otel_train.span("upload"):
            pass
    steps = traced().steps()
    assert [(s.outline, s.children[0].outline) for s in steps] == [(["iteration", "upload"], PLAIN)] * 3


def test_manual_steps_replace_the_detected_ones(traced):
    model, optimizer = learner()
    for batch in loader(2):
        with otel_train.step():
            learn(model, optimizer, batch)
            learn(model, optimizer, batch)
    steps = traced().steps()
    assert [(step["train.step"], step.outline) for step in steps] == [(1, PLAIN * 2), (2, PLAIN * 2)]


def test_the_tail_is_no_step_and_idle_time_at_the_end_is_in_none(traced, clock):
    model, optimizer = learner()
    learn(model, optimizer)
    learn(model)
    clock.sleep(0.5)
    found = traced()
    assert len(found.steps()) == len(found.named("step")) == 1
    assert found.one("tail").outline == ["forward", "backward"]
    assert found.one("tail").seconds < 0.01


def test_an_optimizer_from_before_instrument_is_found_and_a_resumed_one_continues(traced):
    otel_train.uninstrument()
    model, optimizer = learner(torch.optim.Adam)
    for _ in range(5):
        learn(model, optimizer)
    traced.start()
    optimizer.load_state_dict(optimizer.state_dict())
    learn(model, optimizer)
    assert otel_train.flush()
    assert [step["train.step"] for step in spans.read(traced.folder).steps()] == [6]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_each_way_of_saving_is_one_checkpoint_and_pickling_is_none(traced, tmp_path):
    model = tiny.model()
    adapted = peft.get_peft_model(tiny.model(), peft.LoraConfig(target_modules=["q_proj"]))
    optimizer = torch.optim.SGD(model.parameters())
    saves = [
        lambda: torch.save(model.state_dict(), tmp_path / "model.pt"),
        lambda: safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors"),
        lambda: model.save_pretrained(tmp_path / "model"),
        lambda: adapted.save_pretrained(tmp_path / "adapter"),
        lambda: dcp.save(model.state_dict(), checkpoint_id=tmp_path / "sharded"),
        lambda: dcp.async_save(model.state_dict(), checkpoint_id=tmp_path / "later").result(),
    ]
    for save in saves:
        model(torch.tensor([[2, 3]])).logits.sum().backward()
        optimizer.step()
        pickle.dumps(model.state_dict())
        save()
    steps = traced().steps()
    assert [step.outline for step in steps] == [[*PLAIN, "checkpoint"]] * len(saves)
    assert [step.one("checkpoint").outline for step in steps] == [[]] * len(saves)


def test_a_checkpoint_lasts_from_opening_its_file_to_closing_it(traced, tmp_path, clock):
    class SlowToFlush(io.BytesIO):
        def flush(self):
            clock.sleep(0.2)

    model, optimizer = learner()
    learn(model, optimizer)
    torch.save(torch.ones(2), saved := SlowToFlush())
    learn(model, optimizer)
    with pytest.raises(RuntimeError, match="does not exist"):
        torch.save(model, tmp_path / "missing" / "model.pt")
    learn(model, optimizer)
    with pytest.raises(TypeError, match="cannot pickle"):
        torch.save((n for n in "ab"), tmp_path / "model.pt")
    learn(model, optimizer)
    found = traced()
    assert [step.outline for step in found.steps()] == [[*PLAIN, "checkpoint"]] * 3 + [PLAIN]
    assert [span.failed for span in found.named("checkpoint")] == [False, True, True]
    assert found.named("checkpoint")[0].seconds >= 0.2
    assert torch.load(io.BytesIO(saved.getvalue())).tolist() == [1, 1]


def test_a_gc_pause_is_a_span_and_a_finding(traced, clock):
    class SlowToFree:
        def __del__(self):
            clock.sleep(0.1)

    model, optimizer = learner()
    for _ in range(3):
        learn(model, optimizer)
        garbage = SlowToFree()
        garbage.cycle = garbage
        del garbage
        gc.collect()
    assert [len(step.find("gc")) for step in traced().steps()] == [1, 1, 1]
    assert report(traced.folder)["findings"][0]["kind"] == "gc"


def test_recomputation_on_autograds_own_thread_is_no_forward(traced):
    """On an accelerator, backward runs on another thread."""
    model, optimizer = learner()
    with ThreadPoolExecutor(1) as autograd:
        for _ in range(2):
            output = model(torch.ones(4))
            output.register_hook(lambda gradient: autograd.submit(model[0], torch.ones(4)).result() is None or None)
            output.sum().backward()
            optimizer.step()
    found = traced()
    assert [step.outline for step in found.steps()] == [PLAIN] * 2
    assert len(found.named("forward")) == 2


def test_a_span_inside_compiled_code_does_nothing_and_keeps_one_graph(traced):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    def loss(x):
        with otel_train.span("inside") as span:
            span.set_attribute("x", x.sum())
            return model(x).sum()

    model, optimizer = learner()
    for _ in range(3):
        with otel_train.step():
            loss(torch.ones(4)).backward()
            optimizer.step()
    assert len(graphs) == 1
    assert outlines(traced) == [["compile loss", *PLAIN[1:]], PLAIN[1:], PLAIN[1:]]


def test_a_loop_on_a_thread_of_its_own(traced):
    def train():
        model, optimizer = learner()
        for _ in range(2):
            learn(model, optimizer)

    with ThreadPoolExecutor(1) as worker:
        worker.submit(train).result()
    assert outlines(traced) == [PLAIN] * 2


def test_continuous_batching_is_one_span_although_a_thread_runs_the_model(traced):
    model = tiny.model().eval()
    model.set_attn_implementation("sdpa")
    memory = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    with otel_train.step():
        results = model.generate_batch([[2, 3], [4, 5, 6]], transformers.GenerationConfig(max_new_tokens=4), memory)
    step = traced().one("rank 0")
    assert step.outline == ["generate transformers"]
    generated = sum(len(result.generated_tokens) for result in results.values())
    assert step.one("generate transformers")["gen_ai.usage.output_tokens"] == generated > 0


def test_accelerate(traced):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer, data = accelerator.prepare(*learner(), loader(4))
    for batch in data:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).sum())
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    one = ["data", "forward", "backward"] * 2 + ["clip", "optimizer SGD"]
    assert outlines(traced) == [one, [*one, "data"]]


def test_lightning(traced, tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = tiny.model()

        def training_step(self, batch, index):
            return self.model(batch, labels=batch).loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    data = DataLoader(torch.ones(4, 5, dtype=torch.long))
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(
        max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1, default_root_dir=tmp_path, **options
    )
    trainer.fit(Module(), data, data)
    first, second = traced().steps()
    assert first.outline == ["data", "forward", "backward"] * 2 + ["clip", "optimizer AdamW"]
    assert second.outline[:10] == [*first.outline, "eval", "checkpoint"]
    assert second["train.tokens.real"] == 10
    assert second["train.flops"] == first["train.flops"] > 0


WORKERS = """
import sys, torch, otel_train

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 2
    def __getitem__(self, index):
        with otel_train.span("decode"):
            return torch.nn.Linear(2, 2)(torch.ones(2)).detach()

if __name__ == "__main__":
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    for method in ("spawn", "fork"):
        for batch in torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context=method):
            model(batch).sum().backward()
            optimizer.step()
"""


@pytest.mark.slow
def test_forked_and_spawned_workers_work_and_leave_no_files(tmp_path):
    (tmp_path / "train.py").write_text(WORKERS)
    python("import runpy; runpy.run_path('train.py', run_name='__main__')", tmp_path, OTEL_TRAIN=1)
    (folder,) = (tmp_path / "otel-train-runs").iterdir()
    assert len(list(folder.glob("*.jsonl"))) == 1
    steps = spans.read(folder).steps()
    # Starting the workers is time spent on data, and so is finding it used up.
    assert [step.outline for step in steps] == [["data", "data", *PLAIN], ["data", *PLAIN, "data"]] * 2


def test_uninstrument_restores_every_patched_object(tmp_path):
    import trl

    def snapshot():
        owners = [*trl.GRPOTrainer.__mro__, nn.Module, torch.optim.AdamW, torch.optim.Optimizer, torch.autograd]
        owners += [torch.distributed, nn.utils, trl.extras.profiling.ProfilingContext]
        return [dict(vars(owner)) for owner in owners], list(gc.callbacks)

    tiny.grpo(tmp_path).train()
    before = snapshot()
    for _ in range(2):
        otel_train.instrument(dir=tmp_path / "runs")
        tiny.grpo(tmp_path).train()
        assert snapshot() != before
        patched = list(patching._patches)
        otel_train.uninstrument()
        assert snapshot() == before
        assert not any(getattr(owner, name) is ours for owner, name, _, ours in patched)
    assert len(spans.read(tmp_path / "runs").steps()) == 4
