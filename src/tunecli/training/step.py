"""One optimizer step: count, run, reduce, clip, update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import release_memory
from accelerate.utils.memory import should_reduce_batch_size

from tunecli.config.schema import TrainSettings
from tunecli.data.examples import Example
from tunecli.events import Events
from tunecli.models.devices import peak_memory
from tunecli.models.objective import Measurement, Objective, means
from tunecli.models.references import References
from tunecli.models.sharding import is_part, own_part
from tunecli.training.loss_scale import LossScale


@dataclass(frozen=True)
class StepResult:
    figures: dict[str, float]
    grad_norm: float
    computed_tokens: int
    peak_memory_bytes: int
    skipped: bool
    scale_was_too_high: bool  # a skip that dynamic loss scaling expects, and mends


@dataclass(frozen=True)
class _Share:
    """What one process tells the others of its part of a step."""

    measurements: list[Measurement]
    has_gradient: list[bool]
    computed_tokens: int
    peak_memory_bytes: int


class Stepper:
    def __init__(
        self, objective: Objective, optimizer: torch.optim.Optimizer, settings: TrainSettings, events: Events
    ) -> None:
        self.objective = objective
        self.optimizer = optimizer
        self.settings = settings
        self.events = events
        self.loss_scale = LossScale.of(settings)
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def run(self, step: int, examples: Sequence[Example], references: References, rate_factor: float) -> StepResult:
        """A signal abandons the step before it has changed any weight."""
        method, scorer, scale = self.objective.method, self.objective.scorer, self.loss_scale
        prepared = [method.prepare(example) for example in examples]
        scorer.set_dropout(method.allows_dropout)
        measurements = self._gradient_within_memory(step, prepared, references)
        has_gradient = [parameter.grad is not None for parameter in self._parameters]
        own = _Share(measurements, has_gradient, scorer.computed_tokens, peak_memory(scorer.device))
        shares = self.objective.processes.gather_or_stop(own)

        figures = means([measurement for share in shares for measurement in share.measurements])
        if scale.value != 1 or scale.is_dynamic:
            figures["loss_scale"] = scale.value
        grad_norm = self._reduce(shares) / scale.value
        skipped = not (math.isfinite(grad_norm) and math.isfinite(figures["loss"]))
        scale_was_too_high = skipped and scale.can_shrink and math.isfinite(figures["loss"])
        if not skipped:
            self._update(grad_norm, rate_factor)
        self.optimizer.zero_grad()
        scale.update(overflowed=skipped)
        tokens, memory = sum(each.computed_tokens for each in shares), max(each.peak_memory_bytes for each in shares)
        return StepResult(figures, grad_norm, tokens, memory, skipped, scale_was_too_high)

    def _gradient_within_memory(self, step: int, prepared: list[Example], references: References) -> list[Measurement]:
        """Out of memory, start the step again in smaller pieces, which gives the same gradient."""
        while True:
            # Dropout's draws follow from the step, so there is no random state to carry from one to the next.
            entropy = [self.settings.seed, step, self.objective.processes.rank]
            torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
            self.objective.scorer.computed_tokens = 0
            try:
                return self.objective.backward(prepared, references, self.loss_scale.value)
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                    raise
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self.optimizer.zero_grad()
            release_memory()
            self.events.warn(f"Memory ran out at step {step}; it is retried with {self.objective.shrink(prepared)}.")

    def _reduce(self, shares: Sequence[_Share]) -> float:
        """Add up the processes' gradients, and return their norm. FSDP has added up those of sharded weights."""
        whole, parts = list[torch.Tensor](), list[torch.Tensor]()
        for parameter, *found in zip(self._parameters, *(share.has_gradient for share in shares), strict=True):
            if any(found):
                if parameter.grad is None:  # the step had no example for this process
                    parameter.grad = torch.zeros_like(parameter)
                (parts if is_part(parameter) else whole).append(own_part(parameter.grad))
        processes = self.objective.processes
        processes.add_up(whole)
        part_norms = processes.gather(torch.nn.utils.get_total_norm(parts).item()) if parts else []
        return math.hypot(torch.nn.utils.get_total_norm(whole).item(), *part_norms)

    def _update(self, grad_norm: float, rate_factor: float) -> None:
        most = self.settings.max_grad_norm or math.inf
        factor = min(1.0, most / (grad_norm + 1e-6)) / self.loss_scale.value
        if factor != 1:
            torch._foreach_mul_([own_part(each.grad) for each in self._parameters if each.grad is not None], factor)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_rate"] * rate_factor
        self.optimizer.step()
        self.objective.scorer.weights_changed()
