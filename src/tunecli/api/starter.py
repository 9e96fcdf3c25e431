"""`init`: a commented config that runs."""

import json
from importlib import resources
from pathlib import Path

from tunecli import files
from tunecli.errors import UserError
from tunecli.methods import find_method

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SAMPLES = {"answers": "tickets.jsonl", "pairs": "ticket-pairs.jsonl"}

_TEMPLATE = """\
# Train with `tunecli train {config}`. Any key can be overridden there, as in train.epochs=5.
model: {model}  # a Hub id or a folder
method: {method}  # sft learns from answers; dpo and orpo from a chosen and a rejected one

adapter:
  type: lora  # qlora needs the least memory; also dora, qdora and full
  rank: 16

data:
  train: {data}  # a model-written sample: support messages, each with its ticket in JSON
  eval: 0.15  # held out, to measure whether the tuning helped

train:
  epochs: 3
  batch_size: 8  # examples per optimizer step; memory is planned apart from this
  learning_rate: auto

output: {output}
"""


def write_starter(output: Path, model: str, method: str) -> None:
    """Write a config, and beside it the sample that it trains on."""
    name = _SAMPLES[find_method(method, "--method").rows]
    sample, data = (resources.files("tunecli") / "samples" / name).read_text(encoding="utf-8"), output.parent / name
    if output.exists():
        raise UserError(f"{output} already exists. Name another file with --output.")
    if data.exists() and data.read_bytes() != sample.encode():
        raise UserError(f"{data} already exists and is not the sample. Name another folder with --output.")
    files.check_writable(output)
    output.parent.mkdir(parents=True, exist_ok=True)
    data.write_bytes(sample.encode())
    values = {"model": model, "method": method, "data": name, "output": f"runs/{output.stem}"}
    files.write_text(output, _TEMPLATE.format(config=output, **{key: _scalar(text) for key, text in values.items()}))


def _scalar(text: str) -> str:
    is_bare = all(character.isalnum() or character in "/._-" for character in text)
    return text if is_bare else json.dumps(text, ensure_ascii=False)
