"""What every matplotlib figure shares."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib
from matplotlib.figure import Figure

from data_io.ownership import SOFTWARE

STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 10}


@contextmanager
def chart(width: float, height: float) -> Iterator[Figure]:
    """A figure of this size in inches, in which a dollar sign is text.

    Call `png` before leaving.
    """
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        yield Figure((width, height), layout="constrained")


def colour(number: int) -> tuple[float, float, float, float]:
    return matplotlib.colormaps["tab20"](2 * number % 20 + number // 10 % 2)


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):  # about characters that the font lacks
        figure.savefig(buffer, format="png", dpi=110, metadata={"Software": SOFTWARE})
    return buffer.getvalue()
