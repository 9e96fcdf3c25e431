"""Reads a run's files, and writes them without ever losing any."""

import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from pydantic import ValidationError

from tunecli import files
from tunecli.config import Config, ConfigSource, load_config
from tunecli.errors import UserError
from tunecli.runs.checkpoint_files import Checkpoint, Checkpoints
from tunecli.runs.record import ModelDescription, RunRecord, check_version

_RECORD = "run.json"
_CONFIG = "config.yaml"
_METRICS = "metrics.jsonl"
_SAMPLES = "sampled-answers.jsonl"
_CARD = "README.md"
_LOCK = ".lock"
_RESERVE = ".reserve"
_RESERVE_BYTES = 2**18
_START = "start"
_ADAPTER_CONFIG = "adapter_config.json"
_MODEL_CONFIG = "config.json"
_MERGE = "tunecli-merge.json"
_OWN = re.compile(
    r"run\.json|config\.yaml|(metrics|sampled-answers)\.jsonl|README\.md|start|checkpoints|task\.json|tunecli-merge\.json"
    r"|(\w+_)?config(_sentence_transformers)?\.json|(tokenizer|vocab|merges|special_tokens_map|added_tokens|modules)\.\w+"
    r"|\d+_(Pooling|Dense)|chat_template\.json|.*\.(safetensors|bin|index\.json|jinja|model)"
)


def output_of(config: Config, source: ConfigSource) -> str:
    """Returns a config's run folder. A run's own config.yaml names the folder that it lies in, even after a move."""
    if isinstance(source, Mapping) or (path := Path(source).expanduser()).name != _CONFIG:
        return config.output
    folder = RunFolder(path.parent)
    is_own = folder.is_run and config.output == folder.read_record().output
    return str(folder.path) if is_own and Path(config.output).resolve() != folder.path.resolve() else config.output


