"""A reward of banking77-grpo.yaml."""

import json
from pathlib import Path


def is_label(run: str):
    """Rewards any of the labels that a run was trained on, so that a group of wrong answers still teaches something."""
    labels = set(json.loads(Path(run, "run.json").read_bytes())["labels"])
    return lambda completions, **_: [float(text.strip() in labels) for text in completions]
