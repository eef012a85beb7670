"""The demo's synthetic data and settings."""

from __future__ import annotations

from data_io import storage
from data_io.synthetic.granules import write_labelled_granules
from data_io.synthetic.ground import write_ground_scenes
from detectors.threads import local_cores
from ray_jobs.store.home import Home


def set_up_demo(home: str | None, waves: bool, in_process: bool) -> tuple[str, str, list[str]]:
    """Generates the data unless it is there, and returns the model, the source and the settings."""
    folder = storage.join(Home.at(home).uri, "demo-granules" if waves else "demo-scenes")
    marker = storage.join(folder, ".complete")
    if not storage.exists(marker):
        if waves:
            write_labelled_granules(folder, 50, 512, 512)
        else:
            write_ground_scenes(folder)
        storage.write_bytes(marker, b"")
    settings = ["model.scale=n", *(() if in_process else ("device=cpu", f"workers={min(local_cores(), 2)}"))]
    if waves:
        return "dcat", folder, [*settings, "data.resize=192", "recipe.batch=8", "recipe.epochs=50"]
    return "dcff", folder, [*settings, "recipe.crop=96", "recipe.batch=16", "recipe.epochs=10"]
