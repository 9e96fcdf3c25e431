"""Translates an Axolotl config."""

import re
from typing import Any

from tunecli.starter.importing import objectives, sources, trainer
from tunecli.starter.importing.translation import Tool, Translation

# Its built-in ways to read a row, whose shapes tunecli recognises. Any other is the user's own Python.
_SHAPES = re.compile(
    r"alpaca|completion|pretrain|sharegpt|(orpo\.|bradley_terry\.|axolotl\.integrations\.kd\.)?chat_template(\.\w+)?"
    r"|(chatml|llama3|zephyr|user_defined|passthrough|bradley_terry)\.\w+"
)
_ROLES = {
    "field": "text",
    "text_column": "text",
    "field_instruction": "prompt",
    "field_output": "completion",
    **{f"field_{role}": role for role in ("messages", "prompt", "input", "completion", "chosen", "rejected")},
    **{f"field_{role}": role for role in ("label", "system", "tools")},
}
_OVERLONG = {"drop": "drop", "truncate": "truncate", "raise": "error"}
_TRACKERS = {
    "wandb": {"wandb_project": "project", "wandb_entity": "entity"},
    "mlflow": {"mlflow_tracking_uri": "uri", "mlflow_experiment_name": "experiment"},
    "tensorboard": {},
}
_IN_TRL = (
    "max_completion_length num_generations reward_funcs reward_weights scale_rewards mask_truncated_completions "
    "num_iterations epsilon epsilon_high generation_batch_size"
)
_PLUG_INS = re.compile(r"axolotl\.integrations\.(liger|cut_cross_entropy|kd)\..*")


def _method(t: Translation) -> tuple[str, str] | None:
    if name := t.get("rl", str):
        return "dpo" if name == "ipo" else name, "rl"
    flags = {"process_reward_model": "process reward", "reward_model": "reward", "kd_trainer": "distill"}
    return next(((method, key) for key, method in flags.items() if t.get(key, bool)), None)


def _translate(t: Translation) -> None:
    t.open("trl")
    t.open("special_tokens")
    trainer.translate_model(t)
    if tokenizer := t.get("tokenizer_config", str):
        t.set("model.tokenizer", t.path(tokenizer), "tokenizer_config")
    t.copy("tokens", "model.add_tokens", list)
    t.refuse("special_tokens.eos_token special_tokens.bos_token", "the tokenizer's own are kept; see model.add_tokens")
    if all(map(_PLUG_INS.fullmatch, t.get("plugins", list, []))):
        t.skip("plugins", "tunecli has these built in")
    if t.get("rl", str) == "ipo":
        t.defaults["loss_type"] = ["ipo"]
    objectives.translate_method(t)
    _adapter(t)
    _data(t)
    trainer.translate_training(t)
    if t.get("curriculum_sampling", bool):
        t.set("train.shuffle", False, "curriculum_sampling")
    if t.get("evals_per_epoch", int, 1) == 1:
        t.skip("evals_per_epoch", "tunecli evaluates before training and after each epoch")
    elif not t.is_settled("evals_per_epoch"):
        t.refuse("evals_per_epoch", "tunecli evaluates once an epoch; train.eval_every takes a count of steps")
    _callbacks(t)


def _adapter(t: Translation) -> None:
    kind = t.get("adapter", str)
    if kind not in (None, "lora", "qlora"):
        t.refuse("adapter", f"tunecli has no {kind}, so LoRA is used")
    bits = trainer.bits_to_load(t) or (4 if kind == "qlora" else None)
    if bits and not kind:
        t.refuse(f"load_in_{bits}bit", "a quantised model needs an adapter, and the file has none")
    trainer.translate_adapter(t, bool(kind), bits, "adapter load_in_4bit load_in_8bit", "lora_model_dir")
    if kind and t.get("peft_init_lora_weights", str, "").startswith("pissa"):
        t.set("adapter.init", "pissa", "peft_init_lora_weights")


