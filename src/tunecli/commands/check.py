from collections.abc import Sequence
from typing import Any

from tunecli.callbacks import create_callbacks
from tunecli.callbacks.console import reporting
from tunecli.config.loading import ConfigSource, load_config
from tunecli.errors import UserError
from tunecli.methods import create_method
from tunecli.runs.inheritance import inherit_adapter


def check(config: ConfigSource, *, overrides: Sequence[str] = (), show: int = 2, quiet: bool = False) -> dict[str, Any]:
    """Show what a config would train, with its first `show` rows decoded. No weights are loaded."""
    if show < 0:
        raise UserError(f"show can't be {show}; expected 0 or more.")
    settings = load_config(config, overrides)
    method = create_method(settings)
    settings = inherit_adapter(settings)
    create_callbacks(settings)  # for its errors
    with reporting(quiet) as events:
        from tunecli.training.check import run_check

        return run_check(settings, method, show, events)
