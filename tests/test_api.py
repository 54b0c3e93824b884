import asyncio
import csv
import inspect
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import otel_train
from otel_train import privacy, settings, span, step
from tests.support import spans as record
from tests.support.processes import cli, report


@span("reward", "decorated")
def decorated(value):
    return value + 1


def application_provider():
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider, exporter


def test_a_step_is_a_trace_with_a_root_a_rank_and_its_phases(traced):
    for _ in range(2):
        with step(), span("generate"), span("tool", "search", attributes={"hits": 3}):
            pass
    first, second = traced().named("step")
    assert first.trace_id != second.trace_id
    assert (first.parent_id, first.outline, first.children[0].outline) == ("", ["rank 0"], ["generate"])
    assert second.one("tool search").attributes == {
        "train.phase": "tool",
        "train.target": "search",
        "train.step": 2,
        "train.device.type": "cpu",
        "train.timing": "host",
        "hits": 3,
    }
    assert {"train.run.id", "train.rank", "train.world_size", "train.device.name", "host.name"} < set(first.resource)


def test_with_tracing_off_spans_do_nothing_and_keep_their_methods(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with step(3) as current, span("forward") as inner:
        current.set_attribute("a", 1)
        inner.set_attributes({"b": torch.ones(1)})
    assert decorated(1) == 2
    assert otel_train.flush() is True
    assert list(tmp_path.iterdir()) == []


def test_decorators_trace_plain_and_async_functions(traced):
    @span("reward", "judge")
    async def judge():
        await asyncio.sleep(0)
        return decorated(1)

    async def both():
        return await asyncio.gather(judge(), judge())

    with step():
        assert asyncio.run(both()) == [2, 2]
    first, second = traced().one("rank 0").find("reward judge")
    assert first.outline == second.outline == ["reward decorated"]
    assert second.start < first.end
    assert inspect.iscoroutinefunction(judge)
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_decorated_generator_gets_a_warning_instead_of_a_span_with_none_of_its_work(traced, warnings):
    @span("generate")
    def tokens():
        yield 1

    @span("generate")
    async def stream():
        yield 2

    async def read():
        return [token async for token in stream()]

    with step():
        assert [*tokens(), *asyncio.run(read())] == [1, 2]
    assert traced().one("rank 0").find("generate") == []
    (warning,) = warnings()
    assert "decorated generator" in warning


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (np.float32(1.5), 1.5),
        (np.int64(3), 3),
        (np.bool_(True), True),
        (np.longdouble(2), 2.0),
        (torch.tensor(1j), "<complex>"),
        (np.array([7]), 7),
        (np.array([1.5, 2.5]), [1.5, 2.5]),
        (torch.tensor(1.5, requires_grad=True), 1.5),
        (torch.tensor([[4]]), 4),
        (torch.tensor(0.5, dtype=torch.bfloat16), 0.5),
        (torch.tensor(True), True),
        (torch.ones(2, 3), "<tensor of shape [2, 3]>"),
        (2**63 - 1, 2**63 - 1),
        (2**63, 9.223372036854775808e18),
        (-(2**70), -1.180591620717411303424e21),
        (np.uint64(2**64 - 1), 1.8446744073709551615e19),
        (float("nan"), "NaN"),
        (float("-inf"), "-Inf"),
        (torch.tensor(float("inf")), "Inf"),
        ([1, 2.5], [1.0, 2.5]),
        ((1.0, float("nan")), ["1.0", "NaN"]),
        ("\ud800x", "?x"),
        ({"prompt": "secret"}, "<dict>"),
    ],
    ids=ascii,
)
def test_attribute_values_as_training_produces_them(traced, given, stored):
    with span("x") as current:
        current.set_attribute("value", given)
    value = traced().one("x")["value"]
    assert (value, type(value)) == (stored, type(stored))


