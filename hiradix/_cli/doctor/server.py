"""Checks the installed server: first its surface, and then real requests."""

from __future__ import annotations

import shutil
import tempfile
from pathlib import Path

from rich.console import Console

from hiradix._base.errors import InvalidArgumentError
from hiradix._cli.doctor.comparison import compare_with_recomputation
from hiradix._cli.doctor.diagnosis import Diagnosis
from hiradix._cli.doctor.given_options import given_options
from hiradix._cli.doctor.served import SERVED, TrialError
from hiradix._cli.doctor.tiny_models import TINY_MODELS, save_tiny_model
from hiradix.integrations._releases import trial
from hiradix.integrations._releases.changes import CODE, TOPICS, changes
from hiradix.integrations._releases.release import Release
from hiradix.integrations._releases.server import Server
from hiradix.integrations._releases.source import Source
from hiradix.integrations._releases.surface import surface_of

_LISTED = 6


class ServerCheck:
    """Each server that it starts gets the user's `flags`, and lives at most `timeout` seconds."""

    def __init__(self, server: Server, flags: list[str], timeout: int) -> None:
        self._flags, self._timeout = flags, timeout
        self._console = Console(stderr=True, markup=False, highlight=False)
        source = Source.installed(server.package)
        self.release = release = Release(server, source.version)
        known = release.known
        self._say(f"Comparing {release} with what hiradix uses of {release.nearest}")
        surface = surface_of(server, source)
        self.changes = changes(server, known, surface)
        self._new_flags = set(surface.flags) - set(known.flags)
        self.findings: list[Diagnosis] = []
        self.verdict = f"{release} has failed."
        self._chosen: set[str] = set()
        """The settings of unknown options that the servers have chosen by themselves."""

    def run(self, model: str | None) -> bool:
        """Return whether the check has passed, and let an untested release start if it has."""
        self.findings += map(self._judge, TOPICS)
        if any(change.breaks for change in self.changes):
            self._revoke()
            return False
        for name in TINY_MODELS if model is None else ["Model"]:
            self.findings.append(finding := self._try(name, model))
            if finding.fix:
                return False
        self.verdict = f"{self.release} has passed."
        if not self.release.is_supported:
            self._record_pass()
        return True

    def _judge(self, topic: str) -> Diagnosis:
        ours, nearest = [c for c in self.changes if c.topic == topic], self.release.nearest
        server = self.release.server
        if broken := [str(change) for change in ours if change.breaks]:
            fix = f"install {server.package}=={nearest}, or a hiradix that supports this release"
            return Diagnosis(topic, "\n".join(broken), fix)
        if len(ours) > _LISTED:
            command = f"`hiradix changes {server.package}`"
            return Diagnosis(topic, f"{len(ours)} changes since {nearest}, which {command} lists")
        return Diagnosis(topic, "\n".join(map(str, ours)) or f"as in {nearest}")

    def _try(self, name: str, model: str | None) -> Diagnosis:
        def progress(step: str) -> None:
            self._say(f"{name}: {step}")

        folder, started = Path(tempfile.mkdtemp(prefix="hiradix-doctor-")), False
        try:
            if is_tiny := model is None:
                progress("making random weights")
                model = str(save_tiny_model(name, folder / "model"))
            assert model is not None
            progress(f"starting the server, which logs to {folder / 'log'}")
            kind = SERVED[self.release.server.package]
            with kind(model, self._flags, folder, self._timeout, is_tiny=is_tiny) as served:
                with self._console.status("waiting for the server"):
                    served.wait_until_ready()
                self._take_settings(folder)
                started = True
                found = compare_with_recomputation(served, progress)
        except TrialError as error:
            shutil.rmtree(folder / "model", ignore_errors=True)
            if started:  # A server that did not start may only have lacked memory or a flag.
                self._revoke()
            return Diagnosis(name, str(error), self._advice(folder))
        shutil.rmtree(folder)
        return Diagnosis(name, found)

    def _take_settings(self, folder: Path) -> None:
        """Refuse the unknown options that the user has set, and keep the server's own choices."""
        lines = {line for report in trial.reports(folder, "settings") for line in report}
        changed = {line.split()[0] for line in lines}
        if given := given_options(self._flags, changed, self._new_flags, self.release.known):
            raise TrialError(f"hiradix has not seen {', '.join(given)}, which must stay unset")
        self._chosen |= lines

    def _advice(self, folder: Path) -> str:
        advice = f"read the server's log, {folder / 'log'}"
        suspects = [change.subject for change in self.changes if change.topic == CODE]
        called = self.release.known.names
        if suspects := sorted(suspects, key=lambda path: path not in called):  # Likeliest first.
            more = f" and {len(suspects) - _LISTED} more" if len(suspects) > _LISTED else ""
            changed = ", ".join(suspects[:_LISTED]) + more
            advice += f". Since {self.release.nearest} this code has changed: {changed}"
        return advice

    def _record_pass(self) -> None:
        file = self.release.pass_file
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with file.open("a") as lines:
                lines.writelines(f"{line}\n" for line in sorted(self._chosen))
        except OSError as error:
            raise InvalidArgumentError(
                f"{self.release} has passed, but that cannot be recorded: {error}. Set "
                "HIRADIX_CHECKS to a folder that you can write to."
            ) from None
        self.verdict += f" It now starts, with the canary on, wherever it finds {file}."

    def _revoke(self) -> None:
        if self.release.pass_file.is_file():
            self.release.pass_file.unlink()

    def _say(self, text: str) -> None:
        self._console.print(text, style="dim", soft_wrap=True)
