"""Readers give physical values and a mask,
and a data set brings its scenes to one kind of imagery.
"""

import netCDF4
import numpy as np
import pytest
import rasterio
from PIL import Image, ImageOps

from data_io.imagery import Imagery, Layout
from data_io.preparation.prepare import prepare
from data_io.scenes import raster
from data_io.scenes.adjusted import adjusted
from data_io.scenes.opening import open_scene
from data_io.settings import DataSettings
from data_io.synthetic.texture import smooth_noise
from data_io.tiling import tiles
from detectors.errors import InputError
from detectors.structures import Window
from tests import making
from tests.data_io.test_prepare import CENTRED
from tests.data_io.test_scenes import RAMP, read


def netcdf(path, values, dimensions=("y", "x"), kind="NETCDF4", written=..., fill=None, **attributes):
    with netCDF4.Dataset(path, "w", format=kind) as file:
        for name, length in zip(dimensions, values.shape, strict=True):
            file.createDimension(name, length)
        variable = file.createVariable("field", values.dtype, dimensions, fill_value=fill)
        variable.set_auto_maskandscale(False)
        variable[written] = values[written]
        variable.setncatts(attributes)
    return path


def ground(seed, bands=3, side=64):
    random = np.random.default_rng(seed)
    return np.stack([1500 + 300 * smooth_noise(random, side, side, 8) for _ in range(bands)]).astype(np.uint16)


def labelled(path, pixels, properties=(), **options):
    making.write(path.with_suffix(".txt"), CENTRED)
    return making.raster(path, pixels, properties, **options)


def pixels_by_scene(dataset):
    scenes = (dataset.index(split).scene for split in dataset.manifest.splits)
    chips = (making.chips(dataset, split) for split in dataset.manifest.splits)
    pairs = (pair for own in zip(scenes, chips, strict=True) for pair in zip(*own, strict=True))
    return {name.decode(): chip for name, chip in pairs}


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_CLASSIC"])
@pytest.mark.parametrize(
    ("values", "options"),
    [
        (
            (RAMP[0] * 109).astype("u2").view("i2"),
            {"_Unsigned": "true", "valid_range": np.int16([0, -600]), "fill": -1},
        ),
        ((RAMP[0] * 100).astype("u2").view("i2"), {"_Unsigned": "true", "scale_factor": 0.0025, "add_offset": 180.0}),
        (RAMP[0].astype("u1").view("i1"), {"_Unsigned": "true", "fill": -1}),
        (RAMP[0].astype("f4"), {"written": np.s_[:15]}),
        (RAMP[0].astype("i2"), {"written": np.s_[:15], "scale_factor": 0.5}),
        (RAMP[0].astype("i4"), {"written": np.s_[:15]}),
        (RAMP[0].astype("f8"), {"missing_value": [3.0, 4.0], "valid_max": 500.0, "fill": 7}),
    ],
)
def test_a_netcdf_variable_reads_as_the_netcdf_library_reads_it(tmp_path, values, options, kind):
    with netCDF4.Dataset(path := netcdf(tmp_path / "a.nc", values, kind=kind, **options)) as file:
        expected = np.ma.asarray(file["field"][:])
    [found] = read(path)
    assert (np.ma.getmaskarray(found) == np.ma.getmaskarray(expected)).all() and found.count() >= 450
    np.testing.assert_allclose(found.compressed(), expected.compressed(), rtol=1e-6)


def test_a_valid_range_in_floats_on_packed_integers_is_physical(tmp_path):
    path = netcdf(tmp_path / "a.nc", RAMP[0].astype("i2"), add_offset=200.0, valid_range=np.float32([210, 299]))
    assert read(path).compressed().tolist() == list(range(210, 300))


def test_times_are_never_bands_and_a_single_one_is_a_scene(tmp_path):
    for values in (RAMP, np.resize(RAMP, (100, 20, 30))):
        with pytest.raises(InputError, match=f"{len(values)} times of field"):
            read(netcdf(tmp_path / "a.nc", values, ("time", "lat", "lon")))
    with netCDF4.Dataset(tmp_path / "records.nc", "w") as file:
        axes = [file.createDimension(*each) for each in (("record", None), ("y", 20), ("x", 30))]
        file.createVariable("field", "f4", axes)[:] = RAMP
    with pytest.raises(InputError, match="3 times of field"):
        read(tmp_path / "records.nc")
    assert (read(netcdf(tmp_path / "b.nc", RAMP[None], ("time", "level", "lat", "lon"))) == RAMP).all()


