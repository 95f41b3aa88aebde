"""Replay results as text."""

from collections.abc import Sequence

from rich.console import Console

from hiradix._base.layout import Component
from hiradix._base.units import format_size
from hiradix._cli.display import table_of
from hiradix._cli.replay.plot import ReplayResult, curves
from hiradix.replay import Setting


def title(
    trace: str, model: str | None, server: str | None, setting: Setting, replicas: int
) -> str:
    """Returns two lines on the trace and the device. `server` recorded the model, if any did."""
    layout = setting.layout
    layers = " + ".join(
        _kind(c) if server else f"{len({buffer.layer for buffer in c.buffers})} {_kind(c)}"
        for c in layout.components
        if c.buffers
    )
    names = f"{trace}, recorded by {server}" if server else trace
    names += "" if model is None else f" on {model}"
    # A file's name may hold terminal escapes, or bytes that are no text.
    names = "".join(c if c.isprintable() else "?" for c in names)
    device = format_size(setting.device_bytes)
    device += f" for each of {replicas:,} replicas" if replicas > 1 else ""
    return f"{names}\n{layers} layers, page {layout.page_size}, device {device}"


def _kind(component: Component) -> str:
    if component.window is not None:
        return f"SWA (window {component.window})"
    return "recurrent" if component.state else "FULL"


def show(reports: Sequence[ReplayResult], heading: str) -> None:
    first = reports[0]
    pools = ", ".join(f"{tokens:,} {name}" for name, tokens in first["device_tokens"].items())
    print(heading)
    states = f" States: {first['device_states']:,}." if first["device_states"] else ""
    print(f"Device tokens: {pools}.{states} Prefill chunk: {first['chunk']:,}.")
    blocks = f", in blocks of {first['block_size']:,}" if (first["block_size"] or 1) > 1 else ""
    print(f"Requests: {first['requests']:,}. Prompt tokens: {first['prompt_tokens']:,}{blocks}.\n")
    console = Console(width=200, markup=False)  # A terminal should wrap the figures, not cut them.
    console.print(table_of([_details(report, reports) for report in reports]))
    if 1 < len({report["host_bytes"] for report in reports}) < len(reports):
        print(f"\nHit rate by the host memory{' of a replica' * (first['replicas'] > 1)}:")
        console.print(table_of(_comparison(reports)))
    worst = max(reports, key=lambda report: report["never_fit_requests"])
    if count := worst["never_fit_requests"]:
        share = worst["misses"]["never_fit"] / worst["prompt_tokens"]
        print(f"\nRequests that never fit the device: {count:,}, with {share:.1%} of the tokens.")


def _curve(report: ReplayResult, reports: Sequence[ReplayResult]) -> dict[str, str]:
    """Returns the cells that name a report's router and storage, where they matter."""
    row = {"route": report["route"]} if report["replicas"] > 1 else {}
    if any(other["storage_bytes"] for other in reports):
        row["storage"] = format_size(size) if (size := report["storage_bytes"]) else "none"
    return row


def _details(report: ReplayResult, reports: Sequence[ReplayResult]) -> dict[str, str]:
    hits, misses, copied = report["hits"], report["misses"], report["bytes_copied"]
    row = _curve(report, reports)
    tokens = {"on\ndevice": hits["device"], "on\nhost": hits["host"]}
    if "storage" in row:
        tokens["in\nstorage"] = hits["storage"]
    reasons = ["unseen", "evicted", "state" if report["device_states"] else "window"]
    if report["device_states"] and len(report["device_tokens"]) > 1:
        reasons.insert(2, "window")
    tokens |= {f"miss:\n{reason}": misses[reason] for reason in reasons}
    row |= {"host": format_size(report["host_bytes"]), "hit\nrate": f"{report['hit_rate']:.1%}"}
    row |= {name: f"{count / report['prompt_tokens']:.1%}" for name, count in tokens.items()}
    row["copied\nto host"] = format_size(copied["to_host"])
    row["copied\nto device"] = format_size(copied["to_device"])
    if report["replicas"] > 1:
        row["busiest\nreplica"] = f"{max(report['requests_by_replica']) / report['requests']:.1%}"
    return row | {"us per\nrequest": f"{report['us_per_request']:.0f}"}


def _comparison(reports: Sequence[ReplayResult]) -> list[dict[str, str]]:
    """Returns a row of hit rates for each curve of the plot."""
    return [
        _curve(curve[0], reports)
        | {format_size(report["host_bytes"]): f"{report['hit_rate']:.1%}" for report in curve}
        for curve in curves(reports)
    ]
