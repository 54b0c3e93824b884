"""The files of a run folder. docs/record.md describes the format."""

import re
from pathlib import Path

FORMAT = 1
MANIFEST = "run.json"

# Each process names its files "<stem><suffix>".
PENDING = ".pending"
BEACON = ".state"
STACK = ".stack"
PROFILE_REQUEST = ".profile-request"

_SEGMENT = re.compile(r"(rank-\d+\..+)\.(\d+)\.jsonl(\.gz)?")


def stem(rank: int, process: str) -> str:
    return f"rank-{rank}.{process}"


def segment(stem: str, number: int) -> str:
    return f"{stem}.{number:04d}.jsonl"


def claim(launch: str, position: str, *, ended: bool) -> str:
    """An empty file by which one rank takes it on itself to log a hang. `ended`: the rank at fault was dead."""
    return f".{'ended' if ended else 'stuck'}-{launch.replace('/', '-')}-{position}"


def parse_segment(path: Path) -> tuple[str, int] | None:
    """The stem and number of a segment, or None for any other file."""
    match = _SEGMENT.fullmatch(path.name)
    return (match[1], int(match[2])) if match else None
