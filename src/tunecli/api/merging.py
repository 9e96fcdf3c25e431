"""`merge-adapter`: one folder that plain transformers loads."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tunecli.api.encoders import create_encoder
from tunecli.api.export_check import check_written
from tunecli.api.prompt_format import restore_prompts
from tunecli.api.serving import TargetModels
from tunecli.api.targets import Target
from tunecli.api.training_data import TrainingData
from tunecli.config.schema import ModelSettings
from tunecli.data.encoder import Encoder
from tunecli.data.row_encoder import RowEncoder
from tunecli.errors import TunecliError, UserError
from tunecli.events import Events
from tunecli.export import outputs
from tunecli.export.card import loading_advice
from tunecli.export.check import GAP_NAMES, LARGE_GAP, Predictor, load_predictor
from tunecli.export.merge import open_merged
from tunecli.export.source import Source
from tunecli.models.base import BaseModel, open_base
from tunecli.models.devices import DTYPES
from tunecli.models.heads import POOLED_HEAD
from tunecli.models.hub import read_json
from tunecli.models.own_files import save_config
from tunecli.models.saving import save_companions
from tunecli.models.sentences import Dense
from tunecli.runs import ModelDescription
from tunecli.runs.fingerprint import has_same_weights


def open_source(target: Target) -> tuple[Source, RowEncoder]:
    config, folder = target.config, target.folder
    trained_in = DTYPES.get(config.train.precision, DTYPES["fp32"])
    if folder and target.adapter:
        start = Source(
            open_base(config.model, folder.path), folder.start, target.description.quantized_bits, trained_in
        )
        source = replace(start, adapter=target.adapter, is_tuned=True, start=start)
    else:  # a whole model, which needs its base only to be measured against
        base = open_base(_in_folder(config.model, folder.path), folder.path) if folder else open_base(config.model)
        source = Source(base, is_tuned=bool(target.description.base_model), start=_original(target, base))
    restore_prompts(target, encoder := create_encoder(config, source.base, target.today))
    return source, encoder


def _original(target: Target, tuned: BaseModel) -> Source | None:
    """The base of a whole model that tunecli trained or merged, unless it is gone or has changed."""
    described = target.description.base_model
    name = target.config.model.name if target.record else described.get("name")
    if not name or has_same_weights(name, described) is False:
        return None
    settings = tuned.settings.model_copy(update={"name": name, "revision": described.get("revision")})
    try:
        base = open_base(settings, Path(tuned.settings.name), tuned.task)
    except UserError:
        return None
    return Source(base, None, target.description.quantized_bits, base.config.dtype or DTYPES["fp32"])


def _in_folder(settings: ModelSettings, folder: Path) -> ModelSettings:
    return settings.model_copy(update={"name": str(folder), "revision": None})


def stop_ids(target: Target, source: Source, encoder: RowEncoder) -> list[int]:
    """A run has saved its own. For anything else, the template's end of turn joins those of the base."""
    if not isinstance(encoder, Encoder):
        return []
    known = source.base.stop_ids
    if target.record or not encoder.wraps_prompts:
        return known
    end_of_turn = encoder.vocabulary.added.get(encoder.chat.template.turn_end.stop)
    return known if end_of_turn is None or end_of_turn in known else [end_of_turn, *known]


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
    stops = stop_ids(target, source, encoder)
    origins = [target.config.model, _in_folder(target.config.model, target.folder.path)]

    events.say(f"Merging {target.name} into {target.config.model.name}.")
    merged = open_merged(source, events)
    config, parameters = merged.config, sum(map(math.prod, merged.shapes.values()))
    checked: dict[str, Any] = {"gap": None, "tuning": None}
    is_pooled = source.base.task.pooled
    with outputs.writing(output, parameters * DTYPES[dtype].itemsize) as stage:
        merged.save(stage, DTYPES[dtype], events)
        head = Dense(merged.read(f"{POOLED_HEAD}.weight"), merged.read(f"{POOLED_HEAD}.bias")) if is_pooled else None
        del merged
        config.dtype = config.get_text_config().dtype = DTYPES[dtype]
        if stops and not set(stops) <= _own_stops(target.config.model, config):
            config.get_text_config().eos_token_id = stops[0] if len(stops) == 1 else stops
        save_config(config, origins, stage)
        save_companions(source.base, stage, stops, head, origins)
        if advice := loading_advice(source.base.task):
            (stage / "README.md").write_text(f"{advice}\n", encoding="utf-8")

        if check:
            way_on = "Use the adapter unmerged." if dtype == "fp32" else "Merge with --dtype fp32, which loses nothing."
            load = partial(_load_merged, source.base, stage, config)
            checked = check_written(target, source, encoder, load, way_on, events)
        if checked["gap"]:
            _refuse_large(checked["gap"], dtype)
        for path in stage.iterdir():
            target.check_output(output / path.name)
        facts = {"description": _description(target, encoder).model_dump(mode="json")} if target.record else {}
        outputs.publish_folder(stage, output, overwrite, facts)
    if advice:
        events.say(advice)
    return {"output": str(output), "dtype": dtype, **checked}


def _description(target: Target, encoder: RowEncoder) -> ModelDescription:
    """With what a run of the first release didn't record, since the merged folder has no rows to tell it from."""
    if target.description.prompts or not isinstance(encoder, Encoder):
        return target.description
    known = TrainingData(TargetModels(target))
    return target.description.model_copy(update={"prompts": known.prompts, "labels": known.labels})


def _own_stops(model: ModelSettings, config: Any) -> set[int | None]:
    """The tokens that the base's own files stop at."""
    generation = read_json(model, "generation_config.json") or {}
    named = (config.get_text_config().eos_token_id, generation.get("eos_token_id"))
    return {number for ids in named for number in (ids if isinstance(ids, list) else [ids])}


def _load_merged(base: BaseModel, folder: Path, config: Any, in_fp32: bool) -> Predictor:
    settings = _in_folder(base.settings, folder)
    written = replace(base, settings=settings, config=config) if base.task.generates else open_base(settings)
    return load_predictor(Source(written), in_fp32)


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
