"""Checks a command on the laptop, and runs it as a Ray job.

Nothing of the laptop's environment goes with it.
"""

from __future__ import annotations

import asyncio
import logging
import os
import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_io import storage
from data_io.digests import ROOT
from detectors.errors import InputError, RunError
from detectors.registry import Part, all_parts
from detectors.source_text import PACKAGES
from detectors.user_parts import UserParts
from ray_jobs.experiment import as_written, imported_files, load_data_settings, load_experiment
from ray_jobs.store.provenance import COMMIT_VARIABLE, commit
from ray_jobs.sweeps.definition import load_sweep
from ray_jobs.terminal import printable, say

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

REMOTE_COMMANDS = (
    "demo",
    "models",
    "patches",
    "prepare",
    "train",
    "sweep",
    "runs",
    "report",
    "predict",
    "evaluate",
    "score",
    "heatmap",
    "export",
    "doctor",
)
LOCATIONS = ("data", "source", "out", "home", "weights", "scene", "scenes", "granules", "truth", "found", "ids")
USER_FOLDER = "given"
POLL_SECONDS = 0.5


@dataclass(frozen=True)
class Job:
    """A command as the cluster will run it.

    `files` are the user's own, by absolute path. In the job they lie under USER_FOLDER at that same
    path.
    """

    arguments: list[str]
    files: set[str]


def check_job(name: str, arguments: Sequence[str], parameters: Mapping[str, Any]) -> Job:
    """Checks a command before it is sent, and finds the files that must go with it.

    `parameters` are the command's own, as the command line has parsed them.
    """
    settings = [*(parameters.get("settings") or ()), *(each for each in parameters.get("arguments", ()) if "=" in each)]
    arguments, files = list(arguments), set[str]()
    if "home" in parameters and not parameters["home"] and (home := os.environ.get("SATDET_HOME")):
        arguments, parameters = [*arguments, "--home", home], {**parameters, "home": home}
    for location in _locations(name, parameters, settings):
        _require_remote(location)
    imported, parts = imported_files(arguments), list[Part]()
    if name == "train" and parameters["model"]:
        parts = load_experiment(parameters["model"], settings).parts()
    elif name == "sweep":
        sweep = load_sweep(parameters["sweep"], settings)
        parts = [part for variant in (*sweep.variants, *sweep.extremes()) for part in variant.experiment.parts()]
        for written, path in sweep.files.items():
            if not _is_own_file(path):
                _require_remote(written)
            elif written == path:
                raise InputError(
                    f"{parameters['sweep']} names {path}. Make that relative to it, so that it can be sent."
                )
            else:
                files.add(path)
    elif name in ("prepare", "evaluate"):
        load_data_settings(settings)

    sent = {each: storage.locate(each) for each in imported if _is_own_file(each)}
    files |= set(sent.values())
    if any(storage.suffix(path) == ".py" for path in files):  # with the user's other modules that those import
        files |= set(UserParts(parts or all_parts()).paths)
    for place, argument in enumerate(arguments):
        if argument.startswith("imports="):
            moved = [f"{USER_FOLDER}{sent[each]}" if each in sent else each for each in imported]
            arguments[place] = f"imports={as_written(moved)}"
        key, equals, value = argument.partition("=") if argument in settings else ("", "", argument)
        is_config = key in ("model", "recipe", "data") or argument in (parameters.get("model"), parameters.get("sweep"))
        if is_config and _is_own_file(value):
            files.add(path := storage.locate(value))
            arguments[place] = f"{key}{equals}{USER_FOLDER}{path}"
    return Job([name, *arguments], files)


def _is_own_file(location: str) -> bool:
    return storage.is_local(location) and storage.suffix(location) in (".yaml", ".yml", ".py")


