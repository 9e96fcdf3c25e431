from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tunecli.callbacks.console import reporting
from tunecli.commands import PathLike
from tunecli.inference.options import InferenceOptions, Schema, picture_paths
from tunecli.runs.targets import find_target


@contextmanager
def open_chat(
    run: PathLike,
    *,
    images: Iterable[PathLike] = (),
    base: bool = False,
    max_new_tokens: int | None = None,
    temperature: float,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    stop: str | Iterable[str] = (),
    json_schema: Schema = None,
    system: str | None = None,
    allow_changed_base: bool = False,
) -> Iterator[Any]:
    """Opens a conversation with a trained model."""
    options = InferenceOptions(max_new_tokens, temperature, system, tuned=not base, images=picture_paths(images))
    options = options.with_controls(top_k, top_p, seed, stop, json_schema)
    target = find_target(run, allow_changed_base, needs_run=base)
    with reporting(quiet=False) as events:
        from tunecli.inference.trained import TrainedModel

        trained = TrainedModel(target)
        trained.require(generation=True)
        yield trained.base.start_chat(trained, options, events)
