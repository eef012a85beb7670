"""Writes a sweep's report into its folder."""

from __future__ import annotations

from data_io import storage
from ray_jobs.store.runs import Folder, History
from ray_jobs.sweeps.records import read_probes, read_sweep, run_of

FILES = ("report.md", "report.tex", "report.csv", "seeds.png", "curves.png")


def report_text(folder: Folder) -> str:
    """The report's tables as plain text in columns."""
    from ray_jobs.sweeps.reports import formats, rows, tables

    return formats.plain(tables.tables(read_sweep(folder), rows.read_rows(folder), read_probes(folder)))


def write_report(folder: Folder) -> None:
    """Writes the report from whatever has finished.

    The plots are drawn again only if the figures have changed.
    """
    from ray_jobs.sweeps.reports import formats, rows, tables  # `ui` needs only the names above

    contents, figures = read_sweep(folder), rows.read_rows(folder)
    shown = tables.tables(contents, figures, read_probes(folder))
    document, typeset, numbers, seeds, curves = (storage.join(folder.uri, name) for name in FILES)
    table = formats.comma_separated(figures).encode(errors="replace")
    if not all(map(storage.exists, (numbers, seeds, curves))) or storage.read_bytes(numbers) != table:
        from ray_jobs.sweeps.reports import plots

        histories = {
            variant.name: [
                history.epochs
                for trial in variant.trials
                if trial.seed in row.seeds and (history := run_of(folder, trial.run).read(History))
            ]
            for variant, row in zip(contents.variants, figures, strict=True)
        }
        storage.write_bytes(seeds, plots.seeds_plot(contents.title, figures))
        storage.write_bytes(curves, plots.curves_plot(contents.title, histories))
        storage.write_bytes(numbers, table)
    storage.write_bytes(typeset, formats.latex(contents.title, shown).encode(errors="replace"))
    storage.write_bytes(document, formats.markdown(contents.title, shown).encode(errors="replace"))
