"""Recognises other tools' configs, and knows their names for our keys."""

from collections.abc import Mapping
from typing import Any

_PER_STEP = "train.batch_size (examples per optimizer step, in all; memory is set by train.micro_batch_tokens)"

# Our key, and what other tools call it.
_OTHER_NAMES = {
    "model.name": "base_model model_name model_name_or_path model_id pretrained_model_name_or_path",
    "model.tokenizer": "tokenizer_name tokenizer_name_or_path tokenizer_config",
    "model.chat_template": "template chat_template_path chat_template_jinja",
    "method.name": "stage rl trainer task loss_type",
    "method.beta": "pref_beta dpo_beta orpo_alpha rl_beta lambda",
    "adapter": "lora peft lora_config peft_config lora_parameters",
    "adapter.type": "finetuning_type fine_tune_type peft_type use_peft",
    "adapter.type: dora": "use_dora peft_use_dora",
    "adapter.type: qlora": "load_in_4bit quantization quantize bnb_4bit_quant_type",
    "adapter.type: qlora, with adapter.bits: 8": "load_in_8bit",
    "adapter.bits": "quantization_bit",
    "adapter.rank": "r lora_r lora_rank",
    "adapter.alpha": "lora_alpha",
    "adapter.dropout": "lora_dropout",
    "adapter.targets": "target_modules lora_target lora_target_modules lora_target_linear",
    "adapter.ranks": "rank_pattern",
    "adapter.rslora": "use_rslora peft_use_rslora",
    "adapter.lora_plus": "loraplus_lr_ratio",
    "adapter.init": "init_lora_weights pissa_init",
    "adapter.full_modules": "modules_to_save lora_modules_to_save additional_target",
    "adapter.from": "adapter_name_or_path lora_model_dir resume_adapter_file",
    "data.train": "dataset datasets dataset_name train_file train_dataset data_path data_files path",
    "data.eval": "val_size val_set_size validation_split eval_dataset validation_file test_size test_datasets",
    "data.columns": "dataset_text_field text_column",
    "data.limit": "max_samples max_train_samples",
    "data.system": "system_prompt default_system",
    "data.max_length": "max_seq_length max_seq_len cutoff_len sequence_len block_size model_max_length",
    "train.epochs": "num_train_epochs num_epochs n_epochs",
    "train.max_steps": "iters steps",
    _PER_STEP: "gradient_accumulation_steps per_device_train_batch_size micro_batch_size global_batch_size",
    "train.learning_rate": "lr",
    "train.optimizer": "optim adam_beta1 adam_beta2 adam_epsilon",
    "train.schedule": "lr_scheduler_type lr_scheduler lr_schedule scheduler",
    "train.warmup": "warmup_steps warmup_ratio",
    "train.max_grad_norm": "gradient_clipping grad_clip clip_grad_norm",
    "train.precision": "bf16 fp16 dtype torch_dtype mixed_precision",
    "train.activation_checkpointing": "gradient_checkpointing grad_checkpoint",
    "train.fast (packing is on by default)": "packing sample_packing padding_free flash_attention",
    "train.eval_every": "eval_steps steps_per_eval eval_strategy evaluation_strategy",
    "train.save_every": "save_steps save_strategy checkpointing_steps",
    "train.shard": "fsdp fsdp_config deepspeed",
    "the flag --resume": "resume resume_from_checkpoint auto_resume_from_checkpoints",
    "callbacks": "report_to early_stopping_patience use_wandb use_mlflow use_tensorboard",
    "callbacks: {name: wandb, project: ..., entity: ...}": "wandb wandb_project wandb_entity wandb_mode",
    "callbacks: {name: mlflow, uri: ..., experiment: ...}": "mlflow mlflow_tracking_uri mlflow_experiment_name",
    "output (a run is named after its folder)": "run_name wandb_name mlflow_run_name",
    "output": "output_dir adapter_path save_dir out_dir",
}
OUR_NAME = {theirs: ours for ours, names in _OTHER_NAMES.items() for theirs in names.split()}

# Keys that mark each tool. LLaMA-Factory comes before TRL, since both take transformers' arguments.
_MARKS = {
    "Axolotl": "base_model",
    "LLaMA-Factory": "stage finetuning_type template cutoff_len lora_rank lora_target dataset dataset_dir",
    "TRL": "model_name_or_path dataset_name use_peft per_device_train_batch_size num_train_epochs",
}


def find_tool(values: Mapping[str, Any]) -> str | None:
    """Returns the tool that a config is written for. One with `model` or `data` is ours, whatever its mistakes."""
    if "model" in values or "data" in values:
        return None
    return next((tool for tool, marks in _MARKS.items() if values.keys() & set(marks.split())), None)
