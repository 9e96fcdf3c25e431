"""Defines every config key, with its type, default and meaning. docs/config.md is generated from this file."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, model_validator

from tunecli.config.document import Origins, guess_types

# docs/files.md states these.
MAX_RANK = 16_384  # the width of the widest models
MAX_EPOCHS = 10**9
MAX_NUMBER = 10**12  # of steps, rates and factors; a product of three such factors still fits in fp32

Text = Annotated[str, Field(min_length=1), AfterValidator(str)]
Count = Annotated[int, Field(gt=0)]
Rank = Annotated[int, Field(gt=0, le=MAX_RANK)]
Positive = Annotated[float, Field(gt=0, le=MAX_NUMBER)]
NonNegative = Annotated[float, Field(ge=0, le=MAX_NUMBER)]
Auto = Literal["auto"]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _sources(value: Any) -> Any:
    return list(map(_source, value if isinstance(value, list) else [value]))


def _source(value: Any) -> Any:
    """Joins the parts of a Hub data set that is written as a mapping."""
    if not isinstance(value, dict):
        return value
    if "name" not in value or not value.keys() <= {"name", "config", "split"}:
        raise ValueError("a Hub data set has a `name`, and may have a `config` and a `split`")
    marks = {"name": "", "config": ":", "split": "@"}
    return "".join(f"{mark}{value[key]}" for key, mark in marks.items() if value.get(key) is not None)


def _target_list(value: Any) -> Any:
    if isinstance(value, str) and value != "all-linear":
        return [name.strip() for name in value.split(",")]
    return "all-linear" if value == ["all-linear"] else value


def _encoding(name: str) -> str:
    try:
        if name != "auto":
            io.TextIOWrapper(io.BytesIO(), name).read()  # unlike codecs.lookup, it refuses base64 and the like
    except (LookupError, ValueError):
        raise ValueError(f"Python knows no text encoding '{name}'. Write auto, or a name such as cp1250") from None
    return name


def _off(value: Any) -> Any:
    return "off" if guess_types(value) is False else value


def _held_out(value: Any) -> Any:
    value = guess_types(value)
    if value is None or value is False or value == 0 or value in ("none", "None"):
        return "none"
    return value if value == "auto" or isinstance(value, int | float) else _sources(value)


Sources = Annotated[list[Text], Field(min_length=1)]


class Section(BaseModel):
    """A group of settings. Unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)

    @classmethod
    def keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]


class Shorthand(Section):
    """A section that may be written as the value of its first key."""

    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if value is None:
            return {}
        return value if isinstance(value, dict | BaseModel) else {cls.keys()[0]: value}


