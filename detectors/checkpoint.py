"""All the state of a training.

There is no random state: randomness is a function of seed, epoch and sample.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from detectors import tensor_file
from detectors.training.history import EpochRecord

FORMAT = 2


@dataclass(frozen=True)
class Checkpoint:
    groups: dict[str, dict[str, Tensor]]
    scaler: dict[str, Any]
    history: list[EpochRecord]

    def to_bytes(self) -> bytes:
        tensors = {f"{group}/{name}": value for group, state in self.groups.items() for name, value in state.items()}
        header = {"scaler": self.scaler, "history": [record.model_dump() for record in self.history]}
        return tensor_file.pack("checkpoint", FORMAT, tensors, header)

    @staticmethod
    def from_bytes(data: bytes, source: str) -> Checkpoint:
        tensors, header = tensor_file.unpack("checkpoint", FORMAT, data, source)
        groups: dict[str, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = value
        return Checkpoint(groups, header["scaler"], [EpochRecord(**record) for record in header["history"]])
