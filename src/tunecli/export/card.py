"""The model card of a run."""

from pathlib import Path

import yaml

from tunecli.config import Config
from tunecli.runs import RunRecord

_USAGE = """\
```python
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

folder = "."  # this folder, or its id on the Hub
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder)
model.generation_config = GenerationConfig.from_pretrained(folder)  # the stop tokens as trained
```
"""


def model_card(config: Config, record: RunRecord) -> str:
    is_full, base = config.adapter.type == "full", config.model.name
    metadata = {
        **({} if Path(base).is_absolute() else {"base_model": base}),  # the Hub takes only its own ids
        "library_name": "transformers" if is_full else "peft",
        "pipeline_tag": "text-generation",
        "tags": ["tunecli", config.method.name, config.adapter.type],
    }
    lines = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n",
        f"# {Path(record.output).resolve().name}\n",
        f"`{base}`, tuned by {config.method.name.upper()} ({config.adapter.type}) for {record.steps:,} steps on "
        f"{record.examples:,} examples. `config.yaml` has every setting.\n",
    ]
    if record.eval_before and record.eval_after:
        lines += ["| held-out | before | after |", "| --- | --- | --- |"]
        lines += [f"| {name} | {record.eval_before[name]:.4g} | {new:.4g} |" for name, new in record.eval_after.items()]
        lines.append("")
    if bits := config.adapter.quantized_bits:
        lines.append(f"It was trained on the base in {bits} bits; `tunecli merge-adapter` merges into those weights.\n")
    lines.append(_USAGE)
    return "\n".join(lines)
