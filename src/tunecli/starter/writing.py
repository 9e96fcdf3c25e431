"""Writes the commented config of `init`."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import yaml

from tunecli import files
from tunecli.data.row_kind import RowKind
from tunecli.errors import UserError
from tunecli.methods import BUILT_IN, find_method
from tunecli.tasks.registry import find_row_kind


@dataclass(frozen=True)
class Setting:
    value: str | int | float | Mapping[str, str] | list[str]
    comment: str = ""


_TEACHERS = {"HuggingFaceTB/SmolLM2-135M-Instruct": "HuggingFaceTB/SmolLM2-360M-Instruct"}
_OPTIONS = {
    "dpo": {"sft_weight": Setting(5, "also trains on the chosen answers; 0 is plain DPO, which needs a lower rate")},
    "grpo": {
        "rewards": Setting(["length"], "replace this by built-in ones, your own MODULE:FUNCTION or {model: RUN}"),
        "generations": Setting(8, "answers to each prompt"),
        "max_new_tokens": Setting(256, "answers are cut off here"),
    },
    "distill": {"on_policy": Setting(0, "the share of rows whose answer the student writes itself")},
}
# These did best in docs/results.md, where `auto` means another.
_RATES = dict.fromkeys(("dpo", "orpo"), Setting(5e-4, "did best on a 135M model; auto is lower, and safer"))
_SAMPLE_FORMAT = (  # a small model follows examples, and no description
    "You are a JSON API. You only output JSON.\n"
    'user: I was charged twice.\nassistant: {"team": "billing", "priority": "high"}\n'
    'user: Can you add a dark mode?\nassistant: {"team": "feature", "priority": "low"}\n'
    'user: Where is my parcel?\nassistant: {"team": "shipping", "priority": "low"}'
)


@dataclass
class Starter:
    """Holds the settings that `init` decides."""

    model: str
    method: str
    data: dict[str, Setting] = field(default_factory=dict)
    adapter: Setting = Setting("lora", "qlora needs the least memory; also dora, qdora and full")
    epochs: Setting = Setting(3)
    max_image_size: int | None = None
    precision: Setting | None = None
    options: dict[str, Setting] = field(init=False)  # the method's

    def __post_init__(self) -> None:
        self.options = dict(_OPTIONS.get(self.method, {}))
        if self.method == "distill":
            teacher = _TEACHERS.get(self.model, self.model)
            advice = "" if self.model in _TEACHERS else "replace this by "
            self.options = {
                "teacher": Setting(teacher, f"{advice}a larger model or a run, with the same tokenizer")
            } | self.options


def row_kind_of(method: str) -> RowKind:
    return find_row_kind(find_method(method, "--method").rows)


def write_starter(output: Path, model: str | None, method: str, *, overwrite: bool = False) -> None:
    """Writes a config, and beside it the sample that it trains on."""
    kind = row_kind_of(method)
    if not kind.sample:
        raise UserError(f"There is no sample for {method}. Name your data: tunecli init DATA --method {method}")
    name, content = kind.sample
    sample, data = (resources.files("tunecli") / "samples" / name).read_text(encoding="utf-8"), output.parent / name
    files.check_new_file(output, overwrite)
    if output == data or (data.exists() and not (data.is_file() and data.read_bytes() == sample.encode())):
        raise UserError(f"{data} already exists and is not the sample. Name another folder with --output.")
    settings = {
        "train": Setting(name, f"a model-written sample: support messages, {content}"),
        "eval": Setting(0.15, "held out, to measure whether the tuning helped"),
    }
    starter = Starter(model or kind.task.spec.default_model, method, settings)
    if method == "grpo":
        settings["system"] = Setting(_SAMPLE_FORMAT, "a reward can only raise what is sometimes sampled")
        starter.options["rewards"] = Setting(["valid_json", "token_f1", "exact_match"], "or your own MODULE:FUNCTION")
        starter.options["max_new_tokens"] = Setting(32, starter.options["max_new_tokens"].comment)
        starter.epochs = Setting(1)
    write_config(output, starter)
    files.write_text(data, sample)


def write_config(output: Path, starter: Starter) -> None:
    model = Setting(path_for_config(output, starter.model), "a Hub id or a folder")
    if teacher := starter.options.get("teacher"):
        starter.options["teacher"] = Setting(path_for_config(output, str(teacher.value)), teacher.comment)
    opening = [*_lines({"model": model}, "")]
    if starter.max_image_size:
        size = Setting(starter.max_image_size, "pixels a side; more shows small print, and takes longer")
        opening = ["model:", *_lines({"name": model, "max_image_size": size}, "  ")]
    method = Setting(starter.method, f"one of {', '.join(BUILT_IN)}")
    opening += (
        ["method:", *_lines({"name": method, **starter.options}, "  ")]
        if starter.options
        else _lines({"method": method}, "")
    )
    sections = {
        "adapter": {"type": starter.adapter, "rank": Setting(16)},
        "data": starter.data,
        "train": {
            "epochs": starter.epochs,
            "batch_size": Setting(*row_kind_of(starter.method).batch_size),
            "learning_rate": _RATES.get(starter.method, Setting("auto")),
            **({"precision": starter.precision} if starter.precision else {}),
        },
    }
    name = shlex.quote(str(output))
    lines = [
        _comment(f"`tunecli check {name}` shows what would be trained, and `tunecli train {name}` trains it."),
        _comment("Any key can be overridden there, as in train.epochs=5."),
        *opening,
        *(line for title, settings in sections.items() for line in ("", f"{title}:", *_lines(settings, "  "))),
        "",
        *_lines({"output": Setting(f"runs/{output.stem}")}, ""),
    ]
    output.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(output, "\n".join(lines) + "\n")


def path_for_config(config: Path, name: str) -> str:
    """Returns a path that means the same in this config from any working directory. A Hub id stays as it is."""
    spelled = os.path.expanduser(name)  # noqa: PTH111 (never raises)
    path = Path(os.path.abspath(spelled))  # noqa: PTH100 (resolving links would lose a file's own name)
    is_pattern = any(character in name for character in "*?[")
    whole = Path(re.split("[@:]", spelled)[0] or spelled)  # without a sheet, split or config
    if not (path.exists() or whole.exists() or is_pattern):
        return name
    # The working directory is searched first, so a path from another folder could find a namesake there.
    is_beside = config.absolute().parent == Path.cwd() and path.is_relative_to(Path.cwd())
    return str(path.relative_to(Path.cwd()) if is_beside else path)


def _lines(settings: Mapping[str, Setting], indent: str) -> Iterator[str]:
    for key, setting in settings.items():
        value = setting.value
        if isinstance(value, Mapping):
            value = "{" + ", ".join(f"{role}: {_scalar(column)}" for role, column in value.items()) + "}"
        elif isinstance(value, list):
            value = f"[{', '.join(map(_scalar, value))}]"
        elif isinstance(value, str):
            value = _scalar(value)
        elif isinstance(value, bool):
            value = str(value).lower()
        yield f"{indent}{key}: {value}" + (f"  {_comment(setting.comment)}" if setting.comment else "")


def _comment(text: str) -> str:
    """Returns a YAML comment on one line, since a line break in a column's name would end it."""
    return "# " + "".join(character if character.isprintable() else " " for character in text)


def _scalar(text: str) -> str:
    if re.fullmatch(r"[A-Za-z/][\w/.-]*", text) and yaml.safe_load(text) == text:
        return text
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=sys.maxsize).strip()
