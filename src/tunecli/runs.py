"""The run folder. This is the only code that knows its file names."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from tunecli import files
from tunecli.config import Config, load_config
from tunecli.errors import UserError

FORMAT_VERSION = 1

_RECORD = "run.json"
_CONFIG = "config.yaml"
_METRICS = "metrics.jsonl"
_CARD = "README.md"
_START = "start"
_ADAPTER_CONFIG = "adapter_config.json"
_MODEL_CONFIG = "config.json"


class RunRecord(BaseModel):
    """run.json."""

    model_config = ConfigDict(defer_build=True)

    format_version: int = FORMAT_VERSION
    status: Literal["running", "stopped", "failed", "finished"] = "running"
    output: str
    date: str  # of the start; a template that prints today's date is always given this one
    steps: int = 0
    total_steps: int = 0
    examples: int = 0
    tokens: int = 0
    computed_tokens: int = 0  # what was left of them after sharing
    train_seconds: float = 0.0
    peak_memory_bytes: int = 0
    eval_before: dict[str, float] | None = None
    eval_after: dict[str, float] | None = None
    stop_reason: str | None = None
    warnings: list[str] = []
    fast_paths: list[str] = []
    base_model: dict[str, str | None] = {}
    data_fingerprints: dict[str, str | None] = {}
    versions: dict[str, str] = {}
    files: list[str] = []  # what tunecli wrote under names that it doesn't choose, such as the tokenizer's


class RunFolder:
    """Also reads the folder of an adapter or a model that another tool wrote."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    @property
    def is_run(self) -> bool:
        return (self.path / _RECORD).is_file()

    @property
    def has_adapter(self) -> bool:
        return (self.path / _ADAPTER_CONFIG).is_file()

    @property
    def has_model(self) -> bool:
        return (self.path / _MODEL_CONFIG).is_file()

    @property
    def metrics(self) -> Path:
        return self.path / _METRICS

    @property
    def start(self) -> Path | None:
        """A copy of the adapter that the run continued, if it did."""
        return self.path / _START if (self.path / _START / _ADAPTER_CONFIG).is_file() else None

    def read_record(self) -> RunRecord:
        values = self._read_json(_RECORD)
        version = values.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format_version {version}, from a newer tunecli; this one reads up to "
                f"{FORMAT_VERSION}. Upgrade tunecli."
            )
        try:
            return RunRecord.model_validate(values)
        except ValidationError as error:
            raise UserError(f"{self.path / _RECORD} is damaged, or tunecli didn't write it.") from error

    def read_config(self) -> Config:
        return load_config(self.path / _CONFIG)

    def read_adapter_config(self) -> dict[str, Any]:
        return self._read_json(_ADAPTER_CONFIG)

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{self.path / name} is damaged: {error}.") from error

    def check_free(self, overwrite: bool) -> None:
        """Refuse a folder in which a new run would destroy something."""
        files.check_writable(self.path)
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"The output {self.path} is a file. Set `output` to a folder.")
        if self.is_run and not overwrite:
            raise UserError(
                f"{self.path} already holds a run. Set another `output`, or pass --overwrite to replace it."
            )
        if self.is_run:
            self.read_record()
        elif self.path.exists() and any(self.path.iterdir()):
            raise UserError(
                f"{self.path} holds files that tunecli didn't write. Set `output` to a new or empty folder."
            )

    def create(self, config: Config, record: RunRecord) -> None:
        """Start a run here, removing what tunecli wrote for an earlier one and nothing else."""
        self.path.mkdir(parents=True, exist_ok=True)
        if self.is_run:
            for name in (*self.read_record().files, _METRICS, _START):
                if name in (path.name for path in self.path.iterdir()):
                    files.remove(self.path / name)
        self.write_record(record)
        files.write_text(self.path / _CONFIG, yaml.safe_dump(config.to_dict(), sort_keys=False, allow_unicode=True))
        if config.adapter.start:
            with self.adding(record) as stage:
                (stage / _START).mkdir()
                for path in Path(config.adapter.start).glob("adapter_*"):
                    shutil.copyfile(path, stage / _START / path.name)

    def write_record(self, record: RunRecord) -> None:
        files.write_text(self.path / _RECORD, record.model_dump_json(indent=2) + "\n")

    @contextmanager
    def adding(self, record: RunRecord) -> Iterator[Path]:
        """A folder whose content joins the run once all of it is written."""
        with files.staging(self.path) as stage:
            yield stage
            record.files = sorted({*record.files, *(path.name for path in stage.iterdir())})
            self.write_record(record)
            files.publish(stage, self.path)

    def write_card(self, text: str, record: RunRecord) -> None:
        with self.adding(record) as stage:
            (stage / _CARD).write_text(text, encoding="utf-8")

    def append_metrics(self, line: Mapping[str, Any]) -> None:
        with self.metrics.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
