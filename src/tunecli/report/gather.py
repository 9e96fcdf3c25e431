"""`report`: measures a run and describes its data. What can't be had is replaced by the reason."""

from dataclasses import replace
from typing import Any

from tunecli.data.dataset.statistics import describe
from tunecli.errors import UserError
from tunecli.evaluation.comparison import run_evaluation
from tunecli.events import Events
from tunecli.inference.options import EvalOptions
from tunecli.inference.trained import TrainedModel
from tunecli.report.content import RunContent, worth_answering
from tunecli.runs import RunRecord
from tunecli.runs.rows import own_splits
from tunecli.runs.targets import Target


def gather(name: str, target: Target, options: EvalOptions, events: Events) -> RunContent:
    folder, record = target.folder, target.record
    content = RunContent(name, target.config.to_dict(), record, [])
    if folder and record:
        # The target's config has the run's own tokenizer in place of the one that it was trained from.
        content.config, content.lines = folder.read_config().to_dict(), folder.read_metrics()
        if folder.is_checkpoint:
            content.lines = [line for line in content.lines if line["step"] <= record.steps]
    has_weights = folder is not None and (folder.has_adapter or folder.has_model)
    if record and not has_weights:
        content.why_no_result = _why_no_weights(record, content.steps)
    else:
        try:
            comparison = run_evaluation(target, options, events, worth_answering)
            content.result, content.rows = comparison.result, comparison.rows
        except UserError as error:
            if options.data or options.generate:  # a measurement that was asked for by name is owed
                raise
            content.why_no_result = str(error)
    if record:
        try:
            # Without weights the folder has no tokenizer either, so the base's is used.
            content.statistics = _statistics(target if has_weights else replace(target, folder=None))
        except UserError as error:
            content.why_no_statistics = f"The data can't be described. {error}"
    return content


def _why_no_weights(record: RunRecord, steps: int) -> str:
    place = f"step {steps:,} of {record.total_steps:,}"
    match record.status:
        case "failed":
            return f"The run failed after {place}, so it has no result to measure. {record.error or ''}".strip()
        case "stopped":
            return f"The run was stopped after {place}, so it has no result to measure. --resume continues it."
        case "running":
            return f"The run is at {place}: it is still training, or was killed. It has no result to measure yet."
        case "finished":
            return "The run finished, but its weights are no longer in its folder."


def _statistics(target: Target) -> dict[str, Any]:
    return describe(own_splits(target, TrainedModel(target).encoder, Events()))
