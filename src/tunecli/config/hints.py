"""The way from a wrong key to the right one."""

from tunecli.config.optimizers import OPTIMIZERS
from tunecli.config.schema import Config, Section
from tunecli.errors import nearest, suggest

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
    "callbacks": "report_to early_stopping_patience",
    "output": "output_dir adapter_path save_dir out_dir",
}
_OUR_NAME = {theirs: ours for ours, names in _OTHER_NAMES.items() for theirs in names.split()}

# These mean "which one" in any section, though each is also a key of one section in particular.
_WHICH = ("name", "type", "path")
_CHOICES = {"model": "name", "method": "name", "adapter": "type", "data": "train", "train.optimizer": "name"}


def section_at(key: str) -> type[Section] | None:
    """The schema of a top-level section."""
    field = Config.model_fields.get(key)
    schema = field.annotation if field else None
    return schema if isinstance(schema, type) and issubclass(schema, Section) else None


def _homes() -> dict[str, str]:
    """Each key's full name."""
    homes = {"beta": "method.beta"}
    homes |= {key: f"train.optimizer.{key}" for options in OPTIMIZERS.values() for key in options.model_fields}
    for name in Config.model_fields:
        if section := section_at(name):
            homes |= {key: f"{name}.{key}" for key in section.keys() if key not in homes}  # noqa: SIM118
    return homes | {name: f"{name}, at the top level" for name in Config.model_fields}


def advise(key: str, siblings: list[str], dotted: str) -> str:
    """What to write instead of the unknown `key`, whose full name is `dotted`."""
    homes = {name: home for name, home in _homes().items() if home != dotted}
    section = dotted.removesuffix(f".{key}")
    if key in _WHICH and section in _CHOICES:
        ours = "adapter.from" if dotted == "adapter.path" else f"{section}.{_CHOICES[section]}"
        return f"In tunecli that is {ours}."
    if key in _OUR_NAME:
        return f"In tunecli that is {_OUR_NAME[key]}."
    if key in homes:
        return f"It belongs elsewhere: write it as {homes[key]}."
    if "." in key:
        section, _, rest = key.partition(".")
        return f"In the file, write '{rest}' indented under '{section}:'."
    if not nearest(key, siblings) and (match := nearest(key, [*homes, *_OUR_NAME])):
        return f"Did you mean {(_OUR_NAME | homes)[match]}?"
    return suggest(key, siblings)
