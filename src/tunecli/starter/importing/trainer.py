"""Translates what the three tools share: the arguments of transformers' Trainer, and those of peft."""

import math
import re
from typing import Any

from tunecli.config.optimizers import OPTIMIZERS
from tunecli.starter.importing.translation import Translation

DEFAULTS = {
    "num_train_epochs": 3,
    "per_device_train_batch_size": 8,
    "learning_rate": 5e-5,
    "lr_scheduler_type": "linear",
    "warmup_ratio": 0,
    "weight_decay": 0,
}
NOT_NEEDED = {
    "tunecli chooses its own kernels, and never pads": (
        "attn_implementation *_attention flash_attn* *liger* *unsloth* lora_*_kernel *cut_cross_entropy tf32 "
        "chunked_cross_entropy torch_compile* use_cache padding_free pad_to_* pad_token batch_flattening "
        "group_by_length *_checkpointing_kwargs *_checkpointing.* precompute_ref_* ignore_pad_token_for_loss"
    ),
    "tunecli plans memory and processes itself": (
        "*eval_batch_size eval_accumulation_steps auto_find_batch_size low_cpu_mem_usage device_map local_rank ddp "
        "ddp_* ds3_* fsdp_* torch_empty_cache_steps gc_steps bnb_4bit_quant_storage *_full_eval"
    ),
    "tunecli reads and caches the data itself": (
        "dataloader_* dataset_num_proc dataset_processes preprocessing_* overwrite_cache remove_unused_columns "
        "streaming dataset_streaming eval_*packing"
    ),
    "tunecli logs each step, and `tunecli report` draws them": (
        "logging_* log_level* log_on_each_node disable_tqdm debug plot_loss include_*tokens* log_completions "
        "num_completions_to_print"
    ),
    "a run is named after its folder": "run_name wandb_name mlflow_run_name",
    "tunecli evaluates before training and after each epoch": "do_eval eval_on_start eval*_strategy",
    "the command decides": "do_train",
    "tunecli keeps a checkpoint to resume from, every ten minutes by default": (
        "save_strategy save_total_limit save_only_model save_safetensors saves_per_epoch save_first_step"
    ),
    "these are the flags --resume and --overwrite of `tunecli train`": "*resume_from_checkpoint* overwrite_output_dir",
    "tunecli samples with its own engine": "use_vllm vllm vllm_*",
}
FIXED: dict[str, Any] = {
    "dataloader_drop_last": False,
    "disable_dropout": True,
    "average_tokens_across_devices": True,
    "bnb_4bit_quant_type": "nf4",
    "use_bnb_nested_quant": True,
    "truncation_mode": "keep_start",
    "f_divergence_type": "reverse_kl",
    "top_p": 1,
    "top_k": (0, -1),
    "repetition_penalty": 1,
    "top_entropy_quantile": 1,
    "importance_sampling_level": "token",
    "multi_objective_aggregation": "sum_then_normalize",
    "use_bias_correction_kl": True,
}
OWN_TEMPLATE = "the tokenizer's own template is used; if it has none or another, set model.chat_template"

_OPTIMIZERS = {
    r"(paged_)?adamw(_bnb|_torch)?_8bit": "adamw-8bit",
    r"(paged_)?adamw(_hf|_torch|_32bit|_anyprecision|_\w+_fused)?": "adamw",
    **{name: name for name in ("adafactor", "adagrad", "rmsprop", "sgd")},
}
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine_with_restarts": "cosine-restarts",
}
_SHAPE = "lora_r lora_alpha lora_target_modules lora_modules_to_save use_rslora use_dora"
_TRACKERS = ("mlflow", "tensorboard", "wandb")


def translate_model(t: Translation) -> None:
    if name := t.get("model_name_or_path", str):
        t.set("model.name", t.path(name), "model_name_or_path")
    t.copy("model_revision", "model.revision", str)
    t.copy("chat_template_kwargs", "model.chat_template_kwargs", dict)
    if (template := t.get("chat_template_path", str, "")).endswith((".jinja", ".jinja2", ".j2")):
        t.set("model.chat_template", t.path(template), "chat_template_path")
    elif template:
        t.refuse("chat_template_path", "save the template as a Jinja file, and name that in model.chat_template")
    if t.get("trust_remote_code", bool):
        reason = "left off, since it runs the model's own code. If that is needed and you trust it, switch on"
        t.refuse("trust_remote_code", f"{reason} model.trust_remote_code")


