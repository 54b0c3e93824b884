"""The files of a run folder. docs/record.md describes the format."""

import re
import secrets
from pathlib import Path

from otel_train.record.process import Process

FORMAT = 1
MANIFEST = "run.json"
PROFILES = "profiles"

# Each process names its files "<stem><suffix>".
PENDING = ".pending"
STARTUP = ".startup"
STATE = ".state"
STACK = ".stack"
HISTORY = ".history"
PROFILE_REQUEST = ".profile-request"
CLAIMS = ".stuck-*"  # The files that `claim` names for ranks that are alive.

_SEGMENT = re.compile(r"(rank-\d+\..+)\.(\d+)\.jsonl(\.gz)?")
_LOSSES = re.compile(r"rank-\d+\..+\.lost-(\d+)-(\d+)-(\d+)")
_OURS = re.compile(
    r"""run\.json
    | rank-\d+\.\d+-[0-9a-f]{4}\.(
        \d+\.jsonl(\.gz)? | pending | startup | state | stack | history | profile-request | lost-\d+-\d+-\d+
        | draft | request-draft | ((json|pending|startup|stack|history)\.)?part
    )
    | \.(stuck|ended)-[\w.-]+-\d+-\w+-\d+ | \.pushed-[0-9a-f]{12}
    | profiles/step--?\d+\.rank-\d+\.[0-9a-f]{8}\.json""",
    re.VERBOSE,
)


def is_ours(name: str) -> bool:
    """Return whether we write a file of this name, which is its path within a run's folder."""
    return _OURS.fullmatch(name) is not None


def stem(process: Process) -> str:
    """Return a stem for a process's file names. It is new at each call: a process may record twice, and pids recur."""
    return f"rank-{process.rank}.{process.pid}-{secrets.token_hex(2)}"


def segment(stem: str, number: int) -> str:
    return f"{stem}.{number:04d}.jsonl"


def claim(process: Process, position: str, *, ended: bool) -> str:
    """Return the name of the empty file by which one rank claims the logging of a hang.

    `ended` says that the rank at fault was dead.
    """
    return f".{'ended' if ended else 'stuck'}-{process.launch}-{process.restart}-{position}"


def losses(stem: str, counts: tuple[int, ...]) -> str:
    """Return a file name that counts what a process with no state file has lost.

    A full disk still takes an empty file.
    """
    return f"{stem}.lost-{'-'.join(map(str, counts))}"


def parse_losses(path: Path) -> tuple[int, ...] | None:
    match = _LOSSES.fullmatch(path.name)
    return tuple(map(int, match.groups())) if match else None


def parse_segment(path: Path) -> tuple[str, int] | None:
    """Return the stem and number of a segment, or None for any other file."""
    match = _SEGMENT.fullmatch(path.name)
    return (match[1], int(match[2])) if match else None
