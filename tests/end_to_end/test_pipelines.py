"""torch's own pipeline schedules, on two ranks."""

import pytest

from tests.support import spans
from tests.support.launchers import launcher
from tests.support.processes import kinds, report, run

pytestmark = pytest.mark.slow


def test_each_rank_has_its_stage_and_both_passes_and_only_a_heavy_stage_is_a_finding(tmp_path):
    run([*launcher(2), "-m", "tests.jobs.pipeline"], tmp_path, OTEL_TRAIN_STACKS_HZ=0)
    runs = tmp_path / "otel-train-runs"
    for name in ("even", "zero-bubble"):
        result, last = report(runs / name), spans.read(runs / name).steps(rank=1)[-1]
        assert (result["findings"], result["parameters"]) == ([], {})  # A rank has only a part of the model.
        assert (last.resource["train.pipeline.stage"], {"forward", "backward"} <= set(last.outline)) == (1, True)
    assert "stage_imbalance" in kinds(report(runs / "uneven"))
