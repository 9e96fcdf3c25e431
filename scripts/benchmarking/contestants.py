"""One timed run by one tool, in a process of its own: `python -m benchmarking.contestants TOOL CASE RESULT`."""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch

from benchmarking.workloads import BATCH_SIZE, has_pictures, read_rows
from tunecli.kernels.cpu.library import usable_instructions
from tunecli.models.devices import DTYPES, fastest_precision, find_device, peak_memory

RANK, MAX_LENGTH, BETA = 16, 1024, 0.1
DEVICE = find_device("auto")
DTYPE = DTYPES[fastest_precision(DEVICE)]


def now() -> float:
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


PROMPTS, GENERATIONS, NEW_TOKENS, GRPO_STEPS = 4, 8, 96, 2  # of a GRPO step
SAMPLED = []  # each answer's length


def variety(completion_ids: list, **_: object) -> list:
    """A reward that differs within every group, so that no group's training pass can be left out."""
    SAMPLED.extend(map(len, completion_ids))
    return [len(set(ids)) / len(ids) + 1e-3 * (sum(ids) % 97) for ids in completion_ids]


def grpo_rows(case: dict) -> list:
    rows = read_rows(case["data"])[: PROMPTS * GRPO_STEPS]
    return [{"prompt": [{"role": "user", "content": row["question"]}]} for row in rows]


def run_tunecli(case: dict, folder: str, callbacks: Sequence = ()) -> dict:
    import tunecli

    config = {
        "model": {"name": case["model"], "max_image_size": case.get("image_size")},
        "method": case["method"],
        "adapter": {"type": case["adapter"], "rank": RANK},
        "data": {"train": case["data"], "eval": "none", "max_length": MAX_LENGTH},
        "train": {"batch_size": BATCH_SIZE, "epochs": case.get("epochs", 1)},
        "output": folder,
    }
    if case["method"] == "grpo":
        Path(rows := f"{folder}/prompts.jsonl").write_text("\n".join(map(json.dumps, grpo_rows(case))))
        options = {"rewards": f"{__name__}:variety", "generations": GENERATIONS, "max_new_tokens": NEW_TOKENS}
        config |= {"method": {"name": "grpo", **options}, "train": {"batch_size": PROMPTS}, "output": f"{folder}/run"}
        config["data"]["train"] = rows
    config["train"] |= {"precision": case.get("precision", "auto")} | case.get("train", {})
    steps: list[float] = []
    run = tunecli.train(config, [*callbacks, SimpleNamespace(on_step_end=lambda step: steps.append(step.seconds))])
    flops = useful_flops(case, run["computed_tokens"], run["steps"])
    paths = {"packing": "packing" in run["fast_paths"], "native kernels": run["native_kernels"] or DEVICE.type != "cpu"}
    off = [name for name in paths if not paths[name]]
    return {
        "seconds": run["train_seconds"],
        "in_steps": sum(steps),
        "flops": flops,
        "off": off,
        "cosine": run["int8_cosine"],
    }


def useful_flops(case: dict, tokens: int, steps: int) -> float:
    """Two per frozen weight of the text layers, per computed token and pass, without attention, head or adapter."""
    from accelerate import init_empty_weights
    from transformers import AutoConfig, AutoModel

    with init_empty_weights():
        backbone = AutoModel.from_config(AutoConfig.from_pretrained(case["model"]).get_text_config())
    weights = backbone.num_parameters(exclude_embeddings=True)
    passes = 2 + ((steps - 1) / steps if case["method"] == "dpo" else 0)
    return 2 * weights * tokens * passes


def load_peer(case: dict) -> tuple:
    from peft import LoraConfig
    from transformers import (
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
        AutoProcessor,
        AutoTokenizer,
        BitsAndBytesConfig,
    )

    quantization = None
    if case["adapter"].startswith("q"):
        quantization = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=DTYPE
        )
    auto_class = AutoModelForImageTextToText if has_pictures(case["data"]) else AutoModelForCausalLM
    model = auto_class.from_pretrained(
        case["model"], dtype=DTYPE, quantization_config=quantization, device_map={"": DEVICE}
    )
    adapter = LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=32, target_modules="all-linear", use_dora="dora" in case["adapter"]
    )
    if auto_class is AutoModelForCausalLM:
        return model, AutoTokenizer.from_pretrained(case["model"]), adapter
    layers = {module for module in model.get_decoder().modules() if isinstance(module, torch.nn.Linear)}
    adapter.target_modules = {name for name, module in model.named_modules() if module in layers}  # as tunecli's
    size = {"size": {"longest_edge": case["image_size"]}} if case["image_size"] else {}
    return model, AutoProcessor.from_pretrained(case["model"], **size), adapter


