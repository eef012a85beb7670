"""Safetensors with a versioned JSON header: the container of weights and checkpoints. Reading runs no code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from detectors.errors import InputError, require_format


def pack(kind: str, version: int, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> bytes:
    # Copies, since safetensors refuses tensors that share a buffer.
    dense = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).contiguous()
        for name, tensor in tensors.items()
    }
    return safetensors.torch.save(dense, {"satdet": json.dumps({"kind": kind, "format": version, **header})})


def unpack(kind: str, version: int, data: bytes, source: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        tensors = safetensors.torch.load(data)
    except SafetensorError as error:
        raise InputError(
            f"{source} is cut off, or is not a satdet {kind} file ({error}). Pickled .pt files are never loaded."
        ) from None
    # The library reads metadata only from a path. The format is a little-endian length, then JSON.
    metadata = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]).get("__metadata__") or {}
    header = json.loads(metadata.get("satdet", "{}"))
    found = header.pop("kind", None)
    if found != kind:
        holds = f"a {found}" if found else "tensors from another tool"
        raise InputError(f"{source} holds {holds}. Pass the {kind}.safetensors of a satdet run.")
    require_format(source, header.pop("format"), version)
    return tensors, header
