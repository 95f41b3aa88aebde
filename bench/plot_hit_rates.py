"""Draws the rows that hit_rates.py stored: hit rate against memory, one panel for each trace."""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

HERE = Path(__file__).parent
LINES = (
    ("hiradix", None, "hiradix", "o-", "#0b62a4"),
    ("sglang", "write_back", "SGLang, write_back", "s--", "#d9730d"),
    ("sglang", "write_through", "SGLang, write_through (default)", "^:", "#8c564b"),
    ("vllm", None, "vLLM, device only", "D", "#2e8540"),
)


def draw(results: Path, out: Path) -> None:
    rows = [row for row in json.loads(results.read_text()) if row["layers"] == "1:5"]
    traces = sorted({(row["trace"], row["requests"]) for row in rows}, reverse=True)
    figure = Figure(figsize=(5 * len(traces), 4.2), layout="constrained")
    panels = figure.subplots(1, len(traces), squeeze=False)[0]
    for axes, (trace, requests) in zip(panels, traces, strict=True):
        ours = [row for row in rows if (row["trace"], row["requests"]) == (trace, requests)]
        for cache, policy, label, style, color in LINES:
            # Without a host there is no write policy, so that row starts both of SGLang's lines.
            points = sorted(
                (1 + row["host_ratio"], row["hit_rate"])
                for row in ours
                if row["cache"] == cache and row["write_policy"] in (policy, None)
            )
            if points:
                axes.plot(*zip(*points, strict=True), style, color=color, label=label)
            for point in points if cache == "hiradix" else ():
                place = {"xytext": (4, 7), "textcoords": "offset points", "ha": "right"}
                axes.annotate(f"{point[1]:.1%}", point, color=color, **place)
        ratios, device = sorted({row["host_ratio"] for row in ours}), ours[0]["device_bytes"]
        labels = [f"{(1 + r) * device / 2**30:.0f} GiB\nhost {r}x" for r in ratios]
        axes.set_xscale("log")
        axes.set_xticks([1 + ratio for ratio in ratios], labels)
        axes.minorticks_off()
        axes.margins(x=0.12)
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_ylim(0, 1.12 * max(row["hit_rate"] for row in ours))
        axes.set(title=f"{trace}, {requests:,} requests", xlabel="Device and host memory")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Prompt tokens hit")
    panels[-1].legend(loc="lower right")
    figure.savefig(out, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=HERE / "hit_rates.json")
    parser.add_argument("--out", type=Path, default=HERE.parent / "docs" / "hit-rate.png")
    options = parser.parse_args()
    with rc_context({"text.parse_math": False}):  # Traces' names are not formulas.
        draw(options.results, options.out)


if __name__ == "__main__":
    main()
