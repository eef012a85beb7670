"""Commands for many trainings."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from detectors.errors import RunError
from ray_jobs.commands.options import AsJson, DataOption, HomeOption, Settings


def sweep(
    sweep: Annotated[str, typer.Argument(help="A bundled sweep, such as dcat_modules, or a YAML file.")],
    data: DataOption,
    settings: Settings = None,
    home: HomeOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the trials and their placement.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train variants over seeds on Ray Tune, and report.

    The same command trains only what is missing.
    """
    from ray_jobs.sweeps.definition import load_sweep

    definition = load_sweep(sweep, settings or ())
    from ray_jobs.sweeps.driver import run_sweep
    from ray_jobs.terminal import results, say, show_table

    outcome = run_sweep(definition, data, home, dry_run=dry_run)
    if as_json:
        print(outcome.model_dump_json())
    elif dry_run:
        show_table(("variant", "seed", "status"), [(trial.name, trial.seed, trial.status) for trial in outcome.trials])
        for line in outcome.placement:
            say(line, results)
        if search := definition.file.search:
            say(f"First come {search.trials} probes. The best {search.winners} then join this table.", results)
    else:
        _show_report(outcome.sweep)
    if failed := [trial for trial in outcome.trials if trial.status == "failed"]:
        first = failed[0]
        raise RunError(f"{len(failed)} trial(s) failed. The first is {first.name} seed {first.seed}: {first.failure}")


def report(
    sweep: Annotated[str, typer.Argument(metavar="SWEEP_URI", help="A folder in HOME/sweeps.")], as_json: AsJson = False
) -> None:
    """Write a sweep's tables and plots again, from whatever has finished."""
    from data_io import storage
    from ray_jobs.store.runs import Folder
    from ray_jobs.sweeps.reports.files import write_report
    from ray_jobs.sweeps.reports.rows import read_rows

    folder = Folder(storage.locate(sweep))
    write_report(folder)
    if as_json:
        print(json.dumps([{**row.model_dump(), "fps": row.fps} for row in read_rows(folder)]))
    else:
        _show_report(folder.uri)


def _show_report(uri: str) -> None:
    from ray_jobs.store.runs import Folder
    from ray_jobs.sweeps.records import read_probes, read_sweep
    from ray_jobs.sweeps.reports.files import FILES
    from ray_jobs.sweeps.reports.rows import read_rows
    from ray_jobs.sweeps.reports.tables import tables
    from ray_jobs.terminal import results, say, show_table
    from ray_jobs.tracking import where_to_compare

    folder = Folder(uri)
    for table in tables(read_sweep(folder), read_rows(folder), read_probes(folder)):
        say(f"{table.title}. {table.note}", results)
        show_table(table.headings, table.rows)
    say(f"{', '.join(FILES)} are in {uri}\n{where_to_compare()}", results)
