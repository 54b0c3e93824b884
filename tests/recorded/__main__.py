"""Records the planted jobs anew. The arguments are groups from launches.py, and the default is all of them."""

import sys
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401  (It sets the variables that every job of the tests has.)
from tests.recorded import archives
from tests.recorded.launches import LAUNCHES

if unknown := set(sys.argv[1:]) - LAUNCHES.keys():
    sys.exit(f"There is no group {min(unknown)}. The groups are {', '.join(LAUNCHES)}.")
for group in sys.argv[1:] or LAUNCHES:
    print(f"Recording {group}.", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        LAUNCHES[group](Path(folder))
        archives.pack(group, Path(folder))
