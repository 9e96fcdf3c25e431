"""Reward functions for the tests, and a tiny model whose answers end at different lengths."""

import json
from pathlib import Path

from tests import tiny

CALLS = []
OWN = f"{__name__}:recorded"
SHORT = {"method__generations": 4, "method__max_new_tokens": 6}


def by_ids(completion_ids, kind=None, **_):
    """Rows of the kind `flat` get one reward for all answers, and those of `gaps` none for some."""
    kinds = kind or ["plain"] * len(completion_ids)
    rewards = [0.7 if kind == "flat" else sum(ids) % 7 / 3 for ids, kind in zip(completion_ids, kinds, strict=True)]
    return [None if kind == "gaps" and reward < 0.5 else reward for reward, kind in zip(rewards, kinds, strict=True)]


def recorded(**given):
    CALLS.append(given)
    return by_ids(**given)


def rows(kinds=("plain", "flat", "gaps", "plain")):
    prompts = [row["prompt"] for row in tiny.answer_rows(len(kinds))]
    return [
        {"prompt": [{"role": "user", "content": text}], "kind": kind} for text, kind in zip(prompts, kinds, strict=True)
    ]


def with_many_stop_tokens(folder):
    file = Path(folder, "generation_config.json")
    settings = {"eos_token_id": [2, *range(100, 140)], "do_sample": True, "top_k": 2, "top_p": 0.1}
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    return folder
