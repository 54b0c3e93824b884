"""The signs of progress, read from real threads and processes. Each has a twin that is stuck."""

import socketserver
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from otel_train.monitor.signs import Signs
from tests.support.processes import until

pytestmark = pytest.mark.real_clock


def nap():
    time.sleep(0.002)


def polls(stop):
    while not stop.is_set():
        try:
            raise OSError
        except OSError:
            nap()


def polls_for_each_shard(stop):
    for _ in range(3):
        polls(stop)


def blocks(stop):
    for _ in range(3):
        stop.wait()


def goes_through_rows(stop):
    for _ in iter(stop.is_set, True):
        try:
            raise OSError
        except OSError:
            pass
        nap()


def collects_results(stop):
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(lambda _: stop.wait(0.005), range(20_000)))


def reads(stop):
    with open("/dev/zero", "rb", buffering=0) as file:
        while not stop.wait(0.005):
            file.read(2**18)


def waits_for(code, stop):
    with subprocess.Popen([sys.executable, "-c", f"print(flush=True)\n{code}"], stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        stop.wait()
        child.kill()


def waits_for_a_build(stop):
    waits_for("while True: pass", stop)


def waits_for_a_copy(stop):
    waits_for("import time\nwhile True: open('/dev/null', 'wb').write(bytes(2**18)); time.sleep(0.02)", stop)


def waits_for_a_stuck_child(stop):
    waits_for("import time; time.sleep(3600)", stop)


def serves(stop):
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as server:
        threading.Thread(target=lambda: stop.wait() and server.shutdown()).start()
        server.serve_forever(0.05)


@pytest.fixture
def looks():
    """Return a function that runs some work on a thread, and gives a function that looks at it this many times."""
    stop, running = threading.Event(), []

    def start(work, **options):
        running.append(thread := threading.Thread(target=work, args=(stop,)))
        thread.start()
        signs = Signs(thread)
        # The thread that looks is ours in a real job, and so its work does not count.
        name, threading.current_thread().name = threading.current_thread().name, "otel-train-monitor"
        running.append(name)
        return lambda times: [time.sleep(0.03) or signs.has_moved(0.2, **options) for _ in range(times)]

    yield start
    threading.current_thread().name = running.pop()
    stop.set()
    running.pop().join()


@pytest.mark.parametrize(
    "work", [goes_through_rows, collects_results, reads, waits_for_a_build, waits_for_a_copy, serves]
)
def test_work_keeps_showing(looks, work):
    look = looks(work)
    look(15)
    assert all(until(lambda: any(look(1))) for _ in range(5))


@pytest.mark.parametrize("work", [polls, polls_for_each_shard, blocks, waits_for_a_stuck_child])
def test_a_standstill_shows_none(looks, work):
    look = looks(work)
    assert until(lambda: not any(look(15)))


def test_a_line_of_a_polling_loop_that_is_seen_late_is_no_progress(looks):
    first, reached = threading.Lock(), threading.Event()
    first.acquire()

    def polls_twice(stop):
        while not stop.is_set():
            first.acquire()
            reached.set()
            stop.wait()

    look = looks(polls_twice, is_waiting=True)
    until(lambda: not any(look(10)))
    first.release()
    reached.wait()
    assert not any(look(3))


def test_a_rank_that_waits_for_others_may_spin(looks):
    look = looks(goes_through_rows, is_waiting=True)
    assert until(lambda: not any(look(15)))
