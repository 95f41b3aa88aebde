"""The command `hiradix replay`: its flags, and the loop over a trace."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.options import Eviction
from hiradix._base.units import parse_size
from hiradix._cli.replay.report import show, title
from hiradix._cli.replay.setting import CacheFlags
from hiradix._cli.replay.sweep import HOST_RATIO, SweepFlags
from hiradix.replay import FORMATS, Fleet, Setting, Trace, TraceError
from hiradix.replay import _layouts as layouts
from hiradix.replay._plot import plot_sweep, require_plottable
from hiradix.replay._recorded_setting import RecordedSetting, recorded_setting
from hiradix.replay._routing import ROUTES
from hiradix.replay._setting import CHUNK

_JSON_HELP = 'Print JSON: one result, or {"sweep": results} with --sweep or a repeated flag.'


def _option(panel: str, text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **more)


def _count(panel: str, text: str) -> Any:
    return _option(panel, text, min=1, max=1 << 31, metavar="N")


def replay(
    traces: Annotated[
        list[str],
        typer.Argument(
            metavar="TRACE", help="Files (plain, .gz or .xz), a folder, or - for standard input."
        ),
    ],
    format: Annotated[
        str | None,
        _option("Trace", f"One of {', '.join(FORMATS)}. Default: that of the first record."),
    ] = None,
    tokenizer: Annotated[
        str | None, _option("Trace", "For text. Default: --model's.", metavar="NAME|PATH")
    ] = None,
    block_size: Annotated[
        int | None, _count("Trace", "Tokens for each hash id. Inferred where the file settles it.")
    ] = None,
    limit: Annotated[int | None, _count("Trace", "Replay only the first N requests.")] = None,
    model: Annotated[
        str | None, _option("Model", "A transformers model or its config.", metavar="NAME|PATH")
    ] = None,
    kv_dtype: Annotated[
        str | None, _option("Model", "With --model, such as float8_e4m3fn. Default: the config's.")
    ] = None,
    layers: Annotated[
        str | None, _option("Model", "Layer counts. Default: 1:5.", metavar="FULL:SWA")
    ] = None,
    window: Annotated[int | None, _count("Model", f"Default: {layouts.WINDOW}.")] = None,
    layer_bytes: Annotated[
        int | None, _count("Model", f"A token's KV in one layer. Default: {layouts.LAYER_BYTES}.")
    ] = None,
    page_size: Annotated[
        int | None, _count("Cache", f"Tokens in a page. Default: {layouts.PAGE_SIZE}.")
    ] = None,
    chunk: Annotated[
        int | None, _count("Cache", f"The most tokens in a prefill step. Default: {CHUNK}.")
    ] = None,
    device_memory: Annotated[
        str | None, _option("Cache", "All device pools, such as 20GiB.", metavar="SIZE")
    ] = None,
    device_full: Annotated[
        int | None, _count("Cache", f"FULL tokens on the device. Default: {layouts.FULL_TOKENS}.")
    ] = None,
    device_swa: Annotated[
        int | None, _count("Cache", "SWA tokens on the device. Default: a quarter of FULL's.")
    ] = None,
    device_states: Annotated[
        int | None,
        _count("Cache", "Recurrent states on the device. Default: one for 4,096 FULL tokens."),
    ] = None,
    host: Annotated[
        list[str] | None, _option("Cache", "Such as 512GiB. Repeatable.", metavar="SIZE")
    ] = None,
    host_ratio: Annotated[
        list[float] | None,
        _option("Cache", f"Host bytes over device bytes. Repeatable. Default: {HOST_RATIO}."),
    ] = None,
    pack: Annotated[bool | None, _option("Cache", "Pack KV on the host. Default: no.")] = None,
    eviction: Annotated[
        Eviction | None, _option("Cache", "The order of eviction. Default: learned.")
    ] = None,
    replicas: Annotated[int, _count("Fleet", "So many equal caches.")] = 1,
    route: Annotated[
        list[str] | None,
        _option(
            "Fleet",
            f"One of {', '.join(ROUTES)}. Repeatable. Default: {ROUTES[0]}.",
            metavar="NAME",
        ),
    ] = None,
    storage: Annotated[
        list[str] | None,
        _option(
            "Fleet", "A tier that all replicas share, such as 4TiB. Repeatable.", metavar="SIZE"
        ),
    ] = None,
    sweep: Annotated[
        bool,
        typer.Option("--sweep", help="Compare host ratios from 0 to 16, routers, and no storage."),
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the sweep: .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False,
) -> None:
    """Run a request trace through the real cache, moving no bytes, and count the hits.

    A recorded trace brings its own defaults for the model and the cache.
    """
    cache = CacheFlags(
        model=model,
        kv_dtype=kv_dtype,
        layers=layers,
        window=window,
        layer_bytes=layer_bytes,
        page_size=page_size,
        chunk=chunk,
        device_memory=device_memory,
        device_full=device_full,
        device_swa=device_swa,
        device_states=device_states,
        pack=pack,
        eviction=eviction,
    )
    varied = SweepFlags(
        hosts=[parse_size(size, "--host") for size in host or []],
        ratios=host_ratio or [],
        replicas=replicas,
        routes=route or [],
        storages=[parse_size(size, "--storage") for size in storage or []],
        sweep=sweep,
    )
    tokenizer = model if tokenizer is None else tokenizer
    read = partial(Trace, traces, block_size=block_size, format=format, tokenizer=tokenizer)

    def plan(recorded: RecordedSetting | None) -> tuple[Setting, list[Fleet]]:
        fleets = varied.fleets(setting := cache.setting(recorded), recorded)
        if plot is not None and len(fleets) < 2:
            raise InvalidArgumentError(
                "--plot needs --sweep, or more than one host size, route or storage size"
            )
        return setting, fleets

    if plot is not None:
        require_plottable(plot)
    # Bad flags are refused before a long read, unless a recording might make them good.
    try:
        plan(None)
    except InvalidArgumentError:
        if not _may_be_recorded(traces, read):
            raise

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        advance = partial(bar.advance, task := bar.add_task("reading", total=None))
        with read(limit=limit, progress=advance) as trace:
            setting, fleets = plan(recorded := _recorded(trace, page_size))
            bar.reset(task, total=len(trace) * len(fleets), description="replaying")
            reports = []
            while fleets:  # A fleet's memory is freed as soon as it has been replayed.
                reports.append(_run(trace, fleets.pop(0), advance))
    for warning in trace.warnings:
        print(f"hiradix: {warning}", file=sys.stderr)
    server = recorded.server if recorded and not cache.names_a_model else None
    heading = title(trace.name, model, server, setting, replicas)
    if as_json:
        print(json.dumps({"sweep": reports} if varied.several else reports[0], indent=2))
    else:
        show(reports, heading)
    if plot is not None:
        plot_sweep(reports, heading, plot)


def _may_be_recorded(paths: Sequence[str], read: Callable[..., Trace]) -> bool:
    if any(
        p == "-" or (os.path.exists(p) and not (os.path.isfile(p) or os.path.isdir(p)))
        for p in paths
    ):
        return True  # A pipe can be read only once.
    with suppress(InvalidArgumentError), read(limit=1, tokenizer=None) as trace:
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
