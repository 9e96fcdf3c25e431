"""Calls the user's reward functions as TRL does, and holds them to a time limit and to numbers."""

import asyncio
import copy
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from tunecli.callbacks import import_dotted
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.layouts.names import list_names
from tunecli.data.tokenize.pictures import open_picture
from tunecli.errors import RewardError, UserError, first_line
from tunecli.methods.rewards import RewardSettings
from tunecli.tasks.generate.rewards.base import Batch, Pending, Rollout
from tunecli.tasks.generate.rewards.time_limit import TimeIsUp, call_within, start_within

_ANSWERS = ("prompts", "completions", "completion_ids")
_GIVEN = (*_ANSWERS, "trainer_state", "log_metric", "log_extra")
_PICTURES = ("images", "image")


class OwnFunction:
    def __init__(self, settings: RewardSettings, seconds: float, sets: Sequence[ExampleSet], place: str) -> None:
        self._name, self._seconds = str(settings.name), seconds
        self._function = _find(settings, place)
        parameters = inspect.signature(self._function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._takes = (
            None if any(each.kind is each.VAR_KEYWORD for each in parameters) else [each.name for each in named]
        )
        for store in (examples.store for examples in sets):
            given = [*_GIVEN, *store.report.kept_columns, *(_PICTURES if store.pictures else ())]
            if missing := [each.name for each in named if each.default is each.empty and each.name not in given]:
                raise UserError(
                    f"{place}: {self._name} needs {list_names(missing)}, and {store.report.sources[0]} has no such "
                    f"column. It can take {list_names(given)}."
                )

    def start(self, batch: Batch) -> Pending:
        arguments = {
            name: each for name, each in _arguments(batch).items() if self._takes is None or name in self._takes
        }
        with self._explained(batch):
            result = call_within(self._seconds, partial(self._function, **arguments))
        waiting = start_within(self._seconds, result) if inspect.isawaitable(result) else None

        def finish() -> list[float | None]:
            with self._explained(batch):
                values = waiting() if waiting else result
            return self._checked(values, batch.rollouts)

        return finish

    @contextmanager
    def _explained(self, batch: Batch) -> Iterator[None]:
        try:
            yield
        except TimeIsUp:
            raise self._error(f"took over method.reward_timeout ({self._seconds:g} s)", batch.rollouts) from None
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # the user's code may raise anything
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raised = f"raised {type(error).__name__} ({first_line(error)}; at {frame.filename}:{frame.lineno})"
            raise self._error(raised, batch.rollouts) from error

    def _checked(self, values: Any, rollouts: list[Rollout]) -> list[float | None]:
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple):
            raise self._error(f"returned a {type(values).__name__}, not a list", rollouts)
        if len(values) != len(rollouts):
            raise self._error(f"returned {len(values):,} rewards for {len(rollouts):,} answers", rollouts)
        for value, rollout in zip(values, rollouts, strict=True):
            if not (value is None or _is_number(value)):
                what = f"returned {value!r:.40}, which is neither a finite number nor None, for {rollout.text[:80]!r}"
                raise self._error(what, [rollout])
        return [None if value is None else float(value) for value in values]

    def _error(self, what: str, rollouts: list[Rollout]) -> RewardError:
        sources: dict[str, list[str]] = {}
        for source, line in sorted({(each.row.source, each.row.line) for each in rollouts}):
            sources.setdefault(source, []).append(f"line {line}")
        places = "; ".join(", ".join([source, *lines]) for source, lines in sources.items())
        return RewardError(f"The reward {self._name} {what}, on the answers to {places}.")


def _is_number(value: Any) -> bool:
    try:
        return math.isfinite(value)
    except (TypeError, ValueError, OverflowError):
        return False


def _find(settings: RewardSettings, place: str) -> Callable[..., Any]:
    """Imports a function, or has a class or a factory make one from the reward's options."""
    name, options = str(settings.name), settings.options
    if settings.folder and settings.folder not in sys.path:
        sys.path.append(settings.folder)
    found: Any = import_dotted(name, place)
    try:
        parameters = inspect.signature(found).parameters.values()
        takes_answers = any(each.name in _ANSWERS or each.kind is each.VAR_KEYWORD for each in parameters)
        function = partial(found, **options) if takes_answers and not inspect.isclass(found) else found(**options)
        inspect.signature(function)
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{place}: {name} is no reward ({first_line(error)}). Write it as f(prompts, completions, **columns)."
        ) from error
    return function


def _arguments(batch: Batch) -> dict[str, Any]:
    """Returns TRL's arguments, as copies, since a function may change what it is given."""
    from transformers import TrainerState

    rollouts = batch.rollouts
    columns = {name: [each.columns[name] for each in rollouts] for name in rollouts[0].columns}
    answers: tuple[list[Any], ...] = (
        [each.row.prompt for each in rollouts],
        list(map(_completion, rollouts)),
        [each.ids for each in rollouts],
    )
    arguments = {
        name: [*map(copy.deepcopy, each)]
        for name, each in (columns | dict(zip(_ANSWERS, answers, strict=True))).items()
    }
    if pictures := {path: open_picture(path) for path in {path for each in rollouts for path in each.pictures}}:
        arguments["images"] = [[pictures[path] for path in each.pictures] for each in rollouts]
        arguments["image"] = [next(iter(each), None) for each in arguments["images"]]
    return arguments | {
        "trainer_state": TrainerState(**batch.trainer_state),
        "log_metric": lambda name, value: batch.metrics.setdefault(str(name), []).append(float(value)),
        "log_extra": lambda column, values: batch.columns.setdefault(str(column), []).extend(map(str, values)),
    }


def _completion(rollout: Rollout) -> Any:
    if isinstance(rollout.row.prompt, str):
        return rollout.text
    return [rollout.response.message if rollout.response.calls else {"role": "assistant", "content": rollout.text}]
