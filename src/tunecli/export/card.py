"""Writes the model card of a run, with the metadata that the Hub reads."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from tunecli.config import Config
from tunecli.runs.record import ModelDescription, RunRecord
from tunecli.tasks.base import Usage

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_HUB_DATA = re.compile(r"(hf://datasets/)?(?P<type>[^:@]+)(:(?P<config>[^@]+))?(@(?P<split>.+))?")
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{0,8}$")
_LABELS_LISTED = 100
_LABELS = re.compile(r"^Its [\d,]+ labels: (.+\n?)+\n?", re.MULTILINE)
_INTERVALS = " `tunecli eval RUN` adds intervals."
_FILES = "`config.yaml` has every setting, and `metrics.jsonl` every step."


def model_card(config: Config, record: RunRecord, usage: Usage, has_thresholds: bool = False) -> str:
    name, base = Path(record.output).resolve().name, config.model.name
    blocks = [
        f"{_base_name(base)}, tuned with tunecli by {config.method.name} ({config.adapter.type}) on "
        f"{', '.join(_code(_data_name(source)) for source in config.data.train)}.",
        *_usage(config, record, usage),
        *_evaluation(config, record, has_thresholds),
        *_training(config, record),
    ]
    return _page(name, _metadata(name, config, record, usage.pipeline_tag), blocks)


def short_card(name: str, description: ModelDescription, usage: Usage | None) -> str:
    """Returns a card for a folder that has none, such as a merge. `usage` is that of a whole model."""
    base = description.base_model.get("name")
    metadata: dict[str, Any] = {"base_model": base} if base and _is_on_hub(base) else {}
    blocks = [f"{_base_name(base) if base else 'A model'}, tuned with tunecli."]
    if usage:
        metadata |= {"library_name": "transformers", "pipeline_tag": usage.pipeline_tag}
        blocks += ["## Use", "With `RUN` for this folder:", f"```\ntunecli predict RUN {usage.example}\n```"]
        blocks.append(f"The folder is a whole model, which {usage.loader} loads.")
        blocks += filter(None, [usage.advice, usage.code])
    blocks += [*_system_prompt(description.system), *_labels(description.labels)]
    return _page(name, metadata | {"tags": ["tunecli"]}, blocks)


def published_card(card: str, *, with_labels: bool) -> str:
    """Returns a run's card without what it says of the rows and the log, which stay behind."""
    card = card.replace(_INTERVALS, "").replace(_FILES, "`config.yaml` has the settings.")
    return card if with_labels else _LABELS.sub("", card)


def _page(name: str, metadata: dict[str, Any], blocks: list[str]) -> str:
    front = yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)
    return "\n\n".join([f"---\n{front}---", f"# {_escape(name)}", *blocks]) + "\n"


def _base_name(base: str) -> str:
    return f"[{base}](https://huggingface.co/{base})" if _is_on_hub(base) else _code(Path(base).name)


def _metadata(name: str, config: Config, record: RunRecord, pipeline: str) -> dict[str, Any]:
    """Returns the front matter. The Hub refuses one that names a model or a data set by anything but its own id."""
    is_full, metadata = config.adapter.type == "full", dict[str, Any]()
    if _is_on_hub(config.model.name):
        metadata |= {"base_model": config.model.name, "base_model_relation": "finetune" if is_full else "adapter"}
    if on_hub := [found["type"] for source in config.data.train if (found := _hub_data(source))]:
        metadata["datasets"] = list(dict.fromkeys(on_hub))
    metadata |= {
        "library_name": "transformers" if is_full else "peft",
        "pipeline_tag": pipeline,
        "tags": ["tunecli", config.method.name, config.adapter.type],
    }
    if finite := {key: value for key, value in (record.eval_after or {}).items() if math.isfinite(value)}:
        metrics = [{"type": key, "value": float(f"{value:.6g}")} for key, value in finite.items()]
        result = {"task": {"type": pipeline}, "dataset": _held_out(config), "metrics": metrics}
        metadata["model-index"] = [{"name": name, "results": [result]}]
    return metadata


