"""Resolves a command's RUN argument: a run, a config's output, another tool's adapter, or a plain model."""

import os
import re
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from glob import iglob
from pathlib import Path

from tunecli.config import Config, load_config
from tunecli.data.formats.file import split_part
from tunecli.errors import UserError
from tunecli.methods import Method, create_method
from tunecli.runs.folder import RunFolder, output_of
from tunecli.runs.record import ModelDescription, RunRecord, has_same_weights

_HUB_ID = re.compile(r"(?!runs/)\w[\w.-]*(/[\w.-]+)?")


@dataclass(frozen=True)
class Target:
    name: str
    config: Config  # for anything but a run, the defaults around its base model
    folder: RunFolder | None = None  # None for a plain model
    record: RunRecord | None = None  # None for anything but a run or a checkpoint
    allow_changed_base: bool = False
    config_file: Path | None = None  # if the run was named by one

    @property
    def adapter(self) -> Path | None:
        return self.folder.path if self.folder and self.folder.has_adapter else None

    @property
    def start(self) -> Path | None:
        """The adapter that the run continued: its own copy, which a checkpoint that was moved out has lost."""
        named = self.config.adapter.start
        return (self.folder and self.folder.start) or (Path(named) if named else None)

    @cached_property
    def description(self) -> ModelDescription:
        if self.record is None:
            merged = RunFolder(self.name).read_merged_description()
            return merged or ModelDescription(date=date.today().isoformat())
        stored = {name: getattr(self.record, name) for name in ModelDescription.model_fields}
        # Runs of the first release have these in their config alone.
        stored["system"] = self.config.data.system or self.record.system
        stored["chat"] = None if self.config.data.chat == "auto" else self.config.data.chat
        return ModelDescription(**stored | {"quantized_bits": self.config.adapter.quantized_bits})

    @property
    def method(self) -> Method | None:
        return create_method(self.config) if self.record else None

    @property
    def today(self) -> date:
        return date.fromisoformat(self.description.date)

    def check_base(self) -> None:
        """Refuses a base whose weights are not those that were trained on."""
        is_checked = self.record and not self.allow_changed_base
        if is_checked and has_same_weights(self.config.model.name, self.description.base_model) is False:
            raise UserError(
                f"The weights in {self.config.model.name} have changed since {self.name} was trained on them, so the "
                "result would be that of another model. Put the old ones back, or pass --allow-changed-base to go on."
            )

    def check_output(self, path: Path, *sources: str | None) -> None:
        """Refuses to write over anything that the target reads, or over the command's own `sources` of data."""
        if not path.exists():
            return
        config = self.folder.read_config() if self.folder and self.record else self.config
        models = [self.name, *model_paths(config)]
        is_in_model = any(RunFolder(name).holds(path) for name in models if Path(name).exists())
        data = [*data_sources(config), *map(str, filter(None, [*sources, self.config_file]))]
        if is_in_model or any(includes(source, path) for source in data):
            raise UserError(f"{path} is also an input, of this command or of {self.name}. Choose another output.")


def find_target(run: str | os.PathLike[str], allow_changed_base: bool = False, *, needs_run: bool = False) -> Target:
    """Finds what `run` names. `needs_run` refuses a plain model, which has no use for `--base`."""
    path, config_file = Path(run).expanduser(), None
    if path.is_file() or (path.suffix in (".yaml", ".yml") and not path.exists()):
        output = output_of(load_config(path), path)
        if not RunFolder(output).is_run:
            raise UserError(f"There is no run in {output}, the output of {path}. Run `tunecli train {path}` first.")
        path, config_file = Path(output), path
    folder = RunFolder(path)
    if folder.is_run or folder.is_checkpoint:
        record, config = folder.read_record(), folder.read_config()
        if folder.is_checkpoint and not (folder.has_adapter or folder.has_model):
            raise UserError(f"The checkpoint {path} serves only to resume. Finish its run with --resume, and use that.")
        if not (folder.has_adapter or folder.has_model):
            raise UserError(f"The run in {path} has saved no weights: its status is '{record.status}'.")
        # The folder has the tokenizer and template as they were trained, whatever became of the originals.
        config = config.with_values({"model.tokenizer": None, "model.chat_template": None})
        target = Target(str(path), config, folder, record, allow_changed_base, config_file)
        if target.adapter:  # a whole model needs its base only to be compared with it
            target.check_base()
        return target
    if folder.has_adapter:
        adapter = folder.read_adapter_config()
        if not (base := adapter.get("base_model_name_or_path")):
            raise UserError(f"The adapter in {path} doesn't name its base: set base_model_name_or_path in its config.")
        revision = None if Path(base).is_dir() else adapter.get("revision")
        return Target(str(path), _defaults(base, revision), folder)
    may_be_hub_id = _HUB_ID.fullmatch(os.fspath(run)) and not Path(path.parts[0]).exists()
    if folder.has_model or may_be_hub_id:
        if needs_run:
            raise UserError(f"--base is for a run or an adapter, and {path} is a plain model. Leave it out.")
        merged = folder.read_merged_description()
        chat = "auto" if not merged or merged.chat is None else merged.chat
        return Target(str(path), _defaults(os.fspath(run), None, chat))
    raise UserError(f"{path} {'holds no run, adapter or model' if path.exists() else 'does not exist'}.")


def model_paths(config: Config) -> list[str]:
    model = config.model
    return list(filter(None, [model.name, model.tokenizer, model.chat_template, config.adapter.start]))


def data_sources(config: Config) -> list[str]:
    return [*config.data.train, *(config.data.eval if isinstance(config.data.eval, list) else ())]


def includes(source: str, path: Path) -> bool:
    """Tells whether an existing file is among those of a file, folder or glob, under any of its names."""
    place = split_part(source)[0]
    matches = [place] if place.exists() else map(Path, iglob(source, recursive=True))  # noqa: PTH207 (may be absolute)
    found = (each for match in matches for each in (match.rglob("*") if match.is_dir() else [match]))
    return path.is_file() and any(each.is_file() and each.samefile(path) for each in found)


def _defaults(model: str, revision: str | None, chat: bool | str = "auto") -> Config:
    data = {"train": "-", "eval": "none", "chat": chat}
    return load_config({"model": {"name": model, "revision": revision}, "data": data})
