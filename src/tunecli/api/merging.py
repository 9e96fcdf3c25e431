"""`merge-adapter`: one folder that plain transformers loads."""

import math
from pathlib import Path
from typing import Any

from tunecli.api.encoders import create_encoder
from tunecli.api.targets import Target
from tunecli.data.encoder import Encoder
from tunecli.data.row_encoder import RowEncoder
from tunecli.errors import TunecliError, UserError
from tunecli.events import Events
from tunecli.export import outputs
from tunecli.export.check import GAP_NAMES, LARGE_GAP, affordable_dtype, measure_gap, sample_inputs
from tunecli.export.merge import open_merged
from tunecli.export.source import Source
from tunecli.models.base import open_base
from tunecli.models.devices import DTYPES
from tunecli.models.heads import POOLED_HEAD
from tunecli.models.saving import save_companions
from tunecli.models.sentences import Dense


def open_source(target: Target) -> tuple[Source, RowEncoder]:
    config, folder = target.config, target.folder.path if target.folder else None
    settings = config.model
    if folder and not target.adapter:  # every weight was trained, so the original is no longer needed
        settings = settings.model_copy(update={"name": str(folder), "revision": None})
    base = open_base(settings, trained_in=folder)
    trained_in = DTYPES.get(config.train.precision, DTYPES["fp32"])
    source = Source(base, target.adapter, config.adapter.quantized_bits, trained_in)
    return source, create_encoder(config, base, target.today)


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
    source, encoder = open_source(target)
    dtype = dtype or next((name for name, kind in DTYPES.items() if kind == source.base.config.dtype), "fp32")
    samples = sample_inputs(encoder, target.config.data.max_length)
    stops = stop_ids(target, source, encoder)

    events.say(f"Merging {target.name} into {target.config.model.name}.")
    merged = open_merged(source, events)
    config, parameters = merged.config, sum(map(math.prod, merged.shapes.values()))
    gap, is_pooled = None, source.base.task.pooled
    with outputs.writing(output, parameters * DTYPES[dtype].itemsize) as stage:
        merged.save(stage, DTYPES[dtype], events)
        head = Dense(merged.read(f"{POOLED_HEAD}.weight"), merged.read(f"{POOLED_HEAD}.bias")) if is_pooled else None
        del merged
        config.dtype = config.get_text_config().dtype = DTYPES[dtype]
        if stops:
            config.get_text_config().eos_token_id = stops[0] if len(stops) == 1 else stops
        config.save_pretrained(stage)
        save_companions(source.base, stage, stops, head)

        if check and (precision := affordable_dtype(parameters)):
            events.say("Checking it against base plus adapter.")
            gap = measure_gap(source, stage, config, samples, precision)
            _refuse_large(gap, dtype)
        elif check:
            events.warn("The merged model was not checked against base plus adapter: it doesn't fit in free memory.")
        outputs.publish_folder(stage, output, overwrite)
    if is_pooled:
        events.say(
            "Load it with sentence-transformers, whose `encode` gives the logits. For a classifier that transformers "
            "loads, train with method.keep_pooling: false."
        )
    return {"output": str(output), "dtype": dtype, "gap": gap}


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
