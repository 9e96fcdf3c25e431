"""`train`: prepare, load, run the loop, save."""

import platform
import time
from datetime import date
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import set_seed

from tunecli.api.preparation import Preparation, prepare
from tunecli.callbacks.metrics_file import MetricsFile
from tunecli.config import Config
from tunecli.config.loading import optimizer_options
from tunecli.data.findings import plural
from tunecli.events import Events, RunEnd, RunStart, Save
from tunecli.export.card import model_card
from tunecli.methods import Method
from tunecli.models.adapters import add_adapter, load_adapter
from tunecli.models.loading import load_weights
from tunecli.models.objective import Objective
from tunecli.models.probe import enable_fast_paths
from tunecli.models.saving import save_prompt_format, save_weights
from tunecli.models.scorer import Scorer
from tunecli.runs import RunFolder, RunRecord
from tunecli.training.loop import Loop
from tunecli.training.optimizers import create_optimizer, trained_parameters
from tunecli.training.step import Stepper

_LIBRARIES = ("tunecli", "torch", "transformers", "peft", "bitsandbytes", "accelerate", "tokenizers")


def run_training(config: Config, method: Method, events: Events) -> dict[str, Any]:
    today = date.today()
    prepared = prepare(config, method, today, events)
    splits = prepared.splits
    events.say(f"{plural(len(splits.train), 'row')} to train on, {len(splits.held_out or ()):,} held out.")
    record = _new_record(prepared, today)
    loop = _build_loop(prepared, _load_model(prepared), method, record, events)

    folder = RunFolder(config.output)
    config.model.revision = prepared.base.revision
    folder.create(config, record)
    events.callbacks.insert(0, MetricsFile(folder))
    model = loop.objective.scorer.model
    try:
        weights = sum(parameter.numel() for parameter in trained_parameters(model).values())
        events.emit(RunStart(folder.path, config.to_dict(), record.steps, record.total_steps, weights))
        loop.run()
        with folder.adding(record) as stage:
            save_weights(model, prepared.base, stage)
            save_prompt_format(prepared.base, splits.train.store.report.stop_ids, stage)
        folder.write_card(model_card(config, record), record)
        events.emit(Save(record.steps, folder.path))
        record.status = "finished"
    except BaseException as error:
        record.status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
        raise
    finally:
        record.warnings = events.warnings
        folder.write_record(record)
        events.emit(RunEnd(record.model_dump()))
    return record.model_dump()


def _new_record(prepared: Preparation, today: date) -> RunRecord:
    return RunRecord(
        output=prepared.config.output,
        date=today.isoformat(),
        total_steps=prepared.steps.total_steps,
        base_model={"name": prepared.config.model.name, "revision": prepared.base.revision},
        data_fingerprints=prepared.splits.fingerprints(),
        versions={"python": platform.python_version(), **_library_versions()},
    )


def _library_versions() -> dict[str, str]:
    return {name: found.version for name in _LIBRARIES for found in distributions(name=name)}


def _load_model(prepared: Preparation) -> Any:
    adapter = prepared.config.adapter
    dtype = torch.float32 if adapter.type == "full" else prepared.dtype
    model = load_weights(prepared.base, dtype, prepared.device, adapter.quantized_bits)
    if adapter.start:
        return load_adapter(model, Path(adapter.start), dropout=adapter.dropout)
    set_seed(prepared.config.train.seed)
    return add_adapter(model, adapter)


def _build_loop(prepared: Preparation, model: Any, method: Method, record: RunRecord, events: Events) -> Loop:
    start, settings = time.perf_counter(), prepared.config.train
    scorer = Scorer(model, prepared.dtype)
    if settings.fast:
        longest = max(int(examples.column("length").max()) for examples in prepared.splits.sets)
        enable_fast_paths(scorer, min(longest, prepared.config.data.max_length), events)
    if prepared.memory.checkpointing:
        scorer.checkpoint_activations()
    objective = Objective(method, scorer, prepared.memory.micro_batch_tokens)
    optimizer = create_optimizer(model, optimizer_options(prepared.config), settings.weight_decay)
    record.fast_paths = scorer.fast_paths
    record.train_seconds += time.perf_counter() - start
    return Loop(Stepper(objective, optimizer, settings, events), prepared.steps, prepared.splits, record)
