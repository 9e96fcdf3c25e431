"""Everything about the base model that is known without its weights."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoImageProcessor, AutoTokenizer, GenerationConfig

from tunecli.config.schema import ModelSettings
from tunecli.data.store import label_key
from tunecli.errors import UserError
from tunecli.methods import Task
from tunecli.models.hub import explained
from tunecli.models.sentences import Pooling
from tunecli.models.tasks import is_decoder, is_encoder, own_task, settle_task
from tunecli.models.tokens import add_tokens, saved_row_count

_POSITIONS_AFTER_PAD = ("roberta", "mpnet", "camembert", "longformer")  # they count positions from their pad token's id


@dataclass(frozen=True)
class BaseModel:
    settings: ModelSettings
    config: Any  # its vocab_size has room for the added tokens
    tokenizer: Any  # for pictures, the image processor
    generation: Any = None
    added_ids: tuple[int, ...] = ()  # the tokens whose embeddings a new adapter trains
    task: Task = field(default_factory=Task)
    pooling: Pooling | None = None  # as its files have it, for embedding and for a pooled classifier
    own_task: Task = field(default_factory=Task)  # what its weights were made for

    @property
    def own_labels(self) -> tuple[str, ...] | None:
        """Those of the head that its weights have, if that is of the task's kind. Regression has none."""
        own, task = self.own_task, self.task
        return (
            own.labels if (own.name, own.regression, own.pooled) == (task.name, task.regression, task.pooled) else None
        )

    @property
    def keeps_head(self) -> bool:
        own = self.own_labels
        return own is not None and list(map(label_key, own)) == list(map(label_key, self.task.labels))

    def with_labels(self, labels: Sequence[str]) -> "BaseModel":
        config, task = copy.deepcopy(self.config), replace(self.task, labels=tuple(labels))
        config.update(_head_settings(task))
        return replace(self, config=config, task=task)

    @property
    def head_settings(self) -> dict[str, Any]:
        """What the task changes in the stored config."""
        if not self.task.has_head:
            return {}
        pads = {"pad_token_id": self.text_config.pad_token_id} if self.task.name == "classify" else {}
        return _head_settings(self.task) | pads

    @property
    def hub_options(self) -> dict[str, Any]:
        return _hub_options(self.settings)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def revision(self) -> str | None:
        """The commit on the Hub; a folder has none."""
        if Path(self.settings.name).is_dir():
            return None
        cached = try_to_load_from_cache(self.settings.name, "config.json", revision=self.settings.revision)
        return Path(cached).parent.name if isinstance(cached, str) else self.settings.revision

    @property
    def max_length(self) -> int | None:
        limit = getattr(self.text_config, "max_position_embeddings", None)
        limits = [limit] if isinstance(limit, int) and limit > 0 else []
        if limits and any(family in self.config.model_type for family in _POSITIONS_AFTER_PAD):
            limits[0] -= (self.config.pad_token_id or 0) + 1
        if self.task.name in ("classify", "embed"):
            limits += [self.tokenizer.model_max_length, (self.pooling and self.pooling.max_length) or 0]
        return min(filter(None, limits), default=None)

    @property
    def stop_ids(self) -> list[int]:
        known = self.generation.eos_token_id
        known = [*(known if isinstance(known, list) else [known]), self.tokenizer.eos_token_id]
        return [number for number in dict.fromkeys(known) if number is not None]


def open_base(settings: ModelSettings, trained_in: Path | None = None, task: Task | None = None) -> BaseModel:
    """`trained_in` is a run or adapter folder; its tokenizer, stop tokens and labels go before the base's own.

    Without a `task`, it is the one that the folder or the model was made for.
    """
    if settings.revision and Path(settings.name).is_dir():
        raise UserError(f"model.revision has no effect, since {settings.name} is a folder; remove it.")
    options = _hub_options(settings)
    with explained(settings.name, "model"):
        if (Path(settings.name) / "adapter_config.json").exists():
            raise UserError(f"{settings.name} is an adapter: name its base in model.name, and it in adapter.from.")
        config = AutoConfig.from_pretrained(settings.name, **options)
    own = own_task(settings, config)
    task, pooling = settle_task(task, own, settings, config, trained_in)
    if task.generates and is_encoder(config):
        raise UserError(
            f"{settings.name} is an encoder, which sees the tokens that it would have to predict. Use `method: "
            "classify` or `method: embed`, or choose a causal language model."
        )
    if task.name == "classify-image":
        base = BaseModel(settings, config, _open_processor(settings, trained_in, task.image_size))
    else:
        tokenizer = _open_tokenizer(settings, trained_in)
        added_ids = _fit_vocabulary(settings, config.get_text_config(), tokenizer, trained_in)
        if task.generates:
            return BaseModel(settings, config, tokenizer, _open_generation(settings, config, trained_in), added_ids)
        _settle_padding(config, tokenizer)
        base = BaseModel(settings, config, tokenizer, None, added_ids)
    return replace(base, task=task, pooling=pooling, own_task=own).with_labels(task.labels)


