"""Makes one run of a Ray job: what the driver hands to its workers, and who each of those then is."""

import json
import os
import re
import socket
import sys
from collections.abc import Collection
from dataclasses import replace

from otel_train import names, settings
from otel_train.record.process import Process
from otel_train.session import identity
from otel_train.settings import Settings

VARIABLE = "_OTEL_TRAIN_JOB"
# Ray's dashboard shows a job's variables. So headers, keys and any variable that we do not know stay behind.
_PUBLIC = re.compile(
    r"OTEL_(SERVICE_NAME|RESOURCE_ATTRIBUTES|TRACES_SAMPLER(_ARG)?|(TRACES|METRICS)_EXPORTER|METRIC_EXPORT_INTERVAL"
    r"|EXPORTER_OTLP_(\w+_)?(ENDPOINT|PROTOCOL|COMPRESSION|TIMEOUT|INSECURE|CERTIFICATE|TEMPORALITY_PREFERENCE))"
)
_ROLES = {
    names.REWARD: "reward|judge|scor|verif|grade",
    names.ROLLOUT: "rollout|generat|llm|sglang|sampler|^server$|httpserver",
    names.DRIVER: "taskrunner",
    "agent": "agentloop",
}
# An agent generates and scores too, and a judge may generate.
_ROLE_BY_PHASE = {
    names.BACKWARD: names.TRAINER,
    names.SAMPLE: "agent",
    names.REWARD: names.REWARD,
    names.GENERATE: names.ROLLOUT,
}


def variables(driver: Process, chosen: Settings) -> dict[str, str]:
    """Return the environment variables that make a worker part of the driver's run. They hold no secret."""
    handed = {name: value for name, value in os.environ.items() if _PUBLIC.fullmatch(name)}
    handed = {k: v for k, v in handed.items() if not k.endswith("ENDPOINT") or settings.without_secrets(v) == v.strip()}
    handed |= settings.as_variables(replace(chosen, role=None, device=None, run_id=None))
    return handed | {VARIABLE: json.dumps([driver.run, driver.launch, driver.born])}


def role_of(name: str) -> str:
    """Return the role that the name of an actor's class, or of a worker's first task, suggests."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower().strip("_")[:40]
    return next((role for role, pattern in _ROLES.items() if re.search(pattern, name.lower())), words or "worker")


class Worker:
    """One of the job's worker processes."""

    def __init__(self) -> None:
        self.is_actor = False
        self.trains = False
        self.seen_as: str | None = None  # The role that its own spans show.
        self.name = ""  # The name of its class, or of its first task.
        self._numbers: dict[str, int] = {}

    @property
    def facts(self) -> object:
        """Return the facts on which the worker's identity depends, so that a change in them can be noticed."""
        return self.name, self.trains, self.seen_as, identity.position()

    def note_work(self, phases: Collection[str]) -> None:
        """Take the role from the phases that the worker has had spans of. The first that shows one stands."""
        if self.seen_as is None and role_of(self.name) != names.DRIVER:
            self.seen_as = next((role for phase, role in _ROLE_BY_PHASE.items() if phase in phases), None)

    def identify(self) -> Process:
        run, launch, born = json.loads(os.environ[VARIABLE])
        role = names.TRAINER if self.trains else self.seen_as or role_of(self.name)
        if not self.is_actor and role not in (*_ROLES, names.TRAINER):
            role = "task"  # It will run others too.
        own_group = self.name[:60] if self.is_actor else "tasks"
        group, rank, world_size = identity.group_place() or (own_group, self._number(launch, role), 1)
        return Process(rank, run, launch, role, 0, group, world_size, 0, socket.gethostname(), os.getpid(), born)

    def _number(self, launch: str, role: str) -> int:
        """Return a rank for a worker with no process group: its role's first free one in Ray's key-value store."""
        if role not in self._numbers:
            store, prefix = sys.modules["ray.experimental.internal_kv"], f"otel_train/{launch}/{role}/"
            number = len(store._internal_kv_list(prefix))
            while store._internal_kv_put(f"{prefix}{number}", "", overwrite=False):
                number += 1
            self._numbers[role] = number
        return self._numbers[role]
