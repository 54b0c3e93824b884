"""Chooses the top of a chart, so that a spike does not flatten all the other steps."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_WINDOW = 5  # A level that lasts for most of so many steps is no spike.
_ROOM = 2.0


def ceiling(values: Iterable[float | None]) -> float:
    """Return the highest value that is no spike.

    A spike is over twice as high as nine values in ten, and as every level that lasts.
    """
    known = np.array([value for value in values if value is not None])
    if len(known) < _WINDOW:
        return float(known.max(initial=0.0))
    lasting = np.median(sliding_window_view(known, _WINDOW), axis=1).max()
    usual = max(lasting, np.quantile(known, 0.9, method="lower"))
    return float(known[known <= _ROOM * usual].max() if usual > 0 else known.max())
