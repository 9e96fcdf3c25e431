"""Translates the config of a TRL script. The defaults are TRL 1.20's."""

from typing import Any

from tunecli.starter.importing import objectives, sources, trainer
from tunecli.starter.importing.translation import Tool, Translation

_PAIRS = {"learning_rate": 1e-6, "max_length": 1024}
_SFT = {"learning_rate": 2e-5, "max_length": 1024, "lora_dropout": 0.05}
# The other trainers switch dropout off, the adapter's included.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sft": _SFT,
    "dpo": _PAIRS,
    "orpo": {**_PAIRS, "nll_on_prompt": True},
    "simpo": {**_PAIRS, "cpo_alpha": 1},
    "kto": {**_PAIRS, "train_sampling_strategy": "sequential"},
    "reward": {"learning_rate": 1e-4, "max_length": 1024},
    "grpo": {"learning_rate": 1e-6},
    "distill": {"learning_rate": 1e-6, "lora_dropout": 0.05, "beta": 1, "lmbda": 1, "max_completion_length": 512},
}
_GKD = {**_SFT, "lora_dropout": None, "beta": 0.5, "lmbda": 0.5, "temperature": 0.9, "max_completion_length": 128}
# Keys that only one trainer takes. GKD's config extends SFT's, so the order matters.
_ONLY_FOR = {
    "distill": "teacher_model_name_or_path lmbda",
    "grpo": "reward_funcs num_generations",
    "kto": "desirable_weight undesirable_weight",
    "reward": "center_rewards_coefficient",
    "sft": "packing assistant_only_loss completion_only_loss",
}
_NO_LIMIT = 1_000_000  # data.max_length is capped by the model's own


def _method(t: Translation) -> tuple[str, str] | None:
    return ("simpo", "loss_type") if t.get("loss_type", list) == ["simpo"] else None


def guess_method(t: Translation) -> str | None:
    return next((method for method, keys in _ONLY_FOR.items() if t.keys(keys)), None)


def _translate(t: Translation) -> None:
    is_gkd = t.method == "distill" and t.keys("lmbda seq_kd max_new_tokens")
    t.defaults |= _GKD if is_gkd else _DEFAULTS[t.method]
    t.open("model_init_kwargs")
    trainer.translate_model(t)
    objectives.translate_method(t)
    is_lora, bits = t.get("use_peft", bool, False), trainer.bits_to_load(t)
    if bits and not is_lora:
        t.refuse(f"load_in_{bits}bit", "a quantised model needs an adapter, and use_peft is off")
    trainer.translate_adapter(t, is_lora, bits, "use_peft load_in_4bit load_in_8bit")
    _data(t)
    trainer.translate_training(t)
    if (order := t.get("train_sampling_strategy", str)) in ("random", "sequential"):
        t.set("train.shuffle", order == "random", "train_sampling_strategy")
    if t.method in ("grpo", "distill") and not is_gkd:
        t.copy("shuffle_dataset", "train.shuffle", bool)
    trainer.translate_callbacks(t)
    if t.method == "sft":
        if t.get("loss_type", list) in (["nll"], ["chunked_nll"]):
            t.skip("loss_type", "tunecli always does so")
        if not t.keys("assistant_only_loss dataset_text_field"):
            t.remarks.append("In rows of messages, TRL trains every turn, and tunecli only the assistant's.")


def _data(t: Translation) -> None:
    train, held_out = list[Any](), list[Any]()
    if entries := t.open("datasets"):
        t.skip("dataset_name dataset_config dataset_train_split dataset_test_split", "datasets decides")
        for key in entries:
            t.open(key)
            train.append(sources.read_data_set(t, f"{key}.path", f"{key}.name", f"{key}.split", f"{key}.data_files"))
    elif t.keys("dataset_name"):
        train.append(sources.read_data_set(t, "dataset_name", "dataset_config", "dataset_train_split"))
        if t.get("eval_strategy", str, "no").lower() not in ("no", "false"):
            t.defaults["dataset_test_split"] = "test"
            held_out.append(sources.read_data_set(t, "dataset_name", "dataset_config", "dataset_test_split"))
        t.skip("dataset_test_split", "nothing is held out")
    else:
        train, held_out = _handbook_data(t)
    # TRL passes over the text column where the rows are chats.
    if t.method == "sft" and t.get("dataset_text_field", str, "text") not in ("text", "messages"):
        for each in train + held_out:
            sources.read_columns(t, each, {"dataset_text_field": "text"})
    for each in train + held_out:
        sources.read_columns(t, each, {"dataset_prompt_column": "prompt"})
    sources.translate_data(t, train, held_out, "test_split_size")
    t.skip("dataset_text_field", "columns of these names are recognised")
    t.copy("system_prompt", "data.system", str)
    sources.translate_length(t)
    if t.values.get("max_length", 0) is None:
        t.values["max_length"] = _NO_LIMIT
        t.set("data.max_length", _NO_LIMIT, "max_length", "so the model's own limit")
    if t.method == "reward":
        t.set("data.overlong", "drop")


def _handbook_data(t: Translation) -> tuple[list[sources.DataSet], list[sources.DataSet]]:
    """Reads the two ways in which the Alignment Handbook's recipes, which are TRL configs, mix their data."""
    train, held_out = list[Any](), list[Any]()
    t.open("dataset_mixture")
    for key in t.open("dataset_mixture.datasets"):
        t.open(key)
        train.append(sources.read_data_set(t, f"{key}.id", f"{key}.config", f"{key}.split"))
    shares = t.get("dataset_mixer", dict, {})
    if any(share != 1 for share in shares.values()):
        t.refuse("dataset_mixer", "each data set is read whole")
    for name in shares:
        for split in t.get("dataset_splits", list, ["train", "test"]):
            data_set = sources.DataSet([sources.source_name(t.path(name), "", split)], "dataset_mixer dataset_splits")
            (train if "train" in split else held_out).append(data_set)
    return train, held_out


TRL = Tool(
    "TRL",
    _method,
    _translate,
    # Names of earlier releases, and of the scripts that build on TRL's.
    spellings={
        "max_length": "max_length max_seq_length",
        "dtype": "dtype torch_dtype model_init_kwargs.dtype model_init_kwargs.torch_dtype",
        "trust_remote_code": "trust_remote_code model_init_kwargs.trust_remote_code",
        "chat_template_path": "chat_template_path chat_template",
        "eval_strategy": "eval_strategy evaluation_strategy",
        "dataset_config": "dataset_config dataset_config_name dataset_configs",
        "test_split_size": "test_split_size dataset_mixture.test_split_size",
    },
    defaults={**trainer.DEFAULTS, "bf16": True},
    not_needed={
        **trainer.NOT_NEEDED,
        "the method decides": "lora_task_type",
        "columns are recognised by their names, and the others left unused": "columns",
        "rows are shuffled for each epoch": "shuffle_dataset",
        "rows are never padded": "packing_strategy",
    },
    fixed={**trainer.FIXED, "assistant_only_loss": True, "completion_only_loss": True, "weight": 1},
)
