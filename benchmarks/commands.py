"""Runs a whole command, and measures it."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from detectors.hardware import Hardware, Precision
from detectors.threads import local_cores

SATDET = (sys.executable, "-m", "ray_jobs")
LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
print("", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""
"""A process's peak memory starts at its parent's, so the command gets a small parent."""


class Measured(NamedTuple):
    """`megabytes` is the peak resident memory of the largest process."""

    seconds: float
    megabytes: float
    output: str


def measure(*command: object, scratch: str) -> Measured:
    """With every core, an empty cache under `scratch`,
    and the peer's calls to the outside switched off.
    """
    quiet = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": scratch}
    environment = os.environ | quiet | {"OMP_NUM_THREADS": str(local_cores()), "SATDET_CACHE": f"{scratch}/cache"}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as messages:
        started = time.perf_counter()
        launch = [sys.executable, "-c", LAUNCHER, *map(str, command)]
        status = subprocess.call(launch, env=environment, stdout=output, stderr=messages)
        seconds = time.perf_counter() - started
        output.seek(0), messages.seek(0)
        if status:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{messages.read()[-2000:]}")
        return Measured(seconds, int(messages.read().split()[-1]) / 1024, output.read())


def precisions() -> list[Precision]:
    """satdet's own here, and the peer's if that is another. On a CPU the peer has only float32."""
    hardware = Hardware.detect()
    return list(dict.fromkeys([hardware.precision, hardware.precision if hardware.kind == "cuda" else "float32"]))


def train_peer(python: str, model: str, data: str, options: Mapping[str, object], scratch: str) -> Measured:
    """From scratch.

    Its weights end up in `scratch`/peer/train/weights. Its last line is each epoch's seconds.
    """
    script = Path(__file__).with_name("peer_training.py")
    return measure(python, script, model, data, f"{scratch}/peer", json.dumps(options), local_cores(), scratch=scratch)