def translate_adapter(t: Translation, is_lora: bool, bits: int | None, keys: str, start: str = "") -> None:
    """Sets the adapter. `keys` choose its type, and the key `start` may name an adapter to continue."""
    if not is_lora:
        t.set("adapter.type", "full", keys)
        t.skip(f"{_SHAPE} lora_dropout loraplus_lr_ratio lora_target_linear", "every weight is trained")
        return
    t.set("adapter.type", "q" * bool(bits) + ("dora" if t.get("use_dora", bool) else "lora"), f"{keys} use_dora")
    if bits:
        t.set("adapter.bits", bits, keys)
    t.copy("lora_dropout", "adapter.dropout")
    t.copy("loraplus_lr_ratio", "adapter.lora_plus")
    if start and t.keys(start):
        t.set("adapter.from", t.path(t.get(start, str)), start)
        t.skip(f"{_SHAPE} lora_target_linear", "the adapter that is continued has its own shape")
        return
    t.copy("lora_r", "adapter.rank", int)
    t.copy("lora_alpha", "adapter.alpha")
    t.copy("use_rslora", "adapter.rslora", bool)
    t.copy("lora_modules_to_save", "adapter.full_modules", list)
    targets, keys = t.get("lora_target_modules", list), "lora_target_modules lora_target_linear"
    if t.get("lora_target_linear", bool) or targets in (["all"], ["all-linear"]):
        if {"lm_head", "embed_tokens"} & set(targets or ()):
            t.refuse("lora_target_modules", "all-linear leaves out the head and embeddings; see adapter.full_modules")
        targets = "all-linear"
    elif not targets:
        targets = ["q_proj", "v_proj"]
        t.remarks.append("adapter.targets is peft's choice for Llama and its like. Other models may need other names.")
    elif not all(re.fullmatch(r"[\w.]+", name) for name in targets):
        t.refuse("lora_target_modules", "adapter.targets takes names, not a pattern, so all-linear is used")
        targets = "all-linear"
    t.set("adapter.targets", targets, keys)


def bits_to_load(t: Translation) -> int | None:
    return 4 if t.get("load_in_4bit", bool) else 8 if t.get("load_in_8bit", bool) else None


def translate_training(t: Translation) -> None:
    """Sets the `train` section. The method, the adapter and the data are set already."""
    t.copy("num_train_epochs", "train.epochs")
    _batch(t)
    t.copy("learning_rate", "train.learning_rate")
    _optimizer(t)
    _schedule(t)
    t.copy("weight_decay", "train.weight_decay")
    t.copy("max_grad_norm", "train.max_grad_norm")
    t.copy("router_aux_loss_coef", "train.router_loss")
    t.copy("seed", "train.seed", int)
    _counts_of_steps(t)
    _hardware(t)
    t.copy("output_dir", "output", str)


def _batch(t: Translation) -> None:
    parts = "per_device_train_batch_size gradient_accumulation_steps num_processes"
    for part in parts.split():
        if t.get(part, int, 1) < 1:
            raise t.error(part, f"{t.keys(part)[0]} must be 1 or more.")
    size = math.prod(t.get(part, int, 1) for part in parts.split())
    note = "" if t.keys("num_processes") else "for one GPU; multiply it by the number that you trained on"
    if total := t.get("total_batch_size", int):
        size, parts = total, f"total_batch_size {parts}"
    if generations := t.settings.get("method.generations"):
        rounded = ", rounded up" * bool(size % generations)
        size, note = math.ceil(size / generations), f"prompts, of {generations} answers each{rounded}; {note}"
    t.set("train.batch_size", size, parts, note.removesuffix("; "))
    if t.get("packing", bool):
        t.skip("packing", "rows are never padded. A step has train.batch_size rows, where theirs had as many packs")


def _optimizer(t: Translation) -> None:
    theirs = t.get("optim", str, "adamw")
    name = next((ours for pattern, ours in _OPTIMIZERS.items() if re.fullmatch(pattern, theirs)), None)
    if name is None:
        t.refuse("optim", f"tunecli has no {theirs}, so adamw is used, which may need another rate")
    elif t.keys("optim"):
        t.set("train.optimizer.name", name, "optim")
    if name and not name.startswith("adamw"):
        t.skip("adam_beta1 adam_beta2 adam_epsilon", f"no effect with {name}")
        return
    if t.keys(keys := "adam_beta1 adam_beta2"):
        t.set("train.optimizer.betas", [t.get("adam_beta1", float, 0.9), t.get("adam_beta2", float, 0.999)], keys)
    t.copy("adam_epsilon", "train.optimizer.eps")


def _schedule(t: Translation) -> None:
    theirs = t.get("lr_scheduler_type", str)
    schedule = _SCHEDULES.get(theirs, "linear" if theirs == "polynomial" else "cosine")
    if theirs not in _SCHEDULES:
        t.refuse("lr_scheduler_type", f"tunecli has no {theirs}, so {schedule} is used, down to 0")
    t.set("train.schedule", schedule, "lr_scheduler_type")
    if schedule == "cosine-restarts":
        t.open("lr_scheduler_kwargs")
        t.set("train.schedule_periods", t.get(key := "lr_scheduler_kwargs.num_cycles", int, 1), key)
    if theirs == "constant":
        t.set("train.warmup", 0, "lr_scheduler_type")
        t.skip("warmup_steps warmup_ratio", "their constant schedule has no warm-up")
    elif steps := t.get("warmup_steps", float):
        t.set("train.warmup", _in_our_steps(t, steps), "warmup_steps")
        t.skip("warmup_ratio", "warmup_steps decides")
    else:
        # A whole 1 would be read as a count.
        share = t.get("warmup_ratio", float) if t.keys("warmup_ratio") or steps is None else 0
        t.set("train.warmup", 0.9999 if share == 1 else share, "warmup_ratio warmup_steps")


