"""The colour of each phase, and of each account of time outside steps."""

from otel_train import names

_COLOURS = {
    names.DATA: "#8c6d31",
    names.GENERATE: "#3b76c4",
    names.WEIGHT_SYNC: "#7fa8dd",
    names.TOOL: "#c2588f",
    names.LOGPROBS: "#8a63bf",
    names.REWARD: "#e07b1a",
    names.ADVANTAGES: "#e8b27a",
    names.FORWARD: "#3c9d5b",
    names.BACKWARD: "#1f6f50",
    names.CLIP: "#9cb83c",
    names.OPTIMIZER: "#c9a400",
    names.LOG: "#6b7f99",
    names.EVAL: "#17a2b0",
    names.CHECKPOINT: "#a0522d",
    names.COMPILE: "#5b4b9a",
    names.TRACING: "#6a6a6a",
    names.RESUME: "#b5763f",
    names.GC: "#c23b3b",
    names.WAIT: "#8b93a1",
    names.UNEXPLAINED: "#b9bfc9",
    "startup": "#2f8f9d",
    "warm_up": "#b08fd9",
    "redone": "#e0605a",
    "between_launches": "#a8894a",
    "other": "#7d8697",
}
_USERS_OWN = "#d1738f"


def colour_of(phase: str | None) -> str:
    """Return the phase's colour. Time that has no phase is drawn like time that no span covers."""
    return _COLOURS.get(phase or names.UNEXPLAINED, _USERS_OWN)