class RunFolder:
    """A run's folder. It also reads a checkpoint's, and that of an adapter or a model that another tool wrote."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @property
    def is_run(self) -> bool:
        return (self.path / _RECORD).is_file()

    @property
    def is_checkpoint(self) -> bool:
        return not self.is_run and Checkpoint(self.path).exists()

    @property
    def _run(self) -> Path:
        return self.path.resolve().parent.parent if self.is_checkpoint else self.path

    @property
    def has_adapter(self) -> bool:
        return (self.path / _ADAPTER_CONFIG).is_file()

    @property
    def has_model(self) -> bool:
        return (self.path / _MODEL_CONFIG).is_file()

    @property
    def metrics(self) -> Path:
        return self._run / _METRICS

    @property
    def start(self) -> Path | None:
        """Returns the copy of the adapter that the run continued, if it continued one."""
        return self._run / _START if (self._run / _START / _ADAPTER_CONFIG).is_file() else None

    def holds(self, path: Path) -> bool:
        """Tells whether the path is this folder, or a part of its run or model rather than the user's own."""
        folder = self._run.resolve()
        for place in (path.resolve(), path.parent.resolve() / path.name):  # either may be a link
            if place == folder or (place.is_relative_to(folder) and _OWN.fullmatch(place.relative_to(folder).parts[0])):
                return True
        return self.is_checkpoint and path.resolve().parent == self.path.resolve()

    def read_record(self) -> RunRecord:
        if self.is_checkpoint:
            return Checkpoint(self.path).read_state().record
        values = self._read_json(_RECORD)
        check_version(values, self.path)
        try:
            return RunRecord.model_validate(values)
        except ValidationError as error:
            raise UserError(f"{self.path / _RECORD} is damaged, or tunecli didn't write it.") from error

    def read_config(self) -> Config:
        return load_config(Checkpoint(self.path).read_state().config if self.is_checkpoint else self.path / _CONFIG)

    def read_merged_description(self) -> ModelDescription | None:
        """Reads the description of the run that this model was merged from."""
        values = self._read_json(_MERGE).get("description") if (self.path / _MERGE).is_file() else None
        try:
            return ModelDescription.model_validate(values) if values else None
        except ValidationError as error:
            raise UserError(f"{self.path / _MERGE} is damaged, or is from a newer tunecli.") from error

    def read_adapter_config(self) -> dict[str, Any]:
        return self._read_json(_ADAPTER_CONFIG)

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{self.path / name} is damaged: {error}.") from error

    def check_free(self, may_hold_run: bool) -> None:
        """Refuses a folder in which a new run would destroy something."""
        files.check_writable(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The output {self.path} is a file. Set `output` to a folder.")
        if (self.path / _LOCK).exists():
            self._lock().release()
        self._check_content(may_hold_run)

    def _check_content(self, may_hold_run: bool) -> None:
        if self.is_run and not may_hold_run:
            raise UserError(
                f"{self.path} already holds a run. Set another `output`, or pass --resume to continue it or "
                "--overwrite to replace it."
            )
        if self.is_run:
            self.read_record()
        elif any(not path.name.startswith((_LOCK, _RESERVE, files.STAGING_PREFIX)) for path in self.path.glob("*")):
            raise UserError(
                f"{self.path} holds files that tunecli didn't write. Set `output` to a new or empty folder."
            )

    @contextmanager
    def claimed(self, may_hold_run: bool) -> Iterator[None]:
        """Keeps every other run out of the folder. The system lifts the lock if this process dies."""
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self._lock()
        try:
            self._check_content(may_hold_run)  # again, since another run may have come and gone
            files.remove_leftovers(self.path)
            yield
        finally:
            files.remove(self.path / _RESERVE)
            lock.release()

    def _lock(self) -> FileLock:
        lock = FileLock(self.path / _LOCK)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Wait for it, or set another `output`.") from None
        return lock

    def create(self, config: Config, record: RunRecord) -> None:
        """Starts a run here, removing what tunecli wrote for an earlier one and nothing else."""
        self.checkpoints.keep_only(())  # first, so that a kill can't leave them to be taken for the new run's
        if self.is_run:  # its record goes last, so that its weights are never taken for the new run's either
            old = self.read_record()
            self.write_record(old.model_copy(update={"status": "failed", "error": "--overwrite was cut short"}))
            for path in sorted(self.path.iterdir(), key=lambda path: path.name not in (_ADAPTER_CONFIG, _MODEL_CONFIG)):
                if path.name in (*old.files, _METRICS, _SAMPLES, _START):
                    files.remove(path)
        self._begin(config, record)
        if config.adapter.start:
            with self.adding(record) as stage:
                (stage / _START).mkdir()
                for path in Path(config.adapter.start).glob("adapter_*"):
                    shutil.copyfile(path, stage / _START / path.name)

    def rewind(self, config: Config, record: RunRecord, evaluated: Collection[int]) -> None:
        """Goes back to a checkpoint: forgets the steps after `record`, and the evaluations that it doesn't have."""
        kept = []
        for line in self.read_metrics():
            if line["step"] in evaluated if "eval" in line else line["step"] <= record.steps:
                kept.append(json.dumps(line) + "\n")
        files.write_text(self.metrics, "".join(kept))
        if samples := self.read_samples():
            earlier = (json.dumps(line) + "\n" for line in samples if line["step"] <= record.steps)
            files.write_text(self.path / _SAMPLES, "".join(earlier))
        self.checkpoints.keep_only([step for step in self.checkpoints.steps() if step <= record.steps])
        record.files = self.read_record().files
        self._begin(config, record)

    def _begin(self, config: Config, record: RunRecord) -> None:
        self.write_record(record)
        files.write_text(self.path / _CONFIG, yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True))
        self.metrics.touch()
        (self.path / _RESERVE).write_bytes(os.urandom(_RESERVE_BYTES))

    def close(self, record: RunRecord) -> None:
        """Writes the last status, in space that was set aside so that even a full disk has room for it."""
        files.remove(self.path / _RESERVE)
        self.write_record(record)

    def write_record(self, record: RunRecord) -> None:
        files.write_text(self.path / _RECORD, record.model_dump_json(indent=2) + "\n")

    @contextmanager
    def adding(self, record: RunRecord) -> Iterator[Path]:
        """Yields a staging folder whose content joins the run once all of it is written."""
        with files.staging(self.path) as stage:
            yield stage
            record.files = sorted({*record.files, *(path.name for path in stage.iterdir())})
            self.write_record(record)
            files.publish(stage, self.path, last=(_ADAPTER_CONFIG, _MODEL_CONFIG))  # which say that weights are there

    def write_card(self, text: str, record: RunRecord) -> None:
        with self.adding(record) as stage:
            (stage / _CARD).write_text(text, encoding="utf-8")

    def read_metrics(self) -> list[dict[str, Any]]:
        return _read_steps(self.metrics)

    def read_samples(self) -> list[dict[str, Any]]:
        return _read_steps(self._run / _SAMPLES)

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        _append(self.metrics, line)

    def append_samples(self, lines: Iterable[Mapping[str, Any]]) -> None:
        for line in lines:
            _append(self.path / _SAMPLES, line)


def _read_steps(path: Path) -> list[dict[str, Any]]:
    """Reads the lines that tunecli wrote, skipping one that a kill cut short."""
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and isinstance(line.get("step"), int)]


def _append(path: Path, line: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(files.json_safe(line)) + "\n")
