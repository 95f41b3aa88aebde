"""What hiradix knows of a server, and which of its releases are supported."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.version import Version


@dataclass(frozen=True, kw_only=True)
class Server:
    """Says where to look in a server's source. Each list is one text, with spaces between items.

    Names are dotted paths below the server's package, and files are patterns in its folder.
    """

    name: str
    base: str
    """The class from which hiradix's connector or cache derives."""
    receivers: str
    """A regular expression for the variables in which the server keeps that connector or cache."""
    patches: str
    """The functions that hiradix wraps or replaces, without their paths."""
    other_caches: str
    """The files of other connectors or caches, whose calls never reach hiradix."""
    objects: str
    """The classes whose objects the server gives hiradix, besides those that hiradix imports."""
    rules: str
    """Code that hiradix's keys repeat, and classes whose methods may write weights."""
    options: str
    """The files whose classes have the options, and the parameters of a cache, as their fields."""
    flags: str
    """The files that spell out the flags whose names need not be those of their options."""
    variables: str
    """The file that declares the environment variables."""
    kinds: str
    """The files that define kinds of cache."""
    kind_names: str
    """A regular expression for the names of those kinds."""

    @property
    def package(self) -> str:
        return self.name.lower()

    @property
    def integration(self) -> Path:
        """The folder of hiradix's code for this server."""
        return Path(__file__).parents[1] / self.package

    @cached_property
    def releases(self) -> list[Version]:
        """The supported releases, oldest first. They are those whose surface is recorded."""
        return sorted(Version(path.stem) for path in self.integration.glob("surfaces/*.json"))

    def surface_file(self, release: Version) -> Path:
        return self.integration / "surfaces" / f"{release}.json"


def below(prefix: str, items: str) -> str:
    """A list for `Server` whose items all begin with `prefix`."""
    return "".join(f" {prefix}{item}" for item in items.split())
