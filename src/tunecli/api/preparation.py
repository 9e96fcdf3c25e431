"""Everything that can be checked and decided before weights are loaded or anything is written."""

from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch

from tunecli import launch
from tunecli.config import Config
from tunecli.config.optimizers import OPTIMIZERS
from tunecli.data.encoder import Encoder
from tunecli.data.findings import split_warnings
from tunecli.data.splits import Splits, load_splits
from tunecli.data.steps import StepPlan
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.methods import Method
from tunecli.models.adapters import adapter_warnings, add_adapter, add_adapter_like
from tunecli.models.base import BaseModel, open_base
from tunecli.models.devices import DTYPES, fastest_precision, find_device, free_memory
from tunecli.models.embeddings import stop_warnings
from tunecli.models.loading import build_skeleton
from tunecli.models.processes import Processes
from tunecli.training.memory import Footprint, MemoryPlan, plan_memory


@dataclass(frozen=True)
class Preparation:
    config: Config  # with every `auto` resolved
    base: BaseModel
    encoder: Encoder
    splits: Splits
    steps: StepPlan
    device: torch.device
    memory: MemoryPlan
    trained: int  # how many weights

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.config.train.precision]


def prepare(
    config: Config, method: Method, today: date, events: Events, processes: Processes | None = None
) -> Preparation:
    processes = processes or Processes()
    train, start = config.train, Path(config.adapter.start) if config.adapter.start else None
    device = find_device(train.device)
    train.device, device = str(device), processes.take(device)
    _check_sharding(config, processes, events)
    base = open_base(config.model, trained_in=start)
    skeleton = build_skeleton(base)
    encoder = create_encoder(config, base, today)
    splits = load_splits(config.data, encoder, method.rows, train.seed, events)
    steps = StepPlan(splits.train, train)
    _check_held_out_set(config, splits)

    if config.adapter.dropout and not method.allows_dropout:
        events.warn(f"adapter.dropout is off with {config.method.name}, whose scores must not be drawn at random.")
    skeleton = add_adapter_like(skeleton, start) if start else add_adapter(skeleton, config.adapter)
    for warning in (
        *split_warnings(splits),
        *adapter_warnings(skeleton),
        *stop_warnings(skeleton, base, splits.train.store.report.stop_ids),
    ):
        events.warn(warning)

    if len({str(each) for each in processes.gather(splits.fingerprints())}) > 1:
        raise UserError("The processes have read different data. Give every machine the same files.")

    if train.precision == "auto":
        train.precision = fastest_precision(device)  # type: ignore[assignment]
    if train.loss_scale != "dynamic" and train.precision != "fp16":
        place = config.where("train", "loss_scale")
        raise UserError(f"{place}: train.loss_scale is for fp16, and the precision is {train.precision}. Remove it.")
    if train.learning_rate == "auto":
        is_full = config.adapter.type == "full"
        train.learning_rate = method.full_learning_rate if is_full else method.adapter_learning_rate
    memory = _plan_memory(config, skeleton, steps, device, processes)
    trained = sum(parameter.numel() for parameter in skeleton.parameters() if parameter.requires_grad)
    return Preparation(config, base, encoder, splits, steps, device, memory, trained)


def create_encoder(config: Config, base: BaseModel, today: date) -> Encoder:
    """Also resolves the data settings that depend on the model."""
    data = config.data
    data.max_length = min(data.max_length, base.max_length or data.max_length)
    encoder = Encoder(base.tokenizer, data, base.stop_ids, today)
    data.chat = encoder.wraps_prompts
    return encoder


def _plan_memory(
    config: Config, skeleton: Any, steps: StepPlan, device: torch.device, processes: Processes
) -> MemoryPlan:
    train = config.train
    footprint = Footprint.of(skeleton, config.adapter, DTYPES[train.precision], fast=train.fast)
    if train.shard:
        footprint = replace(footprint, shards=processes.size)
    neighbours = launch.local_size() if device.type == "cpu" else 1
    memory = plan_memory(footprint, steps, train, device, min(processes.gather(free_memory(device) // neighbours)))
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
