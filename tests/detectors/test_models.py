import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

from detectors import tensor_file
from detectors.build import build_model, fit_to_boxes, measure_size, sees_whole_window
from detectors.errors import InputError
from detectors.weights import Weights, WeightsHeader
from ray_jobs.experiment import bundled, load_experiment
from tests import making

VARIANTS = [
    *((name,) for name in bundled("models")),
    ("dcat", "model.mdrc=after_conv", "model.dilations=4"),
    ("dcat", "model.mdrc=c3", "model.attention_site=c3"),
    ("yolov5s", "model.attention=cbam"),
    ("dcat", "model.attention=transformer"),
    ("dcat", "model.attention=vit", "model.token_stages=3"),
    ("yolox", "model.p2=true", "model.neck=bifpn", "model.backbone=lsk"),
    ("dcff", "model.context=backbone", "model.context_fusion=gate"),
]


def spec(name, *settings):
    return load_experiment(name, settings).model


def weights_of(model, model_spec, bands):
    fields = {"preprocessing": {}, "largest_object": 9, "confidence": 0.3, "nms_iou": 0.5}
    return Weights(model, WeightsHeader(spec=model_spec, bands=bands, classes=["a", "é", "no"], **fields))


@pytest.mark.parametrize(("scale", "published"), [("s", 11_136_761), ("n", 3_011_433)])
def test_yolov8_has_the_published_parameters(scale, published):
    fixed_dfl_weights = 16
    model = build_model(spec("yolov8s", f"model.scale={scale}"), 3, 3)
    assert sum(parameter.numel() for parameter in model.parameters()) == published - fixed_dfl_weights


@pytest.mark.parametrize(
    ("variant", "millions", "gflops"),
    [
        (("yolov5s",), 7.02, 15.8),
        (("yolov8s",), 11.13, 28.4),
        (("yolov8s", "model.context=bottlenecks"), 7.49, 19.4),
        (("yolov8s", "model.context=backbone"), 8.59, 22.5),
        (("dcff",), 7.57, 19.4),
        (("yolov8s_p2",), 10.63, 36.6),
        (("lska",), 11.13 + 1.07, 29.3),
    ],
)
def test_sizes(variant, millions, gflops):
    size = measure_size(spec(*variant))
    assert size.parameters / 1e6 == pytest.approx(millions, abs=0.01)
    assert size.gflops == pytest.approx(gflops, abs=0.1)


@pytest.mark.parametrize(
    ("name", "classes", "millions", "gflops"),
    [("yolox", 80, 9.0, 26.8), ("bifpn", 3, 7.3, 25.2), ("afpn", 3, 8.9, None), ("mask_rcnn", 3, 41, None)],
)
def test_rivals_are_within_5_percent_of_their_published_sizes(name, classes, millions, gflops):
    size = measure_size(spec(name), classes=classes, side=640 if gflops else 64)
    assert size.parameters / 1e6 == pytest.approx(millions, rel=0.05)
    assert gflops is None or size.gflops == pytest.approx(gflops, rel=0.05)


@pytest.mark.parametrize("variant", [each for each in VARIANTS if not sees_whole_window(spec(*each))], ids=" ".join)
def test_a_model_that_may_get_smaller_windows_ignores_what_lies_far_away(variant):
    model_spec = fit_to_boxes(spec(*variant, "model.scale=n"), np.random.default_rng(0).uniform(5, 60, (50, 2)))
    model, images = build_model(model_spec, 1, 1).double().eval(), torch.rand(1, 1, 32, 4096).double()
    model(images.requires_grad_()).logits.flatten()[0].backward()
    assert images.grad[..., :32].any() and not images.grad[..., -32:].any()


@pytest.mark.parametrize("name", bundled("models"))
def test_scales_grow(name):
    with torch.device("meta"):
        models = [build_model(spec(name, f"model.scale={scale}"), 1, 1) for scale in "nsml"]
    sizes = [sum(parameter.numel() for parameter in model.parameters()) for model in models]
    assert sizes == sorted(set(sizes))


@pytest.mark.parametrize("variant", VARIANTS, ids=" ".join)
def test_a_model_trains_saves_and_reloads(variant):
    bands = 1 if "dcat" in variant else 5
    learner = making.learner(*variant, "recipe.lr=1e-5", bands=bands)
    batch = making.batch([making.scattered(np.random.default_rng(0), 9, 64, 4, 60, 3), making.truth()], bands=bands)
    making.step(learner, batch)  # autograd refuses a parameter that the loss doesn't reach
    assert learner.is_finite()

    model_spec = spec(*variant, "model.scale=n")
    saved = weights_of(learner.ema, model_spec, bands)
    loaded = Weights.from_bytes(saved.to_bytes(), "file")
    assert loaded.header == saved.header
    torch.testing.assert_close(loaded.model.state_dict(), learner.ema.state_dict(), rtol=0, atol=0)
    # Statistics from one small batch amplify float32's rounding. The two-stage head has nothing to
    # fold, and casts.
    exact = torch.float32 if model_spec.family == "rcnn" else torch.float64
    images = torch.from_numpy(batch.images).to(exact) / 255
    folded, original = loaded.model.to(exact).folded(), loaded.model
    torch.testing.assert_close(
        folded.head.decode(folded(images)), original.head.decode(original(images)), atol=5e-3, rtol=0
    )


def test_anchors_are_fitted_unless_given():
    centres = np.array([(4 * 1.6**n, 6 * 1.6**n) for n in range(9)])
    sizes = np.repeat(centres, 50, axis=0) * np.random.default_rng(0).uniform(0.97, 1.03, (450, 2))
    fitted = fit_to_boxes(spec("dcat"), sizes)
    np.testing.assert_allclose(fitted.anchors, centres, rtol=0.02)
    assert fit_to_boxes(fitted, sizes * 2) == fitted
    assert fit_to_boxes(spec("dcat"), np.array([[10.0, 20.0]])).anchors == ((10, 20),) * 9


def test_loading_weights_never_runs_code(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(InputError, match=r"best\.pt is cut off, or is not a satdet weights file"):
        Weights.from_bytes(pickle.dumps(MakesAFile()), "best.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (safetensors.torch.save({"x": torch.zeros(1)}), "another tool"),
        (tensor_file.pack("checkpoint", 1, {}, {}), "holds a checkpoint"),
        (tensor_file.pack("weights", 9, {}, {}), "has format 9.*Upgrade"),
        (tensor_file.pack("weights", 1, {"x": torch.zeros(99)}, {})[:-9], "cut off"),
    ],
)
def test_other_files_are_refused_by_name(data, message):
    with pytest.raises(InputError, match=message):
        Weights.from_bytes(data, "file")
