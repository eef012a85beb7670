"""The losses against plain loops over every box and cell, and on dense and tiny objects."""

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.ops import box_iou, complete_box_iou, complete_box_iou_loss

from detectors.build import UNFITTED_ANCHORS
from detectors.hardware import Hardware
from detectors.heads.anchor import AnchorHead
from detectors.heads.anchor_matching import match_anchors
from detectors.heads.base import RawOutput, grids_of
from detectors.heads.decoupled import DecoupledHead
from detectors.heads.distribution import DistributionHead
from detectors.heads.task_aligned import candidate_pairs
from detectors.training import tables
from detectors.training.ranks import Ranks
from tests import making


def grids(side):
    return grids_of([torch.empty(0, 0, side // stride, side // stride) for stride in (8, 16, 32)])


def cells(side):
    return [(s, row, column) for s in (8, 16, 32) for row in range(side // s) for column in range(side // s)]


def head_and_output(kind, images, side, classes=2):
    torch.manual_seed(0)
    count = len(cells(side))
    if kind == "anchor":
        geometry, logits = torch.randn(images, count, 3, 4), torch.randn(images, count, 3, 1 + classes)
        return AnchorHead((8, 8, 8), classes, UNFITTED_ANCHORS), RawOutput(geometry, logits, grids(side))
    geometry = torch.randn(images, count, 64) - 0.5 * torch.arange(16).repeat(4)
    return DistributionHead((8, 8, 8), classes), RawOutput(geometry, torch.randn(images, count, classes), grids(side))


def loss(head, raw, truths, tiny_boxes):
    samples = making.batch(truths, raw.grids[0].width * 8).samples()
    listed = tables.step_tables(samples, head, tiny_boxes, Ranks())
    return head.loss(raw, {name: torch.from_numpy(table[0]) for name, table in listed.items()}, tiny_boxes)


def values(terms):
    return {name: float((term.total / term.divisor.clamp(min=1)).sum()) for name, term in terms.items()}


def overlapping_truths():
    random = np.random.default_rng(1)
    return [making.scattered(random, 7, 96, 6, 70, 2), making.truth(), making.scattered(random, 3, 96, 6, 40, 2)]


@pytest.mark.parametrize("tiny_boxes", [False, True])
def test_task_aligned_loss_equals_its_definition(tiny_boxes):
    truths = overlapping_truths()
    head, raw = head_and_output("distribution", 3, 96)
    points = torch.tensor([((column + 0.5) * s, (row + 0.5) * s) for s, row, column in cells(96)])
    strides = torch.tensor([s for s, _, _ in cells(96)])
    chances = raw.geometry.unflatten(2, (4, 16)).softmax(3)
    reach = chances @ torch.arange(16.0) * strides[:, None]
    guesses = torch.cat([points - reach[..., :2], points + reach[..., 2:]], 2)
    torch.testing.assert_close(head.decode(raw)[0], guesses)

    targets, box_loss, bin_loss = torch.zeros_like(raw.logits), 0, 0
    for image, truth in enumerate(truths):
        boxes = torch.from_numpy(truth.boxes)
        overlap = (box_iou if tiny_boxes else complete_box_iou)(boxes, guesses[image]).clamp(min=0)
        alignment = raw.logits[image].sigmoid().T[truth.labels] ** 0.5 * overlap**6
        claims = {}
        for number, box in enumerate(boxes):
            half = ((box[2:] - box[:2]) / 2).clamp(min=6 if tiny_boxes else 0)
            inside = ((points - (box[:2] + box[2:]) / 2).abs() < half).all(1).nonzero()[:, 0].tolist()
            for cell in sorted(inside, key=lambda cell: -alignment[number, cell])[:10]:
                claims.setdefault(cell, []).append(number)
        owners = {cell: max(numbers, key=lambda number: overlap[number, cell]) for cell, numbers in claims.items()}
        for cell, number in owners.items():
            own = [other for other, owner in owners.items() if owner == number]
            target = alignment[number, cell] / (alignment[number, own].max() + 1e-30) * overlap[number, own].max()
            targets[image, cell, truth.labels[number]] = target
            box_loss += target * complete_box_iou_loss(guesses[image, cell], boxes[number])
            distances = torch.cat([points[cell] - boxes[number, :2], boxes[number, 2:] - points[cell]]) / strides[cell]
            for edge, distance in enumerate(distances.clamp(0, 14.99)):
                low, logs = int(distance), chances[image, cell, edge].log()
                bin_loss -= target * ((low + 1 - distance) * logs[low] + (distance - low) * logs[low + 1]) / 4
    class_loss = cross_entropy(raw.logits, targets, reduction="sum")
    totals = {"box": 7.5 * box_loss, "class": 0.5 * class_loss, "distribution": 1.5 * bin_loss}
    expected = {name: float(total / targets.sum()) for name, total in totals.items()}
    assert values(loss(head, raw, truths, tiny_boxes)) == pytest.approx(expected, rel=1e-4)


def test_anchor_loss_equals_its_definition():
    truths = overlapping_truths()
    head, raw = head_and_output("anchor", 3, 96)
    expected, numbers = {"box": 0, "objectness": 0, "class": 0}, {cell: n for n, cell in enumerate(cells(96))}
    for level, (stride, balance) in enumerate([(8, 4), (16, 1), (32, 0.4)]):
        targets, box_losses, class_losses = torch.zeros(raw.logits.shape[:3]), [], []
        for image, truth in enumerate(truths):
            for box, label, slot in (
                (*pair, s) for pair in zip(truth.boxes, truth.labels, strict=True) for s in range(3)
            ):
                anchor = np.array(UNFITTED_ANCHORS[3 * level + slot])
                if max(*((box[2:] - box[:2]) / anchor), *(anchor / (box[2:] - box[:2]))) >= 4:
                    continue
                x, y = (box[:2] + box[2:]) / 2 / stride
                beside, above = int(x) + (1 if x % 1 >= 0.5 else -1), int(y) + (1 if y % 1 >= 0.5 else -1)
                for column, row in [(int(x), int(y)), (beside, int(y)), (int(x), above)]:
                    if (cell := numbers.get((stride, row, column))) is None:
                        continue
                    out = raw.geometry[image, cell, slot].sigmoid()
                    centre = (2 * out[:2] - 0.5 + torch.tensor([column, row])) * stride
                    size = (2 * out[2:]) ** 2 * torch.tensor(anchor).float()
                    guess = torch.cat([centre - size / 2, centre + size / 2])
                    torch.testing.assert_close(head.decode(raw)[0][image, 3 * cell + slot], guess, atol=1e-3, rtol=0)
                    box_losses.append(float(complete_box_iou_loss(guess, torch.from_numpy(box))))
                    targets[image, cell, slot] = max(targets[image, cell, slot], 1 - box_losses[-1])
                    class_losses.append(float(cross_entropy(raw.logits[image, cell, slot, 1:], torch.eye(2)[label])))
        own = [number for cell, number in numbers.items() if cell[0] == stride]
        expected["box"] += 0.05 * np.mean(box_losses)
        expected["class"] += 0.5 * 2 / 80 * np.mean(class_losses)
        expected["objectness"] += (
            balance * (96 / 640) ** 2 * float(cross_entropy(raw.logits[:, own, :, 0], targets[:, own]))
        )
    assert values(loss(head, raw, truths, False)) == pytest.approx(expected, rel=1e-4)


def test_yolox_loss_equals_its_definition():
    truths, places = overlapping_truths(), cells(96)
    torch.manual_seed(0)
    raw = RawOutput(
        torch.randn(3, len(places), 4) * 0.3 + torch.tensor([0, 0, 1, 1]), torch.randn(3, len(places), 3), grids(96)
    )
    head, objects, expected = DecoupledHead((8, 8, 8), 2), torch.zeros(3, len(places)), {"box": 0, "class": 0}
    guesses, scores = head.decode(raw)
    for image, truth in enumerate(truths):
        claims, overlap = {}, box_iou(torch.from_numpy(truth.boxes), guesses[image])
        for number, (box, label) in enumerate(zip(truth.boxes, truth.labels, strict=True)):
            x, y = (box[:2] + box[2:]) / 2
            near = [n for n, (s, row, column) in enumerate(places) if max(abs(row - y // s), abs(column - x // s)) <= 1]
            wanted = torch.eye(2)[label].expand(len(places), 2)
            cost = torch.nn.functional.binary_cross_entropy(scores[image].sqrt(), wanted, reduction="none").sum(1)
            cost -= 3 * (overlap[number] + 1e-8).log()
            for cell in sorted(near, key=lambda n: cost[n])[: max(int(overlap[number, near].topk(10).values.sum()), 1)]:
                claims.setdefault(cell, []).append((float(cost[cell]), number))
        for cell, (_, number) in ((cell, min(own)) for cell, own in claims.items()):
            objects[image, cell], shared = 1, overlap[number, cell]
            expected["box"] += 5 * (1 - shared**2)
            expected["class"] += cross_entropy(
                raw.logits[image, cell, 1:], torch.eye(2)[truth.labels[number]] * shared, reduction="sum"
            )
    expected["objectness"] = cross_entropy(raw.logits[..., 0], objects, reduction="sum")
    assert objects.sum() > 15
    expected = {name: float(total / objects.sum() / 64) for name, total in expected.items()}
    assert values(loss(head, raw, truths, False)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("tiny_boxes", "first"), [(False, (0, 0, 9, 9)), (True, (0, 0, 9, 9)), (True, (50, 50, 70, 70))]
)
@pytest.mark.parametrize("name", ["dcat", "dcff", "yolox"])
def test_padding_changes_neither_loss_nor_gradient(name, tiny_boxes, first, monkeypatch):
    """Padding points at the first cell, which the first box owns or leaves free."""
    batch = making.batch([making.truth(first), *overlapping_truths()], 96)
    learner, results = making.learner(name, f"recipe.tiny_boxes={tiny_boxes}"), []
    for size_class in (lambda rows: rows, lambda rows: 4096):
        monkeypatch.setattr(tables, "size_class", size_class)
        results.append((learner.backward(batch.step(learner)), learner.optimiser.gradient.clone()))
    (losses, gradient), (padded_losses, padded_gradient) = results
    torch.testing.assert_close(padded_losses, losses, rtol=1e-6, atol=0)
    assert (padded_gradient - gradient).norm() < 1e-5 * gradient.norm()


def test_a_batch_that_exceeds_a_size_class_takes_the_next():
    for count, size in ((0, 1024), (1024, 1024), (1025, 4096), (5000, 16384)):
        truth = making.scattered(np.random.default_rng(0), count, 64)
        [boxes] = tables.step_tables(making.batch([truth]).samples(), making.Listing(), True, Ranks())["boxes"]
        assert len(boxes) == size and (boxes[:count] == truth.boxes).all() and not boxes[count:].any()


def test_the_paper_recipe_gives_a_box_between_centres_no_candidate_and_fast_does():
    box = making.truth((5, 5, 11, 11)).boxes
    assert list(candidate_pairs(box, grids(64)[:1], tiny_boxes=False).cell) == []
    assert list(candidate_pairs(box, grids(64)[:1], tiny_boxes=True).cell) == [0, 1, 8, 9]


@pytest.mark.parametrize("centre", [(8, 8), (1, 1), (63, 30.5), (20, 20), (24, 17.3)])
def test_every_tiny_box_has_a_candidate_and_growing_never_loses_one(centre):
    boxes = making.truth(
        *(np.r_[np.subtract(centre, side / 2), np.add(centre, side / 2)] for side in range(2, 21))
    ).boxes
    counts = np.bincount(candidate_pairs(boxes, grids(64), tiny_boxes=True).box, minlength=19)
    assert counts.min() >= 1 and (np.diff(counts) >= 0).all()
    assert set(match_anchors(boxes, np.array(UNFITTED_ANCHORS), grids(64), tiny_boxes=True).box) == set(range(19))


class Tensors(TorchDispatchMode):
    """Records the size of every tensor that is made."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.sizes.append(result.numel())
        return result


@pytest.mark.parametrize("kind", ["anchor", "distribution"])
def test_work_follows_real_pairs_with_5000_boxes_among_15_empty_tiles(kind):
    head, raw = head_and_output(kind, 16, 800)
    truths = [making.scattered(np.random.default_rng(0), 5000, 800, 6, 18), *[making.truth()] * 15]
    with Tensors() as made:
        losses = values(loss(head, raw, truths, True))
    assert np.isfinite(list(losses.values())).all()
    one_images_boxes_by_anchors = 5000 * len(cells(800))
    assert max(made.sizes) < one_images_boxes_by_anchors / 10
    assert sum(made.sizes) < one_images_boxes_by_anchors


@pytest.mark.parametrize("kind", ["anchor", "distribution"])
def test_a_batch_without_boxes_has_only_background_loss(kind):
    head, raw = head_and_output(kind, 2, 64)
    losses = values(loss(head, raw, [making.truth()] * 2, True))
    assert losses["box"] == 0 and losses["objectness" if kind == "anchor" else "class"] > 0


@pytest.mark.parametrize("name", ["dcat", "dcff"])
def test_boxes_far_from_the_origin_keep_their_fractions_under_bfloat16(name):
    hardware = Hardware("cpu", "bfloat16")
    model = making.learner(name, hardware=hardware).model
    with hardware.autocast():
        raw = model(torch.rand(1, 3, 640, 640))
        boxes, _ = model.head.decode(raw)
        first, second = (loss(model.head, raw, [making.truth((x, 8, x + 12, 20))], True)["box"] for x in (600, 600.25))
    far = boxes[..., 0][boxes[..., 0] > 512]
    assert boxes.dtype == first.total.dtype == torch.float32
    assert (far != far.bfloat16()).float().mean() > 0.9
    assert not torch.equal(first.total, second.total)


@pytest.mark.parametrize("kind", ["anchor", "distribution", "decoupled"])
def test_an_ignored_region_teaches_no_background_and_an_object_in_it_is_still_learned(kind):
    head, raw = head_and_output(kind, 1, 96)
    if kind == "decoupled":
        head, raw = DecoupledHead((8, 8, 8), 2), RawOutput(raw.geometry[..., :4] / 4, torch.randn(1, 189, 3), raw.grids)
    raw.logits.sub_(6).requires_grad_()

    def gradient(region):
        truth = making.truth((8, 8, 30, 30), region).ignoring(np.array([False, True]))
        terms = loss(head, raw, [truth], True).values()
        return torch.autograd.grad(sum(term.total.sum() for term in terms), raw.logits)[0][0].flatten(1)

    plain, ignoring = gradient((200, 200, 210, 210)), gradient((0, 0, 96, 64))
    rows = torch.tensor([(row + 0.5) * stride for stride, row, _ in cells(96)])
    columns = torch.tensor([(column + 0.5) * stride for stride, _, column in cells(96)])
    assert plain.any(1).all() and not ignoring[(rows < 64) & (columns > 64)].any()
    assert torch.equal(ignoring[rows > 64], plain[rows > 64])
    assert (plain < 0).any() and torch.equal(ignoring[plain < 0], plain[plain < 0])


def test_a_two_stage_head_samples_no_background_in_an_ignored_region():
    learner, sampled = making.learner("mask_rcnn"), []
    head = learner.model.head
    for stage in (head.proposer, head.regions):
        stage.fg_bg_sampler = lambda labels, sample=stage.fg_bg_sampler: sampled.append(labels[0]) or sample(labels)
    for region in ((200, 200, 210, 210), (0, 0, 64, 64)):
        making.step(learner, making.batch([making.truth((8, 8, 30, 30), region).ignoring(np.array([False, True]))]))
    assert [((labels > 0).any(), (labels == 0).any()) for labels in sampled] == [(1, 1), (1, 1), (1, 0), (1, 0)]
