"""Joins the cut scenes into a data set's indexes and manifest."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from data_io import thumbnails
from data_io.dataset import ChipIndex, ClassStatistics, Manifest, Split
from data_io.digests import array_digest, digest
from data_io.labels.source import Source
from data_io.preparation.cutting import CutScene
from data_io.preparation.inspection import Agreement, Facts
from data_io.preparation.splits import SHARES
from data_io.preprocessing import Preprocessing
from data_io.settings import DataSettings
from data_io.shards import StoredFile
from data_io.stretch import Stretch, fit_linear
from detectors.errors import InputError
from detectors.structures import ANY_CLASS, Array, Truth


class Piece(NamedTuple):
    """A cut scene, with its name in the index."""

    name: bytes
    split: str
    cut: CutScene

    @property
    def title(self) -> str:
        return self.name.decode()


def pieces_of(source: Source, cuts: Mapping[int, CutScene], drawn: bool, old: Container[bytes]) -> list[Piece]:
    """Split by split.

    Given splits are kept whole, and their copies reported. Of two drawn copies, one is dropped.
    """
    pieces = []
    for number, cut in cuts.items():
        source.dropped.update(cut.dropped)
        source.notes.update(cut.notes)
        if cut.chips:
            pieces.append(Piece(source.name(source.images[number]), str(source.images[number].split), cut))
    kept: list[Piece] = []
    for split in SHARES:
        own, lost = [piece for piece in pieces if piece.split == split], set[int]()
        for later, earlier in thumbnails.copies(_thumbnails(own), _thumbnails(kept)).items():
            pair = own[later], kept[earlier]
            new = [piece for piece in pair if piece.name not in old] if drawn else []
            tally = source.dropped if new else source.notes
            tally.add("held-out scenes that copy another split's", f"{pair[0].title} and {pair[1].title}")
            lost |= set(map(id, new[:1]))
        kept = [piece for piece in (*kept, *own) if id(piece) not in lost]
    return kept


def _thumbnails(pieces: Sequence[Piece]) -> Array:
    return np.array([piece.cut.thumbnail for piece in pieces], np.float16).reshape(-1, thumbnails.SIDE, thumbnails.SIDE)


def assemble(
    source: Source, pieces: Sequence[Piece], kind: Facts, agreement: Agreement, settings: DataSettings, out: str
) -> Manifest:
    """Writes the indexes.

    `kind` is any of the scenes. The caller fills in the manifest's source.
    """
    objects, side_sums = dict.fromkeys(source.classes, 0), dict.fromkeys(source.classes, 0.0)
    for cut in (piece.cut for piece in pieces):
        for name, count, total in zip(cut.classes, cut.objects, cut.side_sums, strict=True):
            if count:
                objects[name], side_sums[name] = objects[name] + count, side_sums[name] + total
    splits = {split: own for split in SHARES if (own := [piece for piece in pieces if piece.split == split])}
    if "train" not in splits or not any(objects.values()):
        dropped = source.dropped
        reasons = "; ".join(f"{count} {why}, first {dropped.examples[why]}" for why, count in dropped.counts.items())
        raise InputError(
            f"{source.root} leaves nothing to train on. Dropped: {reasons or 'nothing: the labels hold no box'}."
        )
    if pieces[0].cut.chips[0].statistics.size:
        stretch = _linear_stretch(pieces)
    else:
        stretch = Stretch(kind="viirs" if kind.night_band or settings.stretch else "byte")
    bands = max(len(each.order) for each in agreement.adjustments)
    return Manifest(
        source="",
        source_key="",
        example=next(image.file.uri for image in source.images if source.name(image) == pieces[0].name),
        settings=settings,
        classes=source.classes,
        preprocessing=Preprocessing(
            bands=bands,
            stretch=stretch,
            eight_bit=kind.eight_bit,
            window=max(max(chip.window.width, chip.window.height) for piece in pieces for chip in piece.cut.chips),
            variable=settings.variable,
            imagery=agreement.imagery,
        ),
        splits={split: _write_index(own, source.classes, out) for split, own in splits.items()},
        statistics={
            name: ClassStatistics(objects=count, mean_side=side_sums[name] / count if count else None)
            for name, count in objects.items()
        },
        dropped=source.dropped,
        notes=source.notes,
    )


def _linear_stretch(pieces: Sequence[Piece]) -> Stretch:
    """Fitted to the training chips. It is refused if it would leave the objects no contrast."""
    training = [chip for piece in pieces if piece.split == "train" for chip in piece.cut.chips]
    labelled = [
        (piece, own) for piece in pieces if (own := [chip.statistics for chip in piece.cut.chips if len(chip.labels)])
    ]
    has_objects = np.array([len(chip.labels) > 0 for chip in training])
    stretch = fit_linear(
        [chip.statistics for chip in training], has_objects, [each for _, own in labelled for each in own]
    )
    drowned = [piece for piece, own in labelled if all(map(stretch.drowns, own))]
    # A few faint objects are part of any data set. Where most are, the range is wrong.
    flat = drowned * (2 * len(drowned) >= len(labelled)) or [
        piece for piece, own in labelled if all(map(stretch.flattens, own))
    ]
    if flat:
        widest = max(
            pieces, key=lambda piece: max(np.nan_to_num(chip.statistics[:, 3]).max() for chip in piece.cut.chips)
        )
        raise InputError(
            f"The values of the data set run from {min(stretch.low):.4g} to {max(stretch.high):.4g}, which leaves the "
            f"objects of {flat[0].title} no contrast. Look for other units, or for a fill value that is not declared "
            f"as nodata. The values vary most in {widest.title}."
        )
    return stretch


def _write_index(pieces: Sequence[Piece], classes: Sequence[str], out: str) -> Split:
    chips = [(piece, chip) for piece in pieces for chip in piece.cut.chips]
    shards = {shard.sha256: shard for piece in pieces for shard in piece.cut.shards.values()}
    numbers, labels = ({name: number for number, name in enumerate(names)} for names in (shards, classes))
    truths = []
    for piece, chip in chips:
        relabelled = np.array([*(labels.get(name, ANY_CLASS) for name in piece.cut.classes), ANY_CLASS])
        ignored = chip.ignored.reshape(-1, 5).astype(np.float32)
        ignored[:, 4] = relabelled[ignored[:, 4].astype(int)]
        truths.append(Truth(chip.boxes.reshape(-1, 4).astype(np.float32), relabelled[chip.labels.astype(int)], ignored))
    truth = Truth.join(truths)
    index = ChipIndex(
        scene=np.array([piece.name for piece, _ in chips]),
        window=np.array([chip.window for _, chip in chips]),
        shard=np.array([numbers[piece.cut.shards[chip.shard].sha256] for piece, chip in chips]),
        place=np.array([chip.place for _, chip in chips]),
        first_box=np.cumsum([0, *map(len, truths)]),
        boxes=truth.boxes,
        labels=truth.labels,
        first_ignored=np.cumsum([0, *(len(each.ignored) for each in truths)]),
        ignored=truth.ignored,
        thumbnail=np.repeat(np.arange(len(pieces)), [len(piece.cut.chips) for piece in pieces]),
        thumbnails=_thumbnails(pieces),
    )
    shown = index.window, index.first_box, index.boxes, index.labels, index.first_ignored, index.ignored
    return Split(
        scenes=len({piece.name for piece in pieces}),
        chips=len(chips),
        boxes=len(truth),
        index=StoredFile.write(out, "indexes", index.to_bytes()),
        shards=list(shards.values()),
        content=digest([chip.content for _, chip in chips], [array_digest(array) for array in shown]),
    )
