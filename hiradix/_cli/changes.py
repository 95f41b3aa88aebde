"""`hiradix changes`, which prints what a server's release has changed of all that hiradix uses."""

import difflib
import tempfile
import zipfile
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer
from packaging.version import Version

from hiradix._base.errors import InvalidArgumentError
from hiradix._cli.servers import SERVERS, ServerName
from hiradix.integrations._releases import changes as judge
from hiradix.integrations._releases.release import Release
from hiradix.integrations._releases.server import Server
from hiradix.integrations._releases.source import Source
from hiradix.integrations._releases.surface import Surface, surface_of


def changes(
    server: ServerName,
    wheel: Annotated[
        Path | None,
        typer.Argument(exists=True, dir_okay=False, help="By default, the installed release."),
    ] = None,
    since: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="An older wheel, to show changed code too."),
    ] = None,
    record: Annotated[
        bool, typer.Option("--record", help="Add this release to the supported ones instead.")
    ] = False,
) -> None:
    """For a port: print what a release has changed in the surface that hiradix uses."""
    ours = SERVERS[server]
    version, new = _read(ours, wheel)
    if record:
        new.save(file := ours.surface_file(Version(version.base_version)))
        print(f"Wrote {file}")
        return
    release = Release(ours, version)
    before, old = _read(ours, since) if since else (release.nearest, release.known)
    found = judge.changes(ours, old, new)
    print(f"{release} since {before}: {sum(c.breaks for c in found)} of {len(found)} changes break")
    for (breaks, topic), group in groupby(found, lambda change: (change.breaks, change.topic)):
        print(f"\n## {topic}{', which break hiradix' if breaks else ''}\n")
        for change in group:
            print(change)
            if change.subject in old.texts and change.subject in new.texts:
                was, now = (side.texts[change.subject].split("\n") for side in (old, new))
                for line in list(difflib.unified_diff(was, now, n=2, lineterm=""))[2:]:
                    print(f"    {line}")


def _read(server: Server, wheel: Path | None) -> tuple[Version, Surface]:
    with tempfile.TemporaryDirectory() as folder:
        if wheel is None:
            source = Source.installed(server.package)
        elif not zipfile.is_zipfile(wheel):
            raise InvalidArgumentError(f"{wheel} is not a wheel")
        else:
            with zipfile.ZipFile(wheel) as files:
                files.extractall(folder, [n for n in files.namelist() if n.endswith(".py")])
            source = Source(Path(folder, server.package))
        return source.version, surface_of(server, source)
