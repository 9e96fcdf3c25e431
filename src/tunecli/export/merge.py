"""Merges an adapter into its base, as one folder that plain transformers loads."""

from pathlib import Path
from typing import Any

import torch

from tunecli.errors import TunecliError, UserError
from tunecli.events import Events
from tunecli.export import outputs
from tunecli.export.check import GAP_NAMES, LARGE_GAP, Predictor, check_written, load_predictor
from tunecli.export.in_memory import LoadedModel
from tunecli.export.source import Merged, Source, open_source
from tunecli.export.streaming import StreamedModel
from tunecli.models.config_files import save_config, save_licences
from tunecli.models.devices import DTYPES, free_memory
from tunecli.models.stored import NotStreamable
from tunecli.models.weights import build_skeleton
from tunecli.runs.targets import Target
from tunecli.tasks.loading import open_model
from tunecli.terminal import gibibytes


def open_merged(source: Source, events: Events) -> Merged:
    try:
        return StreamedModel(source)
    except NotStreamable as reason:
        needed, free = 4 * build_skeleton(source.base).num_parameters(), free_memory(torch.device("cpu"))
        message = f"The whole model has to be loaded, since {reason}. That takes {gibibytes(needed)}"
        if needed > free:
            raise UserError(f"{message}, and {gibibytes(free)} is free. Use a machine with more memory.") from None
        events.say(f"{message}.")
    return LoadedModel(source)


def run_merge(
    target: Target, output: Path, dtype: str | None, events: Events, *, overwrite: bool, check: bool
) -> dict[str, Any]:
    if target.folder is None:
        raise UserError(f"{target.name} is not a run or an adapter, so there is nothing to merge.")
    if dtype is not None and dtype not in DTYPES:
        raise UserError(f"There is no dtype '{dtype}'. Choose from: {', '.join(DTYPES)}.")
    outputs.check_folder(output, overwrite, inputs=[target.folder.path, Path(target.config.model.name)])
    target.check_output(output)
    source, encoder = open_source(target)
    dtype = dtype or next((name for name, kind in DTYPES.items() if kind == source.base.config.dtype), "fp32")
    origins = [target.config.model, target.config.model.in_folder(target.folder.path)]

    if_lost = "Use the adapter unmerged." if dtype == "fp32" else "Merge with --dtype fp32, which loses nothing."
    events.say(f"Merging {target.name} into {target.config.model.name}.")
    merged = open_merged(source, events)
    config, parameters = merged.config, build_skeleton(source.base, whole=True).num_parameters()
    checked: dict[str, Any] = {"gap": None, "tuning": None}
    with outputs.writing(output, parameters * DTYPES[dtype].itemsize) as stage:
        merged.save(stage, DTYPES[dtype], events)
        config.dtype = config.get_text_config().dtype = DTYPES[dtype]
        source.base.adjust_merged_config(config, target.config.model)
        save_config(config, origins, stage)
        source.base.save_other_files(stage, origins, merged.read)
        save_licences(origins, stage)
        del merged
        if advice := source.base.usage.advice:
            (stage / "README.md").write_text(f"{advice}\n", encoding="utf-8")

        if check:
            written = Source(open_model(source.base.settings.in_folder(stage)))

            def load(in_fp32: bool) -> Predictor:
                return load_predictor(written.for_inputs(encoder), in_fp32)  # by now, that has read the rows

            checked = check_written(target, source, encoder, load, if_lost, events)
        if checked["gap"]:
            _refuse_large(checked["gap"], dtype)
        for path in stage.iterdir():
            target.check_output(output / path.name)
        description = source.base.complete_description(target).model_dump(mode="json") if target.record else None
        if target.adapter:
            target.check_base()  # it may have been rewritten meanwhile
        outputs.publish_folder(stage, output, overwrite, {"description": description} if description else {})
    if advice:
        events.say(advice)
    return {"output": str(output), "dtype": dtype, **checked}


def _refuse_large(gap: dict[str, float], dtype: str) -> None:
    name, size = next(iter(gap.items()))
    if not size <= LARGE_GAP:  # NaN too
        advice = (
            "Use the adapter unmerged." if dtype == "fp32" else f"Rounding to {dtype} may be why: try --dtype fp32."
        )
        raise TunecliError(
            f"The merged model doesn't behave like base plus adapter: the {GAP_NAMES[name]} is {size:.2g}, and the "
            f"limit is {LARGE_GAP}. Nothing was written. {advice}"
        )
