"""Times generation with an adapter, beside transformers on the merged model and llama.cpp on its Q8_0 file."""

import json
import shutil
import subprocess
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import tunecli
from benchmarking.contestants import DEVICE, DTYPE, RANK, now, run_matmul
from benchmarking.workloads import read_rows
from tunecli.events import Events
from tunecli.inference.engine import generate
from tunecli.inference.request import Decoding
from tunecli.inference.trained import TrainedModel
from tunecli.runs.targets import find_target
from tunecli.scoring.scorer import Scorer

NEW_TOKENS = 96
CASES = {"1": (1, 1), "32": (32, 1), "4 prompts, 8 samples each": (4, 8)}


def seconds_of(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def bandwidth() -> float:
    """Returns the most bytes a second that summing a large tensor reads."""
    numbers = torch.ones(2**27, device=DEVICE)
    return numbers.nbytes / min(seconds_of(numbers.sum) for _ in range(10))


def llama_cpp_rate(file: Path, prompt_tokens: int, prompts: int, samples: int) -> float:
    """Its benchmark takes random prompts of one length, which are all the same or all different."""
    rows = prompts * samples
    options = {"-m": file, "-t": torch.get_num_threads(), "-npp": prompt_tokens, "-ntg": NEW_TOKENS, "-npl": rows}
    options |= {"-c": rows * (prompt_tokens + NEW_TOKENS), "--output-format": "jsonl"}
    command = ["llama-batched-bench", *(str(word) for pair in options.items() for word in pair)]
    done = subprocess.run(command + ["-pps"] * (samples > 1), capture_output=True, text=True, check=True)
    return rows * NEW_TOKENS / json.loads(next(line for line in done.stdout.splitlines() if line[:1] == "{"))["t"]


def print_generation(name: str, questions: str, runs: int, scratch: Path, *, int8: bool = False) -> None:
    torch.manual_seed(0)
    settings = LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=32, target_modules="all-linear")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=DTYPE), settings)
    for weight in (weight for key, weight in adapted.named_parameters() if "lora_B" in key):
        weight.data.normal_(std=0.002)
    adapted.save_pretrained(adapter := scratch / "adapter")
    merged, tokenizer = adapted.merge_and_unload().to(DEVICE).eval(), AutoTokenizer.from_pretrained(name)
    trained = TrainedModel(find_target(adapter))
    trained.dtype = DTYPE
    scorer, file = trained.load_scorer(1024, Events(), tuned=True), scratch / "q8_0.gguf"
    rounded = trained.load_scorer(1024, Events(), tuned=True) if int8 else None
    if rounded:
        rounded.uses_int8 = True
    if has_llama_cpp := DEVICE.type == "cpu" and shutil.which("llama-batched-bench"):
        tunecli.export_model(adapter, file, format="gguf", quant="q8_0", check=False, quiet=True)
    chats = ([{"role": "user", "content": row["question"]}] for row in read_rows(questions)[:32])
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]

    def theirs(count: int, samples: int, tokens: int = NEW_TOKENS) -> None:
        inputs = tokenizer.pad({"input_ids": prompts[:count]}, padding_side="left", return_tensors="pt").to(DEVICE)
        drawn = (
            {"do_sample": True, "top_k": 0, "num_return_sequences": samples} if samples > 1 else {"do_sample": False}
        )
        merged.generate(**inputs, max_new_tokens=tokens, eos_token_id=None, **drawn)

    def ours(count: int, samples: int, tokens: int = NEW_TOKENS, scorer: Scorer = scorer) -> None:
        rows = [np.array(prompt) for prompt in prompts[:count] for _ in range(samples)]
        generate(scorer, rows, Decoding((), tokens, temperature=float(samples > 1)), Events())

    matmul, limit = run_matmul({}, ""), bandwidth() / sum(weight.nbytes for weight in merged.parameters())
    print(f"{matmul['device']}: {matmul['flops'] / matmul['seconds'] / 1e9:,.0f} GFLOP/s in {matmul['dtype']}.")
    print(f"{name}, tokens a second, the median of {runs}. Memory bandwidth allows one request {limit:.1f}.\n")
    print("| requests at once | transformers | tunecli | speed | llama.cpp, Q8_0 |" + " tunecli, int8 |" * int8)
    print("| --- " * (5 + int8) + "|")
    tools = [theirs, ours, *[partial(ours, scorer=rounded)] * int8]
    for warm_up in tools:
        warm_up(1, 1, 32)
    for label, (count, samples) in CASES.items():
        times = [[seconds_of(partial(tool, count, samples)) for tool in tools] for _ in range(runs)]
        peer, own, *in_int8 = (count * samples * NEW_TOKENS / median(column) for column in zip(*times, strict=True))
        length = round(mean(map(len, prompts[:count])))
        quantised = f"{llama_cpp_rate(file, length, count, samples):.1f}" if has_llama_cpp else "not run"
        cells = [
            label,
            f"{peer:.1f}",
            f"{own:.1f}",
            f"{own / peer:.1f}x",
            quantised,
            *(f"{each:.1f}" for each in in_int8),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
