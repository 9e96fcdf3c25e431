"""Everything about the base model that is known without its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub
from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from tunecli.config.schema import ModelSettings
from tunecli.errors import UserError, first_line
from tunecli.models.tokens import add_tokens, saved_row_count


@dataclass(frozen=True)
class BaseModel:
    settings: ModelSettings
    config: Any  # its vocab_size has room for the added tokens
    tokenizer: Any
    generation: Any
    added_ids: tuple[int, ...] = ()  # the tokens whose embeddings a new adapter trains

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
        return limit if isinstance(limit, int) and limit > 0 else None

    @property
    def stop_ids(self) -> list[int]:
        known = self.generation.eos_token_id
        known = [*(known if isinstance(known, list) else [known]), self.tokenizer.eos_token_id]
        return [number for number in dict.fromkeys(known) if number is not None]


def open_base(settings: ModelSettings, trained_in: Path | None = None) -> BaseModel:
    """`trained_in` is a run or adapter folder; its tokenizer and stop tokens go before the base's own."""
    if settings.revision and Path(settings.name).is_dir():
        raise UserError(f"model.revision has no effect, since {settings.name} is a folder; remove it.")
    options = _hub_options(settings)
    with explained(settings.name, "model"):
        if (Path(settings.name) / "adapter_config.json").exists():
            raise UserError(f"{settings.name} is an adapter: name its base in model.name, and it in adapter.from.")
        config = AutoConfig.from_pretrained(settings.name, **options)
    has_tokenizer = trained_in is not None and (trained_in / "tokenizer_config.json").exists()
    name = settings.tokenizer or (str(trained_in) if has_tokenizer else settings.name)
    with explained(name, "tokenizer"):
        revision = settings.revision if name == settings.name else None
        tokenizer = AutoTokenizer.from_pretrained(name, **options | {"revision": revision})
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer.json. Set model.tokenizer to an id or folder that has one.")
    if settings.chat_template:
        tokenizer.chat_template = _read_template(settings.chat_template)
    added_ids = _fit_vocabulary(settings, config.get_text_config(), tokenizer, trained_in)
    has_stops = trained_in is not None and (trained_in / "generation_config.json").exists()
    try:
        generation = GenerationConfig.from_pretrained(
            trained_in if has_stops else settings.name, revision=settings.revision
        )
    except OSError:
        generation = GenerationConfig.from_model_config(config)
    return BaseModel(settings, config, tokenizer, generation, added_ids)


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


@contextmanager
def explained(name: str, what: str) -> Iterator[None]:
    """Turns a failure to fetch or read `name` into one sentence."""
    try:
        yield
    except (OSError, ValueError, ImportError, hub.StrictDataclassError, hub.RevisionResolutionError) as error:
        raise UserError(_explain(error, name, what)) from error


def _explain(error: BaseException, name: str, what: str) -> str:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)

    def caused_by(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    if "trust_remote_code" in str(error):
        return f"The {what} {name} comes with its own code; if you trust it, set model.trust_remote_code: true."
    if Path(name).is_dir():
        if what == "model" and not (Path(name) / "config.json").exists():
            return f"The folder {name} is not a model: it has no config.json."
        return f"The {what} in {name} can't be loaded: {first_line(error)}"
    if caused_by(hub.GatedRepoError):
        return (
            f"The {what} {name} is gated: accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        )
    if caused_by(hub.RevisionNotFoundError):
        return f"The {what} {name} has no such revision; check model.revision."
    if caused_by(hub.HFValidationError) or Path(name).is_absolute():
        return f"The {what} {name} is neither a folder nor a Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct."
    statuses = {cause.response.status_code for cause in causes if isinstance(cause, hub.HfHubHTTPError)}
    if statuses & {401, 403, 404} and not caused_by(hub.RemoteEntryNotFoundError):
        return f"The {what} {name} was not found as a folder or on the Hub; check the name, or `hf auth login` if it is private."  # noqa: E501
    if caused_by(hub.LocalEntryNotFoundError, ConnectionError):
        return f"The {what} {name} was not found as a folder or in the cache, and the Hub can't be reached."
    return f"The {what} {name} can't be loaded: {first_line(error)}"