@pytest.mark.parametrize(("dtype", "fill"), [("f4", -9999), ("i2", -32768), ("f4", -3.4e38), ("f8", -999.9)])
def test_a_fill_that_is_not_declared_is_invalid(tmp_path, dtype, fill):
    values = RAMP.astype(dtype)
    values[:, :5] = fill
    for path in (making.raster(tmp_path / "a.tif", values), netcdf(tmp_path / "a.nc", values, ("band", "y", "x"))):
        assert read(path).count() == 3 * 15 * 30


def test_a_depth_that_happens_to_be_a_usual_fill_is_valid(tmp_path):
    assert read(making.raster(tmp_path / "a.tif", (RAMP - 999).astype("i2"))).count() == RAMP.size


def test_a_fill_that_leaves_the_objects_no_contrast_is_refused(tmp_path):
    values = ground(0, 1).astype("f4")
    values[:, :9] = -7e7
    labelled(tmp_path / "source/a.tif", values)
    with pytest.raises(InputError, match=r"objects of a\.tif no contrast.*nodata"):
        prepare(tmp_path / "source", tmp_path / "out")


def test_scale_and_offset_apply_band_by_band_after_nodata(tmp_path):
    scaling = {"scales": (1e-4, 1e-4, 2), "offsets": (-0.1, 0, 0)}
    pixels = read(making.raster(tmp_path / "a.tif", RAMP.astype("u2"), scaling, nodata=0))
    assert pixels[:, 0, 1].tolist() == pytest.approx([-0.0999, 0.0601, 2402]) and pixels.count() == RAMP.size - 1


