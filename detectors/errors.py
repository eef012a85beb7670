"""The failures that are reported without a traceback."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(Exception):
    """A mistake that the user can fix. The message names the file or key, and the fix."""


class UnreachableError(InputError):
    """A store that does not answer. The same call may work later."""


class DamagedError(InputError):
    """A stored file that is cut off, or that does not match its checksum."""


class RunError(Exception):
    """A run that started and could not finish."""


class WorkerError(RunError):
    """An exception that satdet did not expect in a rank.

    It may only be that another rank was lost.
    """


class PreemptedError(RunError):
    """A training that has saved its state and left a node that is about to be taken away."""


class DeviceMemoryError(RunError):
    """A step that does not fit in a GPU's memory."""


@contextmanager
def validating(source: str) -> Iterator[None]:
    """Reports a pydantic failure as an InputError that names `source` and the first bad keys."""
    from pydantic import ValidationError  # `--help` loads this module, and must start fast

    try:
        yield
    except ValidationError as error:
        problems = [
            ": ".join(filter(None, (".".join(map(str, found["loc"])), found["msg"].removeprefix("Value error, "))))
            + (", such as [2,3]" if found["type"] in ("list_type", "tuple_type") else "")
            for found in error.errors()[:3]
        ]
        raise InputError(f"{source}: {'; '.join(problems)}") from None


def require_format(source: str, found: int, newest: int) -> None:
    if found > newest:
        raise InputError(f"{source} has format {found}, and this satdet reads up to {newest}. Upgrade satdet.")
