"""Saves a config or a tokenizer as the base's own files, with only what training changed.

transformers rewrites both in its newest form, which its older versions and other programs misread. Each result is
loaded again, and transformers' form is written instead if it doesn't give what was trained.
"""

import errno
import json
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from transformers import AutoConfig, AutoTokenizer
from transformers.models.auto.image_processing_auto import AutoImageProcessor  # 5.17's top-level one needs torchvision

from tunecli import files
from tunecli.config.schema import ModelSettings
from tunecli.models.hub import find_file, list_files, read_json

Json = dict[str, Any]

_CONFIG, _GENERATION, _PROCESSOR = "config.json", "generation_config.json", "preprocessor_config.json"
_DEFINITION, _SETTINGS, _SPECIAL = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"
_ADDED, _TEMPLATE, _TEMPLATES = "added_tokens.json", "chat_template.jinja", "additional_chat_templates"
_TOKENIZER_FILES = (_DEFINITION, _SETTINGS, _SPECIAL, _ADDED, _TEMPLATE, "tokenizer.model", "vocab.json", "merges.txt")
_OLD_TEMPLATE = "chat_template.json"  # a processor's, which it prefers to the tokenizer's
# Kinds of file that other programs read, and transformers' tokenizers don't.
_VOCABULARIES = re.compile(r".+\.(model(\.v\d+)?|tiktoken)|tekken.*\.json")
_PROCESSORS = re.compile(r"(\w*processor|\w+_tokenizer)_config\.json|chat_template\.json|\w*processing_\w+\.py")
_LICENCES = re.compile(r"(LICEN[CS]E|NOTICE|USE_POLICY)[\w-]*(\.(txt|md))?")
_TOKENIZER_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "response_template")


def save_config(config: Any, origins: Sequence[ModelSettings], folder: Path) -> None:
    """Saves the config as the patched config.json of the first of `origins` that can be made to say the same."""
    wanted = _config_values(config)

    def write(origin: ModelSettings) -> bool:
        def load() -> Json:
            return _config_values(AutoConfig.from_pretrained(folder, trust_remote_code=origin.trust_remote_code))

        if not _copy(origin, [_CONFIG], folder):
            return False
        if (stored := _read(folder / _CONFIG)).get("model_type") != config.model_type:
            stored = stored["text_config"]  # only the language model was loaded
            _write(folder / _CONFIG, stored)
        own = load()
        for part in config.sub_configs:  # a part names its type only if the base's does
            if wanted.get(part) and own.get(part):
                wanted[part]["dtype"] = own[part].get("dtype") and wanted["dtype"]
        if own != wanted:
            _write(folder / _CONFIG, _patched(stored, own, wanted))
        return load() == wanted

    if not any(_succeeds(write, origin) for origin in origins):
        config.save_pretrained(folder)


def _config_values(config: Any) -> Json:
    values = json.loads(config.to_json_string(use_diff=False))
    return {key: value for key, value in values.items() if key not in ("_name_or_path", "transformers_version")}


def _patched(stored: Json, own: Json, wanted: Json) -> Json:
    """Returns `stored`, which loads as `own`, with the differences from that to `wanted`."""
    patched = {key: value for key, value in stored.items() if key in wanted or key not in own}
    for key, value in wanted.items():
        if key in own and own[key] == value:
            continue
        if isinstance(value, dict) and "model_type" in value and isinstance(stored.get(key), dict):
            patched[key] = _patched(stored[key], own[key], value)
        elif key == "dtype" and "torch_dtype" in stored:
            patched |= {name: value for name in ("dtype", "torch_dtype") if name in stored}
        else:
            patched[key] = value
        if key == "id2label":
            patched |= {name: len(value) for name in ("num_labels", "_num_labels") if name in stored}
    return patched


def save_generation_config(generation: Any, origins: Sequence[ModelSettings], folder: Path) -> None:
    """Saves the base's generation config with the stop tokens, which are all that training changes."""

    def write(origin: ModelSettings) -> bool:
        if not _copy(origin, [_GENERATION], folder):
            return False
        if (stored := _read(folder / _GENERATION)).get("eos_token_id") != generation.eos_token_id:
            changes = {name: getattr(generation, name) for name in ("eos_token_id", "pad_token_id")}
            _write(folder / _GENERATION, stored | changes | {"_from_model_config": False})
        return True

    if not any(_succeeds(write, origin) for origin in origins):
        # Not save_pretrained, which refuses sampling settings that many published models have.
        generation.to_json_file(folder / _GENERATION, use_diff=True)


def save_image_processor(processor: Any, origins: Sequence[ModelSettings], folder: Path) -> None:
    def write(origin: ModelSettings) -> bool:
        is_there = _copy(origin, [_PROCESSOR], folder)
        return is_there and AutoImageProcessor.from_pretrained(folder, backend="pil").to_dict() == processor.to_dict()

    if not any(_succeeds(write, origin) for origin in origins):
        processor.save_pretrained(folder)


def save_processor(template: Any, origins: Sequence[ModelSettings], folder: Path) -> None:
    """Copies the files of the processors for pictures, video and sound. `template` is the trained chat template."""
    if not (origin := _copy_kind(_PROCESSORS, origins, folder)) or not (folder / _OLD_TEMPLATE).exists():
        return
    stored, own = _read(folder / _OLD_TEMPLATE), _own_file(origin, _TEMPLATE)
    untrained = own.read_text(encoding="utf-8") if own else (read_json(origin, _SETTINGS) or {}).get("chat_template")
    if isinstance(template, str) and template not in (untrained, stored.get("chat_template")):
        _write(folder / _OLD_TEMPLATE, stored | {"chat_template": template})


