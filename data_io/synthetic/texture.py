"""Random fields."""

from __future__ import annotations

import numpy as np
from PIL import Image

from detectors.structures import Array


def smooth_noise(random: np.random.Generator, height: int, width: int, grain: float, octaves: int = 1) -> Array:
    """Noise of about unit spread with features `grain` px wide.

    Each further octave is half as wide and as strong.
    """
    field = np.zeros((height, width), np.float32)
    for octave in range(octaves):
        cells = [int(side * 2**octave / grain) + 2 for side in (height, width)]
        coarse = Image.fromarray(random.standard_normal(cells, np.float32))
        field += np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC)) / 2**octave
    return field
