"""A report's tables, as plain text that each format then sets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from data_io import storage
from ray_jobs.sweeps.definition import label
from ray_jobs.sweeps.records import Probe, SweepManifest
from ray_jobs.sweeps.reports.rows import Difference, Row, Spread

HEADINGS = {"map50": "mAP50", "map50_95": "mAP50:95", "precision": "precision", "recall": "recall", "iou": "IoU"}
COMPARED = ("map50", "map50_95")
HOLE = "-"


class Table(NamedTuple):
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def tables(contents: SweepManifest, rows: Sequence[Row], probes: Sequence[Probe]) -> list[Table]:
    """The report's tables, without those that would be empty."""
    every = (_results(rows), _differences(rows), _classes(rows), _costs(rows), _paper(contents, rows), _holes(rows))
    return [table for table in (*every, _search(probes, rows), _weights(rows)) if table.rows]


def _percent(spread: Spread | None) -> str:
    if spread is None:
        return HOLE
    return f"{100 * spread.mean:.1f}" + ("" if spread.std is None else f" ± {100 * spread.std:.1f}")


def _results(rows: Sequence[Row]) -> Table:
    def count(row: Row) -> str:
        return f"{len(row.seeds)} of {len(row.seeds) + len(row.missing)}" if row.missing else str(len(row.seeds))

    sources = {
        "test": "the test split, for the epoch that was best on validation",
        "val": "the validation split, for the last epoch",
    }
    splits = " or ".join(text for split, text in sources.items() if any(row.split == split for row in rows))
    note = f"Percent, as mean ± sample standard deviation over n seeds, on {splits}." if splits else ""
    choosing = COMPARED if any(row.validation for row in rows) else ()
    if choosing:
        note += " Choose between variants by the validation columns, and report the others."
    lines = [
        (
            row.name,
            count(row),
            *(_percent(row.metrics.get(key)) for key in HEADINGS),
            *(_percent(row.validation.get(key)) for key in choosing),
        )
        for row in rows
    ]
    headings = "variant", "n", *HEADINGS.values(), *(f"validation {HEADINGS[key]}" for key in choosing)
    return Table("Results", headings, lines, note)


def _differences(rows: Sequence[Row]) -> Table:
    def text(difference: Difference) -> str:
        mean = f"{100 * difference.mean:+.1f}"
        if difference.low is None or difference.high is None:
            return f"{mean} (too few seeds)"
        return f"{mean} [{100 * difference.low:+.1f}, {100 * difference.high:+.1f}]" + " ~" * difference.within_noise

    return Table(
        f"Difference from {rows[0].name}",
        ("variant", *(HEADINGS[key] for key in COMPARED)),
        [(row.name, *(text(row.difference[key]) for key in COMPARED)) for row in rows if row.difference],
        "Points, with Welch's 95% interval, not corrected for the number of rows. ~ marks what is within noise.",
    )


def _classes(rows: Sequence[Row]) -> Table:
    lines = [
        (row.name, name, *(_percent(figures[key]) for key in HEADINGS))
        for row in rows
        if len(row.per_class) > 1
        for name, figures in row.per_class.items()
    ]
    return Table("By class", ("variant", "class", *HEADINGS.values()), lines)


def _costs(rows: Sequence[Row]) -> Table:
    costs = [(row, row.cost) for row in rows if row.cost]
    devices = "; ".join(dict.fromkeys(cost.device for _, cost in costs))
    lines = [
        (
            row.name,
            f"{cost.parameters / 1e6:.2f} M",
            *(
                f"{value:.1f}"
                for value in (cost.gflops, row.fps, cost.preparing_ms, cost.inference_ms, cost.selecting_ms)
            ),
        )
        for row, cost in costs
    ]
    headings = ("variant", "parameters", "GFLOPs", "FPS", "pre ms", "net ms", "post ms")
    return Table(
        "Cost", headings, lines, f"FLOPs are at 640 px. Times are for one validation chip at a time ({devices})."
    )


def _paper(contents: SweepManifest, rows: Sequence[Row]) -> Table:
    columns = list(dict.fromkeys(heading for row in rows for heading in row.paper))
    lines = [
        (
            row.name,
            *(_percent(row.metrics.get(key)) for key in COMPARED),
            *(row.paper.get(key, HOLE) for key in columns),
        )
        for row in rows
        if row.paper
    ]
    headings = ("variant", *(f"our {HEADINGS[key]}" for key in COMPARED), *(f"paper's {key}" for key in columns))
    note = f"The paper's figures are from other data and another recipe: {contents.paper_source}."
    return Table("Beside the paper", headings, lines, note)


def _weights(rows: Sequence[Row]) -> Table:
    lines = [(row.name, str(row.seeds[0]), storage.name(row.runs[0])) for row in rows if row.seeds]
    return Table("Weights", ("variant", "seed", "run"), lines, "Pass HOME/runs/RUN to satdet predict.")


def _holes(rows: Sequence[Row]) -> Table:
    lines = [(row.name, str(seed), reason) for row in rows for seed, reason in row.missing.items()]
    return Table("Missing", ("variant", "seed", "why"), lines)


def _search(probes: Sequence[Probe], rows: Sequence[Row]) -> Table:
    lines = [(label(probe.settings), str(probe.epochs), f"{100 * probe.score:.1f}") for probe in probes]
    note = "One seed each, on validation. These chose the winners; the tables above train them anew on other seeds."
    if any(row.split == "val" for row in rows):
        note += " There is no test split, so the winners were chosen on the images that they are scored on."
    return Table("Search", ("settings", "epochs", "mAP50:95"), lines, note)
