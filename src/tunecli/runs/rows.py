"""Reads a run's own rows again from its data."""

from tunecli.config.schema import DataSettings
from tunecli.data.dataset.splits import Splits, load_splits
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.row_kind import RowEncoder
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.methods import create_method
from tunecli.runs.record import RunRecord
from tunecli.runs.targets import Target
from tunecli.tasks.registry import find_row_kind
from tunecli.terminal import plural


def legacy_data_settings(settings: DataSettings, record: RunRecord | None) -> DataSettings:
    """Returns settings that read as an earlier release did, which passed over pictures and took rows now refused."""
    if not (record and record.predates_corrections):
        return settings
    return settings.model_copy(update={"bad_rows": "skip", "columns": settings.columns | {"images": "none"}})


def is_same_data(record: RunRecord, name: str, rows: ExampleSet | None) -> bool:
    """Tells whether this is the run's "train" or "eval" set: by its tokens, unless those were corrected since."""
    if (rows.fingerprint() if rows else None) == record.data_fingerprints[name]:
        return True
    return record.predates_corrections and rows is not None and bool(rows.store.report.corrections)


def correction_notice(record: RunRecord, settings: DataSettings, **sets: ExampleSet | None) -> str | None:
    """Describes what was corrected in the `train` and `eval` sets since an earlier release read them."""
    stores = dict.fromkeys(
        rows.store for name, rows in sets.items() if rows and rows.fingerprint() != record.data_fingerprints[name]
    )
    corrections = [each for store in stores for each in store.report.corrections.items()]
    if not (corrections and record.predates_corrections):
        return None
    lines = [
        "An earlier tunecli started this run, and misread some rows. They are corrected now, so other changes to the "
        "data would go unnoticed:",
        *(f"  In {plural(count, 'row')} (first: {first}), {note}." for note, (count, first) in corrections),
    ]
    held_out = sets.get("eval")
    if held_out and not isinstance(settings.eval, list) and held_out.fingerprint() != record.data_fingerprints["eval"]:
        lines.append("The held-out rows are drawn anew, and some may have been trained on. `eval --data` takes others.")
    return "\n".join(lines)


def own_splits(target: Target, encoder: RowEncoder, events: Events) -> Splits:
    assert target.record
    splits = _load(target, target.config.data, encoder, events)
    record = target.record
    if not (is_same_data(record, "train", splits.train) and is_same_data(record, "eval", splits.held_out)):
        raise UserError("It has changed since the run was trained.")
    return splits


def training_rows(target: Target, encoder: RowEncoder) -> ExampleSet | None:
    """Returns the run's training rows, or None if they are gone or have changed, or if the target is not a run."""
    if target.record is None:
        return None
    data = target.config.data
    settings = data.model_copy(update={"eval": "none"} if isinstance(data.eval, list) else {})
    try:
        rows = _load(target, settings, encoder, Events()).train
    except UserError:
        return None
    return rows if is_same_data(target.record, "train", rows) else None


def _load(target: Target, settings: DataSettings, encoder: RowEncoder, events: Events) -> Splits:
    config = target.config
    kind = find_row_kind(create_method(config).row_kind)
    return load_splits(legacy_data_settings(settings, target.record), encoder, kind, config.train.seed, events)
