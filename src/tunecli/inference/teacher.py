"""Opens the teacher of a distillation, checks it against the student, and loads it beside that."""

from dataclasses import dataclass
from typing import cast

import torch

from tunecli.config import Config
from tunecli.errors import UserError
from tunecli.events import Events
from tunecli.inference.trained import TrainedModel, open_frozen
from tunecli.methods.base import Distillation
from tunecli.scoring.scorer import Teacher
from tunecli.scoring.token_scorer import TokenScorer
from tunecli.tasks.base import TaskModel


@dataclass(frozen=True)
class TeacherModel:
    trained: TrainedModel
    settings: Distillation

    @classmethod
    def open(cls, settings: Distillation, student: TaskModel, config: Config) -> "TeacherModel":
        """Refuses a teacher that doesn't suit, before any weights are loaded."""
        name, place = settings.teacher, f"{config.where('method', 'teacher')}: method.teacher"
        trained = open_frozen(name, config, place)
        if not trained.generates:
            raise UserError(f"{place}: {name} is for {trained.base.task.name}. Name a model that generates text.")
        ours, theirs = (each.tokenizer.get_vocab().items() for each in (student, trained.base))
        if differing := ours ^ theirs:
            token, number = min(differing, key=lambda item: item[::-1])
            raise UserError(
                f"{place}: {name} has another tokenizer than {config.model.name}: only one of them has {token!r} as "
                f"token {number:,}. Choose a teacher of the same family, or have this one write answers with "
                "`tunecli predict --data`, and train on those with sft."
            )
        if student.uses_pictures:
            raise UserError(f"{place}: a teacher can't be shown pictures. Use sft on its answers, or leave them out.")
        if (limit := trained.base.max_length) and limit < student.resolve_data(config.data).max_length:
            raise UserError(f"{place}: {name} reads {limit:,} tokens at most. Lower data.max_length to that.")
        return cls(trained, settings)

    def load(self, device: torch.device, dtype: torch.dtype, longest: int, events: Events) -> Teacher:
        self.trained.device, self.trained.dtype = device, dtype
        return Teacher(cast(TokenScorer, self.trained.load_scorer(longest, events, tuned=True)), self.settings)
