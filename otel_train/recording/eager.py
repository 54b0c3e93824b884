"""Keeps our functions out of torch.compile's way.

While Dynamo traces, they stand aside. After a graph break it would also compile each as a frame of its own,
so their code is marked to be skipped. Unlike torch.compiler.disable, that costs nothing for each call, and
does not import Dynamo.
"""

import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

_marked: dict[CodeType, bool] = {}


def never_compiled(function: F) -> F:
    """Neither it nor anything that it calls. For our own helpers."""
    _mark(function.__code__, callees=True)
    return function


def pass_through(function: F) -> F:
    """Only its own frame. For wrappers of the user's code, which must still compile."""
    _mark(function.__code__, callees=False)
    return function


def _mark(code: CodeType, *, callees: bool) -> None:
    if code not in _marked:
        _marked[code] = callees
        _apply(code)


def _apply(code: CodeType) -> None:
    dynamo = getattr(sys.modules.get("torch._C"), "_dynamo", None)
    frames: Any = getattr(dynamo, "eval_frame", None)
    if hasattr(frames, "set_code_exec_strategy"):
        action = frames._FrameAction
        frames.set_code_exec_strategy(
            code, frames._FrameExecStrategy(action.SKIP, action.SKIP if _marked[code] else action.DEFAULT)
        )
    elif hasattr(frames, "skip_code"):
        frames.skip_code(code)


def mark_all() -> None:
    """For the functions that were defined before torch was imported."""
    for code in list(_marked):
        _apply(code)


@never_compiled
def compiling() -> bool:
    """True only to Dynamo, as it traces."""
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_dynamo_compiling()
