"""Draws a benchmark's report: a bar for each ratio, beside the roofline or where time goes."""

from pathlib import Path
from typing import Any

import numpy as np

from voxconv._tools.plotting import new_figure

COLOURS = {"voxconv": "#1f6fb2", "pytorch": "#d9762b", "im2col": "#8a8a8a", "float32": "#4f9a6a"}


def draw(report: dict[str, Any], path: Path) -> None:
    rows = [row for row in report["results"] if row["timings"]]
    figure = new_figure(13, max(4.5, 1.4 + 0.2 * len(rows)))
    left, right = figure.subplots(1, 2)
    figure.suptitle(report["title"], parse_math=False)
    _draw_ratios(left, rows, next(iter(report["geometric_means"]), None))
    if any(row["shares"] for row in rows):
        _draw_shares(right, rows)
    else:
        _draw_roofline(right, [row for row in rows if row["cost"]], report["peaks"])
    figure.savefig(path)


def _draw_ratios(axes: Any, rows: list[dict[str, Any]], baseline: str | None) -> None:
    ratios = {row["name"]: row["ratios"][baseline] for row in rows if baseline in row["ratios"]}
    if not ratios:
        axes.set_axis_off()
        return
    bars = axes.barh(list(ratios), list(ratios.values()), color=COLOURS["voxconv"])
    axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.01)
    axes.tick_params(axis="y", labelsize=8)
    axes.set_xlabel(f"times as fast as {baseline}")


def _draw_shares(axes: Any, rows: list[dict[str, Any]]) -> None:
    places, done = np.arange(len(rows)), np.zeros(len(rows))
    for kind in rows[0]["shares"]:
        percents = np.array([100 * row["shares"][kind] for row in rows])
        axes.barh(places, percents, left=done, label=kind)
        done += percents
    axes.invert_yaxis()
    axes.margins(y=0.01)
    axes.set(yticks=[], xlim=(0, 100), xlabel="% of the accelerated time")
    axes.legend(loc="lower left")


def _draw_roofline(axes: Any, rows: list[dict[str, Any]], peaks: dict[str, Any] | None) -> None:
    if not rows:
        axes.set_axis_off()
        return
    costs = [row["cost"] for row in rows]
    intensities = [cost["ops"] / (cost["bytes_read"] + cost["bytes_written"]) for cost in costs]
    for name, colour in COLOURS.items():
        points = [
            (intensity, row["cost"]["ops"] / row["timings"][name]["median"] / 1e9)
            for intensity, row in zip(intensities, rows, strict=True)
            if name in row["timings"]
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), s=18, color=colour, label=name)
    if peaks is not None:
        x = np.geomspace(min(intensities) / 2, max(intensities) * 2, 200)
        roofs = {"roofline": peaks["matrix_ops"]}
        if peaks["scalar_ops"] != peaks["matrix_ops"]:
            roofs["roofline of the scalar units"] = peaks["scalar_ops"]
        for (label, rate), style in zip(roofs.items(), ("-", "--"), strict=False):
            axes.plot(x, np.minimum(x * peaks["bytes"], rate) / 1e9, f"k{style}", label=label)
    axes.set(xscale="log", yscale="log", xlabel="operations for each compulsory byte")
    axes.set_ylabel("GFLOP/s, counted as for a direct convolution")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
