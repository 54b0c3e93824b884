"""The ledger's findings, on made-up runs in which time is lost in a known place and pattern."""

import random

import pytest

from tests.support.processes import cli, kinds, report
from tests.support.records import plus, usual, write

STEP = sum(usual(0, 0).values())
TRANSFORMERS = {"train.model.parameters": 1, "train.config.per_device_train_batch_size": 8}
LIGHTNING = {"train.model.parameters": 1, "train.config.log_every_n_steps": 1}


@pytest.fixture
def result(tmp_path):
    return lambda extra, **options: report(write(tmp_path / "run.jsonl", plus(extra), **options))


def booked(result, **wanted):
    return sum(line["seconds"] for line in result["ledger"] if wanted.items() <= line.items())


def test_each_loss_is_booked_to_its_pattern_rank_and_phase(result):
    def extra(step, rank):
        return {"forward": 0.2 * (rank == 2), "data": 3.0 * (step == 9), "backward": 5.0 * (step == 1)}

    found = result(extra, ranks=4, steps=21, noise=0)
    assert booked(found, pattern="excess", rank=2, phase="forward") == pytest.approx(20 * 0.2)
    assert booked(found, pattern="change", rank=None, phase="data") == pytest.approx(3.0)
    assert booked(found, pattern="outside", phase="warm_up") == pytest.approx(5.0)
    assert booked(found, pattern="level", phase="reward", target="judge") == pytest.approx(21 * 0.04, rel=0.05)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("wait all_reduce", "communication"),
        ("optimizer AdamW", "slow_phase"),
        ("weight_sync", "slow_phase"),
        ("callback Upload", "slow_phase"),
        ("metrics", "slow_phase"),
        ("log", "housekeeping"),
        ("gc", "gc"),
    ],
)
def test_any_phase_that_fills_the_step_is_a_finding_and_a_small_one_is_none(result, name, kind):
    (found,) = result(lambda *_: {name: 1.0})["findings"]
    assert (found["kind"], found["phase"], found["rank"]) == (kind, name.split()[0], None)
    assert found["seconds"] == pytest.approx(1.0, rel=0.05)
    assert result(lambda *_: {name: 0.005})["findings"] == []


@pytest.mark.parametrize("name", ["forward", "backward", "generate"])
def test_the_models_passes_have_no_allowance(result, name):
    assert result(lambda *_: {name: 10.0})["findings"] == []


SCATTERED = set(random.Random(0).sample(range(2, 120), 20))
SHAPES = {
    "jump": (lambda step: 0.3 * (step > 50), "slowdown", "From step 51 on"),
    "plateau": (lambda step: 0.6 * (40 < step <= 70), "slowdown", "From step 41 to step 70"),
    "every other step": (lambda step: 0.2 * (step % 2), "slowdown", "one in every 2"),
    "most steps": (lambda step: 0.3 * (step % 4 > 0), "slowdown", "89 of 119 steps"),
    "sawtooth": (lambda step: 0.02 * (step % 20), "slowdown", "of 119 steps"),
    "at random": (lambda step: 0.5 * (step in SCATTERED), "slowdown", "20 of 119 steps"),
    "ramp": (lambda step: 0.003 * step, "drift", "steadily slower"),
    "late ramp": (lambda step: 0.01 * max(step - 60, 0), "drift", "steadily slower"),
    "one event": (lambda step: 4.0 * (step == 77), "slow_step", "Step 77 took"),
}


@pytest.mark.parametrize("name", ["forward", "optimizer AdamW"])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_change_is_named_by_its_shape(result, shape, name):
    lost, kind, words = SHAPES[shape]
    (found,) = result(lambda step, _: {name: lost(step)}, steps=120)["findings"]
    assert (found["kind"], found["phase"], words in found["summary"]) == (kind, name.split()[0], True), found["summary"]
    assert found["seconds"] == pytest.approx(sum(map(lost, range(2, 121))) / 119, rel=0.15)


