"""Ray, MLflow, PostgreSQL and SeaweedFS on one machine:
on loopback, with generated secrets, in one folder.
"""

from __future__ import annotations

import json
import os
import random
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import boto3
import botocore.config
import botocore.exceptions
import psutil

from detectors.errors import InputError, RunError
from detectors.threads import local_cores
from ray_jobs.cluster.resources import private_environment
from ray_jobs.tracking import ENVIRONMENT

SERVICES = ("postgres", "s3", "mlflow", "ray")
BUCKET = "satdet"
USUAL_PORTS = {"dashboard": 8265, "mlflow": 5000, "s3": 8333}
GRPC_OFFSET = 10_000
"""SeaweedFS also listens this far above each of its ports."""


def free_port(preferred: int | None = None) -> int:
    """One below those that the kernel hands out itself, whose gRPC twin is free too."""
    for port in filter(None, [preferred, *random.sample(range(11_000, 22_000), 100)]):
        with suppress(OSError):
            for candidate in (port, port + GRPC_OFFSET):
                socket.create_server(("127.0.0.1", candidate)).close()
            return port
    raise RunError("No port is free.")


def wait_until[Value](condition: Callable[[], Value | None], seconds: float = 180, what: str = "a condition") -> Value:
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise RunError(f"Waited {seconds:g} s for {what}.")
        time.sleep(0.1)
    return value


def seaweedfs_command(folder: Path, port: int) -> list[str]:
    options = "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3.port.iceberg=0"
    volumes = "-master.volumeSizeLimitMB=1024 -volume.max=200 -volume.preStopSeconds=0"
    ports = [f"-s3.port={port}", *(f"-{part}.port={free_port()}" for part in ("master", "volume", "filer"))]
    return [
        program("weed"),
        f"-logdir={folder}",
        "server",
        "-s3",
        f"-dir={folder}",
        *options.split(),
        *volumes.split(),
        *ports,
    ]


def program(name: str) -> str:
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    if found := shutil.which(name) or (debian and str(debian[-1])):
        return found
    raise InputError(f"{name} is not on PATH. Install seaweedfs and postgresql, from conda-forge for example.")


def kill_tree(process: psutil.Process) -> None:
    with suppress(psutil.Error):
        members = [process, *process.children(recursive=True)]
        for member in members:
            with suppress(psutil.Error):
                member.kill()
        psutil.wait_procs(members, timeout=2)


