"""Synthetic VIIRS Day/Night Band granules in NASA's and NOAA's layouts, with labels.

They show airglow with ring and plane wave packets, city lights, cloud, scan stripes, noise and
fill.
"""

from __future__ import annotations

import io
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal
from xml.etree import ElementTree

import h5py
import numpy as np

from data_io import geo, storage
from data_io.scenes.geolocation import LAYOUTS
from data_io.scenes.viirs import RADIANCES
from data_io.synthetic.texture import smooth_noise
from detectors import boxes as box_ops
from detectors.structures import Array, Truth, Window

Layout = Literal["l1b", "sdr"]
CLASSES = ("gw", "noise")
AIRGLOW = 1e-9
"""W cm-2 sr-1."""
SCAN_ROWS = 16
ORBIT_KM = 830.0
PIXEL_DEGREES = 0.00675
PIXELS_PER_PACKET = 400**2


@dataclass(frozen=True)
class Granule:
    """A synthetic granule.

    `radiance`, `longitude` and `latitude` are NaN where a file has fill.
    """

    radiance: Array
    longitude: Array
    latitude: Array
    truth: Truth
    lunar_zenith: float = 130.0


def generate_granule(random: np.random.Generator, height: int = 3216, width: int = 4064) -> Granule:
    extent = Window(0, 0, width, height)
    cloud = np.clip(smooth_noise(random, height, width, 300, 5) - 0.7, 0, None)
    glow = 1 + 0.06 * smooth_noise(random, height, width, 500, 2) + 0.5 * cloud
    boxes, labels = [], []
    for number in range(max(height * width // PIXELS_PER_PACKET, 3)):
        is_city = number % 3 == 2
        radii = random.uniform(15, 45, 2) if is_city else random.uniform(50, 130, 2)
        [box] = box_ops.from_centres(random.uniform(0.05, 0.95, (1, 2)) * (width, height), 2 * radii)
        window = Window(*box_ops.clip(box, extent).astype(int).tolist())
        rows, columns = np.mgrid[window.top : window.bottom, window.left : window.right]
        across, down = columns - (box[0] + radii[0]), rows - (box[1] + radii[1])
        envelope = np.clip(3 * (1 - np.hypot(across / radii[0], down / radii[1])), 0, 1)
        window.of(glow)[:] += envelope * (_city(random, across) if is_city else _wave(random, across, down))
        boxes.append(window)
        labels.append(int(is_city))

    detectors = np.resize(1 + 0.02 * random.standard_normal(SCAN_ROWS), height)
    scans = np.repeat(1 + 0.015 * random.standard_normal(height // SCAN_ROWS + 1), SCAN_ROWS)[:height]
    noise_towards_edges = 0.04 + 0.3 * np.linspace(-1, 1, width) ** 8  # some values there are negative
    glow = glow * (detectors * scans)[:, None] + noise_towards_edges * random.standard_normal(
        (height, width), np.float32
    )
    lost_scan = SCAN_ROWS * random.integers(height // SCAN_ROWS)
    longitude, latitude = _swath(random, height, width)
    for values in (glow, longitude, latitude):
        values[lost_scan : lost_scan + SCAN_ROWS] = np.nan
    return Granule(AIRGLOW * glow, longitude, latitude, Truth(np.array(boxes, np.float32), np.array(labels)))


def _wave(random: np.random.Generator, across: Array, down: Array) -> Array:
    heading = random.uniform(0, 2 * np.pi)
    east, south = np.cos(heading), np.sin(heading)
    if random.random() < 0.5:
        distance = across * east + down * south
    else:
        source = random.uniform(0, 150)
        distance = np.hypot(across + source * east, down + source * south)
    return np.asarray(random.uniform(0.06, 0.18) * np.sin(2 * np.pi * distance / random.uniform(12, 40)))


def _city(random: np.random.Generator, across: Array) -> Array:
    return np.asarray(0.5 + 200 * random.random(across.shape) ** 60)


def _swath(random: np.random.Generator, height: int, width: int) -> tuple[Array, Array]:
    """A descending pass, tilted from north as a polar orbit is."""
    places = (np.arange(width) - width / 2 - 1j * (np.arange(height)[:, None] - height / 2)) * np.exp(-0.2j)
    latitude = random.uniform(-45, 45) + PIXEL_DEGREES * places.imag
    longitude = random.uniform(-180, 180) + PIXEL_DEGREES * places.real / np.cos(np.radians(latitude))
    return (longitude + 180) % 360 - 180, latitude


def _angles(granule: Granule) -> list[Array]:
    """The satellite's zenith and azimuth, from above each row's middle,
    and the Sun's and the Moon's zenith.
    """
    east, north, up = geo.axes(np.stack([granule.longitude, granule.latitude], 2).reshape(-1, 2).astype(np.float32))
    shape = granule.longitude.shape
    overhead = up.reshape(*shape, 3)[:, shape[1] // 2].repeat(shape[1], axis=0)
    sight = overhead * (geo.MEAN_RADIUS_KM + ORBIT_KM) - up * geo.MEAN_RADIUS_KM
    x, y, z = ((sight * axis).sum(axis=1).reshape(shape) for axis in (east, north, up))
    zenith, azimuth = np.degrees(np.arctan2(np.hypot(x, y), z)), np.degrees(np.arctan2(x, y))
    return [zenith, azimuth, np.full(shape, 140.0), np.full(shape, granule.lunar_zenith)]


def write_granule(granule: Granule, folder: str, layout: Layout, start: datetime, combined: bool = False) -> str:
    """Writes the radiance and geolocation files, and returns the first.

    An SDR may hold both, with `combined`.
    """
    end, made = start + timedelta(minutes=6), start + timedelta(hours=5)
    if layout == "l1b":
        names = [f"VNP0{n}DNB.A{start:%Y%j.%H%M}.002.{made + timedelta(minutes=n):%Y%j%H%M%S}.nc" for n in (2, 3)]
        paths, fill = (RADIANCES[0], *LAYOUTS[0]), -999.9
    else:
        rest = f"npp_d{start:%Y%m%d}_t{start:%H%M%S}0_e{end:%H%M%S}0_b00001_c{made:%Y%m%d%H%M%S}"
        names = [f"{product}_{rest}{n:06}_synthetic.h5" for n, product in enumerate(("SVDNB", "GDNBO"))]
        paths, fill = (RADIANCES[1], *LAYOUTS[1]), -999.3
    datasets = list(zip(paths, (granule.radiance, granule.longitude, granule.latitude, *_angles(granule)), strict=True))
    files = {f"GDNBO-{names[0]}": datasets} if combined else {names[0]: datasets[:1], names[1]: datasets[1:]}
    for name, contents in files.items():
        buffer = io.BytesIO()
        with h5py.File(buffer, "w") as file:
            file.attrs.update(title="Synthetic granule, made by satdet", time_coverage_start=f"{start.isoformat()}Z")
            for path, values in contents:
                stored = np.nan_to_num(values, nan=fill).astype("<f4" if layout == "l1b" else ">f4")
                dataset = file.create_dataset(path, data=stored, chunks=(SCAN_ROWS, stored.shape[1]))
                if layout == "l1b":
                    dataset.attrs["_FillValue"] = np.float32(fill)
        storage.write_bytes(storage.join(folder, name), buffer.getvalue())
    return storage.join(folder, next(iter(files)))


def write_voc(uri: str, truth: Truth, size: Window) -> None:
    """Labels as LabelImg would save them for the PNG of the same stem."""

    def add(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
        element = ElementTree.SubElement(parent, tag)
        for name, value in children.items():
            ElementTree.SubElement(element, name).text = str(value)
        return element

    root = ElementTree.Element("annotation")
    add(root, "filename").text = f"{storage.stem(uri)}.png"
    add(root, "size", width=size.width, height=size.height, depth=1)
    for (left, top, right, bottom), label in zip(truth.boxes.round().astype(int), truth.labels, strict=True):
        add(add(root, "object", name=CLASSES[label]), "bndbox", xmin=left, ymin=top, xmax=right, ymax=bottom)
    storage.write_bytes(uri, ElementTree.tostring(root))


def write_labelled_granules(folder: str, count: int, height: int = 768, width: int = 1024, seed: int = 0) -> None:
    """Granules of both layouts in turn, each with a VOC file for the whole of it."""
    random = np.random.default_rng(seed)
    for number in range(count):
        granule = generate_granule(random, height, width)
        uri = write_granule(
            granule, folder, "sdr" if number % 2 else "l1b", datetime(2020, 1, 1, 1) + timedelta(number)
        )
        write_voc(storage.join(folder, f"{storage.stem(uri)}.xml"), granule.truth, Window.around(granule.radiance))
