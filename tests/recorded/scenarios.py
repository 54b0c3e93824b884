"""The delays that are planted in real trainers, as plans for tests/jobs/planted.py."""

DELAY = 0.3
# Where the delay is planted, and the phase and target that the report must name.
EVERYWHERE = {
    "data": ("data", None),
    "forward": ("forward", None),
    "backward": ("backward", None),
    "clip": ("clip", None),
    "optimizer": ("optimizer", "Optimizer"),
    "log": ("log", None),
    "checkpoint": ("checkpoint", None),
    "callback": ("callback", "Callback"),
}
IN_GRPO = {
    "generate": ("generate", "transformers"),
    "logprobs": ("logprobs", "old"),
    "reward": ("reward", "judge"),
    "async reward": ("reward", "remote"),
}
_NEEDS = {
    "logprobs": {"num_iterations": 2},
    "checkpoint": {"save_strategy": "steps", "save_steps": 1, "save_only_model": True},
}
HEALTHY = [{"name": f"healthy-{n}", "trainer": ("grpo", "sft")[n % 2], "steps": 12} for n in range(10)]
IRREGULAR = [
    {"name": "sometimes", "phase": "reward", "fault": 0.4, "at": [3, 6, 9], "steps": 11},
    {"name": "saving", "phase": "checkpoint", "rank": 0, "fault": DELAY, "options": _NEEDS["checkpoint"]},
]


def _in_each_phase(ranks, trainer):
    phases = EVERYWHERE | (IN_GRPO if trainer == "grpo" else {})
    for index, phase in enumerate(phases):
        yield {
            "name": f"{trainer} {phase}".replace(" ", "-"),
            "trainer": trainer,
            "phase": phase,
            # On rank 0, logging and saving are work that it does for all.
            "rank": ranks - 1 if phase in ("log", "checkpoint") else index % ranks,
            "fault": DELAY,
            "steps": 8 if phase == "logprobs" else 5,  # Three whole cycles, after one of warm-up.
            "options": _NEEDS.get(phase),
        }


ON_TWO_RANKS = [*_in_each_phase(2, "grpo"), *_in_each_phase(2, "sft")]
ON_EACH_OF_THREE = [plan for plan in _in_each_phase(3, "grpo") if plan["phase"] in ("data", "reward", "backward")]


def straggler_of(plan):
    """Return the fault that the report must give, as its kind, rank, phase and target."""
    return "straggler", plan["rank"], *(EVERYWHERE | IN_GRPO)[plan["phase"]]
