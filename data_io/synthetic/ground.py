"""Synthetic colour scenes of a coast, with small vehicles,
ships and airplanes, in the YOLO layout.
"""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw

from data_io import pictures, storage
from data_io.synthetic.texture import smooth_noise
from detectors.structures import Array, Truth

# Half outlines, nose first, for a length of 1; and the range of lengths in pixels.
SHAPES = {
    "vehicle": ([(0.5, 0.24), (-0.5, 0.24)], (10, 15)),
    "ship": ([(0.5, 0.0), (0.2, 0.16), (-0.5, 0.14)], (18, 30)),
    "airplane": (
        [(0.5, 0.0), (0.4, 0.07), (0.15, 0.07), (-0.1, 0.5), (-0.18, 0.5), (-0.08, 0.07), (-0.36, 0.06), (-0.5, 0.2)],
        (20, 34),
    ),
}
CLASSES = list(SHAPES)
SUPERSAMPLING = 3
CELL = 32


def ground_scene(random: np.random.Generator, side: int) -> tuple[Image.Image, Truth]:
    water = smooth_noise(random, side, side, 160, 2) > 0.35
    fields = np.clip(0.5 + 0.4 * smooth_noise(random, side, side, 48, 4), 0, 1)[..., None]
    land = (1 - fields) * np.array([70, 95, 55]) + fields * np.array([140, 125, 95])
    colours = np.where(water[..., None], np.array([25, 55, 85]), land) + random.normal(0, 4, (side, side, 3))
    image = Image.fromarray(colours.clip(0, 255).astype(np.uint8)).resize((side * SUPERSAMPLING,) * 2)
    draw, boxes, labels = ImageDraw.Draw(image), [], []
    inner = side // CELL - 1
    for cell in random.permutation(inner**2)[: random.integers(inner**2 // 8 + 1, inner**2 // 3 + 2)]:
        centre = (np.array(divmod(cell, inner)) + 1) * CELL + random.uniform(-6, 6, 2)
        name = "ship" if water[int(centre[1]), int(centre[0])] else random.choice(["vehicle", "airplane"], p=[0.6, 0.4])
        outline = _outline(name, centre, random)
        paint = (
            random.permutation([230, 60, int(random.integers(60, 230))])
            if name == "vehicle"
            else random.integers(200, 250, 3)
        )
        draw.polygon(((outline + 1) * SUPERSAMPLING).ravel().tolist(), fill=(20, 30, 35))  # its shadow
        draw.polygon((outline * SUPERSAMPLING).ravel().tolist(), fill=tuple(paint.tolist()))
        boxes.append([*outline.min(axis=0), *outline.max(axis=0)])
        labels.append(CLASSES.index(name))
    return image.reduce(SUPERSAMPLING), Truth(np.array(boxes, np.float32), np.array(labels))


def _outline(name: str, centre: Array, random: np.random.Generator) -> Array:
    half, lengths = SHAPES[name]
    points = np.array([complex(*point) for point in half])
    placed = (
        np.concatenate([points, points[::-1].conj()]) * random.uniform(*lengths) * np.exp(2j * np.pi * random.random())
    )
    return np.asarray(np.column_stack([placed.real, placed.imag]) + centre)


def write_ground_scenes(folder: str, train: int = 64, val: int = 16, side: int = 256, seed: int = 0) -> str:
    """Returns the location of the data.yaml."""
    random = np.random.default_rng(seed)
    for split, count in (("train", train), ("val", val)):
        for number in range(count):
            image, truth = ground_scene(random, side)
            rows = [
                f"{label} {(left + right) / 2:.6f} {(top + bottom) / 2:.6f} {right - left:.6f} {bottom - top:.6f}\n"
                for label, (left, top, right, bottom) in zip(truth.labels, truth.boxes / side, strict=True)
            ]
            name = f"synthetic_{split}_{number:03}"
            storage.write_bytes(storage.join(folder, "images", split, f"{name}.png"), pictures.png(image))
            storage.write_bytes(storage.join(folder, "labels", split, f"{name}.txt"), "".join(rows).encode())
    description = storage.join(folder, "data.yaml")
    storage.write_bytes(description, f"train: images/train\nval: images/val\nnames: [{', '.join(CLASSES)}]\n".encode())
    return description
