"""`merge-adapter`: one folder that plain transformers loads."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunecli.data.row_kind import RowEncoder
from tunecli.errors import TunecliError, UserError
from tunecli.events import Events
from tunecli.export import outputs
from tunecli.export.check import GAP_NAMES, LARGE_GAP, check_written, load_predictor
from tunecli.export.folding import open_merged
from tunecli.export.source import Source
from tunecli.models.base import BaseModel
from tunecli.models.devices import DTYPES
from tunecli.models.own_files import save_config
from tunecli.runs.fingerprint import has_same_weights
from tunecli.runs.targets import Target
from tunecli.tasks.loading import open_model


def open_source(target: Target) -> tuple[Source, RowEncoder]:
    config, folder = target.config, target.folder
    # A whole model needs its base only to be measured against.
    settings = config.model.in_folder(folder.path) if folder and not target.adapter else config.model
    base, encoder = open_model(settings, folder.path if folder else None).restore(target)
    if folder and target.adapter:
        trained_in = DTYPES.get(config.train.precision, DTYPES["fp32"])
        start = Source(base, folder.start, target.description.quantized_bits, trained_in)
        return replace(start, adapter=target.adapter, is_tuned=True, start=start), encoder
    return Source(base, is_tuned=bool(target.description.base_model), start=_original(target, base)), encoder


def _original(target: Target, tuned: BaseModel) -> Source | None:
    """The base of a whole model that tunecli trained or merged, unless it is gone or has changed."""
    described = target.description.base_model
    name = target.config.model.name if target.record else described.get("name")
    if not name or has_same_weights(name, described) is False:
        return None
    settings = tuned.settings.model_copy(update={"name": name, "revision": described.get("revision")})
    try:
        base = open_model(settings, Path(tuned.settings.name), tuned.task)
    except UserError:
        return None
    return Source(base, None, target.description.quantized_bits, base.config.dtype or DTYPES["fp32"])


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

    events.say(f"Merging {target.name} into {target.config.model.name}.")
    merged = open_merged(source, events)
    config, parameters = merged.config, sum(map(math.prod, merged.shapes.values()))
    checked: dict[str, Any] = {"gap": None, "tuning": None}
    with outputs.writing(output, parameters * DTYPES[dtype].itemsize) as stage:
        merged.save(stage, DTYPES[dtype], events)
        config.dtype = config.get_text_config().dtype = DTYPES[dtype]
        source.base.adjust_merged_config(config, target.config.model)
        save_config(config, origins, stage)
        source.base.save_companions(stage, origins, merged.read)
        del merged
        if advice := source.base.usage.advice:
            (stage / "README.md").write_text(f"{advice}\n", encoding="utf-8")

        if check:
            way_on = "Use the adapter unmerged." if dtype == "fp32" else "Merge with --dtype fp32, which loses nothing."
            load = partial(load_predictor, Source(open_model(source.base.settings.in_folder(stage))))
            checked = check_written(target, source, encoder, load, way_on, events)
        if checked["gap"]:
            _refuse_large(checked["gap"], dtype)
        for path in stage.iterdir():
            target.check_output(output / path.name)
        facts = (
            {"description": source.base.complete_description(target).model_dump(mode="json")} if target.record else {}
        )
        outputs.publish_folder(stage, output, overwrite, facts)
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
