"""One optimisation step, and the state that it changes."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import record_function

from detectors.hardware import Hardware, upload
from detectors.heads.base import LossTerm
from detectors.model import Detector
from detectors.registry import Part, look_up
from detectors.training.drawing import Step, draw
from detectors.training.flat import Flat
from detectors.training.optimisers import Optimiser
from detectors.training.ranks import Ranks
from detectors.training.replay import CudaGraphs, Graphs, Losses, Replayer
from detectors.training.settings import Optimisation, recent_weight

NORM_SPAN, NORM_MOMENTUM = 0.05, 0.03
STEP, PARTS = "step", ("drawing", "network", "loss", "backward", "optimiser")
"""The names that a profile shows."""


class Learner:
    """A model, its moving average and its optimiser.

    Every number that changes between steps is a tensor on the device, and nothing in a step waits
    for that device. So a GPU replays the step as one graph. `graphs` is another way to capture it.
    """

    def __init__(
        self,
        model: Detector,
        settings: Optimisation,
        hardware: Hardware,
        ranks: Ranks,
        sync_norm: bool = False,
        compiled: bool = False,
        graphs: Graphs | None = None,
    ) -> None:
        self.model = hardware.place(model).train()
        self.settings, self.hardware, self.ranks = settings, hardware, ranks
        self.ema = copy.deepcopy(self.model).eval().requires_grad_(False)
        if settings.loss:
            loss = look_up(Part("loss", settings.loss)).factory
            # Wrapped, so that a loss that is a module doesn't join the model's state.
            model.head.box_loss = partial(loss() if isinstance(loss, type) else loss)
        if sync_norm:  # in place, and after the copy, so that the average keeps layers that can be folded
            nn.SyncBatchNorm.convert_sync_batchnorm(self.model)
        self._norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d | nn.SyncBatchNorm)]
        for norm in self._norms:
            # A layer's momentum is a Python number. At 1 it leaves the batch's statistics, and the
            # step averages them.
            norm.momentum = 1.0
            if not sync_norm:  # nothing reads it, and counting is one more kernel for each layer
                norm.num_batches_tracked = None
        self.optimiser = Optimiser(self.model, settings, hardware.precision, ranks)
        weights = self.optimiser.weights
        statistics = Flat({name: buffer for name, buffer in model.named_buffers() if ".running_" in name})
        self._parameters, self._statistics = list(weights.tensors.values()), statistics.values
        self._gradients = list(weights.views(self.optimiser.gradient, list(weights.tensors)).values())
        averaged = self.ema.state_dict(keep_vars=True)
        self._live = [weights.values, statistics.values]
        self._averaged = [
            Flat({name: averaged[name] for name in flat.tensors}).values for flat in (weights, statistics)
        ]
        for values in (*self._live, *self._averaged):
            ranks.copy_from(0, values)
        self.scaler = torch.amp.GradScaler(hardware.kind, enabled=hardware.precision == "float16")
        self.scaler.scale(self.optimiser.rate)  # it makes its tensors on first use
        scaling = [tensor for tensor in vars(self.scaler).values() if isinstance(tensor, Tensor)]

        fused: Any = partial(torch.compile, dynamic=False, disable=not compiled)
        self._draw, self._network, self._loss = map(fused, (draw, model, model.head.loss))
        graphs = graphs or (CudaGraphs() if hardware.kind == "cuda" else None)
        state = [*self._live, *self._averaged, *self.optimiser.buffers(), *scaling]
        self.replayer = Replayer(self._learn, state, graphs, ranks) if graphs and model.head.fixed_shapes else None

    def freeze_statistics(self, frozen: bool) -> None:
        """Frozen batch norm uses its running statistics,
        as prediction does, and leaves them alone.
        """
        for norm in self._norms:
            norm.train(not frozen)

    def schedule(self, epochs: Sequence[float]) -> Tensor:
        """A row for each step between these fractional epochs: the rate, and the step's weight in
        the EMA and in batch norm's statistics.

        At a fixed momentum, the running statistics of a short training would lag far behind its
        weights.
        """
        rows = [
            (
                self.settings.lr_for(start, end),
                recent_weight(start, end, self.settings.ema),
                max(recent_weight(start, end, NORM_SPAN), NORM_MOMENTUM),
            )
            for start, end in pairwise(epochs)
        ]
        return upload(np.array(rows, np.float32), self.model.device)

    def step(self, step: Step, schedule: Tensor) -> Losses:
        """Learns from this rank's share of a batch, at one row of a `schedule`.

        The losses last until the next step.
        """
        step = step._replace(tensors={**step.tensors, "schedule": schedule})
        with record_function(STEP):
            return (
                self.replayer(step, bool(self._norms and self._norms[0].training))
                if self.replayer
                else self._learn(step)
            )

    def _learn(self, step: Step) -> Losses:
        rate, average_weight, norm_weight = step.tensors["schedule"].unbind()
        earlier_statistics = self._statistics.clone()
        losses = self.backward(step)
        with record_function("optimiser"):
            self._statistics.copy_(earlier_statistics.lerp_(self._statistics, norm_weight))
            self.optimiser.rate.copy_(rate)
            self.scaler.unscale_(self.optimiser)
            try:
                self.scaler.step(self.optimiser)
            finally:  # after a failed capture, the scaler would otherwise refuse the next step
                self.scaler.update()
            for averaged, live in zip(self._averaged, self._live, strict=True):
                averaged.lerp_(live, average_weight)
        return losses

    def backward(self, step: Step) -> Losses:
        """Puts the whole batch's gradient in the optimiser, and returns its losses."""
        with record_function("drawing"):
            images = self._draw(step, self.hardware)
        with record_function("network"), self.hardware.autocast():
            raw = self._network(images, step.tensors)
        with record_function("loss"):
            share, losses = self._share(self._loss(raw, step.tensors, self.settings.tiny_boxes))
            # The papers' rates are for a loss summed over the batch.
            objective = self.scaler.scale(share * step.batch)
        with record_function("backward"):
            gradients = torch.autograd.grad(objective, self._parameters, materialize_grads=True)  # some may be unused
            torch._foreach_copy_(self._gradients, gradients)
            self.ranks.sum(self.optimiser.gradient)
        return losses

    def _share(self, terms: dict[str, LossTerm]) -> tuple[Tensor, Losses]:
        """This rank's share of the loss, and each term over the whole batch, from one exchange."""
        totals, counts = [term.total for term in terms.values()], [term.divisor.flatten() for term in terms.values()]
        whole_totals = totals
        if self.ranks.size > 1:
            own = [part.detach().flatten() for part in (*totals, *counts)]
            summed = list(self.ranks.sum(torch.cat(own)).split([len(part) for part in own]))
            whole_totals, counts = summed[: len(terms)], summed[len(terms) :]
        divisors = torch.cat(counts).clamp(min=1).split([len(count) for count in counts])

        def means(sums: list[Tensor]) -> list[Tensor]:
            return [(total / divisor).sum() for total, divisor in zip(sums, divisors, strict=True)]

        shares = means(totals)
        losses = shares if whole_totals is totals else means(whole_totals)
        return torch.stack(shares).sum(), {name: loss.detach() for name, loss in zip(terms, losses, strict=True)}

    @torch.no_grad()
    def measure_statistics(self, steps: Iterable[Step]) -> None:
        """Replaces the running statistics with those of these steps' images, taken as one batch."""
        images = torch.cat([draw(step, self.hardware) for step in steps])
        self.model.eval()
        self.freeze_statistics(False)
        with self.hardware.autocast():
            self.model(images)
        self.model.train()
        self.share_statistics()

    @torch.no_grad()
    def trial_loss(self, step: Step, frozen: bool) -> float:
        """The whole batch's loss with batch norm frozen or not. Nothing is learned from it."""
        self.freeze_statistics(frozen)
        statistics, images = self._statistics.clone(), draw(step, self.hardware)
        with self.hardware.autocast():
            raw = self.model(images, step.tensors)
        self._statistics.copy_(statistics)
        _, losses = self._share(self.model.head.loss(raw, step.tensors, self.settings.tiny_boxes))
        return float(sum(losses.values()))

    def share_statistics(self) -> None:
        """Each rank keeps those of its own images, which doesn't affect training.

        This gives all of them rank 0's.
        """
        for values in (self._statistics, self._averaged[1]):
            self.ranks.copy_from(0, values)

    @property
    def capture_failure(self) -> str | None:
        return self.replayer.failure if self.replayer else None

    def close(self) -> None:
        """Frees the graphs. NCCL would not shut down while one of them holds its calls."""
        if self.replayer:
            self.replayer.release()
        self.replayer = None  # it refers back to this, which would keep a GPU's memory until the next collection

    def is_finite(self) -> bool:
        return all(values.isfinite().all() for values in self._live)

    def state(self) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
        """Named groups of tensors, and the loss scaler's numbers."""
        moments = self.optimiser.moments()
        groups = {"model": self.model.state_dict(), "average": self.ema.state_dict(), "optimiser": moments}
        return groups, self.scaler.state_dict()

    def restore(self, groups: dict[str, dict[str, Tensor]], scaler: dict[str, Any]) -> None:
        """Loads a checkpoint's state in place,
        because a CUDA graph holds the tensors' addresses.
        """
        for group, tensors in self.state()[0].items():
            for name, tensor in tensors.items():
                tensor.copy_(groups[group][name])
        self.scaler.load_state_dict(scaler)
