import gc
import os

os.environ.update(OMP_NUM_THREADS="1", HF_HUB_DISABLE_TELEMETRY="1", GLOO_SOCKET_IFNAME="lo", GRPC_VERBOSITY="ERROR")
os.environ["USE_HUB_KERNELS"] = "NO"
for variable in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[variable]

import pytest  # noqa: E402

import otel_train  # noqa: E402
from otel_train import faults  # noqa: E402
from tests.support import clocks, servers, spans  # noqa: E402


class Tracing:
    """Tracing in this process. Calling it ends the run and gives its spans."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, **settings):
        otel_train.instrument(dir=self.folder, **settings)

    def __call__(self):
        otel_train.uninstrument()
        return spans.read(self.folder)


@pytest.fixture(autouse=True, scope="session")
def started_long_ago():
    """Only a process's first run has a start-up. No test is to get that of pytest's worker by being the first."""
    otel_train.instrument(dir="off")
    otel_train.uninstrument()


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """Keep the imports' million objects out of the heap that each `instrument()` searches for optimizers."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def clock(request):
    """Time stands still in a test, and in the processes that it starts, unless the test moves it."""
    is_real = any(map(request.node.get_closest_marker, ("real_clock", "gpu")))
    with clocks.real() if is_real else clocks.manual() as chosen:
        yield chosen


@pytest.fixture(autouse=True)
def warnings(clock):
    """A warning of ours fails the test, unless the test takes it with `warnings()`."""

    def take():
        found = list(faults.warnings.values())
        faults.warnings.clear()
        return found

    yield take
    otel_train.uninstrument()
    assert take() == []


@pytest.fixture
def traced(tmp_path):
    tracing = Tracing(tmp_path / "runs")
    tracing.start()
    return tracing


@pytest.fixture
def npu(monkeypatch):
    """Install a simulated accelerator, which `traced.start(device="npu")` chooses."""
    from tests.support.devices import Simulated

    monkeypatch.setattr("torch.npu", device := Simulated(), raising=False)
    return device


@pytest.fixture
def endpoint(monkeypatch):
    with servers.Endpoint() as server:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", server.url)
        yield server
        otel_train.uninstrument()


@pytest.fixture(scope="session")
def jaeger(tmp_path_factory):
    with servers.jaeger(tmp_path_factory.mktemp("jaeger")) as server:
        yield server


@pytest.fixture(scope="session")
def capped_library(tmp_path_factory):
    """Return the path of the allocator that simulates a device's memory."""
    from tests.support import capped

    return capped.build(tmp_path_factory.mktemp("capped"))


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("slow"):
            item.add_marker(pytest.mark.timeout(5 * float(config.getini("timeout"))))
    # Once this process has initialised CUDA, a span that is shown no model is timed on it.
    items.sort(key=lambda item: item.get_closest_marker("gpu") is not None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
