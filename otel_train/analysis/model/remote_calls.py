"""Joins the role spans that a process has in one step into the step as that process spent it."""

from collections import defaultdict
from typing import TypeVar

from msgspec.structs import replace

from otel_train import names
from otel_train.record.breakdown import Part
from otel_train.record.summary import RankStep, Work

K = TypeVar("K")
IDLE = Part(names.WAIT, names.IDLE)


def joined(remote_calls: list[RankStep], leader: RankStep) -> RankStep:
    """Return a process's role spans as one step, which lasts as long as the leader's and is idle for the rest."""
    last = max(remote_calls, key=lambda remote_call: remote_call.start)
    busy = sum(remote_call.seconds for remote_call in remote_calls)
    scale = min(leader.seconds / busy, 1.0) if busy else 1.0
    parts = {
        part: seconds * scale for part, seconds in _sum([remote_call.parts for remote_call in remote_calls]).items()
    }
    worked = dict.fromkeys(part for remote_call in remote_calls for part in remote_call.work)
    work = {
        part: Work.sum(remote_call.work[part] for remote_call in remote_calls if part in remote_call.work)
        for part in worked
    }
    total = Work.sum(remote_call.total for remote_call in remote_calls)
    parts[IDLE] = max(leader.seconds - busy, 0.0)
    total.seconds = leader.seconds
    rewards = [remote_call.reward for remote_call in remote_calls if remote_call.reward is not None]
    return replace(
        last,
        start=leader.start,
        seconds=leader.seconds,
        parts=parts,
        waiting=sum(seconds for part, seconds in parts.items() if part.phase == names.WAIT),
        inside=_sum([remote_call.inside for remote_call in remote_calls]) or None,
        settings=_sum([remote_call.settings for remote_call in remote_calls]) or None,
        work=work,
        total=total,
        overhead=sum(remote_call.overhead or 0.0 for remote_call in remote_calls),
        sees_waits=all(remote_call.sees_waits for remote_call in remote_calls),
        hidden_waits=tuple(part for remote_call in remote_calls for part in remote_call.hidden_waits),
        sample_interval=max(filter(None, (remote_call.sample_interval for remote_call in remote_calls)), default=None),
        stacks="\n".join(remote_call.stacks for remote_call in remote_calls if remote_call.stacks),
        training=leader.training,
        reward=sum(rewards) / len(rewards) if rewards else None,
        not_finite=next((remote_call.not_finite for remote_call in remote_calls if remote_call.not_finite), None),
        crash=next((remote_call.crash for remote_call in remote_calls if remote_call.crash), None)
        if leader.crash
        else None,
        remote_calls=sum(remote_call.remote_calls or 0 for remote_call in remote_calls),
        tail=max(filter(None, (remote_call.tail for remote_call in remote_calls)), default=None),
        overlapped=None,
        passes=None,
        caught_up=None if last.caught_up is None else tuple(r for call in remote_calls for r in call.caught_up or ()),
        modules=next((remote_call.modules for remote_call in remote_calls if remote_call.modules), None),
        collective_totals=tuple(row for call in remote_calls for row in call.collective_totals or ()) or None,
    )


def absent(usual: RankStep, leader: RankStep) -> RankStep:
    """Return a step in which nobody called the process."""
    nothing = replace(usual, seconds=0.0, parts={}, work={}, total=Work(), stacks="", remote_calls=0, overhead=None)
    nothing = replace(nothing, inside=None, settings=None, reward=None, not_finite=None, crash=None, tail=None)
    nothing = replace(nothing, caught_up=usual.caught_up and (), modules=None, collective_totals=None, sensors=None)
    return replace(joined([nothing], leader), number=leader.number)


def _sum(tables: list[dict[K, float] | None]) -> dict[K, float]:
    sums: defaultdict[K, float] = defaultdict(float)
    for table in tables:
        for key, seconds in (table or {}).items():
            sums[key] += seconds
    return dict(sums)
