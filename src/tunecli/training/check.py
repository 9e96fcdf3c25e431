"""`check`: what `train` would do, up to the point where it loads weights."""

from datetime import date
from os.path import commonprefix
from typing import Any

from tunecli.config import Config
from tunecli.data.dataset.statistics import describe, place
from tunecli.data.examples import TokenSequence
from tunecli.data.row_kind import RowEncoder
from tunecli.events import Callback, Events, Notice, Progress
from tunecli.methods import Method
from tunecli.models.devices import free_memory
from tunecli.training.plan import plan_run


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
    plan = plan_run(config, method, date.today(), events)
    store, config = plan.splits.train.store, plan.config
    return {
        **describe(plan.splits),
        "kind": plan.splits.kind.name,
        "max_length": config.data.max_length,
        "steps": plan.steps.total_steps,
        "steps_per_epoch": plan.steps.steps_per_epoch,
        "batch_size": config.train.batch_size,
        "memory": {
            "estimated_bytes": plan.memory.estimated_bytes,
            "free_bytes": free_memory(plan.device),
            "device": config.train.device,
            "precision": config.train.precision,
            "micro_batch_tokens": plan.memory.micro_batch_tokens,
            "activation_checkpointing": plan.memory.checkpointing,
        },
        "warnings": events.warnings,
        "examples": [
            place(store, row)
            | {
                "sequences": [
                    _decoded(sequence, plan.encoder, store.kind.has_targets) for sequence in store.sequences(row)
                ]
            }
            | ({} if store.label(row) is None else {"label": store.label(row)})
            for row in range(min(show, len(store.rows)))
        ],
    }


def _decoded(sequence: TokenSequence, encoder: RowEncoder, has_targets: bool) -> dict[str, Any]:
    text, spans = encoder.decode(sequence), sequence.spans() if has_targets else []

    def decode(part: slice) -> str:
        return encoder.decode(TokenSequence(sequence.ids[part], sequence.trained[part]))

    def offset(token: int) -> int:
        # Not a sum over the pieces: one decoded alone may lose its leading space, or end inside a character.
        return len(commonprefix([text, decode(slice(token))]))

    return {
        "text": text,
        "trained": list(map(decode, spans)),
        "spans": [[offset(span.start), offset(span.stop)] for span in spans],
        "tokens": len(sequence),
        "trained_tokens": sequence.trained_count * has_targets,
    }