def _locations(name: str, parameters: Mapping[str, Any], settings: Sequence[str]) -> Iterator[str]:
    for key in (*LOCATIONS, *(["sweep"] if name == "report" else [])):
        value = parameters.get(key) or ()
        yield from [value] if isinstance(value, str) else value
    yield from (each for each in parameters.get("arguments", ()) if each not in settings)
    yield from (each.removeprefix("init=") for each in settings if each.startswith("init="))


def _require_remote(location: str) -> None:
    if storage.is_local(storage.locate(location)) and not os.path.isabs(location.removeprefix("file://")):
        raise InputError(
            f"{location} is on this machine, and a job cannot see it. Use an s3:// URI, or a path on the cluster."
        )


def stage(job: Job, folder: Path) -> None:
    """Only satdet's code and the YAML and Python files that the command names."""
    sources = [path for package in PACKAGES for path in (ROOT / package).rglob("*.py")]
    sources += (ROOT / "configs").glob("*/*.yaml")
    copies = {path: folder / path.relative_to(ROOT) for path in sources}
    for source, target in (copies | {Path(path): folder / f"{USER_FOLDER}{path}" for path in job.files}).items():
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)


def send_job(job: Job, address: str, wait: bool) -> int:
    """Returns the job's exit code."""
    if not address.startswith(("http://", "https://")):
        raise InputError(f"{address} is not a dashboard's URL. Pass --address http://HOST:8265.")
    for overriding in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # Ray prefers them to the address that it is given
        os.environ.pop(overriding, None)
    from ray.exceptions import AuthenticationError
    from ray.job_submission import JobSubmissionClient

    logging.disable(logging.INFO)
    variables = {COMMIT_VARIABLE: commit()}  # these show in `ray job list`, so no secret may be among them
    variables |= {name: os.environ[name] for name in ("MLFLOW_EXPERIMENT_NAME",) if name in os.environ}
    try:
        client = JobSubmissionClient(address)
        with tempfile.TemporaryDirectory(prefix="satdet-") as folder:
            stage(job, Path(folder))
            name = client.submit_job(
                entrypoint=shlex.join(["python", "-m", "ray_jobs", *job.arguments]),
                runtime_env={"working_dir": folder, "env_vars": variables},
                metadata={"commit": commit()},
            )
    except AuthenticationError:
        raise InputError(f"The token for {address} is missing or wrong. Set RAY_AUTH_TOKEN_PATH to its file.") from None
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot submit to {address}: {printable(error)[:300]} Check the address, or its tunnel."
        ) from None
    say(f"Job {name} is submitted.")
    if not wait:
        print(name)
        return 0
    try:
        return _follow(client, name, as_json="--json" in job.arguments)
    except KeyboardInterrupt:
        client.stop_job(name)
        say(f"Stopped job {name}. The same command resumes it. To leave a job running, submit it with --no-wait.")
        raise
    except (OSError, RuntimeError) as error:
        raise RunError(
            f"Lost {address} ({printable(error)[:200]}). The job goes on: `ray job logs -f {name}`."
        ) from None


def _follow(client: JobSubmissionClient, name: str, as_json: bool) -> int:
    """Ray joins a job's two streams. With --json, the result is parted from the rest again."""

    def show(line: str) -> None:
        is_result = as_json and line.startswith(('{"', '[{"'))
        print(
            line if is_result else printable(line.expandtabs()),
            file=sys.stdout if is_result or not as_json else sys.stderr,
            flush=True,
        )

    async def tail() -> None:
        rest = ""
        async for text in client.tail_job_logs(name):
            *lines, rest = (rest + text).split("\n")
            for line in lines:
                show(line)

    asyncio.run(tail())
    while not (info := client.get_job_info(name)).status.is_terminal():
        time.sleep(POLL_SECONDS)
    if info.driver_exit_code is None or info.driver_exit_code < 0:
        raise RunError(f"Job {name} ended as {info.status}: {(info.message or '').partition(chr(10))[0]}")
    return int(info.driver_exit_code)
