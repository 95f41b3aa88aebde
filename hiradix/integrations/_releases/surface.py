"""A release's surface: all of it that hiradix uses, inherits or must have seen."""

from __future__ import annotations

import ast
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hiradix.integrations._releases.hooks import Call, own_files
from hiradix.integrations._releases.server import Server
from hiradix.integrations._releases.source import (
    Definition,
    Function,
    Source,
    names_of,
    scopes,
    without_prose,
)
from hiradix.integrations._releases.uses import Uses, uses_of

VALUE, ABSTRACT, LONGER = "value", "abstract", "longer code"


@dataclass
class Surface:
    """Paths start below the server's package. A file has all of this but `texts`."""

    names: dict[str, str] = field(default_factory=dict)
    """By path, a function's signature, or `VALUE` for anything else."""
    defaults: dict[str, str] = field(default_factory=dict)
    """What each member of `Server.base` does, if that is one statement."""
    hooks: dict[str, str] = field(default_factory=dict)
    """A file that calls each of hiradix's overrides and patches."""
    direct_hooks: list[str] = field(default_factory=list)
    """The hooks that have a direct `Call`."""
    rules: dict[str, str] = field(default_factory=dict)
    """A digest of each of `Server.rules`, or for a class a `VALUE` for each public method."""
    code: dict[str, str] = field(default_factory=dict)
    """A digest of what hiradix calls or inherits, and of what calls hiradix."""
    options: list[str] = field(default_factory=list)
    """Fields as `Class.field`, and environment variables."""
    flags: list[str] = field(default_factory=list)
    """Those that `Server.flags` spell out, with their dashes."""
    kinds: list[str] = field(default_factory=list)
    texts: dict[str, str] = field(default_factory=dict, compare=False)
    """The source behind each digest."""

    @classmethod
    def load(cls, path: Path) -> Surface:
        return cls(**json.loads(path.read_bytes()))

    def save(self, path: Path) -> None:
        saved = {name: part for name, part in vars(self).items() if name != "texts"}
        path.write_text(json.dumps(saved, indent=0, sort_keys=True) + "\n")

    def add_code(self, path: str, text: str) -> None:
        self.code[path], self.texts[path] = digest(text), text


def surface_of(server: Server, source: Source) -> Surface:
    surface, uses = Surface(), uses_of(server)
    for path, found in _used(server, source, uses):
        surface.names[path] = _form(found.node)
        if found.text and not (isinstance(found.node, ast.ClassDef) or path == "__version__"):
            surface.add_code(path, found.text)
    base = source.find(f"{server.package}.{server.base}")
    for name, member in source.members(base).items() if base else ():
        if member.text:
            surface.defaults[name] = _default(member.node)
            surface.add_code(f"{server.base}.{name}", member.text)
    # A member that hiradix calls itself, and that the base class lacks, is hiradix's own.
    overrides = {n for n in uses.members if n in surface.defaults or n not in uses.words}
    _add_hooks(surface, server, source, overrides - {"__init__"})
    for path in server.rules.split():
        rule = source.find(f"{server.package}.{path}")
        if rule and isinstance(rule.node, ast.ClassDef):
            for name, member in source.members(rule).items():
                if isinstance(member.node, Function) and not name.startswith("_"):
                    surface.rules[f"{path}.{name}"] = VALUE
        elif rule:
            surface.rules[path], surface.texts[path] = digest(without_prose(rule.text)), rule.text
    surface.options = sorted({*_fields(server, source), *_variables(server, source)})
    texts = (source.text(file) for file in source.files(server.flags))
    surface.flags = sorted({flag for text in texts for flag in re.findall(r'"(--[\w-]+)"', text)})
    kinds = (name for file in source.files(server.kinds) for name, _ in scopes(source.tree(file)))
    surface.kinds = sorted({name for name in kinds if re.fullmatch(server.kind_names, name)})
    return surface


def _used(server: Server, source: Source, uses: Uses) -> Iterator[tuple[str, Definition]]:
    for path in {*uses.imports, *server.objects.split()}:
        if found := source.find(f"{server.package}.{path}"):
            yield path, found
            members = source.members(found) if isinstance(found.node, ast.ClassDef) else {}
            wanted = uses.words - {"__init__"} | ({"__init__"} if path in uses.called else set())
            for name in members.keys() & (wanted | uses.members if path == server.base else wanted):
                yield f"{path}.{name}", members[name]


def _add_hooks(surface: Surface, server: Server, source: Source, overrides: set[str]) -> None:
    files = own_files(server, source)
    for hook in sorted({*overrides, *server.patches.split()}):
        if not (callers := list(Call(server, hook, False).files(source, files))):
            continue
        call = Call(server, hook, hook in overrides)
        certain = list(call.files(source, callers))
        surface.hooks[hook] = (certain or callers)[0]
        if certain and call.direct:
            surface.direct_hooks.append(hook)
        for file in certain:
            for name, node in scopes(source.tree(file)):
                text = source.written(file, node) if isinstance(node, Function) else ""
                if hook in text and call.is_in(without_prose(text)):
                    surface.add_code(f"{file.removesuffix('.py').replace('/', '.')}.{name}", text)


def _form(node: ast.AST) -> str:
    if not isinstance(node, Function) or re.search("property|setter", _decorators(node)):
        return VALUE
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return f"({ast.unparse(node.args)}){returns}"


def _default(node: ast.AST) -> str:
    if not isinstance(node, Function):
        return ast.unparse(value) if (value := getattr(node, "value", None)) else VALUE
    if "abstractmethod" in _decorators(node):
        return ABSTRACT
    match node.body[ast.get_docstring(node) is not None :]:
        case [] | [ast.Pass()] | [ast.Return(None)]:
            return "None"
        case [ast.Return(ast.expr() as value)]:
            return ast.unparse(value)
        case [ast.Raise()]:
            return "an error"
    return LONGER


def _decorators(function: Function) -> str:
    return " ".join(map(ast.unparse, function.decorator_list))


def _fields(server: Server, source: Source) -> Iterator[str]:
    for file in source.files(server.options):
        for name, node in scopes(source.tree(file)):
            match node:  # A record is a dataclass, which has a decorator, or a msgspec `Struct`.
                case ast.ClassDef(_, bases, _, body, decorators):
                    if decorators or any("Struct" in ast.unparse(base) for base in bases):
                        fields = (names_of(n)[0] for n in body if isinstance(n, ast.AnnAssign))
                        yield from (f"{name}.{one}" for one in fields if not one.startswith("_"))


def _variables(server: Server, source: Source) -> Iterator[str]:
    for file in source.files(server.variables):
        yield from re.findall(r'^ {4}"?([A-Z][A-Z\d_]+)"? ?[:=]', source.text(file), re.MULTILINE)


def digest(text: str) -> str:
    return hashlib.sha256("".join(text.split()).encode()).hexdigest()[:8]
