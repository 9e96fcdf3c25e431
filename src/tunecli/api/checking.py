"""`check`: what `train` would do, up to the point where it loads weights."""

from datetime import date
from os.path import commonprefix
from typing import Any

from tunecli.api.preparation import prepare
from tunecli.config import Config
from tunecli.data.encoder import Encoder
from tunecli.data.examples import TokenSequence
from tunecli.data.row_encoder import RowEncoder
from tunecli.data.statistics import describe, place
from tunecli.events import Callback, Events, Notice, Progress
from tunecli.methods import Method
from tunecli.models.devices import free_memory


class _AllButWarnings(Callback):
    """Warnings are part of the result, so they would be on the screen twice."""

    def __init__(self, events: Events) -> None:
        self._events = events

    def on_notice(self, event: Notice) -> None:
        if not event.warning:
            self._events.emit(event)

    def on_progress(self, event: Progress) -> None:
        self._events.emit(event)


def run_check(config: Config, method: Method, show: int, screen: Events) -> dict[str, Any]:
    events = Events([_AllButWarnings(screen)])
    for warning in config.warnings:
        events.warn(warning)
    prepared = prepare(config, method, date.today(), events)
    store = prepared.splits.train.store
    return {
        **describe(prepared.splits),
        "kind": prepared.splits.kind,
        "max_length": config.data.max_length,
        "steps": prepared.steps.total_steps,
        "steps_per_epoch": prepared.steps.steps_per_epoch,
        "batch_size": config.train.batch_size,
        "memory": {
            "estimated_bytes": prepared.memory.estimated_bytes,
            "free_bytes": free_memory(prepared.device),
            "device": config.train.device,
            "precision": config.train.precision,
            "micro_batch_tokens": prepared.memory.micro_batch_tokens,
            "activation_checkpointing": prepared.memory.checkpointing,
        },
        "warnings": events.warnings,
        "examples": [
            place(store, row)
            | {"sequences": [_decoded(sequence, prepared.encoder) for sequence in store.sequences(row)]}
            | ({} if store.label(row) is None else {"label": store.label(row)})
            for row in range(min(show, len(store.rows)))
        ],
    }


def _decoded(sequence: TokenSequence, encoder: RowEncoder) -> dict[str, Any]:
    text = encoder.decode(sequence)
    if not isinstance(encoder, Encoder):
        return {"text": text, "trained": [], "spans": [], "tokens": len(sequence), "trained_tokens": 0}
    vocabulary, spans = encoder.vocabulary, sequence.spans()

    def offset(token: int) -> int:
        # Not a sum over the pieces: one decoded alone may lose its leading space, or end inside a character.
        return len(commonprefix([text, vocabulary.decode(sequence.ids[:token])]))

    return {
        "text": text,
        "trained": [vocabulary.decode(sequence.ids[span]) for span in spans],
        "spans": [[offset(span.start), offset(span.stop)] for span in spans],
        "tokens": len(sequence),
        "trained_tokens": sequence.trained_count,
    }
