"""Translates a LLaMA-Factory config, with the entries of `dataset_info.json` that it names."""

import math
import os
from pathlib import Path

from tunecli.config.document import read_document
from tunecli.errors import UserError, suggest
from tunecli.starter.importing import objectives, sources, trainer
from tunecli.starter.importing.translation import Tool, Translation

_INFO = "dataset_info.json"
_STAGES = {"pt": "sft", "rm": "reward"}
_ROLES = {
    "query": "input",
    "response": "completion",
    "kto_tag": "label",
    **{role: role for role in ["prompt", "history", "messages", "system", "tools", "images", "chosen", "rejected"]},
}


def _method(t: Translation) -> tuple[str, str] | None:
    stage, loss = t.get("stage", str), t.get("pref_loss", str)
    if stage == "dpo" and loss in ("orpo", "simpo"):
        return loss, "stage pref_loss"
    return (_STAGES.get(stage, stage), "stage") if stage else None


def _translate(t: Translation) -> None:
    trainer.translate_model(t)
    if tokens := [token for key in ("add_tokens", "add_special_tokens") for token in t.get(key, list, [])]:
        t.set("model.add_tokens", tokens, "add_tokens add_special_tokens")
    if t.get("enable_thinking", bool) is False:
        t.set("model.chat_template_kwargs", {"enable_thinking": False}, "enable_thinking")
    if (pixels := t.get("image_max_pixels", int, 0)) > 0 and t.method != "reward":
        t.set("model.max_image_size", math.isqrt(pixels), "image_max_pixels", "the side of a square of that area")
    objectives.translate_method(t)
    options = "beta loss_type rpo_alpha label_smoothing simpo_gamma desirable_weight undesirable_weight"
    t.skip(options, f"no effect with {t.method}")
    _adapter(t)
    _data(t)
    trainer.translate_training(t)
    if t.get("disable_shuffling", bool):
        t.set("train.shuffle", False, "disable_shuffling")
    if t.get("disable_gradient_checkpointing", bool):
        t.set("train.activation_checkpointing", False, "disable_gradient_checkpointing")
    trainer.translate_callbacks(t)


def _adapter(t: Translation) -> None:
    kind, bits = t.get("finetuning_type", str, "lora"), t.get("quantization_bit", int)
    is_lora = kind not in ("full", "freeze")
    if kind not in ("lora", "full"):
        t.refuse("finetuning_type", f"tunecli has no {kind}, so {'LoRA is used' if is_lora else 'all is trained'}")
    if bits and not (is_lora and bits in (4, 8)):
        bits = 4 if bits < 8 and is_lora else None
        t.refuse("quantization_bit", "tunecli quantises to 4 or 8 bits, and only under an adapter")
    start = "adapter_name_or_path"
    if len(t.get(start, list, [])) > 1 or t.get("create_new_adapter", bool) or not is_lora:
        t.refuse(start, "merge it first with `tunecli merge`, and name the result as the model")
        start = ""
    t.defaults["lora_alpha"] = 2 * t.get("lora_r", int)
    trainer.translate_adapter(t, is_lora, bits, "finetuning_type quantization_bit", start)
    if is_lora and t.get("pissa_init", bool):
        t.set("adapter.init", "pissa", "pissa_init")
    if t.keys(keys := "freeze_vision_tower freeze_multi_modal_projector"):
        tower, projector = (t.get(key, bool, True) for key in keys.split())
        note = "which trains the projector too" if projector and not tower else ""
        t.set("adapter.vision", "tower" if not tower else "frozen" if projector else "projector", keys, note)


def _data(t: Translation) -> None:
    folder = t.get("dataset_dir", str, "data")
    # It is run from its own root, which its configs lie below.
    places = [Path(folder), *(above / folder for above in t.source.absolute().parents), t.source.parent]
    info = next((place / _INFO for place in places if os.path.isfile(place / _INFO)), None)  # noqa: PTH113 (never raises)
    if folder == "ONLINE" or info is None:
        train, held_out = (_unlisted(t, key, folder) for key in ("dataset", "eval_dataset"))
    else:
        train, held_out = (_listed(t, key, info) for key in ("dataset", "eval_dataset"))
    if most := t.get("max_samples", int):
        for each in train:
            each.limit, each.limit_keys = min(most, each.limit or most), f"max_samples {each.limit_keys}"
    sources.translate_data(t, train, held_out, "val_size")
    t.copy("default_system", "data.system", str)
    sources.translate_length(t)
    if t.get("stage", str) == "pt":
        t.set("data.overlong", "split", "stage")


