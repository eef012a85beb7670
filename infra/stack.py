"""Brings up Ray,
MLflow on PostgreSQL and SeaweedFS on this machine's loopback, or takes them down.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from detectors.errors import InputError, RunError
from infra.services import BUCKET, Stack


def main() -> None:
    parser = argparse.ArgumentParser("python -m infra.stack", description=__doc__)
    parser.add_argument("action", choices=["up", "down"])
    parser.add_argument("--folder", type=Path, default=Path("satdet-stack"), help="for its data, logs and secrets")
    parser.add_argument("--nodes", type=int, default=1, help="Ray nodes, which share this machine's cores")
    arguments = parser.parse_args()
    if arguments.action == "down" and not (arguments.folder / "state.json").exists():
        parser.error(f"{arguments.folder} holds no stack. Pass the --folder that you brought it up with.")
    try:
        stack = Stack(arguments.folder, arguments.nodes)
        stack.up() if arguments.action == "up" else stack.down()
    except (InputError, RunError) as error:
        sys.exit(f"Error: {error}")
    if arguments.action == "up":
        print(f"Ray     {stack.url('dashboard')}\nMLflow  {stack.url('mlflow')}")
        print(f"S3      {stack.url('s3')}, bucket {BUCKET}")
        print(f"To use them: source {stack.folder / 'env.sh'}")


if __name__ == "__main__":
    main()