def test_odd_names_and_values_cost_no_step(traced):
    given = {"": 1, "sparse": torch.ones(1).to_sparse(), "train.step": "x", "train.run.id": "other"}
    with step():
        for name in ("rank", ""):
            with span(name, attributes=given):
                pass
    rank = traced().one("rank 0")
    assert [(s.name, s.attributes.keys() & given, s["train.step"]) for s in rank.children] == [
        (name, {"train.step"}, 1) for name in ("rank_", "(other)")
    ]
    assert {"rank_", "(other)"} < {row["phase"] for row in report(traced.folder)["phases"]}


def test_nor_do_odd_step_numbers_keys_and_profiles(traced, warnings):
    class Unprintable:
        __str__ = None

    for number, operators in ((10**30, 7), (float("inf"), ["no row"])):
        with step(number) as current:
            current.set_attributes({Unprintable(): 1, "train.profile.path": "x", "train.profile.operators": operators})
    assert [rank["train.step"] for rank in traced().steps()] == [1, 2]
    assert [profile["operators"] for profile in report(traced.folder)["profiles"]] == [[], []]
    assert "whole number" in warnings()[0]


def test_a_tensor_is_read_as_it_was_when_given(traced):
    total = torch.tensor(1.0)
    with step() as current:
        current.set_attribute("total", total)
        total += 1
    assert traced().one("rank 0")["total"] == 1


def test_an_error_passes_untouched_and_leaves_its_type_and_frames_but_not_its_message(traced):
    error = ValueError("the secret prompt")
    with pytest.raises(ValueError, match="secret") as caught, step(), span("reward", "judge"):
        raise error
    spans = traced()
    failed = spans.one("reward judge")
    assert caught.value is error
    assert failed.failed
    assert spans.one("step").failed
    assert failed["error.type"] == "ValueError"
    assert privacy.public_path(__file__) in record.attributes(failed.raw["events"][0])["exception.stacktrace"]
    assert "secret" not in "".join(record.lines(traced.folder))


def test_only_torchs_own_messages_are_kept(traced):
    with pytest.raises(RuntimeError), span("real"):
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(RuntimeError), span("imitation"):
        raise RuntimeError("CUDA error: in a prompt")
    real, imitation = (record.attributes(found.raw["events"][0]) for found in traced())
    assert "can't allocate memory" in real["exception.message"]
    assert "exception.message" not in imitation


def test_other_instrumentation_nests_under_our_span(traced):
    provider, exporter = application_provider()
    with step(), span("reward"), provider.get_tracer("http").start_as_current_span("GET"), span("inner"):
        pass
    ours, (theirs,) = traced().one("reward"), exporter.get_finished_spans()
    assert (f"{theirs.context.trace_id:032x}", f"{theirs.parent.span_id:016x}") == (ours.trace_id, ours.span_id)
    assert ours.outline == ["inner"]
    assert not trace.get_current_span().get_span_context().is_valid


def test_spans_go_through_the_applications_provider_once_and_with_their_ids(traced, endpoint):
    provider, exporter = application_provider()
    traced.start(tracer_provider=provider)
    otel_train.instrument()
    with step(), span("forward"):
        pass
    local = {(s.name, s.trace_id, s.span_id, s.parent_id, s.start, s.end) for s in traced()}
    sent = exporter.get_finished_spans()
    assert len(sent) == 3
    assert local == {
        (
            s.name,
            f"{s.context.trace_id:032x}",
            f"{s.context.span_id:016x}",
            f"{s.parent.span_id:016x}" if s.parent else "",
            s.start_time,
            s.end_time,
        )
        for s in sent
    }
    assert sent[0].attributes["train.rank"] == 0
    assert endpoint.spans == []
    assert isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def test_a_step_number_that_is_used_again_gets_a_new_trace(traced):
    for number in (7, None, np.int64(7)):
        with step(number):
            pass
    steps = traced().steps()
    assert [s["train.step"] for s in steps] == [7, 8, 7]
    assert len({s.trace_id for s in steps}) == 3


