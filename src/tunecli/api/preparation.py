"""Everything that can be checked and decided before weights are loaded or anything is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch

from tunecli import launch
from tunecli.api.encoders import create_encoder
from tunecli.api.run_rows import settings_for
from tunecli.config import Config
from tunecli.config.optimizers import OPTIMIZERS
from tunecli.data.classes import for_evaluation, respelled, training_labels, unknown_labels
from tunecli.data.findings import split_warnings
from tunecli.data.row_encoder import RowEncoder
from tunecli.data.shapes.wording import list_names
from tunecli.data.splits import Splits, load_splits
from tunecli.data.steps import StepPlan
from tunecli.errors import UserError, suggest
from tunecli.evaluation.scoring import metric_names
from tunecli.events import Events
from tunecli.methods import CoupledMethod, Method, Task
from tunecli.models.adapters import adapter_warnings, add_adapter, add_adapter_like
from tunecli.models.base import BaseModel, open_base
from tunecli.models.devices import DTYPES, fastest_precision, find_device, free_memory
from tunecli.models.embeddings import stop_warnings
from tunecli.models.loading import build_skeleton
from tunecli.models.processes import Processes
from tunecli.runs import RunRecord
from tunecli.training.memory import Footprint, MemoryPlan, plan_memory


@dataclass(frozen=True)
class Preparation:
    config: Config  # with every `auto` resolved
    base: BaseModel
    encoder: RowEncoder
    splits: Splits
    steps: StepPlan
    device: torch.device
    memory: MemoryPlan
    trained: int  # how many weights

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.train.precision]


def prepare(
    config: Config,
    method: Method,
    today: date,
    events: Events,
    processes: Processes | None = None,
    resumed: RunRecord | None = None,
) -> Preparation:
    processes = processes or Processes()
    train, start = config.train, Path(config.adapter.start) if config.adapter.start else None
    device = find_device(train.device)
    train.device, device = str(device), processes.take(device)
    _check_sharding(config, processes, events)
    base = open_base(config.model, start, method.task)
    skeleton = build_skeleton(base)
    asked_length = config.data.max_length if "max_length" in config.data.model_fields_set else 0
    encoder = create_encoder(config, base, today)
    if start and not base.task.generates and asked_length > config.data.max_length:
        events.warn(f"data.max_length is {config.data.max_length:,}, the limit that was saved with adapter.from.")
    splits = load_splits(settings_for(config.data, resumed), encoder, method.row_kind, train.seed, events)
    if base.task.name == "classify":
        base = replace(base, task=replace(base.task, paired=splits.train.store.report.has_text_pairs))
    if base.task.has_labels:
        base, splits = _with_labels(base, splits, method, resumed, events)
        skeleton = build_skeleton(base)
    if base.own_task.has_head and base.task.has_head and not (base.keeps_head or start):
        own, new = (list_names(task.labels) if task.labels else "a number" for task in (base.own_task, base.task))
        events.warn(
            f"The head of {config.model.name} predicts {own}. It is replaced by a new, untrained one for {new}."
        )
    steps = StepPlan(splits.train, train)
    _check_held_out_set(config, splits)
    _check_watched_metric(config, method, base, splits)

    if config.adapter.dropout and not method.allows_dropout:
        events.warn(f"adapter.dropout is off with {config.method.name}, whose scores must not be drawn at random.")
    if base.task.name == "embed" and train.batch_size == 1 and splits.train.column("sequences").max() < 3:
        raise UserError(
            "With train.batch_size 1 and no negatives, an anchor has no wrong choice. Set it to 32 or more."
        )
    if base.pooling and base.pooling.has_template:
        events.warn(
            f"sentence-transformers puts texts for {config.model.name} in its chat template. They are trained bare, "
            "and the merged model reads them bare too."
        )
    skeleton = add_adapter_like(skeleton, start) if start else add_adapter(skeleton, config.adapter, base.task)
    for warning in (
        *split_warnings(splits),
        *adapter_warnings(skeleton),
        *(stop_warnings(skeleton, base, splits.train.store.report.stop_ids) if base.task.generates else ()),
    ):
        events.warn(warning)

    if len({str(each) for each in processes.gather(splits.fingerprints())}) > 1:
        raise UserError("The processes have read different data. Give every machine the same files.")

    if train.precision == "auto":
        train.precision = fastest_precision(device)  # type: ignore[assignment]
    if train.loss_scale != "dynamic" and train.precision != "fp16":
        place = config.where("train", "loss_scale")
        raise UserError(f"{place}: train.loss_scale is for fp16, and the precision is {train.precision}. Remove it.")
    _resolve_rates(config, method, base.task)
    memory = _plan_memory(config, method, skeleton, steps, device, processes)
    trained = sum(parameter.numel() for parameter in skeleton.parameters() if parameter.requires_grad)
    return Preparation(config, base, encoder, splits, steps, device, memory, trained)


def _with_labels(
    base: BaseModel, splits: Splits, method: Method, resumed: RunRecord | None, events: Events
) -> tuple[BaseModel, Splits]:
    """A resumed run and a continued adapter keep their labels. So does a base whose head has all of the data's."""
    labels: Sequence[str] | None = base.task.labels
    if labels and (new := unknown_labels(splits.train.with_classes(labels))):
        raise UserError(
            f"The adapter in adapter.from has no class for the labels {list_names(new)}. Merge it with "
            "`tunecli merge-adapter`, and train on the result, which then gets a new head."
        )
    if resumed and resumed.labels and not unknown_labels(splits.train.with_classes(resumed.labels)):
        labels = resumed.labels
    exact = getattr(method, "exact_labels", False)
    labels = labels or respelled(base.own_labels or (), splits.train, exact=exact)
    labels = labels or training_labels(splits.train, events, exact=exact)
    held_out = splits.held_out and for_evaluation(splits.held_out, labels, events)
    return base.with_labels(labels), replace(splits, train=splits.train.with_classes(labels), held_out=held_out)


