"""What is kept of an exception: its type and frames. Messages can quote a prompt, so only torch's stay."""

import dis
import re
import sys
import traceback
from types import TracebackType
from typing import NamedTuple

from otel_train import privacy

# torch raises a plain RuntimeError for much else, and some of that quotes its arguments.
_TORCH_MESSAGES = re.compile(
    r"\[[^\]]*gloo/|\[enforce fail at alloc_cpu|(CUDA|HIP|XPU|NPU|NCCL|MPS backend) (error|out of memory|comm)"
    r"|DataLoader worker \(pid \d+\) is killed by signal"
)
_WORKER_GONE = re.compile(r'.*/torch/utils/data/dataloader\.py", line \d+, in _try_get_data')
_PATH = re.compile(r"(?<![\w./])/[^\s:'\")]+")
_MAX_FRAMES = 40


class Failure(NamedTuple):
    """An exception, as it is recorded."""

    type: str
    message: str | None = None
    stack: str | None = None
    memory: str | None = None  # The account of an out-of-memory error, as JSON.

    def in_words(self) -> str:
        """Return the frames and then the error, as Python prints a traceback."""
        error = f"{self.type}: {' '.join(self.message.split())}" if self.message else self.type
        return f"{self.stack}\n{error}" if self.stack else error


def explain_memory(error: BaseException, *, is_fatal: bool) -> str | None:
    """Return the account of an out-of-memory error. The hooks for torch put the function that can in its place."""
    return None


def failure_of(error: BaseException | None, *, is_fatal: bool = False) -> Failure | None:
    """Return what may be recorded of an exception, or None if there is none or it is only control flow.

    One that `is_fatal` ends the process.
    """
    if error is None or isinstance(error, StopIteration | StopAsyncIteration | GeneratorExit):
        return None
    if isinstance(error, SystemExit) and not error.code:
        return None
    kind = privacy.public_type(error)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    places = [privacy.public_place(frame.f_code, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    frames = [f'  File "{file}", line {line}, in {function}' for function, file, line in places]
    # When a DataLoader finds its worker gone, the error that tells of the signal is the cause of the one it raises.
    told_by = error.__cause__ if frames and _WORKER_GONE.fullmatch(frames[-1]) and error.__cause__ else error
    message = _PATH.sub(lambda path: privacy.public_path(path[0]), str(told_by)) if _is_torchs_own(told_by) else None
    stack = "\n".join(frames[-_MAX_FRAMES:])
    return Failure(name, message and message[:1000], stack, explain_memory(error, is_fatal=is_fatal))


def _is_torchs_own(error: BaseException) -> bool:
    """Return whether torch's native code raised the error here, about a device, its memory or a collective."""
    torch, place = sys.modules.get("torch"), error.__traceback__
    if torch is None or place is None or error.__cause__ is not None:  # A process pool sets the cause.
        return False
    own_types = [getattr(torch, name, None) for name in ("OutOfMemoryError", "AcceleratorError")]
    own_types += [kind for name, kind in vars(torch._C).items() if name.startswith("_Dist") and name.endswith("Error")]
    if type(error) not in own_types and not (type(error) is RuntimeError and _TORCH_MESSAGES.match(str(error))):
        return False
    while place.tb_next:
        place = place.tb_next
    return _is_call_into_torch(place)


def _is_call_into_torch(place: TracebackType) -> bool:
    """Return whether the instruction that failed in this frame ran torch's native code, which has no frame."""
    code = place.tb_frame.f_code
    line_of = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    instructions = [item for item in dis.get_instructions(code) if item.offset <= place.tb_lasti]
    operation = instructions[-1].opname
    if operation.startswith(("BINARY", "INPLACE", "UNARY", "COMPARE", "STORE_SUBSCR", "POP_JUMP", "TO_BOOL")):
        return True  # An operator of a tensor.
    if "CALL" not in operation:
        return False  # A `raise`, an `await` or a `yield`, which can pass on anybody's exception.
    if str(place.tb_frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "otel_train"):
        return True
    torch = sys.modules["torch"]
    on_line = [item for item in instructions if line_of.get(item.offset) == place.tb_lineno]
    named = {item.argval for item in on_line if item.opcode in dis.hasname}
    return not named.isdisjoint([*vars(torch), *vars(torch.nn.functional), *dir(torch.Tensor)])
