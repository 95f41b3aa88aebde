"""When each request ends, counted in the requests that arrive after it."""

from __future__ import annotations

from collections.abc import Callable


class Overlaps:
    """Ends each request after so many others have arrived, at any replica of the fleet."""

    def __init__(self) -> None:
        self._arrivals = 0
        self._ends: dict[int, list[Callable[[], None]]] = {}

    def arrive(self) -> None:
        for end in self._ends.pop(self._arrivals, ()):
            end()
        self._arrivals += 1

    def end_after(self, arrivals: int, end: Callable[[], None]) -> None:
        if arrivals:
            self._ends.setdefault(self._arrivals + arrivals, []).append(end)
        else:
            end()