def _in_our_steps(t: Translation, count: float) -> float:
    """They count each update on GRPO's answers as a step, and we count each batch of answers."""
    return math.ceil(count / max(t.settings.get("method.updates", 1), 1)) if count >= 1 else count


def _counts_of_steps(t: Translation) -> None:
    if t.get("max_steps", int, 0) <= 0:
        t.skip("max_steps", "the epochs decide")
    if t.settings["data.eval"] == "none":
        t.skip("eval_steps evals_per_epoch", "nothing is held out")
    for kind in ("eval", "save"):
        if t.get(f"{kind}_strategy", str, "steps") != "steps":
            t.skip(f"{kind}_steps", f"no effect with this {kind}_strategy")
    counts = {"max_steps": "train.max_steps", "eval_steps": "train.eval_every", "save_steps": "train.save_every"}
    for key, ours in counts.items():
        if t.is_settled(key) or not (count := t.get(key, float)):
            continue
        if count < 1:
            t.refuse(key, f"{ours} takes a count of steps, not a share")
        else:
            t.set(ours, _in_our_steps(t, count), key)


def _hardware(t: Translation) -> None:
    keys = "bf16 fp16 dtype"
    if t.get("bf16", str) == "auto":
        t.set("train.precision", "auto", keys)
    elif t.get("fp16", bool) and not (t.keys("bf16") and t.get("bf16", bool)):
        t.set("train.precision", "fp16", keys)
    elif (is_bf16 := t.get("bf16", bool)) is not None:
        weights = {"bfloat16": "bf16", "float16": "fp16", "auto": "auto"}.get(t.get("dtype", str), "fp32")
        t.set("train.precision", "bf16" if is_bf16 else weights, keys)
    if t.get("use_cpu", bool):
        t.set("train.device", "cpu", "use_cpu")

    t.open("activation_checkpointing")
    keys = "gradient_checkpointing activation_checkpointing activation_checkpointing.enabled"
    offloads = t.get("activation_offloading", str, "no").lower() not in ("false", "no", "off")
    if offloads or t.get(keys, str, "").startswith(("offload", "unsloth")):
        t.set("train.activation_checkpointing", "offload", f"{keys} activation_offloading")
    else:
        t.copy(keys, "train.activation_checkpointing", bool)

    # The stage of DeepSpeed is in a file of its own, which every example names after it.
    is_zero3 = re.search(r"(z|zero|stage)\W*_?3", str(t.values.get("deepspeed")), re.IGNORECASE)
    has_fsdp = any(str(t.values[key]).lower() != "false" for key in t.keys("fsdp fsdp_config"))
    optimizer, adapter = t.settings.get("train.optimizer.name", "adamw"), t.settings["adapter.type"]
    keys = "fsdp fsdp_config deepspeed"
    if not (is_zero3 or has_fsdp):
        t.skip("deepspeed", "torchrun starts several processes; train.shard spreads the model over them")
    elif adapter.startswith("q") or (adapter == "full" and not OPTIMIZERS[optimizer].takes_shards):
        t.refuse(keys, f"train.shard doesn't go with {adapter if adapter != 'full' else optimizer}")
    else:
        t.set("train.shard", True, keys, "start the processes with torchrun; offloading isn't carried over")


def translate_callbacks(t: Translation, trackers: dict[str, dict[str, Any]] | None = None, keys: str = "") -> None:
    """Sets the callbacks. `trackers` are those that these `keys` ask for, beside the ones in `report_to`."""
    named = [name for name in t.get("report_to", list, []) if name.lower() != "none"]
    if others := [name for name in named if name not in _TRACKERS]:
        t.refuse("report_to", f"{', '.join(others)}: tunecli's trackers are {', '.join(_TRACKERS)}")
    callbacks = {name: dict[str, Any]() for name in named if name in _TRACKERS} | (trackers or {})
    if (patience := t.get("early_stopping_patience", int)) and t.settings["data.eval"] != "none":
        callbacks["early-stopping"], keys = {"patience": patience}, f"{keys} early_stopping_patience"
    if callbacks:
        is_offline = "wandb" in callbacks and not callbacks["wandb"].get("online")
        note = "wandb sends nothing until you give it `online: true`" if is_offline else ""
        t.set("callbacks", [{"name": name, **each} for name, each in callbacks.items()], f"report_to {keys}", note)
    t.skip("report_to", "empty or off")
    if t.get("push_to_hub", bool) is False:
        t.skip("hub_model_id hub_strategy hub_private_repo", "nothing is uploaded")
    elif t.keys("push_to_hub hub_model_id"):
        t.refuse("push_to_hub hub_model_id hub_strategy hub_private_repo", "`tunecli push` uploads a finished run")
