"""SIGTERM on a real private Ray. The fault drill also drains a node."""

import subprocess
from contextlib import suppress

import psutil
import pytest

from infra.services import wait_until
from tests import making
from tests.processes import started


def workers_of(driver):
    for process in driver.children(recursive=True):
        with suppress(psutil.Error):
            if "RayTrainWorker" in "".join(process.cmdline()[:1]):
                yield process


@pytest.mark.drill
def test_sigterm_to_a_worker_or_to_the_driver_writes_a_checkpoint_at_once(dataset, tmp_path):
    command = "train", "yolov8s", "--data", dataset.uri, "--home", tmp_path, *making.QUICK, "workers=2"

    def logged(text):
        return sum(path.read_text().count(text) for path in tmp_path.glob("runs/*/logs/rank-0.log"))

    with started(*command, "recipe.epochs=900", stderr=subprocess.PIPE) as driver:
        for attempt, pick in enumerate((min, max), 1):
            wait_until(lambda attempt=attempt: logged("Training from") == attempt)
            pick(workers_of(driver), key=lambda worker: worker.pid).terminate()
            wait_until(lambda attempt=attempt: logged("Saved on notice") == attempt, 15)
        wait_until(lambda: logged("Training from") == 3)
        driver.terminate()
        messages = driver.communicate()[1]
    assert driver.returncode == 143 and logged("Saved on notice") >= 3
    assert messages.count("is being taken away") == 2 and "failed" not in messages
