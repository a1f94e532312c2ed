"""A memory limit that some work has to exceed."""

import warnings


class MemoryLimit:
    """Warns the first time that it is exceeded."""

    def __init__(self, memory_limit: int, complaint: str) -> None:
        """`complaint` is a format, with the fields action, nbytes and limit."""
        self.memory_limit = memory_limit
        self._complaint = complaint
        self._has_warned = False

    def warn_if_over_limit(self, nbytes: int, action: str) -> None:
        if nbytes > self.memory_limit and not self._has_warned:
            self._has_warned = True
            text = self._complaint.format(action=action, nbytes=nbytes, limit=self.memory_limit)
            warnings.warn(text, RuntimeWarning, stacklevel=2)
