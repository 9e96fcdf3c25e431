"""One optimizer step, from top to bottom: collect, count, run, reduce, clip, update."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import release_memory
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor

from tunecli.data.examples import Example
from tunecli.distributed.sharding import local_shard, reduce_gradients
from tunecli.errors import TunecliError
from tunecli.events import Events
from tunecli.inference.rollouts import Rollouts, seed_of
from tunecli.methods.base import CoupledMethod, Method
from tunecli.models.devices import peak_memory
from tunecli.scoring.batcher import Attach, MicroBatcher
from tunecli.scoring.frozen_models import FrozenModel
from tunecli.scoring.measurements import Measurement, PendingMeasurement, detach, fetch, means, measure_all, sum_counts
from tunecli.scoring.router_loss import RouterLoss
from tunecli.scoring.scorer import Output, output_tensor
from tunecli.training.optimizers import LossScale
from tunecli.training.plan import RunPlan


@dataclass(frozen=True)
class Collected:
    examples: list[Example]  # as they are to be scored
    unscored: list[Example]  # those without a gradient, which only count
    tokens: int  # as the method collected them
    context: Rollouts


@dataclass
class TrainState:
    """Holds everything that a step reads or changes."""

    plan: RunPlan
    method: Method
    batcher: MicroBatcher
    optimizer: torch.optim.Optimizer
    loss_scale: LossScale
    frozen: dict[str, FrozenModel]  # for the "train" and the "eval" set
    prefetched: dict[int, Collected] = field(default_factory=dict)  # by step

    def context(self, step: int, events: Events, *, is_held_out: bool = False) -> Rollouts:
        """Returns the context of a step, or of the evaluation after it."""
        plan, done = self.plan, step if is_held_out else step - 1
        progress = {
            "global_step": done,
            "max_steps": plan.steps.total_steps,
            "epoch": done / plan.steps.steps_per_epoch,
        }
        drawn_at = 0 if is_held_out else step
        return Rollouts(plan.config, plan.base, plan.encoder, self.batcher, events, drawn_at, plan.rewards, progress)


@dataclass(frozen=True)
class StepResult:
    metrics: dict[str, float]
    grad_norm: float
    examples: int
    tokens: int
    computed_tokens: int
    peak_memory_bytes: int
    skipped: bool
    scale_was_too_high: bool  # a skip that dynamic loss scaling expects, and mends
    samples: list[dict[str, Any]] = field(default_factory=list)


def train_step(state: TrainState, step: int, lr_multiplier: float, events: Events) -> StepResult:
    """Runs one step, on the same examples in every process. A signal abandons it before any weight changes."""
    # Collect: the seed and the step pick the rows, and the method turns them into what is scored.
    collected = state.prefetched.get(step) or _collect(state, step, events)
    state.frozen["train"].score_step(state.batcher, collected.examples)
    results = [_update(state, collected, step, lr_multiplier, events)]
    with state.batcher.processes.uninterrupted():  # a checkpoint holds whole steps
        results += [
            _update(state, collected, step, lr_multiplier, events) for _ in range(1, state.method.updates_per_step)
        ]
    return replace(
        next((each for each in results if each.skipped), results[-1]),
        metrics=collected.context.metrics
        | {name: fmean(each.metrics[name] for each in results) for name in results[0].metrics},
        computed_tokens=sum(each.computed_tokens for each in results),
        samples=collected.context.samples,
    )


def _update(state: TrainState, collected: Collected, step: int, lr_multiplier: float, events: Events) -> StepResult:
    method, optimizer, scale, examples = state.method, state.optimizer, state.loss_scale, collected.examples
    scorer, processes = state.batcher.scorer, state.batcher.processes
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    # Count and run: each process adds its shard's part of the gradient.
    scorer.set_dropout(method.allows_dropout)
    router_weight = float(state.plan.config.train.router_loss)
    router = RouterLoss(scorer, router_weight * scale.value) if router_weight and examples else None
    counts = sum_counts(map(method.counts, examples + collected.unscored))  # such as {"tokens": 812, "examples": 8}
    pending = _backward_within_memory(state, examples, counts, router, step, events)

    # Reduce: the processes pool their gradients. If any has caught a signal, all stop here.
    has_gradient = processes.gather_or_stop([parameter.grad is not None for parameter in parameters])
    # A weight that no process reached, such as an idle expert's, keeps no gradient, so the optimizer skips it.
    used = [parameter for parameter, *reached in zip(parameters, *has_gradient, strict=True) if any(reached)]
    used = used if examples else parameters  # a step with nothing to score has a gradient of zero
    norms = reduce_gradients(used, processes)

    # So far a GPU's work is only queued. The next step is prepared meanwhile, and then comes this one's only wait.
    if not method.collects and step < state.plan.steps.total_steps:
        state.prefetched = {step + 1: _collect(state, step + 1, events)}
        state.batcher.prefetch(state.prefetched[step + 1].examples)
    measurements, numbers = fetch(method, pending, [*norms, router.value] if router else norms)
    local = measurements, numbers[: len(norms)], scorer.computed_tokens, peak_memory(scorer.device)
    measured, all_norms, computed, memory = zip(*processes.gather(local), strict=True)
    unscored = [Measurement(each.index, method.counts(each), {}) for each in collected.unscored]
    metrics, grad_norm = (
        {"loss": 0.0} | means([*chain(*measured), *unscored]),
        math.hypot(*chain(*all_norms)) / scale.value,
    )
    if router:
        metrics |= {"loss": metrics["loss"] + router_weight * numbers[-1], "router_loss": numbers[-1]}
    if scale.value != 1 or scale.is_dynamic:
        metrics["loss_scale"] = scale.value

    # Clip and update, unless something isn't finite. From here on, the weights are no longer a reference's.
    for frozen in state.frozen.values():
        frozen.stop_recording(processes)
    skipped = not (math.isfinite(grad_norm) and math.isfinite(metrics["loss"]))
    scale_was_too_high = skipped and scale.can_shrink and math.isfinite(metrics["loss"])
    if not skipped:
        max_norm = state.plan.config.train.max_grad_norm or math.inf
        if (factor := min(1.0, max_norm / (grad_norm + 1e-6)) / scale.value) != 1:  # it also undoes the loss scale
            torch._foreach_mul_([local_shard(each.grad) for each in used if each.grad is not None], factor)
        for group in optimizer.param_groups:
            group["lr"] = group["peak_rate"] * lr_multiplier
        optimizer.step()
        scorer.weights_changed()  # it caches them in the compute type
    optimizer.zero_grad()
    scale.update(overflowed=skipped)

    sizes = len(examples) + len(unscored), collected.tokens, sum(computed), max(memory)
    return StepResult(metrics, grad_norm, *sizes, skipped, scale_was_too_high)


def _collect(state: TrainState, step: int, events: Events) -> Collected:
    method, context = state.method, state.context(step, events)
    if not (collected := method.collect(state.plan.steps.batch(step), context)):
        raise TunecliError(f"The method's `collect` left no example in step {step}.")
    examples = [method.prepare(example) for example in collected if method.needs_scores(example)]
    if state.plan.config.train.router_loss:
        examples = list(map(RouterLoss.mark, examples))
    unscored = [example for example in collected if not method.needs_scores(example)]
    return Collected(examples, unscored, sum(example.tokens for example in collected), context)


def _backward_within_memory(
    state: TrainState,
    examples: list[Example],
    counts: dict[str, int],
    router: RouterLoss | None,
    step: int,
    events: Events,
) -> list[PendingMeasurement]:
    """Runs `_backward`, and retries in smaller micro-batches if memory runs out."""
    while True:
        # Dropout's draws follow from the step, so there is no random state to carry from one to the next.
        torch.manual_seed(seed_of(state.plan.config, step, state.batcher.processes.rank))
        state.batcher.scorer.computed_tokens = 0
        try:
            return _backward(state, examples, counts, router)
        except RuntimeError as error:
            if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
                raise
        # Outside the handler, whose traceback holds the failed pass's tensors.
        state.optimizer.zero_grad()
        release_memory()
        events.warn(f"Memory ran out at step {step}; it is retried with {state.batcher.shrink(examples)}.")


def _backward(
    state: TrainState, examples: list[Example], counts: dict[str, int], router: RouterLoss | None
) -> list[PendingMeasurement]:
    """Accumulates the gradient. Each loss term is divided by a count of the whole step, so micro-batches add up."""
    method, batcher, attach = state.method, state.batcher, state.frozen["train"].attach  # adds a reference's scores

    def backpropagate(
        scored: list[Example], outputs: list[list[Output]], others: list[Tensor]
    ) -> list[PendingMeasurement]:
        metrics = measure_all(method, scored, outputs)
        sums = (part for each in metrics for part in each["loss"].parts.items())
        losses = [total * (state.loss_scale.value / counts[unit]) for unit, total in sums]
        torch.stack(losses + others).sum().backward()
        return detach(scored, metrics)

    is_one_pass = batcher.fits_one_pass(examples)
    if is_one_pass or not isinstance(method, CoupledMethod):
        if router and router.load is None and not is_one_pass:  # a retry has the load already
            _first_pass(batcher, examples, attach, router)
        passes = batcher.forward(examples, attach, router)
        return [each for one in passes for each in backpropagate(one.examples, one.outputs, one.other_losses)]

    # Examples that depend on each other use gradient caching (Gao et al., 2021). A first pass scores the whole step
    # without gradients, the loss is differentiated with respect to those scores, and a second pass goes on from there.
    cached = _first_pass(batcher, examples, attach, router)
    for output in chain.from_iterable(cached):
        output_tensor(output).requires_grad_()
    measurements = backpropagate(examples, cached, [])
    _backward_from_cache(state, examples, cached, router)
    return measurements if batcher.processes.is_main else []  # every process has measured the whole step


def _first_pass(
    batcher: MicroBatcher, examples: list[Example], attach: Attach, router: RouterLoss | None
) -> list[list[Output]]:
    """Scores the whole step without gradients, and with the dropout that the second pass will draw."""
    device = batcher.scorer.device
    same_draws = torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
    with same_draws, router.counting(batcher.processes) if router else nullcontext():
        outputs = batcher.forward_all(examples, attach, router)
    batcher.scorer.computed_tokens = 0
    return outputs


def _backward_from_cache(
    state: TrainState, examples: list[Example], cached: list[list[Output]], router: RouterLoss | None
) -> None:
    needed, gradients = [], {}
    for example, outputs in zip(examples, cached, strict=True):
        found = [output_tensor(output).grad for output in outputs]
        # Sequences without a gradient are left out, unless that would change dropout's draws or the router's loss.
        stay = [each.whole or state.method.allows_dropout for each in example.sequences]
        if kept := [place for place, each in enumerate(found) if each is not None or stay[place]]:
            needed.append(replace(example, sequences=tuple(example.sequences[place] for place in kept)))
            gradients[id(needed[-1])] = [found[place] for place in kept]
    for batch in state.batcher.forward(needed, router=router):
        terms = [
            (output_tensor(output) * (0 if gradient is None else gradient)).sum()
            for example, outputs in zip(batch.examples, batch.outputs, strict=True)
            for output, gradient in zip(outputs, gradients[id(example)], strict=True)
        ]
        torch.stack(batch.other_losses + terms).sum().backward()
