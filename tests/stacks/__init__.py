"""Programs for the environments with Ray, verl, diffusers, sentence-transformers and the trackers."""

import os


def require_offline():
    assert os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") == "0", "Start Ray through tests/stacks/offline."
