"""Draws the results of `sampling.py --json`.

python benchmarks/chart.py results.json docs/images/sampling.png
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

COLOURS = {
    "TorchRL": "#c9ccd1",
    "TorchRL, all open": "#9aa0a8",
    "hand-tuned": "#5c636d",
    "lazyclip": "#1a6fdf",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    rows = results["ms"].values()
    places = np.arange(len(rows))

    def speed(reader: str) -> list[float]:
        return [ms["TorchRL"] / ms[reader] for ms in rows]

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    axes = figure.subplots()
    for position, (reader, colour) in enumerate(COLOURS.items()):
        bars = axes.bar(places + 0.2 * position - 0.3, speed(reader), 0.19, color=colour)
        bars.set_label(reader)
        axes.bar_label(
            bars, fmt="%.1f", fontsize=8, padding=-10, color="white" if position else "black"
        )
    floor = speed("codec floor")
    axes.hlines(floor, places - 0.4, places + 0.4, "#d9480f", "dashed", label="codec floor")
    axes.set_xticks(places, results["ms"])
    axes.set_ylabel("Batches per second, TorchRL = 1")
    axes.set_title(results["machine"], fontsize=8, color="gray")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
