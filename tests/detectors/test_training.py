import copy
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from detectors.build import build_model
from detectors.checkpoint import Checkpoint
from detectors.errors import InputError, RunError
from detectors.hardware import Hardware
from detectors.training.muon import kernels_for_muon, orthogonalisers
from detectors.training.optimisers import Optimiser
from detectors.training.ranks import Ranks
from detectors.training.settings import recent_weight
from ray_jobs.experiment import load_experiment
from tests import making


def test_the_dcff_papers_rate_warms_up_then_falls_from_a_hundredth_to_a_ten_thousandth():
    recipe = load_experiment("dcff", ["recipe=paper"]).recipe
    assert recipe.lr_for(0, 1.5) == pytest.approx(0.005)
    assert recipe.lr_for(150, 150.1) == pytest.approx(0.00505)
    assert recipe.lr_for(300, 300) == pytest.approx(1e-4)


def test_the_dcat_papers_rate_is_a_cosine():
    recipe = load_experiment("dcat", ["recipe=paper"]).recipe
    assert recipe.lr_for(25, 25.1) == pytest.approx(1e-4 + 0.0099 * (1 + 0.5**0.5) / 2)


def test_the_fast_rate_holds_before_it_falls():
    recipe = load_experiment("dcff", ["recipe.epochs=10", "recipe.lr=1", "recipe.hold=0.4"]).recipe
    assert [recipe.lr_for(epoch, epoch) for epoch in (1, 4, 7, 10)] == pytest.approx([1, 1, 0.505, 0.01])


def test_the_average_moves_by_the_steps_share_of_its_span():
    learner = making.learner("yolov8s", "recipe.ema=0.5")
    before = next(learner.ema.parameters()).clone()
    making.step(learner, making.batch([making.truth((8, 8, 30, 30))] * 2), 0.9, 1.0)
    live = next(learner.model.parameters())
    assert not torch.equal(live, before)
    torch.testing.assert_close(next(learner.ema.parameters()), 0.8 * before + 0.2 * live)
    assert recent_weight(0, 0.1, 0.5) == recent_weight(5, 5.1, 0) == 1


