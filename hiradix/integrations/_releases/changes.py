"""Compares two surfaces, and judges which changes hiradix can live with."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from hiradix.integrations._releases.server import Server
from hiradix.integrations._releases.surface import ABSTRACT, LONGER, VALUE, Surface
from hiradix.integrations._releases.uses import Uses, uses_of

TOPICS = NAMES, DEFAULTS, HOOKS, KEYS, OPTIONS, KINDS, CODE = (
    *("Names", "Defaults", "Hooks", "Keys"),
    *("Options", "Kinds of cache", "Code"),
)
_SPELLING = {"", "optional", "union", "none", "typing"}  # Two ways to write a type differ in these.


class Change(NamedTuple):
    """`subject` is a name of the surface, and `text` goes on from it as a sentence."""

    topic: str
    subject: str
    text: str
    breaks: bool = False

    def __str__(self) -> str:
        return f"{self.subject} {self.text}"


def changes(server: Server, old: Surface, new: Surface) -> list[Change]:
    uses = uses_of(server)
    found = [*_names(old, new), *_defaults(uses, old, new), *_options(uses, old, new)]
    for hook in (old.hooks.keys() - new.hooks) | ({*old.direct_hooks} - {*new.direct_hooks}):
        found.append(Change(HOOKS, hook, "is no longer called, so hiradix's would not run", True))
    for rule, _ in old.rules.items() ^ new.rules.items():
        state = "has changed" if rule in old.rules else "is new"
        text = f"{state}, so KV may depend on something that hiradix does not see"
        found.append(Change(KEYS, rule, text, True))
    for kind in set(new.kinds) - set(old.kinds):
        found.append(Change(KINDS, kind, "is new, and a model that has it is refused"))
    for kind in set(old.kinds) - set(new.kinds):
        found.append(Change(KINDS, kind, "is gone", kind in uses.words))
    for path in old.code.keys() & new.code.keys() - {change.subject for change in found}:
        if old.code[path] != new.code[path]:
            found.append(Change(CODE, path, "has changed"))
    for path in new.code.keys() - old.code.keys() - new.names.keys():
        if not path.startswith(f"{server.base}."):
            found.append(Change(CODE, path, "is a new caller of a hook"))
    return sorted(set(found), key=lambda c: (not c.breaks, TOPICS.index(c.topic), c.subject))


def _names(old: Surface, new: Surface) -> Iterator[Change]:
    for path, before in old.names.items():
        owner, _, name = path.rpartition(".")
        if path not in new.names:
            if owner in new.names or owner not in old.names:  # One line is enough for a class.
                yield Change(NAMES, path, "is gone", True)
        elif (after := new.names[path]) != before:
            # The server calls a hook, so even an optional parameter may reach one that lacks it.
            may_grow = name not in old.hooks
            fits = VALUE not in (before, after) and _fits(before, after, may_grow)
            yield Change(NAMES, path, f"was {before}, and is now {after}", not fits)


def _defaults(uses: Uses, old: Surface, new: Surface) -> Iterator[Change]:
    for name, after in new.defaults.items():
        before, inherited = old.defaults.get(name), name not in uses.members
        whose = "hiradix inherits it" if inherited else "hiradix has its own"
        if before is None:
            text = f"is new and defaults to {after}; {whose}"
            yield Change(DEFAULTS, name, text, inherited and after == ABSTRACT)
        elif before != after:
            text = f"defaulted to {before}, and now to {after}; {whose}"
            yield Change(DEFAULTS, name, text, inherited and before != LONGER)


def _options(uses: Uses, old: Surface, new: Surface) -> Iterator[Change]:
    for option in set(new.options) - set(old.options):
        yield Change(OPTIONS, option, "is new, and is refused if it is set")
    fields = {option.rpartition(".")[2] for option in new.options}
    for option in set(old.options) - set(new.options):
        if (name := option.rpartition(".")[2]) not in fields:
            yield Change(OPTIONS, option, "is gone", name in uses.words)


def _fits(before: str, after: str, may_grow: bool) -> bool:
    """Whether each call for the signature `before` means the same for the one `after`."""
    old, new = _parameters(before), _parameters(after)
    added = [new[name] for name in new.keys() - old.keys()]
    optional = all(parameter.default for parameter in added)
    return old.items() <= new.items() and (not added or (may_grow and optional))


class _Parameter(NamedTuple):
    position: int | None
    type_words: list[str]
    default: str


def _parameters(signature: str) -> dict[str, _Parameter]:
    (function,) = ast.parse(f"def _{signature}: ...").body
    assert isinstance(function, ast.FunctionDef)

    def parameter(
        position: int | None, type_: ast.expr | None, default: ast.AST | None
    ) -> _Parameter:
        words = re.split(r"\W+", ast.unparse(type_).lower()) if type_ else []
        return _Parameter(
            position,
            sorted(w for w in words if w not in _SPELLING),
            ast.unparse(default) if default else "",
        )

    given = function.args
    ordered = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(ordered) - len(given.defaults)), *given.defaults]
    found = {"return": parameter(None, function.returns, None)}
    for position, (one, default) in enumerate(zip(ordered, defaults, strict=True)):
        found[one.arg] = parameter(position, one.annotation, default)
    for one, default in zip(given.kwonlyargs, given.kw_defaults, strict=True):
        found[one.arg] = parameter(None, one.annotation, default)
    return found
