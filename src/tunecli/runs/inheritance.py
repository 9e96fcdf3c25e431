"""Applies `adapter.from`: a continued adapter brings its settings with it."""

import filecmp
from pathlib import Path
from typing import Any

from tunecli.config import Config
from tunecli.errors import UserError
from tunecli.runs.folder import RunFolder
from tunecli.runs.record import has_same_weights


def inherit_adapter(config: Config) -> Config:
    """Returns the config with the type, shape and added tokens of the adapter that it continues."""
    adapter = config.adapter
    if adapter.start is None:
        return config
    folder, place = _start_folder(config, Path(adapter.start)), config.where("adapter", "from")
    inherited: dict[str, Any] = {"adapter.start": str(folder.path.absolute())}
    saved = folder.read_adapter_config()
    if saved.get("peft_type") != "LORA":
        raise UserError(f"{place}: {folder.path} is a {saved.get('peft_type')} adapter; only LoRA and DoRA continue.")
    if _are_different_models(its_base := saved.get("base_model_name_or_path") or "", config.model.name):
        raise UserError(
            f"{place}: the adapter in {folder.path} was made for another base, {its_base}, and model.name is "
            f"{config.model.name}. If they are the same model, change base_model_name_or_path in the adapter's config."
        )
    targets = saved.get("target_modules") or saved.get("target_parameters") or []
    shape: dict[str, Any] = {
        "rank": saved.get("r", 8),
        "alpha": saved.get("lora_alpha", 8),
        "targets": [targets] if isinstance(targets, str) else sorted(targets),
        "experts": any(not name.endswith(".weight") for name in saved.get("target_parameters") or []),
        "ranks": saved.get("rank_pattern") or {},
        "rslora": bool(saved.get("use_rslora")),
        "full_modules": sorted(saved.get("modules_to_save") or []),
    }
    defaults: dict[str, Any] = {"type": "dora" if saved.get("use_dora") else "lora"}
    if folder.is_run or folder.is_checkpoint:
        trained_on, earlier = folder.read_record().base_model, folder.read_config()
        is_same_place = Path(earlier.model.name).resolve() == Path(config.model.name).resolve()
        if is_same_place and has_same_weights(config.model.name, trained_on) is False:
            raise UserError(
                f"{place}: the weights in {config.model.name} have changed since {folder.path} was trained on them. "
                "Put the old ones back or, to go on, name a folder with a copy of the run's adapter_* files."
            )
        shape |= {"targets": earlier.adapter.targets, "full_modules": earlier.adapter.full_modules}
        if adapter.ranks and adapter.ranks == earlier.adapter.ranks:  # peft's pattern may spell them otherwise
            shape["ranks"] = adapter.ranks
        defaults = {"type": earlier.adapter.type, "bits": earlier.adapter.bits}
        # In the earlier order, which gave them their ids.
        inherited["model.add_tokens"] = list(dict.fromkeys([*earlier.model.add_tokens, *config.model.add_tokens]))
    given = adapter.model_fields_set
    for key, value in shape.items():
        # A default that a template spelled out is no choice of the user's.
        is_chosen = key in given and getattr(adapter, key) != type(adapter).model_fields[key].default
        if is_chosen and _unordered(getattr(adapter, key)) != _unordered(value):
            raise UserError(
                f"{config.where('adapter', key)}: adapter.{key} is {getattr(adapter, key)}, but the adapter in "
                f"{folder.path} has {value}. Remove the key: it is inherited."
            )
    values = shape | {key: value for key, value in defaults.items() if key not in given}
    config = config.with_values(inherited | {f"adapter.{key}": value for key, value in values.items()})
    adapter = config.adapter
    if adapter.init != "random":
        raise UserError(f"{config.where('adapter', 'init')}: a continued adapter has its start. Remove adapter.init.")
    if adapter.uses_dora != bool(saved.get("use_dora")) or (adapter.type == "head") != (defaults["type"] == "head"):
        raise UserError(
            f"{config.where('adapter', 'type')}: adapter.type is {adapter.type}, but the adapter in {folder.path} is "
            f"{defaults['type']}. Remove the key: it is inherited."
        )
    return config


def _start_folder(config: Config, path: Path) -> RunFolder:
    folder, place = RunFolder(path), config.where("adapter", "from")
    if folder.has_model and not folder.has_adapter:
        raise UserError(f"{place}: {path} holds a whole model, not an adapter. Name it in model.name instead.")
    if not folder.has_adapter:
        raise UserError(f"{place}: there is no adapter in {path}. Name a finished run or a PEFT adapter's folder.")
    if path.resolve() == Path(config.output).resolve():
        raise UserError(f"{place}: a run can't replace the adapter that it continues. Set another `output`.")
    return folder


def _are_different_models(first: str, second: str) -> bool:
    """Tells whether two names surely differ. A folder may copy a Hub model or one that is gone; shapes decide then."""
    folders = [Path(name) for name in (first, second)]
    if all(folder.is_dir() for folder in folders):
        ours, theirs = (sorted(folder.glob("*.safetensors")) for folder in folders)
        return len(ours) == len(theirs) and not all(map(filecmp.cmp, ours, theirs))
    are_hub_ids = first and not any(folder.is_absolute() or folder.exists() for folder in folders)
    return bool(are_hub_ids) and folders[0].name.lower() != folders[1].name.lower()


def _unordered(value: Any) -> Any:
    return sorted(value) if isinstance(value, list) else value
