"""The machine's rule for a cache with a `ttl`."""

from __future__ import annotations

from itertools import takewhile
from operator import eq

from hiradix._planner.expiry import PERIODS_IN_A_TTL
from hiradix.testing._harness import Harness
from hiradix.testing._oracle import require, require_equal
from hiradix.testing._rules import PROMPT, STEP, rule

_HALF = PERIODS_IN_A_TTL // 2
_POLLS = 12  # The stages of a pipeline agree on the time some polls later.


class ExpiryRules(Harness):
    @rule(1.5, lambda s: s.ttl, first=(1, _HALF, 2 * _HALF - 2), **(PROMPT | STEP))
    def outlive_ttl(self, first: int, **both: int) -> None:
        """A ttl passes, with one request after the `first` periods. Only its prefix and those of
        the running requests may be left, and they must lose nothing."""
        driver, size = self._driver, self._driver.size
        self._pass_time(first)
        used = list(driver.clients)
        prompt = self._history.make(**{name: both[name] for name in PROMPT})
        if client := self._admit(*prompt, 0):
            used.append(client)
            self._serve(client, 0, 0, **{name: both[name] for name in STEP})
        self._pass_time(0)
        hit = driver.expect(*prompt)[0].hit
        self._pass_time(PERIODS_IN_A_TTL - first)
        if client and client.error is None and len(client.tokens) >= len(prompt[0]):
            require_equal(driver.expect(*prompt)[0].hit, hit, "expiry", "a hit within its ttl")
        recent = [prompt[0], *(c.prompt for c in used), *(c.tokens for c in used)]
        for tokens, namespace in self._history.known():
            allowed = max(sum(takewhile(bool, map(eq, tokens, other))) for other in recent)
            kept = size * len(driver.internals.tiers(tokens, namespace)[0])
            require(kept <= allowed, "expiry", f"{kept} tokens outlived the ttl, not {allowed}")

    def _pass_time(self, periods: int) -> None:
        """End the work in flight, which would be a later use, and then move the clock on."""
        driver = self._driver
        for _ in range(2):
            driver.calm_storage()
            driver.synchronize()
        driver.pass_time(periods)
        for _ in range(_POLLS if self.setup.pipeline else 1):
            driver.poll()
