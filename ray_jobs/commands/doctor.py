"""The command that checks a machine or a cluster."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from detectors.errors import RunError
from ray_jobs.commands.options import AsJson, HomeOption


def doctor(
    home: HomeOption = None,
    data: Annotated[str | None, typer.Option(metavar="SOURCE", help="Check that every node reads this too.")] = None,
    as_json: AsJson = False,
) -> None:
    """Try what a training needs, on every node, and say how to fix what fails."""
    from ray_jobs.doctor.examination import examine
    from ray_jobs.store.home import Home
    from ray_jobs.terminal import show_table

    checks = examine(Home.at(home), data)
    if as_json:
        print(json.dumps([check.model_dump() for check in checks]))
    else:
        rows = [(each.node, each.check, "ok" if each.passed else "FAILED", each.detail, each.fix) for each in checks]
        show_table(("node", "check", "result", "found", "fix"), rows, numbers=False)
    if failed := [check for check in checks if not check.passed]:
        raise RunError(f"{len(failed)} check(s) failed.")
