"""`hiradix bench`: its options and its tables."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from hiradix._base.errors import InvalidArgumentError
from hiradix._base.units import format_size, parse_size
from hiradix._cli.display import table_of

_SMALLEST = 4 << 20


def bench(
    size: Annotated[
        str | None, typer.Option(help="Bytes to restore: 1GiB on a GPU, 32MiB on a CPU.")
    ] = None,
    row_bytes: Annotated[
        list[int] | None, typer.Option(min=8, max=8192, help="Repeatable: 256, 584, 1024, 2048.")
    ] = None,
    page_size: Annotated[
        list[int] | None, typer.Option(min=1, max=256, help="Repeatable: 1, 16, 64.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs for each median.")] = 5,
    kv: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|PATH",
            help="What to pack: a model's KV, a saved sample, or 'normal' values. "
            "Default: gpt-neo-125m if it is on disk, or else normal.",
        ),
    ] = None,
    save_kv: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Only save that sample, for a machine that is offline."),
    ] = None,
    device: Annotated[str | None, typer.Option(help="The GPU if there is one.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time restore and backup beside the link and the peers."""
    from hiradix._cli.bench.kv import default_sample, load_sample
    from hiradix._cli.bench.suite import PAGE_SIZES, ROW_BYTES, run_suite
    from hiradix._transfer.device.pools import resolve_device

    where = resolve_device(device)
    wanted = parse_size(size or ("1GiB" if where.type == "cuda" else "32MiB"), "--size")
    rows, pages = row_bytes or ROW_BYTES, page_size or PAGE_SIZES
    if any(row % 8 for row in rows):
        raise InvalidArgumentError(f"--row-bytes must be multiples of 8, got {list(rows)}")
    if wanted < (least := max(_SMALLEST, 64 * max(rows) * max(pages))):
        raise InvalidArgumentError(f"--size must be at least {format_size(least)} for these shapes")
    sample = default_sample() if kv is None else load_sample(kv)
    if save_kv is not None:
        sample.save(save_kv)
        print(json.dumps({"saved": sample.source}) if as_json else f"Saved: {sample.source}")
        return
    report = run_suite(where, wanted, rows, pages, repeats, sample)
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _show(report)


def _show(report: dict[str, Any]) -> None:
    console, cases = Console(), report["cases"]
    title = f"{report['device']}, {report['engine']} copy engine"
    caption = "Speeds are fractions of the link in the same direction. The link is in GB/s."
    console.print(table_of(list(map(_raw_row, cases)), title=title, caption=caption))
    packed, caption = Text(f"Packed: {report['data']['packed']}"), "Speeds count unpacked bytes."
    console.print(table_of(list(map(_packed_row, cases)), title=packed, caption=caption))
    console.print(f"The small restore took {cases[-1]['restore_ms']:.2f} ms.")
    states = report["states"]
    console.print(
        f"Recurrent states of {format_size(states['state_bytes'])}: "
        f"{_ratio(states['restore_gbps'], states['link_gbps'])} for {states['states']} together, "
        f"{_ratio(states['lone_restore_gbps'], states['link_gbps'])} for one."
    )
    burst = report["burst"]
    console.print(
        f"The longest of {burst['requests']} starts in a row took {burst['longest_start_ms']:.2f} "
        f"ms, and they left {burst['copies_in_flight']} copies in flight."
    )
    runs = [case["median_run_bytes"] for case in cases]
    console.print(f"Median host runs: {format_size(min(runs))} to {format_size(max(runs))}.")
    if pinning := report["pinning"]:
        console.print(
            f"Pinning {format_size(pinning['bytes'])}: {pinning['hiradix_seconds']:.2f} s, against "
            f"{pinning['cuda_host_alloc_seconds']:.2f} s for cudaHostAlloc."
        )


def _raw_row(case: dict[str, Any]) -> dict[str, str]:
    link, peers = case["link_gbps"], case["peers"]
    return _shape(case) | {
        "link": f"{link:.1f}",
        "rest-\nore": _ratio(case["restore_gbps"], link),
        "beside\nGEMMs": _ratio(case.get("restore_beside_gemms_gbps"), link),
        "with\ncanary": _ratio(case["canary_restore_gbps"], link),
        "back-\nup": _ratio(case["backup_gbps"], case["link_to_host_gbps"]),
        "start\nms": f"{case['start_ms']:.2f}",
        "layer\n0 ms": f"{case['first_layer_ms']:.2f}",
        "torch": _ratio(peers["torch"], link),
        "batch\nDMA": _ratio(peers["batched_dma"], link),
        "SG-\nLang": _ratio(peers["sglang"], link),
    }


def _packed_row(case: dict[str, Any]) -> dict[str, str]:
    return _shape(case) | {
        "restore": _ratio(case["packed_restore_gbps"], case["link_gbps"]),
        "beside\nGEMMs": _ratio(case.get("packed_restore_beside_gemms_gbps"), case["link_gbps"]),
        "backup": _ratio(case["packed_backup_gbps"], case["link_to_host_gbps"]),
        "capacity": f"{case['pack_ratio']:.3f}",
        "over-\nflows": str(case["overflowed_pages"]),
        "FP8\nrestore": _ratio(case["fp8_restore_gbps"], case["link_gbps"]),
        "FP8\ncapacity": f"{case['fp8_pack_ratio']:.3f}",
    }


def _shape(case: dict[str, Any]) -> dict[str, str]:
    size = format_size(case["bytes"])
    return {"size": size, "row": str(case["row_bytes"]), "page": str(case["page_size"])}


def _ratio(speed: float | None, link: float) -> str:
    return "-" if speed is None else f"{speed / link:.2f}"
