"""`--resume`: finds the checkpoint to go on from, and checks that the config still describes the same run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tunecli.config import Config
from tunecli.data.dataset.splits import Splits
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.methods import create_method, method_settings
from tunecli.runs.checkpoint_files import SavedState
from tunecli.runs.folder import RunFolder
from tunecli.runs.record import RunRecord, has_same_weights
from tunecli.runs.rows import is_same_data

_AUTOMATIC = ("learning_rate", "precision", "micro_batch_tokens", "activation_checkpointing")
# These change what is learnt by rounding at most.
_MAY_CHANGE = {"callbacks", "output", "model.trust_remote_code", "train.picture_cache_gb"} | {
    f"train.{key}" for key in (*_AUTOMATIC[1:], "loss_scale", "fast", "device", "shard", "eval_every", "save_every")
}
# These may move, since the content that they name is compared.
_DATA_PATHS = {"data.train", "data.eval", "model.tokenizer", "model.chat_template"}


@dataclass(frozen=True)
class PreviousRun:
    record: RunRecord
    config: Mapping[str, Any]
    state: SavedState | None  # None if it has finished


def find_previous_run(folder: RunFolder, events: Events) -> PreviousRun | None:
    if not folder.is_run:
        return None
    if (record := folder.read_record()).status == "finished":
        return PreviousRun(record, _as_trained(folder.read_config().to_dict()), None)
    for step in reversed(folder.checkpoints.steps()):
        checkpoint = folder.checkpoints.at(step)
        if damage := checkpoint.damage():
            events.warn(f"The checkpoint {checkpoint.path} is damaged, and is passed over: {damage}.")
            continue
        state = checkpoint.read_state()
        return PreviousRun(state.record, _as_trained(state.config), state)
    events.say(f"{folder.path} has no checkpoint to resume from, so the run starts afresh.")
    return None


def _as_trained(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gives a run that predates `train.router_loss` the loss that it had. Later ones store a number."""
    is_stored = config["train"].get("router_loss", "auto") != "auto"
    return config if is_stored else {**config, "train": {**config["train"], "router_loss": 0.0}}


def automatic_keys(config: Config) -> list[str]:
    return [key for key in _AUTOMATIC if getattr(config.train, key) == "auto"]


def resolved_before(config: Config, previous: PreviousRun) -> dict[str, Any]:
    """Returns what `auto` gave the previous run, since free memory, the device and our defaults may differ now."""
    record, then = previous.record, previous.config
    keys = [key for key in automatic_keys(config) if key in record.automatic or key != "learning_rate"]
    keys += ["router_loss"] * (config.train.router_loss == "auto")
    values = {f"train.{key}": then["train"][key] for key in keys}
    if values.get("train.precision") == "int8":  # which `auto` never gives
        del values["train.precision"]
    system = then["data"].get("system")
    if record.predates_corrections and system and system.split() == (config.data.system or "").split():
        values["data.system"] = system  # that release changed some no-break spaces in it
    if config.model.name == then["model"]["name"] and config.model.revision in (None, record.base_model.get("asked")):
        values["model.revision"] = then["model"]["revision"]
    return values


def check_same_run(config: Config, splits: Splits, previous: PreviousRun) -> None:
    """Refuses to resume if the resolved `config`, the data or the base differ from the previous run's."""
    # Through the schema, so that a key from after that run was written has its default.
    stored = Config.model_validate(previous.config)
    if stored.method.name == config.method.name:
        stored = stored.with_values({"method": method_settings(stored, create_method(stored))})
    then, now = dict(_flat(stored.to_dict())), dict(_flat(config.to_dict()))
    ignored, changes = set(_MAY_CHANGE), []
    for name, label, rows in (("train", "training", splits.train), ("eval", "held-out", splits.held_out)):
        if not is_same_data(previous.record, name, rows):
            old, new = previous.record.data_fingerprints[name], splits.fingerprints()[name]
            changes.append(f"the {label} data: its tokens have changed (fingerprint {old}, now {new})")
    if not changes:
        ignored |= _DATA_PATHS
    if is_same_base := has_same_weights(config.model.name, previous.record.base_model):
        ignored.add("model.name")
    elif is_same_base is False:
        changes.append("the base model: its weights have changed")
    changes += [
        f"{key}: was {then.get(key)}, is now {now.get(key)}"
        for key in then | now
        if key not in ignored and then.get(key) != now.get(key)
    ]
    if changes:
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(
            f"The run in {config.output} can't be resumed, because these differ:{listed}\n"
            "Change them back, set another `output`, or start again with --overwrite in place of --resume."
        )


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
