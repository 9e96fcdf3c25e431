"""`check`: does what `train` would, up to the point where it loads weights."""

from datetime import date
from os.path import commonprefix
from types import SimpleNamespace
from typing import Any

from tunecli.config import Config
from tunecli.data.dataset.statistics import describe, place
from tunecli.data.examples import TokenSequence
from tunecli.data.row_kind import RowEncoder
from tunecli.events import Events, Notice
from tunecli.methods import Method
from tunecli.models.devices import free_memory
from tunecli.training.plan import plan_run


def run_check(config: Config, method: Method, show: int, screen: Events) -> dict[str, Any]:
    def on_notice(notice: Notice) -> None:
        if not notice.warning:  # warnings are part of the result, so they would be on the screen twice
            screen.emit(notice)

    events = Events([SimpleNamespace(on_notice=on_notice, on_progress=screen.emit)])
    plan = plan_run(config, method, date.today(), events)
    store, config = plan.splits.train.store, plan.config
    examples = []
    for row in range(min(show, len(store.rows))):
        sequences = [_decoded(sequence, plan.encoder, store.kind.has_targets) for sequence in store.sequences(row)]
        label = {} if store.label(row) is None else {"label": store.label(row)}
        examples.append({**place(store, row), "sequences": sequences, **label})
    tried = {"rewards": plan.rewards.try_out(plan.splits.train, plan.steps.total_steps, events)} if plan.rewards else {}
    return {
        **describe(plan.splits),
        **tried,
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
        "examples": examples,
    }


def _decoded(sequence: TokenSequence, encoder: RowEncoder, has_targets: bool) -> dict[str, Any]:
    text, spans = encoder.decode(sequence), sequence.spans() if has_targets else []

    def decode(part: slice) -> str:
        return encoder.decode(TokenSequence(sequence.ids[part], sequence.trained[part]))

    def offset(token: int) -> int:
        # Not a sum over the pieces: one decoded alone may lose its leading space, or end inside a character.
        return len(commonprefix([text, decode(slice(token))]))

    pictures = encoder.pictures.find(sequence.ids) if encoder.pictures else []
    shown = [{name: getattr(each, name) for name in ("path", "width", "height", "tokens")} for each in pictures]
    return {
        **({"pictures": shown} if shown else {}),
        "text": text,
        "trained": list(map(decode, spans)),
        "spans": [[offset(span.start), offset(span.stop)] for span in spans],
        "tokens": len(sequence),
        "trained_tokens": sequence.trained_count * has_targets,
    }