def _data(t: Translation) -> None:
    is_text = bool(t.keys("pretraining_dataset"))
    train, held_out = list[sources.DataSet](), list[sources.DataSet]()
    if isinstance(t.values.get("pretraining_dataset"), str):
        train.append(sources.read_data_set(t, "pretraining_dataset", "", ""))
    for name, data_sets in (("datasets", train), ("pretraining_dataset", train), ("test_datasets", held_out)):
        for key in t.open(name):
            t.open(key)
            data_set = sources.read_data_set(t, f"{key}.path", f"{key}.name", f"{key}.split", f"{key}.data_files")
            t.open(f"{key}.type")
            if _SHAPES.fullmatch(shape := t.get(f"{key}.type", str, "")):
                t.skip(f"{key}.type", "the shape is recognised, and a prompt is written in the model's chat template")
            else:
                t.refuse(f"{key}.type", "rows are read as they are; name their columns in data.columns")
            is_text |= shape == "completion"
            roles = {f"{at}.{field}": role for at in (key, f"{key}.type") for field, role in _ROLES.items()}
            sources.read_columns(t, data_set, roles)
            t.copy(f"{key}.type.system_prompt", "data.system", str)
            for turns in (f"{key}.message_property_mappings", f"{key}.roles"):
                t.skip(turns, "the usual names of roles and of a turn's keys are recognised")
            data_sets.append(data_set)
    sources.translate_data(t, train, held_out, "val_set_size")
    t.copy("default_system_message", "data.system", str)
    sources.translate_length(t)
    if overlong := _OVERLONG.get(t.get("excess_length_strategy", str, "drop")):
        # Its plain texts are cut into parts before any row is found too long.
        t.set("data.overlong", "split" if is_text else overlong, "excess_length_strategy")


def _callbacks(t: Translation) -> None:
    trackers: dict[str, dict[str, Any]] = {}
    keys = []
    for name, options in _TRACKERS.items():
        given = {ours: t.get(key, str) for key, ours in options.items() if t.keys(key)}
        mode = t.get(f"{name}_mode", str)
        if mode != "disabled" and (t.get(f"use_{name}", bool) or given.keys() - {"entity"}):
            trackers[name] = given | ({"online": True} if mode == "online" else {})
            keys += [f"use_{name}", f"{name}_mode", *options]
    trainer.translate_callbacks(t, trackers, " ".join(keys))
    t.skip("wandb_mode wandb_project wandb_entity", "wandb is off")


AXOLOTL = Tool(
    "Axolotl",
    _method,
    _translate,
    spellings={
        "model_name_or_path": "base_model",
        "model_revision": "revision_of_model model_revision",
        "chat_template_path": "chat_template_jinja",
        "chat_template_kwargs": "chat_template_kwargs trl.chat_template_kwargs",
        "use_dora": "peft_use_dora",
        "use_rslora": "peft_use_rslora",
        "max_length": "sequence_len",
        "max_prompt_length": "max_prompt_len",
        "packing": "sample_packing",
        "num_train_epochs": "num_epochs",
        "per_device_train_batch_size": "micro_batch_size",
        "total_batch_size": "batch_size",
        "num_processes": "world_size ray_num_workers",
        "optim": "optimizer",
        "lr_scheduler_type": "lr_scheduler",
        "eval_strategy": "eval_strategy evaluation_strategy",
        "bf16": "bf16 bfloat16",
        "fp16": "fp16 float16",
        "beta": "trl.beta rl_beta dpo_beta orpo_alpha kd_beta",
        "loss_type": "trl.loss_type dpo_loss_type",
        "loss_weights": "dpo_loss_weights",
        "label_smoothing": "dpo_label_smoothing",
        "desirable_weight": "kto_desirable_weight",
        "undesirable_weight": "kto_undesirable_weight",
        "temperature": "trl.temperature kd_temperature",
        **{name: f"trl.{name}" for name in _IN_TRL.split()},
    },
    defaults={
        "per_device_train_batch_size": 1,
        "lr_scheduler_type": "cosine",
        "warmup_ratio": 0.03,
        "weight_decay": 0,
        "max_length": 512,
        "nll_on_prompt": True,
        "cpo_alpha": 1,
    },
    not_needed={
        **trainer.NOT_NEEDED,
        trainer.OWN_TEMPLATE: "chat_template eot_tokens",
        "the model's and the data's files say so": (
            "model_type tokenizer_type processor_type base_model_config is_*_derived_model tokenizer_use_fast "
            "lora_fan_in_fan_out ds_type"
        ),
        "the usual names of roles and of a turn's keys are recognised": "message_field_role message_field_content",
        "these steer Axolotl itself": (
            "strict dataset_prepared_path skip_prepare_dataset sample_packing_* pretrain_multipack_* hf_use_auth_token "
            "eval_table_size eval_max_new_tokens eval_table_max_new_tokens"
        ),
    },
    fixed={
        **trainer.FIXED,
        "train_on_inputs": False,
        "train_on_eos": "turn",
        "roles_to_train": ["assistant"],
        "shuffle_merged_datasets": True,
        "num_labels": 1,
        "kd_alpha": 1,
        "kd_ce_alpha": 0,
    },
)
