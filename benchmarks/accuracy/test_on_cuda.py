"""The questions that are put to the simulated device's jobs, put to the same jobs on a real CUDA device."""

import pytest

from tests.recorded.launches import LAUNCHES
from tests.recorded.test_on_device import *  # noqa: F403

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    LAUNCHES["on_device"](folder := tmp_path_factory.mktemp("on_cuda"), "cuda")
    return lambda name: folder / "otel-train-runs" / name.partition("/")[2]
