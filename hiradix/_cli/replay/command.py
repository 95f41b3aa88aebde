"""The command `hiradix replay`: it reads a trace, and runs it through each fleet."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from hiradix._base.errors import InvalidArgumentError
from hiradix._cli.display import progress_bar
from hiradix._cli.replay.flags import Flags
from hiradix._cli.replay.plot import plot_sweep, require_plottable
from hiradix._cli.replay.report import show, title
from hiradix._cli.replay.setting import read_config, setting_for
from hiradix._cli.replay.sweep import fleets_for
from hiradix.replay import Fleet, Setting, Trace, TraceError
from hiradix.replay._recorded_setting import RecordedSetting, recorded_setting


@wraps(Flags, assigned=(), updated=())  # So typer takes the fields of `Flags` for the parameters.
def replay(**given: Any) -> None:
    """Run a request trace through the real cache, moving no bytes, and count the hits.

    A recorded trace brings its own defaults for the model and the cache.
    """
    flags = Flags(**given)
    config = None if flags.model is None else read_config(flags.model)
    read = partial(Trace, flags.traces, block_size=flags.block_size, format=flags.format)

    def plan(recorded: RecordedSetting | None) -> tuple[Setting, list[Fleet]]:
        fleets = fleets_for(flags, setting := setting_for(flags, config, recorded), recorded)
        if flags.plot is not None and len(fleets) < 2:
            raise InvalidArgumentError(
                "--plot needs --sweep, or more than one host size, route or storage size"
            )
        return setting, fleets

    if flags.plot is not None:
        require_plottable(flags.plot)
    # Bad flags are refused before a long read, unless a recording might make them good.
    try:
        plan(None)
    except InvalidArgumentError:
        if not _may_be_recorded(flags.traces, read):
            raise

    tokenizer = flags.model if flags.tokenizer is None else flags.tokenizer
    with progress_bar() as bar:
        advance = partial(bar.advance, task := bar.add_task("reading", total=None))
        with read(limit=flags.limit, progress=advance, tokenizer=tokenizer) as trace:
            setting, fleets = plan(recorded := _recorded(trace, flags.page_size))
            bar.reset(task, total=len(trace) * len(fleets), description="replaying")
            reports = []
            while fleets:  # A fleet's memory is freed as soon as it has been replayed.
                reports.append(_run(trace, fleets.pop(0), advance))
    for warning in trace.warnings:
        print(f"hiradix: {warning}", file=sys.stderr)
    server = recorded.server if recorded and not flags.names_a_model else None
    heading = title(trace.name, flags.model, server, setting, flags.replicas)
    if flags.as_json:
        print(json.dumps({"sweep": reports} if flags.several else reports[0], indent=2))
    else:
        show(reports, heading)
    if flags.plot is not None:
        plot_sweep(reports, heading, flags.plot)


def _may_be_recorded(paths: Sequence[str], read: Callable[..., Trace]) -> bool:
    for p in paths:
        if p == "-" or (os.path.exists(p) and not (os.path.isfile(p) or os.path.isdir(p))):
            return True  # A pipe can be read only once.
    with suppress(InvalidArgumentError), read(limit=1) as trace:
        return trace.header is not None
    return False


def _recorded(trace: Trace, page_size: int | None) -> RecordedSetting | None:
    try:
        return None if trace.header is None else recorded_setting(trace.header, page_size)
    except ValueError as error:
        raise TraceError(trace.path, None, f"its header cannot be used: {error}") from None


def _run(trace: Trace, fleet: Fleet, progress: Callable[[], None]) -> dict[str, Any]:
    for entry in trace.entries(waiting=True):
        if entry.flush:
            fleet.flush()
        if entry.waiting:
            fleet.expect(entry.prompt, entry.namespace, answer=entry.answer)
            continue
        fleet.serve(
            entry.prompt,
            entry.namespace,
            answer=entry.answer,
            priority=entry.priority,
            keep=entry.keep,
            overlap=entry.overlap,
        )
        progress()
    return fleet.finish() | {"block_size": trace.block_size, "format": trace.format}
