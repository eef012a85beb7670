"""Breaks a two-node training at random moments, and checks that it ends as an undisturbed one does.

It starts a stack of its own, and harms only that stack's processes.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from data_io import storage
from data_io.synthetic.ground import write_ground_scenes
from detectors.errors import RunError
from infra.services import BUCKET, Stack, kill_tree, wait_until
from ray_jobs.store.home import Home
from ray_jobs.store.runs import Progress, Run
from ray_jobs.tracking import Tracker

FAULTS = ("worker", "driver", "node", "upload", "mlflow", "cache", "s3")
OUTAGE_SECONDS = 30
EPOCHS_PER_FAULT = 8
SETTINGS = ("model.scale=n", "recipe.batch=4", "recipe.crop=96", "workers=2", "device=cpu")


class Training:
    """One run in a home of its own.

    Whenever its command ends early, it is given again, as a user would.
    """

    def __init__(self, stack: Stack, data: str, epochs: int) -> None:
        self.stack, self.epochs, self.home = stack, epochs, Home(f"s3://{BUCKET}/drill/{uuid.uuid4().hex}")
        self._command = [sys.executable, "-m", "ray_jobs", "train", "dcff", "--data", data, "--home", self.home.uri]
        self._command += [*SETTINGS, f"recipe.epochs={epochs}"]
        self.commands, self._allowed = 0, 1
        self._start()

    def _start(self) -> None:
        self.commands += 1
        if self.commands > self._allowed:
            raise RunError(f"The command ended when it should have gone on. See {self.stack.folder / 'drill.log'}.")
        address = {"RAY_ADDRESS": f"127.0.0.1:{self.stack.ports['ray']}", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        with open(self.stack.folder / "drill.log", "ab") as log:
            self.driver = psutil.Popen(self._command, env=os.environ | address, stdout=log, stderr=subprocess.STDOUT)

    @property
    def run(self) -> Run | None:
        return next(iter(self.home.runs()), None)

    def saved(self) -> int:
        progress = self.run and self.run.read(Progress)
        return progress.saved if progress else 0

    def has_ended(self) -> bool:
        if self.driver.poll():
            self._start()
        return bool(self.driver.poll() == 0)

    def advance(self) -> bool:
        """Waits for new checkpoints from living workers.

        False if the run is too near its end for another fault.
        """
        time.sleep(1)
        before = self.saved()

        def moved() -> bool:
            time.sleep(0.5)
            return self.has_ended() or (self.saved() > before and len(self._processes("ray::RayTrainWorker")) == 2)

        wait_until(moved, 300, "the training to go on")
        return not self.has_ended() and self.saved() < self.epochs - EPOCHS_PER_FAULT // 2

    def _processes(self, marker: str) -> list[psutil.Process]:
        found, ray = [], self.stack.process("ray")
        for process in ray.children(recursive=True) if ray else ():
            with suppress(psutil.Error):
                found += [process] * (marker in "".join(process.cmdline()[:1]))
        return found

    def suffer(self, fault: str, chance: random.Random) -> None:
        workers, s3 = self._processes("ray::RayTrainWorker"), self.stack.process("s3")
        assert s3 is not None
        match fault:
            case "worker":
                chance.choice(workers).kill()
            case "driver":
                self._allowed += 1
                self.driver.kill()
                psutil.wait_procs(workers, timeout=30)
            case "node":
                kill_tree(next(node for node in self._processes("raylet") if "--head" not in node.cmdline()))
            case "upload":  # a paused store holds the next checkpoint in mid-transfer
                s3.suspend()
                time.sleep(2)
                for worker in workers:
                    kill_tree(worker)
                s3.resume()
            case "s3":
                s3.suspend()
                time.sleep(OUTAGE_SECONDS)
                s3.resume()
            case "mlflow":
                kill_tree(self.stack.process("mlflow"))
                self.stack.start("mlflow")
            case "cache":  # writes fail as on a full disk, once the workers must fetch their shards again
                self._allowed += 1
                for worker in workers:
                    worker.rlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
                for shard in (self.stack.folder / "cache").rglob("*.chips"):
                    shard.unlink()
                self.driver.wait(120)

    def finish(self) -> str:
        """The final weights' checksum, once MLflow is seen to hold one whole run of them."""
        self.stack.wait_for("mlflow")
        wait_until(self.has_ended, 900, "the training to end")
        tracker, run = Tracker(self.home), self.run
        assert run is not None

        def views() -> list[tuple[str, list[int]]]:
            found = tracker.client.search_runs([tracker.experiment], f"tags.`satdet.run` = '{run.uri}'")
            histories = (tracker.client.get_metric_history(view.info.run_id, "lr") for view in found)
            return [
                (view.info.status, sorted(entry.step for entry in own))
                for view, own in zip(found, histories, strict=True)
            ]

        whole = [("FINISHED", list(range(1, self.epochs + 1)))]
        if views() != whole:  # MLflow was away at the end
            self._allowed += 1
            self._start()
            self.driver.wait(120)
        if views() != whole:
            raise RunError(f"MLflow does not hold one finished run with each epoch once: {views()}")
        return hashlib.sha256(storage.read_bytes(run.weights)).hexdigest()


def drill(stack: Stack, rounds: Sequence[Sequence[str]], seed: int = 0) -> int:
    """Each round is one training that meets its faults in turn. Returns how many struck."""
    chance, struck = random.Random(seed), 0
    data = write_ground_scenes(f"s3://{BUCKET}/drill/scenes", train=8, val=2, side=128)
    epochs = EPOCHS_PER_FAULT * (max(map(len, rounds)) + 1)
    expected, waiting = None, [[], *map(list, rounds)]
    while waiting:
        faults, training, met = waiting.pop(0), Training(stack, data, epochs), []
        try:
            while faults and training.advance():
                time.sleep(chance.uniform(0, 0.7))
                met.append(f"{faults[0]} after epoch {training.saved()}")
                training.suffer(faults.pop(0), chance)
            checksum = training.finish()
        finally:
            kill_tree(training.driver)
        expected, struck = expected or checksum, struck + len(met)
        print(f"{checksum[:16]}  {training.commands} command(s)  {', '.join(met) or 'undisturbed'}", flush=True)
        if checksum != expected:
            raise RunError("These weights differ from the undisturbed run's.")
        waiting += [faults] if faults else []
    return struck


def main() -> None:
    parser = argparse.ArgumentParser("python -m infra.drill", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each meets all seven kinds of fault")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    # Training runs on through an outage of storage, and usually ends in it, so that fault comes
    # last.
    rounds = [[*chance.sample(FAULTS[:-1], len(FAULTS) - 1), FAULTS[-1]] for _ in range(arguments.rounds)]
    folder = Path(tempfile.mkdtemp(prefix="satdet-drill-"))
    folder.chmod(0o711)
    stack = Stack(folder, nodes=2, cores=1, usual_ports=False)
    stack.up()
    os.environ.update(stack.environment)
    try:
        struck = drill(stack, rounds, arguments.seed)
    except RunError as error:
        sys.exit(f"Failed: {error} The logs are in {folder}.")
    finally:
        stack.down()
    storage.remove(str(folder))
    print(f"{struck} faults. Every run ended with the same weights, and as one MLflow run.")


if __name__ == "__main__":
    main()
