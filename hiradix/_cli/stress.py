"""`hiradix stress`, which runs the stress machine and prints its counts."""

import json
import sys
import traceback
from typing import Annotated

import typer

from hiradix._cli.display import progress_bar


def stress(
    steps: Annotated[int, typer.Option(min=1, help="How many rules to apply.")] = 20_000,
    seed: Annotated[int, typer.Option(min=0, help="On the CPU, a seed repeats its run.")] = 0,
    device: Annotated[str, typer.Option(help="cpu, or cuda for real copies.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Drive tiny caches at random, and check every byte that attention reads."""
    from hiradix import testing

    with progress_bar() as bar:
        task = bar.add_task("stress", total=steps)
        report = testing.stress(steps, seed, device=device, progress=lambda n: bar.advance(task, n))
    totals, failure = report.totals, report.failure
    counts = {
        "steps": report.steps,
        "episodes": report.episodes,
        "requests": totals["requests"],
        "backups": totals["backups"],
        "restores": totals["restores"],
        "evictions": totals["device_evicted_pages"] + totals["host_evicted_pages"],
        "failed_copies": totals["failed_copies"],
        "canary_reports": totals["violations"],
        "interrupts": totals["interrupts"],
        "reentries": totals["reentries"],
        "restarts": totals["restarts"],
        "violations": int(failure is not None),
    }
    if as_json:
        found = failure and {
            "kind": failure.kind,
            "error": str(failure.error),
            "test": failure.script,
        }
        run = {"seed": seed, "device": device, "seconds": round(report.seconds, 2)}
        print(json.dumps(counts | run | {"owners": report.owners, "failure": found}, indent=2))
    else:
        under = {f"under {owner}": count for owner, count in report.owners.items()}
        for name, count in ({"steps": report.steps} | under | counts).items():
            print(f"{name.replace('_', ' '):<16}{count:>12,}")
        print(f"{'seconds':<16}{report.seconds:>12.1f}")
    if failure is not None:
        traceback.print_exception(failure.error)
        print(f"\n# Paste this into a test file.\n{failure.script}", file=sys.stderr)
        raise typer.Exit(1)