def test_phases_that_slow_down_together_are_one_finding(result):
    (found,) = result(lambda step, rank: step > 30 and usual(step, rank), steps=60)["findings"]
    assert (found["kind"], found["step"], found["seconds"]) == ("slowdown", 31, pytest.approx(STEP / 2, rel=0.1))


def test_a_drift_is_found_under_noise_that_hides_it_in_single_steps(result):
    found = result(lambda step, _: {"backward": 0.2 * step / 1000}, ranks=1, steps=1000, noise=0.2)
    assert kinds(found) == ["drift"]


@pytest.mark.parametrize(("seconds", "expected"), [(0.4, []), (4.0, ["slow_step"])])
def test_in_a_long_run_one_slow_step_must_be_as_long_as_ten(result, seconds, expected):
    assert kinds(result(lambda step, _: step == 77 and {"data": seconds}, ranks=1, steps=1000)) == expected


@pytest.mark.parametrize("ranks", [(0,), (0, 1)], ids=["on rank 0", "on both"])
def test_rare_saves_and_a_final_one_are_no_finding_however_long(result, ranks):
    assert (
        result(lambda step, rank: step % 300 == 0 and rank in ranks and {"checkpoint": 5}, steps=900)["findings"] == []
    )
    assert result(lambda step, rank: step == 40 and rank in ranks and {"checkpoint": 5}, steps=40)["findings"] == []


def test_a_ranks_excess_in_several_small_phases_is_one_finding(result):
    spread = dict.fromkeys(usual(0, 0), 0.008)  # Each is 2% of a step.
    (found,) = result(lambda _, rank: rank == 3 and spread, ranks=4, steps=40)["findings"]
    assert (found["kind"], found["rank"], found["seconds"]) == ("straggler", 3, pytest.approx(0.04, rel=0.15))


def test_a_rank_that_is_late_once_had_a_slow_step(result):
    (found,) = result(lambda step, rank: (step, rank) == (7, 1) and {"data": 2.0}, ranks=3)["findings"]
    assert (found["kind"], found["rank"], found["step"], found["phase"]) == ("slow_step", 1, 7, "data")


def test_a_stragglers_one_stall_is_a_finding_of_its_own(result):
    found = result(lambda step, rank: rank == 1 and {"forward": 0.1, "data": 9.0 * (step == 7)}, steps=40)["findings"]
    assert [(f["kind"], f["rank"], f["phase"]) for f in found] == [
        ("straggler", 1, "forward"),
        ("slow_step", 1, "data"),
    ]


def test_ranks_that_wait_for_each_other_in_turn_are_not_slow_to_communicate(result):
    def extra(step, rank):
        return {("forward", "reward judge")[rank]: 0.5, "wait all_gather": 0.5}

    found = result(extra, attributes=lambda *_: {"rank": {"train.collectives": 2}})["findings"]
    assert sorted((f["kind"], f["rank"], f["phase"]) for f in found) == [
        ("straggler", 0, "forward"),
        ("straggler", 1, "reward"),
    ]
    assert [f["step_speedup"] for f in found] == pytest.approx([1.37 / 0.87] * 2, rel=0.05)


@pytest.mark.parametrize(("key", "words"), [("train.tokens.real", "tokens"), ("train.samples", "samples")])
def test_growth_is_traced_to_the_work_that_grows_and_has_no_price(result, key, words):
    def work(step, _):
        return {name: {key: 100 + 2 * step, "train.flops.unknown": "made up"} for name in ("rank", "forward")}

    (found,) = result(lambda step, _: {"forward": 0.002 * step, "backward": 0.004 * step}, steps=90, attributes=work)[
        "findings"
    ]
    assert (found["kind"], found["speedup"], found["summary"].endswith(f"{words}.")) == ("drift", None, True)


