"""What a run was trained on: its rows, its system prompt, its labels and its prompt format."""

from functools import cached_property

from tunecli.api.prompt_format import inferred_prompts
from tunecli.api.run_rows import training_rows
from tunecli.api.serving import TargetModels
from tunecli.data.encoder import Encoder
from tunecli.data.store import ExampleSet
from tunecli.errors import UserError
from tunecli.evaluation.questions import closed_labels
from tunecli.runs.prompts import PromptFormat


class TrainingData:
    """The run's record answers where it can, since the training data may be gone."""

    def __init__(self, models: TargetModels) -> None:
        self._target, self._models = models.target, models

    @cached_property
    def rows(self) -> ExampleSet | None:
        """None if they are gone or have changed, or if the target is not a run."""
        return training_rows(self._target, self._models.row_encoder)

    @cached_property
    def system(self) -> str | None:
        return self._target.description.system

    @cached_property
    def prompts(self) -> PromptFormat:
        return self._target.description.prompts or inferred_prompts(self._target, self._models.encoder, self.rows)

    @cached_property
    def labels(self) -> list[str] | None:
        description, encoder = self._target.description, self._models.row_encoder
        if description.prompts or not isinstance(encoder, Encoder):
            return description.labels
        # The first release left some templates' markup and reasoning in them.
        if self.rows is not None:
            return closed_labels(self.rows, encoder)
        return sorted({encoder.parser.parse(label).answer for label in description.labels or ()}) or None

    def required_labels(self) -> list[str]:
        if self.labels is None:
            raise UserError(
                f"--only-labels needs a run whose training answers are a closed set of labels, and none is known for "
                f"{self._target.name}. Leave it out."
            )
        return self.labels
