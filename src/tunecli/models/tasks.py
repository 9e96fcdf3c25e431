"""Which task a model, a run or an adapter was made for, and task.json, which keeps that with the weights."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError, safe_open
from transformers.models.auto import modeling_auto

from tunecli.config.schema import ModelSettings
from tunecli.errors import UserError
from tunecli.methods import Task
from tunecli.models.hub import find_file, read_json
from tunecli.models.sentences import Pooling, read_pooling
from tunecli.runs import RunFolder

_FILE = "task.json"
_LAST_LAYER = re.compile(r"base_model\.model\.(classifier(\.out_proj)?|score)\.weight")


def write_task(task: Task, folder: Path) -> None:
    (folder / _FILE).write_text(json.dumps(asdict(task), indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def is_decoder(config: Any) -> bool:
    return config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder(config)


def is_encoder(config: Any) -> bool:
    """BERT and its kin load as causal models too, and then still attend in both directions."""
    is_masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return is_masked and not getattr(config, "is_decoder", False)


def own_task(model: ModelSettings, config: Any) -> Task:
    architecture = "".join(config.architectures or ())
    if "ForCausalLM" in architecture and not Path(model.name).is_dir():  # which spares asking the Hub
        return Task()
    if saved := _saved_task(model):
        return saved
    if architecture.endswith(("ForSequenceClassification", "ForImageClassification")):
        return _classifier("Image" in architecture, [config.id2label[number] for number in range(config.num_labels)])
    return Task("embed") if find_file(model, "modules.json") else Task()


def settle_task(
    asked: Task | None, own: Task, model: ModelSettings, config: Any, trained_in: Path | None
) -> tuple[Task, Pooling | None]:
    """The task with what the files know of it, such as its labels, and the pooling that it needs."""
    trained = _trained_task(trained_in, own, config) if trained_in else None
    if asked and trained and (asked.name, asked.regression) != (trained.name, trained.regression):
        raise UserError(f"{trained_in} was trained to {_verb(trained)}, and this method is to {_verb(asked)}.")
    if asked and trained and trained.pooled and not asked.pooled:
        raise UserError(f"{trained_in} has its head on the base's pooling. Remove method.keep_pooling.")
    task = trained or asked or own
    if asked:
        task = replace(task, image_size=asked.image_size)
    if task.name != "embed" and not task.pooled:
        return task, None
    pooling = read_pooling(model)
    if task.name == "embed":
        return task, pooling or Pooling(("lasttoken" if is_decoder(config) else "mean",), normalises=True)
    return replace(task, pooled=pooling is not None), pooling


def _verb(task: Task) -> str:
    return "predict a number" if task.regression else task.name.replace("-image", " pictures")


def _saved_task(model: ModelSettings) -> Task | None:
    if (values := read_json(model, _FILE)) is None:
        return None
    try:
        return Task(**values | {"labels": tuple(values["labels"])})
    except (TypeError, KeyError):
        raise UserError(f"{_FILE} in {model.name} is damaged, or is from a newer tunecli.") from None


def _trained_task(folder: Path, own: Task, config: Any) -> Task:
    """Another tool's adapter says what it is for by its task type and the size of its head."""
    if saved := _saved_task(ModelSettings(name=str(folder))):
        return saved
    if not RunFolder(folder).has_adapter:
        return own
    kind, classes = RunFolder(folder).read_adapter_config().get("task_type"), 0
    with suppress(OSError, SafetensorError), safe_open(folder / SAFETENSORS_WEIGHTS_NAME, "numpy") as tensors:
        classes = sum(tensors.get_slice(name).get_shape()[0] for name in filter(_LAST_LAYER.fullmatch, tensors.keys()))
    if classes and classes != len(own.labels):
        return _classifier(hasattr(config, "num_channels"), [f"LABEL_{number}" for number in range(classes)])
    return Task() if kind == "CAUSAL_LM" else Task("embed") if kind == "FEATURE_EXTRACTION" else own


def _classifier(of_pictures: bool, labels: list[str]) -> Task:
    name: Any = "classify-image" if of_pictures else "classify"
    return Task(name, labels=tuple(labels)) if len(labels) > 1 else Task(name, regression=True)
