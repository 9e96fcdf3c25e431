"""Tiny random models, a tokenizer and rows, made on the spot so that tests are quick and offline."""

import json
import random
import shutil
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from tunecli.kernels.cpu.library import targets, usable_instructions

COMPILER = shutil.which("g++") or shutil.which("clang++")
HAS_KERNELS = bool(COMPILER and targets(torch.float32, usable_instructions()))
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = "the a cat dog bird sees likes finds red green small big house tree river yes no why how Answer:".split()  # noqa: SIM905

_SHAPE = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 1024}
ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 5},
    "gemma2": _GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "granite": _GROUPED | {"logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "phi": _SHAPE,  # has a bias on its head
    "mixtral": _GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": _GROUPED | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 4},
}


def make_tokenizer(chat_template=CHATML, **options):
    """Byte-level BPE, so it spells any text. The pad token is EOS, as in many published models."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" " + " ".join(WORDS), "system\nuser\nassistant\n"] * 3, trainer)
    options = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>"} | options
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template, **options)


def make_model(folder, architecture="llama", tokenizer=None, **settings):
    """Saves a model and its tokenizer, and returns the folder."""
    tokenizer = tokenizer or make_tokenizer()
    tokens = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    # Weights large enough that attention and every cap matter.
    defaults = {"vocab_size": len(tokenizer), "initializer_range": 0.1, **tokens, **ARCHITECTURES.get(architecture, {})}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **defaults | settings))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # biases of 0 and norms of 1 would hide a mistake in handling them
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def sentence(rng, fewest=1, most=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(fewest, most)))


def answer_rows(count, seed=0):
    rng = random.Random(seed)
    return [{"prompt": f"{sentence(rng)} {index}", "completion": sentence(rng)} for index in range(count)]


def pair_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {"prompt": f"{sentence(rng)} {index}", "chosen": f"yes {sentence(rng)}", "rejected": f"no {sentence(rng)}"}
        for index in range(count)
    ]


def feedback_rows(count, seed=0):
    return [row | {"label": index % 3 > 0} for index, row in enumerate(answer_rows(count, seed))]


def label_rows(count, seed=0):
    """The label is the text's first word."""
    rng, labels = random.Random(seed), ("red", "green", "big")
    return [{"text": f"{labels[index % 3]} {sentence(rng)}", "label": labels[index % 3]} for index in range(count)]


def anchor_rows(count, seed=0):
    rng = random.Random(seed)
    return [{"anchor": f"{sentence(rng)} {index}", "positive": f"{index} {sentence(rng)}"} for index in range(count)]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return Path(path)


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def step_lines(run):
    """The optimizer steps in a run's metrics.jsonl."""
    return [line for line in read_rows(Path(run["output"]) / "metrics.jsonl") if "loss" in line]


def losses_and_norms(run):
    return [line[name] for line in step_lines(run) for name in ("loss", "grad_norm")]


class Notices(list):
    """A callback that collects what the user is told."""

    def on_notice(self, event):
        self.append(event.message)

    def mention(self, text):
        return any(text in message for message in self)


# Plain SGD in file order: unlike Adam, it shows a gradient of the wrong scale.
PLAIN_SGD = {
    "train__optimizer": "sgd",
    "train__learning_rate": 0.05,
    "train__schedule": "constant",
    "train__warmup": 0,
    "train__weight_decay": 0,
    "train__max_grad_norm": 0,
    "train__shuffle": False,
}
