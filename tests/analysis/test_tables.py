"""The tables on a rank's span come from files that anything may have touched."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import records
from tests.support.processes import cli, report

AMOUNT = st.sampled_from([0, 1e-9, 0.01, 0.3, 1e9])
NAME = st.sampled_from(["Block", "Linear", "(outside modules)"])
STRETCHES = dict.fromkeys(("seconds", "backlog", "maybe_full"), AMOUNT)
CLOSER = st.fixed_dictionaries({}, optional=STRETCHES | dict.fromkeys(("coarse", "marks", "ours"), AMOUNT))
CAUGHT_UP = st.fixed_dictionaries(
    {"phase": st.sampled_from(["forward", "backward", "unheard of"])}, optional=STRETCHES | {"closer": CLOSER}
)
MODULE = st.fixed_dictionaries(
    {"name": NAME},
    optional=dict.fromkeys(("calls", "forward", "backward", "recompute", "idle", "elements"), AMOUNT)
    | {"inside": NAME, "flops": AMOUNT | st.none(), "kind": st.sampled_from(["layer", "function"])}
    | {"setting": st.sampled_from(["eager_experts", "eager_attention", "unheard of"])},
)
COLLECTIVE = st.fixed_dictionaries(
    {"name": NAME}, optional={"calls": AMOUNT, "seconds": AMOUNT, "bytes": AMOUNT | st.none(), "bus_bytes": AMOUNT}
)
KEYS = "train.device.caught_up", "train.modules", "train.collectives.totals"


def run_with(folder, texts):
    given_to_rank = {"rank": dict(zip(KEYS, texts, strict=True))}
    return records.write(folder / "run.jsonl", ranks=1, steps=5, attributes=lambda *_: given_to_rank)


@settings(
    max_examples=150, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.lists(CAUGHT_UP, max_size=3), st.lists(MODULE, max_size=4), st.lists(COLLECTIVE, max_size=2))
def test_any_figures_give_a_report_that_claims_no_more_than_a_step(tmp_path, caught_up, modules, collectives):
    path = run_with(tmp_path, map(json.dumps, (caught_up, {"rows": modules}, collectives)))
    result = report(path)
    assert 0 <= result["device"]["host_bound_share"] <= 1
    assert sum(finding["seconds"] for finding in result["findings"]) <= result["step_p95_seconds"]
    assert "The device waits for the host" in cli("report", path)


@pytest.mark.parametrize("text", ['[{"phase": "forw', '[{"seconds": -1}]', "[" * 100_000, 7], ids=range(4))
def test_a_table_that_was_cut_short_or_is_not_ours_is_absent(tmp_path, text):
    result = report(run_with(tmp_path, [text] * 3))
    assert (result["device"]["host_bound_share"], result["modules"], result["collectives"]) == (None, [], [])