def _head_settings(task: Task) -> dict[str, Any]:
    if not (names := ("value",) if task.regression else task.labels):
        return {}
    return {
        "id2label": dict(enumerate(names)),
        "label2id": {name: number for number, name in enumerate(names)},
        "problem_type": "regression" if task.regression else "single_label_classification",
    }


def _open_processor(settings: ModelSettings, trained_in: Path | None, size: int | None) -> Any:
    is_saved = trained_in is not None and (trained_in / "preprocessor_config.json").exists()
    with explained(settings.name, "image processor"):
        if is_saved:
            processor = AutoImageProcessor.from_pretrained(trained_in, backend="pil")
        else:
            processor = AutoImageProcessor.from_pretrained(settings.name, backend="pil", **_hub_options(settings))
    if size:
        square = {"height": size, "width": size}
        return type(processor).from_dict(processor.to_dict() | {"size": square, "crop_size": square})
    return processor


def _settle_padding(config: Any, tokenizer: Any) -> None:
    """A decoder's head reads the last token that isn't padding, so the model and its tokenizer must agree on that."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    text_config = config.get_text_config()
    if tokenizer.pad_token is not None and (is_decoder(config) or getattr(text_config, "pad_token_id", None) is None):
        text_config.pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"  # or a model with absolute positions would answer otherwise in a batch


def _open_tokenizer(settings: ModelSettings, trained_in: Path | None) -> Any:
    has_tokenizer = trained_in is not None and (trained_in / "tokenizer_config.json").exists()
    name = settings.tokenizer or (str(trained_in) if has_tokenizer else settings.name)
    with explained(name, "tokenizer"):
        revision = settings.revision if name == settings.name else None
        tokenizer = AutoTokenizer.from_pretrained(name, **_hub_options(settings) | {"revision": revision})
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer.json. Set model.tokenizer to an id or folder that has one.")
    if settings.chat_template:
        tokenizer.chat_template = _read_template(settings.chat_template)
    return tokenizer


def _open_generation(settings: ModelSettings, config: Any, trained_in: Path | None) -> Any:
    has_stops = trained_in is not None and (trained_in / "generation_config.json").exists()
    try:
        return GenerationConfig.from_pretrained(trained_in if has_stops else settings.name, revision=settings.revision)
    except OSError:
        return GenerationConfig.from_model_config(config)


def _fit_vocabulary(settings: ModelSettings, config: Any, tokenizer: Any, trained_in: Path | None) -> tuple[int, ...]:
    """Adds the tokens, makes room for them in the config, and returns their ids."""
    if not (rows := getattr(config, "vocab_size", None)):
        return ()
    rows = max(rows, saved_row_count(trained_in) if trained_in else 0)
    # Another tokenizer may bring tokens of its own. Some models' own have a few without a row, which nothing uses.
    brings_tokens = settings.tokenizer and len(tokenizer) > rows and len(tokenizer) > _own_token_count(settings)
    brought = range(rows, len(tokenizer) if brings_tokens else rows)
    ids = sorted({*brought, *add_tokens(tokenizer, settings.add_tokens)})
    config.vocab_size = max(rows, ids[-1] + 1 if ids else 0)
    return tuple(ids)


def _own_token_count(settings: ModelSettings) -> int:
    try:
        return len(AutoTokenizer.from_pretrained(settings.name, **_hub_options(settings)))
    except (OSError, ValueError, ImportError):
        return 0


def _hub_options(settings: ModelSettings) -> dict[str, Any]:
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8"
        raise UserError(f"model.chat_template names a Jinja file, and {path} can't be read: {reason}.") from None
