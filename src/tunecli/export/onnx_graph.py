"""A classifier or an embedding model as an ONNX graph, with its pooling and head inside."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunecli.data.examples import TokenSequence
from tunecli.errors import TunecliError, first_line
from tunecli.export.check import Predictor, relative_error
from tunecli.models.task_scorers import PictureScorer, TaskScorer, TextScorer

MARK = "tunecli"  # the producer's name, which a file starts with


class _Graph(nn.Module):
    def __init__(self, scorer: TaskScorer, names: Sequence[str]) -> None:
        super().__init__()
        self.scorer, self._names = scorer, names

    def forward(self, *tensors: Tensor) -> Tensor:
        inputs = dict(zip(self._names, tensors, strict=True))
        if isinstance(self.scorer, TextScorer):
            return self.scorer.from_tensors(inputs, inputs["attention_mask"])
        return self.scorer.model(**inputs).logits


def write_onnx(scorer: TaskScorer, samples: Sequence[TokenSequence], path: Path) -> list[str]:
    """Returns the names of the inputs."""
    inputs, task = _inputs(scorer, samples[1:]), scorer.base.task
    axes = {0: "batch"} if isinstance(scorer, PictureScorer) else {0: "batch", 1: "length"}
    try:
        program: Any = torch.onnx.export(
            _Graph(scorer, list(inputs)).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["logits" if task.has_head else "sentence_embedding"],
            dynamic_shapes={"tensors": (axes,) * len(inputs)},
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        reason = first_line(error.__cause__ or error)
        raise TunecliError(f"torch can't export this model to ONNX: {reason}. Use `tunecli merge-adapter`.") from error
    program.model.producer_name = MARK
    if task.has_labels:
        program.model.metadata_props["labels"] = json.dumps(task.labels, ensure_ascii=False)
    program.save(path, external_data=False)  # over 2 GB, the weights still go to a file beside it
    return list(inputs)


@torch.no_grad()
def onnx_error(scorer: TaskScorer, samples: Sequence[TokenSequence], path: Path) -> float:
    """onnxruntime against torch, at other batch sizes and lengths than the graph was traced with."""
    run = _open_graph(scorer, path)
    errors = [relative_error(run(batch), torch.stack(scorer(batch))) for batch in (samples, samples[:1])]
    return float(torch.tensor(errors).max())


def onnx_predictor(scorer: TaskScorer, path: Path) -> Predictor:
    run = _open_graph(scorer, path)
    return lambda sequence: run([sequence])


def _open_graph(scorer: TaskScorer, path: Path) -> Callable[[Sequence[TokenSequence]], Tensor]:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(batch: Sequence[TokenSequence]) -> Tensor:
        (outputs,) = session.run(None, {name: each.numpy() for name, each in _inputs(scorer, batch).items()})
        return torch.from_numpy(outputs)

    return run


def _inputs(scorer: TaskScorer, samples: Sequence[Any]) -> dict[str, Tensor]:
    if isinstance(scorer, PictureScorer):
        return {"pixel_values": scorer.pixels(samples)}
    assert isinstance(scorer, TextScorer)
    return scorer.tensors(samples, segments="token_type_ids" in scorer.base.tokenizer.model_input_names)
