"""What a release of satdet declares about its training, for the names of runs."""

from __future__ import annotations

from data_io.digests import code_digest

TRAINING_VERSION = 1
"""Raise this when the same settings and data would train to other weights.

That renames every run.
"""
RELEASED_CODE = "3d583e17d0c8cd32"
"""The digest of the code as released. A test fails when it is stale."""
TRAINING_CODE = ("data_io", "detectors")


def edited_code() -> str | None:
    """The digest of the code that is running, if that is not the release's."""
    return found if (found := code_digest(*TRAINING_CODE)) != RELEASED_CODE else None
