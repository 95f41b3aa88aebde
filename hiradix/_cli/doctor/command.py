"""The options of `hiradix doctor`, and its output."""

import json
import signal
from dataclasses import asdict
from typing import Annotated

import typer
from rich.console import Console

from hiradix._base.errors import InvalidArgumentError
from hiradix._cli.doctor.diagnosis import Diagnosis, diagnosis_table
from hiradix._cli.doctor.machine import PATHS, examine_machine, examine_storage
from hiradix._cli.doctor.server import ServerCheck
from hiradix._cli.servers import SERVERS, ServerName


def doctor(
    flags: Annotated[
        list[str] | None,
        typer.Argument(metavar="[-- FLAGS]", help="Flags for the server.", show_default=False),
    ] = None,
    storage: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Also write to this folder or store, and read it back."),
    ] = None,
    server: Annotated[
        ServerName | None,
        typer.Option(help="Check the installed server, by its source and with real requests."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Serve this model for that, instead of two tiny ones.")
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="The longest life of each server.")
    ] = 1800,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say what this machine has and lacks, or whether a release of SGLang or vLLM works."""
    if server is None and (flags or model is not None):
        raise InvalidArgumentError("--model and a server's flags need --server sglang or vllm")
    decisive = [] if storage is None else examine_storage(storage)
    result: dict[str, object]
    if server is None:
        path, findings = examine_machine()
        findings, result = findings + decisive, {"path": path}
        last = Diagnosis("Path", PATHS[path])
    else:
        for ending in (signal.SIGTERM, signal.SIGHUP):  # Then the server is stopped too.
            signal.signal(ending, signal.default_int_handler)
        check = ServerCheck(SERVERS[server], flags or [], timeout)
        passed = check.run(model)
        findings = decisive = check.findings + decisive
        changes = [change._asdict() for change in check.changes]
        release = {"server": server.value, "version": str(check.release.version)}
        result = {**release, "passed": passed, "changes": changes}
        last = Diagnosis("Result", check.verdict)
    if as_json:
        print(json.dumps({**result, "findings": list(map(asdict, findings))}, indent=2))
    else:
        table = diagnosis_table([*findings, last])
        table.rows[-1].style = "bold"
        Console().print(table)
    if any(finding.fix for finding in decisive):
        raise typer.Exit(1)
