"""Breaks a training on two hosts at random moments, and checks that it ends as an undisturbed one.

It starts a stack in a network of its own, and harms only that stack's processes. It needs root.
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
from contextlib import suppress
from pathlib import Path

import psutil

from data_io import storage
from data_io.synthetic.ground import write_ground_scenes
from detectors.errors import RunError
from infra import hosts
from infra.relay import Relay
from infra.services import BUCKET, Stack, kill_tree, wait_until
from ray_jobs.store.home import Home
from ray_jobs.store.runs import History, Run
from ray_jobs.tracking import Tracker

FAULTS = ("worker", "driver", "node", "upload", "mlflow", "cache", "cut", "drain", "sigterm", "damage", "500s", "s3")
OUTAGE_SECONDS = 20
SETTINGS = ("model.scale=n", "recipe.batch=4", "recipe.crop=96", "workers=2", "device=cpu")
EPOCHS = 24


class HostStack(Stack):
    """A stack whose Ray has a head and two hosts, which reach the store through a relay."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, nodes=3, cores=1, usual_ports=False)
        self.relay = Relay(hosts.HEAD, self.ports["s3"])

    @property
    def environment(self) -> dict[str, str]:
        return super().environment | {"AWS_ENDPOINT_URL": self.relay.url}

    def driver_environment(self, on_hosts: bool) -> dict[str, str]:
        variables = os.environ | {"SATDET_CACHE": str(self.folder / "cache")}
        if on_hosts:
            variables["RAY_ADDRESS"] = f"{hosts.HEAD}:{self.ports['ray']}"
            variables.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
        return variables

    def _ray(self, home: Path) -> tuple[list[str], dict[str, str], dict[str, object]]:
        variables, local = dict(super()._ray(home)[1]), self.folder / "l"  # a socket's path must be short
        (local / "tmp").mkdir(parents=True)
        del variables["RAY_TRAIN_ENABLE_PREEMPTION_WATCHER"]
        variables |= {"TMPDIR": str(local / "tmp"), "SATDET_CACHE": str(local / "cache")}
        variables |= {"RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}  # `ray start` reports once anyway
        numbers = map(str, (self.ports["ray"], self.ports["dashboard"], 2, 1))
        return [sys.executable, hosts.__file__, *numbers], variables, {}


class Training:
    """One run in a home of its own, on the hosts or else on a private Ray.

    When a fault is meant to end its command, the command is given again, as a user would.
    """

    def __init__(self, stack: HostStack, data: str, on_hosts: bool = True) -> None:
        self.stack, self.home = stack, Home(f"s3://{BUCKET}/drill/{uuid.uuid4().hex}")
        self._command = [sys.executable, "-m", "ray_jobs", "train", "dcff", "--data", data, "--home", self.home.uri]
        self._command += [*SETTINGS, f"recipe.epochs={EPOCHS}"]
        self._environment = stack.driver_environment(on_hosts)
        self.commands, self._allowed, self._was_early = 0, 1, False
        self._start()

    def _start(self) -> None:
        self.commands += 1
        if self.commands > self._allowed:
            raise RunError(f"The command ended when it should have gone on. See {self.stack.folder / 'drill.log'}.")
        with open(self.stack.folder / "drill.log", "ab") as log:
            self.driver = psutil.Popen(self._command, env=self._environment, stdout=log, stderr=subprocess.STDOUT)

    @property
    def run(self) -> Run | None:
        return next(iter(self.home.runs()), None)

    def saved(self) -> int:
        history = self.run and self.run.read(History)
        return len(history.epochs) if history else 0

    def log(self) -> str:
        assert self.run is not None
        return storage.read_text(storage.join(self.run.logs, "rank-0.log"))

    def has_ended(self) -> bool:
        if self.driver.poll():
            self._start()
        return bool(self.driver.poll() == 0)

    def reach_a_moment(self, chance: random.Random) -> bool:
        """Waits for both workers, and mostly for a new checkpoint. False if the run has ended.

        One fault in four strikes before that checkpoint, while the workers start or resume.
        """
        before = self.saved() - (chance.random() < 0.25 and not self._was_early)

        def reached() -> bool:
            time.sleep(0.3)
            return self.has_ended() or (len(self._workers()) == 2 and self.saved() > before)

        self._was_early = before < self.saved()
        wait_until(reached, 300, "the training to go on")
        time.sleep(chance.uniform(0, 1))
        return not self.has_ended() and len(self._workers()) == 2

    def _workers(self) -> list[psutil.Process]:
        found, ray = [], self.stack.process("ray")
        for process in ray.children(recursive=True) if ray else ():
            with suppress(psutil.Error):
                found += [process] * ("ray::RayTrainWorker" in "".join(process.cmdline()[:1]))
        return found

    def suffer(self, fault: str, chance: random.Random) -> None:
        workers, s3, run = self._workers(), self.stack.process("s3"), self.run
        assert s3 is not None and run is not None
        victim = chance.choice(workers)
        host = next(each for each in victim.parents() if "--block" in each.cmdline())
        ended = workers
        match fault:
            case "worker":
                victim.kill()
            case "sigterm":
                victim.terminate()
            case "node":
                kill_tree(host)
            case "drain":  # as Kubernetes takes a pod away
                host.terminate()
            case "driver":
                self._allowed += 1
                chance.choice([self.driver.kill, self.driver.terminate])()
            case "upload":  # a paused store holds the next checkpoint in mid-transfer
                s3.suspend()
                time.sleep(2)
                for worker in workers:
                    kill_tree(worker)
                s3.resume()
            case "damage":
                for worker in workers:
                    worker.suspend()
                if storage.exists(run.checkpoint):
                    storage.write_bytes(run.checkpoint, storage.read_bytes(run.checkpoint)[:-1000] + bytes(1000))
                for worker in workers:
                    kill_tree(worker)
            case "cache":  # writes fail as on a full disk, once the workers must fetch their shards again
                self._allowed += 1
                for worker in workers:
                    worker.rlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
                for shard in self.stack.folder.glob("host-*/cache/**/*.chips"):
                    shard.unlink()
            case _:
                ended = []
                self._interrupt(fault, s3)
        psutil.wait_procs(ended, timeout=120)

    def _interrupt(self, fault: str, s3: psutil.Process) -> None:
        """The faults that the workers live through."""
        match fault:
            case "mlflow":
                kill_tree(self.stack.process("mlflow"))
                self.stack.start("mlflow")
            case "cut":
                hosts.set_apart(True)
                time.sleep(OUTAGE_SECONDS)
                hosts.set_apart(False)
            case "500s":
                self.stack.relay.failing = True
                time.sleep(OUTAGE_SECONDS)
                self.stack.relay.failing = False
            case "s3":
                s3.suspend()
                time.sleep(OUTAGE_SECONDS)
                s3.resume()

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

        whole = [("FINISHED", list(range(1, EPOCHS + 1)))]
        if views() != whole:  # MLflow was away at the end
            self._allowed += 1
            self._start()
            self.driver.wait(120)
        if views() != whole:
            raise RunError(f"MLflow does not hold one finished run with each epoch once: {views()}")
        return hashlib.sha256(storage.read_bytes(run.weights)).hexdigest()


def check_a_home_that_is_not_shared(stack: HostStack, data: str) -> None:
    command = [sys.executable, "-m", "ray_jobs", "train", "dcff", "--data", data, "--home", f"{stack.folder}/l/home"]
    done = subprocess.run(command, env=stack.driver_environment(True), capture_output=True, text=True)
    if done.returncode != 2 or "is on one node's disk" not in done.stderr:
        raise RunError(f"A home on the head's own disk was not refused: {done.stderr}")


def drill(stack: HostStack, faults: list[str], chance: random.Random) -> None:
    """Trains once on one machine, and then on the hosts until every fault has struck."""
    data, expected = write_ground_scenes(f"s3://{BUCKET}/drill/scenes", train=8, val=2, side=128), None
    check_a_home_that_is_not_shared(stack, data)
    while faults:
        training, met = Training(stack, data, on_hosts=expected is not None), []
        try:
            while expected and faults and training.reach_a_moment(chance):
                met.append(f"{faults[0]} after epoch {training.saved()}")
                print(f"  {met[-1]}", flush=True)
                training.suffer(faults.pop(0), chance)
            checksum = training.finish()
        finally:
            kill_tree(training.driver)
        saves = training.log().count("Saved on notice")
        where = f"{len(met)} fault(s) on two hosts, {saves} save(s) on notice" if expected else "on one machine"
        print(f"{checksum[:16]}  {training.commands} command(s), {where}", flush=True)
        if checksum != (expected := expected or checksum):
            raise RunError("These weights differ from the undisturbed run's.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m infra.drill", description=__doc__)
    parser.add_argument("--faults", type=int, default=40)
    parser.add_argument("--kinds", nargs="+", choices=FAULTS, default=FAULTS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    hosts.enter_own_network()
    chance, faults = random.Random(arguments.seed), list[str]()
    while len(faults) < arguments.faults:
        faults += chance.sample(arguments.kinds, len(arguments.kinds))
    folder = Path(tempfile.mkdtemp(prefix="d"))
    folder.chmod(0o711)
    stack = HostStack(folder)
    stack.up()
    os.environ.update(stack.environment)
    try:
        drill(stack, faults[: arguments.faults], chance)
    except RunError as error:
        sys.exit(f"Failed: {error} The logs are in {folder}.")
    finally:
        stack.down()
    storage.remove(str(folder))
    print(f"{arguments.faults} faults. Every run ended with the same weights, and as one MLflow run.")


if __name__ == "__main__":
    main()
