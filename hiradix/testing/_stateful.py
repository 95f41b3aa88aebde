"""The rules as a hypothesis state machine."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from random import Random
from typing import Any

from hiradix._base.errors import missing_extra
from hiradix._base.layout import Layout
from hiradix.testing._draws import draw_setup
from hiradix.testing._loop import quiet
from hiradix.testing._machine import Machine
from hiradix.testing._rules import RULES
from hiradix.testing._setups import Setup


def state_machine(layout: Layout, device: str = "cpu") -> Any:
    """A `RuleBasedStateMachine` class for `layout`. pytest collects its `TestCase`."""
    try:
        from hypothesis import HealthCheck, settings, stateful, strategies
    except ImportError as error:
        raise missing_extra(error, "testing") from None
    draw_setup(layout, Random(0), device)  # Refuses a bad layout before the first example.

    def values(pool: Sequence[int]) -> Any:
        if isinstance(pool, range):
            return strategies.integers(pool[0], pool[-1])
        return strategies.sampled_from(pool)

    def as_rule(name: str) -> Any:
        def apply(self: Base, **arguments: int) -> None:
            with self.stack as stack:  # A failure closes the cache, without the final checks.
                getattr(self.machine, name)(**arguments)
                self.machine.check()
                self.stack = stack.pop_all()

        apply.__name__ = name
        drawn = {key: values(pool) for key, pool in RULES[name].arguments.items()}
        register: Any = stateful.rule(**drawn)
        return register(apply)

    setups = strategies.integers(0, 1 << 16).map(lambda n: draw_setup(layout, Random(n), device))

    class Base(stateful.RuleBasedStateMachine):
        def __init__(self) -> None:
            super().__init__()
            self.stack = ExitStack()

        @stateful.initialize(setup=setups)
        def start(self, setup: Setup) -> None:
            self.stack.enter_context(quiet())
            self.machine = self.stack.enter_context(Machine(setup))

        def teardown(self) -> None:
            self.stack.close()

    machine: Any = type("CacheMachine", (Base,), {name: as_rule(name) for name in RULES})
    machine.TestCase.settings = settings(
        deadline=None, stateful_step_count=100, suppress_health_check=list(HealthCheck)
    )
    return machine
