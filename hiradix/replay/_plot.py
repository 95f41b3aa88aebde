"""Hit rate against host memory, as a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hiradix._errors import InvalidArgumentError, missing_extra
from hiradix._units import format_size

_SUFFIXES = (".png", ".svg", ".pdf")


def require_plottable(path: Path) -> None:
    """Fail before the sweep, not after it."""
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise missing_extra(error, "plot") from None
    if path.suffix.lower() not in _SUFFIXES:
        raise InvalidArgumentError(f"--plot must end in one of {', '.join(_SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        raise InvalidArgumentError(f"cannot write {path}: there is no folder {path.parent}")


def plot_sweep(reports: Sequence[Mapping[str, Any]], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    sizes = [report["host_bytes"] for report in reports]
    rates = [report["hit_rate"] for report in reports]
    on_device = [report["hits"]["device"] / report["prompt_tokens"] for report in reports]
    # The title has names that the user chose, which are not formulas.
    with rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        axes.plot(sizes, rates, "o-", label="both tiers")
        axes.plot(sizes, on_device, ".--", color="grey", label="without a restore")
        for size, rate in zip(sizes, rates, strict=True):
            axes.annotate(
                f"{rate:.1%}", (size, rate), (0, 7), textcoords="offset points", ha="center"
            )
        # Logarithmic, with room for a host of nothing.
        axes.set_xscale("symlog", base=2, linthresh=min(filter(None, sizes)), linscale=0.5)
        axes.set_xticks(sizes, [format_size(size) for size in sizes], rotation=30)
        axes.minorticks_off()
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylim(0, max(0.01, *rates) * 1.12)
        axes.set(xlabel="Host memory", ylabel="Prompt tokens hit")
        axes.set_title(title, wrap=False)
        axes.grid(alpha=0.3)
        axes.legend()
        try:
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write {path}: {error.strerror}") from None
