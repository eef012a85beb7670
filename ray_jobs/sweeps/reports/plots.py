"""A report's plots."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from data_io import charts
from detectors.training.history import EpochRecord
from ray_jobs.sweeps.reports.rows import Row
from ray_jobs.sweeps.reports.tables import COMPARED, HEADINGS


def seeds_plot(title: str, rows: Sequence[Row]) -> bytes:
    """Each seed as a dot, with the mean and one standard deviation.

    The dashed line is the baseline's mean.
    """
    with charts.chart(10, min(1.4 + 0.4 * len(rows), 60)) as figure:
        panels = figure.subplots(1, len(COMPARED), sharey=True)
        for axes, key in zip(panels, COMPARED, strict=True):
            for place, row in enumerate(rows):
                if spread := row.metrics.get(key):
                    axes.plot(
                        100 * np.array(spread.values), [place] * spread.n, "o", color=charts.colour(place), alpha=0.7
                    )
                    axes.errorbar(100 * spread.mean, place, xerr=100 * (spread.std or 0), fmt="k|", ms=14, lw=1)
                    if place == 0:
                        axes.axvline(100 * spread.mean, color="grey", linestyle="--", lw=1)
            axes.set(xlabel=f"{HEADINGS[key]} (%)", ylim=(len(rows) - 0.5, -0.5))
            axes.locator_params(axis="x", nbins=6)
        panels[0].set_yticks(range(len(rows)), [_short(row.name) for row in rows])
        figure.suptitle(f"{_short(title, 70)}: seeds, with mean ± standard deviation")
        return charts.png(figure)


def curves_plot(title: str, histories: Mapping[str, Sequence[Sequence[EpochRecord]]]) -> bytes:
    """Each variant's mean over its seeds, in a band of one standard deviation."""
    with charts.chart(13, 4.5) as figure:
        panels, lines = figure.subplots(1, 1 + len(COMPARED)), {}
        for number, (name, seeds) in enumerate(histories.items()):
            if not seeds:
                continue
            values = np.array([[_curve_values(record) for record in history] for history in seeds])
            epochs, colour = 1 + np.arange(values.shape[1]), charts.colour(number)
            spreads = values.std(axis=0, ddof=int(len(seeds) > 1))
            for axes, mean, spread in zip(panels, values.mean(axis=0).T, spreads.T, strict=True):
                [lines[name]] = axes.plot(epochs, mean, color=colour, marker="." if len(epochs) < 10 else "")
                axes.fill_between(epochs, mean - spread, mean + spread, color=colour, alpha=0.2, lw=0)
        for axes, name in zip(
            panels, ("training loss", *(f"validation {HEADINGS[key]} (%)" for key in COMPARED)), strict=True
        ):
            axes.set(xlabel="epoch", ylabel=name)
            axes.locator_params(axis="x", integer=True)
        # A leading space, or matplotlib would hide a name that starts with an underscore.
        figure.legend(lines.values(), [f" {_short(name)}" for name in lines], loc="outside right center", frameon=False)
        figure.suptitle(_short(title, 90))
        return charts.png(figure)


def _curve_values(record: EpochRecord) -> list[float]:
    return [sum(record.losses.values()), *(100 * getattr(record.metrics, key) for key in COMPARED)]


def _short(text: str, width: int = 45) -> str:
    return textwrap.fill(text, width, max_lines=2)
