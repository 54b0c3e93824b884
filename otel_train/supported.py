"""The releases of each library that the tests run, and what is missing on others."""

import re

TESTED = {
    "torch": ("2.11", "2.13"),
    "transformers": ("4.51", "5.27"),
    "trl": ("0.17", "1.20"),
    "accelerate": ("1.11", "1.16"),
    "peft": ("0.18", "0.22"),
    "lightning": ("2.6", "2.6"),
    "deepspeed": ("0.20", "0.20"),
    "vllm": ("0.32", "0.32"),
    "ray": ("2.60", "2.60"),
    "verl": ("0.9", "0.9"),
    "llamafactory": ("0.9", "0.9"),
    "ms-swift": ("4.6", "4.6"),
    "axolotl": ("0.19", "0.19"),
    "torchtune": ("0.6", "0.6"),
    "opentelemetry-sdk": ("1.30", "1.46"),
}
# What a library costs us before each release.
_MISSING_BEFORE = {
    "torch": {
        "2.4": "tokens and FLOPs",
        "2.5": "a profile's top operators",
        "2.6": "the demo and `doctor`'s device check",
        "2.7": "the reasons for recompiles",
    },
    "trl": {"0.17": "the spans of rewards, weight sync and log-probs"},
    "transformers": {"4.46": "the Trainer's steps"},
}


def release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", version)[:2]))


def caveat(library: str, version: str) -> str | None:
    """Return a sentence on what is missing or untested with this release, or None if it is in the tested range."""
    if library not in TESTED:
        return None
    oldest, newest = TESTED[library]
    if lacks := [what for first, what in _MISSING_BEFORE.get(library, {}).items() if release(version) < release(first)]:
        return f"{library} {version} is older than {max(_MISSING_BEFORE[library])}, and so lacks {'; '.join(lacks)}."
    if release(oldest) <= release(version) <= release(newest):
        return None
    return f"{library} {version} is untested ({oldest if oldest == newest else f'{oldest} to {newest}'} is)."
