"""Hit rate against host memory, as a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeAlias

from hiradix._base.errors import InvalidArgumentError, missing_extra
from hiradix._base.units import format_size
from hiradix.replay._routing import ROUTES

ReplayResult: TypeAlias = Mapping[str, Any]

_SUFFIXES = (".png", ".svg", ".pdf")
_LINES = ("-", "--", ":", "-.")


def require_plottable(path: Path) -> None:
    """Refuses a plot that cannot be written, so that it fails before the sweep and not after."""
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise missing_extra(error, "plot") from None
    if path.suffix.lower() not in _SUFFIXES:
        raise InvalidArgumentError(f"--plot must end in one of {', '.join(_SUFFIXES)}, got {path}")
    if not path.parent.is_dir():
        raise InvalidArgumentError(f"cannot write {path}: there is no folder {path.parent}")


def curves(reports: Sequence[ReplayResult]) -> list[list[ReplayResult]]:
    """Groups the reports that follow one another and differ only in their host."""
    return [list(run) for _, run in groupby(reports, itemgetter("route", "storage_bytes"))]


def plot_sweep(reports: Sequence[ReplayResult], title: str, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    # The title has names that the user chose, which are not formulas.
    with rc_context({"text.parse_math": False, "text.usetex": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(9, 5), layout="constrained")
        axes, top = figure.subplots(), max(0.01, *(report["hit_rate"] for report in reports))
        if len({report["host_bytes"] for report in reports}) == 1:
            _draw_bars(axes, reports)
        else:
            (_draw_one if len(curves(reports)) == 1 else _draw_several)(axes, reports)
            _host_axis(axes, reports)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set(ylim=(0, top * 1.12), ylabel="Prompt tokens hit")
        figure.suptitle(title, wrap=False)
        try:
            figure.savefig(path, dpi=150)
        except OSError as error:
            raise InvalidArgumentError(f"cannot write {path}: {error.strerror}") from None


def _draw_one(axes: Any, reports: Sequence[ReplayResult]) -> None:
    sizes, rates = _points(reports)
    on_device = [report["hits"]["device"] / report["prompt_tokens"] for report in reports]
    axes.plot(sizes, rates, "o-", label=_label(reports[0], reports) or "both tiers")
    axes.plot(sizes, on_device, ".--", color="grey", label="without a restore")
    for size, rate in zip(sizes, rates, strict=True):
        axes.annotate(f"{rate:.1%}", (size, rate), (0, 7), textcoords="offset points", ha="center")
    axes.legend()


def _draw_several(axes: Any, reports: Sequence[ReplayResult]) -> None:
    """Draws each curve, with a colour for its router and a kind of line for its storage."""
    storages = sorted({report["storage_bytes"] for report in reports})
    for curve in curves(reports):
        route, storage = ROUTES.index(curve[0]["route"]), storages.index(curve[0]["storage_bytes"])
        axes.plot(
            *_points(curve),
            color=f"C{route if curve[0]['replicas'] > 1 else storage}",
            marker="osD"[route],
            markersize=(8, 5, 5)[route],  # Curves often coincide.
            fillstyle="none" if storage else "full",
            linestyle=_LINES[storage % len(_LINES)],
            label=_label(curve[0], reports),
        )
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), handlelength=3.5, frameon=False)


def _draw_bars(axes: Any, reports: Sequence[ReplayResult]) -> None:
    """Draws a bar for each report, since one host size makes no curve."""
    labels = [_label(report, reports).replace(", ", "\n") for report in reports]
    colours = [f"C{ROUTES.index(report['route'])}" for report in reports]
    bars = axes.bar(range(len(reports)), _points(reports)[1], color=colours, tick_label=labels)
    axes.bar_label(bars, fmt="{:.1%}")
    axes.set_xlabel(f"{_host_label(reports[0])}: {format_size(reports[0]['host_bytes'])}")


def _host_axis(axes: Any, reports: Sequence[ReplayResult]) -> None:
    sizes = sorted({report["host_bytes"] for report in reports})
    # The axis is logarithmic, but has room for a host of 0.
    axes.set_xscale("symlog", base=2, linthresh=min(filter(None, sizes)), linscale=0.5)
    axes.set_xticks(sizes, [format_size(size) for size in sizes], rotation=30)
    axes.minorticks_off()
    axes.set_xlabel(_host_label(reports[0]))
    axes.grid(alpha=0.3)


def _points(reports: Sequence[ReplayResult]) -> tuple[list[int], list[float]]:
    return [r["host_bytes"] for r in reports], [r["hit_rate"] for r in reports]


def _host_label(report: ReplayResult) -> str:
    return "Host memory of a replica" if report["replicas"] > 1 else "Host memory"


def _label(report: ReplayResult, reports: Sequence[ReplayResult]) -> str:
    words = [report["route"]] if report["replicas"] > 1 else []
    if size := report["storage_bytes"]:
        words.append(f"{format_size(size)} storage")
    elif any(other["storage_bytes"] for other in reports):
        words.append("no storage")
    return ", ".join(words)
