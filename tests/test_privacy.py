"""What a path, a generated name and a recompile's reason may take into the record."""

import contextlib
import sys

import pytest
import torch

from otel_train import privacy, span, step
from otel_train.monitor.stacks.sites import Sites
from tests.support import spans
from tests.support.processes import python, run


@pytest.mark.parametrize(
    ("path", "public"),
    [
        ("/nfs/people/jane/rl/train.py", "~/rl/train.py"),
        ("/nfs/people/janet/train.py", "/nfs/people/janet/train.py"),
        ("/home/somebody/train.py", "~/train.py"),
        ("/scratch/jane/train.py", "/scratch/<user>/train.py"),
        ("/tmp/torchinductor_jane/ab/kernel.py", "/tmp/torchinductor_<user>/ab/kernel.py"),
        ("/opt/lib/site-packages/jane/core.py", "/opt/lib/site-packages/jane/core.py"),
        ("/srv/train.py", "/srv/train.py"),
    ],
)
def test_a_path_does_not_say_who_the_user_is(monkeypatch, path, public):
    monkeypatch.setenv("HOME", "/nfs/people/jane/")
    monkeypatch.setenv("USER", "jane")
    assert privacy.public_path(path) == public


def test_a_generated_librarys_frames_do_not_say_who_the_user_is(monkeypatch):
    monkeypatch.setenv("USER", "jane")
    file = "/tmp/torchinductor_jane/ab/kernel.py"
    monkeypatch.setattr(privacy, "has_file", lambda code: True)
    site = Sites().of(((compile("pass", file, "exec"), 0),))
    assert [frame.file for frame in site.frames] == ["torchinductor_<user>/ab/kernel.py"]


COMPLETION = """
class JaneDoeOverdrawn(ValueError): pass
class JanesAccount:
    def balance(self):
        until_sampled()
def refund_jane_doe():
    JanesAccount().balance()
    raise JaneDoeOverdrawn
refund_jane_doe()
"""
JOB = f"""
import contextlib, pathlib, otel_train
from otel_train.tracing import current
otel_train.instrument(stacks_hz=200)
def until_sampled():
    sampler = current.recorder.session.background.sampler
    before = len(sampler._taken)
    while len(sampler._taken) < before + 5 and len(sampler._taken) >= before:
        pass
def judge(name, scope):
    with otel_train.step(), otel_train.span("reward", attributes={{"saved": pathlib.Path.cwd()}}):
        exec(compile({COMPLETION!r}, name, "exec"), scope)
for name in ("<string>", "<jane_doe's answer>", "jane_doe_solution.py", "/nowhere/solution.py"):
    for scope in ({{"until_sampled": until_sampled}}, globals()):
        with contextlib.suppress(ValueError):
            judge(name, scope)
"""


@pytest.mark.real_clock
@pytest.mark.parametrize("how", ["script", "command"])
def test_neither_the_home_folder_nor_a_completions_names_reach_the_record_or_otlp(tmp_path, endpoint, how):
    (home := tmp_path / "maria").mkdir()
    (home / "job.py").write_text(JOB)
    arguments = ["job.py"] if how == "script" else ["-c", JOB]
    run([sys.executable, *arguments], home, HOME=home, OTEL_EXPORTER_OTLP_ENDPOINT=endpoint.url)
    written = b"".join(path.read_bytes() for path in (home / "otel-train-runs").glob("*/*")).decode(errors="replace")
    for text in (written.lower(), repr([found.raw | found.resource for found in endpoint.spans]).lower()):
        assert ("maria" in text, "jane" in text, "judge" in text) == (False, False, True)
    assert {found["error.type"] for found in spans.read(home).named("reward")} == {"ValueError"}
    assert ("~/job.py" in written) == (how == "script")


def test_an_error_of_the_programs_own_keeps_its_name(traced):
    class Refused(ValueError):
        pass

    with contextlib.suppress(Refused), span("reward"):
        raise Refused
    assert traced().one("reward")["error.type"].endswith("Refused")


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.turn = 4155550120

    def forward(self, values):
        self.turn += 1
        return values * self.turn


ONE = torch.ones(2)
SECRET = "my ' private # prompt"


@pytest.mark.parametrize(
    ("function", "first", "second", "reason"),
    [
        (lambda x: x + 1, ONE, torch.ones(3), "tensor 'x' size mismatch at index 0. expected 2, actual 3"),
        (lambda x: x + 1, ONE, ONE.double(), "tensor 'x' dtype mismatch. expected Float, actual Double"),
        (
            lambda by: sum(by.values()),
            {"prompt": ONE},
            {"prompt": ONE[0]},
            "tensor 'by[...]' rank mismatch. expected 1, actual 0",
        ),
        (lambda by: sum(by.values()), {SECRET: ONE}, {"other": ONE}, "the keys of by changed"),
        (lambda ids: ONE + ids[0], [4155550120], [4155550121], "the value of ids[...] changed"),
        (lambda ids: ONE + len(ids), [1], [1, 2], "len(ids) changed"),
        (lambda text: ONE + (text == "x"), SECRET, "x", "the value of text changed"),
        (Counter(), ONE, ONE, "the value of self.turn changed"),
        (eval("lambda jane_doe: jane_doe + 1"), ONE, ONE[0], "tensor 'an input' rank mismatch. expected 1, actual 0"),
    ],
)
def test_a_recompiles_reason_has_the_kind_the_name_and_the_shapes_alone(traced, function, first, second, reason):
    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager", dynamic=False)
    with step():
        compiled(first), compiled(second)
    assert [found["train.compile.reason"] for found in traced() if "train.compile.reason" in found] == [reason]


def test_a_name_stays_text_on_the_jobs_stderr(tmp_path):
    code = "from otel_train import faults; faults.say('possible hang in `\\x1b[2J\\n`')"
    assert python(code, tmp_path).stderr == "otel-train: possible hang in `\\x1b[2J\\n`\n"
