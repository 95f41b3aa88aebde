"""Reads from hiradix's own code what it uses of a server, so that no list can fall behind it."""

from __future__ import annotations

import ast
from typing import NamedTuple

from hiradix.integrations._releases.server import Server
from hiradix.integrations._releases.source import names_of


class Uses(NamedTuple):
    imports: set[str]
    """The paths that the integration imports, below the server's package."""
    called: set[str]
    """Those of them that it calls."""
    words: set[str]
    """Every attribute, keyword and one-word text in it. Any of them may name a server's member."""
    members: set[str]
    """The members of hiradix's subclasses of `Server.base`."""


def uses_of(server: Server) -> Uses:
    uses, classes = Uses(set(), set(), set(), set()), []
    for path in server.integration.glob("*.py"):
        imported: dict[str, str] = {}
        nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
        for node in nodes:
            match node:
                case ast.Import(aliases):
                    imported |= {alias.name: alias.name for alias in aliases}
                case ast.ImportFrom(module, aliases):
                    imported |= {a.asname or a.name: f"{module}.{a.name}" for a in aliases}
                case ast.Attribute(attr=word) | ast.keyword(str(word)) | ast.Constant(str(word)):
                    uses.words.add(word)
                case ast.ClassDef():
                    classes.append(node)
        for node in nodes:
            callee = node.func if isinstance(node, ast.Call) else node
            match callee:
                case ast.Attribute(ast.Name(name), member) if name in imported:
                    whole = f"{imported[name]}.{member}"
                case ast.Name(name) if name in imported:
                    whole = imported[name]
                case _:
                    continue
            if (below := whole.removeprefix(f"{server.package}.")) != whole:
                (uses.imports if callee is node else uses.called).add(below)
    derived = [server.base.rpartition(".")[2]]
    for parent in derived:
        for child in classes:
            if parent in (ast.unparse(base).rpartition(".")[2] for base in child.bases):
                derived.append(child.name)
                uses.members.update(name for node in child.body for name in names_of(node))
    return uses
