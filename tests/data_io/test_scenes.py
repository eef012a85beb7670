from datetime import datetime

import h5py
import numpy as np
import pytest
import rasterio
from PIL import Image

from data_io.scenes.opening import find_imagery, open_scene
from data_io.synthetic.granules import generate_granule, write_granule
from detectors.errors import InputError
from detectors.structures import Window
from tests import making

RAMP = np.arange(3 * 20 * 30).reshape(3, 20, 30)


def read(path, variable=None):
    with open_scene(path, variable) as scene:
        return scene.read(scene.extent)


def hdf5(path, attributes=(), **datasets):
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            file.create_dataset(name, data=values).attrs.update(attributes)
    return path


@pytest.mark.parametrize(("layout", "combined"), [("l1b", False), ("sdr", False), ("sdr", True)])
def test_a_granule_gives_its_radiance_masked_and_its_paired_geolocation(tmp_path, layout, combined):
    random = np.random.default_rng(0)
    write_granule(generate_granule(random, 96, 128), str(tmp_path), layout, datetime(2020, 3, 4, 5, 12), combined)
    granule = generate_granule(random, 96, 128)
    uri = write_granule(granule, str(tmp_path), layout, datetime(2020, 3, 4, 5, 6), combined)
    assert len(find_imagery([str(tmp_path)])) == 2
    with open_scene(uri) as scene:
        window = Window(10, 0, 100, 96)
        assert scene.night_band
        np.testing.assert_allclose(scene.read(window)[0].filled(np.nan), window.of(granule.radiance), rtol=1e-6)
        places = scene.lon_lat(np.column_stack([np.full(96, 7.5), np.arange(96) + 0.5]))
    written = np.column_stack([granule.longitude[:, 7], granule.latitude[:, 7]])
    kept = np.isfinite(written[:, 0])
    np.testing.assert_allclose(places[kept], written[kept], atol=1e-5)
    assert kept.sum() == 80 and np.ptp(np.diff(places, axis=0), axis=0).max() < 1e-4, "the lost scan is bridged"


def test_an_authors_patch_is_night_band_with_every_fill_code_masked(tmp_path):
    radiance = np.full((32, 32), 1e-9, np.float32)
    radiance[0, :4] = -999.3, -999.9, np.nan, -2e-10
    with open_scene(hdf5(tmp_path / "2020001.0100_00.h5", DNB_observations=radiance)) as scene:
        assert scene.night_band and scene.lon_lat(np.zeros((1, 2))) is None
        assert scene.read(scene.extent).mask[0, 0, :5].tolist() == [True, True, True, False, False]


def test_hdf5_fill_and_valid_range_apply_before_scaling(tmp_path):
    attributes = {"_FillValue": 5, "valid_min": 2, "valid_max": 500, "scale_factor": 0.5, "add_offset": 10}
    pixels = read(hdf5(tmp_path / "a.nc", attributes, w=RAMP[0].astype(">i2"), lat=RAMP[1], time=np.arange(3)))
    assert pixels[0, 0, :7].tolist() == [None, None, 11, 11.5, 12, None, 13]
    assert pixels.max() == 260


@pytest.mark.parametrize("stored", [RAMP, RAMP.transpose(1, 2, 0)])
def test_hdf5_bands_may_come_first_or_last(tmp_path, stored):
    with open_scene(hdf5(tmp_path / "a.h5", image=stored)) as scene:
        assert (scene.read(Window(2, 3, 9, 8)) == RAMP[:, 3:8, 2:9]).all()


def test_several_images_in_one_file_need_a_name(tmp_path):
    path = hdf5(tmp_path / "a.h5", u=RAMP[0], **{"wind/v": RAMP[1]})
    with pytest.raises(InputError, match=r"data\.variable=NAME, one of: u, wind/v"):
        read(path)
    assert (read(path, "v") == RAMP[1]).all()


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32", "float64"])
def test_a_deep_raster_keeps_its_values_and_masks_nodata(tmp_path, dtype):
    values = np.concatenate([RAMP, RAMP[:2]]).astype(dtype)
    pixels = read(making.raster(tmp_path / "a.TIF", values, nodata=7))
    assert pixels.dtype == dtype and (pixels.data == values).all() and (pixels.mask == (values == 7)).all()


def test_an_8_bit_pixel_is_nodata_only_if_every_band_is(tmp_path):
    values = np.full((3, 20, 30), 9, np.uint8)
    values[0, 0, 0] = values[:, 0, 1] = 255
    assert read(making.raster(tmp_path / "a.tif", values, nodata=255)).mask[:, 0, :2].tolist() == [[False, True]] * 3


@pytest.mark.parametrize("side", [5, 300])
def test_near_infrared_that_gdal_tagged_as_alpha_is_a_band_and_masks_nothing(tmp_path, side):
    values = np.random.default_rng(0).integers(1, 255, (4, side, side), np.uint8)
    values[3, : side // 2] = 0  # water
    with rasterio.open(making.raster(tmp_path / "a.tif", values)) as file:
        assert file.colorinterp[3].name == "alpha"
    assert read(tmp_path / "a.tif").tolist() == values.tolist()


def test_alpha_is_a_mask_and_not_a_band(tmp_path):
    values = np.full((4, 20, 30), 200, np.uint8)
    values[3, :5] = 0
    Image.fromarray(values.transpose(1, 2, 0)).save(tmp_path / "a.png")
    for path in (tmp_path / "a.png", making.raster(tmp_path / "a.tif", values, photometric="RGB", alpha="YES")):
        assert read(path).shape == (3, 20, 30) and read(path).count() == 3 * 15 * 30


@pytest.mark.parametrize("bands", [1, 3])
def test_a_16_bit_png_keeps_its_depth(tmp_path, bands):
    values = RAMP[:bands].astype(np.uint16)
    assert (read(making.raster(tmp_path / "a.png", values, driver="PNG")) == values).all()


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_a_palette_is_applied(tmp_path, suffix):
    image = Image.fromarray(np.eye(20, dtype=np.uint8))
    image.putpalette([1, 2, 3, 40, 50, 60])
    image.save(tmp_path / f"a{suffix}")
    assert read(tmp_path / f"a{suffix}")[:, 0, :2].T.tolist() == [[40, 50, 60], [1, 2, 3]]


def test_a_photo_is_turned_as_labelling_tools_show_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert read(tmp_path / "a.jpg").shape == (3, 30, 20)


def test_a_rasters_positions_follow_its_transform(tmp_path):
    transform = rasterio.Affine(0, 10, 500_000, 10, 0, 0)  # rotated, with its corner on UTM 31's central meridian
    path = making.raster(tmp_path / "a.tif", RAMP.astype("uint16"), crs="EPSG:32631", transform=transform)
    with open_scene(path) as scene:
        places = scene.lon_lat(np.array([[0, 0], [10, 0]]))
    np.testing.assert_allclose(places, [[3, 0], [3, 100 / 0.9996 / 110_574]], atol=1e-7)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.h5"])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_cut_off_file_is_named(tmp_path, name, kept):
    path = hdf5(tmp_path / name, image=RAMP) if name == "a.h5" else making.picture(tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read(path)
