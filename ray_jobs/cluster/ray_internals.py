"""The parts of Ray Train that satdet overrides through private interfaces.

Check them when Ray is upgraded.
"""

from __future__ import annotations

from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import ray
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from torch import distributed


@dataclass
class OneMachineConfig(TorchConfig):
    """The ranks meet through a file. Torch's usual meeting point listens on every interface."""

    file: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _OneMachineBackend


class _OneMachineBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size, timeout = len(worker_group), timedelta(seconds=backend_config.timeout_s)
        join = partial(distributed.init_process_group, backend_config.backend, f"file://{backend_config.file}")
        ray.get(
            [
                worker_group.execute_single_async(rank, lambda rank: join(timeout, size, rank), rank)
                for rank in range(size)
            ]
        )


class PrivateTrainer(TorchTrainer):
    """A trainer without Ray's cleaner of placement groups,
    which would wait 12 s for a dashboard at the end.
    """

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [each for each in callbacks if "Cleaner" not in type(each).__name__]
