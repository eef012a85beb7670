"""Where each kind of georeferencing puts a pixel."""

import time

import netCDF4
import numpy as np
import pytest
import rasterio
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC

from data_io import storage
from data_io.findings import describe
from data_io.preparation.prepare import prepare
from data_io.scenes.opening import open_scene
from data_io.scenes.viirs import geolocation_file
from tests import making
from tests.data_io.test_values import labelled, netcdf

PIXELS = np.random.default_rng(0).integers(255, size=(3, 96, 96), dtype=np.uint8)
BOXES = making.found(making.truth((20, 30, 40, 50), (62, 58, 82, 78)))
WORLD_FILE = "0.5\n0\n0\n-0.5\n500000.25\n4999999.75\n"
UTM = rasterio.CRS.from_epsg(32633).to_wkt()


def centres(path):
    with open_scene(path) as scene:
        found = [each.centre for each in describe(scene, BOXES, ["ship"])]
        assert scene.on_map == any(found)
    return found


def with_side_files(path):
    """A plain TIFF whose grid, CRS and mask of its last 24 columns are in files beside it."""
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(making.raster(path, PIXELS), "r+") as file:
        file.write_mask(np.broadcast_to(np.arange(96) < 72, (96, 96)).copy())
    making.write(path.with_suffix(".tfw"), WORLD_FILE)
    making.write(path.with_suffix(".tif.aux.xml"), f"<PAMDataset><SRS>{UTM}</SRS></PAMDataset>")
    return path


@pytest.mark.parametrize(
    ("image", "grid", "crs"),
    [
        ("a.png", "a.pgw", "a.png.aux.xml"),
        ("a.jpg", "a.jgw", "a.prj"),
        ("a.TIF", "a.TFW", "a.PRJ"),
        ("a.png", "a.wld", "a.prj"),
    ],
)
def test_a_world_file_places_a_picture(tmp_path, image, grid, crs):
    making.picture(tmp_path / image), making.write(tmp_path / grid, WORLD_FILE)
    assert centres(tmp_path / image) == [None, None]
    making.write(tmp_path / crs, f"<PAMDataset><SRS>{UTM}</SRS></PAMDataset>" if "aux" in crs else UTM)
    assert centres(tmp_path / image)[0] == pytest.approx((15.00019, 45.15330), abs=1e-5)


def test_control_points_and_a_sensor_model_place_a_raster(tmp_path):
    points = [
        GroundControlPoint(row, column, 15 + column / 1e4, 45 - row / 1e4) for row in (0, 96) for column in (0, 96)
    ]
    one, lon, lat = np.eye(20)[:3].tolist()
    model = RPC(0, 1, 45, 0.01, one, np.negative(lat).tolist(), -0.5, 100, 15, 0.01, one, lon, -0.5, 100)
    for options in ({"gcps": points, "crs": "EPSG:4326"}, {"rpcs": model}):
        path = making.raster(tmp_path / "a.tif", PIXELS, **options)
        assert centres(path)[0] == pytest.approx((15.003, 44.996), abs=2e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"crs": "EPSG:32633"},
        making.utm() | {"crs": "EPSG:4326"},
        {"crs": "EPSG:32633", "transform": Affine(1e-5, 0, 15, 0, -1e-5, 45)},
        {"crs": "IAU_2015:49900", "transform": Affine(1e-3, 0, 15, 0, -1e-3, 45)},
        making.utm() | {"crs": 'LOCAL_CS["site grid",UNIT["metre",1]]'},
        {"crs": "EPSG:4326", "gcps": [GroundControlPoint(n, n, 15, 45) for n in range(3)]},
    ],
    ids=["no transform", "metres as degrees", "degrees as metres", "Mars", "a local grid", "points on one line"],
)
def test_a_raster_that_is_not_on_the_earth_has_no_place(tmp_path, options):
    assert centres(making.raster(tmp_path / "a.tif", PIXELS, **options)) == [None, None]


def test_a_box_in_space_has_no_place_and_the_rest_goes_on(tmp_path):
    limb = {"crs": "+proj=geos +h=35786023 +lon_0=-75", "transform": Affine(5e4, 0, -6.8e6, 0, -5e4, 6.8e6)}
    in_space, on_earth = centres(labelled(tmp_path / "source/limb.tif", PIXELS, **limb))
    assert in_space is None and -140 < on_earth[0] < -75 and 20 < on_earth[1] < 60
    labelled(tmp_path / "source/utm.tif", PIXELS // 2 + PIXELS[:, ::-1] // 3, **making.utm())
    assert len(making.objects_in(prepare(tmp_path / "source", tmp_path / "out"))) == 2


def add_variables(path, **variables):
    with netCDF4.Dataset(path, "a") as file:
        for name, (dimensions, values, attributes) in variables.items():
            variable = file.createVariable(name, "f8", tuple(dimensions))
            variable[...] = values
            variable.setncatts(attributes)
    return path


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(
    ("dimensions", "west", "north", "step", "expected"),
    [
        (("lat", "lon"), 15, 45, -0.01, (15.3, 44.6)),
        (("lat", "lon"), 195, 45, 0.01, (-164.7, 45.4)),
        (("lon", "lat"), 15, 45, -0.01, (15.4, 44.7)),
    ],
)
def test_coordinate_variables_place_a_field(tmp_path, dimensions, west, north, step, expected, kind):
    steps = np.arange(96) + 0.5
    path = netcdf(tmp_path / "a.nc", PIXELS[0].astype("f4"), dimensions, kind)
    add_variables(path, lon=(["lon"], west + 0.01 * steps, {}), lat=(["lat"], north + step * steps, {}))
    assert centres(path)[0] == pytest.approx(expected)


def test_a_place_for_each_pixel_and_a_grid_mapping_place_a_field(tmp_path):
    rows, columns = np.mgrid[:96, :96] + 0.5
    path = netcdf(tmp_path / "swath.nc", PIXELS[0], coordinates="a b")
    east, north = {"units": "degrees_east"}, {"standard_name": "latitude"}
    add_variables(path, a=("yx", 179.8 + columns / 100, east), b=("yx", 45 - rows / 100, north))
    assert centres(path)[0] == pytest.approx((-179.9, 44.6), abs=1e-5)
    path, km = netcdf(tmp_path / "grid.nc", PIXELS[0], grid_mapping="crs"), {"units": "km"}
    add_variables(path, x=("x", 500 + columns[0] / 2000, km), y=("y", 5000 - rows[:, 0] / 2000, km))
    add_variables(path, crs=((), 0, {"crs_wkt": UTM}))
    assert centres(path)[0] == pytest.approx((15.00019, 45.15330), abs=1e-5)


def test_granules_with_no_geolocation_share_one_listing_and_find_a_partner_that_comes_later(tmp_path, monkeypatch):
    granules = [str(making.write(tmp_path / f"VNP02DNB.A2020001.{hour:02}00.002.1.nc", "")) for hour in range(20)]
    listed, children = [], storage.children
    monkeypatch.setattr(storage, "children", lambda folder: listed.append(folder) or children(folder))
    assert not any(map(geolocation_file, granules)) and len(listed) == 1
    time.sleep(0.02)  # the folder's time must move on
    partner = making.write(tmp_path / "VNP03DNB.A2020001.0000.002.2.nc", "")
    assert geolocation_file(granules[0]) == str(partner)
