"""Safetensors with a versioned JSON header and a checksum:
the container of weights and checkpoints.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from detectors.errors import DamagedError, InputError, require_format


def host_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Dense copies, with one wait for a GPU in place of one for each."""
    copies = {
        name: tensor.detach().to("cpu", copy=True, non_blocking=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    for device in {tensor.device for tensor in tensors.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return {name: copy.contiguous() for name, copy in copies.items()}


def pack(kind: str, version: int, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> bytes:
    dense = host_copies(tensors)  # safetensors refuses tensors that share a buffer
    fields = {"kind": kind, "format": version, **header}
    checksum = _checksum(fields, dense)
    return safetensors.torch.save(dense, {"satdet": json.dumps({**fields, "sha256": checksum})})


def unpack(kind: str, version: int, data: bytes, source: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Format 1 has no checksum."""
    try:
        tensors = safetensors.torch.load(data)
        # The library reads metadata only from a path. The format is a little-endian length, then
        # JSON.
        metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
        header = json.loads(metadata.get("satdet", "{}"))
    except (SafetensorError, ValueError) as error:
        raise DamagedError(
            f"{source} is cut off, or is not a satdet {kind} file ({error}). Pickled .pt files are never loaded."
        ) from None
    if (found := header.get("kind")) != kind:
        holds = f"a {found}" if found else "tensors from another tool"
        raise InputError(f"{source} holds {holds}. Pass the {kind}.safetensors of a satdet run.")
    require_format(source, header["format"], version)
    checksum = header.pop("sha256", None)
    if (checksum or header["format"] > 1) and checksum != _checksum(header, tensors):
        raise DamagedError(f"{source} does not match its checksum. Copy it again, or repeat the command that made it.")
    return tensors, {key: value for key, value in header.items() if key not in ("kind", "format")}


def _checksum(header: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    checksum = hashlib.sha256(json.dumps(header).encode())
    for name in sorted(tensors):
        checksum.update(name.encode())
        checksum.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
