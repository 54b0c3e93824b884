"""Calls back once a module has been imported, in whatever order the program imports things."""

import sys
from collections.abc import Callable
from typing import Any

import wrapt


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    if not getattr(spec, "_initializing", False):
        wrapt.register_post_import_hook(callback, name)
        return

    # Its own `import torch` has brought us here, so it is half made, and past any finder that we could add.
    # The last thing that the import system does for a module is to clear this flag.
    kind = type(spec)

    def __setattr__(self: Any, attribute: str, value: object) -> None:
        object.__setattr__(self, attribute, value)
        if attribute == "_initializing" and not value:
            self.__class__ = kind
            setattr(self, attribute, value)  # For an earlier callback, whose class that may be.
            if name in sys.modules:
                callback(sys.modules[name])

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": __setattr__})
