"""Notices, while the job runs, that its memory keeps rising. The report judges for itself whether that is a leak."""

_WARM_UP = 2  # Readings, which come before the optimizer's state is whole.
_RECORDS = 3  # New highs from one census to the next. One jump is no leak.
_LEAST_BYTES, _OF_LEVEL, _OF_LIMIT = 24e6, 0.02, 0.03
_MUCH = 0.1  # Of what is allocated at an error.


class Rise:
    """The readings of one memory, each taken as a step ends."""

    def __init__(self) -> None:
        self.level = 0
        self.is_census_due = False
        self._readings = self._records = self._records_before = 0
        self._base = self._highest = self._grown_before = 0

    def note(self, level: int, limit: int | None = None) -> None:
        """Take a reading. A census falls due once the memory has risen several times, and each time that doubles."""
        self.level, self._readings = level, self._readings + 1
        if self._readings <= _WARM_UP or level <= self._base:
            self._base = self._highest = level
            self._records = self._records_before = 0
        elif level > self._highest:
            self._highest, self._records = level, self._records + 1
            least = min(max(_LEAST_BYTES, _OF_LEVEL * self._base), _OF_LIMIT * (limit or float("inf")))
            is_steady = self._records >= self._records_before + _RECORDS
            self.is_census_due = is_steady and level - self._base >= max(least, 2 * self._grown_before)

    def census_taken(self) -> None:
        self.is_census_due, self._records_before, self._grown_before = False, self._records, self._highest - self._base

    def accounts_for(self, allocated: int) -> bool:
        """Return whether the memory has risen in most steps, and by enough to matter beside these bytes."""
        is_steady = self._records >= max(_RECORDS, 0.1 * (self._readings - _WARM_UP)) or self._records >= 10 * _RECORDS
        return is_steady and self.level - self._base >= _MUCH * allocated
