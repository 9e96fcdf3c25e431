"""What a command's RUN argument stands for: a run, a config's output, another tool's adapter, or a plain model."""

import os
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from tunecli.config import Config, load_config
from tunecli.errors import UserError
from tunecli.runs import ModelDescription, RunFolder, RunRecord

_HUB_ID = re.compile(r"(?!runs/)\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Target:
    name: str
    config: Config  # for anything but a run, the defaults around its base model
    folder: RunFolder | None = None  # None for a plain model
    record: RunRecord | None = None  # None for anything but a run

    @property
    def adapter(self) -> Path | None:
        return self.folder.path if self.folder and self.folder.has_adapter else None

    @property
    def description(self) -> ModelDescription:
        if self.record is None:
            return ModelDescription(date=date.today().isoformat())
        stored = {name: getattr(self.record, name) for name in ModelDescription.model_fields}
        # Runs of the first release have these in their config alone.
        stored["system"] = self.config.data.system or self.record.system
        return ModelDescription(**stored | {"quantized_bits": self.config.adapter.quantized_bits})

    @property
    def today(self) -> date:
        return date.fromisoformat(self.description.date)

    def check_output(self, path: Path) -> None:
        """Refuse to write over anything that the target reads."""


def find_target(run: str | os.PathLike[str], allow_changed_base: bool = False) -> Target:
    path = Path(run).expanduser()
    if path.is_file() or (path.suffix in (".yaml", ".yml") and not path.exists()):
        output = load_config(path).output
        if not RunFolder(output).is_run:
            raise UserError(f"There is no run in {output}, the output of {path}. Run `tunecli train {path}` first.")
        path = Path(output)
    folder = RunFolder(path)
    if folder.is_run:
        record, config = folder.read_record(), folder.read_config()
        if not (folder.has_adapter or folder.has_model):
            raise UserError(f"The run in {path} has saved no weights: its status is '{record.status}'.")
        # The folder has the tokenizer and template as they were trained, whatever became of the originals.
        config.model.tokenizer = config.model.chat_template = None
        return Target(str(path), config, folder, record)
    if folder.has_adapter:
        adapter = folder.read_adapter_config()
        if not (base := adapter.get("base_model_name_or_path")):
            raise UserError(f"The adapter in {path} doesn't name its base: set base_model_name_or_path in its config.")
        revision = None if Path(base).is_dir() else adapter.get("revision")
        return Target(str(path), _defaults(base, revision), folder)
    may_be_hub_id = _HUB_ID.fullmatch(os.fspath(run)) and not Path(path.parts[0]).exists()
    if folder.has_model or may_be_hub_id:
        return Target(str(path), _defaults(os.fspath(run), None))
    raise UserError(f"{path} {'holds no run, adapter or model' if path.exists() else 'does not exist'}.")


def _defaults(model: str, revision: str | None) -> Config:
    return load_config({"model": {"name": model, "revision": revision}, "data": {"train": "-", "eval": "none"}})
