"""The report's figures on the model, its rewards and its completions. Their fields are keys of `report --json`."""

from dataclasses import dataclass

from otel_train import names
from otel_train.analysis.model.rewards import reward_histories
from otel_train.analysis.model.run import RecordedRun
from otel_train.record.summary import Work


@dataclass
class ModelEntry:
    """The model that is trained. Where several are, it has the name of the largest and the weights of all."""

    name: str
    parameters: int | None
    trained_parameters: int | None


@dataclass
class RewardEntry:
    """One reward function. The mean and the standard deviation are of single completions' scores, before the weight."""

    name: str
    weight: float | None
    mean: float | None
    std: float | None
    none_share: float


@dataclass
class Completions:
    """What was generated for training."""

    count: int
    mean_tokens: float
    truncated_share: float


def model_entry(run: RecordedRun) -> ModelEntry | None:
    about = run.measured.facts.about
    if type(name := about.get(names.MODEL_NAME)) is not str:
        return None
    sizes = (about.get(key) for key in (names.PARAMETERS, names.TRAINED_PARAMETERS))
    return ModelEntry(name, *(size if type(size) is int and not run.is_pipelined else None for size in sizes))


def reward_entries(run: RecordedRun) -> list[RewardEntry]:
    return [
        RewardEntry(target or names.REWARD, scores.weight, scores.mean, scores.std, scores.none_share)
        for target, scores, _ in reward_histories(run)
    ]


def completions(run: RecordedRun) -> Completions | None:
    works = (rank.work_in(names.GENERATE) for step in run.measured.steps for rank in step.everyone)
    total = Work.sum(work for work in works if work.longest)
    if not total.sequences:
        return None
    return Completions(round(total.sequences), total.tokens / total.sequences, total.truncated / total.sequences)
