"""`--resume`: the checkpoint to go on from, and whether the config still describes the same run."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunecli.config import Config
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.runs import RunFolder, RunRecord
from tunecli.runs.checkpoints import SavedState

_AUTOMATIC = ("learning_rate", "precision", "micro_batch_tokens", "activation_checkpointing")
# These change what is learnt by rounding at most.
_MAY_CHANGE = {"callbacks", "output", "model.trust_remote_code"} | {
    f"train.{key}" for key in (*_AUTOMATIC[1:], "loss_scale", "fast", "device", "shard", "eval_every", "save_every")
}
# These may move, since the content that they name is compared.
_DATA_PATHS = {"data.train", "data.eval", "model.tokenizer", "model.chat_template"}
_SAMPLED_BYTES, _SAMPLES = 2**12, 256


@dataclass(frozen=True)
class Earlier:
    """The run that the folder holds."""

    record: RunRecord
    config: Mapping[str, Any]
    state: SavedState | None  # None if it has finished


def find_earlier(folder: RunFolder, events: Events) -> Earlier | None:
    if not folder.is_run:
        return None
    if (record := folder.read_record()).status == "finished":
        return Earlier(record, folder.read_config().to_dict(), None)
    for step in reversed(folder.checkpoints.steps()):
        checkpoint = folder.checkpoints.at(step)
        if damage := checkpoint.damage():
            events.warn(f"The checkpoint {checkpoint.path} is damaged, and is passed over: {damage}.")
            continue
        state = checkpoint.read_state()
        return Earlier(state.record, state.config, state)
    events.say(f"{folder.path} has no checkpoint to resume from, so the run starts afresh.")
    return None


def automatic_keys(config: Config) -> list[str]:
    return [key for key in _AUTOMATIC if getattr(config.train, key) == "auto"]


def reuse_resolved(config: Config, earlier: Earlier) -> None:
    """What `auto` gave then, since free memory, the device and our defaults may differ now."""
    for key in automatic_keys(config):
        if key in earlier.record.automatic or key != "learning_rate":
            setattr(config.train, key, earlier.config["train"][key])
    model = earlier.config["model"]
    if config.model.name == model["name"] and config.model.revision in (None, earlier.record.base_model.get("asked")):
        config.model.revision = model["revision"]


def check_same_run(config: Config, record: RunRecord, earlier: Earlier) -> None:
    """`config` is resolved, and `record` is what a new run of it would start with."""
    # Through the schema, so that a key from after that run was written has its default.
    then, now = dict(_flat(Config.model_validate(earlier.config).to_dict())), dict(_flat(config.to_dict()))
    ignored, changes = set(_MAY_CHANGE), []
    for name, label in (("train", "training"), ("eval", "held-out")):
        old, new = earlier.record.data_fingerprints[name], record.data_fingerprints[name]
        if old != new:
            changes.append(f"the {label} data: its tokens have changed (fingerprint {old}, now {new})")
    if not changes:
        ignored |= _DATA_PATHS
    old, new = earlier.record.base_model.get("weights"), record.base_model.get("weights")
    if old and old == new:
        ignored.add("model.name")
    elif old and new:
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


def weights_fingerprint(model: str) -> str | None:
    """Of a folder's weights, from evenly spread samples, to be quick at any size. A Hub model has a revision."""
    paths = sorted(Path(model).glob("*.safetensors"))
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            size = path.stat().st_size
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLED_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLED_BYTES))
    return digest.hexdigest()[:16] if paths else None


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
