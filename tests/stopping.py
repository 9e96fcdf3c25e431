"""Ways to stop a run, and to compare it with one that never stopped."""

import json
import signal
from pathlib import Path

import pytest

import tunecli
from tunecli.errors import Interrupted


class SignalAt:
    """Sends this process a real signal when a hook is called for a step."""

    def __init__(self, step, hook="on_step_end", number=signal.SIGTERM):
        setattr(self, hook, lambda event: signal.raise_signal(number) if getattr(event, "step", step) == step else None)


def stop_at(config, step, **how):
    with pytest.raises(Interrupted) as stop:
        tunecli.train(config, [SignalAt(step, **how)], resume=True, quiet=True)
    return stop.value


def resume(config, *overrides, listeners=()):
    return tunecli.train(config, listeners, overrides=overrides, resume=True, quiet=True)


def record_of(folder):
    return json.loads(Path(folder, "run.json").read_text())


def checkpoints_of(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in Path(folder).glob("checkpoints/step-*"))


def assert_same_run(first, second):
    (weights,) = Path(first).glob("*model.safetensors")
    assert weights.read_bytes() == Path(second, weights.name).read_bytes()
    assert Path(first, "metrics.jsonl").read_text() == Path(second, "metrics.jsonl").read_text()
    ours, theirs = record_of(first), record_of(second)
    for key in ("status", "steps", "examples", "tokens", "eval_before", "eval_after", "best_step", "stop_reason"):
        assert ours[key] == theirs[key]
