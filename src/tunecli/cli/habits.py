"""Points from what people type out of habit to tunecli's own form of it."""

from collections.abc import Sequence

import typer.main

from tunecli.cli.app import app
from tunecli.config import Config
from tunecli.config.loading import schema_at
from tunecli.errors import UserError

_COMMANDS = {
    "merge": "merge-adapter",
    "merge-lora": "merge-adapter",
    "merge_adapter": "merge-adapter",
    "evaluate": "eval",
}
_COMMANDS |= {"inference": "predict", "generate": "predict", "preprocess": "check", "upload": "push"}
_KEYS = {
    "lr": "train.learning_rate",
    "num_train_epochs": "train.epochs",
    "num_epochs": "train.epochs",
    "output_dir": "output",
}
_KEYS |= {
    "lora_r": "adapter.rank",
    "lora_rank": "adapter.rank",
    "lora_alpha": "adapter.alpha",
    "model_name_or_path": "model",
}


def check_habits(arguments: Sequence[str]) -> None:
    command, *rest = arguments or [""]
    if command in _COMMANDS:
        more = " RUN --output DIR" if _COMMANDS[command] == "merge-adapter" else ""
        raise UserError(f"There is no command '{command}'. Use `tunecli {_COMMANDS[command]}{more}`.")
    if command not in ("train", "check", "sweep"):
        return
    parameters = typer.main.get_group(app).commands[command].params
    known = {"--", "--help", *(name for parameter in parameters for name in parameter.opts)}
    for word, following in zip(rest, [*rest[1:], "--"], strict=False):
        option, _, value = word.partition("=")
        if word.startswith("--") and option not in known and (key := _key_of(option[2:].replace("-", "_"))):
            value = value or ("VALUE" if following.startswith("--") else following)
            raise UserError(f"{option} is no option: settings are written KEY=VALUE. Write {key}={value}.")


def _key_of(name: str) -> str | None:
    if name.partition(".")[0] in Config.model_fields:
        return name
    sections = {section: schema_at(Config, (section,)) for section in Config.model_fields}
    found = (f"{section}.{name}" for section, schema in sections.items() if schema and name in schema.keys())  # noqa: SIM118
    return _KEYS.get(name) or next(found, None)
