from collections.abc import Sequence
from typing import Any

from tunecli.callbacks import create_callbacks
from tunecli.callbacks.console import reporting
from tunecli.config import Config
from tunecli.config.loading import ConfigSource, load_config
from tunecli.data.dataset.early_faults import check_run_data
from tunecli.errors import UserError
from tunecli.methods import Method, create_method
from tunecli.runs.inheritance import inherit_adapter
from tunecli.tasks.registry import find_row_kind


def check(config: ConfigSource, *, overrides: Sequence[str] = (), show: int = 2, quiet: bool = False) -> dict[str, Any]:
    """Show what a config would train, with its first `show` rows decoded. No weights are loaded."""
    if show < 0:
        raise UserError(f"show can't be {show}; expected 0 or more.")
    settings = load_config(config, overrides)
    method = create_method(settings)
    settings = inherit_adapter(settings)
    create_callbacks(settings)  # for its errors
    check_data(settings, method)
    with reporting(quiet) as events:
        from tunecli.training.check import run_check

        return run_check(settings, method, show, events)


def check_data(config: Config, method: Method) -> None:
    """Raises the faults of the data files that can be found without the model."""
    kind = find_row_kind(method.row_kind)
    if not (config.adapter.start and kind.has_open_options):  # which that run may have settled
        check_run_data(config.data, kind)
