"""The identity of a process within a run."""

import enum
import hashlib
from dataclasses import dataclass, field

from otel_train import names
from otel_train.record.spans import Attributes


class ProcessKind(enum.Enum):
    """How a process comes by its work."""

    RANK = enum.auto()  # It runs the user's program.
    WORKER = enum.auto()  # It serves calls, as one of many, and may be ended between any two.
    HELPER = enum.auto()  # It works for one rank, under that rank's number, and so has no state of its own.


@dataclass(frozen=True, order=True, slots=True)
class Process:
    """One process's place in a run. It equals the process that takes its place after an elastic restart."""

    rank: int
    run: str = "unknown"
    launch: str = ""  # Tells apart the starts of the user's command that share a run id.
    role: str = ""  # Empty where all of a job's processes train.
    stage: int = 0  # Its pipeline stage.
    group: str = ""  # Under Ray, what its rank counts within: a process group, or an actor's class.
    world_size: int = field(default=1, compare=False)
    restart: int = field(default=0, compare=False)
    host: str = field(default="", compare=False)
    pid: int = field(default=0, compare=False)
    born: int = field(default=0, compare=False)  # When it or its launcher started, in nanoseconds. 0 is unknown.

    def __hash__(self) -> int:
        return self.rank

    @property
    def attempt(self) -> str:
        """Return a key that the processes of one attempt share. Each launch or elastic restart is a new attempt."""
        return f"{self.launch}/{self.restart}"

    @property
    def process_group(self) -> tuple[str, int]:
        """Return a key that is shared by the processes that take their steps together."""
        return self.group, self.rank if self.group and self.world_size == 1 else 0

    def step_ids(self, repeat: int, step: int) -> tuple[int, int]:
        """Return a step's trace id and root span id, which are the same on every rank.

        `repeat` is the number of times that step numbers have gone back.
        """
        key = f"{self.run}/{self.attempt}/{repeat}/{step}{self.process_group if self.group else ''}"
        digest = hashlib.blake2b(key.encode(), digest_size=24).digest()
        return int.from_bytes(digest[:16], "big"), int.from_bytes(digest[16:], "big")

    @property
    def startup_ids(self) -> tuple[int, int]:
        """Return the same two ids for the start-up's trace."""
        return self.step_ids(-1, 0)

    def attributes(self) -> Attributes:
        attributes = {
            names.RUN_ID: self.run,
            names.LAUNCH_ID: self.launch,
            names.RANK: self.rank,
            names.WORLD_SIZE: self.world_size,
            names.HOST_NAME: self.host,
            names.PROCESS_ID: self.pid,
        }
        if self.born:
            attributes[names.PROCESS_START] = self.born
        if self.role:
            attributes[names.ROLE] = self.role
        if self.group:
            attributes[names.GROUP] = self.group
        if self.stage:
            attributes[names.PIPELINE_STAGE] = self.stage
        return attributes

    @classmethod
    def of(cls, attributes: Attributes) -> "Process":
        """Return the process that a resource's attributes describe.

        Other people's tools may have changed their types.
        """

        def whole(name: str, default: int = 0) -> int:
            text = str(attributes.get(name))
            return int(text) if text.isdecimal() and len(text) < 20 else default

        return cls(
            rank=whole(names.RANK),
            run=str(attributes.get(names.RUN_ID, "unknown")),
            launch=str(attributes.get(names.LAUNCH_ID, "")),
            role=str(attributes.get(names.ROLE, "")),
            stage=whole(names.PIPELINE_STAGE),
            group=str(attributes.get(names.GROUP, "")),
            world_size=whole(names.WORLD_SIZE, 1),
            host=str(attributes.get(names.HOST_NAME, "")),
            pid=whole(names.PROCESS_ID),
            born=whole(names.PROCESS_START),
        )
