"""Finds steps that teach nothing, however fast they are."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

import numpy as np

from otel_train import names
from otel_train.analysis.diagnosis.finding import MAX_STEPS, Finding, count
from otel_train.analysis.model.rewards import reward_histories
from otel_train.analysis.model.run import RecordedRun
from otel_train.record.blame import in_words
from otel_train.record.breakdown import Part
from otel_train.record.history import NOT_FINITE, STEP
from otel_train.record.summary import RankStep

_MOSTLY_CUT = 0.8
_MOSTLY_EQUAL = 0.7
_FEWEST_ROLLOUTS, _FEWEST_SCORES, _FEWEST_OF_A_SAMPLE = 3, 24, 1000
_SHORT_BY_DESIGN = 32  # Tokens. So low a limit is for a short answer, or a trial.


def find(run: RecordedRun) -> Iterator[Finding]:
    ranks = [rank for step in run.measured.steps for rank in step.everyone]
    yield from _not_finite(run, ranks)
    no_signal = _no_signal(ranks)
    truncation = _truncation([rank for rank in ranks if rank.reward is not None], has_signal=no_signal is None)
    if truncation is not None and no_signal is not None:
        no_signal = replace(no_signal, advice="The likely cause is that completions are cut off. Fix that first.")
    yield from filter(None, (truncation, *_dead_rewards(run), no_signal))


def _not_finite(run: RecordedRun, ranks: list[RankStep]) -> Iterator[Finding]:
    seen = {history.process.rank: history[STEP][history[NOT_FINITE] > 0] for history in run.measured.histories}
    numbers = np.unique(np.concatenate([[], *seen.values()])).astype(int).tolist()
    if not numbers:
        return
    first = numbers[0]
    there = [rank for rank in ranks if rank.not_finite and rank.number == first]
    in_loss = [rank.rank for rank in there if rank.not_finite == "loss"]
    what = "loss" if in_loss else "gradient norm" if there else "loss or the gradient norm"
    rank = in_loss[0] if len(in_loss) == 1 and len(run.processes) > 1 else None
    later = f", and in {count(len(numbers) - 1, 'later step')}" if len(numbers) > 1 else ""
    summary = f"The {what} is not finite at step {first}{'' if rank is None else f', on rank {rank} first'}{later}."
    look_at = "Look at that step's batch,"
    if (since := _unchecked_since(run, first)) < first:
        summary += f" It may have begun as early as step {since}, since steps without detail are not checked."
        look_at = "OTEL_TRAIN_BUDGET=off finds the very step. Look at its batch,"
    yield Finding(
        "nan",
        summary,
        f"Go back to an earlier checkpoint. {look_at} the learning rate, and any log or division.",
        rank=rank,
        step=first,
        steps=numbers[:MAX_STEPS],
    )


def _unchecked_since(run: RecordedRun, step: int) -> int:
    """Return the first of the steps without detail that come just before this one, or this one if there are none."""
    unchecked = {int(number) for history in run.measured.histories for number in history[STEP][history.lacks_detail]}
    while step - 1 in unchecked:
        step -= 1
    return step


def _truncation(scored: list[RankStep], *, has_signal: bool) -> Finding | None:
    generated = {(rank.number, rank.process): rank.work_in(names.GENERATE) for rank in scored}
    sequences, cut = (sum(getattr(work, sum_) for work in generated.values()) for sum_ in ("sequences", "truncated"))
    limit = max((work.longest / work.calls for work in generated.values() if work.calls), default=0)
    steps = sorted({number for (number, _), work in generated.items() if work.truncated})
    is_by_design = limit <= _SHORT_BY_DESIGN and cut < sequences and has_signal
    if len(steps) < _FEWEST_ROLLOUTS or cut < _MOSTLY_CUT * sequences or is_by_design:
        return None
    return Finding(
        "truncation",
        f"{cut / sequences:.0%} of completions hit the limit of {limit:,.0f} tokens, and so are scored unfinished.",
        "Check that generation stops on the token with which the model ends its answers. If it does, raise "
        "max_completion_length.",
        phase=names.GENERATE,
        steps=steps,
    )


def _dead_rewards(run: RecordedRun) -> Iterator[Finding]:
    """Yield a finding for each function that tells no two completions apart. One with no weight is only watched."""
    # Where only some steps have their scores, a reward that is rarely earned takes many more to rule out.
    is_sample = run.measured.step_count > len(run.measured.steps) or run.measured.count_without_detail > 0
    fewest, recorded = (_FEWEST_OF_A_SAMPLE, " in the steps with detail") if is_sample else (_FEWEST_SCORES, "")
    for target, scores, steps in reward_histories(run):
        if len(steps) < _FEWEST_ROLLOUTS or scores.completions < _FEWEST_SCORES or scores.weight == 0:
            continue
        if not scores.scored:
            what = f"gave no score for any of {scores.completions:,} completions{recorded}"
            advice = "Look for an error that it swallows, or for a column that it needs and the data set lacks."
        elif scores.std == 0 and scores.scored >= fewest:
            what = f"gave each of {scores.scored:,} completions{recorded} the same score, {scores.mean:g}"
            advice = "Try it by hand on a good and a bad answer. If it is right, the task is too hard or too easy."
        else:
            continue
        summary = f"The {in_words(Part(names.REWARD, target))} {what}, so it teaches nothing."
        yield Finding("dead_reward", summary, advice, phase=names.REWARD, target=target, steps=steps)


def _no_signal(ranks: list[RankStep]) -> Finding | None:
    shares = {rank.number: rank.equal_rewards for rank in ranks if rank.equal_rewards is not None}
    if len(shares) < _FEWEST_ROLLOUTS or (share := fmean(shares.values())) < _MOSTLY_EQUAL:
        return None
    return Finding(
        "no_signal",
        f"In {share:.0%} of groups all completions get the same reward, so their advantages are zero.",
        "Check that the reward functions tell answers apart. Or the prompts are too easy or too hard: filter them, "
        "or raise num_generations or the temperature.",
        phase=names.REWARD,
        steps=[number for number, equal in shares.items() if equal >= 0.5],
    )
