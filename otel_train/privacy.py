"""Decides what may be recorded of a path, a function's name and a class's name.

A path can tell who the user is. Code that has no file may have been written by the model, as when a reward runs a
completion with `exec`, so its names are data.
"""

import functools
import os
import re
import sys
import traceback
from collections.abc import Iterator
from types import CodeType

from otel_train import passive

NO_FILE = "<string>"
TYPED_IN = ("<stdin>", "<ipython-input", "<python-input")

_ANYONES_HOME = re.compile(r"^/(?:home|Users)/[^/]+(?=/|$)")


def public_path(path: str) -> str:
    """Return the path with the home folder as `~`, and the user's name as `<user>` in any other folder's name."""
    homes, user = _identity(os.environ.get("HOME"), os.environ.get("USER") or os.environ.get("LOGNAME"))
    folders, packages, installed = path.partition("-packages/")  # A user may have the name of a library, such as ray.
    return user.sub("<user>", _ANYONES_HOME.sub("~", homes.sub("~", folders))) + packages + installed


@functools.lru_cache(maxsize=1)
def _identity(home: str | None, login: str | None) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return a pattern for the home folder at the start of a path, and one for the user's name inside a path."""
    home = os.path.expanduser("~").rstrip("/") if home is None else home.rstrip("/")
    homes = {home, os.path.realpath(home)} - {"/"} if home else set()
    logins = _logins(home, login)
    either_home, either_login = (
        "|".join(re.escape(str(text)) for text in texts) or "(?!)" for texts in (homes, logins)
    )
    # Caches such as /tmp/torchinductor_jane end in the name.
    return re.compile(f"^(?:{either_home})(?=/|$)"), re.compile(f"(?<=[/_-])(?:{either_login})(?=/)")


def public_model_name(source: str) -> str | None:
    """Return the id that a model was loaded by, or only the last name of its folder. It may look at the disk."""
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/", source):
        name = "/".join(cached.groups())
    elif re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not os.path.exists(source.partition("/")[0]):
        name = source
    elif not re.fullmatch(r"\w[\w .+-]*", name := os.path.basename(public_path(f"{source}/").rstrip("/"))):
        return None
    for login in _logins(os.environ.get("HOME") or "", os.environ.get("USER") or os.environ.get("LOGNAME")):
        name = re.sub(f"(?<![a-z0-9]){re.escape(login)}(?![a-z0-9])", "<user>", name, flags=re.IGNORECASE)
    return name[:100]


def _logins(home: str, login: str | None) -> set[str]:
    return {login or "", os.path.basename(home.rstrip("/"))} - {"", "root", "tmp"}


def has_file(code: CodeType) -> bool:
    """Return whether the code comes from a file, or was typed into Python, a notebook or `python -c`."""
    return _is_file(code.co_filename) or id(code) in _COMMAND


@functools.lru_cache(maxsize=10_000)
def _is_file(name: str) -> bool:
    """Return whether code of this name has a file. The disk is asked last, since a stalled one would hold us up."""
    if name.startswith("<frozen ") or "-packages/" in name:
        return True
    if name.startswith(TYPED_IN):
        return "IPython" in sys.modules or not os.path.isfile(str(_file_of(sys.modules["__main__"])))
    # A notebook's cells, and the functions that Ray brings from another host, have files that are not here.
    is_elsewhere = os.path.isabs(name) and ("ipykernel" in name or "RAY_RAYLET_PID" in os.environ)
    return is_elsewhere or name in map(_file_of, list(sys.modules.values())) or os.path.isfile(name)


def _file_of(module: object) -> object:
    return passive.fields(module).get("__file__")


def _code_of_command() -> dict[int, CodeType]:
    """Return the code of `python -c`, by id. Its file name is the same as that of code given to `exec`."""
    outermost = list(traceback.walk_stack(sys._getframe()))[-1][0].f_code
    return {id(code): code for code in _with_nested(outermost)} if outermost.co_filename == NO_FILE else {}


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


_COMMAND = _code_of_command()


def public_place(code: CodeType, line: int) -> tuple[str, str, int]:
    """Return the function, the file and the line that stand for this place in the record."""
    return (code.co_name, public_path(code.co_filename), line) if has_file(code) else (NO_FILE, NO_FILE, 0)


def public_type(error: BaseException) -> type:
    """Return the error's class, or its nearest base if code with no file may have named the class."""
    is_suspect = not all(has_file(frame.f_code) for frame, _ in traceback.walk_tb(error.__traceback__))
    return next(kind for kind in type(error).__mro__ if _is_from_a_file(kind, is_suspect=is_suspect))


def public_class_name(kind: type) -> str | None:
    """Return the name of a class that a file defines, and None for any other."""
    name, module = (vars(type)[key].__get__(kind) for key in ("__qualname__", "__module__"))
    members = (passive.function_behind(member) for member in passive.fields(kind).values())
    is_listed = passive.fields(sys.modules.get(module)).get(name) is kind
    is_written = is_listed or any(function is not None and has_file(function.__code__) for function in members)
    return str(name).rpartition(".")[2] if is_written else None


def _is_from_a_file(kind: type, *, is_suspect: bool) -> bool:
    """Return whether a file defines the class. One that `exec` makes claims its globals' module, or `builtins`."""
    module = passive.fields(sys.modules.get(kind.__module__))
    if kind.__module__ == "builtins":
        return module.get(kind.__name__) is kind
    if not is_suspect:
        return kind.__module__ != "__main__" or kind.__qualname__.partition(".")[0] in module
    file = str(module.get("__file__"))
    is_installed = "-packages/" in file or kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return is_installed and module.get(kind.__qualname__.partition(".")[0]) is not None
