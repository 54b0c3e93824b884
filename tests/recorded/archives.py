"""Keeps each recorded run as one small archive, with nothing in it of the machine that made it."""

import io
import re
import shutil
import socket
import sys
import sysconfig
import tarfile

from tests.support.processes import ROOT

ARCHIVES = ROOT / "tests/data/recorded"
LABELLED = ROOT / "tests/data/format-1-labels"  # Runs that later versions must open. They are never made again.
_STATE_JSON = (slice(2048, 3072), slice(13824, 15360), slice(15368, 16384))  # As docs/record.md lays a state file out.


def names():
    """Return each recording's name, which is `<group>/<run>`."""
    return sorted(f"{path.parent.name}/{path.name.removesuffix('.tar.xz')}" for path in ARCHIVES.glob("*/*.tar.xz"))


def unpack(group, folder):
    """The runs go side by side, as they were made, since a launch that resumes another is found among its siblings."""
    for path in (ARCHIVES / group).glob("*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder / "otel-train-runs", filter="data")


def pack(group, folder):
    """Replace the group's archives with the runs that its launch has left in the folder."""
    shutil.rmtree(ARCHIVES / group, ignore_errors=True)
    (ARCHIVES / group).mkdir(parents=True)
    for run in (folder / "otel-train-runs").iterdir():
        with tarfile.open(ARCHIVES / group / f"{run.name}.tar.xz", "w:xz") as archive:
            for path in sorted(run.iterdir()):
                content = _anonymous(path, folder)
                member = tarfile.TarInfo(f"{run.name}/{path.name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def _anonymous(path, folder):
    assert path.suffix not in (".gz", ".history"), f"{path.parent.name} is too long a run to keep"
    content = path.read_bytes()
    if path.suffix != ".state":
        return _without_this_machine(content, folder)
    words = bytearray(content)
    for part in _STATE_JSON:
        room = part.stop - part.start
        words[part] = _without_this_machine(content[part], folder).ljust(room)[:room]
    return bytes(words)


def _without_this_machine(text, folder):
    text = re.sub(re.escape(bytes(ROOT)) + rb"/\.venv[^/]*/lib/python[\d.]+", b"/usr/lib/python3", text)
    places = {sysconfig.get_path("stdlib"): "/usr/lib/python3", sys.prefix: "/usr", folder: "/job", ROOT: "/project"}
    for ours, neutral in places.items():
        text = text.replace(str(ours).encode(), neutral.encode())
    return text.replace(f'"{socket.gethostname()}"'.encode(), b'"node"')
