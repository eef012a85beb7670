"""The checks that one machine makes of itself. Nothing here needs Ray."""

from __future__ import annotations

import platform
import socket
import uuid
from collections.abc import Callable, Iterator
from importlib.metadata import version

import torch
from pydantic import BaseModel

from data_io import storage, versioned
from detectors.build import build_model
from detectors.errors import InputError, RunError
from detectors.hardware import DeviceKind, Hardware, has_card
from detectors.layers.convolution import triton_works
from detectors.threads import local_cores
from detectors.training.ranks import Ranks
from ray_jobs.experiment import load_experiment
from ray_jobs.store.home import Home
from ray_jobs.terminal import printable
from ray_jobs.tracking import REFUSED_HOST, Tracker, store_uri

LIBRARIES = ("torch", "torchvision", "ray", "numpy", "rasterio")
SAME_VERSIONS = "Use one image, or one environment, on every node."


class Check(BaseModel):
    """One row of the table. `fix` is empty if the check passed."""

    node: str
    check: str
    passed: bool
    detail: str
    fix: str = ""


class Unfit(Exception):
    """A check's own finding: what is wrong, and the fix."""


def checked(name: str, call: Callable[[], str], fix: str, node: str | None = None) -> Check:
    """`call` says what it found. `fix` is for a failure that doesn't bring its own."""
    try:
        return Check(node=node or socket.gethostname(), check=name, passed=True, detail=call())
    except Unfit as error:
        detail, fix = error.args
    except (InputError, RunError) as error:  # the cause, and then the fix
        detail, _, own = str(error).partition(". ")
        fix = own or fix
    except Exception as error:  # whatever a library or a driver raises
        detail = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"
    return Check(node=node or socket.gethostname(), check=name, passed=False, detail=printable(detail), fix=fix)


def versions() -> str:
    return ", ".join([f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in LIBRARIES)])


def check_node(expected: str, gpus: int | None, marker: str, data: str | None) -> list[Check]:
    """`expected` are the driver's versions, and `marker` is a file that it wrote in the home.

    `gpus` is the number that Ray has for this node.
    """

    def same_versions() -> str:
        if (own := versions()) != expected:
            raise Unfit(f"{own}, and the driver has {expected}", SAME_VERSIONS)
        return own

    checks = [checked("versions", same_versions, SAME_VERSIONS), *_steps(gpus)]
    checks.append(checked("storage", lambda: _read_and_write(marker), "Check the home and its permissions."))
    if data:
        checks.append(checked("data", lambda: _readable(data), "Use an s3:// URI, or a folder that every node mounts."))
    return checks


def _steps(declared: int | None) -> Iterator[Check]:
    if not (declared or torch.cuda.is_available() or has_card()):
        yield checked("step", lambda: f"{local_cores()} core(s), {_step('cpu')}", "Reinstall torch.")
        return
    seen = checked("GPUs", lambda: _count_gpus(declared), "Check nvidia-smi.")
    yield seen
    for number in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        with torch.cuda.device(number):
            yield checked(f"step on GPU {number}", _gpu_step, "Check nvidia-smi, and that gcc and Python.h are there.")


def _count_gpus(declared: int | None) -> str:
    Hardware.detect("cuda")
    count = torch.cuda.device_count()
    if declared is not None and declared != count:
        raise Unfit(f"torch sees {count}, and Ray has {declared}", f"Start Ray here with --num-gpus={count}.")
    return f"{count}, with CUDA {torch.version.cuda}"


def _gpu_step() -> str:
    if torch.cuda.get_device_capability()[0] >= 8 and not triton_works():
        raise Unfit("Triton cannot build its kernels", "Install gcc and Python's headers.")
    return f"{torch.cuda.get_device_name()}, {_step('cuda')}"


def _step(kind: DeviceKind) -> str:
    """Both passes of YOLO-DCAT, which has the most kinds of layer."""
    hardware = Hardware.detect(kind)
    model = hardware.place(build_model(load_experiment("dcat", ["model.scale=n"]).model, 3, 1))
    with hardware.autocast():
        features = model.neck(model.backbone(torch.rand(2, 3, 64, 64).to(kind, memory_format=hardware.layout)))
    loss = torch.stack([each.float().square().mean() for each in features]).sum()
    [gradient] = torch.autograd.grad(loss, next(model.parameters()))
    if not gradient.isfinite().all():
        raise Unfit(f"the gradient in {hardware.precision} is not finite", "Try precision=float32.")
    return hardware.precision


def _read_and_write(marker: str) -> str:
    own = storage.join(storage.parent(marker), uuid.uuid4().hex)
    if not storage.exists(marker):
        raise Unfit("it doesn't see the driver's file", "Use an s3:// home, or a folder that every node mounts.")
    written = versioned.swap(own, None, b"first")
    if not written or storage.read_bytes(own) != b"first" or own not in storage.children(storage.parent(own)):
        raise Unfit("a file that it wrote doesn't read back", "Check the store.")
    if not versioned.swap(own, written, b"second") or versioned.swap(own, written, b"third"):
        raise Unfit("the store ignores conditional writes", "Upgrade it, or never start one run twice at once.")
    return "read, write and list"


def _readable(data: str) -> str:
    if not storage.is_folder(data):
        storage.read_bytes(data, 1)
    return "read"


def check_mlflow(home: Home) -> Check:
    """Only a command's driver talks to MLflow."""

    def reach() -> str:
        try:
            Tracker(home)
        except Exception as error:
            if REFUSED_HOST in str(error):
                raise Unfit("the server refuses its own address", "Name that in its --allowed-hosts.") from None
            raise
        return printable(store_uri(home))

    return checked("MLflow", reach, "Check MLFLOW_TRACKING_URI, and that the server is up.")


def all_reduce(on_gpu: bool) -> None:
    """What each rank runs."""
    ranks = Ranks()
    total = ranks.sum(torch.full((2**20,), ranks.rank + 1.0, device="cuda" if on_gpu else "cpu"))
    if not (total == ranks.size * (ranks.size + 1) / 2).all():
        raise RunError("The sum is wrong")