def test_running_statistics_move_by_the_scheduled_momentum():
    learner, batch = making.learner(), making.batch([making.truth((8, 8, 30, 30))] * 2)
    plain = copy.deepcopy(learner.ema).train()
    for norm in plain.modules():
        norm.momentum = 0.2
    plain(torch.from_numpy(batch.images) / 255)
    making.step(learner, batch, 0.99, 1)
    for name, statistic in learner.model.named_buffers():
        torch.testing.assert_close(statistic, plain.get_buffer(name), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_the_flat_optimiser_steps_as_torchs_own_does(name):
    learner = making.learner("yolov5s", f"recipe.optimiser={name}")
    optimiser, plain = learner.optimiser, copy.deepcopy(learner.ema).requires_grad_()
    groups = [
        {"params": [weight for weight in plain.parameters() if (weight.ndim > 1) == wide], "weight_decay": 0.05 * wide}
        for wide in (True, False)
    ]
    theirs = (
        torch.optim.SGD(groups, 0.1, 0.9, nesterov=True)
        if name == "sgd"
        else torch.optim.AdamW(groups, 0.1, (0.9, 0.99))
    )
    optimiser.rate.fill_(0.1)
    for _ in range(2):
        optimiser.gradient.normal_(0, 1e-3)
        for key, gradient in making.gradients(learner).items():
            plain.get_parameter(key).grad = gradient
        optimiser.step(), theirs.step()
    torch.testing.assert_close(dict(learner.model.named_parameters()), dict(plain.named_parameters()))


def test_a_step_that_overflows_float16_changes_no_weight_and_lowers_the_scale():
    learner = making.learner("yolov5s", "recipe.weight_decay=0", hardware=Hardware("cpu", "float16"))
    learner.scaler.update(2.0**60)
    before = learner.optimiser.weights.values.clone()
    making.step(learner, making.batch([making.truth((8, 8, 30, 30))] * 2))
    assert learner.optimiser.weights.values.equal(before) and learner.scaler.get_scale() == 2.0**59
    assert not any(buffer.any() for buffer in learner.optimiser.buffers())


@pytest.mark.parametrize(
    ("name", "recipe", "precision"),
    [
        ("dcff", "fast", making.HALF),
        ("dcat", "paper", "float32"),
        ("yolov5s", "fast", "float16"),
        ("swin", "fast", "float32"),
    ],
)
def test_a_resumed_training_ends_with_identical_weights(dataset, name, recipe, precision):
    def make():
        return making.trainer(
            dataset, name, f"recipe={recipe}", "recipe.epochs=4", hardware=Hardware("cpu", precision), choose_best=True
        )

    unbroken, resumed = make(), make()
    for record in unbroken.epochs():
        if record.epoch == 2:
            resumed.restore(Checkpoint.from_bytes(unbroken.checkpoint().to_bytes(), "file"))
    assert [record.epoch for record in resumed.epochs()] == [3, 4]
    torch.testing.assert_close(resumed.checkpoint().groups, unbroken.checkpoint().groups, rtol=0, atol=0)
    assert [record.losses for record in resumed.history] == [record.losses for record in unbroken.history]


def test_with_a_test_split_the_best_epoch_is_chosen_on_validation_and_scored_on_test(dataset, monkeypatch):
    trainer = making.trainer(dataset, "yolov8s", "recipe.epochs=3", choose_best=True)
    real, calls, scores, stems = trainer.evaluate("val"), [], iter([0.2, 0.6, 0.4, 0.1]), []

    def evaluate(split, confidence=None):
        calls.append((split, confidence))
        stems.append(next(trainer.learner.ema.parameters()).clone())
        score = next(scores)
        return real.model_copy(update={"map50_95": score, "confidence": score / 2})

    monkeypatch.setattr(trainer, "evaluate", evaluate)
    list(trainer.epochs())
    assert trainer.conclude().map50_95 == 0.1
    assert calls == [("val", None)] * 3 + [("test", 0.3)]
    assert torch.equal(stems[3], stems[1]) and not torch.equal(stems[3], stems[2])


@pytest.mark.parametrize(("capability", "precision"), [((9, 0), "bfloat16"), ((7, 5), "float16"), ((6, 1), "float32")])
def test_a_gpus_precision_follows_its_generation(capability, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_60", "sm_90a"])
    assert Hardware.detect() == Hardware("cuda", precision)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_120"])
    with pytest.raises(InputError, match="has no kernels for the card"):
        Hardware.detect()


@pytest.mark.parametrize(("features", "precision"), [({"avx512_bf16": True}, "bfloat16"), ({"avx2": True}, "float32")])
def test_a_cpu_uses_bfloat16_only_where_it_is_native(features, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert Hardware.detect("cpu") == Hardware("cpu", precision)


@pytest.mark.parametrize("shape", [(8, 16, 3), (9, 11, 1), (64, 8, 1)])
def test_muon_moves_a_kernel_as_torchs_own_moves_a_matrix(shape):
    recipe = load_experiment("dcff").recipe
    torch.manual_seed(0)
    layers = making.EXACT.place(torch.nn.Sequential(torch.nn.Conv2d(*shape), torch.nn.Conv2d(*shape)))
    matrix = torch.nn.Parameter(layers[1].weight.detach().flatten(1).clone())
    start = matrix.detach().clone()
    ours = Optimiser(layers, recipe, "float32", Ranks())
    ours.rate.fill_(0.1)
    theirs = torch.optim.Muon([matrix], 0.1, recipe.weight_decay, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        gradients = ours.weights.views(ours.gradient.normal_(0, 0.01), list(ours.weights.tensors))
        matrix.grad = gradients["1.weight"].flatten(1).clone()
        ours.step(), theirs.step()
    own, other = ((weight.detach().flatten(1) - start).flatten() for weight in (layers[1].weight, matrix))
    assert torch.cosine_similarity(own, other, dim=0) > 0.95 and 0.9 < own.norm() / other.norm() < 1.3


@pytest.mark.parametrize(
    ("name", "hidden", "output"),
    [
        ("mask_rcnn", "head.regions.box_head.fc6", "head.regions.box_predictor.head.bbox_pred"),
        ("swin", "backbone.stages.3.7.1.mlp.3", "head.box_branches.0.2"),
        ("lsknet", "backbone.stages.3.1.1.1.3", "head.box_branches.0.2"),
        ("dcff", "neck.downsamplers.0.conv", "neck.upsamplers.1.offsets"),
    ],
)
def test_muon_takes_hidden_layers_of_any_kind_and_no_output(name, hidden, output):
    experiment = load_experiment(name, ["model.scale=n"])
    model = build_model(experiment.model, 3, 3)
    taken = kernels_for_muon(model)
    assert model.get_parameter(f"{output}.weight").ndim > 1
    assert f"{hidden}.weight" in taken and f"{output}.weight" not in taken


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-6, 1, 1e4])
def test_orthogonalising_keeps_the_singular_vectors_and_brings_their_values_near_one(dtype, size):
    def orthogonalise(matrix, dtype):
        x = matrix.to(dtype)
        return orthogonalisers(x @ x.mT) @ x

    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(32, 288), full_matrices=False)
    result = orthogonalise((left * size * torch.logspace(0, -1.5, 32) @ right)[None], dtype)[0].float()
    torch.testing.assert_close(left.T @ result @ right.T, torch.eye(32), atol=0.25, rtol=0)
    dominated = orthogonalise(size * torch.outer(left[:, 0], right[0])[None], dtype)[0].float()
    assert torch.linalg.matrix_norm(dominated, 2) < 1.2


@pytest.mark.parametrize("misleading", [False, True])
def test_batch_norm_is_measured_and_frozen_once_the_crops_end_unless_that_would_raise_the_loss(
    dataset, monkeypatch, misleading
):
    trainer = making.trainer(dataset, "yolov8s", "recipe.epochs=4", "recipe.crop=96", "recipe.full_size_share=0.5")
    state, means = trainer.learner.model.state_dict(), []
    monkeypatch.setattr("detectors.training.trainer.FREEZING_TOLERANCE", 1.5)  # an untrained network is near 1
    for record in trainer.epochs():
        # Statistics that lag at the end of the crops are measured again. Later ones must not be
        # frozen.
        for name in state if record.epoch == 2 + misleading else ():
            state[name] /= 4 if name.endswith("running_var") else 1
        means.append(state["backbone.stages.0.0.norm.running_mean"].clone())
    assert not means[0].equal(means[1]) and means[2].equal(means[3]) != misleading
    losses = [sum(record.losses.values()) for record in trainer.history]
    assert max(losses[2:]) < 1.5 * losses[1]


def test_with_synchronised_batch_norm_the_average_still_follows_and_folds():
    plain, synced = (making.learner("dcff", "recipe.ema=0", sync_norm=each) for each in (False, True))
    for learner in (plain, synced):
        making.step(learner, making.batch([making.truth((8, 8, 30, 30))] * 2))
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in synced.model.modules())
    torch.testing.assert_close(synced.ema.folded().state_dict(), plain.ema.folded().state_dict())


@pytest.mark.parametrize("name", ["dcat", "dcff"])
def test_compiling_makes_one_graph_of_each_part_and_the_same_weights(name):
    torch.compiler.reset()
    plain, compiled, graphs = making.learner(name), making.learner(name, compiled=True), []
    random = np.random.default_rng(0)
    with torch.compiler.set_stance(force_backend=lambda graph, *_, **__: graphs.append(graph) or graph):
        for start in (0, 0.1, 1):
            batch = making.batch([making.scattered(random, random.integers(1, 9), 64) for _ in range(2)])
            for learner in (plain, compiled):
                making.step(learner, batch, start, start + 0.1)
            assert len(graphs) == 3
    torch.testing.assert_close(compiled.state()[0], plain.state()[0])


def test_a_batch_that_does_not_fit_says_what_to_lower(dataset, monkeypatch):
    trainer = making.trainer(dataset)
    monkeypatch.setattr(trainer.learner, "backward", Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(RunError, match=r"Lower recipe\.batch"):
        next(trainer.epochs())