def _resolve_rates(config: Config, method: Method, task: Task) -> None:
    train, kind = config.train, config.adapter.type
    if train.learning_rate == "auto":
        rates = {"full": method.full_learning_rate, "head": 1e-2 if task.pooled else 2e-3}
        train.learning_rate = rates.get(kind, method.adapter_learning_rate)
    if train.head_learning_rate == "auto" and task.has_head and kind != "head":
        train.head_learning_rate = train.learning_rate * (10 if task.pooled else 2)  # pooled vectors are the smaller


def _plan_memory(
    config: Config, method: Method, skeleton: Any, steps: StepPlan, device: torch.device, processes: Processes
) -> MemoryPlan:
    train = config.train
    footprint = Footprint.of(skeleton, config.adapter, DTYPES[train.precision], fast=train.fast)
    if train.shard:
        footprint = replace(footprint, shards=processes.size)
    neighbours = launch.local_size() if device.type == "cpu" else 1
    free = min(processes.gather(free_memory(device) // neighbours))
    memory = plan_memory(footprint, steps, train, device, free, is_coupled=isinstance(method, CoupledMethod))
    train.micro_batch_tokens, train.activation_checkpointing = memory.micro_batch_tokens, memory.checkpointing
    return memory


def _check_sharding(config: Config, processes: Processes, events: Events) -> None:
    if config.train.shard and config.adapter.quantized_bits:
        raise UserError(
            f"{config.where('train', 'shard')}: a quantised base can't be sharded. Remove train.shard, so that each "
            "process holds the whole quantised model, or use adapter.type: lora or dora."
        )
    optimizer = config.train.optimizer.name
    if config.train.shard and config.adapter.type == "full" and not OPTIMIZERS[optimizer].takes_shards:
        raise UserError(f"{config.where('train', 'optimizer')}: {optimizer} can't train sharded weights. Use adamw.")
    if config.train.shard and processes.size == 1:
        events.say("train.shard has nothing to do with one process; torchrun starts several.")


def _check_held_out_set(config: Config, splits: Splits) -> None:
    needs = ["train.eval_every"] if config.train.eval_every else []
    needs += [entry.name for entry in config.callbacks if entry.name == "early-stopping"]
    if needs and splits.held_out is None:
        raise UserError(f"{needs[0]} needs held-out rows, and there are none. Set data.eval to a file or a fraction.")


def _check_watched_metric(config: Config, method: Method, base: BaseModel, splits: Splits) -> None:
    for index, entry in enumerate(config.callbacks):
        watched = entry.options.get("metric", "loss") if entry.name == "early-stopping" else "loss"
        if (
            watched != "loss"
            and splits.held_out
            and watched not in (names := metric_names(method, base, splits.held_out))
        ):
            place = config.where("callbacks", index, "metric")
            raise UserError(f"{place}: early-stopping has no metric '{watched}' to watch. {suggest(watched, names)}")
