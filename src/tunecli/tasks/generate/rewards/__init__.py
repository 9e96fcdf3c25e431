"""Scores a model's answers by a method's rewards: built-in ones, the user's functions, and reward models."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from tunecli.config import Config
from tunecli.data.dataset.store import ExampleSet
from tunecli.data.examples import Example, SampledSequence
from tunecli.data.tokenize.encoder import ChatEncoder
from tunecli.errors import RewardError, UserError
from tunecli.events import Events
from tunecli.inference.request import Answer
from tunecli.inference.rollouts import with_answer
from tunecli.methods.rewards import BUILT_IN
from tunecli.tasks.base import Rewarded, Rewards
from tunecli.tasks.generate.questions import answer_tokens, parse_answer
from tunecli.tasks.generate.rewards.base import Batch, Rollout
from tunecli.tasks.generate.rewards.built_in import BuiltIn
from tunecli.tasks.generate.rewards.functions import OwnFunction
from tunecli.tasks.generate.rewards.model import ModelReward

_ROWS_TRIED = 32
_STAND_IN = "I don't know."
_TAKEN = ("step", "epoch", "loss", "learning_rate", "grad_norm", "skipped", "eval", "reward", "prompt", "answer")


@dataclass(frozen=True)
class _Weighted:
    weight: float
    reward: BuiltIn | OwnFunction | ModelReward


class AnswerRewards(Rewards):
    def __init__(self, config: Config, method: Any, encoder: ChatEncoder, tokenizer: Any, sets: Sequence[ExampleSet]):
        self._encoder, self._tokenizer, self._rewards = encoder, tokenizer, dict[str, _Weighted]()
        for number, settings in enumerate(method.reward_settings):
            reward: BuiltIn | OwnFunction | ModelReward
            place, name = config.where("method", "rewards", number), f"rewards/{settings.label}"
            if settings.model:
                reward = ModelReward(settings, config, place)
            elif settings.name in BUILT_IN:
                reward = BuiltIn(settings, method.max_new_tokens, encoder, sets, place)
            else:
                reward = OwnFunction(settings, method.reward_timeout, sets, place)
            self._rewards[f"{name}_{number + 1}" if name in self._rewards else name] = _Weighted(
                settings.weight, reward
            )
        self.names = list(self._rewards)
        self.models = [each.reward.trained for each in self._rewards.values() if isinstance(each.reward, ModelReward)]

    def score(
        self, examples: Sequence[Example], answers: Sequence[SampledSequence], trainer_state: Mapping[str, float]
    ) -> Rewarded:
        batch = Batch(list(map(self._rollout, examples, answers)), trainer_state)
        pending = {name: each.reward.start(batch) for name, each in self._rewards.items()}  # async ones run together
        values = {name: finish() for name, finish in pending.items()}
        weights = [each.weight for each in self._rewards.values()]
        terms = (
            [w * v for w, v in zip(weights, own, strict=True) if v is not None]
            for own in zip(*values.values(), strict=True)
        )
        totals = [sum(each) if each else None for each in terms]
        logged = {_own_name(name): [*filter(math.isfinite, each)] for name, each in batch.metrics.items()}
        metrics = {name: _mean(each) for name, each in ({"reward": totals} | values | logged).items()}
        columns = {_own_name(name): each for name, each in batch.columns.items()}
        samples = _samples(batch, {"reward": totals} | values | columns, totals)
        return Rewarded(totals, values, {name: mean for name, mean in metrics.items() if mean is not None}, samples)

    def _rollout(self, example: Example, answer: SampledSequence) -> Rollout:
        assert example.row
        prompt, ids, catalog = example.sequences[0].ids, answer.ids[answer.trained].tolist(), self._encoder.pictures
        response = parse_answer(self._encoder, prompt, ids[:-1] if answer.stopped else ids)
        pictures = [each.path for each in catalog.find(prompt)] if catalog and prompt.min() < 0 else []
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        return Rollout(example.row, example.columns, pictures, ids, text, response)

    def try_out(self, examples: ExampleSet, steps: int, events: Events) -> list[dict[str, Any]]:
        rows = [examples[index] for index in np.unique(np.linspace(0, len(examples) - 1, _ROWS_TRIED).astype(int))]
        answered = [example for example in rows if example.row and example.row.expected]
        batch, results = Batch(list(map(self._own_answer, answered or rows)), {"max_steps": steps}), []
        for name, weighted in self._rewards.items():
            is_loaded, label = not isinstance(weighted.reward, ModelReward), name.removeprefix("rewards/")
            try:
                values = weighted.reward.start(batch)() if is_loaded else []
            except RewardError as error:
                raise UserError(str(error)) from error
            known = [value for value in values if value is not None]
            if values and not known:
                events.warn(f"The reward {label} applies to none of the {len(values):,} rows that it was tried on.")
            elif answered and known and not any(known) and label != "length":
                events.warn(
                    f"The reward {label} is 0 for all {len(known):,} of the rows' own answers that it was tried on."
                )
            tried = {"rows": len(known), "mean": _mean(known), "own_answers": bool(answered), "tried": is_loaded}
            results.append({"name": label, "weight": weighted.weight, **tried})
        return results

    def _own_answer(self, example: Example) -> Rollout:
        """Spells a row's answer as the model would, or a stand-in if it has none."""
        turn = (example.row and example.row.expected) or {"role": "assistant", "content": _STAND_IN}
        *ids, stop = answer_tokens(self._encoder, turn["content"], turn=turn)
        rollout = self._rollout(example, with_answer(example.sequences[0].ids, Answer(ids, stop, stopped=True)))
        return replace(rollout, response=self._encoder.parser.parse(self._encoder.vocabulary.decode(ids)))


def _own_name(name: str) -> str:
    return f"logged_{name}" if name in _TAKEN else name


def _mean(values: Sequence[float | None]) -> float | None:
    return fmean(known) if (known := [value for value in values if value is not None]) else None


def _samples(
    batch: Batch, columns: Mapping[str, Sequence[Any]], totals: Sequence[float | None]
) -> list[dict[str, Any]]:
    """Returns the answers to the first prompt whose rewards differ, the best first."""
    groups: dict[int, list[int]] = {}
    for place, rollout in enumerate(batch.rollouts):
        groups.setdefault(id(rollout.row), []).append(place)
    group = max(groups.values(), key=lambda places: len({totals[place] for place in places}) > 1)
    row = batch.rollouts[group[0]].row
    prompt = row.prompt if isinstance(row.prompt, str) else row.prompt[-1]["content"]
    return [
        {"prompt": prompt, "answer": batch.rollouts[place].response.output}
        | {name: each[place] for name, each in columns.items() if len(each) == len(totals)}
        for place in sorted(group, key=lambda place: (totals[place] is None, -(totals[place] or 0)))
    ]
