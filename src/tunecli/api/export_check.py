"""The check that every merge and export runs on what it has written."""

from dataclasses import asdict
from typing import Any

from tunecli.api.run_rows import training_rows
from tunecli.api.targets import Target
from tunecli.data.row_encoder import RowEncoder
from tunecli.events import Events
from tunecli.export.check import Loader, affordable_bytes, compare
from tunecli.export.samples import Inputs, sample_inputs, some_rows
from tunecli.export.share import MOST_NOISE
from tunecli.export.source import Source
from tunecli.models.loading import build_skeleton

_LEAST_KEPT = 0.9


def check_written(
    target: Target,
    source: Source,
    encoder: RowEncoder,
    written: Loader,
    way_on: str,
    events: Events,
    control: Loader | None = None,
) -> dict[str, Any]:
    """Returns `gap` and `tuning`, each None if it wasn't measured, and warns with `way_on` if tuning was lost.

    `control` is the base, written in the same way.
    """
    if not (size := affordable_bytes(build_skeleton(source.base).num_parameters())):
        events.warn("The model was not checked against the trained one: it doesn't fit in free memory.")
        return {"gap": None, "tuning": None}
    events.say("Checking it against the trained model.")
    if source.is_tuned and not source.start:
        events.warn("The share of the tuning that is kept was not measured: the base is gone, or has changed.")
    examples = training_rows(target, encoder) if source.start else None
    inputs = Inputs(sample_inputs(encoder, target.config.data.max_length), some_rows(examples) if examples else [])
    gap, share = compare(source, inputs, written, control, size == 4, events)
    if share is None:
        return {"gap": gap, "tuning": None}
    if share.kept is not None and share.kept < _LEAST_KEPT:
        events.warn(f"Only {max(share.kept, 0):.0%} of the tuning survives rounding. {way_on}")
    elif share.kept is None or share.error > MOST_NOISE:
        events.warn(
            f"Rounding moves the outputs {share.error:,.1f} times as far as the tuning did, so the tuning may not "
            f"show. {way_on}"
        )
    return {"gap": gap, "tuning": asdict(share) | {"measured_on": "training rows" if inputs.rows else "samples"}}
