"""From a prepared run to a loop that is ready to go: the model, its adapter, the fast paths, the optimizer."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed

from tunecli.api.preparation import Preparation
from tunecli.config import Config
from tunecli.config.loading import optimizer_options
from tunecli.events import Events
from tunecli.methods import Method
from tunecli.models.adapters import add_adapter, load_adapter
from tunecli.models.heads import is_in_head, pooled_head
from tunecli.models.loading import load_weights
from tunecli.models.objective import Objective
from tunecli.models.probe import enable_fast_paths
from tunecli.models.processes import Processes
from tunecli.models.saving import save_companions, save_weights
from tunecli.models.sharding import is_sharded, shard
from tunecli.models.task_scorers import create_scorer
from tunecli.runs import RunFolder, RunRecord
from tunecli.training.keeper import Keeper
from tunecli.training.loop import Loop
from tunecli.training.optimizers import create_optimizer
from tunecli.training.step import Stepper


def build_loop(prepared: Preparation, method: Method, record: RunRecord, processes: Processes, events: Events) -> Loop:
    config, settings = prepared.config, prepared.config.train
    model = _load_model(prepared, processes)
    start = time.perf_counter()
    scorer = create_scorer(model, prepared.base, prepared.dtype)
    if settings.fast:
        longest = max(int(examples.column("length").max()) for examples in prepared.splits.sets)
        enable_fast_paths(scorer, min(longest, config.data.max_length), events)
    if prepared.memory.checkpointing:
        scorer.checkpoint_activations()
    objective = Objective(method, scorer, prepared.memory.micro_batch_tokens, processes, settings.batch_size)
    optimizer = create_optimizer(
        model, optimizer_options(config), settings.weight_decay, partial(_peak_rate, config, model)
    )
    record.fast_paths, record.native_kernels = scorer.fast_paths, scorer.has_native_kernels
    record.train_seconds += time.perf_counter() - start

    keeper = Keeper(
        RunFolder(config.output),
        processes,
        events,
        every=settings.save_every,
        metric=config.early_stopping.options.get("metric", "loss") if config.early_stopping else "loss",
        # Sharded weights can be gathered only once, at the end.
        add_result=None
        if config.adapter.type == "full" and is_sharded(model)
        else partial(save_result, prepared, model),
    )
    return Loop(
        config, Stepper(objective, optimizer, settings, events), prepared.steps, prepared.splits, record, keeper
    )


def save_result(prepared: Preparation, model: Any, folder: Path) -> None:
    save_weights(model, prepared.base, folder)
    save_companions(prepared.base, folder, prepared.splits.train.store.report.stop_ids, pooled_head(model))


def _peak_rate(config: Config, model: Any, name: str) -> float:
    if is_in_head(model, name) and config.train.head_learning_rate != "auto":
        return config.train.head_learning_rate
    is_b = ".lora_B." in name or ".lora_embedding_B." in name
    return float(config.train.learning_rate) * (config.adapter.lora_plus if is_b else 1)


def _load_model(prepared: Preparation, processes: Processes) -> Any:
    adapter = prepared.config.adapter
    dtype = torch.float32 if adapter.type == "full" else prepared.dtype
    will_shard = prepared.config.train.shard and processes.size > 1
    if will_shard:  # in the type that it is stored in, on the CPU, a model is only mapped from its files
        model = load_weights(
            prepared.base, prepared.base.config.dtype or torch.float32, torch.device("cpu"), mapped=True
        )
    else:
        model = load_weights(prepared.base, dtype, prepared.device, adapter.quantized_bits)
    if adapter.start:
        model = load_adapter(model, Path(adapter.start), dropout=adapter.dropout)
    else:
        set_seed(prepared.config.train.seed)
        model = add_adapter(model, adapter, prepared.base.task)
    if will_shard:
        shard(model, dtype, prepared.device, processes)
    return model
