"""Replay results as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table

from hiradix._layout import Component
from hiradix._units import format_size
from hiradix.replay import Setting


def title(trace: str, model: str | None, setting: Setting) -> str:
    """Two lines: what was replayed, and on which device pools."""
    layout = setting.layout
    layers = " + ".join(
        f"{len({buffer.layer for buffer in component.buffers})} {_kind(component)}"
        for component in layout.components
        if component.buffers
    )
    names = trace if model is None else f"{trace} on {model}"
    # A file's name may hold terminal escapes, or bytes that are no text.
    names = "".join(c if c.isprintable() else "?" for c in names)
    device = format_size(setting.device_bytes)
    return f"{names}\n{layers} layers, page {layout.page_size}, device {device}"


def _kind(component: Component) -> str:
    if component.window is not None:
        return f"SWA (window {component.window})"
    return "recurrent" if component.state else "FULL"


def show(reports: Sequence[Mapping[str, Any]], heading: str) -> None:
    first = reports[0]
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    # The command's models have windows or state, and never both.
    reasons = ("unseen", "evicted", "state" if first["device_states"] else "window")
    for name in (
        *("host", "hit\nrate", "on\ndevice", "on\nhost"),
        *(f"miss:\n{reason}" for reason in reasons),
        *("copied\nto host", "copied\nto device", "us per\nrequest"),
    ):
        table.add_column(name, justify="right", no_wrap=True)
    for report in reports:
        misses = [report["misses"][reason] for reason in reasons]
        table.add_row(
            format_size(report["host_bytes"]),
            f"{report['hit_rate']:.1%}",
            *(f"{n / report['prompt_tokens']:.1%}" for n in (*report["hits"].values(), *misses)),
            *map(format_size, report["bytes_copied"].values()),
            f"{report['us_per_request']:.0f}",
        )
    pools = ", ".join(f"{tokens:,} {name}" for name, tokens in first["device_tokens"].items())
    print(heading)
    states = f" States: {first['device_states']:,}." if first["device_states"] else ""
    print(f"Device tokens: {pools}.{states} Prefill chunk: {first['chunk']:,}.")
    print(
        f"Requests: {first['requests']:,}. Prompt tokens: {first['prompt_tokens']:,}, "
        f"in blocks of {first['block_size']:,}.\n"
    )
    Console(width=120).print(table)  # A narrow terminal should wrap the figures, not cut them.
    worst = max(reports, key=lambda report: report["never_fit_requests"])
    if count := worst["never_fit_requests"]:
        share = worst["misses"]["never_fit"] / worst["prompt_tokens"]
        print(f"\nRequests that never fit the device: {count:,}, with {share:.1%} of the tokens.")
