"""Uploads a model to the Hub: what it takes to use it, and nothing of the rows or the machine that trained it."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub import errors as hub
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tunecli.config.schema import ModelSettings
from tunecli.errors import TunecliError, UserError, first_line
from tunecli.events import Events
from tunecli.export.card import published_card, short_card
from tunecli.export.outputs import MANIFEST
from tunecli.inference.trained import TrainedModel
from tunecli.methods.rewards import BUILT_IN as BUILT_IN_REWARDS
from tunecli.runs.folder import RunFolder
from tunecli.runs.record import ModelDescription
from tunecli.runs.targets import Target, data_sources, model_paths
from tunecli.tasks.loading import open_model
from tunecli.tasks.registry import TASK_FILE
from tunecli.terminal import plural

_CARD, _RECORD, _CONFIG, _ADAPTER = "README.md", "run.json", "config.yaml", "adapter_config.json"
_NESTED = r"\d+_(Pooling|Dense)/(config\.json|model\.safetensors)|additional_chat_templates/[^/]+\.jinja"
# What transformers, peft, sentence-transformers or tunecli would read, if an earlier upload left it.
_LOADED = re.compile(
    r"(adapter_|pytorch_)?model[^/]*\.(safetensors|bin)(\.index\.json)?|consolidated[^/]*\.safetensors"
    r"|(\w+_)?config(_sentence_transformers)?\.json|(special_tokens_map|added_tokens|modules|task|run|tekken)\.json"
    r"|(tokenizer|vocab|merges|chat_template)\.(json|txt|jinja)|[^/]+\.(model|tiktoken)"
    rf"|config\.yaml|metrics\.jsonl|tunecli-merge\.json|start/adapter_[^/]+|{_NESTED}"
)
# Of run.json, beside the model's description. Its free text, such as `warnings` and `error`, may quote rows.
_RECORD_KEYS = {
    *("format_version", "status", "steps", "total_steps", "best_step", "examples", "tokens"),
    *("eval_before", "eval_after", "data_fingerprints", "tokenization", "versions"),
}
_PATH = re.compile(r"(file:|~[\w.-]*|\.\.?|[A-Za-z]:)?[/\\]+[^/\\\n][^\n]*")
# These hold text that the model reads or writes, which has to stay even where it looks like a path.
_TEXT_KEYS = re.compile(r"id2label|labels|system|prompts|columns|pattern|\w*_tokens?(_decoder)?|\w+_template(_kwargs)?")


def run_push(target: Target, repo: str, events: Events, *, public: bool) -> dict[str, Any]:
    try:
        validate_repo_id(repo)
    except hub.HFValidationError as error:
        raise UserError(f"Write the repository as OWNER/NAME, such as my-name/tickets. {first_line(error)}") from None
    files = _collect_files(target, repo.rpartition("/")[2], events)
    if not get_token():
        raise UserError("Pushing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")

    api = HfApi()
    with _explain_errors(repo, api.endpoint, UserError):
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id  # with its owner
        found = api.model_info(repo)
    if not (public or found.private):
        raise UserError(f"{repo} already exists, and is public. Pass --public to push there, or choose another name.")
    if public and found.private:
        events.warn(
            f"{repo} was private and stays so, since its earlier commits would become public too. To publish it, "
            f"change its visibility at {api.endpoint}/{repo}/settings."
        )
    others = sorted({file.rfilename for file in found.siblings or ()} - files.keys())
    stale = list(filter(_LOADED.fullmatch, others))
    if weights := [name for name in others if name not in stale and name.endswith((".safetensors", ".gguf", ".onnx"))]:
        events.warn(f"{repo} keeps {plural(len(weights), 'other file')} of weights, such as {weights[0]}.")

    events.say(f"Uploading {plural(len(files), 'file')} to {repo}.")
    with _explain_errors(repo, api.endpoint, TunecliError):
        added = [CommitOperationAdd(name, content) for name, content in files.items()]
        # One commit, so that the repository never holds parts of two models.
        operations: list[Any] = [*added, *map(CommitOperationDelete, stale)]
        commit = api.create_commit(repo, operations, commit_message="Upload with tunecli")
    return {
        "repo": repo,
        "url": f"{api.endpoint}/{repo}",
        "private": bool(found.private),
        "commit": commit.oid,
        "files": sorted(files),
        "removed": stale,
    }


@contextmanager
def _explain_errors(repo: str, endpoint: str, kind: type[TunecliError]) -> Iterator[None]:
    """Turns the client's errors into a message. `kind` is for those that another token wouldn't mend."""
    try:
        yield
    except Exception as error:  # those of HTTP, LFS and Xet have no narrower type in common
        cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error  # LFS wraps them
        if isinstance(cause, hub.OfflineModeIsEnabled):
            raise UserError("The Hub can't be reached while HF_HUB_OFFLINE is set. Unset it.") from error
        if isinstance(cause, ValueError) and not isinstance(cause, hub.HfHubHTTPError):  # such as the card's metadata
            raise UserError(f"The Hub refused the push to {repo}: {' '.join(str(cause).split())}") from error
        if not isinstance(cause, hub.HfHubHTTPError):
            raise kind(f"The Hub at {endpoint} can't be reached ({first_line(cause)}). Check the network.") from error
        status = cause.response.status_code
        answer = f"{status}, {cause.server_message or cause.response.reason_phrase}"
        if status == 401:
            raise UserError(f"The Hub doesn't accept your token ({answer}). Run `hf auth login` again.") from error
        if status in (403, 404):
            advice = "Check the owner's name, and that your token has write access."
            raise UserError(f"You may not write to {repo} ({answer}). {advice}") from error
        raise kind(f"The Hub refused the push to {repo} ({answer}).") from error


def _collect_files(target: Target, name: str, events: Events) -> dict[str, Path | bytes]:
    """Returns each file to upload by its name: its path, or the content that goes in its place."""
    folder = RunFolder(target.name)
    files: dict[str, Path | bytes] = dict(_model_files(target, folder))
    generates = TASK_FILE not in files
    description = _describe(target, generates, events)
    base = description.base_model.get("name") or ""
    has_local_base = _is_path(base)
    if target.adapter and has_local_base:
        events.warn(
            f"The base is the local folder {base}, which others can't get, and the adapter is of no use without it. "
            f"Push the result of `tunecli merge-adapter` or, if the base is on the Hub, set model.name in "
            f"{folder.path / _CONFIG} to its id."
        )
    for file in [file for file in files if re.fullmatch(r"[\w/]*config\w*\.json", file)]:
        stored = _read_json(folder.path / file)
        values = stored | {"base_model_name_or_path": base} if file == _ADAPTER else stored
        if (cleaned := _without_paths(values)) != stored:
            files[file] = _json(cleaned)
    files[_CARD] = _card(target, name, description, generates).encode()

    described = _without_paths(description.model_dump(mode="json"))
    listed = sorted({file.partition("/")[0] for file in files})
    if target.record:
        files[_CONFIG] = yaml.safe_dump(_settings(folder, name), sort_keys=False, allow_unicode=True).encode()
    # Commands open a run's base. A whole model whose base others lack goes as a merge does, which needs none.
    if target.record and (target.adapter or not has_local_base):
        record = json.loads(target.record.model_dump_json(include=_RECORD_KEYS))
        files[_RECORD] = _json(record | described | {"output": name, "files": listed})
    else:
        files[MANIFEST] = _json({"files": listed, "description": described})
    return files


def _model_files(target: Target, folder: RunFolder) -> Iterator[tuple[str, Path]]:
    """Yields the model's own files, by the list that tunecli made as it wrote them."""
    if folder.is_checkpoint:
        raise UserError(f"{folder.path} is a checkpoint. Push its finished run, or merge it and push that.")
    if target.record and target.record.status != "finished":
        status = target.record.status
        raise UserError(f"The run in {folder.path} has the status '{status}'. Finish it with `tunecli train --resume`.")
    if not (target.record or (folder.path / MANIFEST).is_file()):
        raise UserError(f"{folder.path} is neither a run nor a folder that `tunecli merge-adapter` wrote.")
    names = target.record.files if target.record else _read_json(folder.path / MANIFEST).get("files")
    if not names:
        raise UserError(f"{folder.path} is damaged: {_RECORD if target.record else MANIFEST} lists no files.")
    present = {path.name: path for path in folder.path.iterdir()}
    for name in sorted(set(names) - {_CARD, "start"}):
        if name not in present:
            raise UserError(f"{folder.path / name} is missing, and is a part of the model. Put it back.")
        if present[name].is_dir():
            inside = {f"{name}/{path.name}": path for path in present[name].iterdir()}
            yield from ((file, path) for file, path in inside.items() if re.fullmatch(_NESTED, file))
        else:
            yield name, present[name]


