"""A run's own rows, read again from its data."""

from tunecli.api.targets import Target
from tunecli.data.row_encoder import RowEncoder
from tunecli.data.splits import load_splits
from tunecli.data.store import ExampleSet
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.methods import create_method


def training_rows(target: Target, encoder: RowEncoder) -> ExampleSet | None:
    """None if they are gone or have changed, or if the target is not a run."""
    config, record = target.config, target.record
    if record is None:
        return None
    settings = config.data.model_copy(update={"eval": "none"} if isinstance(config.data.eval, list) else {})
    try:
        rows = load_splits(settings, encoder, create_method(config).row_kind, config.train.seed, Events()).train
    except UserError:
        return None
    return rows if rows.fingerprint() == record.data_fingerprints["train"] else None
