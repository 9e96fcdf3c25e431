"""`export --format onnx`."""

import math
from pathlib import Path
from typing import Any

import torch

from tunecli import files
from tunecli.api.export_check import check_written
from tunecli.api.merging import open_source
from tunecli.api.targets import Target
from tunecli.errors import TunecliError, UserError
from tunecli.events import Events
from tunecli.export import outputs
from tunecli.export.merge import load_dense_base, merge_in_memory
from tunecli.export.onnx_graph import MARK, onnx_error, onnx_predictor, write_onnx
from tunecli.export.samples import sample_inputs
from tunecli.models.task_scorers import TaskScorer, create_scorer

_LARGE_ERROR = 1e-3


def run_onnx_export(target: Target, output: Path, events: Events, *, overwrite: bool, check: bool) -> dict[str, Any]:
    _check_outputs(target, output, overwrite)
    source, encoder = open_source(target)
    if source.base.task.generates:
        raise UserError(f"{target.name} generates text, and ONNX export is for the other tasks. Use --format gguf.")
    if source.base.pooling and not source.base.pooling.text_format.pools_prompt:
        raise UserError(
            f"{target.name} leaves its prompt out of the pooling, which a graph can't tell from the text. "
            "Use `tunecli merge-adapter` and sentence-transformers."
        )
    events.say(f"Exporting {target.name} as ONNX.")
    model = merge_in_memory(load_dense_base(source, torch.float32), source)
    scorer = create_scorer(model.requires_grad_(False), source.base, torch.float32)
    assert isinstance(scorer, TaskScorer)
    samples = sample_inputs(encoder, target.config.data.max_length)
    with outputs.writing(output.parent, 4 * sum(math.prod(each.shape) for each in scorer.parameters())) as stage:
        inputs = write_onnx(scorer, samples, stage / output.name)
        if not (error := onnx_error(scorer, samples, stage / output.name)) <= _LARGE_ERROR:
            raise TunecliError(
                f"In onnxruntime the graph is off by {error:.2g}, and the limit is {_LARGE_ERROR}. Nothing was "
                "written. Use `tunecli merge-adapter`."
            )
        tuning = None
        if check and source.is_tuned:
            written, way_on = onnx_predictor(scorer, stage / output.name), "Use the adapter unmerged."
            tuning = check_written(target, source, encoder, lambda _: written, way_on, events)["tuning"]
        _check_outputs(target, output, overwrite)  # again, as exporting takes a while
        output.parent.mkdir(parents=True, exist_ok=True)
        files.publish(stage, output.parent)
    return {
        "output": str(output),
        "format": "onnx",
        "bytes": output.stat().st_size,
        "inputs": inputs,
        "relative_error": error,
        "tuning": tuning,
    }


def _check_outputs(target: Target, output: Path, overwrite: bool) -> None:
    weights = output.with_name(f"{output.name}.data")
    target.check_output(output)
    target.check_output(weights)
    outputs.check_file(output, overwrite, MARK.encode())
    files.check_new_file(weights, overwrite and output.exists())
