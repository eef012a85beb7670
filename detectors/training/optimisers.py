"""SGD, AdamW or Muon, over a model's weights in one flat buffer."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor, nn

from detectors.training.flat import Flat
from detectors.training.muon import Muon, kernels_for_muon
from detectors.training.ranks import Ranks
from detectors.training.settings import Optimisation

SECOND_MOMENT = 0.99
MAX_GRADIENT_NORM = 10.0

# The first steps are meant to run eagerly.
warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")


class Optimiser(torch.optim.Optimizer):
    """Clips `gradient` and steps at `rate`.

    All its state is made at the start, and is only ever changed in place.

    With `optimiser: muon`, AdamW steps the weights that Muon doesn't take.
    """

    _step_supports_amp_scaling = True  # so the loss scaler sets `found_inf`, and doesn't wait to read it

    def __init__(self, model: nn.Module, settings: Optimisation, precision: str, ranks: Ranks) -> None:
        parameters = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._decay = settings.weight_decay
        kernels = kernels_for_muon(model) if settings.optimiser == "muon" else []
        decayed = [name for name, weight in parameters.items() if weight.ndim > 1 and name not in kernels]
        free = [name for name, weight in parameters.items() if weight.ndim <= 1]
        self.weights = Flat({name: parameters[name] for name in (*kernels, *decayed, *free)})
        super().__init__([self.weights.values], {})
        self.gradient = self.weights.values.grad = torch.zeros_like(self.weights.values)
        self.rate = self.gradient.new_zeros(())

        parts = [self.weights.values[self.weights.span(names)] for names in (decayed, free)]
        groups = [
            {"params": [part], "weight_decay": decay} for part, decay in zip(parts, (self._decay, 0), strict=True)
        ]
        self._rest: torch.optim.Optimizer
        if sgd := settings.optimiser == "sgd":
            self._rest = torch.optim.SGD(groups, self.rate, settings.momentum, nesterov=True, fused=True)
        else:
            betas = settings.momentum, SECOND_MOMENT
            self._rest = torch.optim.AdamW(groups, self.rate, betas, fused=True, capturable=self.rate.is_cuda)
        self._moments: list[tuple[list[str], dict[str, Tensor]]] = []
        for part, names in zip(parts, (decayed, free), strict=True):
            part.grad = self.gradient[self.weights.span(names)]
            state = {key: torch.zeros_like(part) for key in (["momentum_buffer"] if sgd else ["exp_avg", "exp_avg_sq"])}
            self._rest.state[part] = state if sgd else state | {"step": part.new_zeros(())}
            self._moments.append((names, self._rest.state[part]))
        self._muon = None
        if kernels:
            self._muon = Muon(
                self.weights, kernels, torch.bfloat16 if precision == "bfloat16" else torch.float32, ranks
            )
            self._moments.append((kernels, {"momentum": self._muon.momentum}))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        nn.utils.clip_grad_norm_(self.weights.values, MAX_GRADIENT_NORM)
        if (overflowed := getattr(self, "found_inf", None)) is not None:
            self._rest.found_inf = overflowed  # type: ignore[attr-defined]  # a fused optimiser then skips the step
            self.gradient.masked_fill_(overflowed.bool(), 0)  # and Muon's momentum alone carries it
        self._rest.step()
        if self._muon:
            self._muon.step(self.gradient, self.rate, self._decay)

    def buffers(self) -> list[Tensor]:
        return [buffer for _, state in self._moments for buffer in state.values()]

    def moments(self) -> dict[str, Tensor]:
        """Views of those buffers, named `parameter:kind`."""
        return {
            f"{name}:{kind}": view
            for names, state in self._moments
            for kind, buffer in state.items()
            for name, view in (
                self.weights.views(buffer, names) if buffer.ndim else dict.fromkeys(names, buffer)
            ).items()
        }
