"""A one-line bug, as an edit to the source of a function. It reaches lines that no wrapper can."""

import gc
import inspect
from importlib import import_module
from types import CodeType, FunctionType
from typing import NamedTuple


class Mutant(NamedTuple):
    """`place` is `module:qualified.name`. It is run under `owner`, on one `layout` or all."""

    place: str
    right: str
    wrong: str
    owner: str = "own"
    layout: str | None = None

    def install(self, monkeypatch):
        path, name = self.place.split(":")
        module = import_module(f"hiradix.{path}")
        text = inspect.getsource(module)
        original = _code_of(name, text, module.__file__)
        source = inspect.getsource(original)
        assert source.count(self.right) == 1, f"{self.place} has changed"
        edited = text.replace(source, source.replace(self.right, self.wrong))
        code = _code_of(name, edited, module.__file__)
        # A decorator's inner function exists once for each function that it wraps.
        functions = [f for f in gc.get_objects() if type(f) is FunctionType]
        functions = [f for f in functions if f.__code__ == original]
        assert functions
        for function in functions:
            monkeypatch.setattr(function, "__code__", code)


def _code_of(name, text, file):
    code = compile(text, file, "exec")
    for part in name.split("."):
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == part)
    return code
