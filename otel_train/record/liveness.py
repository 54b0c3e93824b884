"""Decides whether the process behind a state file is alive.

Its lock settles that for the file itself, on the process's own host. A copy has no lock, and many shared disks keep a
lock from other nodes. There, only the heartbeat and the kernel's time of death say anything.
"""

from typing import NamedTuple

_FRESH = 60.0  # Seconds. The heartbeat is twice a second, and a shared disk may take half a minute to show it.


class Access(NamedTuple):
    """What a reader has learnt from opening a state file."""

    is_locked: bool | None  # It is None where the file system has no locks.
    inode: int = 0


def identity_of(inode: int) -> int:
    """Return an inode's number as the state file holds it, by which the file is told from a copy. It is never 0."""
    return inode % (2**63 - 1) + 1


def is_alive(
    access: Access, *, has_ended: bool, is_local: bool, is_copy: bool | None, silent_seconds: float
) -> bool | None:
    """Return whether the process is alive, or None if that is not known.

    `has_ended` says that the file records its end. `is_copy` is None for a file that does not hold its own identity.
    """
    if access.is_locked:
        return True
    is_free = access.is_locked is False
    if has_ended or (is_free and is_local and not is_copy):
        return False
    if abs(silent_seconds) < _FRESH:
        return True
    return False if is_free and is_copy is None else None
