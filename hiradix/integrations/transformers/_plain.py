"""Finds the model's own `generate`, also when the user has put hiradix's in its place."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from types import CodeType, MethodType
from typing import Any

from transformers import GenerationMixin

_TRANSFORMERS = GenerationMixin.generate


def plain_generate(model: Any, base: Any) -> Callable[..., Any]:
    """The outermost `generate` that is not running already.

    One that is running has led to this call, and would lead here again. Any other is the user's
    way to generate, and stays in force.
    """
    running = {frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())}
    for owner in (getattr(model, "_orig_mod", model), base):
        for candidate in _candidates(owner):
            if _code(candidate) not in running:
                return candidate
    return MethodType(_TRANSFORMERS, base)


def _candidates(owner: Any) -> Iterator[Callable[..., Any]]:
    if "generate" in vars(owner):
        yield vars(owner)["generate"]
    for kind in type(owner).__mro__:
        if (member := vars(kind).get("generate")) is not None:
            yield member.__get__(owner) if hasattr(member, "__get__") else member


def _code(function: Any) -> CodeType | None:
    if isinstance(function, functools.partial):
        return _code(function.func)
    if inspect.ismethod(function):
        return _code(function.__func__)
    if not inspect.isfunction(function):
        return getattr(type(function).__call__, "__code__", None)
    # All functions under `torch.no_grad()` share its wrapper's code.
    if function.__globals__.get("__name__", "").startswith("torch.") and (
        wrapped := getattr(function, "__wrapped__", None)
    ):
        return _code(wrapped)
    return function.__code__
