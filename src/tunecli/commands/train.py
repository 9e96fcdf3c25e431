from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from tunecli.callbacks import check_hooks, create_callbacks
from tunecli.callbacks.console import reporting
from tunecli.commands.check import check_data
from tunecli.config import Config, ConfigSource, load_config
from tunecli.distributed import launch
from tunecli.errors import UserError
from tunecli.methods import Method, create_method
from tunecli.runs.folder import RunFolder, output_of
from tunecli.runs.inheritance import inherit_adapter
from tunecli.runs.targets import data_sources, model_paths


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
    if resume or overwrite:
        settings = settings.with_values({"output": output_of(settings, config)})
    method = create_method(settings)
    settings = inherit_adapter(settings)
    own = list(callbacks)
    for callback in own:
        check_hooks(callback, "callbacks")
    is_main, listeners = launch.rank() == 0, []
    if is_main:
        listeners = [*create_callbacks(settings), *own]
        RunFolder(settings.output).check_free(resume or overwrite)
    _refuse_overwriting_inputs(settings, method)
    if not resume:  # which may read its rows as an earlier release did
        check_data(settings, method)
    with reporting(quiet or not is_main, listeners) as events:
        from tunecli.training.run import run_training

        return run_training(settings, method, events, resume=resume, overwrite=overwrite)


def _refuse_overwriting_inputs(config: Config, method: Method) -> None:
    folder = RunFolder(config.output)
    for name in (*model_paths(config), *method.other_models, *data_sources(config)):
        if folder.is_run and Path(name).exists() and folder.holds(Path(name)):
            raise UserError(f"{name} is an input, and the run in {folder.path} would replace it. Set another `output`.")
