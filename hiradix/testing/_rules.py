"""What a rule is, and the values that the arguments of many rules are drawn from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple, TypeVar, cast

from hiradix._base.errors import InvalidArgumentError
from hiradix.testing._harness import Harness
from hiradix.testing._prompts import TOKENS, namespaces
from hiradix.testing._setups import Setup


class Rule(NamedTuple):
    """How often the seeded loop picks a rule, and the values that each argument is drawn from."""

    weight: float
    arguments: dict[str, Sequence[int]]
    applies: Callable[[Setup], bool]

    def draw(self, random: Random) -> dict[str, int]:
        return {key: pool[int(random.random() * len(pool))] for key, pool in self.arguments.items()}


RULES: dict[str, Rule] = {}

ANY = range(1 << 14)
FLAG = (0, 1)
RARELY = (0, 0, 0, 1)
# Most draws give the same few tokens, so that requests often compute the same pages.
TOKEN = (0, 1, 2) * 3 + tuple(range(3, len(TOKENS)))
RANK = (0, 1, 2)  # All ranks, the first, or the second.
PROMPT: dict[str, Sequence[int]] = {
    "base": range(6),
    "cut": (0,) * 48 + tuple(range(1, 65)),
    "grow": ANY,
    "token": TOKEN,
    "space": (0,) * 72 + (1, 1, 2) + tuple(range(1, len(namespaces(1)) + 1)),
}
STEP: dict[str, Sequence[int]] = {
    "token": TOKEN,
    "style": (0, 0, 1, 1, 1, 2, 3, 4, 4),
    "padded": FLAG,
    "inspect": (0,) * 7 + (1,),
    "scribble": RARELY,
}
RuleMethod = TypeVar("RuleMethod", bound=Callable[..., None])


def rule(
    weight: float, applies: Callable[[Setup], bool] = lambda _: True, /, **arguments: Sequence[int]
) -> Callable[[RuleMethod], RuleMethod]:
    """Register a rule for the setups to which it `applies`. An argument that is left out is 0."""

    def register(method: RuleMethod) -> RuleMethod:
        RULES[method.__name__] = Rule(weight, arguments, applies)
        zeros = dict.fromkeys(arguments, 0)

        @functools.wraps(method)
        def apply(self: Harness, **given: int) -> None:
            if unknown := given.keys() - zeros.keys():
                raise InvalidArgumentError(f"{method.__name__} takes {[*zeros]}, not {unknown}")
            if applies(self.setup):
                self._ranks.run(lambda: method(self, **(zeros | given)))
                self._audit()

        return cast(RuleMethod, apply)

    return register
