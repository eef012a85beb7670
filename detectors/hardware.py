"""What this machine does well, and getting data onto its device."""

from __future__ import annotations

import ctypes
import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from detectors.errors import InputError
from detectors.structures import Array
from detectors.threads import local_cores

DeviceKind = Literal["cpu", "cuda"]
Precision = Literal["float32", "bfloat16", "float16"]

DEVICE_FILES = Path("/dev")
USE_THE_CPU = "To use the CPU, set CUDA_VISIBLE_DEVICES to nothing, or train with device=cpu."


@dataclass(frozen=True)
class Hardware:
    kind: DeviceKind
    precision: Precision

    @staticmethod
    def detect(kind: DeviceKind | None = None, precision: Precision | None = None) -> Hardware:
        """Fills in what is not given: a GPU if there is one,
        and 16 bits only where they are native.
        """
        if kind == "cuda" or (kind is None and (torch.cuda.is_available() or has_card())):
            major = _usable_generation()
            return Hardware("cuda", precision or ("bfloat16" if major >= 8 else "float16" if major == 7 else "float32"))
        features = torch.cpu.get_capabilities()
        native = features.get("avx512_bf16") or features.get("amx_bf16")
        return Hardware("cpu", precision or ("bfloat16" if native else "float32"))

    def autocast(self) -> torch.autocast:
        """Mixed precision.

        It keeps no cache of cast weights, which a captured step must not read.
        """
        enabled = self.precision != "float32"
        return torch.autocast(self.kind, getattr(torch, self.precision), enabled=enabled, cache_enabled=False)

    def place[Network: nn.Module](self, network: Network) -> Network:
        """Moves a network to the device,
        in the memory layout that its convolutions are fastest in.
        """
        if self.kind == "cpu":
            torch.set_num_threads(min(torch.get_num_threads(), local_cores()))  # torch doesn't heed a CPU quota
            _keep_freed_memory()
        network.to(self.kind, memory_format=self.layout)  # type: ignore[call-overload]
        return network

    @property
    def layout(self) -> torch.memory_format:
        # cuDNN gains from channels-last only on its 16-bit tensor cores.
        return torch.contiguous_format if (self.kind, self.precision) == ("cuda", "float32") else torch.channels_last

    def network_input(self, images: Array, device: torch.device) -> Tensor:
        """Images on the device, with uint8 scaled to 0..1.

        They cross the bus at their stored size.
        """
        dtype = getattr(torch, self.precision)
        pixels = upload(images, device).to(dtype, memory_format=self.layout)
        return pixels.div_(255) if images.dtype == np.uint8 else pixels


def has_card() -> bool:
    """Whether this process was given an NVIDIA card, even one that torch can't use."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    for path in DEVICE_FILES.glob("nvidia[0-9]*"):
        with suppress(OSError):  # a scheduler denies a job the cards that it didn't ask for
            os.close(os.open(path, os.O_RDONLY))
            return True
    return False


def _usable_generation() -> int:
    """The major number of the GPU's compute capability. Refuses a GPU that torch can't use."""
    version, cuda = torch.__version__, torch.version.cuda
    if not torch.cuda.is_available():
        if not has_card():
            raise InputError("A GPU is expected here, and there is none. Check nvidia-smi, or use device=cpu.")
        fix = f"Install a driver for CUDA {cuda}, or a torch for this driver." if cuda else "Install a torch with CUDA."
        raise InputError(f"There is an NVIDIA card here, and torch {version} can't use it. {fix} {USE_THE_CPU}")
    major, minor = torch.cuda.get_device_capability()
    built_for = [int(number) for number in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if 10 * major + minor < min(built_for, default=0):
        raise InputError(
            f"torch {version} has no kernels for the {torch.cuda.get_device_name()} (compute capability "
            f"{major}.{minor}). Install a torch for an older CUDA. {USE_THE_CPU}"
        )
    return major


def generator(device: torch.device) -> torch.Generator:
    """The one that layers on this device draw from."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def upload(array: Array, device: torch.device) -> Tensor:
    """Copies to the device without waiting for it."""
    return staged(array, device).to(device, non_blocking=True)


def staged(array: Array, device: torch.device) -> Tensor:
    """The array in memory from which the device can copy by itself."""
    if device.type != "cuda":
        return torch.from_numpy(array)
    tensor = staging(array.shape, array.dtype, device)
    tensor.numpy()[...] = array
    return tensor


def staging(shape: Sequence[int], dtype: np.dtype[Any], device: torch.device) -> Tensor:
    """Uninitialised memory on the host, from which the device can copy by itself.

    Any thread may ask for it.
    """
    like = torch.from_numpy(np.empty(0, dtype))
    if device.type != "cuda":
        return like.new_empty(shape)
    with torch.cuda.device(device):  # a new thread is on GPU 0, and pinning would take memory there
        return like.new_empty(shape, pin_memory=True)


def predicting_on_cpu(x: Tensor) -> bool:
    """The last question would split a compiled training step, which never gets that far."""
    return x.is_cpu and not x.requires_grad and torch.is_inference_mode_enabled()


def _keep_freed_memory() -> None:
    """glibc hands every large block back to the kernel,
    so each step would fault its activations in anew.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, 2**31 - 1)
