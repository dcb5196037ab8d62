"""Draws where a report's mismatches are."""

from pathlib import Path

import numpy as np

from voxconv._tools.checker.report import Report
from voxconv._tools.checker.survey import MAPS
from voxconv._tools.plotting import new_figure

AXIS_NAMES = ("sample", "depth", "height", "width", "channel")


def draw(report: Report, name: str, path: Path) -> None:
    survey = report._survey
    figure = new_figure(11, 4.8)
    verdict = str(report).partition("\n")[0]
    causes = f"\ncause: {', '.join(report.causes)}" * bool(report.causes)
    figure.suptitle(f"{name}\n{verdict}{causes}", parse_math=False, fontsize=10)
    for axes, cells, (down, across) in zip(figure.subplots(1, 2), survey.maps, MAPS, strict=True):
        image = axes.imshow(
            np.ma.masked_equal(cells, 0),
            cmap="inferno_r",
            vmin=-0.3 * max(cells.max(), 1),  # So that a single mismatch is not pale.
            vmax=max(cells.max(), 1),
            aspect="auto",
            interpolation="nearest",
            extent=(-0.5, survey.shape[across] - 0.5, survey.shape[down] - 0.5, -0.5),
        )
        axes.set(xlabel=AXIS_NAMES[across], ylabel=AXIS_NAMES[down])
        axes.locator_params(integer=True, min_n_ticks=1)
        scale = figure.colorbar(image, ax=axes, label="mismatches")
        scale.ax.set_ylim(bottom=0)
    figure.savefig(path)
