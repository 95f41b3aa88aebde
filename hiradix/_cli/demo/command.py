"""`hiradix demo`: its options and its report."""

from __future__ import annotations

import contextlib
import json
import sys
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from rich.console import Console
from rich.table import Table

from hiradix._base.errors import HiradixError

if TYPE_CHECKING:
    from hiradix._cli.demo.run import DemoReport


def demo(
    model: Annotated[
        str,
        typer.Option(
            metavar="NAME|PATH",
            help="A model on the hub or in a folder. random:tiny and random:gemma3-4b need "
            "no download.",
        ),
    ] = "EleutherAI/gpt-neo-125m",
    tokens: Annotated[
        int | None,
        typer.Option(
            min=16,
            help="The document's length.",
            show_default="1536; 32768 for random:gemma3-4b on a GPU",
        ),
    ] = None,
    new_tokens: Annotated[int, typer.Option(min=1, help="The answer's length.")] = 8,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(show_default="float32; bfloat16 for random:gemma3-4b"),
    ] = None,
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if any")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and no table.")] = False,
) -> None:
    """Answer over one long document: cold, and from the device, the host and storage."""
    # This import comes first, because it says what to install if transformers is missing.
    import hiradix.integrations.transformers  # noqa: F401
    from hiradix._cli.demo.models import load
    from hiradix._cli.demo.run import run

    with contextlib.redirect_stdout(sys.stderr):
        _say(f"Loading {model}")
        subject = load(model, tokens, new_tokens, dtype, device)
        report = run(subject, _say)
    if as_json:
        print(json.dumps(asdict(report), indent=2))
    else:
        _show(report)
    if report.failures:
        raise HiradixError("; ".join(report.failures))


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _error(value: float | None) -> str:
    return "not finite" if value is None else f"{value:.1e}"


def _show(report: DemoReport) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    table = Table("tier")
    for heading in ("prompt", "cached", "first token", "speed-up", "log-prob error"):
        table.add_column(heading, justify="right")
    for run in (*report.runs, report.storage_run):
        table.add_row(
            run.tier,
            f"{run.prompt_tokens:,}",
            f"{run.cached_tokens:,}",
            f"{run.ttft_ms:,.1f} ms",
            f"{report.runs[0].ttft_ms / run.ttft_ms:.1f}x",
            _error(run.max_logprob_error),
        )
    console.print(f"{report.model}, {report.dtype}, on {report.device}", soft_wrap=True)
    console.print(table)
    lines = [
        "The error is the largest over the answer and the vocabulary, against plain transformers "
        "with its prefill split at the same token.",
        f"On this machine splitting alone moves transformers by {_error(report.rounding_error)}, "
        f"and a run may be off by {_error(report.allowed_error)}.",
        f"Before the host run, other traffic overwrote {report.overwritten_pages:,} of the "
        f"document's {report.document_pages:,} device pages.",
        f"The host run restored {report.restored_bytes / 2**20:,.1f} MiB, and "
        f"{report.moved_pages:,} pages came back in other slots.",
        f"The restored KV equals the original: {'yes' if report.restored_kv_equal else 'NO'}",
        f"Host hit equals device hit bit for bit, in the logits of {report.compared_tokens} "
        f"tokens: {'yes' if report.host_equals_device else 'NO'}",
        f"A new cache read {report.stored_bytes / 2**20:,.1f} MiB from the folder of a closed one, "
        f"and its hit equals the device hit too: {'yes' if report.storage_equals_device else 'NO'}",
    ]
    if report.answer is not None:
        lines += [f"Prompt ends: {report.question!r}", f"Answer: {report.answer!r}"]
    console.print("\n".join(lines), soft_wrap=True)
