"""The settings: each is an OTEL_TRAIN_* variable and, in lower case, a keyword of `instrument()`."""

import difflib
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otel_train.faults import warn_once

SWITCH = "OTEL_TRAIN"
_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")
_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")
_URL = re.compile(r"[A-Za-z][\w+.-]*://")
_DEFAULT_BUDGET = 2.0

Ranges = tuple[range, ...]

RUN_ID_PATTERN = r"\w[\w.+=@-]{0,127}"  # It names a folder.


@dataclass(frozen=True)
class Settings:
    """What the user has chosen, with defaults for the rest. docs/settings.md says what each means."""

    dir: Path | None = Path("otel-train-runs")
    run_id: str | None = None
    role: str | None = None
    timing: str = "events"
    device: str | None = None
    hang_seconds: float | None = None
    record_mb: float = 1024
    stacks_hz: float = 20
    budget: float | None = None  # The percentage that the user has chosen. It is infinite for `off`.
    log: bool = False
    peak_tflops: float | None = None
    peak_gb_per_second: float | None = None
    profile_steps: Ranges = ()
    profile_ranks: Ranges | None = None
    profile_warmup: int = 1
    profile_eval: bool = False
    profile_shapes: bool = False
    profile_stacks: bool = False

    @property
    def budget_percent(self) -> float:
        return self.budget or _DEFAULT_BUDGET


def _folder(text: str) -> Path | None:
    if _URL.match(text):
        raise ValueError
    return None if text.lower() in (*_NO, "none") else Path(os.path.expanduser(text))