def test_work_outside_a_step_is_its_own_trace_and_does_not_swallow_steps(traced):
    with span("epoch"), step(), span("forward"):
        pass
    spans = traced()
    assert spans.one("epoch").parent_id == ""
    assert "train.step" not in spans.one("epoch")
    assert spans.one("forward").parent.name == "rank 0"


def test_traceparent_becomes_a_link_even_when_it_is_not_sampled(traced, monkeypatch):
    monkeypatch.setenv("TRACEPARENT", f"00-{'a' * 32}-{'b' * 16}-00")
    with step():
        pass
    assert traced().one("step").raw["links"] == [{"traceId": "a" * 32, "spanId": "b" * 16}]


def test_flush_makes_finished_steps_readable(traced):
    with step():
        pass
    assert otel_train.flush(timeout=10)
    assert len(record.read(traced.folder).steps()) == 1
    assert report(traced.folder)["live"]
    (manifest,) = traced.folder.glob("*/run.json")
    assert json.loads(manifest.read_text())["format"] == 1


def test_spans_from_many_threads_all_arrive_under_their_own_parents(traced):
    def work(number):
        for _ in range(20):
            with span("outer", attributes={"n": number}), span("inner", attributes={"n": number}):
                pass

    with step(), ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(32)))
    spans = traced()
    assert len({found.span_id for found in spans.named("inner")}) == 640
    assert all(
        found.parent["n"] == found["n"] and found.parent.parent.name == "rank 0" for found in spans.named("inner")
    )


def test_a_span_never_closed_closed_twice_or_entered_twice_harms_no_other(traced):
    again = span("again")
    with step():
        span("forgotten").__enter__()
    with step():
        with span("twice") as twice:
            twice.end()
        with again:
            pass
        with again, again:
            pass
    spans = traced()
    assert spans.steps()[1].outline == ["twice", "again", "again"]
    assert len(spans.named("again")) == 3
    assert spans.one("forgotten")["train.unfinished"] is True


def test_a_span_that_outlives_its_step_is_still_recorded(traced):
    opened, release = threading.Event(), threading.Event()

    @span("upload")
    def upload():
        opened.set()
        release.wait()

    with step():
        (thread := threading.Thread(target=upload)).start()
        opened.wait()
    release.set()
    thread.join()
    assert traced().one("upload").parent.name == "rank 0"


@pytest.mark.parametrize(
    ("keyword", "value", "accepted"),
    [
        ("timing", "fast", "events, sync or host"),
        ("hang_seconds", -1, "above 0"),
        ("peak_tflops", "nan", "above 0"),
        ("profile_steps", "12-10", "10-12,50"),
        ("run_id", "../elsewhere", "letters, digits"),
        ("profile_shapes", "maybe", "true"),
    ],
)
def test_instrument_raises_for_a_bad_setting_and_names_it(keyword, value, accepted, monkeypatch):
    message = f"OTEL_TRAIN_{keyword.upper()}.*{accepted}"
    with pytest.raises(ValueError, match=message):
        otel_train.instrument(**{keyword: value})
    monkeypatch.setenv(f"OTEL_TRAIN_{keyword.upper()}", str(value))
    with pytest.raises(ValueError, match=message):
        otel_train.instrument()


def test_an_unknown_keyword_lists_the_settings():
    with pytest.raises(TypeError, match=r"'timeing'.*timing"):
        otel_train.instrument(timeing="sync")


def test_one_span_object_in_two_tasks_keeps_their_times_and_attributes_apart(traced, clock):
    timer = span("reward", "judge")

    async def wait(seconds):
        with timer:
            timer.set_attribute("slept", seconds)
            for _ in range(seconds):
                await asyncio.sleep(0)

    async def pass_a_second_each_round():
        for _ in range(3):
            clock.sleep(1)
            await asyncio.sleep(0)

    async def all_three():
        await asyncio.gather(wait(1), wait(3), wait(2), pass_a_second_each_round())

    with step():
        asyncio.run(all_three())
    uses = traced().named("reward judge")
    assert [use["slept"] for use in uses] == [1, 3, 2]
    assert [use.seconds for use in uses] == pytest.approx([1, 3, 2], abs=0.001)


