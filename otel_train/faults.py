"""Keeps the tracer's own faults away from training: each costs one warning on stderr."""

import contextlib
import sys
from collections.abc import Iterator

# By site. Not `logging`: the handlers there are the user's, and may write to their stdout or their tracker.
warnings: dict[str, str] = {}


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write(f"otel-train: {message}\n")
        sys.stderr.flush()


def warn_once(site: str, message: str) -> None:
    if site not in warnings:
        warnings[site] = message
        say(f"warning: {message}")


@contextlib.contextmanager
def collected() -> Iterator[list[str]]:
    """The block's warnings, instead of printing them."""
    found: list[str] = []
    before = set(warnings)
    with contextlib.redirect_stderr(None):
        yield found
    found += [message for site, message in warnings.items() if site not in before]


def report(site: str, error: BaseException) -> None:
    """Warn of an error in our own code. Its message stays out, since it can quote the user's data."""
    if type(error).__name__ == "AcceleratorError":
        # After a kernel has failed, every call to the driver does, and ours may be the first.
        warn_once(
            "device error",
            "The device reports an error, so spans are now timed by the host. It usually comes from one of the "
            "program's kernels, and the program's next use of the device will raise it.",
        )
        return
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    where = f" at {frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}" if frame else ""
    warn_once(
        site,
        f"{site} failed ({type(error).__name__}{where}). Training is unaffected, but the trace may lack a "
        "span or an attribute. Please report this with the output of `otel-train doctor`.",
    )


class contained:
    """Turns any error in the block into one warning. Never put the user's code inside."""

    __slots__ = ("site",)

    def __init__(self, site: str) -> None:
        self.site = site

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, frames: object) -> bool:
        if isinstance(error, Exception):
            report(self.site, error)
            return True
        return False