def _held_out(config: Config) -> dict[str, str]:
    is_own = isinstance(config.data.eval, list)
    sources = config.data.eval if isinstance(config.data.eval, list) else config.data.train
    name = ", ".join(map(_data_name, sources))
    on_hub = _hub_data(sources[0]) if len(sources) == 1 else None
    if is_own:
        return {"name": name, **(on_hub or {"type": "custom"})}
    return {"name": f"held-out rows of {name}", "type": on_hub["type"] if on_hub else "custom"}


def _usage(config: Config, record: RunRecord, usage: Usage) -> list[str]:
    given, loader = usage.example, usage.loader
    blocks = ["## Use", "With `RUN` for this folder:", f"```\ntunecli predict RUN {given}\n```"]
    if config.adapter.type == "full":
        blocks.append(f"The folder is a whole model, which {loader} loads.")
    else:
        blocks.append(f"`tunecli merge-adapter RUN --output DIR` writes a whole model, which {loader} loads.")
    if usage.advice:
        blocks.append(usage.advice)
    if bits := config.adapter.quantized_bits:
        blocks.append(f"It was trained on the base in {bits} bits, and the merge is into those weights.")
    if usage.code:
        blocks += ["Without tunecli:", usage.code, *_system_prompt(config.data.system or record.system)]
    return blocks + _labels(record.labels)


def _system_prompt(system: str | None) -> list[str]:
    fence = _fence(system or "", 3)
    return ["It was trained with this system prompt:", f"{fence}\n{system}\n{fence}"] if system else []


def _labels(labels: list[str] | None) -> list[str]:
    if not labels:
        return []
    more = f", and {len(labels) - _LABELS_LISTED:,} more" if len(labels) > _LABELS_LISTED else ""
    return [f"Its {len(labels):,} labels: {', '.join(map(_code, labels[:_LABELS_LISTED]))}{more}."]


def _evaluation(config: Config, record: RunRecord, has_thresholds: bool) -> list[str]:
    before, after = record.eval_before, record.eval_after
    if not (before and after):
        return ["## Evaluation", "No rows were held out, so this model is unmeasured."]
    rows = [f"| {name} | {before.get(name, math.nan):.4g} | {new:.4g} |" for name, new in after.items()]
    chosen = (
        f" They also chose the weights, those of step {record.best_step:,}." if record.best_step is not None else ""
    )
    chosen += " They chose the labels' thresholds, which flatters the figures." if has_thresholds else ""
    return [
        "## Evaluation",
        f"Measured on {_escape(_held_out(config)['name'])}.{chosen}{_INTERVALS}",
        "\n".join(["| figure | before training | after |", "| --- | ---: | ---: |", *rows]),
    ]


def _training(config: Config, record: RunRecord) -> list[str]:
    train = config.train
    return [
        "## Training",
        f"{record.steps:,} steps on {record.examples:,} examples, in batches of {train.batch_size:,}, with "
        f"{train.optimizer.name} at a peak learning rate of {train.learning_rate}, in {train.precision}. {_FILES}",
        f"Versions: {', '.join(f'{name} {version}' for name, version in record.versions.items())}.",
    ]


def _is_on_hub(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def _hub_data(source: str) -> dict[str, str] | None:
    parts = _HUB_DATA.fullmatch(source)
    if not parts or not _is_on_hub(parts["type"]):
        return None
    if not source.startswith("hf://") and _FILE_SUFFIX.search(parts["type"]):  # as in reading the data
        return None
    return {key: value for key, value in parts.groupdict().items() if value}


def _data_name(source: str) -> str:
    return source.removeprefix("hf://datasets/") if _hub_data(source) else Path(source).absolute().name


def _escape(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>&|]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(text.split()))


def _code(text: str) -> str:
    fence, text = _fence(text, 1), " ".join(text.split())
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _fence(text: str, shortest: int) -> str:
    """Returns more backticks than the text has in a row, so that the text can't end its own block."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])