class Hostile:
    def __getattr__(self, name):
        raise KeyError("a prompt")

    def __str__(self):
        raise KeyError("a prompt")

    __eq__ = __hash__ = __bool__ = __len__ = __iter__ = __int__ = lambda *_: {}["a prompt"]


@pytest.mark.parametrize("odd", [None, "ERROR", ["key"], ([],), 7, np.ones(3), torch.ones(3), Hostile()], ids=range(8))
def test_nothing_that_is_passed_to_a_span_raises_or_costs_the_step(traced, warnings, odd):
    with step(), span("forward", attributes=odd) as current, span(odd, odd):
        for method in ("set_attributes", "set_status", "add_event", "add_link", "record_exception", "update_name"):
            getattr(current, method)(odd)
        current.set_attribute(odd, 1)
        current.set_attribute("key", odd)
        current.add_event("event", odd, odd)
        current.add_event("event", {"key": odd})
    with step(odd):
        pass
    assert traced().steps()[0].outline == ["forward"]
    assert "a prompt" not in "".join(warnings())


def test_a_status_given_as_text_is_one_warning(traced, warnings):
    with span("text") as text, span("code") as code:
        text.set_status("ERROR")
        code.set_status(trace.StatusCode.ERROR)
    assert [found.failed for found in traced()] == [False, True]
    (warning,) = warnings()
    assert "StatusCode" in warning


@pytest.mark.parametrize("off", ["false", "OFF", "0", " no "])
def test_every_word_for_off_keeps_no_record(tmp_path, monkeypatch, off):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OTEL_TRAIN_DIR", off)
    otel_train.instrument(profile_ranks="all")
    with step():
        pass
    assert otel_train.flush()
    assert list(tmp_path.iterdir()) == []


def test_a_url_is_no_folder():
    with pytest.raises(ValueError, match=r"OTEL_TRAIN_DIR.*'s3://bucket/runs'.*URL"):
        otel_train.instrument(dir="s3://key:sesame@bucket/runs")


def test_a_reward_that_has_a_span_for_each_sample_is_averaged_over_them(traced):
    for scores in ([1, 2, 6], [1, float("inf")]):
        with step():
            for score in scores:
                with span("reward", "judge", attributes={"train.reward.mean": score}):
                    pass
    traced()
    assert [str(row["reward_mean"]) for row in otel_train.read(traced.folder).steps] == ["3.0", "nan"]
    cli("export", table := traced.folder / "steps.csv", traced.folder)
    assert [row["reward_mean"] for row in csv.DictReader(table.read_text().splitlines())] == ["3.0", "nan"]


@pytest.mark.parametrize("quotes", ['""', "''", "\u201c\u201d"])
def test_a_variable_in_quotes_is_the_same_as_without(monkeypatch, quotes):
    for variable, value in {"OTEL_TRAIN": "1", "OTEL_TRAIN_DIR": "/my runs", "OTEL_TRAIN_BUDGET": "3%"}.items():
        monkeypatch.setenv(variable, value.join(quotes))
    assert (settings.switched_on(), str(settings.load().dir), settings.load().budget) == (True, "/my runs", 3)


@pytest.mark.parametrize(
    ("variable", "remedy"),
    [
        ("OTEL_TRAIN_HANG_SECOND", "Did you mean OTEL_TRAIN_HANG_SECONDS?"),
        ("otel_train_dir", "mean OTEL_TRAIN_DIR?"),
        ("OTEL_TRAIN_OUTPUT_FOLDER", "The settings are"),
    ],
)
def test_a_misspelt_variable_is_named(monkeypatch, warnings, variable, remedy):
    monkeypatch.setenv(variable, "60")
    assert settings.load() == settings.Settings()
    (warning,) = warnings()
    assert warning.startswith(variable)
    assert remedy in warning
