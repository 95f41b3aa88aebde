"""The flags of `hiradix replay`. One that a recorded trace can stand in for defaults to None."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.options import Eviction
from hiradix._base.units import parse_size
from hiradix.replay import FORMATS
from hiradix.replay import _layouts as layouts
from hiradix.replay._routing import ROUTES
from hiradix.replay._setting import CHUNK

HOST_RATIO = 4
_JSON_HELP = 'Print JSON: one result, or {"sweep": results} with --sweep or a repeated flag.'


def _option(panel: str, text: str, **more: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **more)


def _count(panel: str, text: str) -> Any:
    return _option(panel, text, min=1, max=1 << 31, metavar="N")


@dataclass
class Flags:
    traces: Annotated[
        list[str],
        typer.Argument(
            metavar="TRACE", help="Files (plain, .gz or .xz), a folder, or - for standard input."
        ),
    ]
    format: Annotated[
        str | None,
        _option("Trace", f"One of {', '.join(FORMATS)}. Default: that of the first record."),
    ] = None
    tokenizer: Annotated[
        str | None, _option("Trace", "For text. Default: --model's.", metavar="NAME|PATH")
    ] = None
    block_size: Annotated[
        int | None, _count("Trace", "Tokens for each hash id. Inferred where the file settles it.")
    ] = None
    limit: Annotated[int | None, _count("Trace", "Replay only the first N requests.")] = None
    model: Annotated[
        str | None, _option("Model", "A transformers model or its config.", metavar="NAME|PATH")
    ] = None
    kv_dtype: Annotated[
        str | None, _option("Model", "With --model, such as float8_e4m3fn. Default: the config's.")
    ] = None
    layers: Annotated[
        str | None, _option("Model", "Layer counts. Default: 1:5.", metavar="FULL:SWA")
    ] = None
    window: Annotated[int | None, _count("Model", f"Default: {layouts.WINDOW}.")] = None
    layer_bytes: Annotated[
        int | None, _count("Model", f"A token's KV in one layer. Default: {layouts.LAYER_BYTES}.")
    ] = None
    page_size: Annotated[
        int | None, _count("Cache", f"Tokens in a page. Default: {layouts.PAGE_SIZE}.")
    ] = None
    chunk: Annotated[
        int | None, _count("Cache", f"The most tokens in a prefill step. Default: {CHUNK}.")
    ] = None
    device_memory: Annotated[
        str | None, _option("Cache", "All device pools, such as 20GiB.", metavar="SIZE")
    ] = None
    device_full: Annotated[
        int | None, _count("Cache", f"FULL tokens on the device. Default: {layouts.FULL_TOKENS}.")
    ] = None
    device_swa: Annotated[
        int | None, _count("Cache", "SWA tokens on the device. Default: a quarter of FULL's.")
    ] = None
    device_states: Annotated[
        int | None,
        _count("Cache", "Recurrent states on the device. Default: one for 4,096 FULL tokens."),
    ] = None
    host: Annotated[
        list[str] | None, _option("Cache", "Such as 512GiB. Repeatable.", metavar="SIZE")
    ] = None
    host_ratio: Annotated[
        list[float] | None,
        _option("Cache", f"Host bytes over device bytes. Repeatable. Default: {HOST_RATIO}."),
    ] = None
    pack: Annotated[bool | None, _option("Cache", "Pack KV on the host. Default: no.")] = None
    eviction: Annotated[
        Eviction | None, _option("Cache", "The order of eviction. Default: learned.")
    ] = None
    replicas: Annotated[int, _count("Fleet", "So many equal caches.")] = 1
    route: Annotated[
        list[str] | None,
        _option(
            "Fleet",
            f"One of {', '.join(ROUTES)}. Repeatable. Default: {ROUTES[0]}.",
            metavar="NAME",
        ),
    ] = None
    storage: Annotated[
        list[str] | None,
        _option(
            "Fleet", "A tier that all replicas share, such as 4TiB. Repeatable.", metavar="SIZE"
        ),
    ] = None
    sweep: Annotated[
        bool,
        typer.Option("--sweep", help="Compare host ratios from 0 to 16, routers, and no storage."),
    ] = False
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the sweep: .png, .svg or .pdf.")
    ] = None
    as_json: Annotated[bool, typer.Option("--json", help=_JSON_HELP)] = False

    def __post_init__(self) -> None:
        self.host_bytes = [parse_size(size, "--host") for size in self.host or ()]
        self.storage_bytes = [parse_size(size, "--storage") for size in self.storage or ()]
        self._exclusive("model", "layers", "window", "layer_bytes")
        self._exclusive("device_memory", "device_full", "device_swa")
        if self.model is None and self.kv_dtype is not None:
            raise InvalidArgumentError("--kv-dtype needs --model; without one, use --layer-bytes")
        if self.replicas == 1 and len(set(self.route or ())) > 1:
            raise InvalidArgumentError("several --route need --replicas, as one leaves no choice")

    @property
    def names_a_model(self) -> bool:
        return self.model is not None or self.layers is not None

    @property
    def several(self) -> bool:
        """Whether the JSON is a list. The flags alone decide, even if they name one size twice."""
        hosts = len(self.host_bytes) + len(self.host_ratio or ())
        return self.sweep or max(hosts, len(self.route or ()), len(self.storage_bytes)) > 1

    def _exclusive(self, flag: str, *others: str) -> None:
        for other in others:
            if getattr(self, flag) is not None and getattr(self, other) is not None:
                message = f"give --{flag} or --{other}, not both"
                raise InvalidArgumentError(message.replace("_", "-"))
