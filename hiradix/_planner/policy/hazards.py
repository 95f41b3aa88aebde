"""Learns how soon a resume point of each kind and age is likely to be used. Time is in requests.

Every rank must reach the same numbers on any CPU, so floats meet only the four basic operations,
and are summed in order.
"""

from __future__ import annotations

from bisect import bisect_right
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

# Ages fall in bins that grow by a quarter of a power of two, up to 16 million.
EDGES = [*range(4), *(step << shift for shift in range(22) for step in range(4, 8)), 1 << 24]
_WIDTHS = np.diff(EDGES).astype(float)
_UNTRIED = 1 / 64  # The chance of a use within a bin that no point has reached.
_NEARBY = 4  # A bin with fewer uses than this relies mostly on this many bins on either side.
_EVIDENCE = 16  # After so many uses in a bin, a kind's own record counts as much as its family's.


class Hazards:
    """Estimates the chance that a point is used, by its kind and its age.

    A kind is a flat index into `shape`, whose axes are a family and two features. Only the last
    `room` points are watched, in a ring that their numbers index.
    """

    def __init__(self, shape: tuple[int, int, int], room: int) -> None:
        self._shape, self._room = shape, room
        self._kinds, self._times = np.zeros((2, room), np.int64)
        self._waiting = np.zeros(room, bool)
        self._uses, self._waited = np.zeros((2, int(np.prod(shape)), len(_WIDTHS)))
        self._scales, self._counted = np.ones((*shape, 1)), 0

    def watch(self, number: int, kind: int, now: int) -> None:
        slot = number % self._room
        self._kinds[slot], self._times[slot], self._waiting[slot] = kind, now, True

    def used(self, number: int, now: int) -> None:
        slot = number % self._room
        self._waiting[slot] = False
        age = now - 1 - int(self._times[slot])
        self._uses[self._kinds[slot], bisect_right(EDGES, age, 1, len(_WIDTHS)) - 1] += 1

    def count_waiting(self, now: int, memory: int) -> None:
        """Count the points' waiting since the last call. Counts fade over `memory` requests."""
        elapsed, self._counted = now - self._counted, now
        ages = np.minimum(now - 1 - self._times[self._waiting], EDGES[-1] - 1)
        cells = self._kinds[self._waiting] * len(_WIDTHS) + np.searchsorted(EDGES, ages, "right")
        counts = np.bincount(cells - 1, minlength=self._waited.size).reshape(self._waited.shape)
        self._waited += elapsed * counts
        self._waited *= (kept := memory / (memory + elapsed))
        self._uses *= kept

    def rates(self) -> list[list[float]]:
        """Return, by kind and age bin, the uses that a point can expect for each request it waits.

        Each rate assumes eviction at the age that maximises it. The last bin covers all later ages.
        """
        bins = min(int(np.flatnonzero(self._waited.any(0)).max(initial=0)) + 2, len(_WIDTHS))
        hazards, widths = self._hazards(bins), _WIDTHS[:bins]
        stays = 1 / (1 + hazards * widths)
        uses, waits = 1 - stays, stays * widths
        best, ahead = hazards, 1
        while ahead < bins:  # Each round looks twice as far ahead.
            for sums in (uses, waits):
                sums[:, :-ahead] += stays[:, :-ahead] * sums[:, ahead:]
            stays[:, :-ahead] *= stays[:, ahead:].copy()
            best, ahead = np.maximum(best, uses / waits), 2 * ahead
        rates: list[list[float]] = best.tolist()
        return rates

    def _hazards(self, bins: int) -> Floats:
        """Return the rate of use by kind and age bin.

        Most kinds are rare, so each starts from its family's curve, scaled by its features.
        """
        uses, waited = (a[:, :bins].reshape(*self._shape, bins) for a in (self._uses, self._waited))
        all_uses, all_waited = _sum(uses, 1, 2), _sum(self._scales * waited, 1, 2)
        smooth = (_nearby(all_uses) + _UNTRIED) / (_nearby(all_waited) + _WIDTHS[:bins])
        curve = (all_uses + _NEARBY) / (all_waited + _NEARBY / smooth)
        seen, foreseen, scales = _sum(uses, 3), _sum(curve * waited, 3), np.ones_like(self._scales)
        for others in ((2,), (1,), ()):
            scales *= (_sum(seen, *others) + 1) / (_sum(scales * foreseen, *others) + 1)
        self._scales = scales
        hazards: Floats = (uses + _EVIDENCE) / (waited + _EVIDENCE / (curve * scales))
        return hazards.reshape(-1, bins)


def _nearby(values: Floats) -> Floats:
    """Return for each bin the sum of the values at the ages from half to twice its own."""
    sums = values.copy()
    for distance in range(1, _NEARBY + 1):
        sums[..., distance:] += values[..., :-distance]
        sums[..., :-distance] += values[..., distance:]
    return sums


def _sum(values: Floats, *axes: int) -> Floats:
    for axis in axes:
        values = values.cumsum(axis).take([-1], axis)
    return values
