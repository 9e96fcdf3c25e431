"""Holds what is known of a base model without its weights: its config and its tokenizer."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import transformers
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from transformers import AutoTokenizer
from transformers.models.auto import modeling_auto

from tunecli.config.schema import ModelSettings
from tunecli.errors import UserError
from tunecli.methods import Task
from tunecli.models.added_tokens import add_tokens, saved_row_count
from tunecli.models.config_files import save_processor, save_tokenizer
from tunecli.models.hub import explain_hub_errors, hub_options
from tunecli.models.structure import is_wrapper

_POSITIONS_AFTER_PAD = ("roberta", "mpnet", "camembert", "longformer")  # they count positions from their pad token's id


@dataclass(frozen=True)
class BaseModel:
    """This is the part of a `TaskModel` that loading and saving need."""

    settings: ModelSettings
    config: Any  # its vocab_size has room for the added tokens
    tokenizer: Any  # for pictures, the image processor
    task: Task
    own_task: Task  # what its weights were made for
    added_ids: tuple[int, ...] = ()  # the tokens whose embeddings a new adapter trains
    uses_pictures: bool = False  # whether the rows have any, so that the vision tower is needed
    trained_names: frozenset[str] = frozenset()  # of the tensors in its adapter, or of those that a full run trains

    suitable_models: ClassVar[str]  # what to choose instead of a model that has no `auto_class`
    separate_modules: ClassVar[tuple[str, ...]] = ()  # those that `save_other_files` writes to files of their own

    @property
    def auto_class(self) -> Any:
        """Returns the class of transformers that loads the model."""
        raise NotImplementedError

    @property
    def peft_task_type(self) -> str | None:
        return None

    def check_supported(self) -> None:
        name, kind = self.settings.name, self.config.model_type
        is_known = type(self.config) in self.auto_class._model_mapping or self.settings.trust_remote_code
        only_generates = "ForConditionalGeneration" in modeling_auto.MODEL_MAPPING_NAMES.get(kind, "")
        lacks_encoder = self.config.is_encoder_decoder or only_generates
        if is_known and not (lacks_encoder and self.auto_class is transformers.AutoModel):
            return
        if generating_class(self.config) is not transformers.AutoModelForCausalLM:
            raise UserError(
                f"{name} is a {kind} model, and transformers has no class of it for this method. Train it with "
                f"`method: sft`, or choose {self.suitable_models}."
            )
        raise UserError(f"{name} is a {kind} model, and this method needs {self.suitable_models}.")

    @property
    def load_options(self) -> dict[str, Any]:
        """Returns the options for `from_pretrained`."""
        return hub_options(self.settings)

    def init_head(self, model: Any, missing: Collection[str] = ()) -> None:
        """Sets up a new head, and lists its modules in `model.head_names`. The files lack the `missing` tensors."""

    def save_other_files(self, folder: Path, origins: Sequence[ModelSettings], read: Callable[[str], Tensor]) -> None:
        """Writes what goes with the weights, which `read` gives by name.

        `origins` are the models whose own files are to be kept, the likeliest first; by default, the base.
        """
        other = {"name": self.settings.tokenizer, "revision": None}
        is_own = self.settings.tokenizer in (None, self.settings.name)
        save_tokenizer(self.tokenizer, origins or [self.settings.model_copy(update={} if is_own else other)], folder)
        save_processor(self.tokenizer.chat_template, [*origins, self.settings], folder)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def takes_pictures(self) -> bool:
        return is_wrapper(self.config) and getattr(self.config, "vision_config", None) is not None

    @property
    def revision(self) -> str | None:
        """Returns the commit on the Hub, or None for a folder."""
        if Path(self.settings.name).is_dir():
            return None
        cached = try_to_load_from_cache(self.settings.name, "config.json", revision=self.settings.revision)
        return Path(cached).parent.name if isinstance(cached, str) else self.settings.revision

    @property
    def max_length(self) -> int | None:
        limit = getattr(self.text_config, "max_position_embeddings", None)
        if not (isinstance(limit, int) and limit > 0):
            return None
        is_offset = any(family in self.config.model_type for family in _POSITIONS_AFTER_PAD)
        return limit - ((self.config.pad_token_id or 0) + 1) if is_offset else limit


def generating_class(config: Any) -> Any:
    """Returns the auto class that loads a language model as what it is.

    `AutoModelForCausalLM` would load only the text model of some wrappers, under other names than their own.
    """
    causal = transformers.AutoModelForCausalLM
    text_only = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    for auto_class in (transformers.AutoModelForImageTextToText, transformers.AutoModelForMultimodalLM):
        if is_wrapper(config) and type(config) in auto_class._model_mapping:
            own = auto_class._model_mapping[type(config)]
            is_text_only = own.__name__ != text_only and text_only in (config.architectures or ())
            return auto_class if _runs_on_text(own) and not is_text_only else causal
    return causal


def _runs_on_text(model_class: Any) -> bool:
    """Tells whether tokens alone are enough for a pass, which for BLIP and its like they aren't."""
    parameters = inspect.signature(model_class.forward).parameters
    required = {
        name
        for name, each in parameters.items()
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    }
    return "input_ids" in parameters and required <= {"self", "input_ids"}


def is_decoder(config: Any) -> bool:
    is_causal = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not is_encoder(config)
    return is_causal or generating_class(config) is not transformers.AutoModelForCausalLM


def is_encoder(config: Any) -> bool:
    """Tells whether the model attends in both directions, as BERT and its kin do even when loaded as causal models."""
    is_masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return is_masked and not getattr(config, "is_decoder", False)


def open_tokenizer(settings: ModelSettings, config: Any, trained_in: Path | None) -> tuple[Any, tuple[int, ...]]:
    """Returns the tokenizer and the ids of its added tokens, for which it makes room in the config."""
    has_tokenizer = trained_in is not None and (trained_in / "tokenizer_config.json").exists()
    name = settings.tokenizer or (str(trained_in) if has_tokenizer else settings.name)
    with explain_hub_errors(name, "tokenizer"):
        revision = settings.revision if name == settings.name else None
        tokenizer = AutoTokenizer.from_pretrained(name, **hub_options(settings) | {"revision": revision})
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer.json. Set model.tokenizer to an id or folder that has one.")
    if settings.chat_template:
        tokenizer.chat_template = _read_template(settings.chat_template)
    return tokenizer, _fit_vocabulary(settings, config.get_text_config(), tokenizer, trained_in)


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
        return len(AutoTokenizer.from_pretrained(settings.name, **hub_options(settings)))
    except (OSError, ValueError, ImportError):
        return 0


def _read_template(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8"
        raise UserError(f"model.chat_template names a Jinja file, and {path} can't be read: {reason}.") from None