class Named(Shorthand):
    """A choice by name, with the chosen thing's own options beside it."""

    model_config = ConfigDict(extra="allow")
    name: Text

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class ModelSettings(Shorthand):
    """The base model."""

    name: Text
    """A Hub id or a folder."""
    revision: Text | None = None
    """A branch, tag or commit on the Hub."""
    tokenizer: Text | None = None
    """Another tokenizer's id or folder."""
    chat_template: Text | None = None
    """A Jinja file that replaces the tokenizer's own template."""
    chat_template_kwargs: Annotated[dict[Text, Any], BeforeValidator(guess_types)] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`. They hold for answering and exports too."""
    add_tokens: Annotated[list[Text], BeforeValidator(_listed)] = []
    """Tokens to add to the tokenizer. Their embeddings are trained, also for a token that it has already."""
    max_image_size: Annotated[int, Field(ge=16)] | None = None
    """Scale [pictures](pictures.md) down to this many pixels a side, for fewer tokens."""
    trust_remote_code: bool = False
    """Run Python code that comes with the model."""

    def in_folder(self, folder: Path) -> Self:
        return self.model_copy(update={"name": str(folder), "revision": None})


class MethodSettings(Named):
    """The objective. Its own options stand beside `name`."""

    name: Text = "sft"
    """A built-in method, or a plug-in's."""


class AdapterSettings(Shorthand):
    """What is trained."""

    type: Literal["lora", "qlora", "dora", "qdora", "head", "full"] = "lora"
    """`qlora` and `qdora` quantise the base; `head` trains only a classifier's head; `full` trains every weight."""
    rank: Rank = 16
    """The rank of each update."""
    alpha: Positive = 32
    """Updates are scaled by `alpha / rank`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout on the adapter's input. The base model's own dropout is always off."""
    targets: Annotated[Literal["all-linear"] | Sources, BeforeValidator(_target_list)] = "all-linear"
    """The modules to adapt, by the end of their names. `all-linear` leaves out the head, towers and routers."""
    experts: bool = False
    """Also adapt a mixture's stacked experts. They share `rank` among those that a token uses."""
    vision: Literal["frozen", "projector", "tower"] = "frozen"
    """For rows with pictures: `projector` trains the projector in full, and `tower` adapts the vision tower too."""
    bits: Annotated[Literal[4, 8], BeforeValidator(guess_types)] = 4
    """For `qlora` and `qdora`: 4 (NF4 with double quantisation) or 8."""
    ranks: dict[Text, Rank] = {}
    """Other ranks for some modules, by the end of their names, such as `{q_proj: 8}`."""
    rslora: bool = False
    """Scale updates by `alpha / sqrt(rank)` instead, which keeps high ranks learning."""
    lora_plus: Positive = 1
    """LoRA+: the B matrices learn this many times faster than the A matrices."""
    init: Literal["random", "pissa"] = "random"
    """`pissa` starts from each weight's largest singular vectors."""
    full_modules: Annotated[list[Text], BeforeValidator(_listed)] = []
    """Modules to train in full beside the adapter, such as `[norm, lm_head]`."""
    start: Text | None = Field(None, alias="from")
    """A run or PEFT adapter to continue. Its type and shape are inherited."""

    @property
    def quantized_bits(self) -> int | None:
        return self.bits if self.type in ("qlora", "qdora") else None

    @property
    def uses_dora(self) -> bool:
        return self.type in ("dora", "qdora")

    @property
    def unused_keys(self) -> set[str]:
        """Returns the keys that mean nothing for this type."""
        if self.type in ("head", "full"):
            return set(AdapterSettings.model_fields) - {"type", "start" if self.type == "head" else "vision"}
        return set() if self.quantized_bits else {"bits"}

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        if self.start and "type" not in self.model_fields_set:
            return self
        for name in sorted(self.unused_keys):
            field = AdapterSettings.model_fields[name]
            if getattr(self, name) != field.default:
                raise ValueError(f"'{field.alias or name}' has no effect with type {self.type}; remove it")
        return self


class DataSettings(Shorthand):
    """The examples."""

    train: Annotated[Sources, BeforeValidator(_sources)]
    """A file, folder, glob or Hub data set (`NAME:CONFIG@SPLIT`), or a list of these."""
    eval: Annotated[
        Literal["auto", "none"] | Annotated[float, Field(gt=0, lt=1)] | Sources, BeforeValidator(_held_out)
    ] = "auto"
    """The held-out set: a source, a fraction, or `none`. `auto` is 5%, at most 500 rows, and none under 100 rows."""
    columns: dict[Text, Text] = {}
    """Which column plays which role, such as `{prompt: question, completion: answer}`. See [Data](data.md)."""
    columns_guessed: bool = Field(False, exclude=True)
    """`init` writes this beside columns that it guessed. Until it is deleted, `check` and `train` warn of the guess."""
    header: Auto | bool = "auto"
    """Whether a table has a header. Without one, its columns are `column 1`, `column 2` and so on."""
    encoding: Annotated[Text, AfterValidator(_encoding)] = "auto"
    """Of text files: any name that Python knows, such as `cp1250`. `auto` warns where it has to guess."""
    limit: Count | None = None
    """Train on this many rows, drawn at random."""
    system: Text | None = None
    """The system prompt for rows that have none."""
    chat: Auto | bool = "auto"
    """Wrap plain prompts in the chat template. `auto` does if the model has one."""
    max_length: Annotated[int, Field(ge=2)] = 2048
    """The most tokens in a sequence, capped by the model's own limit."""
    overlong: Literal["truncate", "split", "drop", "error"] = "truncate"
    """What happens to a longer row. `split` makes several examples of a `text` row, and truncates any other."""
    bad_rows: Literal["error", "skip"] = "error"
    """What happens to a row that can't be read."""


class OptimizerSettings(Named):
    """The optimizer. Its own options stand beside `name`, with torch.optim's defaults."""

    name: Text = "adamw"


class TrainSettings(Section):
    """How it is trained."""

    model_config = ConfigDict(frozen=True)

    epochs: Annotated[int | float, Field(gt=0, le=MAX_EPOCHS), BeforeValidator(guess_types)] = 1
    """Passes over the data; a fraction is allowed."""
    max_steps: Annotated[Count, Field(le=MAX_NUMBER)] | None = None
    """When set, this decides the length instead of `epochs`."""
    batch_size: Annotated[Count, Field(le=MAX_NUMBER)] = 8
    """Examples per optimizer step."""
    micro_batch_tokens: Auto | Count = "auto"
    """Tokens per forward pass. It sets memory, not the gradient; an example is never split."""
    learning_rate: Auto | NonNegative = "auto"
    """The peak rate. `auto` depends on the method and the adapter type."""
    head_learning_rate: Auto | NonNegative = "auto"
    """A classifier's head's peak rate. `auto` is `learning_rate` times 2, or 10 on a kept pooling. With several labels
    a row on an encoder, times 10 or 20."""
    optimizer: OptimizerSettings = Field(default_factory=OptimizerSettings)
    """A name, or a name with options such as `{name: sgd, momentum: 0.9}`."""
    schedule: Literal["constant", "linear", "cosine", "cosine-restarts", "step"] = "cosine"
    """How the rate moves after the warm-up."""
    schedule_periods: Count = 3
    """For `cosine-restarts` and `step`: the number of equal periods after the warm-up."""
    schedule_factor: Annotated[float, Field(gt=0, le=1)] = 0.5
    """For `step`: what the rate is multiplied by between periods."""
    warmup: NonNegative = 0.03
    """Below 1, a share of the steps; else a count."""
    weight_decay: NonNegative = 0.01
    """Never applied to biases, norms or DoRA magnitudes."""
    max_grad_norm: Annotated[float, Field(ge=0)] = 1.0
    """Gradients are clipped to this norm; 0 turns clipping off."""
    router_loss: Auto | NonNegative = "auto"
    """The weight of a mixture's load-balancing loss. `auto` is the model's own if its router is trained, and else 0."""
    precision: Literal["auto", "bf16", "fp16", "fp32", "int8"] = "auto"
    """Of frozen weights and activations. `auto` is the fastest float; `int8` adds 8-bit products on an x86 CPU."""
    loss_scale: Annotated[Literal["dynamic", "off"] | Positive, BeforeValidator(_off)] = "dynamic"
    """For fp16: `off`, a fixed number, or `dynamic` (65536, halved on overflow, doubled after 2,000 good steps)."""
    picture_cache_gb: NonNegative = 20
    """The most disk, in GiB, for what a frozen vision tower has made of the pictures. It is freed at the end."""
    activation_checkpointing: Literal["auto", "offload"] | bool = "auto"
    """Recompute layers in the backward pass; `offload` also moves their inputs off a GPU. `auto` does as needed."""
    fast: bool = True
    """`false` runs plain transformers and peft, one sequence at a time, for comparison."""
    shuffle: bool = True
    """Draw a new order for each epoch."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    """Decides the held-out split, the order, the adapter's start and dropout."""
    device: Text = "auto"
    """`cpu`, `cuda`, `cuda:1` or `mps`. `auto` takes CUDA, then MPS, then the CPU."""
    shard: bool = False
    """With several processes, each holds a part of the base model's layers instead of all."""
    eval_every: Count | None = None
    """Also evaluate every so many steps, beside before the first step and after each epoch."""
    save_every: Count | None = None
    """Write a checkpoint every so many steps, instead of every ten minutes."""

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        users = {"schedule_periods": ("cosine-restarts", "step"), "schedule_factor": ("step",)}
        for key, schedules in users.items():
            if self.schedule not in schedules and getattr(self, key) != TrainSettings.model_fields[key].default:
                raise ValueError(f"'{key}' has no effect with the {self.schedule} schedule; remove it")
        if self.optimizer.name == "rprop":
            if self.weight_decay and "weight_decay" in self.model_fields_set:
                raise ValueError("rprop has no weight decay; remove 'weight_decay'")
            return self.model_copy(update={"weight_decay": 0.0})
        return self


class Config(Section):
    model_config = ConfigDict(frozen=True)

    model: ModelSettings
    method: MethodSettings = Field(default_factory=MethodSettings)
    adapter: AdapterSettings = Field(default_factory=AdapterSettings)
    data: DataSettings
    train: TrainSettings = Field(default_factory=TrainSettings)
    callbacks: Annotated[list[Named], BeforeValidator(lambda value: value if isinstance(value, list) else [value])] = []
    """Listeners: `{name: early-stopping, patience: 3}`, or your own class as `my_package:MyCallback`."""
    output: Text = "runs/run"
    """The run folder. By default, `runs/` and the config file's name."""

    _origins: Origins = PrivateAttr(default_factory=Origins)
    _folder: Path = PrivateAttr(default_factory=Path)  # of its file

    @property
    def warnings(self) -> list[str]:
        """Returns what the user should hear about how the config's file was read."""
        return self._origins.warnings

    @property
    def early_stopping(self) -> Named | None:
        return next((entry for entry in self.callbacks if entry.name == "early-stopping"), None)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Returns a copy with other values for keys such as `output` and `train.device`. They are not validated."""
        config = self
        for key, value in values.items():
            name, _, inner = key.partition(".")
            value = getattr(config, name).model_copy(update={inner: value}) if inner else value
            config = config.model_copy(update={name: value})
        return config

    def where(self, *path: str | int) -> str:
        """Returns the file and line, or the override, that set this key."""
        return self._origins.of(path)

    def to_dict(self) -> dict[str, Any]:
        """Returns plain values that load back to the same settings."""
        values = self.model_dump(mode="json", by_alias=True, exclude={"adapter": self.adapter.unused_keys})
        values["callbacks"] = [{"name": entry.name, **guess_types(entry.options)} for entry in self.callbacks]
        return values
