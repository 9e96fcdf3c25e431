"""Finds a model's files, in a folder or on the Hub, and explains why they can't be had."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from huggingface_hub import errors as hub
from huggingface_hub import model_info, try_to_load_from_cache
from transformers.utils import (
    IMAGE_PROCESSOR_NAME,
    LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE,
    PROCESSOR_NAME,
    VIDEO_PROCESSOR_NAME,
    cached_file,
)

from tunecli.config.schema import ModelSettings
from tunecli.errors import UserError, first_line


def find_file(model: ModelSettings, name: str) -> Path | None:
    try:
        return Path(cached_file(model.name, name, revision=model.revision))
    except (OSError, TypeError):
        return None


def list_files(model: ModelSettings) -> list[str]:
    """Returns the names of the files at the top of a model's folder or repository, as far as they can be had."""
    if (folder := Path(model.name)).is_absolute() or folder.exists():
        return sorted(path.name for path in folder.glob("*"))
    return _hub_files(model.name, model.revision)


@cache  # so that a checkpoint needn't wait for the Hub
def _hub_files(name: str, revision: str | None) -> list[str]:
    names = set()
    with suppress(ValueError):  # not a Hub id
        if isinstance(config := try_to_load_from_cache(name, "config.json", revision=revision), str):
            names |= {path.name for path in Path(config).parent.iterdir()}
    try:
        names |= {file.rfilename for file in model_info(name, revision=revision, timeout=10).siblings or ()}
    except hub.HfHubHTTPError:  # a mirror may serve files without listing them
        names |= {IMAGE_PROCESSOR_NAME, PROCESSOR_NAME, VIDEO_PROCESSOR_NAME, LEGACY_PROCESSOR_CHAT_TEMPLATE_FILE}
    except Exception:  # offline; the HTTP library's errors have no narrower type in common
        pass
    return sorted(name for name in names if "/" not in name)


def read_json(model: ModelSettings, name: str) -> Any:
    """Reads one of the model's JSON files, or returns None if it has no such file."""
    path = find_file(model, name)
    try:
        return json.loads(path.read_bytes()) if path else None
    except ValueError as error:
        raise UserError(f"{name} of {model.name} is damaged ({first_line(error)}); fetch it again.") from error


@contextmanager
def explain_hub_errors(name: str, what: str) -> Iterator[None]:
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


def hub_options(settings: ModelSettings) -> dict[str, Any]:
    return {"revision": settings.revision, "trust_remote_code": settings.trust_remote_code}
