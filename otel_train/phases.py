"""The one table of facts about phases. Code asks it what a phase is like, and keeps no list of phases of its own."""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

from otel_train import names

# The stages of an RLHF step, as the report's summary names them.
GENERATION, SCORING, TRAINING = "generation", "scoring", "training"


class ModelCalls(enum.Enum):
    """What becomes of a call of a model that is made inside a phase."""

    COUNTED = enum.auto()  # Its tokens and FLOPs are the phase's own.
    TRACED = enum.auto()  # It gets a `forward` span of its own.
    IGNORED = enum.auto()  # It is no new work, as with recomputation, or tracing for the compiler.
    UNCOUNTED = enum.auto()  # Unless an integration has counted it, the step's FLOPs are unknown.


class Phase(NamedTuple):
    """What is known of the spans of one phase. The defaults are those of a phase of the user's own."""

    name: str

    # Its place in a step.
    stage: str | None = None
    starts_step: bool = False  # In a plain loop, the first such span after an update begins the next step.
    is_periodic: bool = False  # The user has it done every so many steps, after the update.
    is_non_training: bool = (
        False  # It is not the step's own work, and has an account of its own in the job's wall clock.
    )
    interrupts: bool = False  # It strikes in the middle of other phases, and its time is taken out of theirs.
    is_ours: bool = False  # It is what tracing has cost, for which the job is never blamed.
    may_overlap: bool = False  # It calls functions of the user's, several of which may run at once.
    may_lead_cycle: bool = True  # If it comes at even intervals, the steps after it may be feeding on it.
    is_catch_all: bool = False  # It holds whatever no other phase covers, so its name says nothing of the work.

    # Its dealings with the model.
    runs_model: bool = False  # It is a pass through a model, or many.
    runs_policy: bool = False  # The model that it calls is always the one that is trained.
    is_model_work: bool = False  # Tensor operations are what it is for, and so are no hotspot.
    is_host_work: bool = False  # Even a layer that runs in it is the user's own code, and may be a hotspot.
    has_own_batch: bool = False  # It runs the model without gradients, on a batch whose size is set apart.
    model_calls: ModelCalls = ModelCalls.UNCOUNTED
    scales_with: str | None = None  # Its time grows with the tokens of this phase.

    # In a job of several processes.
    is_done_for_all: bool = False  # It is usual for rank 0 to do it on behalf of the others.
    covers_remote_calls: bool = False  # What another process does for it counts as this phase there too.
    serves_caller: bool = False  # The process is working for another.
    spans_job: bool = False  # It stands for whole steps of the job, and not for one process's work.
    spans_process: bool = False  # It stands for a stretch of one process's time, across whatever phases ran.

    # In findings.
    activity: str = ""  # The word for it in a sentence. A non-training phase's account has this name.
    allowance: float = 0.5  # The share of a step from which its level is a finding. The model's passes have none.
    kind: str = "slow_phase"  # Of that finding.
    advice: str = ""  # For when it takes more than that, and nothing more is known.
    straggler_advice: str = ""  # For when one rank is slow in it. With none, the device is suspected.

    @property
    def is_forward_pass(self) -> bool:
        """Return True if it is a single pass forward, with or without gradients."""
        return self.runs_model and self.model_calls is ModelCalls.COUNTED

    @property
    def is_training_pass(self) -> bool:
        """Return True if it is one of the two passes that make the gradients."""
        return self.stage == TRAINING and self.runs_model

    @property
    def is_update(self) -> bool:
        """Return True if it takes part in applying the gradients to the weights."""
        return self.stage == TRAINING and not self.runs_model

    @property
    def is_rollout(self) -> bool:
        """Return True if it makes completions or judges them."""
        return self.scales_with == names.GENERATE

    @property
    def is_pause(self) -> bool:
        """Return True if the process holds itself up in it, where a wait is for another process."""
        return self.interrupts and self.name != names.WAIT


_ADVICE_ON_SLOW_CALLS = "Batch or cache its calls. If it waits for a service, make it async, so that calls overlap."
_ADVICE_ON_UPDATES = "It costs the same for any batch, so a larger batch or more accumulation spreads it further."

