"""The processes that train together. With no process group, this process is all of them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel


class Ranks:
    def __init__(self) -> None:
        joined = distributed.is_initialized()
        self.rank: int = distributed.get_rank() if joined else 0
        self.size: int = distributed.get_world_size() if joined else 1

    def parallel(self, model: nn.Module) -> nn.Module:
        """The model with its gradients averaged over the ranks."""
        if self.size == 1:
            return model
        device = next(model.parameters()).device
        return DistributedDataParallel(
            model,
            device_ids=None if device.type == "cpu" else [device],
            broadcast_buffers=False,  # running statistics don't affect training, so rank 0's are shared once an epoch
            gradient_as_bucket_view=True,
            # This stops DDP regrouping its buckets after the first step. Above two ranks, that changes
            # the order of the sums, and a resumed run would differ from an unbroken one.
            find_unused_parameters=device.type == "cpu" and self.size > 2,
        )

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums over the ranks in place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, 0)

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
