"""One optimizer step: count, run, clip, update."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import release_memory
from accelerate.utils.memory import should_reduce_batch_size

from tunecli.config.schema import TrainSettings
from tunecli.data.examples import Example
from tunecli.errors import TunecliError
from tunecli.events import Events
from tunecli.models.objective import Measurement, Objective, References, means, total_counts


@dataclass(frozen=True)
class StepResult:
    figures: dict[str, float]
    grad_norm: float
    computed_tokens: int


class Stepper:
    def __init__(
        self, objective: Objective, optimizer: torch.optim.Optimizer, settings: TrainSettings, events: Events
    ) -> None:
        self.objective = objective
        self.optimizer = optimizer
        self.settings = settings
        self.events = events
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def run(self, step: int, examples: Sequence[Example], references: References, learning_rate: float) -> StepResult:
        method, scorer = self.objective.method, self.objective.scorer
        prepared = [method.prepare(example) for example in examples]
        scorer.set_dropout(method.allows_dropout)
        measurements = self._gradient_within_memory(step, prepared, references)

        grad_norm = torch.nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        if not grad_norm.isfinite():
            raise TunecliError(f"The gradient at step {step} is not finite. Try a lower train.learning_rate.")
        if self.settings.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(self._parameters, self.settings.max_grad_norm, grad_norm)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        scorer.weights_changed()
        return StepResult(means(measurements), grad_norm.item(), scorer.computed_tokens)

    def _gradient_within_memory(self, step: int, prepared: list[Example], references: References) -> list[Measurement]:
        """Out of memory, start the step again in smaller pieces, which gives the same gradient."""
        while True:
            try:
                return self._gradient(step, prepared, references)
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                    raise
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self.optimizer.zero_grad()
            release_memory()
            self.events.warn(f"Memory ran out at step {step}; it is retried with {self.objective.shrink(prepared)}.")

    def _gradient(self, step: int, prepared: list[Example], references: References) -> list[Measurement]:
        objective = self.objective
        counts = total_counts(map(objective.method.counts, prepared))
        # Dropout's draws follow from the step, so there is no random state to carry from one to the next.
        torch.manual_seed(int(np.random.SeedSequence([self.settings.seed, step]).generate_state(1)[0]))
        objective.scorer.computed_tokens = 0
        measurements = []
        for group in objective.micro_batches(prepared):
            measures = objective.measure(group, references)
            terms = [amount / counts[count] for each in measures for count, amount in each["loss"].parts.items()]
            torch.stack(terms).sum().backward()
            measurements += objective.as_numbers(group, measures)
        return measurements
