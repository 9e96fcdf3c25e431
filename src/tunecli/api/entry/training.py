"""`train`."""

from collections.abc import Iterable, Sequence
from typing import Any

from tunecli import launch
from tunecli.api.inheritance import inherit_adapter
from tunecli.api.reporting import reporting
from tunecli.callbacks import check_hooks, create_callbacks
from tunecli.config import ConfigSource, load_config
from tunecli.errors import UserError
from tunecli.methods import create_method
from tunecli.runs import RunFolder


def train(
    config: ConfigSource,
    callbacks: Iterable[object] = (),
    *,
    overrides: Sequence[str] = (),
    resume: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Train from a config file or mapping, and return the content of run.json."""
    if resume and overwrite:
        raise UserError("--resume continues a run and --overwrite replaces it. Pass one of them.")
    settings = load_config(config, overrides)
    method = create_method(settings)
    inherit_adapter(settings)
    own = list(callbacks)
    for callback in own:
        check_hooks(callback, "callbacks")
    is_main, listeners = launch.rank() == 0, []
    if is_main:
        listeners = [*create_callbacks(settings), *own]
        RunFolder(settings.output).check_free(resume or overwrite)
    with reporting(quiet or not is_main, listeners) as events:
        from tunecli.api.training import run_training

        return run_training(settings, method, events, resume=resume, overwrite=overwrite)
