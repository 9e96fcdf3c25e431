"""Opens a model for a task: the one that is asked for, or the one that its files were made for."""

import pkgutil
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError, safe_open
from transformers import AutoConfig

from tunecli.config.schema import ModelSettings
from tunecli.errors import UserError
from tunecli.methods import Task
from tunecli.models.hub import explain_hub_errors, find_file, hub_options, read_json
from tunecli.models.saved_adapters import tensor_names
from tunecli.runs.folder import RunFolder
from tunecli.tasks.base import TaskModel
from tunecli.tasks.registry import TASK_FILE, TASKS

_LAST_LAYER = re.compile(r"base_model\.model\.(classifier(\.out_proj)?|score)\.weight")


def open_model(settings: ModelSettings, trained_in: Path | None = None, task: Task | None = None) -> TaskModel:
    """Opens a model. The tokenizer, stop tokens and labels in `trained_in`, a run or adapter, override the base's."""
    if settings.revision and Path(settings.name).is_dir():
        raise UserError(f"model.revision has no effect, since {settings.name} is a folder; remove it.")
    with explain_hub_errors(settings.name, "model"):
        if (Path(settings.name) / "adapter_config.json").exists():
            raise UserError(f"{settings.name} is an adapter: name its base in model.name, and it in adapter.from.")
        config = AutoConfig.from_pretrained(settings.name, **hub_options(settings))
    config.dtype = config.dtype or config.get_text_config().dtype  # some wrappers name it only there
    own = _own_task(settings, config)
    task = _resolve_task(task, own, config, trained_in)
    base = pkgutil.resolve_name(task.spec.model_class).open(settings, config, task, own, trained_in)
    return replace(base, trained_names=tensor_names(trained_in)) if trained_in else base


def _own_task(model: ModelSettings, config: Any) -> Task:
    architecture = "".join(config.architectures or ())
    if "ForCausalLM" in architecture and not Path(model.name).is_dir():  # which spares asking the Hub
        return Task()
    if saved := _saved_task(model):
        return saved
    if architecture.endswith(("ForSequenceClassification", "ForImageClassification")):
        task = _classifier("Image" in architecture, [config.id2label[number] for number in range(config.num_labels)])
        return replace(task, multi_label=task.has_labels and config.problem_type == "multi_label_classification")
    return Task("embed") if find_file(model, "modules.json") else Task()


def _resolve_task(asked: Task | None, own: Task, config: Any, trained_in: Path | None) -> Task:
    """Adds to the task what the files know of it, such as its labels."""
    trained = _trained_task(trained_in, own, config) if trained_in else None
    if asked and trained and (asked.name, asked.regression) != (trained.name, trained.regression):
        raise UserError(
            f"{trained_in} was trained to {_verb(trained)}, and this method is to {_verb(asked)}. To start from it, "
            "merge it with `tunecli merge-adapter`, and name the result as the model."
        )
    if asked and trained and trained.pooled and not asked.pooled:
        raise UserError(f"{trained_in} has its head on the base's pooling. Remove method.keep_pooling.")
    task = trained or asked or own
    return replace(task, image_size=asked.image_size) if asked else task


def _verb(task: Task) -> str:
    if task.name == "reward":
        return "score answers"
    return "predict a number" if task.regression else task.name.replace("-image", " pictures")


def _saved_task(model: ModelSettings) -> Task | None:
    if (values := read_json(model, TASK_FILE)) is None:
        return None
    with suppress(TypeError, KeyError):
        if values["name"] in TASKS:
            lists = {key: tuple(values.get(key, ())) for key in ("priors", "thresholds")}
            task = Task(**values | lists | {"labels": tuple(values["labels"])})
            if len(task.thresholds) in (0, len(task.labels)) and all(0 <= each <= 1 for each in task.thresholds):
                return task
    raise UserError(f"{TASK_FILE} in {model.name} is damaged, or is from a newer tunecli.")


def _trained_task(folder: Path, own: Task, config: Any) -> Task:
    """Returns a folder's task. That of another tool's adapter follows from its task type and its head's size."""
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
    name = "classify-image" if of_pictures else "classify"
    return Task(name, labels=tuple(labels)) if len(labels) > 1 else Task(name, regression=True)
