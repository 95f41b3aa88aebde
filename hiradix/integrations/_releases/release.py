"""Decides whether a server of some release may start with hiradix."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from packaging.version import Version

import hiradix
from hiradix._base.errors import UnsupportedError
from hiradix.integrations._releases import trial
from hiradix.integrations._releases.hooks import Call
from hiradix.integrations._releases.server import Server
from hiradix.integrations._releases.source import Source
from hiradix.integrations._releases.surface import Surface, digest


@dataclass(frozen=True)
class Release:
    """One version of a server, which need not be a supported one."""

    server: Server
    version: Version

    @classmethod
    def running(cls, server: Server) -> Release:
        return cls(server, Version(import_module(server.package).__version__))

    def __str__(self) -> str:
        return f"{self.server.name} {self.version}"

    @property
    def is_supported(self) -> bool:
        """A post-release or a local build has its release's interface. A pre-release may not."""
        version = self.version
        return not version.is_prerelease and Version(version.base_version) in self.server.releases

    @property
    def nearest(self) -> Version:
        """The newest supported release that is not newer than this one."""
        if older := [release for release in self.server.releases if release <= self.version]:
            return older[-1]
        supported = " and ".join(map(str, self.server.releases))
        raise UnsupportedError(
            f"hiradix supports {self.server.name} {supported}, but this is {self}"
        )

    @property
    def known(self) -> Surface:
        """The surface of the `nearest` release."""
        return Surface.load(self.server.surface_file(self.nearest))

    @property
    def command(self) -> str:
        return f"hiradix doctor --server {self.server.package}"

    @property
    def pass_file(self) -> Path:
        """Exists once the doctor's check has passed. Each line is a setting that the server chose
        by itself there: an unknown option's name, and the digest of its value."""
        home = os.environ.get("HIRADIX_CHECKS") or Path.home() / ".cache" / "hiradix"
        return Path(home, f"{self.server.package}-{self.version}-hiradix-{hiradix.__version__}")

    def require_usable(self) -> None:
        """Refuse a release that is too old, has not been checked, or has dropped a hook."""
        nearest = self.nearest
        if not (self.is_supported or trial.folder() or self.pass_file.is_file()):
            raise UnsupportedError(
                f"hiradix {hiradix.__version__} was tested with {self.server.name} {nearest}, but "
                f"this is {self}. Check it with `{self.command}`, and then start the server again."
            )
        _require_hooks(self)

    def warn_if_untested(self, logger: logging.Logger) -> None:
        if not self.is_supported:
            logger.warning(
                "hiradix: %s is untested and has only passed `%s`, so the canary is on",
                *(self, self.command),
            )

    def unknown_options(self, settings: Mapping[str, object]) -> dict[str, bool]:
        """Return the causes to refuse for these unknown options, which are not at their defaults.

        A server resolves some options itself, so what it chose during the doctor's check passes.
        """
        lines = {name: f"{name} {digest(repr(value))}" for name, value in settings.items()}
        if trial.folder():
            trial.report("settings", list(lines.values()))
            return {}
        chosen = self.pass_file.read_text("utf-8").splitlines() if lines else []
        return {
            f"{name}, which {self} has and hiradix has not seen: leave it unset, or, if you have "
            f"not set it, run `{self.command} --model MODEL -- FLAGS` as for this server": (
                line not in chosen
            )
            for name, line in lines.items()
        }

    def unknown_variables(self, variables: Mapping[str, str]) -> dict[str, object]:
        """Those of the server's environment `variables` that are new."""
        return {name: variables[name] for name in sorted(variables.keys() - self.known.options)}


@functools.cache
def _require_hooks(release: Release) -> None:
    server, known = release.server, release.known
    source = Source.installed(server.package)
    base = source.find(f"{server.package}.{server.base}")
    members = source.members(base) if base else {}
    if lost := [
        hook
        for hook, file in known.hooks.items()
        if (hook in known.defaults and hook not in members)
        or not Call(server, hook, hook in known.direct_hooks).is_made(source, file)
    ]:
        raise UnsupportedError(
            f"hiradix overrides or patches {', '.join(lost)}, which this copy of {release} does "
            "not call. Use an unmodified release that hiradix supports."
        )
