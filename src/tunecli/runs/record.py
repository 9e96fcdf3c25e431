"""Defines run.json, the run format's version, and the fingerprints of a local base (a Hub model has its revision)."""

import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal

import xxhash
from pydantic import BaseModel, ConfigDict

from tunecli.errors import UserError

FORMAT_VERSION = 1
TOKENIZATION = 2  # raised by a release that corrects the tokens of some rows
_SAMPLED_BYTES, _SAMPLES = 2**12, 256


class PromptFormat(BaseModel):
    """Holds what it takes, beside the tokenizer and its template, to write a prompt as training did."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    takes_turns: bool = False  # conversations, in a template or written out, rather than plain text
    reasoning: bool | None = None  # whether the prompt asks for it; None if no answer was trained in a chat template
    longest_answer: int = 0  # in tokens, with its reasoning


class ModelDescription(BaseModel):
    """Holds what a command needs to use a model as it was trained. Runs, checkpoints and merges all store it."""

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="null")

    date: str  # of the start; a template that prints today's date is always given this one
    base_model: dict[str, str | None] = {}  # name, revision, the revision asked for, and the weights' fingerprints
    quantized_bits: int | None = None  # of the base that the adapter was trained on
    system: str | None = None  # the system prompt of rows that have none of their own
    chat: bool | None = None  # whether plain prompts were put in the chat template
    pictures: bool = False  # whether the rows of a model that generates text had any
    labels: list[str] | None = None  # the training answers, if they are a closed set
    prompts: PromptFormat | None = None  # None if the model generates no text, or its run didn't record this


class RunRecord(ModelDescription):
    format_version: int = FORMAT_VERSION
    status: Literal["running", "stopped", "failed", "finished"] = "running"
    output: str
    steps: int = 0
    total_steps: int = 0
    skipped_steps: int = 0  # for a gradient that wasn't finite
    best_step: int | None = None  # with early stopping, the step whose weights the run ends with
    examples: int = 0
    tokens: int = 0
    computed_tokens: int = 0  # what was left of them after sharing
    train_seconds: float = 0.0
    peak_memory_bytes: int = 0  # of the process that needed the most
    processes: int = 1
    eval_before: dict[str, float] | None = None
    eval_after: dict[str, float] | None = None
    stop_reason: str | None = None
    error: str | None = None
    warnings: list[str] = []
    fast_paths: list[str] = []
    native_kernels: bool = False
    int8_cosine: float | None = None  # of the gradient in int8 to the exact one
    int8_floats: str | None = None  # the type of weights and activations around those products
    automatic: list[str] = []  # the keys that were `auto`, whose values a resumed run reuses
    data_fingerprints: dict[str, str | None] = {}
    tokenization: int = 1
    versions: dict[str, str] = {}
    files: list[str] = []  # what tunecli wrote under names that it doesn't choose, such as the tokenizer's

    @property
    def predates_corrections(self) -> bool:
        return self.tokenization < TOKENIZATION


def check_version(values: dict[str, Any], place: Path) -> None:
    version = values.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{place} has format_version {version}, from a newer tunecli; this one reads up to {FORMAT_VERSION}. "
            "Upgrade tunecli."
        )


def weights_fingerprints(model: str) -> dict[str, str | None]:
    return {"weights": _sampled_checksum(Path(model)), "checksum": _full_checksum(Path(model))}


def has_same_weights(model: str, recorded: Mapping[str, str | None]) -> bool | None:
    """Compares a model with its recorded fingerprint; None if there is none. Early runs have only the sampled one."""
    then = recorded.get("checksum") or recorded.get("weights")
    now = then and (_full_checksum if recorded.get("checksum") else _sampled_checksum)(Path(model))
    return then == now if now else None


def _full_checksum(folder: Path) -> str | None:
    paths = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    return _checksum(*((path.absolute(), path.stat().st_ctime_ns, path.stat().st_mtime_ns) for path in paths))


@cache  # a command checks several times, and reads again only what has been written since
def _checksum(*files: tuple[Path, int, int]) -> str | None:
    digest = xxhash.xxh3_64()  # as fast as the disk, so it costs little before the weights are loaded
    for path, *_ in files:
        with path.open("rb") as file:
            while block := file.read(2**20):
                digest.update(block)
    return digest.hexdigest() if files else None


def _sampled_checksum(folder: Path) -> str | None:
    paths = sorted(folder.glob("*.safetensors"))
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLED_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLED_BYTES))
    return digest.hexdigest()[:16] if paths else None