# In the order in which they occur in a step. A span of the user's that opens inside one stays a part of it.
_OF_A_STEP = (
    Phase(
        names.RESUME, is_non_training=True, may_lead_cycle=False, model_calls=ModelCalls.IGNORED, activity="resuming"
    ),
    Phase(
        names.DATA,
        starts_step=True,
        may_lead_cycle=False,
        allowance=0.15,
        kind="data_starvation",
        advice="Make that cheaper, or do it once ahead of training.",
        straggler_advice="Check that node's storage and CPU load, and whether its shard has larger samples.",
    ),
    Phase(names.WAKE, is_model_work=True),
    Phase(
        names.WEIGHT_SYNC,
        is_model_work=True,
        is_done_for_all=True,
        covers_remote_calls=True,
        advice="Send the weights less often, or send only those that are trained.",
    ),
    Phase(
        names.GENERATE,
        stage=GENERATION,
        allowance=math.inf,
        starts_step=True,
        runs_model=True,
        runs_policy=True,
        is_model_work=True,
        has_own_batch=True,
        scales_with=names.GENERATE,
    ),
    Phase(
        names.TOOL,
        may_overlap=True,
        is_host_work=True,
        allowance=0.25,
        advice=_ADVICE_ON_SLOW_CALLS,
        straggler_advice="Look at what the tool does on that rank: a slow service, a retry, a busy CPU.",
    ),
    Phase(names.SLEEP, is_model_work=True),
    Phase(
        names.LOGPROBS,
        stage=SCORING,
        starts_step=True,
        runs_model=True,
        is_model_work=True,
        model_calls=ModelCalls.COUNTED,
        scales_with=names.LOGPROBS,
        advice="Score in larger batches or in 16 bits, and keep the scores of a model that does not change.",
        covers_remote_calls=True,
    ),
    Phase(
        names.REWARD,
        stage=SCORING,
        may_overlap=True,
        is_host_work=True,
        model_calls=ModelCalls.COUNTED,
        scales_with=names.GENERATE,
        allowance=0.25,
        kind="slow_reward",
        advice=_ADVICE_ON_SLOW_CALLS,
        straggler_advice="Look at what the function does on that rank: a slow service, a retry, a busy CPU.",
    ),
    Phase(names.ADVANTAGES, stage=SCORING, model_calls=ModelCalls.TRACED),
    Phase(
        names.FORWARD,
        stage=TRAINING,
        starts_step=True,
        runs_model=True,
        runs_policy=True,
        is_model_work=True,
        model_calls=ModelCalls.COUNTED,
        scales_with=names.FORWARD,
        allowance=math.inf,
    ),
    Phase(
        names.BACKWARD,
        stage=TRAINING,
        runs_model=True,
        is_model_work=True,
        model_calls=ModelCalls.IGNORED,
        scales_with=names.FORWARD,
        allowance=math.inf,
    ),
    Phase(names.CLIP, stage=TRAINING, is_model_work=True, advice=f"Clip once a step. {_ADVICE_ON_UPDATES}"),
    Phase(names.OPTIMIZER, stage=TRAINING, is_model_work=True, advice=_ADVICE_ON_UPDATES),
    Phase(
        names.LOG,
        is_periodic=True,
        may_lead_cycle=False,
        is_host_work=True,
        is_done_for_all=True,
        activity="logging",
        allowance=0.2,
        kind="housekeeping",
        advice="Log less often, or log less.",
    ),
    Phase(
        names.EVAL,
        is_periodic=True,
        is_non_training=True,
        may_lead_cycle=False,
        model_calls=ModelCalls.TRACED,
        has_own_batch=True,
        is_done_for_all=True,
        activity="evaluation",
        allowance=0.2,
        kind="housekeeping",
        advice="Evaluate less often, or on fewer rows.",
    ),
    Phase(
        names.CHECKPOINT,
        is_periodic=True,
        is_non_training=True,
        may_lead_cycle=False,
        model_calls=ModelCalls.IGNORED,
        is_done_for_all=True,
        covers_remote_calls=True,
        activity="saving",
        allowance=0.2,
        kind="housekeeping",
        advice="Save less often, or in the background.",
    ),
    Phase(
        names.COMPILE,
        is_non_training=True,
        interrupts=True,
        may_lead_cycle=False,
        is_model_work=True,
        model_calls=ModelCalls.IGNORED,
        activity="compiling",
    ),
    Phase(names.TRACING, is_non_training=True, interrupts=True, is_ours=True, may_lead_cycle=False, activity="tracing"),
    Phase(
        names.GC,
        interrupts=True,
        may_lead_cycle=False,
        allowance=0.02,
        kind="gc",
        advice="Call gc.freeze() after set-up, or disable it and call gc.collect() on all ranks at the same step.",
    ),
    Phase(
        names.WAIT,
        interrupts=True,
        may_lead_cycle=False,
        allowance=0.3,
        kind="communication",
        advice="Send less, do more work between exchanges, or check the links between the ranks.",
    ),
)
_OTHERS = (
    Phase(names.CALLBACK, may_lead_cycle=False, straggler_advice="Look at what the callback does on that rank."),
    Phase(names.CALL_SPAN, is_catch_all=True, serves_caller=True),
    Phase(
        names.UNEXPLAINED,
        may_lead_cycle=False,
        is_catch_all=True,
        advice="Look at the code between the phases, or wrap it in otel_train.span() to time it.",
        straggler_advice="Look at the code between the phases, or wrap it in otel_train.span().",
    ),
    Phase(names.ROOT, spans_job=True),
    Phase(names.STEPS_SPAN, spans_job=True),
    Phase(names.RANK_SPAN, spans_process=True),
    Phase(names.ROLE_SPAN, spans_process=True, serves_caller=True),
    Phase(names.HANG, spans_process=True),
)
_BY_NAME = {phase.name: phase for phase in (*_OF_A_STEP, *_OTHERS)}
_USERS_OWN = Phase("")


def phase_named(name: str | None) -> Phase:
    """Return the facts about a phase. For a name that is the user's own, they are the defaults."""
    return _BY_NAME.get(name or "", _USERS_OWN)


def phases_where(holds: Callable[[Phase], object]) -> tuple[str, ...]:
    """Return the names of the phases of which this holds, in the order of a step."""
    return tuple(name for name, phase in _BY_NAME.items() if holds(phase))


# Each phase of a step, with its position in one. Any other phase is treated as the user's own.
STEP_PHASES = {phase.name: position for position, phase in enumerate(_OF_A_STEP)}
NON_TRAINING = phases_where(lambda phase: phase.is_non_training)
MODEL_PASSES = phases_where(lambda phase: phase.runs_model)
TRAINING_PASSES = phases_where(lambda phase: phase.is_training_pass)