@pytest.mark.parametrize(("tokens", "expected"), [(300, []), (100, ["slowdown"])])
def test_long_batches_are_slow_only_if_they_have_no_more_tokens(result, tokens, expected):
    def work(step, _):
        return {"forward": {"train.tokens.real": tokens if step % 7 == 0 else 100}}

    assert (
        kinds(result(lambda step, _: step % 7 == 0 and {"forward": 0.2, "backward": 0.4}, steps=50, attributes=work))
        == expected
    )


@pytest.mark.parametrize(("functions", "expected"), [(8, 1), (2, 0)])
def test_many_small_functions_are_one_finding_if_they_are_large_together(result, functions, expected):
    lines = "\n".join(f"metrics;own;;measure_{number} (/job/a.py:{number}) 35" for number in range(functions))
    given = {"rank": {"train.stacks": lines, "train.device.type": "cpu"}}
    found = result(lambda *_: {"metrics": 0.035 * functions}, attributes=lambda *_: given)["findings"]
    assert [(f["kind"], "8 small functions" in f["summary"]) for f in found] == [("hotspot", True)] * expected


def test_a_gain_is_priced_for_the_step_and_for_the_job(result, tmp_path):
    (found,) = result(lambda step, _: {"data": 0.36, "forward": 20.0 * (step == 1)}, steps=20, noise=0)["findings"]
    assert found["step_speedup"] == pytest.approx(0.73 / 0.36)
    assert (found["speedup"], found["max_speedup"]) == (pytest.approx(34.6 / (34.6 - 20 * 0.37)), None)
    assert "steps would run 2.0 times as fast, and the whole job 1.27" in " ".join(
        cli("report", tmp_path / "run.jsonl").split()
    )


def test_a_remedy_that_leaves_some_of_the_cost_has_only_a_ceiling(result, tmp_path):
    given = {
        "generate": {
            "train.setting": "no_kv_cache",
            "gen_ai.usage.output_tokens": 32,
            "train.completion.max_tokens": 32,
        }
    }
    (found,) = result(lambda *_: {"generate": 0.37}, attributes=lambda *_: given, noise=0)["findings"]
    assert (found["speedup"], found["step_speedup"], found["max_speedup"]) == (None, None, pytest.approx(2))
    assert "would run at most 2.0 times as fast" in " ".join(cli("report", tmp_path / "run.jsonl").split())


@pytest.mark.parametrize(
    ("name", "settings", "named", "unnamed"),
    [
        ("log", TRANSFORMERS, "logging_steps", "log_every_n_steps"),
        ("log", LIGHTNING, "log_every_n_steps", "logging_steps"),
        ("log", {}, "Log less often", "_steps"),
        (
            "data",
            TRANSFORMERS | {"train.config.dataloader_num_workers": 0},
            "dataloader_num_workers",
            "DataLoader with",
        ),
        ("data", TRANSFORMERS | {"train.config.dataloader_num_workers": 4}, "cheaper", "num_workers"),
    ],
)
def test_advice_names_a_switch_of_the_trainer_in_use_that_is_not_set(result, name, settings, named, unnamed):
    (found,) = result(lambda *_: {name: 0.5}, attributes=lambda *_: {"rank": settings})["findings"]
    assert (named in found["advice"], unnamed in found["advice"]) == (True, False)


@pytest.mark.parametrize("packing", [False, True])
def test_a_job_that_packs_is_not_told_to(result, packing):
    given = {"rank": TRANSFORMERS | {"train.config.packing": packing}}
    given["forward"] = {"train.tokens.real": 500, "train.tokens.padding": 500}
    (found,) = result(lambda *_: None, attributes=lambda *_: given)["findings"]
    assert ("pack" in found["advice"].lower()) != packing


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"packing": False, "train_sampling_strategy": "random"}, 'train_sampling_strategy="group_by_length"'),
        ({"packing": False, "group_by_length": False}, "group_by_length=True"),
        ({"packing": False, "train_sampling_strategy": "group_by_length"}, "grouped by length already"),
        ({"train_sampling_strategy": "random"}, None),
    ],
)
def test_grouping_by_length_is_advised_by_its_switch_and_only_where_it_is_off(result, settings, advice):
    given = {"rank": TRANSFORMERS | {f"train.config.{name}": value for name, value in settings.items()}}
    given["forward"] = {"train.tokens.real": 500, "train.tokens.padding": 500}
    (found,) = result(lambda *_: None, attributes=lambda *_: given)["findings"]
    assert (advice or "like length.") in found["advice"]
    assert ("The switch is" in found["advice"]) == ("=" in (advice or ""))