def _describe(target: Target, generates: bool, events: Events) -> ModelDescription:
    description = target.description
    if target.record:
        if generates and not description.prompts:  # the first release left them to the rows and the warnings
            description = TrainedModel(target).base.complete_description(target)
        base = description.base_model | {"name": target.config.model.name}
        description = description.model_copy(update={"base_model": base})
    if description.system and not target.config.data.system:
        events.say("The system prompt is uploaded too, since the model was trained with it.")
    if generates and description.labels:
        events.say("The labels are answers from the rows, and are left out. A download can't use --only-labels.")
        return description.model_copy(update={"labels": None})
    return description


def _settings(folder: RunFolder, name: str) -> dict[str, Any]:
    """Returns the run's config, less what only this machine has. Options for the user's own code may be secrets."""
    config = folder.read_config()
    callbacks = [config.early_stopping] if config.early_stopping else []
    changes = {"model.chat_template": None, "adapter.start": None, "callbacks": callbacks, "output": name}
    values = config.with_values(changes).to_dict()
    rewards = values["method"].get("rewards")
    for reward in rewards if isinstance(rewards, list) else ():
        if isinstance(reward, dict) and reward.get("name") not in BUILT_IN_REWARDS:
            for key in reward.keys() - {"name", "model", "weight"}:
                del reward[key]
    return _without_paths(values)


