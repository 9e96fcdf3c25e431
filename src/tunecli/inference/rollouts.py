"""The `StepContext` through which a method samples from the model that is being trained, and has answers rewarded."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from tunecli.config import Config
from tunecli.data.examples import Example, SampledSequence, Tokens, TokenSequence
from tunecli.data.row_kind import RowEncoder
from tunecli.distributed.sharding import is_sharded
from tunecli.errors import RewardError, TunecliError
from tunecli.events import Events, Progress
from tunecli.inference.engine import Engine, cache_capacity
from tunecli.inference.request import Answer, Decoding, Request
from tunecli.scoring.batcher import MicroBatcher
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.tasks.base import Rewarded, Rewards, TaskModel


def seed_of(config: Config, *entropy: int) -> int:
    return int(np.random.SeedSequence([config.train.seed, *entropy]).generate_state(1)[0])


def with_answer(prompt: Tokens, answer: Answer) -> SampledSequence:
    """Joins the ids as they were sampled. Their text might be tokenised otherwise."""
    stop = [] if answer.stop_id is None else [answer.stop_id]
    ids = np.array([*prompt, *answer.ids, *stop], np.asarray(prompt).dtype)
    return SampledSequence(ids, np.arange(len(ids)) >= len(prompt), answer.stopped, answer.entropy)


@dataclass
class Rollouts:
    """Its draws follow from the seed and the step, so a resumed run samples the same, on any number of processes."""

    config: Config
    base: TaskModel
    encoder: RowEncoder
    batcher: MicroBatcher
    events: Events
    step: int = 0  # which is that of every evaluation
    rewards: Rewards | None = None
    trainer_state: dict[str, float] = field(default_factory=dict)  # for the user's reward functions
    metrics: dict[str, float] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)  # one prompt's answers, with their rewards
    _calls: Any = field(default_factory=lambda: itertools.count(1))

    def sample(self, prompts: Sequence[Tokens], max_new_tokens: int, temperature: float = 1.0) -> list[SampledSequence]:
        if not isinstance(scorer := self.batcher.scorer, TokenScorer):
            raise TunecliError(f"A method can't sample from a model that is for {self.base.task.name}.")
        scorer.set_dropout(False)
        seed, limit = seed_of(self.config, self.step, 0, next(self._calls)), self.config.data.max_length
        decoding = Decoding(self.base.stop_ids, max_new_tokens, limit, temperature, seed=seed, measures_entropy=True)
        answers = self._answer(scorer, [Request(prompt, decoding, number) for number, prompt in enumerate(prompts)])
        self.log("answer_tokens", fmean(answer.tokens for answer in answers))
        self.log("cut_off", fmean(not answer.stopped for answer in answers))
        if temperature:
            self.log("entropy", sum(each.entropy for each in answers) / sum(each.tokens for each in answers))
        return list(map(with_answer, prompts, answers))

    def _answer(self, scorer: TokenScorer, requests: list[Request]) -> list[Answer]:
        """Each process answers a share. Sharded layers are gathered by all together, so then each answers all."""
        processes, count = self.batcher.processes, len(requests)
        engine = Engine(scorer, self.events, min(processes.gather(cache_capacity(scorer))))
        in_lockstep = processes.size > 1 and is_sharded(scorer)
        start, stop = (count * rank // processes.size for rank in (processes.rank, processes.rank + 1))
        engine.waiting += (own := requests if in_lockstep else requests[start:stop])
        while not engine.is_idle and (in_lockstep or processes.signal is None):
            engine.step()
            if not self.step:
                done = len(own) - len(engine.waiting) - len(engine.running)
                self.events.emit(Progress("Answering held-out prompts", done, len(own)))
        shares = processes.gather_or_stop([request.answer for request in requests[start:stop]])
        return [answer for share in shares for answer in share]

    def reward(self, examples: Sequence[Example], answers: Sequence[SampledSequence]) -> list[float | None]:
        """Calls the rewards in the main process alone, so that a function with a state sees every answer."""

        def work() -> Rewarded | RewardError:
            assert self.rewards
            try:
                return self.rewards.score(examples, answers, self.trainer_state)
            except RewardError as error:
                return error

        if isinstance(rewarded := self.batcher.processes.run_on_main(work), RewardError):
            raise rewarded
        self.metrics, self.samples = rewarded.metrics | self.metrics, rewarded.samples
        return rewarded.totals

    def log(self, name: str, value: float) -> None:
        self.metrics[name] = float(value)

    def decode(self, sequence: TokenSequence) -> str:
        return self.encoder.decode(sequence)
