"""Creates the callbacks that a config names, built in or the user's own, and checks their hooks."""

import inspect
import pkgutil
import sys
from pathlib import Path

from tunecli.callbacks.trackers import Tracker
from tunecli.config import Config, Section, validate_section
from tunecli.config.document import guess_types
from tunecli.errors import UserError, first_line, suggest
from tunecli.events import HOOKS

BUILT_IN = {
    "early-stopping": "tunecli.callbacks.early_stopping:EarlyStopping",
    "mlflow": "tunecli.callbacks.trackers:MLflow",
    "tensorboard": "tunecli.callbacks.trackers:TensorBoard",
    "wandb": "tunecli.callbacks.trackers:WeightsAndBiases",
}


def create_callbacks(config: Config) -> list[object]:
    return [_create(config, index) for index in range(len(config.callbacks))]


def check_hooks(callback: object, place: str) -> None:
    """Refuses a callback that would never be called."""
    if isinstance(callback, type):
        raise UserError(f"{place}: {callback.__name__} is a class; pass an instance, {callback.__name__}().")
    name = type(callback).__name__
    for attribute in dir(callback):
        if attribute.startswith("on_") and attribute not in HOOKS and callable(getattr(callback, attribute)):
            raise UserError(f"{place}: {name}.{attribute} is not a hook. {suggest(attribute, HOOKS)}")
    hooks = [hook for hook in HOOKS if hasattr(callback, hook)]
    if not hooks:
        raise UserError(f"{place}: {name} has none of the hooks: {', '.join(HOOKS)}.")
    for hook in hooks:  # or a mistake in on_run_end would show only after all the training
        try:
            inspect.signature(getattr(callback, hook)).bind(None)
        except TypeError:
            raise UserError(f"{place}: {name}.{hook} must take one argument, the event.") from None


def import_dotted(name: str, place: str) -> object:
    """Imports the user's own class or function, from an installed module or one in the working directory."""
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise UserError(f"{place}: '{name}' can't be imported: {first_line(error)}.") from error


def _create(config: Config, index: int) -> object:
    entry, place = config.callbacks[index], config.where("callbacks", index)
    if entry.name not in BUILT_IN and not {":", "."} & set(entry.name):
        raise UserError(
            f"{place}: there is no callback '{entry.name}'. {suggest(entry.name, BUILT_IN)} "
            "Your own is written my_package:MyCallback."
        )
    kind = import_dotted(BUILT_IN.get(entry.name, entry.name), place)
    if isinstance(kind, type) and issubclass(kind, Section):
        section = validate_section(kind, entry.options, config, "callbacks", index)
        check_hooks(section, place)
        if isinstance(section, Tracker):
            section.check_installed(place)
        return section
    if not callable(kind):
        raise UserError(f"{place}: '{entry.name}' is not a class.")
    options = guess_types(entry.options)
    try:
        callback = kind(**options)
    except (TypeError, ValueError) as error:
        raise UserError(f"{place}: {entry.name} can't take these options: {first_line(error)}") from error
    check_hooks(callback, place)
    return callback
