"""`hiradix replay`."""

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from hiradix._cli.replay_report import show, title
from hiradix._errors import InvalidArgumentError
from hiradix._format import require_host_page
from hiradix._layout import Layout
from hiradix._units import format_size, parse_size
from hiradix.replay import Replayer, Setting, Trace
from hiradix.replay import _layouts as layouts
from hiradix.replay._plot import plot_sweep, require_plottable
from hiradix.replay._run import CHUNK, MAX_HOST_BYTES

_HOST_RATIO = 4
_SWEEP_RATIOS = (0, 0.5, 1, 2, 4, 8, 16)
_JSON_HELP = 'Print JSON: one result, or {"sweep": results} with --sweep or several host flags.'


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
    page_size: Annotated[
        int | None, _count("Cache", f"Tokens in a page. Default: {layouts.PAGE_SIZE}.")
    ] = None,
    chunk: Annotated[int, _count("Cache", "The most tokens in a prefill step.")] = CHUNK,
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
        _option("Cache", f"Host bytes over device bytes. Repeatable. Default: {_HOST_RATIO}."),
    ] = None,
    pack: Annotated[
        bool, typer.Option("--pack", help="Pack KV on the host.", rich_help_panel="Cache")
    ] = False,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Also replay host ratios from 0 to 16.")
    ] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the sweep: .png, .svg or .pdf.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False,
) -> None:
    """Run a request trace through the real cache, moving no bytes, and count the hits."""
    _exclusive("--model", model, layers=layers, window=window, layer_bytes=layer_bytes)
    _exclusive("--device-memory", device_memory, device_full=device_full, device_swa=device_swa)
    if model is not None:
        layout = _model_layout(model, page_size, kv_dtype)
    elif kv_dtype is not None:
        raise InvalidArgumentError("--kv-dtype needs --model; without one, use --layer-bytes")
    else:
        layout = layouts.uniform_layout(
            *_layer_counts("1:5" if layers is None else layers),
            window=window or layouts.WINDOW,
            page_size=page_size or layouts.PAGE_SIZE,
            layer_bytes=layer_bytes or layouts.LAYER_BYTES,
        )
    tokens = _device_tokens(layout, device_full, device_swa) if device_memory is None else None
    with _as_flags(
        device_memory="--device-memory",
        device_tokens="--device-full or --device-swa",
        device_states="--device-states",
    ):
        base = Setting(
            layout,
            device_memory=device_memory,
            device_tokens=tokens,
            device_states=device_states,
            chunk=chunk,
            pack=pack,
        )
    sizes, ratios = host or [], host_ratio or []
    settings = _hosts(base, sizes, ratios, sweep)
    if plot is not None:
        if len(settings) < 2:
            raise InvalidArgumentError("--plot needs --sweep, or more than one host size")
        require_plottable(plot)

    reports = _run(trace, block_size, limit, settings)
    heading = title(trace.name, model, settings[0])
    if as_json:
        # The flags alone decide the shape, even if they name one size twice.
        several = sweep or len(sizes) + len(ratios) > 1
        print(json.dumps({"sweep": reports} if several else reports[0], indent=2))
    else:
        show(reports, heading)
    if plot is not None:
        plot_sweep(reports, heading, plot)


def _exclusive(flag: str, value: object, **others: object) -> None:
    for name, other in others.items():
        if value is not None and other is not None:
            raise InvalidArgumentError(f"give {flag} or --{name.replace('_', '-')}, not both")


@contextmanager
def _as_flags(**flags: str) -> Iterator[None]:
    """An error that starts with an argument's name gets the flag's name in its place."""
    try:
        yield
    except InvalidArgumentError as error:
        name, _, rest = str(error).partition(" ")
        if name not in flags:
            raise
        raise InvalidArgumentError(f"{flags[name]} {rest}") from None


def _layer_counts(layers: str) -> tuple[int, int]:
    counts = re.fullmatch(r"\s*(\d{1,3})\s*:\s*(\d{1,3})\s*", layers, re.ASCII)
    if counts is None or not any(map(int, counts.groups())):
        raise InvalidArgumentError(
            f"--layers must be FULL:SWA such as 1:5, with 1 to 999 of either, got {layers!r}"
        )
    return int(counts[1]), int(counts[2])


def _device_tokens(layout: Layout, full: int | None, swa: int | None) -> dict[str, int]:
    full = full or layouts.FULL_TOKENS
    swa = swa or max(1, full // 4)
    paged = [c for c in layout.components if c.buffers and not c.state]
    return {c.name: full if c.window is None else swa for c in paged}


def _model_layout(model: str, page_size: int | None, dtype: str | None) -> Layout:
    # transformers takes a path that is not there for a name on the hub, and finds fault with that.
    is_path = model.startswith(("/", ".", "~")) or model.endswith(("/", ".json"))
    if (is_path or model.count("/") > 1 or os.path.exists(model)) and not (
        os.path.isfile(model) or os.path.isfile(os.path.join(model, "config.json"))
    ):
        raise InvalidArgumentError(
            f"--model {model!r} is neither a folder with a config.json nor such a file"
        )

    from hiradix.integrations.transformers import layout_from_config

    # isort: split
    from transformers import AutoConfig  # Second, as the import above explains a missing extra.

    try:
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # A bad config raises whatever the code that reads it meets.
        cause = " ".join(str(error).split())
        raise InvalidArgumentError(f"--model {model!r} has no usable config: {cause}") from None
    if config.model_type != "deepseek_v4":
        return layout_from_config(config, page_size=page_size or layouts.PAGE_SIZE, dtype=dtype)
    if dtype is not None or page_size not in (None, layouts.V4_PAGE_SIZE):
        raise InvalidArgumentError(
            f"DeepSeek-V4 has pages of {layouts.V4_PAGE_SIZE} tokens in a format of its own: drop "
            "--page-size and --kv-dtype"
        )
    return layouts.deepseek_v4_layout(config)


def _hosts(base: Setting, sizes: list[str], ratios: list[float], sweep: bool) -> list[Setting]:
    """One setting for each distinct size, smallest first."""
    by_size = {}
    for size in sizes:
        with _as_flags(host_memory="--host"):
            by_size[parse_size(size, "--host")] = replace(base, host_memory=size)
    built_in = _SWEEP_RATIOS if sweep else () if sizes or ratios else (_HOST_RATIO,)
    for ratio in (*ratios, *built_in):
        if not 0 <= ratio <= MAX_HOST_BYTES:
            raise InvalidArgumentError(f"--host-ratio must be finite and not negative, got {ratio}")
        host = int(ratio * base.device_bytes)
        if ratio and not _holds_a_page(base.layout, host):
            if ratio in ratios:
                raise InvalidArgumentError(
                    f"--host-ratio {ratio:g} gives a host of {format_size(host)}, which holds no "
                    "page. Give more, or 0 for no host."
                )
            host = 0  # The user did not name this size, so it is no mistake of theirs.
        with _as_flags(host_memory=f"--host-ratio {ratio:g}"):
            by_size[host] = replace(base, host_memory=host)
    return [by_size[size] for size in sorted(by_size)]


def _holds_a_page(layout: Layout, host: int) -> bool:
    try:
        require_host_page(layout, host)
    except InvalidArgumentError:
        return False
    return True


def _run(
    path: Path, block_size: int | None, limit: int | None, settings: Sequence[Setting]
) -> list[dict[str, Any]]:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    reports = []
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task("reading", total=None)
        with Trace(
            path, block_size=block_size, limit=limit, progress=lambda: bar.advance(task)
        ) as trace:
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
