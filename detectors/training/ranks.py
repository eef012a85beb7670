"""The processes that train together. With no process group, this process is all of them."""

from __future__ import annotations

from typing import Any

from torch import Tensor, distributed


class Ranks:
    def __init__(self) -> None:
        joined = distributed.is_initialized()
        self.rank: int = distributed.get_rank() if joined else 0
        self.size: int = distributed.get_world_size() if joined else 1

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums over the ranks in place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def copy_from(self, rank: int, tensor: Tensor) -> None:
        """Gives the tensor that rank's values, in place."""
        if self.size > 1 and tensor.numel():
            distributed.broadcast(tensor, rank)

    def first[Value](self, value: Value) -> Value:
        """Rank 0's value, on every rank."""
        values = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, 0)
        return values[0]

    def gather[Value](self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values
