"""Exports a classifier or an embedding model as an ONNX graph, and checks it in onnxruntime."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from tunecli import files
from tunecli.data.examples import TokenSequence
from tunecli.errors import TunecliError, UserError, first_line
from tunecli.events import Events
from tunecli.export import outputs
from tunecli.export.check import check_written, relative_error
from tunecli.export.in_memory import load_dense_base, merge_in_memory
from tunecli.export.source import open_source
from tunecli.runs.targets import Target
from tunecli.scoring.sequence_scorer import SequenceScorer
from tunecli.tasks.sequence_model import SequenceModel

_LARGE_ERROR = 1e-3
_MARK = "tunecli"  # the producer's name, which a file starts with


def run_onnx_export(target: Target, output: Path, events: Events, *, overwrite: bool, check: bool) -> dict[str, Any]:
    _check_outputs(target, output, overwrite)
    source, encoder = open_source(target)
    if source.base.export_format != "onnx":
        raise UserError(f"{target.name} generates text, and ONNX export is for the other tasks. Use --format gguf.")
    base = cast(SequenceModel, source.base)
    base.check_export(target.name)
    events.say(f"Exporting {target.name} as ONNX.")
    model = merge_in_memory(load_dense_base(source, torch.float32), source)
    scorer = cast(SequenceScorer, base.create_scorer(model.requires_grad_(False), torch.float32))
    samples = base.sample_inputs(encoder, base.resolve_data(target.config.data).max_length)
    with outputs.writing(output, 4 * sum(math.prod(each.shape) for each in scorer.parameters())) as stage:
        inputs = write_onnx(base, scorer, samples, stage / output.name)
        run = _open_graph(scorer, stage / output.name)
        with torch.no_grad():  # at other batch sizes and lengths than the graph was traced with
            errors = [relative_error(run(batch), torch.stack(scorer(batch))) for batch in (samples, samples[:1])]
        if not (error := float(torch.tensor(errors).max())) <= _LARGE_ERROR:
            raise TunecliError(
                f"In onnxruntime the graph is off by {error:.2g}, and the limit is {_LARGE_ERROR}. Nothing was "
                "written. Use `tunecli merge-adapter`."
            )
        tuning = None
        if check and source.is_tuned:
            written, advice = (lambda sequence: run([sequence])), "Use the adapter unmerged."
            tuning = check_written(target, source, encoder, lambda _: written, advice, events)["tuning"]
        _check_outputs(target, output, overwrite)  # again, as exporting takes a while
        if target.adapter:
            target.check_base()  # it may have been rewritten meanwhile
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
    outputs.check_file(output, overwrite, _MARK.encode())
    files.check_new_file(weights, overwrite and output.exists())


class _Graph(nn.Module):
    def __init__(self, scorer: SequenceScorer, names: Sequence[str]) -> None:
        super().__init__()
        self.scorer, self._names = scorer, names

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.scorer.run_padded(dict(zip(self._names, tensors, strict=True)))


def write_onnx(base: SequenceModel, scorer: SequenceScorer, samples: Sequence[TokenSequence], path: Path) -> list[str]:
    """Writes the graph, and returns the names of its inputs."""
    inputs, axes = scorer.padded_inputs(samples[1:]), dict(enumerate(scorer.dynamic_axes))
    try:
        program: Any = torch.onnx.export(
            _Graph(scorer, list(inputs)).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=[base.output_name],
            dynamic_shapes={"tensors": (axes,) * len(inputs)},
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise TunecliError(f"torch can't export this model to ONNX: {reason}. Use `tunecli merge-adapter`.") from error
    program.model.producer_name = _MARK
    if base.task.labels:
        program.model.metadata_props["labels"] = json.dumps(base.task.labels, ensure_ascii=False)
    if base.task.multi_label:
        program.model.metadata_props["problem_type"] = base.config.problem_type
        program.model.metadata_props["thresholds"] = json.dumps(base.task.thresholds)
    program.save(path, external_data=False)  # over 2 GB, the weights still go to a file beside it
    return list(inputs)


def _open_graph(scorer: SequenceScorer, path: Path) -> Callable[[Sequence[TokenSequence]], Tensor]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(batch: Sequence[TokenSequence]) -> Tensor:
        (outputs,) = session.run(None, {name: each.numpy() for name, each in scorer.padded_inputs(batch).items()})
        return torch.from_numpy(outputs)

    return run
