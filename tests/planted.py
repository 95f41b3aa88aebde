"""A new release of an installed server, made of links to its files and a few edited ones."""

import json
import os
import re
import shutil
import subprocess
import sys

from hiradix.integrations._releases.release import Release
from hiradix.integrations._releases.source import Source
from hiradix.integrations._releases.surface import surface_of


class Planted:
    def __init__(self, server, folder, version):
        self.server, self.folder, self.root = server, folder, folder / server.package
        installed = Source.installed(server.package)
        shutil.copytree(installed.root, self.root, copy_function=os.symlink)
        self.edit("_version.py", re.escape(f"'{installed.version}'"), f"'{version}'")
        self.checks = folder / "checks"

    def edit(self, files, pattern, replacement):
        edited = 0
        for path in self.root.glob(files):
            text, count = re.subn(pattern, replacement, path.read_text())
            if count:
                path.unlink()  # Or the installed file would change.
                path.write_text(text)
                edited += 1
        assert edited, f"{pattern} is not in {files}"
        return self

    def env(self, paths=""):
        paths = filter(None, [str(self.folder), paths, os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths), "HIRADIX_CHECKS": str(self.checks)}

    def doctor(self, *arguments, paths="", **env):
        return doctor(self.server, *arguments, **env, **self.env(paths), TMPDIR=str(self.folder))


def doctor(server, *arguments, **env):
    """The report of the manual's command, with what each topic has `found`."""
    command = [sys.executable, "-m", "hiradix", "doctor", "--server", server.package, "--json"]
    ended = subprocess.run(
        [*command, "--timeout", "500", *map(str, arguments)],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert ended.stdout, ended.stderr
    report = json.loads(ended.stdout)
    assert ended.returncode == (not report["passed"])
    assert f"Comparing {server.name}" in ended.stderr
    found = {one["name"]: f"{one['found']} {one['fix'] or ''}" for one in report["findings"]}
    return report | {"found": found}


def require_fresh_record(server):
    """`make surfaces` writes the record again, after hiradix has begun to use something new."""
    source = Source.installed(server.package)
    release, surface = Release(server, source.version), surface_of(server, source)
    assert release.is_supported
    assert vars(release.known) == vars(surface) | {"texts": {}}
    assert set(server.objects.split()) - surface.names.keys() == set()
    assert set(server.patches.split()) - surface.hooks.keys() == set()
    assert [r for r in server.rules.split() if not any(r in name for name in surface.rules)] == []
    return surface


def undeclared_capabilities(surface, ours):
    questions = "(supports|requires|requests|only|can|probes)_|.*_(enabled|owned|hints)$"
    declared = {
        name for kind in ours.__mro__ if "hiradix" in kind.__module__ for name in vars(kind)
    }
    asked = {name for name in surface.defaults if re.match(questions, name)}
    assert len(asked) > 5
    return asked - declared