def _unlisted(t: Translation, key: str, folder: str) -> list[sources.DataSet]:
    names = t.get(key, list, [])
    if folder != "ONLINE":
        t.refuse(key, f"{folder}/{_INFO} wasn't found, so the files' names are guesses, and no columns are named")
        names = [t.path(f"{folder}/{name}.json") for name in names]
    return [sources.DataSet([name], f"{key} dataset_dir") for name in names]


def _listed(t: Translation, key: str, info: Path) -> list[sources.DataSet]:
    if not (names := t.get(key, list)):
        return []
    entries, origins = read_document(info)
    if not isinstance(entries, dict):
        raise UserError(f"{info} must hold an object, with an entry for each data set.")
    data_sets = []
    for name in names:
        if not isinstance(entries.get(name), dict):
            raise t.error(key, f"{info} has no data set '{name}'. {suggest(name, list(entries)[:500])}")
        at, place = "dataset_info." + "_".join(name.split()), origins.of((name,))
        t.open(at, entries[name], place)
        t.open(f"{at}.columns", place=place)
        data_set = sources.DataSet([], f"{key} dataset_dir")
        if t.keys(f"{at}.hf_hub_url"):
            data_set = sources.read_data_set(t, f"{at}.hf_hub_url", f"{at}.subset", f"{at}.split")
            data_set.keys = f"{key} dataset_dir {data_set.keys}"
            t.skip(f"{at}.ms_hub_url {at}.om_hub_url {at}.file_name", "the Hub's copy is read")
        elif file := t.get(f"{at}.file_name", str):
            data_set = sources.DataSet([t.path(str(info.parent / file))], f"{key} dataset_dir {at}.file_name")
        else:
            raise UserError(f"{place}: tunecli reads files and the Hub. Give '{name}' a file_name or an hf_hub_url.")
        if count := t.get(f"{at}.num_samples", int):
            data_set.limit, data_set.limit_keys = count, f"{at}.num_samples"
        roles = {"prompt": "text"} if t.get("stage", str) == "pt" else dict(_ROLES)
        if t.method != "kto":
            roles.pop("kto_tag", None)
        sources.read_columns(t, data_set, {f"{at}.columns.{theirs}": role for theirs, role in roles.items()})
        data_sets.append(data_set)
    return data_sets


LLAMA_FACTORY = Tool(
    "LLaMA-Factory",
    _method,
    _translate,
    spellings={
        "add_special_tokens": "add_special_tokens new_special_tokens",
        "lora_r": "lora_rank",
        "lora_target_modules": "lora_target",
        "lora_modules_to_save": "additional_target",
        "max_length": "cutoff_len",
        "packing": "neat_packing packing",
        "num_processes": "ray_num_workers",
        "bf16": "pure_bf16 bf16",
        "eval_strategy": "eval_strategy evaluation_strategy",
        "early_stopping_patience": "early_stopping_steps",
        "beta": "pref_beta dpo_beta orpo_beta",
        "loss_type": "pref_loss dpo_loss",
        "rpo_alpha": "pref_ftx dpo_ftx",
        "label_smoothing": "dpo_label_smoothing",
        "desirable_weight": "kto_chosen_weight",
        "undesirable_weight": "kto_rejected_weight",
        "router_aux_loss_coef": "moe_aux_loss_coef",
    },
    defaults={**trainer.DEFAULTS, "lora_r": 8, "lora_target_modules": ["all"], "max_length": 2048},
    not_needed={
        **trainer.NOT_NEEDED,
        trainer.OWN_TEMPLATE: "template",
        "the shape is recognised, as are the usual names of roles and of a turn's keys": "formatting ranking tags",
        "these steer LLaMA-Factory itself": "cache_dir tokenized_path use_fast_tokenizer resize_vocab pissa_* *_sha1",
    },
    fixed={
        **trainer.FIXED,
        "train_on_prompt": False,
        "mask_history": False,
        "mix_strategy": "concat",
        "enable_thinking": True,
        "quantization_method": ("bnb", "bitsandbytes"),
        "quantization_type": "nf4",
        "double_quantization": True,
    },
)
