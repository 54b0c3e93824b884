"""Time that is lost inside a model, in the jobs of tests/jobs/in_the_model.py."""

import pytest

from tests.support.processes import cli, report

# Each job, with what its finding names, and words from its summary or its advice.
PLANTED = {
    "experts_one_by_one": ("MixtralExperts", 'experts_implementation="grouped_mm"'),
    "eager_attention": ("LlamaAttention", 'attn_implementation="sdpa"'),
    "a_loop_over_time": ("RunningMean", "a Python loop of tensor operations"),
    "a_dense_gradient": ("Codebook", "Its backward pass takes"),
    "a_loss_that_indexes": ("margin_of", "Its backward pass takes"),
}


@pytest.fixture
def result_of(recorded):
    return lambda name: report(recorded(f"in_the_model/{name}"))


@pytest.mark.parametrize("name", PLANTED)
def test_the_slow_class_or_function_is_the_one_finding(result_of, name):
    result, (target, words) = result_of(name), PLANTED[name]
    (finding,) = result["findings"]
    assert (finding["kind"], finding["target"], result["modules"][0]["name"]) == ("slow_module", target, target)
    assert words in finding["summary"] + finding["advice"]
    assert result["modules"][0]["share"] > 0.5
    assert finding["speedup"] is None
    assert finding["max_step_speedup"] >= 1 / (1 - result["modules"][0]["share"])


@pytest.mark.parametrize(
    "name", [*(f"{name}-fixed" for name in PLANTED), "eager_attention_on_short_sequences", "checkpointed"]
)
def test_a_healthy_model_has_a_table_and_no_finding(result_of, name):
    assert result_of(name)["findings"] == []
    assert result_of(name)["modules"]


def test_the_cost_of_checkpointing_is_about_the_layers_forward_pass(result_of, recorded):
    modules = [row for row in result_of("checkpointed")["modules"] if row["recompute_seconds"]]
    again, forward = (sum(row[f"{name}_seconds"] for row in modules) for name in ("recompute", "forward"))
    assert again == pytest.approx(forward, rel=0.3)
    assert "Gradient checkpointing costs" in cli("report", recorded("in_the_model/checkpointed"))
    assert "checkpointing" not in cli("report", recorded("in_the_model/eager_attention-fixed"))