def run_trl(case: dict, folder: str, callbacks: Sequence = ()) -> dict:
    from datasets import Dataset, Image, List
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    trainers = {"sft": (SFTTrainer, SFTConfig), "dpo": (DPOTrainer, DPOConfig), "orpo": (ORPOTrainer, ORPOConfig)}
    trainers["grpo"] = partial(GRPOTrainer, reward_funcs=variety), GRPOConfig
    trainer_class, config_class = trainers[case["method"]]
    at_once = 1 if DEVICE.type == "cpu" else BATCH_SIZE  # on a CPU, padding costs more than batching gains
    settings = {
        "use_cpu": DEVICE.type == "cpu",
        "bf16": torch.bfloat16 == DTYPE,
        "fp16": torch.float16 == DTYPE,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": BATCH_SIZE // at_once,
        "num_train_epochs": case.get("epochs", 1),
        "max_length": MAX_LENGTH,
    }
    if is_grpo := case["method"] == "grpo":  # a group is of about one length, and all of a step's are sampled at once
        del settings["max_length"]
        settings |= {"num_generations": GENERATIONS, "max_completion_length": NEW_TOKENS}
        settings |= {"per_device_train_batch_size": GENERATIONS, "gradient_accumulation_steps": PROMPTS}
    config = config_class(output_dir=folder, save_strategy="no", report_to=[], **settings | case["trl"])
    model, tokenizer, adapter = load_peer(case)
    rows = Dataset.from_list(grpo_rows(case) if is_grpo else read_rows(case["data"]))
    if has_pictures(case["data"]):
        rows = rows.map(lambda row: {"images": [str(Path(case["data"]).parent / name) for name in row["images"]]})
        rows = rows.cast_column("images", List(Image()))
    trainer = trainer_class(
        model=model, args=config, train_dataset=rows, processing_class=tokenizer, peft_config=adapter
    )
    for callback in callbacks:
        trainer.add_callback(callback)
    start = now()
    trainer.train()
    return {"seconds": now() - start}


def run_plain(case: dict, folder: str, after_step: Callable[[], None] = lambda: None) -> dict:
    """A loop of transformers and peft alone, over padded batches."""
    from peft import get_peft_model
    from torch.nn.functional import cross_entropy, logsigmoid
    from torch.nn.utils.rnn import pad_sequence

    model, tokenizer, adapter = load_peer(case)
    if case.get("checkpointing"):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model = get_peft_model(model, adapter).train()
    sides = ["completion"] if case["method"] == "sft" else ["chosen", "rejected"]

    def encode(row: dict, side: str) -> tuple:
        ids = torch.tensor(tokenizer.apply_chat_template(row["prompt"] + row[side])["input_ids"][:MAX_LENGTH])
        context = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        return ids, torch.ones_like(ids), ids.masked_fill(torch.arange(len(ids)) < context, -100)

    def score(examples: list) -> tuple:
        """The summed log-probability and the token count of each [example, side]."""
        columns = zip(*(sequence for example in examples for sequence in example), strict=True)
        ids, mask, labels = (
            pad_sequence(list(column), True, fill).to(DEVICE)
            for column, fill in zip(columns, (0, 0, -100), strict=True)
        )
        with torch.autocast(DEVICE.type, DTYPE, enabled=torch.float32 != DTYPE):
            logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
        losses = cross_entropy(logits.float().flatten(0, 1), labels[:, 1:].flatten(), reduction="none")
        counts = (labels != -100).sum(1).clamp(min=1)
        return -losses.view(len(ids), -1).sum(1).view(-1, len(sides)), counts.view(-1, len(sides))

    def loss_of(examples: list) -> torch.Tensor:
        totals, counts = score(examples)
        if case["method"] == "dpo":
            with torch.no_grad(), model.disable_adapter():
                reference, _ = score(examples)
            return -logsigmoid(-BETA * (totals - reference).diff()).mean()
        loss = -totals[:, 0].sum() / counts[:, 0].sum()
        if case["method"] == "orpo":
            loss -= BETA * logsigmoid(-(totals / counts).exp().logit(1e-7).diff()).mean()
        return loss

    examples = [[encode(row, side) for side in sides] for row in read_rows(case["data"])]
    at_once = case.get("at_once") or (1 if DEVICE.type == "cpu" else BATCH_SIZE // len(sides))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, fused=DEVICE.type == "cuda" or None)
    start = now()
    for first in range(0, len(examples), at_once):
        (loss_of(examples[first : first + at_once]) * at_once / BATCH_SIZE).backward()
        if (first + at_once) % BATCH_SIZE == 0 or first + at_once >= len(examples):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            after_step()
    return {"seconds": now() - start}


def run_matmul(case: dict, folder: str) -> dict:
    """The best of many large matmuls, in the precision that training uses."""
    size = 1024 if DEVICE.type == "cpu" else 8192
    matrix, times = torch.randn(size, size, dtype=DTYPE, device=DEVICE), []
    for _ in range(100):
        start = now()
        matrix @ matrix.T
        times.append(now() - start)
    capabilities = usable_instructions()
    features = ", ".join(
        name for name in ("amx_bf16", "avx512_bf16", "avx512_vnni", "avx_vnni") if capabilities.get(name)
    )
    features = features or "no x86 bf16 or VNNI"
    name = f"{capabilities.get('cpu_name', 'CPU')} ({torch.get_num_threads()} threads; {features})"
    device = torch.cuda.get_device_name() if DEVICE.type == "cuda" else name
    return {"flops": 2 * size**3, "seconds": min(times), "device": device, "dtype": str(DTYPE).removeprefix("torch.")}


if __name__ == "__main__":
    tool, description, destination = sys.argv[1:]
    runner = {"tunecli": run_tunecli, "trl": run_trl, "plain": run_plain, "matmul": run_matmul}[tool]
    with tempfile.TemporaryDirectory() as scratch:
        result = runner(json.loads(description), scratch)
    Path(destination).write_text(json.dumps(result | {"bytes": peak_memory(DEVICE), "sampled": sum(SAMPLED)}))
