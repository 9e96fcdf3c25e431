"""`merge-adapter`: one folder that plain transformers loads."""

from pathlib import Path
from typing import Any

import torch

from tunecli import files
from tunecli.api.serving import TargetModels
from tunecli.api.targets import Target
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.export.check import PROMPTS, gap, next_token_logprobs
from tunecli.export.merge import merge_in_memory
from tunecli.models.devices import DTYPES
from tunecli.models.saving import save_prompt_format


def run_merge(target: Target, output: Path, dtype: str | None, events: Events) -> dict[str, Any]:
    if target.folder is None:
        raise UserError(f"{target.name} is not a run or an adapter, so there is nothing to merge.")
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"There is no dtype '{dtype}'. Choose from: {', '.join(DTYPES)}.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output} already exists. Choose a new or empty folder.")
    files.check_writable(output)
    models = TargetModels(target)
    dtype = dtype or next((name for name, kind in DTYPES.items() if kind == models.base.config.dtype), "fp32")
    prompts = [models.encoder.prompt(text).ids.tolist() for text in PROMPTS]

    events.say(f"Merging {target.name} into {target.config.model.name}.")
    trained_in, models.dtype = models.dtype, models.dtype if target.config.adapter.quantized_bits else torch.float32
    merged = models.load_tuned()
    expected = next_token_logprobs(merged, prompts)
    if target.adapter:
        del merged
        merged = merge_in_memory(models.base, target.adapter, target.config.adapter.quantized_bits, trained_in)
    for parameter in merged.parameters():  # as they will be stored, while the comparison runs in fp32
        parameter.data = parameter.data.to(DTYPES[dtype]).float()
    difference = gap(expected, next_token_logprobs(merged, prompts))

    output.mkdir(parents=True, exist_ok=True)
    with files.staging(output) as stage:
        merged.to(DTYPES[dtype]).save_pretrained(stage)
        save_prompt_format(models.base, (), stage)
        files.publish(stage, output)
    return {"output": str(output), "dtype": dtype, "gap": difference}
