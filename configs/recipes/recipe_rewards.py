"""The rewards of the GRPO recipes."""

import json
import re
from pathlib import Path

_NAMED = ("name", "near", "eatType", "food", "area")  # E2E's attributes whose values aren't paraphrased


def is_label(run: str):
    """Rewards any of the labels that a run was trained on, so that a group of wrong answers still teaches something."""
    labels = set(json.loads(Path(run, "run.json").read_bytes())["labels"])
    return lambda completions, **_: [float(text.strip() in labels) for text in completions]


def facts_stated(prompts, completions, **_):
    """Rewards the share of an E2E input's names, places and kinds of food that the description states."""
    rewards = []
    for prompt, text in zip(prompts, completions, strict=True):
        facts = [value for key, value in re.findall(r"(\w+)\[(.*?)\]", prompt) if key in _NAMED]
        rewards.append(sum(fact.lower() in text.lower() for fact in facts) / len(facts))
    return rewards
