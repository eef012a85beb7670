"""Which commit this code is."""

from __future__ import annotations

import json
import os
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata

from data_io.digests import ROOT

COMMIT_VARIABLE = "SATDET_COMMIT"
"""Set by `submit`, since `.git` stays on the laptop."""


@cache
def commit() -> str:
    """The commit of the checkout that this code runs from, or that pip installed it from."""
    if os.environ.get(COMMIT_VARIABLE):
        return os.environ[COMMIT_VARIABLE]
    with suppress(OSError, subprocess.CalledProcessError, StopIteration, KeyError):
        if (ROOT / ".git").exists():  # an installed copy may lie inside another project's repository
            command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()
        installed = next(iter(metadata.distributions(name="satdet", path=[str(ROOT)])))
        return str(json.loads(installed.read_text("direct_url.json") or "{}")["vcs_info"]["commit_id"])
    return "unknown"
