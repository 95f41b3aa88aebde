"""Reads a server's source without importing it, which needs no GPU and works on any release."""

from __future__ import annotations

import ast
import functools
import re
from collections.abc import Iterable, Iterator
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from hiradix._base.errors import InvalidArgumentError

Function = ast.FunctionDef | ast.AsyncFunctionDef
_PROSE = re.compile(r'""".*?"""|#[^\n]*', re.DOTALL)


class Definition(NamedTuple):
    """A module, or the statement that defines a name in one. `text` is as it is written."""

    module: str
    node: ast.AST
    text: str = ""


def without_prose(text: str) -> str:
    return _PROSE.sub("", text)


class Source:
    """`root` is the folder of the server's package."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.text = functools.cache(lambda file: (root / file).read_text("utf-8"))
        self.code = functools.cache(lambda file: without_prose(self.text(file)))
        self.tree = functools.cache(lambda file: ast.parse(self.text(file)))
        self._lines = functools.cache(lambda file: self.text(file).split("\n"))
        self._globals: dict[tuple[str, str], Definition | None] = {}

    @classmethod
    def installed(cls, package: str) -> Source:
        if (spec := find_spec(package)) is None or spec.origin is None:
            raise InvalidArgumentError(f"{package} is not installed for this Python")
        return cls(Path(spec.origin).parent)

    @property
    def version(self) -> Version:
        """The package's `__version__`, which its build wrote."""
        for file in self.files("_version.py"):
            if found := re.search(r"__version__ = version = ['\"](.+)['\"]", self.text(file)):
                return Version(found[1])
        raise InvalidArgumentError(f"{self.root.name} has no _version.py that gives its version")

    def files(self, patterns: str) -> list[str]:
        paths = (path for pattern in patterns.split() for path in self.root.glob(pattern))
        return sorted(str(path.relative_to(self.root)) for path in paths)

    def find(self, path: str) -> Definition | None:
        """Follow a dotted path through packages, imports and classes."""
        parent, _, name = path.rpartition(".")
        if self._file(path):
            return Definition(path, ast.Module([], []))
        if not parent or (owner := self.find(parent)) is None:
            return None
        if isinstance(owner.node, ast.ClassDef):
            return self.members(owner).get(name)
        return self._global(owner.module, name) if isinstance(owner.node, ast.Module) else None

    def members(self, owner: Definition) -> dict[str, Definition]:
        """A class's members, with those of its bases and those that its methods assign."""
        assert isinstance(owner.node, ast.ClassDef)
        members: dict[str, Definition] = {}
        for base in reversed(owner.node.bases):
            found = self.find(f"{owner.module}.{ast.unparse(base).partition('[')[0]}")
            if found and isinstance(found.node, ast.ClassDef) and found.node is not owner.node:
                members |= self.members(found)
        for node in ast.walk(owner.node):
            match node:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    members.setdefault(name, Definition(owner.module, node))
        return members | dict(self._defined(owner.module, owner.node.body))

    def written(self, file: str, first: ast.stmt, last: ast.stmt | None = None) -> str:
        return "\n".join(self._lines(file)[first.lineno - 1 : (last or first).end_lineno])

    def _file(self, module: str) -> str | None:
        package, *parts = module.split(".")
        files = ["/".join([*parts, "__init__.py"]), "/".join(parts) + ".py"]
        found = (file for file in files if (self.root / file).is_file())
        return next(found, None) if package == self.root.name else None

    def _global(self, module: str, name: str) -> Definition | None:
        if (module, name) not in self._globals:
            self._globals[module, name] = None  # Imports may run in a circle.
            self._globals[module, name] = self._defined_or_imported(module, name)
        return self._globals[module, name]

    def _defined_or_imported(self, module: str, name: str) -> Definition | None:
        if (file := self._file(module)) is None:
            return None
        body = list(_flat(self.tree(file).body))
        if found := dict(self._defined(module, body)).get(name):
            return found
        package = module if file.endswith("__init__.py") else module.rpartition(".")[0]
        for node in body:
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) in (name, "*"):
                    assert isinstance(node, ast.ImportFrom)
                    origin = resolve_name("." * node.level + (node.module or ""), package)
                    if found := self.find(f"{origin}.{name if alias.name == '*' else alias.name}"):
                        return found
        return None

    def _defined(self, module: str, body: list[ast.stmt]) -> Iterator[tuple[str, Definition]]:
        file = self._file(module)
        assert file is not None
        for node, after in zip(body, [*body[1:], None], strict=False):
            names = names_of(node)
            docstring = after if isinstance(after, ast.Expr) else None  # A field's follows it.
            for name in names:
                yield name, Definition(module, node, self.written(file, node, docstring))


def names_of(node: ast.stmt) -> list[str]:
    """The names that a statement defines."""
    match node:
        case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
            return [name]
        case ast.AnnAssign(ast.Name(name)):
            return [name]
        case ast.Assign(targets):
            return [n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name)]
    return []


def scopes(node: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[tuple[str, ast.stmt]]:
    """Yield each statement of a module and of its classes, with its dotted name in the module."""
    for inner in _flat(node.body):
        for name in names_of(inner):
            yield prefix + name, inner
        if isinstance(inner, ast.ClassDef):
            yield from scopes(inner, f"{prefix}{inner.name}.")


def _flat(body: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _flat([*node.body, *node.orelse])
        else:
            yield node
