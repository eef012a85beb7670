"""All the state of a training.

There is no random state: randomness is a function of seed, epoch and step.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel
from torch import Tensor

from detectors import tensor_file
from detectors.training.history import EpochRecord

FORMAT = 3


class Unfinished(BaseModel):
    """The part of an epoch that is done: its steps, the sums of their losses, and their time.

    `frozen` is whether the epoch trains with batch norm frozen.
    """

    steps: int
    sums: dict[str, float]
    seconds: float
    frozen: bool


@dataclass(frozen=True)
class Checkpoint:
    groups: dict[str, dict[str, Tensor]]
    scaler: dict[str, Any]
    history: list[EpochRecord]
    unfinished: Unfinished | None = None

    def on_host(self) -> Checkpoint:
        """A copy that further steps don't change."""
        groups = {group: tensor_file.host_copies(state) for group, state in self.groups.items()}
        return replace(self, groups=groups, history=list(self.history))

    def to_bytes(self) -> bytes:
        tensors = {f"{group}/{name}": value for group, state in self.groups.items() for name, value in state.items()}
        header = {"scaler": self.scaler, "history": [record.model_dump() for record in self.history]}
        header |= {"unfinished": self.unfinished.model_dump()} if self.unfinished else {}
        return tensor_file.pack("checkpoint", FORMAT, tensors, header)

    @staticmethod
    def from_bytes(data: bytes, source: str) -> Checkpoint:
        tensors, header = tensor_file.unpack("checkpoint", FORMAT, data, source)
        groups: dict[str, dict[str, Tensor]] = {}
        for key, value in tensors.items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = value
        history = [EpochRecord(**record) for record in header["history"]]
        unfinished = Unfinished(**header["unfinished"]) if "unfinished" in header else None
        return Checkpoint(groups, header["scaler"], history, unfinished)
