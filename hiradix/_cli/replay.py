"""`hiradix replay`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from hiradix._cli.replay_report import show, title
from hiradix._errors import InvalidArgumentError
from hiradix._layout import Layout
from hiradix._store.sizing import pages_for_memory
from hiradix._units import parse_size
from hiradix.replay import Replayer, Setting, Trace
from hiradix.replay import _layouts as layouts
from hiradix.replay._plot import plot_sweep, require_plottable
from hiradix.replay._run import CHUNK

_HOST_RATIO = 4
_SWEEP_RATIOS = (0, 0.5, 1, 2, 4, 8, 16)


def _option(panel: str, text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **more)


def _count(panel: str, text: str) -> Any:
    return _option(panel, text, min=1, max=1 << 31, metavar="N")


def replay(
    trace: Annotated[Path, typer.Argument(help="Mooncake-format JSON Lines: plain, .gz or .xz.")],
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
    page_size: Annotated[int, _count("Cache", "Tokens in a page.")] = layouts.PAGE_SIZE,
    chunk: Annotated[int, _count("Cache", "The most tokens in a prefill step.")] = CHUNK,
    device: Annotated[
        str | None, _option("Cache", "All device pools, such as 20GiB.", metavar="SIZE")
    ] = None,
    device_full: Annotated[
        int | None, _count("Cache", f"FULL tokens on the device. Default: {layouts.FULL_TOKENS}.")
    ] = None,
    device_swa: Annotated[
        int | None, _count("Cache", "SWA tokens on the device. Default: a quarter of FULL's.")
    ] = None,
    host: Annotated[
        list[str] | None, _option("Cache", "Such as 512GiB. Repeatable.", metavar="SIZE")
    ] = None,
    host_ratio: Annotated[
        list[float] | None,
        _option("Cache", f"Host bytes over device bytes. Repeatable. Default: {_HOST_RATIO}."),
    ] = None,
    pack: Annotated[
        bool, typer.Option("--pack", help="Pack bf16 on the host.", rich_help_panel="Cache")
    ] = False,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Also replay host ratios from 0 to 16.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the sweep: .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Run a request trace through the real cache, moving no bytes, and count the hits."""
    _exclusive("--model", model, layers=layers, window=window, layer_bytes=layer_bytes)
    _exclusive("--device", device, device_full=device_full, device_swa=device_swa)
    if model is not None:
        layout = _model_layout(model, page_size, kv_dtype)
    elif kv_dtype is not None:
        raise InvalidArgumentError("--kv-dtype needs --model; without one, use --layer-bytes")
    else:
        layout = layouts.uniform_layout(
            "1:5" if layers is None else layers,
            window or layouts.WINDOW,
            page_size,
            layer_bytes or layouts.LAYER_BYTES,
        )
    if device is None:
        pages = layouts.device_pages(layout, device_full, device_swa)
    else:
        pages = pages_for_memory(layout, parse_size(device, "--device"))
    settings = _hosts(
        Setting(layout, pages, chunk=chunk, pack=pack), host or [], host_ratio or [], sweep
    )
    if plot is not None:
        if len(settings) < 2:
            raise InvalidArgumentError("--plot needs --sweep, or more than one host size")
        require_plottable(plot)

    reports = _run(trace, block_size, limit, settings)
    heading = title(trace.name, model, settings[0])
    if as_json:
        print(json.dumps({"sweep": reports} if len(reports) > 1 else reports[0], indent=2))
    else:
        show(reports, heading)
    if plot is not None:
        plot_sweep(reports, heading, plot)


def _exclusive(flag: str, value: object, **others: object) -> None:
    for name, other in others.items():
        if value is not None and other is not None:
            raise InvalidArgumentError(f"give {flag} or --{name.replace('_', '-')}, not both")


def _model_layout(model: str, page_size: int, dtype: str | None) -> Layout:
    from hiradix.integrations.transformers import layout_from_config

    # isort: split
    from transformers import AutoConfig  # Second, as the import above explains a missing extra.

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # A bad config raises whatever the code that reads it meets.
        cause = " ".join(str(error).split())
        raise InvalidArgumentError(f"--model {model!r} has no usable config: {cause}") from None
    return layout_from_config(config, page_size=page_size, dtype=dtype)


def _hosts(base: Setting, sizes: list[str], ratios: list[float], sweep: bool) -> list[Setting]:
    if sweep:
        ratios = [*ratios, *_SWEEP_RATIOS]
    settings = [replace(base, host_bytes=parse_size(size, "--host")) for size in sizes]
    settings += map(base.with_host_ratio, ratios if ratios or sizes else [_HOST_RATIO])
    by_size = {setting.host_bytes: setting for setting in settings}
    return [by_size[size] for size in sorted(by_size)]


def _run(
    path: Path, block_size: int | None, limit: int | None, settings: Sequence[Setting]
) -> list[dict[str, Any]]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    reports = []
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task("reading", total=None)
        with Trace(path, block_size, limit, lambda: bar.advance(task)) as trace:
            bar.reset(task, total=len(trace) * len(settings), description="replaying")
            for setting in settings:
                replayer = Replayer(setting)
                for prompt in trace:
                    replayer.serve(prompt)
                    bar.advance(task)
                reports.append(replayer.finish() | {"block_size": trace.block_size})
    if trace.first_unordered is not None:
        print(
            f"hiradix: the timestamp of line {trace.first_unordered} goes back in time; "
            "requests are replayed in the file's order",
            file=sys.stderr,
        )
    return reports
