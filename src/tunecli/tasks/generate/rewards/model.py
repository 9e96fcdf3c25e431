"""A reward model's score as a reward."""

import math

from tunecli.config import Config
from tunecli.data.rows import Completion, Conversation, Prompt, Sample
from tunecli.errors import RewardError, UserError
from tunecli.events import Events
from tunecli.inference.inputs import Input
from tunecli.inference.options import InferenceOptions
from tunecli.inference.trained import open_frozen
from tunecli.methods import Task
from tunecli.methods.rewards import RewardSettings
from tunecli.tasks.generate.rewards.base import Batch, Pending, Rollout


class ModelReward:
    def __init__(self, settings: RewardSettings, config: Config, place: str) -> None:
        self._name, task = str(settings.model), Task.of("scored-pairs")
        self.trained = open_frozen(self._name, config, place, task)
        base = self.trained.base
        if base.task.name != task.name or not (self.trained.target.folder or base.own_task.regression):
            raise UserError(f"{place}: {self._name} is no reward model. Train one on pairs, with `method: reward`.")

    def start(self, batch: Batch) -> Pending:
        return lambda: self._scores(batch.rollouts)

    def _scores(self, rollouts: list[Rollout]) -> list[float | None]:
        inputs = [
            Input(f"{each.row.source}, line {each.row.line}", {}, Prompt("", samples=(_chat(each),)))
            for each in rollouts
        ]
        try:
            results = self.trained.base.predict(self.trained, inputs, InferenceOptions(), Events())
        except UserError as error:
            raise RewardError(f"The reward model {self._name} failed. {error}") from error
        for number, item in enumerate(inputs):
            if not math.isfinite(score := results[number]["output"]):
                raise RewardError(f"The reward model {self._name} gave {score} for an answer to {item.place}.")
        return [results[number]["output"] for number in range(len(inputs))]


def _chat(rollout: Rollout) -> Sample:
    if isinstance(prompt := rollout.row.prompt, str):
        return Completion(prompt, rollout.text)
    turns = prompt if prompt[-1]["role"] == "assistant" else [*prompt, {"role": "assistant", "content": ""}]
    return Conversation([*turns[:-1], turns[-1] | {"content": turns[-1]["content"] + rollout.text}], (len(turns) - 1,))
