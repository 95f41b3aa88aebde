"""Drives the rules from a seed, and shrinks a failure to a test."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from random import Random
from typing import Any, NamedTuple
from unittest import mock

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.layout import Layout, is_list_of
from hiradix._base.units import whole_number
from hiradix.testing._draws import draw_episode
from hiradix.testing._machine import Machine
from hiradix.testing._oracle import BrokenPromise
from hiradix.testing._rules import RULES
from hiradix.testing._setups import OWNERS, OwnerName, Setup, fits_long_answers

_EPISODE_STEPS = (100, 400)
_MIXES = (0.1, 1, 1, 1, 2)
_SIMPLER: tuple[dict[str, Any], ...] = (
    {"verify": "off"},
    *({option: False} for option in ("adopt", "faults", "identical", "jitter")),
    {"ranks": 1, "identical": False},
    {"chunks": 1},
)


class Call(NamedTuple):
    rule: str
    arguments: dict[str, int]

    def __str__(self) -> str:
        given = ", ".join(f"{name}={value}" for name, value in self.arguments.items() if value)
        return f"{self.rule}({given})"


@dataclass(frozen=True)
class Failure:
    """A sequence of `calls` on a cache of this `setup`, which ends in `error`."""

    setup: Setup
    calls: Sequence[Call]
    error: Exception

    @property
    def kind(self) -> str:
        """The check that failed, or the type of an unexpected exception."""
        error = self.error
        return error.kind if isinstance(error, BrokenPromise) else type(error).__name__

    @property
    def script(self) -> str:
        """A test that makes the same calls."""
        body = (
            "def test_shrunk_failure():\n"
            f"    setup = {self.setup!r}\n"
            "    with Machine(setup) as machine:\n"
        )
        body += "".join(f"        machine.{call}\n" for call in self.calls or [Call("check", {})])
        names = [name for name in ("LAYOUTS", "Machine", "Setup", "Tuning") if name in body]
        own_layout = "" if "LAYOUTS" in names else "from hiradix import Buffer, Component, Layout\n"
        return f"{own_layout}from hiradix.testing import {', '.join(names)}\n\n\n{body}"


@dataclass(frozen=True)
class Report:
    """A run's result. `totals` sums the `Stats`, `interrupts` and `reentries` of all episodes.

    `owners` has the steps under each owner. A run stops at its first `failure`.
    """

    steps: int
    episodes: int
    seconds: float
    totals: Counter[str]
    failure: Failure | None
    owners: dict[str, int]


def stress(
    steps: int,
    seed: int = 0,
    *,
    device: str = "cpu",
    layouts: Sequence[Layout] | None = None,
    shrink_seconds: float = 20.0,
    progress: Callable[[int], None] | None = None,
    owners: Sequence[OwnerName] = OWNERS,
) -> Report:
    """Apply `steps` random rules, in episodes that each have a new cache on one of `layouts`.

    By default the layouts are `LAYOUTS` and drawn ones with odd sizes. The `owners` alternate.
    On the CPU a seed always gives the same run. `progress` is told each episode's steps.
    """
    steps, seed = whole_number(steps, "steps", 1), whole_number(seed, "seed")
    is_list = isinstance(layouts, Sequence) and layouts and is_list_of(layouts, Layout)
    if layouts is not None and not is_list:
        raise InvalidArgumentError("layouts must be a list of at least one Layout")
    if not isinstance(owners, Sequence) or not owners or any(o not in OWNERS for o in owners):
        raise InvalidArgumentError(f"owners must be a list of at least one of {OWNERS}")
    totals: Counter[str] = Counter()
    steps_under: dict[str, int] = dict.fromkeys(OWNERS, 0)
    started, done, episodes, failure = time.perf_counter(), 0, 0, None
    with quiet():
        while done < steps and failure is None:
            random = Random(f"{seed} {episodes}")
            setup = draw_episode(episodes, layouts, random, device, owners[episodes % len(owners)])
            # Each step on long sequences takes several times as long.
            count = random.randint(*_EPISODE_STEPS) // (3 if fits_long_answers(setup) else 1)
            calls = _draw_calls(setup, random, count)[: steps - done]
            failure = _run(setup, calls, totals)
            ran = len(failure.calls if failure else calls)
            done, episodes = done + ran, episodes + 1
            steps_under[setup.owner] += ran
            if progress is not None:
                progress(ran)
        seconds = time.perf_counter() - started
        if failure is not None:
            failure = _Shrinker(failure, shrink_seconds).shrink()
    return Report(done, episodes, seconds, totals, failure, steps_under)


def quiet() -> AbstractContextManager[object]:
    """Keep the failures that the machine causes on purpose out of the log."""
    return mock.patch.object(logging.getLogger("hiradix"), "disabled", True)


def _draw_calls(setup: Setup, random: Random, count: int) -> list[Call]:
    # Each episode has its own mix: some states are reached only while a rule stays away.
    weights = [r.weight * r.applies(setup) * random.choice(_MIXES) for r in RULES.values()]
    names = random.choices(list(RULES), weights, k=count)
    return [Call(name, RULES[name].draw(random)) for name in names]


def _run(setup: Setup, calls: Sequence[Call], totals: Counter[str]) -> Failure | None:
    machine, done = Machine(setup), 0
    try:
        with machine:
            for name, arguments in calls:
                done += 1
                getattr(machine, name)(**arguments)
    except Exception as error:
        return Failure(setup, calls[:done], error)
    finally:
        totals.update(machine.totals)
    return None


class _Shrinker:
    """Drops calls and lowers numbers for as long as the same check fails."""

    def __init__(self, failure: Failure, seconds: float) -> None:
        self._best, self._deadline = failure, time.perf_counter() + seconds

    def shrink(self) -> Failure:
        previous = None
        while previous is not self._best:
            previous = self._best
            self._drop_calls()
            self._simplify_setup()
            self._lower_arguments()
        return self._best

    def _attempt(self, calls: Sequence[Call], setup: Setup | None = None) -> bool:
        if time.perf_counter() > self._deadline:
            return False
        failure = _run(setup or self._best.setup, calls, Counter())
        # With the canary off, another check may see the same bug.
        if failure is None or (setup is None and failure.kind != self._best.kind):
            return False
        self._best = failure
        return True

    def _drop_calls(self) -> None:
        for name in RULES:  # Most rules have no part in a failure.
            rest = [call for call in self._best.calls if call.rule != name]
            if len(rest) < len(self._best.calls):
                self._attempt(rest)
        width = len(self._best.calls)
        while width:
            width, start = (width + 1) // 2, 0
            while start < len(calls := self._best.calls):
                if not self._attempt([*calls[:start], *calls[start + width :]]):
                    start += width
            width *= width > 1

    def _simplify_setup(self) -> None:
        for changes in _SIMPLER:
            if (simpler := replace(self._best.setup, **changes)) != self._best.setup:
                self._attempt(self._best.calls, simpler)

    def _lower_arguments(self) -> None:
        for i, call in enumerate(self._best.calls):
            for name, value in call.arguments.items():
                for lower in sorted({0, 1, value % 32, value // 2} - {value}) if value else ():
                    calls = list(self._best.calls)
                    if i >= len(calls):
                        return
                    calls[i] = Call(call.rule, calls[i].arguments | {name: lower})
                    if self._attempt(calls):
                        break
