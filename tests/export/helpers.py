"""Files as the export tests change and compare them, and llama.cpp's programs."""

import json
import shutil
import subprocess

import pytest
from safetensors.torch import load_file, save_file

needs_llama_cpp = pytest.mark.needs("llama.cpp; see scripts/install-llama-cpp", bool(shutil.which("llama-completion")))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def rewrite(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})


def llama(program, model, *arguments, text="", until=""):
    """On a busy machine these programs exit before their logging thread has printed everything, up to `until`."""
    command = [f"llama-{program}", "--model", *map(str, (model, *arguments))]
    for _ in range(20):
        done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace", timeout=300)
        assert done.returncode == 0, done.stderr[-2000:]
        if until in done.stdout + done.stderr:
            return done.stdout, done.stderr
    pytest.fail(f"{command[0]} never printed '{until}': {done.stderr[-2000:]}")


def token_ids(model, text):
    return json.loads(llama("tokenize", model, "--ids", "--no-escape", "--stdin", text=text)[0].splitlines()[-1])


def completion(model, *arguments):
    options = ["--temp", 0, "--no-escape", "--no-display-prompt", "--no-warmup", "-t", 1, "-c", 512]
    return llama("completion", model, *options, *arguments, until="total time")[0]


def perplexity(model, path, window, chunks=2, *more):
    """Over the second half of the file's first window of tokens. The further chunks give it time to be printed."""
    options = ["-f", path, "-c", window, "-b", window, "--chunks", chunks, "--no-escape", "--no-warmup", "-t", 1]
    printed = "".join(llama("perplexity", model, *options, *more, until="[1]"))
    return float(printed.partition("[1]")[2].partition(",")[0])


def own_perplexity(model, ids, window):
    """The same positions, in transformers."""
    ids = ids[:window]
    logprobs = model(ids[None]).logits[0, :-1].float().log_softmax(-1).gather(1, ids[1:, None])
    return logprobs[window // 2 :].mean().neg().exp().item()
