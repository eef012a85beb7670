"""What the commands print. Results go to stdout and everything else to stderr."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from rich import box, progress
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from data_io.dataset import Manifest
    from data_io.labels.source import Tally
    from detectors.evaluation.metrics import Metrics, Scores


# Markup is off, so a class named [bold] stays text.
results = Console(markup=False, emoji=False, highlight=False)
messages = Console(stderr=True, markup=False, emoji=False, highlight=False)


LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
log = logging.getLogger("satdet")
"""Holds every message of `say`, and at the level DEBUG the details
that only a run's log and `--verbose` show.
"""
log.setLevel(logging.DEBUG)
log.addHandler(logging.NullHandler())
log.propagate = False  # `say` has printed its messages already


class _Details(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.DEBUG:
            messages.print(printable(logging.Formatter(LOG_FORMAT).format(record)), soft_wrap=True)


_details = _Details()


def be_verbose() -> None:
    log.addHandler(_details)


def is_verbose() -> bool:
    return _details in log.handlers


def printable(text: object) -> str:
    """The text without control characters, which a terminal would obey,
    and without the password of any URL.
    """
    hidden = re.sub(r"://[^/\s]*@", "://***@", str(text))
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", hidden)


def say(text: str, console: Console = messages) -> None:
    log.info(shown := printable(text))
    console.print(shown, soft_wrap=True)


def show_table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], console: Console = results, numbers: bool = True
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number and numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(printable, row))
    if not console.is_terminal:  # a file or a job's log has no edge to fold at
        table.width = console.measure(table, options=console.options.update_width(1000)).maximum
    console.print(table, crop=False)


def progress_bar() -> progress.Progress:
    """A progress bar that shows only on a terminal, and leaves nothing behind."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=messages,
        transient=True,
        disable=not messages.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=300,
    )


def track[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    with progress_bar() as bar:
        yield from bar.track(items, total, description=description)


def show_metrics(metrics: Metrics) -> None:
    def row(name: str, figures: Scores) -> list[str]:
        values = (figures.map50, figures.map50_95, figures.precision, figures.recall, figures.iou)
        return [name, *(f"{value:.3f}" for value in values)]

    rows = [row(name, figures) for name, figures in metrics.per_class.items()]
    show_table(
        ("class", "mAP50", "mAP50:95", "precision", "recall", "IoU"),
        [*rows, row("(mean)", metrics)] if len(rows) > 1 else rows,
    )
    say(f"Precision, recall and IoU are at confidence {metrics.confidence:.3f}.", results)


def show_dataset(manifest: Manifest, console: Console = results) -> None:
    classes = manifest.statistics.items()
    show_table(
        ("class", "objects", "mean side (px)"),
        [(name, f"{row.objects:,}", f"{row.mean_side:.1f}" if row.mean_side else "-") for name, row in classes],
        console,
    )
    show_table(
        ("split", "scenes", "chips", "boxes"),
        [
            (name, f"{split.scenes:,}", f"{split.chips:,}", f"{split.boxes:,}")
            for name, split in manifest.splits.items()
        ],
        console,
    )
    show_tally("Dropped", manifest.dropped, console)
    show_tally("Note", manifest.notes, console)


def show_tally(heading: str, tally: Tally, console: Console = results) -> None:
    for reason, count in tally.counts.items():
        say(f"{heading}: {reason}: {count:,}. First: {tally.examples[reason]}", console)