def _card(target: Target, name: str, description: ModelDescription, generates: bool) -> str:
    """Returns the folder's card, with the user's edits such as a licence, or else a short new one."""
    path = Path(target.name, _CARD)
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
    if not (text.startswith("---") or (text and target.record)):  # a merge's own README is only a line of advice
        usage = None
        with suppress(UserError):  # an adapter, or a model with its own code, can't be opened so
            usage = open_model(ModelSettings(name=str(path.parent.absolute()))).usage
        return short_card(name, description, usage)
    text = published_card(text, with_labels=not generates)
    config = RunFolder(target.name).read_config() if target.record else target.config
    places = [path.parent.absolute(), path.parent.resolve(), Path.home(), *model_paths(config), *data_sources(config)]
    own_words = text.replace(description.system or "", "")
    for place in map(Path, map(str, places)):
        if place.is_absolute() and len(place.parts) > 2 and str(place) in own_words:  # "/data" may be in any link
            raise UserError(f"{path} names the local path {place}. Remove it, and push again.")
    return text


def _without_paths(value: Any) -> Any:
    """Cuts each local path to `./` and its last name. A bare name would be taken for someone's id on the Hub."""
    if isinstance(value, Mapping):
        return {
            key: item if _TEXT_KEYS.fullmatch(key) else _without_paths(item)
            for key, item in value.items()
            # transformers finds these by itself, and they may be relative to a folder that nobody recorded.
            if key not in ("_name_or_path", "name_or_path") and not (key.endswith("_file") and _is_path(item))
        }
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return f"./{PureWindowsPath(value).name}" if _is_path(value) else value  # which splits at both kinds of slash


def _is_path(value: Any) -> bool:
    if not (isinstance(value, str) and value.strip("/")):
        return False
    return bool(_PATH.fullmatch(value)) or ("/" in value and os.path.exists(value))  # noqa: PTH110 (never raises)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def _json(values: Any) -> bytes:
    return (json.dumps(values, indent=2, ensure_ascii=False) + "\n").encode()
