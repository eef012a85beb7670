"""Commands for data sets."""

from __future__ import annotations

import json
from typing import Annotated

import typer

from ray_jobs.commands.options import AsJson, Settings, output


def patches(
    granules: Annotated[list[str], typer.Argument(metavar="GRANULE...", help="VIIRS files, or folders of them.")],
    out: Annotated[str, output("URI", "The folder to open in LabelImg.")],
    as_json: AsJson = False,
) -> None:
    """Export VIIRS granules as stretched PNG patches, for labelling."""
    from data_io import storage
    from data_io.patches import export_patches
    from data_io.scenes import hdf5
    from data_io.scenes.opening import find_imagery
    from ray_jobs.terminal import results, say, show_tally

    found = find_imagery(granules)
    out = storage.locate(out)
    count, dropped = export_patches([uri for uri in found if storage.suffix(uri) in hdf5.SUFFIXES] or found, out)
    if as_json:
        print(json.dumps({"out": out, "patches": count, "dropped": dropped.counts}))
    else:
        show_tally("Dropped", dropped)
        say(f"Wrote {count:,} patches to {out}. Label them there, then pass that folder as --data.", results)


def prepare(
    source: Annotated[str, typer.Argument(help="A folder, a data.yaml, or a COCO or xView file.")],
    out: Annotated[str, output("URI", "Where the data set goes.")],
    settings: Settings = None,
    home: Annotated[str | None, typer.Option(hidden=True)] = None,  # accepted as the other commands accept it
    as_json: AsJson = False,
) -> None:
    """Build a data set from imagery and labels, and print its statistics."""
    from data_io import storage
    from data_io.preparation.prepare import CONTACT_SHEET
    from ray_jobs.cluster.resources import cluster_address
    from ray_jobs.datasets import prepare_dataset
    from ray_jobs.experiment import load_data_settings
    from ray_jobs.terminal import messages, results, say, show_dataset

    data_settings = load_data_settings(settings or ())
    dataset = prepare_dataset(source, out, data_settings, bool(cluster_address()))
    manifest, console = dataset.manifest, messages if as_json else results
    show_dataset(manifest, console)
    say(f"Data set: {dataset.uri}\nPicture:  {storage.join(dataset.uri, CONTACT_SHEET)}", console)
    if as_json:
        summary = {
            "dataset": dataset.uri,
            **manifest.model_dump(include={"classes", "statistics"}),
            "splits": {name: split.model_dump(exclude={"index", "shards"}) for name, split in manifest.splits.items()},
            "dropped": manifest.dropped.counts,
            "notes": manifest.notes.counts,
        }
        print(json.dumps(summary))