def save_licences(origins: Sequence[ModelSettings], folder: Path) -> None:
    _copy_kind(_LICENCES, origins, folder)


def _copy_kind(kind: re.Pattern[str], origins: Sequence[ModelSettings], folder: Path) -> ModelSettings | None:
    """Copies the files of a kind from the first origin that has any, and returns that."""
    return next((each for each in origins if _copy(each, filter(kind.fullmatch, list_files(each)), folder)), None)


def save_tokenizer(tokenizer: Any, origins: Sequence[ModelSettings], folder: Path) -> None:
    """Saves the tokenizer. The model's config must be in the folder already, since it helps choose the class."""
    others = (name for origin in origins for name in list_files(origin) if _VOCABULARIES.fullmatch(name))
    names = sorted({*_TOKENIZER_FILES, *tokenizer.vocab_files_names.values(), *others})
    wanted = _tokenizer_values(tokenizer)

    def write(origin: ModelSettings) -> bool:
        def load() -> Json:
            return _tokenizer_values(AutoTokenizer.from_pretrained(folder, trust_remote_code=origin.trust_remote_code))

        if not _copy(origin, names, folder):
            return False
        if not (folder / _DEFINITION).exists():
            tokenizer.backend_tokenizer.save(str(folder / _DEFINITION))
        if not (folder / _CONFIG).exists() and "tokenizer_class" not in _read(folder / _SETTINGS):
            _name_class(tokenizer, folder)
        if (own := load()) == wanted:
            return True
        if own["model"]["vocab"] != wanted["model"]["vocab"]:  # the run had another tokenizer
            return False
        _patch_tokenizer(tokenizer, own, wanted, folder)
        if own | {"settings": wanted["settings"]} == wanted or load() == wanted:  # a large vocabulary loads slowly
            return True
        _name_class(tokenizer, folder)  # the base's config chose another class than these files name
        return load() == wanted

    # transformers alone knows which files a tokenizer's own code is in.
    for origin in () if tokenizer._auto_class else origins:
        if _succeeds(write, origin):
            return
        for name in (*names, _TEMPLATES):
            files.remove(folder / name)
    tokenizer.save_pretrained(folder)


def _tokenizer_values(tokenizer: Any) -> Json:
    """Returns all that decides the tokens, and the settings that are saved beside that."""
    definition = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}  # of one call
    settings = {name: getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS}
    return definition | {
        "settings": settings,
        "special": tokenizer.special_tokens_map,
        "template": tokenizer.chat_template,
    }


def _patch_tokenizer(tokenizer: Any, own: Json, wanted: Json, folder: Path) -> None:
    def changed(part: str) -> Json:
        return {key: value for key, value in wanted[part].items() if own[part].get(key) != value}

    settings = _read(folder / _SETTINGS) | changed("settings") | changed("special")
    if changed("special") and (folder / _SPECIAL).exists():
        _write(folder / _SPECIAL, _read(folder / _SPECIAL) | changed("special"))
    if added := [token for token in wanted["added_tokens"] if token not in own["added_tokens"]]:
        _write(folder / _DEFINITION, _read(folder / _DEFINITION) | {"added_tokens": wanted["added_tokens"]})
        for token in added if "added_tokens_decoder" in settings else ():
            settings["added_tokens_decoder"][str(token["id"])] = {key: token[key] for key in token if key != "id"}
        if (folder / _ADDED).exists():
            _write(folder / _ADDED, _read(folder / _ADDED) | {token["content"]: token["id"] for token in added})
    if own["template"] != wanted["template"]:
        was_in_settings = settings.pop("chat_template", None)  # where some programs still look for it
        (folder / _TEMPLATE).unlink(missing_ok=True)
        tokenizer.save_chat_templates(folder, {}, None, save_jinja_files=True)
        if was_in_settings:
            tokenizer.save_chat_templates(folder, settings, None, save_jinja_files=False)
    _write(folder / _SETTINGS, settings)


def _name_class(tokenizer: Any, folder: Path) -> None:
    name = type(tokenizer).__name__.replace("TokenizersBackend", "PreTrainedTokenizerFast")  # known to every version
    _write(folder / _SETTINGS, _read(folder / _SETTINGS) | {"tokenizer_class": name})


def _succeeds(write: Callable[[ModelSettings], bool], origin: ModelSettings) -> bool:
    try:
        return write(origin)
    except Exception as error:  # tokenizers raises no narrower type
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        return False


def _own_file(origin: ModelSettings, name: str) -> Path | None:
    """Finds a model's file. It asks the Hub only what the cache doesn't know, so that a checkpoint needn't wait."""
    if Path(origin.name).is_absolute() or Path(origin.name).exists():
        return path if (path := Path(origin.name, name)).is_file() else None
    try:
        cached = try_to_load_from_cache(origin.name, name, revision=origin.revision)
    except ValueError:  # not a Hub id
        return None
    return find_file(origin, name) if cached is None else Path(cached) if isinstance(cached, str) else None


def _copy(origin: ModelSettings, names: Iterable[str], folder: Path) -> bool:
    """Copies the named files that the origin has, and returns whether there were any."""
    return bool([shutil.copyfile(path, folder / name) for name in names if (path := _own_file(origin, name))])


def _read(path: Path) -> Json:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write(path: Path, values: Json) -> None:
    path.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