class Stack:
    """The secrets, ports and data stay in `folder`,
    so a stack that is taken down comes up as it was.
    """

    def __init__(self, folder: Path, nodes: int = 1, cores: int | None = None, usual_ports: bool = True) -> None:
        self.folder, self._shape = folder.resolve(), (nodes, cores or max(local_cores() // nodes, 1))
        self.folder.mkdir(parents=True, exist_ok=True)
        if not (self.folder / "state.json").exists():
            ports = {
                name: free_port(USUAL_PORTS.get(name) if usual_ports else None) for name in (*SERVICES, "dashboard")
            }
            keys = {name: secrets.token_hex(16) for name in ("access_key", "secret_key", "password", "token")}
            self._write("state.json", json.dumps({"ports": ports, "secrets": keys}))
        state = json.loads((self.folder / "state.json").read_text())
        self.ports: dict[str, int] = state["ports"]
        self.secrets: dict[str, str] = state["secrets"]

    def url(self, name: str) -> str:
        return f"http://127.0.0.1:{self.ports[name]}"

    @property
    def environment(self) -> dict[str, str]:
        """What a client needs."""
        return {
            "AWS_ACCESS_KEY_ID": self.secrets["access_key"],
            "AWS_SECRET_ACCESS_KEY": self.secrets["secret_key"],
            "AWS_ENDPOINT_URL": self.url("s3"),
            "MLFLOW_TRACKING_URI": self.url("mlflow"),
            "RAY_API_SERVER_ADDRESS": self.url("dashboard"),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN_PATH": str(self.folder / "token"),
            "SATDET_HOME": f"s3://{BUCKET}/home",
        }

    def up(self) -> None:
        for name in ("weed", "initdb", "postgres"):
            program(name)
        self._write("token", self.secrets["token"])
        self._write(
            "env.sh", "".join(f"export {name}={shlex.quote(value)}\n" for name, value in self.environment.items())
        )
        self._write(".gitignore", "*\n")
        try:
            for name in ("s3", "ray", "postgres"):
                self.start(name)
            self.wait_for("postgres")
            self.start("mlflow")
            for name in SERVICES:
                self.wait_for(name)
        except BaseException:
            self.down()
            raise

    def down(self) -> None:
        for name in reversed(SERVICES):
            if process := self.process(name):
                if name in ("postgres", "s3"):  # they hold data, so they get time to close it
                    process.terminate()
                    with suppress(psutil.TimeoutExpired):
                        process.wait(timeout=10)
                kill_tree(process)

    def process(self, name: str) -> psutil.Process | None:
        """The service, if it runs.

        Its start time tells it from a later process with the same id.
        """
        with suppress(OSError, psutil.Error):
            number, started = json.loads((self.folder / f"{name}.pid").read_text())
            if abs((process := psutil.Process(number)).create_time() - started) < 2 and process.status() != "zombie":
                return process
        return None

    def start(self, name: str) -> None:
        if self.process(name):
            return
        home = self.folder / name
        home.mkdir(mode=0o700, exist_ok=True)
        command, variables, options = getattr(self, f"_{name}")(home)
        environment = os.environ | ENVIRONMENT | self.environment | variables
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), environment["PATH"]])
        for own in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS", "RAY_AUTH_TOKEN", "AWS_SESSION_TOKEN"):
            environment.pop(own, None)
        with open(self.folder / f"{name}.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = psutil.Popen(command, env=environment, cwd=home, start_new_session=True, **streams, **options)
        self._write(f"{name}.pid", json.dumps([process.pid, process.create_time()]))

    def wait_for(self, name: str) -> None:
        def ready() -> bool:
            if not self.process(name):
                raise RunError(f"{name} has stopped. See {self.folder / name}.log.")
            with suppress(OSError, botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                return self._answers(name)
            return False

        wait_until(ready, what=f"{name} (see {self.folder / name}.log)")

    def _answers(self, name: str) -> bool:
        if name == "postgres":
            probe = [program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(self.ports[name]), "-U", "mlflow"]
            return subprocess.run(probe).returncode == 0
        if name == "s3":
            once = botocore.config.Config(retries={"max_attempts": 0})
            keys = self.secrets["access_key"], self.secrets["secret_key"]
            client = boto3.Session(*keys, region_name="us-east-1").client(
                "s3", endpoint_url=self.url(name), config=once
            )
            if not client.list_buckets().get("Buckets"):
                client.create_bucket(Bucket=BUCKET)
            return bool(client.put_object(Bucket=BUCKET, Key=".ready", Body=b"." * 4096))
        url = f"{self.url('mlflow')}/health" if name == "mlflow" else f"{self.url('dashboard')}/api/v0/nodes"
        request = urllib.request.Request(
            url, headers={"Authorization": f"Bearer {self.secrets['token']}"} if name == "ray" else {}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=10) as reply:
            return name == "mlflow" or reply.read().count(b'"ALIVE"') >= self._shape[0]

    def _write(self, name: str, text: str) -> None:
        with open(self.folder / name, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(text)

    def _postgres(self, home: Path) -> tuple[list[str], Mapping[str, str], dict[str, Any]]:
        options: dict[str, Any] = {}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(home, "nobody")
            options["user"] = "nobody"
        if not (home / "data").exists():
            self._write("postgres/password", self.secrets["password"])
            shutil.chown(home / "password", home.owner())
            command = [
                program("initdb"),
                "-D",
                "data",
                "-U",
                "mlflow",
                "-A",
                "scram-sha-256",
                "--pwfile=password",
                "-E",
                "UTF8",
            ]
            if (done := subprocess.run(command, cwd=home, capture_output=True, text=True, **options)).returncode:
                raise RunError(f"initdb failed in {home}: {done.stderr.strip()}")
        listening = ["-h", "127.0.0.1", "-p", str(self.ports["postgres"]), "-k", ""]
        return [program("postgres"), "-D", "data", *listening], {}, options

    def _s3(self, home: Path) -> tuple[list[str], Mapping[str, str], dict[str, Any]]:
        return seaweedfs_command(home, self.ports["s3"]), {}, {}

    def _mlflow(self, home: Path) -> tuple[list[str], Mapping[str, str], dict[str, Any]]:
        address = ["--host", "127.0.0.1", "--port", str(self.ports["mlflow"]), "--workers", "1"]
        database = f"postgresql+psycopg2://mlflow@127.0.0.1:{self.ports['postgres']}/postgres"
        stores = ["--backend-store-uri", database, "--artifacts-destination", f"s3://{BUCKET}/mlflow"]
        # In the environment, since every user of a machine can read a command line.
        return (
            [sys.executable, "-m", "mlflow", "server", *address, *stores],
            {"PGPASSWORD": self.secrets["password"]},
            {},
        )

    def _ray(self, home: Path) -> tuple[list[str], Mapping[str, str], dict[str, Any]]:
        numbers = map(str, (self.ports["ray"], self.ports["dashboard"], *self._shape))
        script = str(Path(__file__).with_name("ray_nodes.py"))
        return (
            [sys.executable, script, *numbers],
            {**private_environment(home), "SATDET_CACHE": str(self.folder / "cache")},
            {},
        )
