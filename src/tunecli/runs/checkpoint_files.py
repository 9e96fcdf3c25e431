"""Manages checkpoints/step-N: folders that are whole or absent, with checksums that reveal damage."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from tunecli import files
from tunecli.errors import UserError
from tunecli.runs.record import RunRecord, check_version

_STATE = "state.json"
_CHECKSUMS = "checksums.json"
_NAME = re.compile(r"step-(0|[1-9][0-9]*)")


class SavedState(BaseModel):
    """Holds what resuming needs beside tensors. The position in the data and the random draws follow from the step."""

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")

    record: RunRecord
    config: dict[str, Any]
    evaluations: dict[int, dict[str, float]]  # by step
    health: dict[str, Any]
    loss_scale: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    def damage(self) -> str | None:
        """Returns what is wrong with the checkpoint, or None if it is intact."""
        name = _CHECKSUMS
        try:
            checksums = dict(json.loads((self.path / name).read_bytes()))
            check_version(checksums, self.path)
            for name, expected in {_STATE: None, **checksums["sha256"]}.items():
                if _digest(self.path / name) != expected:
                    return f"{name} has changed since it was written"
        except (OSError, ValueError, TypeError, KeyError):
            return f"{name} is missing or unreadable"
        return None

    def exists(self) -> bool:
        return (self.path / _STATE).is_file() and (self.path / _CHECKSUMS).is_file()

    def read_state(self) -> SavedState:
        try:
            state = SavedState.model_validate_json((self.path / _STATE).read_bytes())
        except ValidationError as error:
            raise UserError(f"{self.path / _STATE} is damaged, or is from a newer tunecli.") from error
        check_version(vars(state.record), self.path)
        return state

    def tensor_file(self, number: int) -> Path:
        return self.path / f"state-{number:05}.safetensors"

    def tensor_files(self) -> list[Path]:
        return sorted(self.path.glob("state-*.safetensors"))


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.path / f"step-{step}")

    def steps(self) -> list[int]:
        return sorted(int(match[1]) for path in self.path.glob("*") if (match := _NAME.fullmatch(path.name)))

    def size(self) -> int:
        return sum(path.stat().st_size for step in self.steps() for path in self.at(step).path.rglob("*"))

    @contextmanager
    def writing(self, state: SavedState) -> Iterator[Checkpoint]:
        """Yields a checkpoint to add tensors to. It is written aside, synced, and renamed into place."""
        self.path.mkdir(exist_ok=True)
        files.sync(self.path.parent)
        with files.staging(self.path) as stage:
            draft = stage / self.at(state.record.steps).path.name
            draft.mkdir()
            yield Checkpoint(draft)
            (draft / _STATE).write_text(state.model_dump_json(indent=2), encoding="utf-8")
            written = sorted(path for path in draft.rglob("*") if path.is_file())
            digests = {path.relative_to(draft).as_posix(): _digest(path) for path in written}
            checksums = {"format_version": state.record.format_version, "sha256": digests}
            (draft / _CHECKSUMS).write_text(json.dumps(checksums, indent=2), encoding="utf-8")
            files.publish(stage, self.path)

    def keep_only(self, steps: Collection[int]) -> None:
        for step in set(self.steps()) - set(steps):
            files.remove(self.at(step).path)
        files.remove_leftovers(self.path)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
