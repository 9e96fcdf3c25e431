"""`export --format onnx`."""

import math
from pathlib import Path
from typing import Any

import torch

from tunecli import files
from tunecli.api.merging import open_source
from tunecli.api.targets import Target
from tunecli.errors import TunecliError, UserError
from tunecli.events import Events
from tunecli.export import outputs
from tunecli.export.check import sample_inputs
from tunecli.export.merge import merge_in_memory
from tunecli.export.onnx_graph import MARK, onnx_error, write_onnx
from tunecli.models.task_scorers import TaskScorer, create_scorer

_LARGE_ERROR = 1e-3


def run_onnx_export(target: Target, output: Path, events: Events, *, overwrite: bool) -> dict[str, Any]:
    _check_outputs(output, overwrite)
    source, encoder = open_source(target)
    if source.base.task.generates:
        raise UserError(f"{target.name} generates text, and ONNX export is for the other tasks. Use --format gguf.")
    if source.base.pooling and not source.base.pooling.text_format.pools_prompt:
        raise UserError(
            f"{target.name} leaves its prompt out of the pooling, which a graph can't tell from the text. "
            "Use `tunecli merge-adapter` and sentence-transformers."
        )
    events.say(f"Exporting {target.name} as ONNX.")
    scorer = create_scorer(merge_in_memory(source).requires_grad_(False), source.base, torch.float32)
    assert isinstance(scorer, TaskScorer)
    samples = sample_inputs(encoder, target.config.data.max_length)
    with outputs.writing(output.parent, 4 * sum(math.prod(each.shape) for each in scorer.parameters())) as stage:
        inputs = write_onnx(scorer, samples, stage / output.name)
        if not (error := onnx_error(scorer, samples, stage / output.name)) <= _LARGE_ERROR:
            raise TunecliError(
                f"In onnxruntime the graph is off by {error:.2g}, and the limit is {_LARGE_ERROR}. Nothing was "
                "written. Use `tunecli merge-adapter`."
            )
        _check_outputs(output, overwrite)  # again, as exporting takes a while
        output.parent.mkdir(parents=True, exist_ok=True)
        files.publish(stage, output.parent)
    size = output.stat().st_size
    return {"output": str(output), "format": "onnx", "bytes": size, "inputs": inputs, "relative_error": error}


def _check_outputs(output: Path, overwrite: bool) -> None:
    outputs.check_file(output, overwrite, MARK.encode())
    files.check_new_file(output.with_name(f"{output.name}.data"), overwrite and output.exists())
