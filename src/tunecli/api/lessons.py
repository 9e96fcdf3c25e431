"""What a run was taught: its rows, its system prompt and its labels."""

from functools import cached_property

from tunecli.api.run_rows import training_rows
from tunecli.api.serving import TargetModels
from tunecli.data.store import ExampleSet
from tunecli.errors import UserError
from tunecli.evaluation.questions import are_transcripts


class Lessons:
    """The run's record answers where it can, since the training data may be gone."""

    def __init__(self, models: TargetModels) -> None:
        self._target, self._models = models.target, models
        self._record = models.target.record

    @cached_property
    def rows(self) -> ExampleSet | None:
        """None if they are gone or have changed, or if the target is not a run."""
        return training_rows(self._target, self._models.row_encoder)

    @cached_property
    def system(self) -> str | None:
        return self._target.description.system

    @cached_property
    def labels(self) -> list[str] | None:
        return self._target.description.labels

    @property
    def takes_turns(self) -> bool:
        """Whether its prompts were conversations, in a template or written out, rather than plain text."""
        return self._models.encoder.wraps_prompts or are_transcripts(self._record.warnings if self._record else ())

    def required_labels(self) -> list[str]:
        if self.labels is None:
            raise UserError(
                f"--only-labels needs a run whose training answers are a closed set of labels, and none is known for "
                f"{self._target.name}. Leave it out."
            )
        return self.labels