@pytest.mark.parametrize(
    ("ranks", "given", "line"),
    [
        (2, {}, "No straggler, hang or error."),
        (1, {}, "No hang or error."),
        (2, {"rank": {"train.timing": "host"}}, None),
        (2, {"forward": {"train.wait.hidden": True}}, None),
        (2, {"rank": {"train.missing": ["torch.distributed.all_reduce"]}}, None),
    ],
)
def test_the_all_clear_lists_only_what_was_checked(tmp_path, ranks, given, line):
    shown = " ".join(cli("report", write(tmp_path / "run.jsonl", ranks=ranks, attributes=lambda *_: given)).split())
    assert line in shown if line else ("hang or" not in shown and "not checked" in shown)


@pytest.mark.parametrize(("device", "times", "is_found"), [("cpu", 1.6, False), ("cpu", 3, True), ("cuda", 1.6, True)])
def test_a_slowdown_of_every_phase_is_the_machines(result, device, times, is_found):
    def extra(step, rank):
        return {name: (times - 1) * seconds * (20 < step < 40) for name, seconds in usual(step, rank).items()}

    found = result(extra, steps=60, device=device)["findings"]
    assert [(f["kind"], "look at the machine" in f["advice"]) for f in found] == [("slowdown", True)] * is_found


def test_a_slowdown_of_one_phase_on_a_cpu_is_the_jobs(result):
    (found,) = result(lambda step, _: {"backward": 0.12 * (20 < step < 40)}, steps=60, device="cpu")["findings"]
    assert (found["kind"], found["phase"]) == ("slowdown", "backward")
    assert "machine" not in found["advice"]


@pytest.mark.parametrize(("device", "lag", "is_found"), [("cpu", 0.1, False), ("cpu", 0.3, True), ("cuda", 0.1, True)])
def test_ranks_on_a_cpu_may_drift_further_apart(result, device, lag, is_found):
    found = result(lambda step, rank: {"forward": lag * (step % 2 == rank)}, steps=41, device=device)
    assert kinds(found) == ["imbalance"] * is_found


def test_a_stall_in_a_long_batch_is_set_against_what_that_batch_should_take(result):
    def extra(step, rank):
        return {"forward": 0.3, "backward": 0.6, "log": 5.0} if step == 9 else {"log": 0.001}

    def tokens(step, rank):
        return {"forward": {"train.tokens.real": 400 if step == 9 else 100}}

    (found,) = result(extra, steps=40, noise=0, attributes=tokens)["findings"]
    assert "took 6.27 s against the usual 1.27 s for its amount of work" in found["summary"]


@pytest.mark.parametrize("work", [{}, {"train.tokens.real": 100}])
def test_a_straggler_whose_work_is_unknown_may_just_have_more(result, work):
    (found,) = result(lambda _, rank: {"backward": 0.2 * rank}, attributes=lambda *_: {"forward": work})["findings"]
    assert ("larger inputs" in found["advice"]) == (not work)


def test_a_dense_embeddings_ceiling_covers_its_gradient_too(result):
    setting = {"backward": {"train.setting": "dense_embedding"}}
    (found,) = result(lambda *_: {"optimizer AdamW": 0.28}, noise=0, attributes=lambda *_: setting)["findings"]
    assert (found["seconds"], found["max_step_speedup"]) == pytest.approx((0.3, 0.65 / 0.1))
