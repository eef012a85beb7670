"""The `ui` command."""

from __future__ import annotations

import socket

from detectors.errors import InputError
from ray_jobs.store.home import Home
from ray_jobs.sweeps.mlflow_view import SweepView
from ray_jobs.terminal import say
from ray_jobs.tracking import has_server, serve_ui, using_store


def open_ui(location: str | None, port: int) -> None:
    """Fills the embedded store from storage, then serves it until Ctrl-C."""
    home = Home.at(location)
    if has_server():
        raise InputError("MLFLOW_TRACKING_URI names a server, which has its own UI. Open that, or unset the variable.")
    if not (runs := home.runs()):
        raise InputError(f"{home.uri} has no runs. Train first, or pass the --home that you trained with.")
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(f"Cannot listen on port {port}: {error.strerror}. Pass another --port.") from None
    with using_store(home) as tracker:
        in_sweeps = {name for folder in home.sweeps() for name in SweepView(folder).sync_all(tracker, ended=False)}
        for run in runs:
            if run.name not in in_sweeps:
                tracker.sync(run)
    page = f"http://127.0.0.1:{port}/#/experiments/{tracker.experiment}/runs?workflowType=machine_learning"
    say(f"MLflow's UI is starting at {page} (Ctrl-C stops it).")
    serve_ui(home, port)
