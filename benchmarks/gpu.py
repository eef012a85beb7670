"""Runs the CUDA tests and every GPU benchmark beside the peers,
and prints the table for docs/performance.md.

It needs no Ray, MLflow or rasterio. Each part is a process of its own, so one that fails or runs
out of time costs only its own row. The parts with compilation are the slowest, and come last.
"""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.gpu_parts import FULL, PARTS, REHEARSAL, Bench, write_data
from detectors.hardware import Hardware
from detectors.threads import local_cores

PART_SHARE = 0.3
"""No part may take more than this share of the time,
so that one that hangs leaves some for the others.
"""


def run_part(name: str, scratch: str, seconds: float) -> str:
    """Its rows of the table."""
    if seconds <= 0:
        return f"| {name} | not run: out of time | | | |"
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--part", name, "--scratch", scratch]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            rows = process.communicate(timeout=seconds)[0].strip()
        except subprocess.TimeoutExpired:
            return f"| {name} | not run: out of time | | | |"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    return f"| {name} | failed: see above | | | |" if process.returncode else rows


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="8-bit colour imagery for all but throughput; the default is synthetic")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--rehearse", action="store_true", help="at a toy size, which also runs on a CPU")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--scratch", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    size = REHEARSAL if arguments.rehearse else FULL
    if arguments.part:
        for row in PARTS[arguments.part](Bench(Path(arguments.scratch), size, arguments.data)):
            print(f"| {' | '.join(row)} |")
        return
    if not torch.cuda.is_available() and not arguments.rehearse:
        sys.exit("torch sees no GPU here. `make gpu OPTIONS=--rehearse` tries the benchmarks at a toy size on a CPU.")

    table = ["| | satdet | peer | ratio | goal |", "|---|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SATDET_CACHE"] = f"{scratch}/cache"
        write_data(Bench(Path(scratch), size, arguments.data))
        for name in arguments.only:
            limit = 60 * arguments.minutes
            table.append(run_part(name, scratch, min(started + limit - time.monotonic(), PART_SHARE * limit)))
            print(f"{time.monotonic() - started:.0f} s: {table[-1]}", file=sys.stderr, flush=True)
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU"
    print(f"\n{device}, {local_cores()} cores, {Hardware.detect().precision}, torch {torch.__version__}.")
    print(f"Throughput is on synthetic scenes, and the rest on {arguments.data or 'synthetic scenes too'}.\n")
    print("\n".join(table))
    sys.exit(any("| failed" in rows for rows in table))


if __name__ == "__main__":
    main()
