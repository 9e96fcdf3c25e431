"""Checks and decides all that it can before weights are loaded or anything is written."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import torch

from tunecli.config import Config
from tunecli.config.optimizers import OPTIMIZERS
from tunecli.data.dataset.splits import Splits, load_splits
from tunecli.data.dataset.statistics import split_warnings
from tunecli.data.dataset.steps import StepSampler
from tunecli.data.row_kind import RowEncoder
from tunecli.distributed import launch
from tunecli.distributed.processes import Processes
from tunecli.errors import UserError, suggest
from tunecli.evaluation.measure import metric_names
from tunecli.events import Events
from tunecli.inference.teacher import TeacherModel
from tunecli.methods import CoupledMethod, Method, method_settings
from tunecli.models.adapters import add_adapter, add_adapter_like, saved_reach
from tunecli.models.devices import dtype_of, fastest_precision, find_device, free_memory
from tunecli.models.experts import check_experts
from tunecli.models.quantisation import check_stored_quantisation, stored_bits
from tunecli.models.structure import is_within, other_parts, projectors, towers, unwrapped
from tunecli.models.towers import drop_unused_towers
from tunecli.models.weights import build_skeleton
from tunecli.runs.folder import RunFolder
from tunecli.runs.rows import legacy_data_settings
from tunecli.scoring.feature_cache import FeatureCache
from tunecli.scoring.router_loss import router_loss_weight
from tunecli.tasks.base import Rewards, TaskModel
from tunecli.tasks.loading import open_model
from tunecli.tasks.registry import find_row_kind
from tunecli.training.int8 import check_int8
from tunecli.training.memory import Footprint, MemoryPlan, picture_share, plan_memory
from tunecli.training.optimizers import trained_parameters
from tunecli.training.resume import PreviousRun, resolved_before

_NEEDS_ROWS = "needs held-out rows, and there are none. Set data.eval to a file or a fraction."


@dataclass(frozen=True)
class RunPlan:
    config: Config  # with each `auto` resolved that depends on the model, the method or the machine
    base: TaskModel
    encoder: RowEncoder
    splits: Splits
    steps: StepSampler
    device: torch.device
    memory: MemoryPlan
    trained: int  # how many weights
    reach: dict[str, Any]  # what the adapter of a resumed run adapts
    teacher: TeacherModel | None = None
    rewards: Rewards | None = None

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.config.train.precision, self.device)


def plan_run(
    config: Config,
    method: Method,
    today: date,
    events: Events,
    processes: Processes | None = None,
    previous: PreviousRun | None = None,
) -> RunPlan:
    """Resolves the config, which nothing changes afterwards. A resumed run keeps what it resolved before."""
    config = config.with_values(resolved_before(config, previous) if previous else {})
    processes, resumed = processes or Processes(), previous.record if previous else None
    train, start = config.train, Path(config.adapter.start) if config.adapter.start else None
    for warning in config.warnings:
        events.warn(warning)
    found = find_device(train.device)
    device = processes.own_device(found)
    _check_sharding(config, processes, events)
    if train.precision == "int8":
        check_int8(config, device, events)

    base = open_model(config.model, start, method.task)
    base.check_supported()
    encoder, data = base.create_encoder(config, today), base.resolve_data(config.data)
    method = base.resolve_method(method, data, previous.config["method"] if previous else None)
    kind = find_row_kind(method.row_kind)
    splits = load_splits(legacy_data_settings(data, resumed), encoder, kind, train.seed, events)
    base, splits = base.fit_data(config, method, splits, resumed, events)
    base = base.for_inputs(encoder, FeatureCache.of(train, events))
    steps = StepSampler(splits.train, train)
    _check_held_out_set(config, method, base, splits)
    teacher = TeacherModel.open(method.distillation, base, config) if method.distillation else None
    rewards = base.open_rewards(config, method, encoder, splits.sets) if method.reward_settings else None
    if config.adapter.dropout and not method.allows_dropout:
        events.warn(f"adapter.dropout is off with {config.method.name}, whose scores must not be drawn at random.")

    skeleton = build_skeleton(base, whole=True)
    reach = processes.run_on_main(lambda: _resumed_reach(skeleton, config, previous))
    if start:
        skeleton = add_adapter_like(skeleton, start)
    else:
        skeleton = add_adapter(skeleton, config.adapter, base.peft_task_type, reach)
    base = replace(base, trained_names=frozenset(trained_parameters(unwrapped(skeleton))))
    _check_vision(config, base, skeleton, events)
    drop_unused_towers(skeleton, base)
    is_quantised = bool(config.adapter.quantized_bits or stored_bits(base.config))
    for warning in (
        *split_warnings(splits),
        *check_stored_quantisation(base, skeleton, config),
        *check_experts(skeleton, config.adapter, is_quantised=is_quantised),
        *base.adapter_warnings(skeleton),
    ):
        events.warn(warning)
    if len({str(each) for each in processes.gather(splits.fingerprints())}) > 1:
        raise UserError("The processes have read different data. Give every machine the same files.")

    precision = fastest_precision(device) if train.precision == "auto" else train.precision
    dtype = dtype_of(precision, device)
    if train.loss_scale != "dynamic" and precision != "fp16":
        place = config.where("train", "loss_scale")
        raise UserError(f"{place}: train.loss_scale is for fp16, and the precision is {precision}. Remove it.")
    pictures = picture_share(splits.train) if base.uses_pictures else 0
    footprint = Footprint.of(skeleton, base, config.adapter, dtype, fast=train.fast, pictures=pictures)
    if train.activation_checkpointing == "offload" and device.type != "cuda":
        place = config.where("train", "activation_checkpointing")
        raise UserError(
            f"{place}: `offload` is for CUDA, and the {device.type} uses the host's memory anyway. Use true."
        )
    host = min(processes.gather(free_memory(torch.device("cpu")) // launch.local_size()))
    free = host if device.type == "cpu" else min(processes.gather(free_memory(device)))
    host_bytes = host if device.type == "cuda" else 0
    others = [teacher.trained] if teacher else rewards.models if rewards else []
    other_bytes = sum(each.weight_bytes(dtype) for each in others)
    other_bytes += 4 * footprint.trained_weights * (method.frozen_model == "start" and device.type == "cpu")
    if precision == "int8" and method.collects:  # the copy that sampling reads, with its scales
        other_bytes += footprint.frozen_weights * 9 // 8
    footprint = replace(
        footprint, shards=processes.size if train.shard else 1, host_bytes=host_bytes, other_bytes=other_bytes
    )
    is_coupled, (answers, tokens) = isinstance(method, CoupledMethod), method.sampled_size
    memory = plan_memory(
        footprint, steps, train, device, free, is_coupled=is_coupled, sampled=(answers, min(tokens, data.max_length))
    )

    resolved = config.with_values(
        {
            "model.revision": base.revision,
            "method": method_settings(config, method),
            "data": data,
            "train.device": str(found),
            "train.precision": precision,
            "train.router_loss": router_loss_weight(skeleton, config, events),
            "train.micro_batch_tokens": memory.micro_batch_tokens,
            "train.activation_checkpointing": memory.checkpointing,
            **base.learning_rates(config, method),
        }
    )
    base = replace(base, settings=resolved.model)
    return RunPlan(
        resolved, base, encoder, splits, steps, device, memory, footprint.trained_weights, reach, teacher, rewards
    )


def _resumed_reach(skeleton: Any, config: Config, previous: PreviousRun | None) -> dict[str, Any]:
    if not (previous and previous.state) or config.adapter.type == "full":
        return {}
    checkpoint = RunFolder(config.output).checkpoints.at(previous.record.steps).path
    return saved_reach(skeleton, checkpoint) if RunFolder(checkpoint).has_adapter else {}


def _check_vision(config: Config, base: TaskModel, skeleton: Any, events: Events) -> None:
    vision, place = config.adapter.vision, config.where("adapter", "vision")

    def is_trained(parts: Collection[str]) -> bool:
        return any(is_within(name, parts) for name in base.trained_names)

    if not base.uses_pictures:
        if vision != "frozen":
            raise UserError(f"{place}: adapter.vision is {vision}, and there are no pictures to learn from. Remove it.")
        if idle := [name for name in other_parts(skeleton) if is_trained([name])]:
            events.warn(f"The adapter reaches {' and '.join(idle)}, where it learns nothing from text.")
    elif vision != "frozen" and not is_trained(projectors(skeleton) if vision == "projector" else towers(skeleton)):
        if config.adapter.start:
            raise UserError(
                f"{place}: the adapter in {config.adapter.start} doesn't train the {vision}, and a continued adapter "
                "keeps its shape. Merge it with `tunecli merge-adapter`, and train on the result."
            )
        raise UserError(f"{place}: {config.model.name} has no {vision} that tunecli can find. Remove adapter.vision.")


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


def _check_held_out_set(config: Config, method: Method, base: TaskModel, splits: Splits) -> None:
    if config.train.eval_every and splits.held_out is None:
        raise UserError(f"train.eval_every {_NEEDS_ROWS}")
    for index, entry in enumerate(config.callbacks):
        if entry.name != "early-stopping":
            continue
        if splits.held_out is None:
            raise UserError(f"early-stopping {_NEEDS_ROWS}")
        watched = entry.options.get("metric", method.main_metric)
        if watched != method.main_metric and watched not in (names := metric_names(method, base, splits.held_out)):
            place = config.where("callbacks", index, "metric")
            raise UserError(f"{place}: early-stopping has no metric '{watched}' to watch. {suggest(watched, names)}")
