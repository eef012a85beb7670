"""Places, polygons and waves."""

import json
from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest
import rasterio
from PIL import Image

from data_io import geo
from data_io.findings import describe
from data_io.scenes.opening import open_scene
from data_io.synthetic.granules import AIRGLOW, ORBIT_KM, Granule, generate_granule, write_granule
from data_io.waves import measure_wave
from data_io.writers import to_csv, to_geojson
from tests import making

ROWS, COLUMNS = np.mgrid[:320, :900] + 0.5
DEGREES = 0.007
KM = np.radians(DEGREES) * 6370


def signed_area(ring):
    x, y = np.array(ring).T
    return (x[:-1] * y[1:] - x[1:] * y[:-1]).sum() / 2


def packet(box, wavelength, orientation):
    """A wave in a box, with its vector `orientation` degrees clockwise from the image's top."""
    along = COLUMNS * np.sin(np.radians(orientation)) - ROWS * np.cos(np.radians(orientation))
    inside = (box[0] < COLUMNS) & (box[2] > COLUMNS) & (box[1] < ROWS) & (box[3] > ROWS)
    return inside * np.sin(2 * np.pi * along / wavelength)


def granule_file(folder, radiance, west=20.0, heading=0):
    """On the equator, with the image's top towards `heading`."""
    places = (COLUMNS - 450 - 1j * (ROWS - 160)) * DEGREES * np.exp(-1j * np.radians(heading))
    granule = Granule(radiance, (west + places.real + 180) % 360 - 180, places.imag, making.truth())
    return write_granule(granule, str(folder), "sdr", datetime(2020, 1, 1))


def turn(first, second):
    return abs((first - second + 90) % 180 - 90)


@pytest.mark.parametrize(("wavelength", "orientation"), [(8, 30), (13, 0), (16, 0), (22, 90), (35, 118), (50, 171)])
@pytest.mark.parametrize("heading", [0, 192])
def test_a_wave_is_measured_through_stripes_noise_and_city_lights(tmp_path, wavelength, orientation, heading):
    random, box = np.random.default_rng(wavelength), np.array([360, 70, 540, 250.0])
    stripes = np.resize(random.normal(0, 0.15, 16), 320) + np.repeat(random.normal(0, 0.1, 20), 16)
    glow = 1 + 0.08 * packet(box, wavelength, orientation) + stripes[:, None] + 0.4 * COLUMNS / 900
    glow += random.normal(0, 0.08, glow.shape) + 300 * (random.random(glow.shape) < 0.002)
    glow[96:112] = np.nan
    with open_scene(granule_file(tmp_path, AIRGLOW * glow, heading=heading)) as scene:
        wave = measure_wave(scene, box)
    assert (wave.wavelength_px, wave.wavelength_km) == pytest.approx((wavelength, wavelength * KM), rel=0.05)
    assert turn(wave.orientation, orientation + heading) < 5


def test_stripes_are_not_taken_for_the_wave_when_the_box_is_the_whole_width(tmp_path):
    box = np.array([0, 0, 900, 320.0])
    glow = 1 + 0.05 * packet(box, 30, 50) + 0.3 * np.sin(2 * np.pi * ROWS / 16)
    with open_scene(granule_file(tmp_path, glow)) as scene:
        assert measure_wave(scene, box).wavelength_px == pytest.approx(30, rel=0.02)


def test_a_picture_gives_pixels_a_raster_kilometres_and_a_blank_box_nothing(tmp_path):
    box = np.array([100, 50, 300, 250.0])
    pixels = (120 + 40 * packet(box, 20, 60)).astype(np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    making.raster(
        tmp_path / "a.tif", pixels[None], crs="EPSG:32633", transform=rasterio.Affine(100, 0, 480_000, 0, -100, 6e6)
    )
    with open_scene(tmp_path / "a.png") as picture, open_scene(tmp_path / "a.tif") as raster:
        assert measure_wave(picture, box) == (None, pytest.approx(20, rel=0.01), pytest.approx(60, abs=1))
        assert measure_wave(raster, box) == pytest.approx((2, 20, 60), rel=0.01)
        assert measure_wave(picture, box + 400 * np.array([1, 0, 1, 0])) is None


def test_a_wave_is_placed_and_scaled_where_the_line_of_sight_meets_the_airglow(tmp_path):
    box, radius = np.array([740, 100, 860, 220.0]), geo.MEAN_RADIUS_KM

    def under_the_layer(column):
        """By intersecting the line from the satellite,
        which is over the middle column, with the layer.
        """
        angle = np.radians((column - 450.5) * DEGREES)
        ground, satellite = radius * np.array([np.sin(angle), np.cos(angle)]), np.array([0, radius + ORBIT_KM])
        step = satellite - ground
        share = np.roots([step @ step, 2 * ground @ step, radius**2 - (radius + 87) ** 2]).max()
        return np.arctan2(*(ground + share * step))

    with open_scene(granule_file(tmp_path, 1 + 0.1 * packet(box, 20, 90), west=0.0)) as scene:
        wave, city = describe(scene, making.found(making.truth(box, box, labels=[0, 1])), ["gw", "noise"], ["gw"])
    assert city.centre == pytest.approx((350 * DEGREES, 0), abs=DEGREES / 20) and city.wavelength_px is None
    assert wave.centre[0] == pytest.approx(np.degrees(under_the_layer(800)) + DEGREES / 2, abs=DEGREES / 20)
    assert wave.wavelength_km == pytest.approx((under_the_layer(810) - under_the_layer(790)) * (radius + 87), rel=0.01)
    assert wave.wavelength_km < 0.93 * 20 * KM


def test_a_box_over_the_antimeridian_is_a_valid_split_polygon(tmp_path):
    with open_scene(granule_file(tmp_path, np.ones(ROWS.shape), west=180.0, heading=10)) as scene:
        objects = describe(scene, making.found(making.truth((400, 100, 500, 200))), ["noise"])
    [feature] = json.loads(b"".join(to_geojson(("a", each) for each in objects)))["features"]
    rings = [ring for [ring] in feature["geometry"]["coordinates"]]
    assert feature["geometry"]["type"] == "MultiPolygon" and len(rings) == 2
    assert all(ring[0] == ring[-1] and signed_area(ring) > 0 and np.abs(ring).max() == 180 for ring in rings)
    assert sum(map(signed_area, rings)) == pytest.approx((100 * DEGREES) ** 2, rel=1e-3)


@pytest.mark.parametrize("latitude", [89, -89])
def test_a_box_around_a_pole_covers_the_cap(latitude):
    parts = geo.polygon([(lon, latitude) for lon in (45, 135, -135, -45)])["coordinates"]
    assert sum(signed_area(ring) for [ring] in parts) == pytest.approx(360)


def test_a_synthetic_granule_is_dark_until_the_moon_rises(tmp_path):
    granule = generate_granule(np.random.default_rng(0), 64, 64)
    for layout, lunar_zenith, share in (("l1b", 130, 1), ("sdr", 80, 0)):
        with open_scene(
            write_granule(replace(granule, lunar_zenith=lunar_zenith), str(tmp_path), layout, datetime(2020, 1, 1))
        ) as scene:
            assert scene.dark_share() == share


def test_users_text_stays_text_in_a_table():
    objects = describe(None, making.found(making.truth((1, 2, 3, 4))), ["=1+1"])
    table = b"".join(to_csv([('a,"b".png', *objects)], False, False)).decode()
    assert table.splitlines()[1] == '"a,""b"".png",\'=1+1,0.9,1.0,2.0,3.0,4.0'