def test_a_tiffs_pages_are_its_bands_but_for_previews_and_colour_frames(tmp_path):
    first, *others = map(Image.fromarray, RAMP.astype("u2"))
    first.save(tmp_path / "a.tif", save_all=True, append_images=[*others, first.resize((3, 2))])
    assert read(tmp_path / "a.tif").tolist() == RAMP.tolist()
    first.convert("RGB").save(tmp_path / "b.tif", save_all=True, append_images=[first.convert("RGB")])
    with pytest.raises(InputError, match="2 images with several bands"):
        read(tmp_path / "b.tif")


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_format_is_turned_as_its_orientation_tag_says(tmp_path, orientation, suffix):
    image = Image.fromarray(RAMP[0].astype("u2"))
    image.getexif()[0x0112] = orientation
    image.save(tmp_path / f"a{suffix}", exif=image.getexif())
    with open_scene(tmp_path / f"a{suffix}") as scene:
        window = Window(2, 3, 9, 17)
        assert scene.read(window)[0].tolist() == window.of(np.asarray(ImageOps.exif_transpose(image))).tolist()


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_whether_a_fourth_band_is_alpha_is_decided_once_for_a_data_set(tmp_path, dtype):
    coast, sea, cloud = ((ground(seed, 4) // 10).astype(dtype) for seed in range(3))
    sea[3], cloud[3] = 0, 255
    sea[3, 30:34, 30:34] = 255
    for name, pixels in {"sea": sea, "cloud": cloud}.items():
        labelled(tmp_path / f"source/{name}.tif", pixels, photometric="RGB", alpha="YES")
    assert prepare(tmp_path / "source", tmp_path / "out").preprocessing().bands == 3
    assert prepare(tmp_path / "source", tmp_path / "told", DataSettings(alpha="band")).preprocessing().bands == 4
    labelled(tmp_path / "source/coast.tif", coast, photometric="RGB", alpha="YES")
    dataset = prepare(tmp_path / "source", tmp_path / "out")
    assert all(chip.pixels.shape[0] == 4 and chip.pixels[0].all() for chip in pixels_by_scene(dataset).values())
    with open_scene(tmp_path / "source/sea.tif") as scene:
        assert dataset.preprocessing().comparable(scene)[0].read(scene.extent).count() == sea.size


def test_a_data_set_brings_its_scenes_to_the_same_bands_values_and_pixel_size(tmp_path):
    pixels, names = ground(0), {"descriptions": ("B04", "B03", "B02")}
    labelled(tmp_path / "s/train/plain.tif", pixels, names, **making.utm(metres=10))
    labelled(tmp_path / "s/val/other.tif", ground(1), names, **making.utm(9000, metres=10))
    labelled(tmp_path / "s/train/reversed.tif", pixels[::-1], {"descriptions": ("SR_B2", "SR_B3", "SR_B4")})
    labelled(tmp_path / "s/train/offset.tif", pixels + 1000, {"offsets": [-1000] * 3})
    labelled(tmp_path / "s/train/fine.tif", pixels.repeat(2, 1).repeat(2, 2), **making.utm(metres=5))
    dataset = prepare(tmp_path / "s", tmp_path / "out")
    chips = pixels_by_scene(dataset)
    for name, tolerance in (("reversed", 0), ("offset", 0), ("fine", 0.15)):
        chip, plain = chips[f"train/{name}.tif"], chips["train/plain.tif"]
        assert np.abs(chip.pixels - plain.pixels).max() <= tolerance
        assert chip.truth.boxes == pytest.approx(plain.truth.boxes)
    assert dataset.preprocessing().imagery.finest == pytest.approx((10, 10), rel=0.01)
    assert prepare(tmp_path / "s", tmp_path / "native", DataSettings(pixel_size="native")).preprocessing().window == 128


@pytest.mark.parametrize(
    ("odd", "properties", "options", "message"),
    [
        (ground(5) / 1e4, {}, {}, r"objects of odd\.tif no contrast"),
        (ground(5) * 1e4, {}, {}, r"no contrast.*odd\.tif"),
        (ground(5), {"descriptions": ("nir", "red", "green")}, {}, r"odd\.tif has the bands nir, red, green"),
        (ground(5), {"units": ["degC"] * 3}, {}, r"odd\.tif is in degC, but .* has K"),
        (ground(5), {}, making.utm(metres=30), r"odd\.tif has pixels of 30 m"),
    ],
)
def test_a_scene_that_cannot_be_brought_to_the_others_is_refused(tmp_path, odd, properties, options, message):
    usual = {"descriptions": ("red", "green", "blue"), "units": ["K"] * 3}
    for seed in range(3):
        labelled(tmp_path / f"s/{seed}.tif", ground(seed), usual, **making.utm(1000 * seed))
    labelled(tmp_path / "s/odd.tif", odd, properties, **options)
    with pytest.raises(InputError, match=message):
        prepare(tmp_path / "s", tmp_path / "out")


@pytest.mark.parametrize(
    ("learned", "given", "order"),
    [
        ("red,green,blue", "Blue,Green,Red,Near infrared", (2, 1, 0)),
        ("red,green,blue,", "nir,b,g,r", (3, 2, 1, 0)),
        ("red edge 1,red", "Red (665 nm),RedEdge1", (1, 0)),
        ("Sigma0_VV,Sigma0_VH", "vh,vv", (1, 0)),
        ("depth,slope", "Slope,Depth", (1, 0)),
        ("red,green,blue", "Band 1,Band 2,Band 3", (0, 1, 2)),
        ("scene 17", "scene 18", (0,)),
        ("VV,VH", "HH,HV", None),
        ("red,green,blue", "B2,B3,B4", None),
        ("B8,B4", "B8A,B4", None),
    ],
)
def test_bands_are_matched_by_their_names(learned, given, order):
    learned, given = (tuple(name or None for name in names.split(",")) for names in (learned, given))
    imagery = Imagery(names=learned, units=["m s**-1"] * len(learned))
    layout = Layout(given, ["m/s"] * len(given), (9, 9), None)
    if order:
        assert imagery.adjustment("a", layout).order == order
    else:
        with pytest.raises(InputError, match="a has the bands"):
            imagery.adjustment("a", layout)


@pytest.mark.parametrize("size", [(21, 30), (150, 97)])
def test_a_resampled_window_is_that_part_of_the_resampled_scene_and_fill_stays_out_of_it(tmp_path, size):
    pixels = ground(0).astype("f4")
    pixels[:, :, :20] = -9999
    with open_scene(making.raster(tmp_path / "a.tif", pixels)) as scene:
        view, window = adjusted(scene, range(3), size), Window(14, 5, 20, 25)
        whole = view.read(view.extent)
        np.testing.assert_allclose(view.read(window).filled(0), window.of(whole).filled(0), rtol=1e-4)
    assert whole.min() > 300 and whole.count() / whole.size == pytest.approx(44 / 64, abs=0.03)


def test_each_row_of_a_wide_striped_raster_is_decoded_once(tmp_path, monkeypatch):
    pixels, rows = np.tile(ground(0, 8), 20), []
    monkeypatch.setattr(raster, "SPOOLED_BYTES", 1000)
    stored = raster.RasterScene._stored
    monkeypatch.setattr(
        raster.RasterScene, "_stored", lambda self, part: rows.append(part.height) or stored(self, part)
    )
    with open_scene(path := making.raster(tmp_path / "a.tif", pixels, nodata=1500)) as scene:
        for window in tiles(scene.extent, 32, 0):
            assert scene.read(window).tolist() == np.ma.masked_equal(window.of(pixels), 1500).tolist()
    with rasterio.open(path) as file:
        assert not file.profile["tiled"] and sum(rows) == 64
