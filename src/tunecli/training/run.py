"""A whole run: plans it, claims its folder, loads the model, trains, saves, and leaves a true status."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import release_memory, set_seed
from safetensors import SafetensorError

from tunecli import files
from tunecli.callbacks.trackers import MetricsFile
from tunecli.config import Config
from tunecli.config.loading import optimizer_options
from tunecli.data.dataset.statistics import summary
from tunecli.distributed.processes import Processes, deferred_signals, join_processes
from tunecli.distributed.sharding import is_sharded, shard, unshard
from tunecli.errors import Interrupted, TunecliError, UserError, first_line
from tunecli.events import Events, RunEnd, RunStart, Save
from tunecli.export.card import model_card
from tunecli.methods import Method
from tunecli.models.adapters import add_adapter, load_adapter
from tunecli.models.devices import fastest_precision
from tunecli.models.saving import save_model
from tunecli.models.structure import is_in_head
from tunecli.models.versions import versions
from tunecli.models.weights import load_weights
from tunecli.runs.folder import RunFolder
from tunecli.runs.record import TOKENIZATION, RunRecord, weights_fingerprints
from tunecli.runs.rows import correction_notice
from tunecli.scoring.batcher import MicroBatcher
from tunecli.scoring.frozen_models import create_frozen_model
from tunecli.terminal import gibibytes
from tunecli.training.checkpoints import MOST_ON_DISK, CheckpointManager
from tunecli.training.int8 import enable_int8
from tunecli.training.loop import Trainer
from tunecli.training.optimizers import LossScale, create_optimizer
from tunecli.training.plan import RunPlan, plan_run
from tunecli.training.resume import automatic_keys, check_same_run, find_previous_run
from tunecli.training.step import TrainState

_TOKENIZER_BYTES = 2**24


def run_training(config: Config, method: Method, events: Events, *, resume: bool, overwrite: bool) -> dict[str, Any]:
    processes, folder = join_processes(), RunFolder(config.output)
    with ExitStack() as stack:
        # A run that is there is claimed before it is read; a new folder is made only once every check has passed.
        was_there = processes.run_on_main(lambda: folder.is_run)
        if was_there:
            processes.run_on_main(lambda: stack.enter_context(folder.claimed(resume or overwrite)))
        previous = processes.run_on_main(lambda: find_previous_run(folder, events)) if resume and was_there else None
        today = processes.run_on_main(lambda: date.fromisoformat(previous.record.date) if previous else date.today())
        plan = plan_run(config, method, today, events, processes, previous)
        record, config = _new_record(plan, config, today), plan.config
        if previous:
            check_same_run(config, plan.splits, previous)
            record = previous.record.model_copy(update={"output": config.output})
            if previous.state is None:
                events.say(f"The run in {folder.path} has already finished.")
                return record.model_dump()
            events.warnings += [warning for warning in record.warnings if warning not in events.warnings]
        record.processes = processes.size
        processes.run_on_main(lambda: _check_disk(plan, folder, events))
        events.say(summary(plan.splits))

        trainer = build_trainer(plan, method, record, processes, events)
        if previous and previous.state:
            splits = plan.splits
            if notice := correction_notice(record, config.data, train=splits.train, eval=splits.held_out):
                events.warn(notice)
            trainer.restore(previous.state, rows_changed=notice is not None)
        stack.enter_context(deferred_signals(processes))
        if not was_there:
            processes.run_on_main(lambda: stack.enter_context(folder.claimed(may_hold_run=False)))
        with _record_status(folder, record, processes, events):
            if processes.is_main:
                events.callbacks.insert(0, MetricsFile(folder))
            if processes.is_main and previous:
                folder.rewind(config, record, trainer.evaluations)
            elif processes.is_main:
                folder.create(config, record)
            _train_and_save(trainer, folder, events)
    return record.model_dump()


def _train_and_save(trainer: Trainer, folder: RunFolder, events: Events) -> None:
    plan, record, processes = trainer.state.plan, trainer.record, trainer.processes
    history = list(map(trainer.evaluation_event, trainer.evaluations))
    sizes, metric = (record.steps, record.total_steps, plan.trained), trainer.state.method.main_metric
    events.emit(RunStart(folder.path, plan.config.to_dict(), *sizes, history, metric))
    trainer.run()
    held_out = plan.splits.held_out
    base = plan.base.calibrate(held_out, trainer.measure_held_out, events) if held_out else plan.base
    model = trainer.state.batcher.scorer.model
    model = unshard(model, processes) if plan.config.adapter.type == "full" else model
    if processes.is_main:
        with folder.adding(record) as stage:
            save_model(model, base, stage)
        folder.write_card(model_card(plan.config, record, base.usage, bool(base.task.thresholds)), record)
    record.status = "finished"
    events.emit(Save(record.steps, folder.path))
    if advice := base.usage.advice:
        events.say(f"To use it outside tunecli, run `tunecli merge-adapter`. {advice}")


@contextmanager
def _record_status(folder: RunFolder, record: RunRecord, processes: Processes, events: Events) -> Iterator[None]:
    failure: BaseException | None = None
    try:
        yield
    except BaseException as error:
        failure = error
    if isinstance(failure, Interrupted | KeyboardInterrupt):
        record.status = "stopped"
    elif failure and record.status != "finished":
        record.status, record.error = "failed", first_line(failure)
    record.warnings = events.warnings
    try:
        if processes.is_main:
            folder.close(record)
        events.emit(RunEnd(record.model_dump()))
    except Exception as error:
        failure = failure or error
    if failure is None or isinstance(failure, Interrupted):
        processes.gather(None)  # a launcher kills the rest once one has left, so none leaves before all is written
    if isinstance(failure, Interrupted):
        raise Interrupted(failure.signal, f"Stopped after step {record.steps:,} of {record.total_steps:,}.")
    if isinstance(failure, OSError | SafetensorError) and not isinstance(failure, BrokenPipeError):
        raise TunecliError(
            f"The run in {folder.path} failed at step {record.steps:,}: {first_line(failure)}. If the disk is full, "
            "make room; --resume then goes on from the last checkpoint."
        ) from failure
    if failure:
        raise failure


def _new_record(plan: RunPlan, written: Config, today: date) -> RunRecord:
    name = written.model.name
    base = {"name": name, "revision": plan.config.model.revision, "asked": written.model.revision}
    return RunRecord(
        output=plan.config.output,
        date=today.isoformat(),
        total_steps=plan.steps.total_steps,
        automatic=automatic_keys(written),
        base_model=base | weights_fingerprints(name),
        data_fingerprints=plan.splits.fingerprints(),
        quantized_bits=plan.config.adapter.quantized_bits,
        tokenization=TOKENIZATION,
        versions=versions(),
        **plan.base.describe(plan.splits.train, plan.encoder),
    )


def _check_disk(plan: RunPlan, folder: RunFolder, events: Events) -> None:
    result = 4 * plan.trained + _TOKENIZER_BYTES
    checkpoint = 12 * plan.trained + result
    every = plan.config.train.save_every
    certain = min(MOST_ON_DISK, max(1, plan.steps.total_steps // every)) if every else 1
    free = files.free_space(folder.path) + folder.checkpoints.size()
    if free < (needed := result + certain * checkpoint):
        raise UserError(
            f"The disk of {folder.path} has {gibibytes(free)} free, and the result and its checkpoints need about "
            f"{gibibytes(needed)}. Make room, or set `output` to a folder on another disk."
        )
    if free < (most := result + MOST_ON_DISK * checkpoint):
        events.warn(f"The disk has {gibibytes(free)} free, and a long run's checkpoints need up to {gibibytes(most)}.")


def build_trainer(plan: RunPlan, method: Method, record: RunRecord, processes: Processes, events: Events) -> Trainer:
    config, settings = plan.config, plan.config.train
    release_memory()  # the model of an earlier run in this process has reference cycles
    model = _load_model(plan, processes)

    start = time.perf_counter()
    scorer = plan.base.create_scorer(model, plan.dtype)
    if settings.fast:
        longest = max(int(examples.column("length").max()) for examples in plan.splits.sets)
        most = config.data.max_length
        scorer.enable_fast_paths(most if method.collects else min(longest, most), events)
    if plan.memory.checkpointing:
        scorer.checkpoint_activations(offload=plan.memory.checkpointing == "offload")
    if settings.precision == "int8":
        record.int8_cosine = enable_int8(scorer, plan.steps.batch(1), config, events)
        record.int8_floats = fastest_precision(plan.device)
    scorer.temperature = method.score_temperature
    if plan.teacher:
        scorer.teacher = plan.teacher.load(plan.device, plan.dtype, config.data.max_length, events)
    for rewarding in plan.rewards.models if plan.rewards and processes.is_main else ():
        rewarding.device = plan.device
        rewarding.load_scorer(config.data.max_length, events, tuned=True)
    rate = partial(_peak_rate, config, model)
    optimizer = create_optimizer(model, optimizer_options(config), settings.weight_decay, rate)
    record.fast_paths, record.native_kernels = scorer.fast_paths, scorer.has_native_kernels
    record.train_seconds += time.perf_counter() - start

    frozen = {
        "train": create_frozen_model(method, len(plan.splits.train), model),
        "eval": create_frozen_model(method, len(plan.splits.held_out or ())),
    }
    batcher = MicroBatcher(scorer, plan.memory.micro_batch_tokens, processes)
    state = TrainState(plan, method, batcher, optimizer, LossScale.of(settings), frozen)
    watched = (config.early_stopping.options if config.early_stopping else {}).get("metric", method.main_metric)
    # Sharded weights can be gathered only once, at the end.
    trains_shards = config.adapter.type == "full" and is_sharded(model)
    add_result = None if trains_shards else partial(save_model, model, plan.base)
    checkpoints = CheckpointManager(RunFolder(config.output), state, events, watched, add_result)
    return Trainer(state, record, checkpoints, events)


def _peak_rate(config: Config, model: Any, name: str) -> float:
    if is_in_head(model, name) and config.train.head_learning_rate != "auto":
        return config.train.head_learning_rate
    is_b = ".lora_B." in name or ".lora_embedding_B." in name
    return float(config.train.learning_rate) * (config.adapter.lora_plus if is_b else 1)


def _load_model(plan: RunPlan, processes: Processes) -> Any:
    adapter = plan.config.adapter
    dtype = torch.float32 if adapter.type == "full" else plan.dtype
    will_shard = plan.config.train.shard and processes.size > 1
    if will_shard:  # in the type that it is stored in, on the CPU, a model is only mapped from its files
        model = load_weights(plan.base, plan.base.config.dtype or torch.float32, torch.device("cpu"), mapped=True)
    else:
        model = load_weights(plan.base, dtype, plan.device, adapter.quantized_bits)
    if adapter.start:
        model = load_adapter(model, Path(adapter.start), dropout=adapter.dropout)
    else:
        set_seed(plan.config.train.seed)
        model = add_adapter(model, adapter, plan.base.peft_task_type, plan.reach)
    if will_shard:
        shard(model, dtype, plan.device, processes)
    return model
