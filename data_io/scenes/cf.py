"""The values of an HDF5 or netCDF variable under the CF conventions.
h5py fetches them and xarray decodes them.
"""

from __future__ import annotations

import warnings
from typing import Any

import h5py
import numpy as np

from data_io.scenes.base import RawPixels, with_untagged_fill
from detectors.errors import InputError
from detectors.structures import Array

PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset")


def text(item: h5py.HLObject, attribute: str) -> str:
    """An attribute as text, which is empty if there is none."""
    value = item.attrs.get(attribute, "")
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    return (
        value.decode(errors="replace") if isinstance(value, bytes) else value if isinstance(value, str) else ""
    ).strip()


def read_values(dataset: h5py.Dataset, where: Any) -> RawPixels:
    """Part of a variable, in physical units.

    xarray leaves two kinds of invalid value alone: those outside the valid range, and those that
    were never written.
    """
    try:
        stored = dataset[where]
    except OSError as error:
        raise InputError(f"Cannot read {dataset.name} of {dataset.file.filename}: {error}") from None
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    sign = {"_Unsigned": flag} if (flag := text(dataset, "_Unsigned").lower()) and stored.dtype.kind != "f" else {}
    packing = {name: numbers.squeeze()[()] for name in PACKING if (numbers := _numbers(dataset, name, sign)).size}
    counts = _decoded(stored, sign)

    values, invalid = _decoded(stored, packing | sign), np.zeros(stored.shape, bool)
    ends = _decoded(_numbers(dataset, "valid_range", sign), sign)
    for name, end, beyond in (("valid_min", ends[:1], np.less), ("valid_max", ends[1:2], np.greater)):
        for limit in end if end.size else _decoded(_numbers(dataset, name, sign), sign)[:1]:
            invalid |= beyond(values if _is_physical(ends if ends.size else limit, counts, packing) else counts, limit)
    if "_FillValue" not in packing and dataset.fillvalue and stored.itemsize > 1:  # every byte is a likely value
        invalid |= stored == dataset.fillvalue
    invalid = with_untagged_fill(counts, invalid)

    invalid |= np.isnan(values)
    if (packing.get("scale_factor", 1) == 1) and (packing.get("add_offset", 0) == 0):
        return np.ma.array(counts, mask=invalid)  # xarray has made floats of them, to hold NaN
    return np.ma.array(np.where(invalid, 0, values).astype(np.float32), mask=invalid)


def _is_physical(limits: Array, counts: Array, packing: dict[str, Any]) -> bool:
    """Whether a valid range is in physical units, as in NOAA's reanalyses,
    and not in the stored ones as CF asks.

    It then is in floats that packed integers with an offset could stand for.
    """
    if limits.dtype.kind != "f" or counts.dtype.kind == "f" or not packing.get("add_offset"):
        return False
    packed, span = (limits - packing["add_offset"]) / packing.get("scale_factor", 1), np.iinfo(counts.dtype)
    return bool(np.all((packed >= span.min - 1) & (packed <= span.max + 1)))


def _numbers(dataset: h5py.Dataset, name: str, sign: dict[str, str]) -> Array:
    """A numeric attribute.

    One that refers to stored values gets their type, where that changes its meaning.
    """
    found = np.ravel(dataset.attrs.get(name, ()))
    if found.dtype.kind not in "fiu":
        return np.zeros(0, dataset.dtype)
    if name in ("scale_factor", "add_offset"):
        return found[:1].astype(np.float64)
    with np.errstate(over="ignore"):
        return found.astype(dataset.dtype.newbyteorder("=")) if sign or dataset.dtype.kind == "f" else found


def _decoded(stored: Array, attributes: dict[str, Any]) -> Array:
    if not attributes:
        return stored
    import xarray  # slow to import, and many files have nothing to decode

    variable = xarray.Variable([f"axis {axis}" for axis in range(stored.ndim)], stored, attributes)
    with warnings.catch_warnings(action="ignore"):  # about several fill values, which it handles
        return xarray.decode_cf(xarray.Dataset({"values": variable}), decode_times=False)["values"].to_numpy()
