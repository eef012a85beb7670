import json
import os
import shutil
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.processes import addresses, started


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """Trained once, on Ray with two workers."""
    folder, user, seen = tmp_path_factory.mktemp("demo"), tmp_path_factory.mktemp("user"), set()
    switches = ("RAY_", "MLFLOW_", "GLOO_", "DO_NOT_TRACK", "SATDET_")  # the product must set its own
    environment = {name: value for name, value in os.environ.items() if not name.startswith(switches)}
    environment |= {"HOME": str(user), "XDG_CACHE_HOME": ""}
    with started(
        "demo", "--json", cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        while process.poll() is None:
            seen |= addresses(process)
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=1)
        out, messages = process.communicate()
    assert process.returncode == 0, messages
    return SimpleNamespace(**json.loads(out), home=folder / "satdet-runs", user=user, messages=messages, addresses=seen)


@pytest.fixture
def inbox(demo, tmp_path):
    folder = tmp_path / "inbox"
    folder.mkdir()
    for path in sorted((demo.home / "demo-scenes/images/val").iterdir())[:3]:
        shutil.copy(path, folder)
    return folder