def _matching(pattern: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError
        return text

    return parse


def _timing(text: str) -> str:
    return _matching("events|sync|host")(text.lower())


def _device(text: str) -> str:
    return _matching(r"[a-z_]+(:\d+)?")(text.lower())


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError
    return float(text)


def _rate(text: str) -> float:
    rate = 0.0 if text.lower() in _NO else float(text)
    if not 0 <= rate <= 1000:
        raise ValueError
    return rate


def _percentage(text: str) -> float:
    """Parse a percentage, or `off`. It must have its sign, since a bare 0.5 could also be a share."""
    if text.lower() in (*_NO, "none"):
        return math.inf
    if not text.endswith("%") or not 0 < (percent := float(text[:-1].replace(",", "."))) <= 100:
        raise ValueError
    return percent


def _count(text: str) -> int:
    return int(_matching(r"\d+")(text))


def _flag(text: str) -> bool:
    if text.lower() not in _YES + _NO:
        raise ValueError
    return text.lower() in _YES


def _ranges(text: str) -> Ranges:
    parts = [part.strip().partition("-") for part in text.split(",")]
    ranges = tuple(range(int(first), int(last if dash else first) + 1) for first, dash, last in parts)
    if not all(ranges):
        raise ValueError
    return ranges


def _ranks(text: str) -> Ranges | None:
    return None if text.lower() == "all" else _ranges(text)


_FLAG = (_flag, f"one of {', '.join(_YES + _NO)}")
_POSITIVE = (_positive, "a number above 0")
_PARSERS: dict[str, tuple[Callable[[str], Any], str]] = {
    "dir": (_folder, "off, or a folder on a mounted disk: the record cannot be written to a URL"),
    "run_id": (_matching(RUN_ID_PATTERN), "up to 128 letters, digits and . _ - + = @"),
    "role": (_matching(r"\w[\w.-]{0,39}"), "a word of up to 40 letters, digits and . _ -"),
    "timing": (_timing, "events, sync or host"),
    "device": (_device, "a torch device type, with or without :INDEX"),
    "hang_seconds": _POSITIVE,
    "record_mb": _POSITIVE,
    "stacks_hz": (_rate, "a number from 0, which is off, to 1000"),
    "budget": (_percentage, "a percentage with its sign, such as 2%, or off"),
    "log": _FLAG,
    "peak_tflops": _POSITIVE,
    "peak_gb_per_second": _POSITIVE,
    "profile_steps": (_ranges, "step numbers, such as 3 or 10-12,50"),
    "profile_ranks": (_ranks, "all, or rank numbers, such as 0 or 0-3,8"),
    "profile_warmup": (_count, "a number of steps, 0 or more"),
    "profile_eval": _FLAG,
    "profile_shapes": _FLAG,
    "profile_stacks": _FLAG,
}
VARIABLES = {name: f"{SWITCH}_{name.upper()}" for name in _PARSERS}


def _parse(name: str, value: object) -> Any:
    parse, accepted = _PARSERS[name]
    text = ",".join(map(str, value)) if isinstance(value, list | tuple | set | range) else str(value)
    try:
        if not text.strip():
            raise ValueError
        return parse(text.strip())
    except ValueError:
        shown = without_secrets(text) if _URL.match(text.strip()) else value
        raise ValueError(f"{VARIABLES[name]} ({name}) is {shown!r}, but must be {accepted}.") from None


def _from_environment(variable: str) -> str:
    """Return a variable's value without the quotes that Docker's env files and Compose's lists leave around it."""
    text = os.environ.get(variable, "").strip()
    return text[1:-1].strip() if text[:1] + text[1:][-1:] in _QUOTES else text


def _warn_of_unknown_variables() -> None:
    for variable in os.environ:
        if variable.upper().startswith(SWITCH) and variable not in (SWITCH, *VARIABLES.values()):
            similar = difflib.get_close_matches(variable.upper(), [SWITCH, *VARIABLES.values()], 1, cutoff=0.8)
            remedy = f"Did you mean {similar[0]}?" if similar else f"The settings are {', '.join(VARIABLES.values())}."
            warn_once(variable, f"{variable} is no setting. {remedy}")


def load(keywords: Mapping[str, object] | None = None, *, strict: bool = False) -> Settings:
    """Return the settings, from the keywords or else the variables.

    A bad value raises ValueError if `strict`. Otherwise it gives a warning, and the default is used.
    """
    keywords = keywords or {}
    if unknown := keywords.keys() - VARIABLES.keys():
        raise TypeError(f"There is no setting {min(unknown)!r}. The settings are: {', '.join(VARIABLES)}.")
    _warn_of_unknown_variables()
    values = {}
    for name, variable in VARIABLES.items():
        value = keywords.get(name)
        if value is None:
            value = _from_environment(variable) or None
        try:
            if value is not None:
                values[name] = _parse(name, value)
        except ValueError as error:
            if strict:
                raise
            warn_once(variable, f"{error} Using the default.")
    for signal in ("TRACES", "METRICS"):
        otlp_protocol(signal, strict=strict)
    return Settings(**values)


def as_variables(chosen: Settings) -> dict[str, str]:
    """Return the variables that give these settings in another process, whatever its working directory."""
    variables = {SWITCH: "1", VARIABLES["dir"]: str(chosen.dir.absolute()) if chosen.dir else "off"}
    for name, value in vars(chosen).items():
        if name != "dir" and value != getattr(Settings, name):
            is_ranges = isinstance(value, tuple)
            variables[VARIABLES[name]] = ",".join(f"{r[0]}-{r[-1]}" for r in value) if is_ranges else str(value)
    if chosen.budget is not None:
        variables[VARIABLES["budget"]] = "off" if math.isinf(chosen.budget) else f"{chosen.budget}%"
    return variables


def without_secrets(url: str) -> str:
    """Return the URL without any password or query that it holds."""
    scheme, address = re.fullmatch(r"(\w[\w+.-]*://)?(.*)", url.strip(), re.DOTALL).groups("")  # type: ignore[union-attr]
    credentials, _, address = address.rpartition("@")
    if "?" in credentials or "#" in credentials:
        return f"{scheme}(hidden)"  # Either a password has that character, or the @ is inside a query.
    return scheme + re.split("[?#]", address)[0]


def otlp_variable(name: str, signal: str) -> str:
    """Return the name of the standard exporter variable that applies: the signal's own, unless that is empty."""
    own = f"OTEL_EXPORTER_OTLP_{signal}_{name}"
    return own if os.environ.get(own, "").strip() else f"OTEL_EXPORTER_OTLP_{name}"


def otlp_option(name: str, signal: str) -> str | None:
    return os.environ.get(otlp_variable(name, signal), "").strip() or None


def otlp_protocol(signal: str, *, strict: bool = False) -> str:
    protocol = (otlp_option("PROTOCOL", signal) or "http/protobuf").lower()
    if protocol in ("http/protobuf", "grpc"):
        return protocol
    problem = f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, but must be http/protobuf or grpc."
    if strict:
        raise ValueError(problem)
    warn_once("protocol", f"{problem} Using http/protobuf.")
    return "http/protobuf"


def switched_on() -> bool:
    text = _from_environment(SWITCH)
    if text and text.lower() not in _YES + _NO:
        warn_once(SWITCH, f"{SWITCH} is {text!r}, but must be {_FLAG[1]}. Tracing stays off.")
    return text.lower() in _YES


def sdk_disabled() -> bool:
    return os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
