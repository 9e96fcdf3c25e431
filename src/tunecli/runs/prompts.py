"""How a run's prompts were rendered."""

from pydantic import BaseModel, ConfigDict


class PromptFormat(BaseModel):
    """What it takes, beside the tokenizer and its template, to write a prompt as training did."""

    model_config = ConfigDict(defer_build=True, frozen=True)

    takes_turns: bool = False  # conversations, in a template or written out, rather than plain text
    reasoning: bool | None = None  # whether the prompt asks for it; None if no answer was trained in a chat template
    longest_answer: int = 0  # in tokens, with its reasoning
