"""`train`: prepare, claim the folder, run the loop, save, and leave a true status however it ends."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import date
from typing import Any

from safetensors import SafetensorError

from tunecli import files
from tunecli.api.assembly import build_loop, save_result
from tunecli.api.environment import versions
from tunecli.api.preparation import Preparation, prepare
from tunecli.api.prompt_format import describe_prompts
from tunecli.api.resuming import automatic_keys, check_same_run, find_earlier, reuse_resolved
from tunecli.api.run_rows import correction_notice
from tunecli.callbacks.metrics_file import MetricsFile
from tunecli.config import Config
from tunecli.data.encoder import Encoder
from tunecli.data.findings import summary
from tunecli.errors import Interrupted, TunecliError, UserError, first_line
from tunecli.events import Evaluation, Events, RunEnd, RunStart, Save
from tunecli.export.card import loading_advice, model_card
from tunecli.methods import Method
from tunecli.models.processes import Processes, join_processes
from tunecli.models.sharding import gathered
from tunecli.runs import RunFolder, RunRecord
from tunecli.runs.fingerprint import weights_fingerprints
from tunecli.runs.record import TOKENIZATION
from tunecli.terminal import gibibytes
from tunecli.training.keeper import MOST_ON_DISK
from tunecli.training.loop import Loop
from tunecli.training.signals import deferred_signals

_TOKENIZER_BYTES = 2**24


def run_training(config: Config, method: Method, events: Events, *, resume: bool, overwrite: bool) -> dict[str, Any]:
    processes, folder = join_processes(), RunFolder(config.output)
    for warning in config.warnings:
        events.warn(warning)
    with ExitStack() as stack:
        # A run that is there is claimed before it is read; a new folder is made only once every check has passed.
        was_there = processes.from_main(lambda: folder.is_run)
        if was_there:
            processes.from_main(lambda: stack.enter_context(folder.claimed(resume or overwrite)))
        earlier = processes.from_main(lambda: find_earlier(folder, events)) if resume and was_there else None
        automatic, asked_revision = automatic_keys(config), config.model.revision
        if earlier:
            reuse_resolved(config, earlier)
        today = processes.from_main(lambda: date.fromisoformat(earlier.record.date) if earlier else date.today())
        prepared = prepare(config, method, today, events, processes, earlier.record if earlier else None)
        record = _new_record(prepared, today, automatic, asked_revision)
        config.model.revision = prepared.base.revision
        if earlier:
            check_same_run(config, prepared.splits, earlier)
            record = earlier.record.model_copy(update={"output": config.output})
            if earlier.state is None:
                events.say(f"The run in {folder.path} has already finished.")
                return record.model_dump()
            events.warnings += [warning for warning in record.warnings if warning not in events.warnings]
        record.processes = processes.size
        processes.from_main(lambda: _check_disk(prepared, folder, events))
        events.say(summary(prepared.splits))

        loop = build_loop(prepared, method, record, processes, events)
        if earlier and earlier.state:
            splits = prepared.splits
            if notice := correction_notice(record, config.data, train=splits.train, eval=splits.held_out):
                events.warn(notice)
            loop.restore(earlier.state, rows_changed=notice is not None)
        stack.enter_context(deferred_signals(processes))
        if not was_there:
            processes.from_main(lambda: stack.enter_context(folder.claimed(may_hold_run=False)))
        with _status_kept(folder, record, processes, events):
            if processes.is_main:
                events.callbacks.insert(0, MetricsFile(folder))
            if processes.is_main and earlier:
                folder.rewind(config, record, loop.evaluations)
            elif processes.is_main:
                folder.create(config, record)
            _train_and_save(prepared, loop, folder, processes, events)
    return record.model_dump()


def _train_and_save(prepared: Preparation, loop: Loop, folder: RunFolder, processes: Processes, events: Events) -> None:
    config, record = prepared.config, loop.record
    history = [Evaluation(step, metrics) for step, metrics in loop.evaluations.items()]
    events.emit(RunStart(folder.path, config.to_dict(), record.steps, record.total_steps, prepared.trained, history))
    loop.run()
    model = gathered(loop.objective.scorer.model, processes) if loop.state.is_sharded else loop.objective.scorer.model
    if processes.is_main:
        with folder.adding(record) as stage:
            save_result(prepared, model, stage)
        folder.write_card(model_card(config, record, prepared.base.task), record)
    record.status = "finished"
    events.emit(Save(record.steps, folder.path))
    if advice := loading_advice(prepared.base.task):
        events.say(f"To use it outside tunecli, run `tunecli merge-adapter`. {advice}")


@contextmanager
def _status_kept(folder: RunFolder, record: RunRecord, processes: Processes, events: Events) -> Iterator[None]:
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


def _new_record(prepared: Preparation, today: date, automatic: list[str], asked_revision: str | None) -> RunRecord:
    name, train, encoder = prepared.config.model.name, prepared.splits.train, prepared.encoder
    base = {"name": name, "revision": prepared.base.revision, "asked": asked_revision}
    described: dict[str, Any] = {"labels": list(prepared.base.task.labels) or None}
    if isinstance(encoder, Encoder):
        described = describe_prompts(train, encoder, prepared.base.tokenizer)
    return RunRecord(
        output=prepared.config.output,
        date=today.isoformat(),
        total_steps=prepared.steps.total_steps,
        automatic=automatic,
        base_model=base | weights_fingerprints(name),
        data_fingerprints=prepared.splits.fingerprints(),
        quantized_bits=prepared.config.adapter.quantized_bits,
        tokenization=TOKENIZATION,
        versions=versions(),
        **described,
    )


def _check_disk(prepared: Preparation, folder: RunFolder, events: Events) -> None:
    result = 4 * prepared.trained + _TOKENIZER_BYTES
    checkpoint = 12 * prepared.trained + result
    every = prepared.config.train.save_every
    certain = min(MOST_ON_DISK, max(1, prepared.steps.total_steps // every)) if every else 1
    free = files.free_space(folder.path) + folder.checkpoints.size()
    if free < (needed := result + certain * checkpoint):
        raise UserError(
            f"The disk of {folder.path} has {gibibytes(free)} free, and the result and its checkpoints need about "
            f"{gibibytes(needed)}. Make room, or set `output` to a folder on another disk."
        )
    if free < (most := result + MOST_ON_DISK * checkpoint):
        events.warn(f"The disk has {gibibytes(free)} free, and a long run's checkpoints need up to {gibibytes(most)}.")
